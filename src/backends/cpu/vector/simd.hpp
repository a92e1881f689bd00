// Vector types and arithmetic that this folder's files share. Each file is compiled once per
// instruction set, into the namespace NB_ISA.
#pragma once

#include <hwy/highway.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "backends/cpu/routines.hpp"

#define NB_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace nb::cpu::NB_ISA {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<int32_t> kI32;
inline constexpr hn::ScalableTag<int16_t> kI16;
inline constexpr hn::ScalableTag<int8_t> kI8;
inline constexpr hn::ScalableTag<uint8_t> kU8;
inline constexpr int kLanes = HWY_LANES(float);
static_assert(kLanes >= 4 && kWidestVector % kLanes == 0);

using Floats = hn::Vec<decltype(kF32)>;
using Words = hn::Vec<decltype(kI32)>;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Adding this to a small float leaves the nearest integer, ties to even, in the sum's low bits.
inline constexpr float kRounder = 0x1.8p23F;

HWY_INLINE Floats splat(float value) { return hn::Set(kF32, value); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kF32, from); }
HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kF32, to); }
HWY_INLINE Words bits_of(Floats values) { return hn::BitCast(kI32, values); }
HWY_INLINE Floats from_bits(Words bits) { return hn::BitCast(kF32, bits); }

// e^x for x <= 0, within 3e-7 of its value; 0 below -87, and NaN for NaN.
HWY_INLINE Floats exp_nonpositive(Floats x) {
  const Floats rounder = splat(kRounder + 127);
  const Floats biased = hn::MulAdd(x, splat(1.44269504F), rounder);
  const Floats rest = hn::NegMulAdd(biased - rounder, splat(0.693147181F), x);
  Floats series = hn::MulAdd(rest, splat(1.0F / 720), splat(1.0F / 120));
  series = hn::MulAdd(series, rest, splat(1.0F / 24));
  series = hn::MulAdd(series, rest, splat(1.0F / 6));
  series = hn::MulAdd(series, rest, splat(0.5F));
  series = hn::MulAdd(series, rest, splat(1));
  series = hn::MulAdd(series, rest, splat(1));
  return hn::IfThenZeroElse(x < splat(-87), series * from_bits(hn::ShiftLeft<23>(bits_of(biased))));
}

// A float format with few bits, subnormals and no infinity.
template <int MantissaBits, int LeastExponent, int Largest>
struct SmallFloat {
  // The power of two at or below a magnitude, which sets the spacing of its neighbours.
  static HWY_INLINE Floats binade(Floats magnitude) {
    const Words exponent = hn::And(bits_of(magnitude), hn::Set(kI32, 0x7F800000));
    return hn::Max(from_bits(exponent), from_bits(hn::Set(kI32, (127 + LeastExponent) << 23)));
  }

  // The float whose last bit is worth that spacing: adding it rounds to this format.
  static HWY_INLINE Floats rounder(Floats magnitude) {
    return from_bits(bits_of(binade(magnitude)) + hn::Set(kI32, (23 - MantissaBits) << 23));
  }

  static HWY_INLINE Floats saturated(Floats values) { return hn::Min(hn::Abs(values), splat(Largest)); }

  static HWY_INLINE Floats nearest(Floats values) {
    const Floats magnitude = saturated(values);
    const Floats added = rounder(magnitude);
    return hn::CopySignToAbs((magnitude + added) - added, values);
  }

  template <int SignBit>
  static HWY_INLINE Words code(Floats values) {
    const Floats magnitude = saturated(values);
    const Floats added = rounder(magnitude);
    const Words steps = bits_of(magnitude + added) - bits_of(added);
    const Words exponent = hn::ShiftRight<23 - MantissaBits>(bits_of(binade(magnitude))) -
                           hn::Set(kI32, (127 + LeastExponent) << MantissaBits);
    return hn::Or(steps + exponent, hn::And(hn::BroadcastSignBit(bits_of(values)), hn::Set(kI32, SignBit)));
  }
};

using E4m3 = SmallFloat<3, -6, 448>;
using E2m1 = SmallFloat<1, 0, 6>;

}  // namespace nb::cpu::NB_ISA
HWY_AFTER_NAMESPACE();
