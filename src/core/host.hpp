// Reading and writing single elements of tensors and plain matrices in host memory.
#pragma once

#include <cstdint>

#include "core/format.hpp"

namespace nb {

// `offset` counts elements from the tensor's start, so it is a sum of indices times strides.
float load(const TensorView& tensor, int64_t offset);

// Floats round to nearest even; integers are truncated and must fit.
void store(const TensorView& tensor, int64_t offset, float value);

// `value` as storing it in a float type would leave it.
float rounded_to(DType dtype, double value);

// The code of one element of a quantized matrix, as a number, and the scale of its block, without the
// tensor's.
float code_at(const MatrixView& matrix, int64_t row, int64_t column);
float scale_at(const MatrixView& matrix, int64_t row, int64_t column);

// The exact value of one element of a float or quantized matrix, as it is stored.
double value_at(const MatrixView& matrix, int64_t row, int64_t column);

// The values that a row stands for: those of value_at, turned back.
void read_row(const MatrixView& matrix, int64_t row, double* values);

// Writes those values, rounded to f32 and then to the type of `out`, which is [rows, columns].
void dequantize(const MatrixView& matrix, const TensorView& out, int threads = 0);

}  // namespace nb
