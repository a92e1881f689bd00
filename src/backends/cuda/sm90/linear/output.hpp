// What turns a product's sums into its output.
#pragma once

#include "core/linear.hpp"

namespace nb::gpu::linear {

// One f32 factor per row or column.
struct Factors {
  const float* values = nullptr;  // null where all are 1
  int stride = 0;                 // 0 where all share one

  NB_HOST_DEVICE float operator[](int index) const { return values ? values[index * stride] : 1.0F; }
};

// out = activation(sum * row factor * column factor + bias) + residual
struct Output {
  int rows = 0;
  int columns = 0;
  void* data = nullptr;
  int64_t stride = 0;  // elements
  DType dtype = DType::f32;
  bool aligned = true;  // its rows, to 16 bytes
  DType bias_dtype = DType::f32;
  Epilogue activation = Epilogue::none;
  // A later stage computes the elements that have a NaN factor. It needs their residual, which may be
  // stored in `data`, so they are given that and nothing else.
  bool defers = false;
  Factors row_factors;
  Factors column_factors;
  const void* bias = nullptr;
  const void* residual = nullptr;
  int64_t residual_stride = 0;
};

}  // namespace nb::gpu::linear
