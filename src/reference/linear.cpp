#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/host.hpp"
#include "core/threads.hpp"
#include "reference/reference.hpp"

namespace nb::reference {
namespace {

std::vector<double> decode_rows(const MatrixView& matrix, std::span<const int64_t> rows) {
  std::vector<double> values(rows.size() * matrix.columns);
  for (int64_t index = 0; index < std::ssize(rows); ++index) {
    read_row(matrix, rows[index], values.data() + index * matrix.columns);
  }
  return values;
}

// The input after its prologue, in `memory`.
MatrixView transformed(const LinearArgs& args, std::vector<std::byte>& memory) {
  MatrixView floats = args.input;
  if (floats.format || describe(Linear::kName, args.prologue, floats.data).empty()) return floats;
  floats.data = TensorView::dense({}, floats.data.dtype, {floats.rows, floats.columns});
  memory.resize(floats.data.extent_bytes());
  floats.data.memory = {memory.data()};
  for (int64_t row = 0; row < floats.rows; ++row) {
    int64_t index = row * floats.columns;
    for (const double value : transform({args.input.data, floats, args.prologue}, row))
      store(floats.data, index++, rounded_to(floats.data.dtype, value));
  }
  return floats;
}

std::vector<double> decode_input(const LinearArgs& args, std::span<const int64_t> rows) {
  std::vector<std::byte> memory;
  const MatrixView input = transformed(args, memory);
  if (!args.input_format) return decode_rows(input, rows);
  const Format format = quantized_input(args);
  MatrixView quantized = MatrixView::dense(format, args.input.rows, args.input.columns);
  std::vector<std::vector<std::byte>> parts;
  for_each_part(quantized, [&](std::string_view, TensorView& part) {
    part.memory = {parts.emplace_back(part.extent_bytes()).data()};
  });
  quantize({.input = input.data, .out = quantized, .scale_rule = default_scale_rule(format)});
  return decode_rows(quantized, rows);
}

// The products of each of `count` rows with one row of a matrix.
std::vector<double> products(std::span<const double> rows, int64_t count, const MatrixView& matrix,
                             int64_t row) {
  std::vector<double> other(matrix.columns);
  read_row(matrix, row, other.data());
  std::vector<double> sums(count);
  for (int64_t index = 0; index < count; ++index)
    sums[index] =
        std::transform_reduce(other.begin(), other.end(), rows.begin() + index * matrix.columns, 0.0);
  return sums;
}

// A branch's first product, [rows.size(), rank].
std::vector<double> low_rows(const Branch& branch, std::span<const double> input,
                             std::span<const int64_t> rows) {
  const int64_t rank = branch.up.columns;
  if (branch.low)
    return decode_rows({.rows = branch.low->sizes[0], .columns = rank, .data = *branch.low}, rows);
  std::vector<double> low(rows.size() * rank);
  for (int64_t column = 0; column < rank; ++column) {
    const std::vector<double> sums = products(input, std::ssize(rows), branch.down, column);
    for (int64_t index = 0; index < std::ssize(rows); ++index) low[index * rank + column] = sums[index];
  }
  return low;
}

}  // namespace

std::vector<int64_t> all_rows(int64_t count) {
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

double activate(Epilogue epilogue, double x) {
  switch (epilogue) {
    case Epilogue::gelu:
      return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Epilogue::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Epilogue::silu:
      return x / (1 + std::exp(-x));
    case Epilogue::relu:
      return x < 0 ? 0 : x;
    case Epilogue::none:
      break;
  }
  return x;
}

std::vector<double> linear(const LinearArgs& args, std::span<const int64_t> rows) {
  const int64_t n = args.weight.rows;
  const int64_t count = std::ssize(rows);
  const std::vector<double> input = decode_input(args, rows);
  const std::vector<double> low = args.branch ? low_rows(*args.branch, input, rows) : std::vector<double>();
  // One column, before the epilogue. `first` is the weight's first row in the branch.
  const auto project = [&](const MatrixView& weight, const std::optional<TensorView>& bias, int64_t first,
                           int64_t column) {
    std::vector<double> sums = products(input, count, weight, column);
    if (args.branch)
      std::ranges::transform(sums, products(low, count, args.branch->up, first + column), sums.begin(),
                             std::plus<>());
    for (double& sum : sums) sum += bias ? load(*bias, column) : 0;
    return sums;
  };
  std::vector<double> out(count * n);
  parallel_for(team_size(0, std::ssize(out) * args.weight.columns), n, [&](int64_t column, int /*thread*/) {
    const std::vector<double> sums = project(args.weight, args.bias, 0, column);
    const std::vector<double> ups =
        args.up ? project(*args.up, args.up_bias, n, column) : std::vector(count, 1.0);
    for (int64_t index = 0; index < count; ++index) {
      const double residual =
          args.residual ? load(*args.residual, rows[index] * args.residual->strides[0] + column) : 0;
      out[index * n + column] = activate(args.epilogue, sums[index]) * ups[index] + residual;
    }
  });
  return out;
}

}  // namespace nb::reference
