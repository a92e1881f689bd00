// Rounds floats to packed codes, with the results of core/codec.hpp in fewer instructions.
#pragma once

#include "backends/cuda/tile/element.cuh"
#include "core/codec.hpp"

namespace nb::gpu::tile {
namespace detail {

// Adding this rounds to an integer, which then stands in the low bits.
constexpr float kUnitSteps = 0x1.8p23F;
constexpr uint32_t kUnitStepsBits = 0x4b400000;

// Packs the non-negative integers that `round` leaves on top of kUnitSteps, `Bits` apart.
template <int Bits, class Round>
__device__ inline uint32_t pack_rounded(const float* values, Round round) {
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 32 / Bits; ++i)
    word += (__float_as_uint(round(values[i])) - kUnitStepsBits) << Bits * i;
  return word;
}

}  // namespace detail

// One word of codes from 4 or 8 values, none of them NaN. Those that are `InRange` need no saturating.
template <CodeType Code, bool InRange = false>
__device__ inline uint32_t encode_word(const float* values) {
  using namespace detail;
  if constexpr (Code == CodeType::e4m3) {
#if __CUDA_ARCH__ >= 890
    return pack4_e4m3(values[0], values[1], values[2], values[3]);
#else
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) word |= uint32_t{encode_e4m3(values[i])} << 8 * i;
    return word;
#endif
  } else if constexpr (Code == CodeType::e2m1) {
    uint32_t signs = 0;
#pragma unroll
    for (int i = 7; i >= 0; --i) signs = __funnelshift_l(__float_as_uint(values[i]), signs, 4);
    // The codes lie on three lines, of slopes 2, 1 and 1/2, and each line is above the others' codes.
    return (signs & 0x88888888U) | pack_rounded<4>(values, [](float value) {
             const float size = fabsf(value);
             const auto line = [&](float slope, float start) {
               return __float_as_uint(fmaf(size, slope, kUnitSteps + start));
             };
             return __uint_as_float(
                 min(__vimin3_u32(line(2, 0), line(1, 2), line(0.5F, 4)), kUnitStepsBits + 7));
           });
  } else {
    static_assert(Code == CodeType::int8 || Code == CodeType::int4);
    const uint32_t biased = pack_rounded<code_bits(Code)>(values, [](float value) {
      constexpr float kLargest = largest_code(Code);
      return (InRange ? value : fminf(fmaxf(value, -kLargest), kLargest)) + (kUnitSteps + kLargest + 1);
    });
    return Code == CodeType::int8 ? biased ^ 0x80808080U : biased;
  }
}

}  // namespace nb::gpu::tile
