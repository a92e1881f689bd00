#include "core/host.hpp"

#include <algorithm>
#include <array>

#include "core/threads.hpp"
#include "core/turn.hpp"

namespace nb {
namespace {

int64_t block_at(const MatrixView& matrix, int64_t row, int64_t column) {
  const Format& format = *matrix.format;
  return (format.scale_rows(row + 1) - 1) * matrix.scales.sizes[1] + format.scale_columns(column + 1) - 1;
}

// From the codes of the block at an element to its values.
struct Line {
  double slope = 0;
  double offset = -0.0;  // adding this keeps the sign of a zero

  static Line at(const MatrixView& matrix, int64_t row, int64_t column) {
    Line line{scale_at(matrix, row, column)};
    if (matrix.format->has_offsets()) line.offset = load(matrix.offsets, block_at(matrix, row, column));
    if (matrix.format->has_tensor_scale())
      line.slope *= load(matrix.tensor_scale, matrix.tensor_scale.sizes[0] == 1 ? 0 : row);
    return line;
  }
  double operator()(float code) const { return code * slope + offset; }
};

// Calls visit(column, value) for each value that a row stands for.
template <class Visit>
void for_each_value(const MatrixView& matrix, int64_t row, const Visit& visit) {
  constexpr int kSmallestBlock = 16;
  std::array<double, kHadamardSizes.back()> run;
  for (int64_t first = 0; first < matrix.columns; first += run.size()) {
    const int64_t count = std::min<int64_t>(run.size(), matrix.columns - first);
    Line line;
    for (int64_t index = 0; index < count; ++index) {
      if (index % kSmallestBlock == 0) line = Line::at(matrix, row, first + index);
      run[index] = line(code_at(matrix, row, first + index));
    }
    turn(std::span<double>(run.data(), count), matrix.format->hadamard);
    for (int64_t index = 0; index < count; ++index) visit(first + index, run[index]);
  }
}

}  // namespace

float load(const TensorView& tensor, int64_t offset) {
  switch (tensor.dtype) {
    case DType::f32:
      return tensor.data<float>()[offset];
    case DType::f16:
      return decode_f16(tensor.data<uint16_t>()[offset]);
    case DType::bf16:
      return decode_bf16(tensor.data<uint16_t>()[offset]);
    case DType::e4m3:
      return decode_e4m3(tensor.data<uint8_t>()[offset]);
    case DType::i8:
      return tensor.data<int8_t>()[offset];
    case DType::i32:
      return static_cast<float>(tensor.data<int32_t>()[offset]);
    case DType::i64:
      return static_cast<float>(tensor.data<int64_t>()[offset]);
    case DType::u8:
    case DType::boolean:
      break;
  }
  return tensor.data<uint8_t>()[offset];
}

void store(const TensorView& tensor, int64_t offset, float value) {
  switch (tensor.dtype) {
    case DType::f32:
      tensor.data<float>()[offset] = value;
      break;
    case DType::f16:
      tensor.data<uint16_t>()[offset] = encode_f16(value);
      break;
    case DType::bf16:
      tensor.data<uint16_t>()[offset] = encode_bf16(value);
      break;
    case DType::e4m3:
      tensor.data<uint8_t>()[offset] = encode_e4m3(value);
      break;
    case DType::u8:
      tensor.data<uint8_t>()[offset] = static_cast<uint8_t>(value);
      break;
    case DType::i8:
      tensor.data<int8_t>()[offset] = static_cast<int8_t>(value);
      break;
    case DType::i32:
      tensor.data<int32_t>()[offset] = static_cast<int32_t>(value);
      break;
    case DType::i64:
      tensor.data<int64_t>()[offset] = static_cast<int64_t>(value);
      break;
    case DType::boolean:
      tensor.data<uint8_t>()[offset] = value != 0;
      break;
  }
}

float rounded_to(DType dtype, double value) {
  float room = 0;
  const TensorView element{{&room}, dtype};
  store(element, 0, static_cast<float>(value));
  return load(element, 0);
}

float code_at(const MatrixView& matrix, int64_t row, int64_t column) {
  const Format& format = *matrix.format;
  const uint8_t* bytes = matrix.data.data<uint8_t>() + row * matrix.data.strides[0];
  if (format.code_bits() == 8) return decode_code(format.code, bytes[column]);
  const uint8_t nibble = (bytes[column / 2] >> (column % 2 * 4)) & 15;
  return format.has_offsets() ? static_cast<float>(nibble) : decode_code(format.code, nibble);
}

float scale_at(const MatrixView& matrix, int64_t row, int64_t column) {
  return load_scale(matrix.format->scale, matrix.scales.data(), block_at(matrix, row, column));
}

double value_at(const MatrixView& matrix, int64_t row, int64_t column) {
  if (!matrix.format) return load(matrix.data, row * matrix.data.strides[0] + column);
  return Line::at(matrix, row, column)(code_at(matrix, row, column));
}

void read_row(const MatrixView& matrix, int64_t row, double* values) {
  if (matrix.format) {
    for_each_value(matrix, row, [&](int64_t column, double value) { values[column] = value; });
  } else {
    for (int64_t column = 0; column < matrix.columns; ++column)
      values[column] = value_at(matrix, row, column);
  }
}

void dequantize(const MatrixView& matrix, const TensorView& out, int threads) {
  parallel_for(team_size(threads, out.elements() * kElementCost), matrix.rows,
               [&](int64_t row, int /*thread*/) {
                 for_each_value(matrix, row, [&](int64_t column, double value) {
                   store(out, row * out.strides[0] + column * out.strides[1], static_cast<float>(value));
                 });
               });
}

}  // namespace nb
