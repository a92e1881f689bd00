// Transform's, rotate's and append's tensors.
#include "measure/fixture_transform.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <utility>

#include "core/host.hpp"
#include "reference/reference.hpp"

namespace nb::measure {
namespace {

constexpr double kElementEffort = 300;
constexpr float kEpsilon = 0.01F;  // large enough to be missed
constexpr int kFullAlignment = 16;

Array& normal_input(Tensors& tensors, Array& array, double deviation, int stream) {
  array.fill(float_pool(array.host().dtype, Distribution::normal, deviation, stream));
  tensors.input(array);
  return array;
}

std::vector<int64_t> sample_rows(const Array& out, double effort) {
  const auto affordable = [&](double count, double) {
    return count * out.columns() * kElementEffort <= effort;
  };
  return sample_grid(out.rows(), 1, affordable).rows;
}

void expect_row(Expectation& expectation, int64_t row, std::span<const double> values, double magnitude) {
  const Array& output = *expectation.output;
  int64_t offset = output.row_offset(row);
  for (const double value : values) {
    expectation.elements.push_back({offset, value, magnitude});
    offset += size_of(output.host().dtype);
  }
}

Expectation rounded_once(const Array& out, Data data) {
  return {.output = &out,
          .tolerance = {std::max(1.12 * rounding_error(out.host().dtype), 1e-5)},
          .nan_free = data != Data::nan};
}

std::vector<double> row_of(const TensorView& tensor, int64_t row) {
  std::vector<double> values(tensor.sizes[1]);
  for (int64_t column = 0; column < tensor.sizes[1]; ++column)
    values[column] = load(tensor, row * tensor.strides[0] + column);
  return values;
}

// A value that f32 arithmetic rounds the other way can move a code by one step, and a scale by one
// rounding, which then moves other codes of its block.
std::vector<Expectation> expect_codes(const Matrix& out, const TransformedRows& reference,
                                      std::span<const int64_t> rows, Data data) {
  constexpr double kCodeError = 0.01;
  constexpr double kScaleError = 1e-3;
  constexpr double kSmallCode = 8;
  const Format& format = *out.shape.format;
  const double step = format.code_bits() == 8 ? 14 : std::numeric_limits<double>::infinity();
  std::vector<Expectation> expectations{{out.data, {kCodeError, step}},
                                        {out.scales, {kScaleError}, {}, data != Data::nan}};
  for (size_t index = 0; index < rows.size(); ++index) {
    const int64_t at = reference.indices[index];
    expect_row(expectations[0], rows[index], row_of(reference.matrix.data, at), kSmallCode);
    expect_row(expectations[1], format.scale_rows(rows[index] + 1) - 1,
               row_of(reference.matrix.scales, format.scale_rows(at + 1) - 1), 0);
  }
  return expectations;
}

}  // namespace

PrologueArrays::PrologueArrays(Tensors& tensors, const TransformProblem& problem, Array& input)
    : problem_(problem), input_(&input) {
  const PrologueKind& kind = problem.prologue;
  const int64_t rows = problem.rows;
  const int64_t columns = problem.columns;
  if (kind.multiplier) {
    Array& array = tensors.strided("multiplier", problem.dtype, {rows, columns}, problem.alignment);
    multiplier_ = &normal_input(tensors, array, 1, 1);
  }
  if (kind.weight)
    weight_ = &normal_input(tensors, tensors.dense("norm weight", *kind.weight, {columns}), 1, 2);
  if (kind.bias) bias_ = &normal_input(tensors, tensors.dense("norm bias", *kind.bias, {columns}), 0.5, 3);
  const auto modulation = [&](const char* name, DType dtype, int64_t entries, int stream) {
    Array& array = tensors.strided(name, dtype, {rows % entries == 0 ? entries : 1, columns}, kFullAlignment);
    return &normal_input(tensors, array, 0.5, stream);
  };
  if (kind.scale) scale_ = modulation("scale", *kind.scale, rows % 3 == 0 ? 3 : 2, 1);
  if (kind.shift) shift_ = modulation("shift", *kind.shift, rows % 2 == 0 ? 2 : 3, 2);
}

Prologue PrologueArrays::view(int copy) const {
  return {
      problem_.prologue.activation, view_of(multiplier_, copy), problem_.prologue.norm, kEpsilon,
      view_of(weight_, copy),       view_of(bias_, copy),       view_of(scale_, copy),  view_of(shift_, copy),
      problem_.prologue.hadamard};
}

std::vector<double> PrologueArrays::exact_row(int64_t row) const {
  input_->fetch_rows(row, 1);
  if (multiplier_ != nullptr) multiplier_->fetch_rows(row, 1);
  for (Array* array : {scale_, shift_}) {
    if (array != nullptr) array->fetch_rows(0, array->rows());
  }
  return reference::transform({input_->host(), {problem_.rows, problem_.columns}, view(kHost)}, row);
}

TransformedRows PrologueArrays::stored_rows(Tensors& tensors, std::span<const int64_t> rows) const {
  const auto& format = problem_.format;
  const int64_t columns = problem_.columns;
  std::vector<int64_t> computed(rows.begin(), rows.end());
  TransformedRows result{.indices = reference::all_rows(std::ssize(rows))};
  if (format && format->block_rows != 1) {  // a scale depends on other rows
    result.indices = std::exchange(computed, reference::all_rows(problem_.rows));
  }
  const int64_t count = std::ssize(computed);
  Array& floats = tensors.dense("transformed", problem_.dtype, {count, columns});
  for (int64_t index = 0; index < count; ++index) {
    const std::vector<double> values = exact_row(computed[index]);
    for (int64_t column = 0; column < columns; ++column) floats.set(index, column, values[column]);
  }
  result.matrix = {.rows = count, .columns = columns, .data = floats.host()};
  if (format) {
    result.matrix = tensors.matrix("reference", count, columns, {format->data_dtype(), format}).view(kHost);
    reference::quantize({floats.host(), result.matrix, {}, default_scale_rule(*format)});
  }
  return result;
}

// Dense cases broadcast their tables over the batch. Each entry has its own angle, so that a kernel
// cannot take its pair's.
RotationArrays::RotationArrays(Tensors& tensors, const RotationKind& kind, Array& input, Strides strides)
    : kind_(kind), input_(&input) {
  const auto [batch, heads, tokens, dim] = input.host().sizes;
  Random random(tokens);
  if (kind.norm) {
    weight_ = &tensors.dense("norm_weight", *kind.norm, {kind.across_heads ? heads * dim : dim});
    for (int64_t column = 0; column < weight_->columns(); ++column)
      weight_->set(0, column, std::uniform_real_distribution<>(0.8, 1.15)(random));
    tensors.input(*weight_);
  }
  if (!kind.rope) return;
  const int64_t entries = strides == Strides::dense ? 1 : batch;
  cos_ = &tensors.dense("cos", *kind.rope, {entries, tokens, dim});
  sin_ = &tensors.dense("sin", *kind.rope, {entries, tokens, dim});
  for (int64_t row = 0; row < entries * tokens; ++row) {
    for (int64_t column = 0; column < dim; ++column) {
      const double angle = std::uniform_real_distribution<>(0, 2 * std::numbers::pi)(random);
      cos_->set(row, column, std::cos(angle));
      sin_->set(row, column, std::sin(angle));
    }
  }
  tensors.input(*cos_);
  tensors.input(*sin_);
}

Rotation RotationArrays::view(int copy) const {
  Rotation rotation{view_of(weight_, copy), kEpsilon, view_of(cos_, copy), view_of(sin_, copy),
                    kind_.pairing};
  for (auto* table : {&rotation.cos, &rotation.sin}) {
    if (!*table || (*table)->sizes[0] != 1) continue;
    (*table)->sizes[0] = input_->host().sizes[0];
    (*table)->strides[0] = 0;
  }
  return rotation;
}

void RotationArrays::fetch() const {
  if (kind_.across_heads) input_->fetch_rows(0, input_->rows());
}

AppendArgs::Part AppendedArrays::view(int copy) const {
  return {view_of(*input, copy), view_of(*out, copy), rotation.view(copy), view_of(scales, copy)};
}

void AppendedArrays::expect(std::span<const int32_t> slots, double effort,
                            std::vector<Expectation>& all) const {
  constexpr double kLargestCode = 448;
  // Most of a cache stays as it was.
  Expectation codes = rounded_once(*out, slots.empty() ? Data::normal : Data::nan);
  Expectation factors{scales, {2 * rounding_error(input->host().dtype) + 1e-5}, {}, false};
  if (scales != nullptr) codes.tolerance = {.error = 0.03, .element = 20};
  rotation.fetch();
  const auto [batch, heads, tokens, dim] = input->host().sizes;
  for (const int64_t row : sample_rows(*input, effort)) {
    const int64_t entry = row / tokens / heads;
    const int64_t head = row / tokens % heads;
    int64_t to = row;
    if (!slots.empty()) {
      const int64_t slot = slots[entry * tokens + row % tokens];
      const int64_t page = out->host().sizes[2];
      if (slot < 0 || slot >= out->host().sizes[0] * page) continue;
      to = (slot / page * heads + head) * page + slot % page;
    }
    input->fetch_rows(row, 1);
    std::vector<double> values =
        reference::rotate(input->host(), rotation.view(kHost), entry, head, row % tokens);
    if (scales != nullptr) {
      const auto [least, most] = std::ranges::minmax(values);
      const double scale = std::max(-least, most) / kLargestCode;
      factors.elements.push_back({to * size_of(DType::f32), scale, scale});
      for (double& value : values) value /= scale;
    }
    expect_row(codes, to, values, scales != nullptr ? kLargestCode / 4 : 1);
  }
  all.push_back(std::move(codes));
  if (scales != nullptr) all.push_back(std::move(factors));
}

Fixture<Transform> make_fixture(Tensors& tensors, const Case<Transform>& test) {
  const TransformProblem& p = test.problem;
  Array& input = tensors.strided("input", p.dtype, {p.rows, p.columns}, p.alignment);
  input.fill(
      float_pool(p.dtype, test.data == Data::positive ? Distribution::positive : Distribution::normal, 2, 0));
  if (test.data == Data::nan && input.bytes() > 0) input.set(p.rows / 2, input.columns() / 2, std::nan(""));
  tensors.input(input);
  const PrologueArrays prologue(tensors, p, input);
  const Matrix out =
      tensors.matrix("out", p.rows, p.columns, {p.out_dtype(), p.format, Layout::plain, p.alignment});
  tensors.output(out);

  const auto args = [=, &input](int copy) {
    return TransformArgs{view_of(input, copy), out.view(copy), prologue.view(copy)};
  };
  const auto expect = [=, &tensors](double effort) {
    const std::vector<int64_t> rows = sample_rows(*out.data, effort);
    if (p.format) return expect_codes(out, prologue.stored_rows(tensors, rows), rows, test.data);
    Expectation expectation = rounded_once(*out.data, test.data);
    for (const int64_t row : rows) expect_row(expectation, row, prologue.exact_row(row), 1);
    return std::vector{expectation};
  };
  return {args, expect};
}

Fixture<Rotate> make_fixture(Tensors& tensors, const Case<Rotate>& test) {
  const RotateProblem& p = test.problem;
  Array& input = tensors.strided("input", p.dtype, {p.batch, p.heads, p.tokens, p.dim}, p.alignment);
  Array& out = tensors.strided("out", p.dtype, {p.batch, p.heads, p.tokens, p.dim}, p.alignment);
  normal_input(tensors, input, 2, 0);
  if (test.data == Data::nan) input.poison_row(input.rows() / 2);
  const RotationArrays rotation(tensors, p.rotation, input, test.strides);
  tensors.output(out);

  const auto args = [=, &input, &out](int copy) {
    return RotateArgs{view_of(input, copy), view_of(out, copy), rotation.view(copy)};
  };
  const auto expect = [=, &input, &out](double effort) {
    Expectation expectation = rounded_once(out, test.data);
    rotation.fetch();
    for (const int64_t row : sample_rows(out, effort)) {
      input.fetch_rows(row, 1);
      const int64_t head = row / p.tokens;
      expect_row(expectation, row,
                 reference::rotate(input.host(), rotation.view(kHost), head / p.heads, head % p.heads,
                                   row % p.tokens),
                 1);
    }
    return std::vector{expectation};
  };
  return {args, expect};
}

Fixture<Append> make_fixture(Tensors& tensors, const Case<Append>& test) {
  constexpr int kPage = Paging::kLeastPage;
  const AppendProblem& p = test.problem;
  const int64_t pages = p.batch * p.tokens / kPage + 2;
  Array& slots = tensors.dense("slots", DType::i32, {p.batch, p.tokens});
  std::vector<int32_t> order(pages * kPage);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, Random(pages));
  if (!tensors.tiled()) order.insert(order.begin() + 1, {-1, static_cast<int32_t>(order.size())});
  std::copy_n(order.begin(), p.batch * p.tokens, slots.host().data<int32_t>());
  tensors.input(slots);

  std::vector<AppendedArrays> parts;
  const auto add = [&](const std::string& name, int64_t heads, int64_t dim, const RotationKind& kind,
                       bool cached) {
    Array& input = tensors.strided(name, p.dtype, {p.batch, heads, p.tokens, dim}, 16);
    normal_input(tensors, input, 2, std::ssize(parts));
    const bool e4m3 = cached && p.e4m3_cache;
    Array& out = tensors.strided(name + " out", e4m3 ? DType::e4m3 : p.dtype,
                                 {cached ? pages : p.batch, heads, cached ? kPage : p.tokens, dim}, 16);
    Array* scales = e4m3 ? &tensors.dense(name + " scales", DType::f32, {pages, heads, kPage}) : nullptr;
    parts.push_back({&input, {tensors, kind, input, test.strides}, &out, scales});
    tensors.output(out);
    if (e4m3) tensors.output(*scales);
  };
  add("key", p.kv_heads, p.dim, p.key_rotation, true);
  add("value", p.kv_heads, p.value_dim, {}, true);
  if (p.heads > 0) add("query", p.heads, p.dim, p.query_rotation, false);

  const auto args = [=, &slots](int copy) {
    AppendArgs call{parts[0].view(copy), parts[1].view(copy), {}, view_of(slots, copy)};
    if (p.heads > 0) call.query = parts[2].view(copy);
    return call;
  };
  const auto expect = [=](double effort) {
    std::vector<Expectation> all;
    for (size_t part = 0; part < parts.size(); ++part)
      parts[part].expect(std::span(order).first(part < 2 ? order.size() : 0), effort, all);
    return all;
  };
  return {args, expect};
}

}  // namespace nb::measure
