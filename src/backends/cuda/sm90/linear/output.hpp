// What turns a product's sums into its output.
#pragma once

#include "backends/cuda/runtime/launch.hpp"
#include "core/linear.hpp"

namespace nb::gpu::linear {

// One f32 factor per row or column.
struct Factors {
  const float* values = nullptr;  // null where all are 1
  int stride = 0;                 // 0 where all share one

  NB_HOST_DEVICE float operator[](int index) const { return values ? values[index * stride] : 1.0F; }
};

// out = activation(sum * row factor * column factor + bias) + residual. A gated output has no residual, and
// is multiplied by a second sum, under the up weight's factor and bias.
struct Output {
  int rows = 0;
  int columns = 0;
  void* data = nullptr;
  int64_t stride = 0;  // elements
  DType dtype = DType::f32;
  bool aligned = true;  // its rows, to 16 bytes
  DType bias_dtype = DType::f32;
  Epilogue activation = Epilogue::none;
  bool gated = false;
  // A later stage computes the elements that have a NaN factor. It needs their residual, which may be
  // stored in `data`, so they are given that and nothing else.
  bool defers = false;
  Factors row_factors;
  Factors column_factors;
  Factors up_factors;
  const void* bias = nullptr;
  const void* up_bias = nullptr;
  const void* residual = nullptr;
  int64_t residual_stride = 0;
};

// The f32 sums of a split product, in patches that are each in the order of a warp's wgmma registers.
struct Partials {
  static constexpr int kRows = 16;
  static constexpr int kColumns = 64;
  static constexpr int kPatchQuads = kRows * kColumns / 4;

  float4* data = nullptr;  // null where the product writes its output itself
  int splits = 0;
  int rows = 0;  // of patches
  int columns = 0;

  static Partials of(int splits, int64_t rows, int64_t columns, Memory workspace = {}) {
    return {workspace.as<float4>(), splits, static_cast<int>(ceil_div(rows, kRows)),
            static_cast<int>(ceil_div(columns, kColumns))};
  }
  int64_t bytes() const { return splits * split_quads() * static_cast<int64_t>(sizeof(float4)); }
  NB_HOST_DEVICE int64_t split_quads() const { return int64_t{rows} * columns * kPatchQuads; }
  NB_HOST_DEVICE float4* patch(int split, int row, int column) const {
    return data + split * split_quads() + int64_t{row * columns + column} * kPatchQuads;
  }
};

// Adds the splits in order, and makes `output` of them. Where it is gated, each patch has its up patch beside
// it.
void finish(const Queue& queue, const Partials& partials, const Output& output);

}  // namespace nb::gpu::linear
