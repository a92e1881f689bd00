#include <algorithm>
#include <cmath>
#include <limits>

#include "core/host.hpp"
#include "measure/fixture.hpp"
#include "reference/reference.hpp"

namespace nb::measure {
namespace {

constexpr int64_t kSmallestBlock = 32;
constexpr double kElementEffort = 100;  // of quantizing and comparing one element

// Exponents of a float type's least subnormal and of its last binade.
std::pair<int, int> exponent_range(DType dtype) {
  if (dtype == DType::f16) return {-24, 15};
  return {dtype == DType::bf16 ? -133 : -149, 127};
}

// Every block holds the largest code, so that its scale is 1, among values of few bits.
double tie(const QuantizeProblem& p, int64_t column, Random& random) {
  const double largest = largest_code(p.format.code);
  if (column % kSmallestBlock == 0) return largest;
  const int exponent = 3 - static_cast<int>(random() % (p.format.code == CodeType::e4m3 ? 16 : 6));
  return std::fmod(std::ldexp(static_cast<double>(random() % 127) - 63, exponent), largest);
}

void fill_edges(Array& input, const QuantizeProblem& p, Random& random) {
  constexpr std::array kMantissas{1.0, 1.5, 1.625, 1.7421875, 1.75, 1.7578125, 1.9296875, 1.9375, 1.9921875};
  const auto [least, most] = exponent_range(p.dtype);
  for (int64_t row = 0; row < input.distinct_rows(); ++row) {
    const int row_exponent = row % 7 == 1 ? most : least + static_cast<int>(random() % (most - least + 1));
    for (int64_t first = 0; first < p.columns; first += kSmallestBlock) {
      const bool zeros = row % 7 == 2 || random() % 8 == 0;
      const int exponent = row_exponent - static_cast<int>(random() % 3);
      const double amax = zeros ? 0 : std::ldexp(kMantissas[random() % kMantissas.size()], exponent);
      const int64_t width = std::min(kSmallestBlock, p.columns - first);
      for (int64_t column = first; column < first + width; ++column) {
        input.set(row, column, amax * std::uniform_real_distribution<>(-1, 1)(random));
      }
      input.set(row, first + random() % width, random() % 2 == 0 ? amax : -amax);
    }
  }
}

void fill(Array& input, const Case<Quantize>& test) {
  const QuantizeProblem& p = test.problem;
  const double deviation = test.data == Data::tiny ? std::ldexp(20, exponent_range(p.dtype).first) : 1;
  input.fill(float_pool(p.dtype, Distribution::normal, deviation, 0));
  if (input.bytes() == 0) return;
  Random random(p.rows + p.columns);
  if (test.data == Data::edges) fill_edges(input, p, random);
  for (int64_t row = 0; test.data == Data::ties && row < input.distinct_rows(); ++row) {
    for (int64_t column = 0; column < p.columns; ++column) input.set(row, column, tie(p, column, random));
  }
  if (test.data == Data::nan) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    input.set(0, p.columns - 1, std::nan(""));
    input.set(p.rows / 2, random() % p.columns, kInfinity);
    input.set(p.rows - 1, 0, -kInfinity);
  }
}

TensorView rows_of(TensorView view, int64_t first, int64_t count) {
  view.memory = view.memory + first * view.pitch(0);
  view.sizes[0] = count;
  return view;
}

QuantizeArgs band(QuantizeArgs args, int64_t first, int64_t count) {
  const Format& format = *args.out.format;
  const int64_t first_scale = format.scale_rows(first + 1) - 1;
  args.input = rows_of(args.input, first, count);
  args.out.rows = count;
  args.out.data = rows_of(args.out.data, first, count);
  args.out.scales = rows_of(args.out.scales, first_scale, format.scale_rows(count));
  if (format.has_offsets()) args.out.offsets = rows_of(args.out.offsets, first_scale, count);
  if (args.given_scales)
    args.given_scales = rows_of(*args.given_scales, first_scale, format.scale_rows(count));
  return args;
}

void expect_row(Expectation& expectation, const TensorView& reference, int64_t row) {
  TensorView source = reference;
  if (source.dtype == DType::e4m3) source.dtype = DType::u8;
  const int64_t start = expectation.output->row_offset(row);
  for (int64_t column = 0; column < source.sizes[1]; ++column) {
    expectation.elements.push_back(
        {start + column * size_of(source.dtype), load(source, row * source.strides[0] + column)});
  }
}

}  // namespace

void quantize_rows(Array& input, const QuantizeArgs& args, std::span<const int64_t> rows) {
  const int block_rows = args.out.format->block_rows;
  const auto run = [&](const QuantizeArgs& whole, int64_t first, int64_t count) {
    input.fetch_rows(first, count);
    reference::quantize(band(whole, first, count));
    return first + count;
  };
  QuantizeArgs rest = args;
  int64_t done = 0;
  if (args.out.format->has_tensor_scale()) {
    run(args, 0, args.out.rows);
    return;
  }
  if (block_rows == Format::kWhole) {
    done = run(args, 0, input.distinct_rows());  // these hold the tensor's amax
    if (!rest.given_scales) rest.given_scales = args.out.scales;
  }
  const int64_t height = std::max(block_rows, 1);
  for (const int64_t row : rows) {
    const int64_t first = row / height * height;
    if (row >= done) done = run(rest, first, std::min(height, args.out.rows - first));
  }
}

Fixture<Quantize> make_fixture(Tensors& tensors, const Case<Quantize>& test) {
  const QuantizeProblem& p = test.problem;
  Array& input = tensors.strided("input", p.dtype, {p.rows, p.columns}, p.alignment);
  fill(input, test);
  tensors.input(input);
  const Operand codes{p.format.data_dtype(), p.format, Layout::plain, p.alignment};
  const Matrix out = tensors.matrix("out", p.rows, p.columns, codes);
  tensors.output(out);
  Array* given = nullptr;
  if (p.given_scales) {
    given =
        &tensors.dense("given scales", p.format.scale_dtype(), {out.scales->rows(), out.scales->columns()});
    given->fill(
        scale_pool(p.format, test.data == Data::ties ? Distribution::integers : Distribution::normal, 1, 0));
    tensors.input(*given);
  }

  const auto args = [=, &input](int copy) {
    QuantizeArgs call{view_of(input, copy), out.view(copy), view_of(given, copy), p.scale_rule};
    if (test.data == Data::limited) call.amax_limit = 1.3F;
    return call;
  };
  const auto expect = [=, &input, &tensors](double effort) {
    const double block_effort =
        p.columns * kElementEffort * (tensors.tiled() ? std::max(p.format.block_rows, 1) : 1);
    std::vector<int64_t> rows =
        sample_grid(p.rows, 1, [&](double count, double) { return count * block_effort <= effort; }).rows;
    if (tensors.tiled() && p.format.block_rows > 1) rows = {0, p.rows - 1};
    QuantizeArgs call = args(kHost);
    call.out = tensors.matrix("reference", p.rows, p.columns, codes).view(kHost);
    quantize_rows(input, call, rows);
    std::vector<Expectation> expectations{{.output = out.data},
                                          {.output = out.scales, .nan_free = test.data != Data::nan}};
    if (p.format.has_offsets()) expectations.push_back({.output = out.offsets});
    if (p.format.has_tensor_scale())
      expect_row(expectations.emplace_back(Expectation{.output = out.tensor_scale}), call.out.tensor_scale,
                 0);
    int64_t scale_rows = 0;
    for (const int64_t row : rows) {
      expect_row(expectations[0], call.out.data, row);
      if (p.format.scale_rows(row + 1) == scale_rows) continue;
      scale_rows = p.format.scale_rows(row + 1);
      expect_row(expectations[1], call.out.scales, scale_rows - 1);
      if (p.format.has_offsets()) expect_row(expectations[2], call.out.offsets, row);
    }
    return expectations;
  };
  return {args, expect};
}

}  // namespace nb::measure
