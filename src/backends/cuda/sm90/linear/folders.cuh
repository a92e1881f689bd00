// What a fold does to each format's codes, and when that loses something.
#pragma once

#include <cuda_fp8.h>

#include "backends/cuda/sm90/linear/decoders.cuh"

namespace nb::gpu::linear {

constexpr int kScaleBias = 127;
constexpr uint32_t kMagnitudes = 0x7f7f7f7f;

struct Folded {
  uint4 codes;
  bool nonzero;
  bool lossy;
};

// 2^exponent, or 0 if that is too small.
__device__ inline float power_of_two(int exponent) {
  return __int_as_float(max(exponent + kScaleBias, 0) << 23);
}

// Of an MX scale or an f32 one, which have the same bias and mark NaN alike.
__device__ inline int exponent_of(uint8_t scale) { return scale; }
__device__ inline int exponent_of(float scale) { return __float_as_uint(scale) >> 23 & 0xff; }

__device__ inline float mantissa_of(uint8_t /*scale*/) { return 1; }
__device__ inline float mantissa_of(float scale) {
  return scale == 0 ? 0 : __uint_as_float((__float_as_uint(scale) & ~kInfinityBits) | kScaleBias << 23);
}

// A folder turns a `Unit` of codes, whose scale is `drop` binades under the base, into 16 bytes.
struct Fp4Folder {
  using Unit = uint2;
  using Scale = uint8_t;
  static constexpr int kElements = 16;
  static constexpr int kHeadroom = 6;
  static constexpr int kSpan = 14;

  __device__ static Folded fold(Unit unit, Scale /*scale*/, int drop, uint32_t /*least_code*/) {
    const uint2 table = Fp4AsFp8::table(power_of_two(kHeadroom - drop));
    const auto four = [&](uint32_t nibbles) { return Fp4AsFp8::four(nibbles, table); };
    const bool nonzero = ((unit.x | unit.y) & 0x77777777U) != 0;
    return {{four(unit.x), four(unit.x >> 16), four(unit.y), four(unit.y >> 16)},
            nonzero,
            nonzero && drop > kSpan};
  }
};

struct Fp8Folder {
  using Unit = uint4;
  using Scale = uint8_t;
  static constexpr int kElements = 16;
  static constexpr int kHeadroom = 0;

  __device__ static uint32_t scaled(uint32_t codes, __half2 factor) {
    const auto pair = [&](uint16_t two) -> uint32_t {
      return __nv_cvt_halfraw2_to_fp8x2(__hmul2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3), factor),
                                        __NV_SATFINITE, __NV_E4M3);
    };
    return pair(codes) | pair(codes >> 16) << 16;
  }

  // Whether any code's magnitude is at least `least`, which is at most 0x80.
  __device__ static bool reaches(uint4 codes, uint32_t least) {
    const auto carry = [&](uint32_t word) { return (word & kMagnitudes) + (0x80 - least) * 0x01010101U; };
    return ((carry(codes.x) | carry(codes.y) | carry(codes.z) | carry(codes.w)) & ~kMagnitudes) != 0;
  }

  // Rounding among the subnormals counts as a loss only in a unit with no code of `least_code` or more.
  __device__ static Folded fold(Unit unit, Scale /*scale*/, int drop, uint32_t least_code) {
    const auto apply = [](uint4 codes, int exponent) {
      const __half2 factor = __float2half2_rn(power_of_two(exponent));
      return uint4{scaled(codes.x, factor), scaled(codes.y, factor), scaled(codes.z, factor),
                   scaled(codes.w, factor)};
    };
    const uint4 codes = apply(unit, -drop);
    const bool nonzero = ((unit.x | unit.y | unit.z | unit.w) & kMagnitudes) != 0;
    bool lossy = nonzero && !reaches(codes, least_code);
    if (lossy) {
      const uint4 back = apply(codes, min(drop, 15));
      lossy = drop > 15 || back.x != unit.x || back.y != unit.y || back.z != unit.z || back.w != unit.w;
    }
    return {codes, nonzero, lossy};
  }
};

template <CodeType Code, class StoredScale>
struct HalfFolder {
  using Unit = std::conditional_t<code_bits(Code) == 4, uint32_t, uint2>;
  using Scale = StoredScale;
  static constexpr int kElements = 8;
  static constexpr int kHeadroom = 6;
  static constexpr int kSpan = 20;

  __device__ static Folded fold(Unit unit, Scale scale, int drop, uint32_t /*least_code*/) {
    const uint4 codes = tile::decode8<tile::f16, Code>(uint2{unit});
    const float mantissa = mantissa_of(scale);
    const float factor = mantissa * power_of_two(kHeadroom - drop);
    const auto scaled = [&](uint32_t pair) {
      const float2 values = tile::unpack2<tile::f16>(pair);
      return tile::pack2<tile::f16>(values.x * factor, values.y * factor);
    };
    const bool nonzero = ((codes.x | codes.y | codes.z | codes.w) & 0x7fff7fffU) != 0 && mantissa != 0;
    return {{scaled(codes.x), scaled(codes.y), scaled(codes.z), scaled(codes.w)},
            nonzero,
            nonzero && drop > kSpan};
  }
};

// The last two are for a matrix that the product folds in its registers. The pass only surveys it: the codes
// of their `fold` go unused, and `drop_byte` is what `apply` is later given for a block.
//
// In e5m2, where every value is normal, so that a block's table is one subtraction from the first.
struct Fp4Survey : Fp4Folder {
  static constexpr int kHeadroom = 13;
  static constexpr int kSpan = 26;

  __device__ static Folded fold(Unit unit, Scale scale, int drop, uint32_t least_code) {
    return Fp4Folder::fold(unit, scale, drop - (kSpan - Fp4Folder::kSpan), least_code);
  }
  __device__ static uint8_t drop_byte(int drop) { return drop; }

  // Eight codes, in order.
  __device__ static uint2 apply(uint32_t word, uint32_t drop_bytes, int block) {
    using tile::detail::permute;
    const uint32_t drop = permute(drop_bytes, 0, 0x4440 + block);
    const uint2 table{0x72706c00 - drop * 0x04040400, 0x7a787674 - drop * 0x04040404};
    const uint32_t magnitudes = word & 0x77777777U;
    const auto four = [&](uint32_t picks, uint32_t sign_bytes) {
      return tile::detail::mask_or(permute(word << 4, word, sign_bytes), ~kMagnitudes,
                                   permute(table.x, table.y, picks));
    };
    return {four(magnitudes, 0x5140), four(magnitudes >> 16, 0x7362)};
  }
};

struct Fp8Survey : Fp8Folder {
  static constexpr int kSpan = 14;

  __device__ static Folded fold(Unit unit, Scale scale, int drop, uint32_t least_code) {
    if (Fp8Folder::reaches(unit, min(least_code + 8 * drop, 0x80))) return {{}, true, false};
    const Folded folded = Fp8Folder::fold(unit, scale, drop, least_code);
    return {{}, folded.nonzero, folded.lossy || (folded.nonzero && drop > kSpan)};
  }
  // The high byte of the factor in f16.
  __device__ static uint8_t drop_byte(int drop) { return (15 - drop) << 2; }

  // Four codes.
  __device__ static uint32_t apply(uint32_t word, uint32_t drop_bytes, int block) {
    const uint32_t factor = tile::detail::permute(drop_bytes, 0, 0x0404 + 0x1010 * block);
    return Fp8Folder::scaled(word, reinterpret_cast<const __half2&>(factor));
  }
};

template <class Folder>
concept Surveys = requires { Folder::drop_byte(0); };

}  // namespace nb::gpu::linear
