// Scalar conversions and the scale rules: the definition that every back end matches bit for bit.
// Encoders round to nearest, ties to even, and keep the sign of a zero.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/arithmetic.hpp"

namespace nb {

enum class CodeType : uint8_t { e4m3, e2m1, int8, int4 };
enum class ScaleType : uint8_t { f32, e8m0, e4m3, bf16, f16 };
enum class ScaleRule : uint8_t { floor, even, ceil };

inline constexpr uint32_t kMagnitudeMask = 0x7fffffff;
inline constexpr uint32_t kInfinityBits = 0x7f800000;
inline constexpr uint32_t kNanBits = 0x7fc00000;
inline constexpr uint8_t kE8m0Nan = 255;
inline constexpr int kInt4Bias = 8;              // nibble = code + 8
inline constexpr float kLargestUnsigned = 15;    // of uint4_group's codes
inline constexpr float kLeastScale = 0x1p-126F;  // so that a scale can be inverted

NB_HOST_DEVICE inline uint32_t bits_of(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

NB_HOST_DEVICE inline float float_from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

NB_HOST_DEVICE inline bool is_finite(float value) {
  return (bits_of(value) & kMagnitudeMask) < kInfinityBits;
}
NB_HOST_DEVICE inline bool is_nan(float value) { return (bits_of(value) & kMagnitudeMask) > kInfinityBits; }

// The magnitudes of a small float with subnormals.
template <int kMantissaBits, int kBias>
struct MiniFloat {
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr uint32_t kLeastNormal = kRebias + (1U << 23);
  // The f32 whose last place is worth one subnormal step.
  static constexpr uint32_t kSubnormalBase = kLeastNormal + (uint32_t{kShift} << 23);

  // From the bits of an f32 magnitude; a result past `largest` becomes `largest`.
  NB_HOST_DEVICE static uint32_t encode(uint32_t magnitude, uint32_t largest) {
    if (magnitude < kLeastNormal) {
      return bits_of(float_from_bits(magnitude) + float_from_bits(kSubnormalBase)) - kSubnormalBase;
    }
    const uint32_t odd = (magnitude >> kShift) & 1;
    const uint32_t code = (magnitude - kRebias + (1U << (kShift - 1)) - 1 + odd) >> kShift;
    return code < largest ? code : largest;
  }

  // To the bits of an f32 magnitude.
  NB_HOST_DEVICE static uint32_t decode(uint32_t code) {
    if (code >> kMantissaBits) return (code << kShift) + kRebias;
    return bits_of(float_from_bits(kSubnormalBase + code) - float_from_bits(kSubnormalBase));
  }
};

NB_HOST_DEVICE inline float decode_bf16(uint16_t bits) { return float_from_bits(uint32_t{bits} << 16); }

NB_HOST_DEVICE inline uint16_t encode_bf16(float value) {
  const uint32_t bits = bits_of(value);
  return is_nan(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

NB_HOST_DEVICE inline float decode_f16(uint16_t bits) {
  const uint32_t code = bits & 0x7fffU;
  const uint32_t magnitude = code >= 0x7c00 ? kInfinityBits | code << 13 : MiniFloat<10, 15>::decode(code);
  return float_from_bits((bits & 0x8000U) << 16 | magnitude);
}

// Overflows to infinity, as the hardware does.
NB_HOST_DEVICE inline uint16_t encode_f16(float value) {
  if (is_nan(value)) return 0x7e00;
  const uint32_t bits = bits_of(value);
  return (bits >> 31) << 15 | MiniFloat<10, 15>::encode(bits & kMagnitudeMask, 0x7c00);
}

NB_HOST_DEVICE inline float decode_e4m3(uint8_t bits) {
  const uint32_t code = bits & 0x7fU;
  return float_from_bits((bits & 0x80U) << 24 | (code == 0x7f ? kNanBits : MiniFloat<3, 7>::decode(code)));
}

// Saturates at 448.
NB_HOST_DEVICE inline uint8_t encode_e4m3(float value) {
  if (is_nan(value)) return 0x7f;
  const uint32_t bits = bits_of(value);
  return (bits >> 31) << 7 | MiniFloat<3, 7>::encode(bits & kMagnitudeMask, 0x7e);
}

NB_HOST_DEVICE inline float decode_e2m1(uint8_t nibble) {
  return float_from_bits((nibble & 8U) << 28 | MiniFloat<1, 1>::decode(nibble & 7U));
}

// Saturates at 6.
NB_HOST_DEVICE inline uint8_t encode_e2m1(float value) {
  const uint32_t bits = bits_of(value);
  return (bits >> 31) << 3 | MiniFloat<1, 1>::encode(bits & kMagnitudeMask, 7);
}

// Byte 0 is 2^-127, a subnormal f32.
NB_HOST_DEVICE inline float decode_e8m0(uint8_t byte) {
  if (byte == kE8m0Nan) return float_from_bits(kNanBits);
  return float_from_bits(byte == 0 ? 1U << 22 : uint32_t{byte} << 23);
}

// Saturates at +-largest, which is below 2^22.
NB_HOST_DEVICE inline int encode_integer(float value, float largest) {
  constexpr float kUnitSteps = 0x1.8p23F;  // sums with this have a last place of 1
  const float above = value < -largest ? -largest : value;
  return static_cast<int>(bits_of((above > largest ? largest : above) + kUnitSteps) - bits_of(kUnitSteps));
}

// Returns use.operator()<type>(). A new type fails to compile here, and then in each `use` that lacks it.
NB_CALLS_BACK
template <class Use>
NB_HOST_DEVICE constexpr decltype(auto) visit_code(CodeType type, Use&& use) {
  switch (type) {
    case CodeType::e4m3:
      return use.template operator()<CodeType::e4m3>();
    case CodeType::e2m1:
      return use.template operator()<CodeType::e2m1>();
    case CodeType::int8:
      return use.template operator()<CodeType::int8>();
    case CodeType::int4:
      return use.template operator()<CodeType::int4>();
  }
  __builtin_unreachable();
}

NB_HOST_DEVICE constexpr int code_bits(CodeType type) {
  switch (type) {
    case CodeType::e4m3:
    case CodeType::int8:
      return 8;
    case CodeType::e2m1:
    case CodeType::int4:
      return 4;
  }
  __builtin_unreachable();
}

NB_HOST_DEVICE constexpr float largest_code(CodeType type) {
  switch (type) {
    case CodeType::e4m3:
      return 448;
    case CodeType::e2m1:
      return 6;
    case CodeType::int8:
      return 127;
    case CodeType::int4:
      return 7;
  }
  __builtin_unreachable();
}

// The stored byte or nibble for x / scale. NaN, as under a NaN scale, gives the code for zero.
NB_HOST_DEVICE inline uint8_t encode_code(CodeType type, float quotient) {
  const float value = is_nan(quotient) ? 0 : quotient;
  switch (type) {
    case CodeType::e4m3:
      return encode_e4m3(value);
    case CodeType::e2m1:
      return encode_e2m1(value);
    case CodeType::int8:
      return encode_integer(value, largest_code(type));
    case CodeType::int4:
      return encode_integer(value, largest_code(type)) + kInt4Bias;
  }
  __builtin_unreachable();
}

NB_HOST_DEVICE inline float decode_code(CodeType type, uint8_t stored) {
  switch (type) {
    case CodeType::e4m3:
      return decode_e4m3(stored);
    case CodeType::e2m1:
      return decode_e2m1(stored);
    case CodeType::int8:
      return static_cast<int8_t>(stored);
    case CodeType::int4:
      return static_cast<float>(stored - kInt4Bias);
  }
  __builtin_unreachable();
}

NB_HOST_DEVICE constexpr int scale_bytes(ScaleType type) {
  switch (type) {
    case ScaleType::f32:
      return 4;
    case ScaleType::bf16:
    case ScaleType::f16:
      return 2;
    case ScaleType::e8m0:
    case ScaleType::e4m3:
      return 1;
  }
  __builtin_unreachable();
}

NB_HOST_DEVICE inline float decode_scale(ScaleType type, uint32_t stored) {
  switch (type) {
    case ScaleType::f32:
      return float_from_bits(stored);
    case ScaleType::e8m0:
      return decode_e8m0(stored);
    case ScaleType::e4m3:
      return decode_e4m3(stored);
    case ScaleType::bf16:
      return decode_bf16(stored);
    case ScaleType::f16:
      return decode_f16(stored);
  }
  __builtin_unreachable();
}

// The bits of one of an array of scales or offsets.
NB_HOST_DEVICE inline uint32_t load_stored(ScaleType type, const void* array, int64_t index) {
  if (scale_bytes(type) == 4) return bits_of(static_cast<const float*>(array)[index]);
  return scale_bytes(type) == 2 ? static_cast<const uint16_t*>(array)[index]
                                : static_cast<const uint8_t*>(array)[index];
}

NB_HOST_DEVICE inline void store_stored(ScaleType type, void* array, int64_t index, uint32_t stored) {
  if (scale_bytes(type) == 4) {
    static_cast<float*>(array)[index] = float_from_bits(stored);
  } else if (scale_bytes(type) == 2) {
    static_cast<uint16_t*>(array)[index] = stored;
  } else {
    static_cast<uint8_t*>(array)[index] = stored;
  }
}

NB_HOST_DEVICE inline float load_scale(ScaleType type, const void* array, int64_t index) {
  return decode_scale(type, load_stored(type, array, index));
}

// Correctly rounded, under fast-math flags too.
NB_HOST_DEVICE inline float divide(float dividend, float divisor) {
#ifdef __CUDA_ARCH__
  return __fdiv_rn(dividend, divisor);
#else
  return dividend / divisor;
#endif
}

// In both scale rules `amax` is the block's largest magnitude, and must be NaN or infinite if any
// element is. An integer maximum over `bits_of(x) & kMagnitudeMask` gives that.
NB_HOST_DEVICE inline float f32_scale(CodeType type, float amax, float amax_limit) {
  if (!is_finite(amax)) return float_from_bits(kNanBits);
  const float scale = divide(amax < amax_limit ? amax : amax_limit, largest_code(type));
  return scale < kLeastScale ? kLeastScale : scale;
}

NB_HOST_DEVICE inline uint8_t e8m0_scale(CodeType type, ScaleRule rule, float amax, float amax_limit) {
  constexpr uint32_t kMantissaMask = (1U << 23) - 1;
  if (!is_finite(amax)) return kE8m0Nan;
  const uint32_t largest = bits_of(largest_code(type));
  const uint32_t half_step = type == CodeType::e2m1 ? 1U << 21 : 1U << 19;
  // The addition carries into the exponent exactly when the rule asks for the next power of two.
  uint32_t bits = bits_of(amax < amax_limit ? amax : amax_limit);
  if (rule == ScaleRule::even) bits += half_step;
  if (rule == ScaleRule::ceil) bits += kMantissaMask - (largest & kMantissaMask);
  const int byte = static_cast<int>(bits >> 23) - static_cast<int>(largest >> 23) + 127;
  return byte < 0 ? 0 : byte;
}

}  // namespace nb
