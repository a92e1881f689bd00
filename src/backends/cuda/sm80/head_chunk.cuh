// The steps of a head's norm, and of its coding for an e4m3 cache, that appending and decoding share.
#pragma once

#include "backends/cuda/tile/float_chunk.cuh"
#include "core/codec.hpp"

namespace nb::gpu::sm80 {

__device__ inline float rms_factor(float squares, float count, float epsilon) {
  return rsqrtf(__fdividef(squares, count) + epsilon);
}

__device__ inline uint32_t magnitude(float value) { return __float_as_uint(value) & kMagnitudeMask; }

__device__ inline uint32_t largest_magnitude(const tile::FloatChunk& chunk) {
  uint32_t largest = 0;
#pragma unroll
  for (const float value : chunk.values) largest = max(largest, magnitude(value));
  return largest;
}

// By whole warps, in which each `lanes` hold a head.
__device__ inline uint32_t head_max(uint32_t largest, int lanes) {
  for (int reach = 1; reach < lanes; reach *= 2) largest = max(largest, __shfl_xor_sync(~0U, largest, reach));
  return largest;
}

__device__ inline float head_scale(uint32_t largest, int lanes) {
  return f32_scale(CodeType::e4m3, __uint_as_float(head_max(largest, lanes)), INFINITY);
}

__device__ inline uint2 e4m3_codes(const tile::FloatChunk& chunk, float scale) {
  const float inverse = __fdividef(1, scale);
  uint32_t codes[2]{};
#pragma unroll
  for (int at = 0; at < tile::FloatChunk::kSize; ++at)
    codes[at / 4] |= uint32_t{encode_e4m3(chunk.values[at] * inverse)} << at % 4 * 8;
  return {codes[0], codes[1]};
}

}  // namespace nb::gpu::sm80
