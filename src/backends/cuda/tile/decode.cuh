// Widens codes to pairs of 16-bit floats, exactly and in order: the first of each pair is the low half.
#pragma once

#include "backends/cuda/tile/element.cuh"
#include "core/codec.hpp"

namespace nb::gpu::tile {
namespace detail {

// Each nibble of `picks` names a byte of (low, high); adding 8 fills the byte with that one's top bit.
__device__ inline uint32_t permute(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t bytes = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(picks));
  return bytes;
}

// (value & mask) | extra. The compiler spends two instructions on it when both are constants.
__device__ inline uint32_t mask_or(uint32_t value, uint32_t mask, uint32_t extra) {
  uint32_t bits = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(value), "r"(mask), "r"(extra));
  return bits;
}

__device__ inline uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
  uint32_t bits = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(bits) : "r"(mask), "r"(where_set), "r"(elsewhere));
  return bits;
}

constexpr uint32_t twice(uint32_t half) { return half << 16 | half; }

template <class T>
constexpr bool kIsBf16 = std::is_same_v<T, bf16>;

template <class T>
__device__ inline uint32_t fma2(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair = 0;
  if constexpr (kIsBf16<T>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

template <class T>
__device__ inline uint32_t add2(uint32_t a, uint32_t b) {
  return fma2<T>(a, twice(kIsBf16<T> ? 0x3f80 : 0x3c00), b);
}

template <class T>
__device__ inline uint32_t low_nibbles_to_int4(uint32_t halves) {
  return add2<T>(mask_or(halves, twice(0x000f), twice(kIsBf16<T> ? 0x4300 : 0x6400)),
                 twice(kIsBf16<T> ? 0xc308 : 0xe408));
}

// Only seven bits fit, so the eighth chooses between taking away 128 and 256.
__device__ inline uint32_t low_bytes_to_int8_in_bf16(uint32_t halves) {
  return add2<bf16>(mask_or(halves, twice(0x007f), twice(0x4300)),
                    mask_or(halves, twice(0x0080), twice(0xc300)));
}

}  // namespace detail

template <class T>
__device__ inline uint32_t multiply2(uint32_t a, uint32_t b) {
  return detail::fma2<T>(a, b, detail::twice(0x8000));
}

// An f32 scale as the sum of two bf16, the smaller in the low half, so that a value is rounded only once.
__device__ inline uint32_t split_scale(uint32_t bits) {
  const float high = __uint_as_float(bits & 0xffff0000U);
  return pack2<bf16>(__uint_as_float(bits) - high, high);
}

// Pair `index` (0 or 1) of a word of 8-bit codes, or (0 to 3) of a word of 4-bit codes.
//
// A float code's exponent and mantissa are moved to the foot of T's exponent, where subnormals line up,
// and a product restores the bias. An integer is put in the mantissa of a float whose last place is 1.
template <class T, CodeType Code>
__device__ inline uint32_t decode_pair(uint32_t word, uint32_t index) {
  using namespace detail;
  if constexpr (Code == CodeType::e2m1) {
    const uint32_t nibbles = permute(word & 0x0f0f0f0fU, word >> 4 & 0x0f0f0f0fU, 0x8480 + 0x0101 * index);
    if constexpr (kIsBf16<T>) {
      // One product makes two copies: one for the sign, one for the rest.
      return multiply2<T>(nibbles * 0x1040U & twice(0x81c0), twice(0x7e80));
    } else {
      return multiply2<T>(mask_or(nibbles << 12, twice(0x8000), nibbles << 9 & twice(0x0e00)), twice(0x7400));
    }
  } else if constexpr (Code == CodeType::int4) {
    return low_nibbles_to_int4<T>(permute(word, word >> 4, 0x0400 + 0x0101 * index));
  } else if constexpr (Code == CodeType::int8) {
    if constexpr (kIsBf16<T>) {
      return low_bytes_to_int8_in_bf16(permute(word, 0, 0x4140 + 0x0202 * index));
    } else {
      return add2<T>(permute(word ^ 0x80808080U, 0x64, 0x4140 + 0x0202 * index), twice(0xe480));
    }
  } else {
    static_assert(Code == CodeType::e4m3);
#if __CUDA_ARCH__ >= 890
    if constexpr (!kIsBf16<T>) {
      uint32_t pair = 0;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(word >> 16 * index)));
      return pair;
    }
#endif
    const uint32_t extended = permute(word, 0, 0x9180 + 0x2222 * index);
    const uint32_t nan = permute((word & 0x7f7f7f7fU) + 0x01010101U, 0, 0x9988 + 0x2222 * index);
    if constexpr (kIsBf16<T>) {
      return multiply2<T>(mask_or(extended << 4, twice(0x87f0), nan), twice(0x7b80));
    } else {
      return multiply2<T>(mask_or(extended << 7, twice(0xbf80), nan), twice(0x5c00));
    }
  }
}

// Eight codes: all of `words` if they have 8 bits, else its first word.
template <class T, CodeType Code>
__device__ inline uint4 decode8(uint2 words) {
  constexpr bool kNibbles = code_bits(Code) == 4;
  const uint32_t second = kNibbles ? words.x : words.y;
  return {decode_pair<T, Code>(words.x, 0), decode_pair<T, Code>(words.x, 1),
          decode_pair<T, Code>(second, kNibbles ? 2 : 0), decode_pair<T, Code>(second, kNibbles ? 3 : 1)};
}

template <class T>
__device__ inline uint4 multiply8(uint4 pairs, uint32_t factors) {
  return {multiply2<T>(pairs.x, factors), multiply2<T>(pairs.y, factors), multiply2<T>(pairs.z, factors),
          multiply2<T>(pairs.w, factors)};
}

template <class T>
__device__ inline uint4 fma8(uint4 pairs, uint32_t factors, uint32_t terms) {
  using detail::fma2;
  return {fma2<T>(pairs.x, factors, terms), fma2<T>(pairs.y, factors, terms),
          fma2<T>(pairs.z, factors, terms), fma2<T>(pairs.w, factors, terms)};
}

// Eight 16-bit elements in the order 0, 4, 1, 5, 2, 6, 3, 7, in which nibbles are cheapest to decode.
__device__ inline uint4 interleave_halves(uint4 pairs) {
  using detail::permute;
  return {permute(pairs.x, pairs.z, 0x5410), permute(pairs.x, pairs.z, 0x7632),
          permute(pairs.y, pairs.w, 0x5410), permute(pairs.y, pairs.w, 0x7632)};
}

template <class T>
__device__ inline uint4 decode_int4_interleaved(uint32_t word) {
  using detail::low_nibbles_to_int4;
  return {low_nibbles_to_int4<T>(word), low_nibbles_to_int4<T>(word >> 4), low_nibbles_to_int4<T>(word >> 8),
          low_nibbles_to_int4<T>(word >> 12)};
}

// One half of a pair, twice over. A product takes it from there with no instruction of its own.
__device__ inline uint32_t both_halves(uint32_t pair, int half) {
  uint32_t bits = 0;
  if (half == 0) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(bits) : "r"(pair));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(bits) : "r"(pair));
  }
  return bits;
}

// To bf16, times 2^-126.
__device__ inline uint4 spread_e2m1_interleaved(uint32_t word) {
  using namespace detail;
  // Each of these has two codes per half with the sign 9 bits above the rest, as in bf16, and 4 bits apart.
  const uint32_t low = select_bits(twice(0x8800), word << 8, word << 2);
  const uint32_t high = select_bits(twice(0x8800), word, word >> 6);
  constexpr uint32_t kUsed = twice(0x81c0);
  return {low << 4 & kUsed, low & kUsed, high << 4 & kUsed, high & kUsed};
}

// 2^126 times the MX scale in each half, which fits bf16 up to this byte.
constexpr uint32_t kLargestJoinedScale = 128;
__device__ inline uint32_t joined_factors(uint32_t scale_bytes) {
  return (scale_bytes + detail::twice(126)) << 7;
}

// To bf16, times an MX scale that can be joined.
__device__ inline uint4 decode_e2m1_interleaved(uint32_t word, uint32_t scale_byte) {
  return multiply8<bf16>(spread_e2m1_interleaved(word), (scale_byte + 126) * detail::twice(0x80));
}

// The same with any scale.
__device__ inline uint4 decode_mxfp4_interleaved(uint32_t word, float scale) {
  return multiply8<bf16>(decode_e2m1_interleaved(word, 127), pack2<bf16>(scale, scale));
}

}  // namespace nb::gpu::tile
