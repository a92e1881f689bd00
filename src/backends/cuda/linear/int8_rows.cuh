// Four-bit weights with a scale, and perhaps an offset, for each group, as INT8 with one factor for the row.
//
// The factor maps the largest magnitude that the row's groups can hold onto 127. A group's
// sixteen values are then a line, byte = round(start + nibble * slope), which is computed in fixed point with
// eight bits of fraction, two nibbles to a multiplication. Each weight is within 0.52 factors of its value.
#pragma once

#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/tile/group_scales.cuh"

namespace nb::gpu {

// A group's values are least + nibble * scale.
struct NibbleGroup {
  float scale;
  float least;

  // From the bits of its scale and of its offset. Unless it `has_offset`, the second are the scale's again.
  __device__ static NibbleGroup of(ScaleType type, uint2 stored, bool has_offset) {
    return {tile::group_value(type, stored.x),
            tile::group_value(type, stored.y) * (has_offset ? 1.0F : -kInt4Bias)};
  }

  // The greater of `most` and the largest magnitude that it can hold, or NaN.
  __device__ float reach(float most) const {
    return ptx::max_or_nan(ptx::max_or_nan(most, fabsf(least)), fabsf(fmaf(kLargestUnsigned, scale, least)));
  }
};

// By a whole warp: the greatest `reach` of its lanes.
__device__ inline float warp_reach(float reach) {
  return __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(reach)));
}

// A row's factor. NaN unless its reach is finite.
__device__ inline float int8_factor(float reach) {
  constexpr float kLeast = 0x1p-118F;  // so that 256 over it is finite
  return is_finite(reach) ? fmaxf(reach * (1.0F / 127), kLeast) : __uint_as_float(kNanBits);
}

class Int8Line {
 public:
  // What `pack` needs of a row's factor.
  __device__ static float units_of(float factor) { return 256 * ptx::reciprocal(factor); }

  // The slope in the high half, and the start in the low. The slope's rounding is least felt about the
  // middle.
  __device__ static uint32_t pack(NibbleGroup group, float units) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves an integer in the low bits
    constexpr float kHalf = 128;
    const float slope = fmaf(group.scale, units, kRounder);
    const float missed = fmaf(group.scale, units, kRounder - slope);
    const float start = fmaf(group.least, units, fmaf(missed, kLargestUnsigned / 2, kHalf)) + kRounder;
    return __byte_perm(__float_as_uint(start), __float_as_uint(slope), 0x5410);
  }

  __device__ explicit Int8Line(uint32_t packed)
      : slope_(static_cast<int32_t>(packed) >> 16), starts_(tile::detail::permute(packed, 0, 0x1010)) {}

  // The four nibbles in bytes 0 and 2, in order. A carry between the halves is 1/256 of a step.
  __device__ uint32_t four(uint32_t bytes) const {
    constexpr uint32_t kNibbles = tile::detail::twice(0x000f);
    return __byte_perm((bytes & kNibbles) * slope_ + starts_, (bytes >> 4 & kNibbles) * slope_ + starts_,
                       0x7351);
  }

 private:
  uint32_t slope_;
  uint32_t starts_;
};

}  // namespace nb::gpu
