// The two ends of attention over a row: which keys it sees, and how its parts join and are stored.
#pragma once

#include <climits>
#include <cmath>

#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/sm80/attention_params.hpp"
#include "backends/cuda/tile/element.cuh"
#include "backends/cuda/tile/softmax.cuh"

namespace nb::gpu::sm80 {

constexpr unsigned kAllLanes = 0xffffffffU;
// Scores can stay in their own units only if a unit is worth at least this much of a logit.
constexpr float kLeastUnit = 0x1p-60F;

struct KeyRange {
  int begin;
  int end;
};

// An empty range is this one, so that it widens no union.
constexpr KeyRange kNoKeys{INT_MAX, 0};

__device__ inline KeyRange visible_keys(const AttentionParams& p, const Text& text, int query,
                                        const MaskSpan& span) {
  const int64_t position = p.bottom_right ? query + text.keys - text.queries : query;
  const int64_t begin = max(position - p.left, int64_t{span.begin});
  const int64_t end = min(position + p.right + 1, int64_t{min(text.keys, span.end)});
  return begin < end ? KeyRange{static_cast<int>(begin), static_cast<int>(end)}
                     : KeyRange{kNoKeys.begin, kNoKeys.end};
}

// What a mask adds to a logit. Element is bool, float or a 16-bit float.
template <class Element>
__device__ inline float mask_bias(const std::byte* row, int64_t index) {
  if constexpr (std::is_same_v<Element, bool>) {
    return row[index] != std::byte{0} ? 0.0F : -INFINITY;
  } else {
    return static_cast<float>(reinterpret_cast<const Element*>(row)[index]);
  }
}

__device__ inline Mass mass_of_lse(float lse) { return {lse, lse == -INFINITY ? 0.0F : 1.0F}; }
__device__ inline float lse_of(Mass mass) { return mass.sum == 0 ? -INFINITY : mass.max + logf(mass.sum); }

// A part's sum in units of e^max.
__device__ inline float weight(Mass part, float max) {
  return part.sum == 0 ? 0.0F : part.sum * ptx::exp2((part.max - max) * tile::kLog2e);
}

__device__ inline float share(Mass part, Mass whole) {
  return part.sum == 0 ? 0.0F : weight(part, whole.max) * ptx::reciprocal(whole.sum);
}

__device__ inline Mass join(Mass a, Mass b) {
  const float max = fmaxf(a.sum == 0 ? -INFINITY : a.max, b.sum == 0 ? -INFINITY : b.max);
  return {max, weight(a, max) + weight(b, max)};
}

// Stores four channels of a 16-bit row, or as many as it has from `channel` on.
__device__ inline void store_channels(std::byte* row, DType dtype, bool aligned, int channel, int width,
                                      float4 values) {
  const uint2 bits{tile::pack2(dtype, values.x, values.y), tile::pack2(dtype, values.z, values.w)};
  auto* to = reinterpret_cast<uint16_t*>(row) + channel;
  if (aligned && channel + 4 <= width) {
    *reinterpret_cast<uint2*>(to) = bits;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (channel + i < width) to[i] = static_cast<uint16_t>((i < 2 ? bits.x : bits.y) >> 16 * (i % 2));
  }
}

__device__ inline void add_scaled(float4& sum, float4 values, float factor) {
  sum = {fmaf(values.x, factor, sum.x), fmaf(values.y, factor, sum.y), fmaf(values.z, factor, sum.z),
         fmaf(values.w, factor, sum.w)};
}

}  // namespace nb::gpu::sm80
