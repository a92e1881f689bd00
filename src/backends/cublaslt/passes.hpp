// The passes that fit a linear call to what cuBLASLt reads and writes.
#pragma once

#include "backends/cublaslt/matmul.hpp"
#include "backends/cuda/linear/destination.hpp"

namespace nb::cublaslt {

// Copies a matrix to `rows` contiguous rows, those past its own being zeros.
void copy_rows(const MatrixView& from, void* to, int64_t rows, void* stream);

// The scales as cuBLASLt reads them, for a product of `m` rows, which may exceed the input's:
// - tensor: one f32 each.
// - row: an f32 per row; a tensor's one scale is repeated.
// - block: the input's transposed, [K / 128, m]; the weight's with rows padded to 4 scales.
// - mx and nv: in ScaleTiles. The library reads no sign in an e4m3 scale, so a negative one becomes NaN.
int64_t arranged_bytes(const MatrixView& matrix, Scaling scaling, int64_t rows);
void arrange_scales(const LinearArgs& args, Scaling scaling, int64_t m, void* input_scales,
                    void* weight_scales, void* stream);

// Writes the product of two nvfp4 operands' single tensor scales, and then 1 if there is a residual, else 0.
void write_factors(const LinearArgs& args, float* factors, void* stream);

// Contiguous f32 or i32 sums, and the factors that they lack.
struct Sums {
  const void* data;
  DType dtype;
  gpu::RowFactors token_factors;
  gpu::RowFactors column_factors;
};

// Writes the call's output.
void finish(const LinearArgs& args, const Sums& sums, void* stream);

}  // namespace nb::cublaslt
