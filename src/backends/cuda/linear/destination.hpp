// What a linear layer does to its sums, as plain data for kernels.
#pragma once

#include "core/linear.hpp"

namespace nb::gpu {

// A factor for each row of an operand, which its values in memory lack.
struct RowFactors {
  const float* data = nullptr;  // null for none
  int stride = 0;               // 0 where all rows share one

  // Of a matrix with one scale per row or tensor, of nvfp4, or of floats.
  static RowFactors of(const MatrixView& matrix) {
    if (!matrix.format) return {};
    if (matrix.format->has_tensor_scale())
      return {matrix.tensor_scale.data<float>(), matrix.tensor_scale.sizes[0] == 1 ? 0 : 1};
    return {matrix.scales.data<float>(), matrix.format->block_rows == Format::kWhole ? 0 : 1};
  }
  NB_HOST_DEVICE float at(int64_t row) const { return data ? data[row * stride] : 1.0F; }
  RowFactors from(int64_t row) const { return {data ? data + row * stride : nullptr, stride}; }
};

// Strides count elements.
struct Destination {
  std::byte* data;
  int64_t stride;
  DType type;
  const std::byte* residual;  // null for none
  int64_t residual_stride;
  Epilogue epilogue;

  static Destination of(const LinearArgs& args) {
    return {args.out.data(),
            args.out.strides[0],
            args.out.dtype,
            args.residual ? args.residual->data() : nullptr,
            args.residual ? args.residual->strides[0] : 0,
            args.epilogue};
  }
};

}  // namespace nb::gpu
