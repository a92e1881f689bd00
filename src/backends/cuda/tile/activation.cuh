// The activations that a linear layer's epilogue applies.
#pragma once

#include "backends/cuda/ptx/math.cuh"
#include "core/linear.hpp"

namespace nb::gpu::tile {

// x * sigmoid(z), given z * log2(e). Unlike tanh.approx, it keeps its relative error in the tail.
__device__ inline float gate(float x, float z_log2e) {
  return x * ptx::reciprocal(1.0F + ptx::exp2(-z_log2e));
}

// max(x, 0) - |x| Phi(-|x|), with a minimax fit to log2 Phi. It is within 1e-6, at a third of erff's cost.
__device__ inline float gelu(float x) {
  const float t = fminf(fabsf(x), 16.0F);
  const float slope =
      (((-4.9680412e-4F * t + 7.2576670e-3F) * t - 5.2283901e-2F) * t - 0.45946764F) * t - 1.1510402F;
  return ptx::max_or_nan(x, 0.0F) - t * ptx::exp2(slope * t - 1.0F);
}

__device__ inline float activate(Epilogue epilogue, float x) {
  switch (epilogue) {
    case Epilogue::gelu:
      return gelu(x);
    case Epilogue::gelu_tanh:
      return gate(x, x * (2.3022082F + 0.10294324F * x * x));  // 2 sqrt(2 / pi) log2(e) (x + 0.044715 x^3)
    case Epilogue::silu:
      return gate(x, x * 1.44269504F);
    case Epilogue::relu:
      return ptx::max_or_nan(x, 0.0F);
    default:
      return x;
  }
}

}  // namespace nb::gpu::tile
