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

// The scale or the offset, as `part` says, of the block that holds one element of a plain matrix.
inline std::byte* block_address(const MatrixView& matrix, const TensorView& part, int64_t row,
                                int64_t column) {
  const Format& format = *matrix.format;
  const int64_t block_row = format.block_rows == Format::kWhole ? 0 : row / format.block_rows;
  const int64_t block_column = format.block_columns == Format::kWhole ? 0 : column / format.block_columns;
  return part.data() +
         (block_row * format.scale_columns(matrix.columns) + block_column) * scale_bytes(format.scale);
}

inline std::byte* scale_address(const MatrixView& matrix, int64_t row, int64_t column) {
  return block_address(matrix, matrix.scales, row, column);
}

}  // namespace nb::cpu
