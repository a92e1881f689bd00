// Powers of two as e4m3 codes, without the special-function unit, whose rate would limit 8-bit attention.
//
// The integer 1024 * (x + 15), read as an f16, is 2^x at whole numbers and a straight line between them,
// which is up to 6% high. The errors of that line and of the one half a binade on nearly cancel, and their
// sum is within 0.8% of a multiple of 2^x. Both halves of a word take these steps together. From sm_89.
#pragma once

#include "backends/cuda/tile/decode.cuh"

namespace nb::gpu::tile {

// An exponent is the integer kExp2Unit * x + kExp2Bias, which allows for the sum's size.
constexpr float kExp2Unit = 1024;
constexpr float kExp2Bias = 13.943F * kExp2Unit;

// A float of this size has the bits of the integer 1, so a product with it rounds to an integer.
constexpr float kIntegerStep = 0x1p-149F;

// Each exponent comes times kIntegerStep, and its x is under 8.81. One of 0 or less gives 0, and NaN gives
// NaN.
__device__ inline uint32_t exp2_e4m3(float4 exponents) {
  const auto powers = [](float first, float second) {
    constexpr uint32_t kHalfBinade = detail::twice(512);
    constexpr uint32_t kRootOfHalf = detail::twice(0x39a8);
    uint32_t pair = 0;
    asm("cvt.pack.sat.u16.s32 %0, %1, %2;"
        : "=r"(pair)
        : "r"(__float_as_int(second)), "r"(__float_as_int(first)));
    return detail::fma2<f16>(pair + kHalfBinade, kRootOfHalf, pair);
  };
  uint32_t codes = 0;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1; cvt.rn.satfinite.e4m3x2.f16x2 high, %2;"
      " mov.b32 %0, {low, high};}"
      : "=r"(codes)
      : "r"(powers(exponents.x, exponents.y)), "r"(powers(exponents.z, exponents.w)));
  return codes;
}

}  // namespace nb::gpu::tile
