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

std::vector<double> decode_input(const LinearArgs& args, std::span<const int64_t> rows) {
  if (!args.input_format) return decode_rows(args.input, rows);
  const Format format = quantized_input(args);
  MatrixView quantized = MatrixView::dense(format, args.input.rows, args.input.columns);
  std::vector<std::byte> data(quantized.data.extent_bytes());
  std::vector<std::byte> scales(quantized.scales.extent_bytes());
  quantized.data.memory = {data.data()};
  quantized.scales.memory = {scales.data()};
  quantize({.input = args.input.data, .out = quantized, .scale_rule = default_scale_rule(format)});
  return decode_rows(quantized, rows);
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
  const int64_t k = args.weight.columns;
  const std::vector<double> input = decode_input(args, rows);
  std::vector<double> out(rows.size() * n);
  parallel_for(team_size(0, std::ssize(out) * k), n, [&](int64_t column, int /*thread*/) {
    std::vector<double> weight(k);
    read_row(args.weight, column, weight.data());
    const double bias = args.bias ? load(*args.bias, column) : 0;
    for (int64_t index = 0; index < std::ssize(rows); ++index) {
      const double sum = std::transform_reduce(weight.begin(), weight.end(), input.begin() + index * k, 0.0);
      const double residual =
          args.residual ? load(*args.residual, rows[index] * args.residual->strides[0] + column) : 0;
      out[index * n + column] = activate(args.epilogue, sum + bias) + residual;
    }
  });
  if (args.up) {
    const LinearArgs second{.input = args.input,
                            .weight = *args.up,
                            .out = args.out,
                            .bias = args.up_bias,
                            .input_format = args.input_format};
    std::ranges::transform(out, linear(second, rows), out.begin(), std::multiplies<>());
  }
  return out;
}

}  // namespace nb::reference
