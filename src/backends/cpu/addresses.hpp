// Where the parts of host tensors lie.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/format.hpp"

namespace nb::cpu {

// The start of the row that the leading indices name.
template <class... Indices>
std::byte* row_of(const TensorView& tensor, Indices... indices) {
  int axis = 0;
  int64_t offset = 0;
  ((offset += indices * tensor.strides[axis++]), ...);
  return tensor.data() + offset * size_of(tensor.dtype);
}

// The scale of the block that holds one element of a plain matrix.
inline std::byte* scale_address(const MatrixView& matrix, int64_t row, int64_t column) {
  const Format& format = *matrix.format;
  const int64_t block_row = format.block_rows == Format::kWhole ? 0 : row / format.block_rows;
  const int64_t block_column = format.block_columns == Format::kWhole ? 0 : column / format.block_columns;
  const int64_t index = block_row * format.scale_columns(matrix.columns) + block_column;
  return matrix.scales.data() + index * size_of(format.scale_dtype());
}

}  // namespace nb::cpu
