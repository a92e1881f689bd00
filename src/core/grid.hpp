// The values that a block's codes can stand for, in the formats that are for weights, and how they are
// chosen. Every back end matches this bit for bit.
#pragma once

#include <cstdint>

#include "core/format.hpp"

namespace nb {

// The least and the greatest of some values. Each is the bits of a magnitude with its sign put in front, so
// that they compare as integers, both zeros are equal, and a NaN lies outside all numbers.
struct Bounds {
  int32_t low = INT32_MAX;
  int32_t high = -INT32_MAX;

  NB_HOST_DEVICE static int32_t rank_of(float value) {
    const auto magnitude = static_cast<int32_t>(bits_of(value) & kMagnitudeMask);
    return bits_of(value) >> 31 != 0 ? -magnitude : magnitude;
  }
  NB_HOST_DEVICE static float value_of(int32_t rank) {
    return rank < 0 ? -float_from_bits(-rank) : float_from_bits(rank);
  }

  NB_HOST_DEVICE void add(float value) {
    const int32_t rank = rank_of(value);
    low = rank < low ? rank : low;
    high = rank > high ? rank : high;
  }
  NB_HOST_DEVICE float amax() const { return low > high ? 0 : float_from_bits(high > -low ? high : -low); }
};

struct Grid {
  uint32_t stored_scale = 0;
  uint32_t stored_offset = 0;
  float step = 0;  // the scale, times the tensor's if there is one
  float offset = 0;

  // What is rounded to a code.
  NB_HOST_DEVICE float quotient(float value) const { return divide(value - offset, step); }
};

// The bits of a value's magnitude if it counts toward a tensor scale, else 0.
NB_HOST_DEVICE inline uint32_t finite_magnitude(float value) {
  return is_finite(value) ? bits_of(value) & kMagnitudeMask : 0;
}

// NVFP4's, from the largest finite magnitude. Its product with any block's scale is a normal f32.
NB_HOST_DEVICE inline float tensor_scale_for(float amax, float amax_limit) {
  constexpr float kLeast = 0x1p-117F;
  const float scale = divide(amax < amax_limit ? amax : amax_limit,
                             largest_code(CodeType::e2m1) * largest_code(CodeType::e4m3));
  return scale < kLeast ? kLeast : scale;
}

// `value` as f32, bf16 or f16 bits, rounded `up` or else down.
NB_HOST_DEVICE inline uint32_t round_directed(ScaleType type, float value, bool up) {
  if (type == ScaleType::f32) return bits_of(value);
  const uint32_t nearest = type == ScaleType::bf16 ? encode_bf16(value) : encode_f16(value);
  const float found = decode_scale(type, nearest);
  if (!(up ? found < value : found > value)) return nearest;
  return up == (nearest >> 15 == 0) ? nearest + 1 : nearest - 1;
}

// A block's grid, which reaches both of its bounds unless its scale is e4m3. `given` is its stored scale, or
// null to measure one.
NB_HOST_DEVICE inline Grid grid_for(const Format& format, Bounds bounds, float amax_limit, float tensor_scale,
                                    const void* given) {
  const float amax = bounds.amax();
  Grid grid;
  float scale = f32_scale(format.code, amax, amax_limit);
  if (format.has_offsets() && is_finite(amax)) {
    const auto limited = [=](int32_t rank) {
      const float value = Bounds::value_of(rank);
      return value < -amax_limit ? -amax_limit : (value > amax_limit ? amax_limit : value);
    };
    grid.stored_offset = round_directed(format.scale, limited(bounds.low), false);
    grid.offset = decode_scale(format.scale, grid.stored_offset);
    scale = divide(limited(bounds.high) - grid.offset, kLargestUnsigned);
    scale = scale < kLeastScale ? kLeastScale : scale;
  }
  if (given != nullptr && is_finite(amax)) {
    grid.stored_scale = load_stored(format.scale, given, 0);
  } else if (format.has_tensor_scale()) {
    const uint8_t nearest = encode_e4m3(divide(scale, tensor_scale));
    grid.stored_scale = nearest == 0 ? 1 : nearest;
  } else {
    grid.stored_scale = round_directed(format.scale, scale, true);
  }
  grid.step = decode_scale(format.scale, grid.stored_scale);
  if (format.has_tensor_scale()) grid.step *= tensor_scale;
  return grid;
}

// The stored byte or nibble for a quotient.
NB_HOST_DEVICE inline uint8_t encode_code(const Format& format, float quotient) {
  if (!format.has_offsets()) return encode_code(format.code, quotient);
  return quotient > 0 ? encode_integer(quotient, kLargestUnsigned) : 0;
}

}  // namespace nb
