// Reading the scales and offsets of groups, whose type is known only at run time. A load and its conversion
// are apart, so that the load can run ahead of its use.
#pragma once

#include "backends/cuda/ptx/global.cuh"
#include "backends/cuda/tile/decode.cuh"

namespace nb::gpu::tile {

// `type` is f32, bf16 or f16.
template <class Index>
__device__ inline uint32_t load_group(ScaleType type, const void* array, Index index) {
  if (type == ScaleType::f32) return ptx::load_cached(static_cast<const uint32_t*>(array) + index);
  return ptx::load_cached(static_cast<const uint16_t*>(array) + index);
}

__device__ inline float group_value(ScaleType type, uint32_t stored) {
  const float shifted = __uint_as_float(stored << (type == ScaleType::f32 ? 0 : 16));
  return type == ScaleType::f16 ? unpack2<f16>(stored).x : shifted;
}

// uint4_group's offset for codes that were decoded as int4's.
__device__ inline float centred_offset(float scale, float offset) { return fmaf(scale, kInt4Bias, offset); }

// NVFP4's scales at `index` and at the next, which are those of 32 elements. Both `array` and `index` are
// even.
template <class Index>
__device__ inline uint32_t load_e4m3_pair(const void* array, Index index) {
  return ptx::load_cached(reinterpret_cast<const uint16_t*>(static_cast<const uint8_t*>(array) + index));
}

}  // namespace nb::gpu::tile
