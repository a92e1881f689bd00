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

// As spread_e2m1_interleaved, but to f16, and times this.
constexpr float kE2m1InF16 = 0x1p-14F;
__device__ inline uint4 spread_e2m1_to_f16(uint32_t word) {
  using namespace detail;
  const uint32_t even = select_bits(0x80808080U, word << 4, word << 1);
  const uint32_t odd = select_bits(0x80808080U, word, word >> 3);
  constexpr uint32_t kUsed = twice(0x8e00);
  return {even << 8 & kUsed, odd << 8 & kUsed, even & kUsed, odd & kUsed};
}

// Two NVFP4 scales as bf16, times as much of 2^126 as fits: all but this.
constexpr float kNvfp4Rest = 256;
__device__ inline uint32_t nvfp4_factors(uint32_t scale_bytes) {
  const float2 pair = unpack2<f16>(decode_pair<f16, CodeType::e4m3>(scale_bytes, 0));
  return pack2<bf16>(pair.x * (0x1p126F / kNvfp4Rest), pair.y * (0x1p126F / kNvfp4Rest));
}

// Two f32 as a pair of bf16, and a second pair of what that lacks.
__device__ inline uint2 split_pair(float first, float second) {
  const uint32_t high = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
  const float2 kept = unpack2<bf16>(high);
  return {high, pack2<bf16>(first - kept.x, second - kept.y)};
}

}  // namespace nb::gpu::tile
