// The ways to multiply a panel by an input row.
//
// An operand is a vector of 32-bit words, one per weight row, each holding kDepth neighbouring
// columns; the input's word for those columns is broadcast. An arithmetic adds their products to a
// sum per lane, over one span of at most kLongestSpan columns.
#pragma once

#include "backends/cpu/vector/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace nb::cpu::NB_ISA {

// Integer sums are the compiler's own vectors. x86's intrinsics have one type for all lane widths, and
// GCC would copy each sum at each step to cast it.
using WordSums = int32_t __attribute__((vector_size(4 * kLanes)));
using HalfSums = uint16_t __attribute__((vector_size(4 * kLanes)));

template <class To, class From>
HWY_INLINE To as(From vector) {
  return __builtin_bit_cast(To, vector);
}

struct FloatArithmetic {
  using Sum = Floats;
  static constexpr int kDepth = 1;
  static constexpr int kLongestSpan = 128;
  static constexpr int kOffset = 0;

  static HWY_INLINE Floats add(Floats sum, Words weights, Words inputs) {
    return hn::MulAdd(from_bits(weights), from_bits(inputs), sum);
  }
  static HWY_INLINE Floats total(Floats sum) { return sum; }
};

// Pairs of 16-bit integers: the fastest way that cannot saturate on full-range INT8, short of a dot product.
struct PairArithmetic {
  using Sum = WordSums;
  static constexpr int kDepth = 2;
  static constexpr int kLongestSpan = kBlockDepth;
  static constexpr int kOffset = 0;

  static HWY_INLINE Sum add(Sum sum, Words weights, Words inputs) {
    return sum +
           as<Sum>(hn::WidenMulPairwiseAdd(kI32, hn::BitCast(kI16, weights), hn::BitCast(kI16, inputs)));
  }
  static HWY_INLINE Floats total(Sum sum) { return hn::ConvertTo(kF32, as<Words>(sum)); }
};

// Four bytes into two 16-bit sums, for weights within +-12, which an offset makes unsigned. The sums
// may wrap on the way: over 32 columns each ends within 16 * 12 * 128.
struct SmallQuadArithmetic {
  using Sum = HalfSums;
  static constexpr int kDepth = 4;
  static constexpr int kLongestSpan = 32;
  static constexpr int kOffset = 12;

  // From the sums of the inputs that stand in the low and in the high halves of their words.
  static HWY_INLINE int32_t start(int32_t low, int32_t high) {
    return static_cast<int32_t>(static_cast<uint16_t>(-kOffset * low) | static_cast<uint32_t>(-kOffset * high)
                                                                            << 16U);
  }
  static HWY_INLINE Sum add(Sum sum, Words weights, Words inputs) {
    const auto products =
        hn::SatWidenMulPairwiseAdd(kI16, hn::BitCast(kU8, weights), hn::BitCast(kI8, inputs));
    return sum + as<Sum>(products);
  }
  static HWY_INLINE Floats total(Sum sum) {
    return hn::ConvertTo(kF32,
                         hn::WidenMulPairwiseAdd(kI32, as<hn::Vec<decltype(kI16)>>(sum), hn::Set(kI16, 1)));
  }
};

#if defined(NB_ISA_VNNI) || defined(NB_ISA_SDOT)

// Four bytes in one instruction. Highway offers these only with targets that leave out Cascade Lake
// and Neoverse N1, hence the assembly. x86 wants unsigned weights.
struct DotArithmetic {
  using Sum = Words;
  static constexpr int kDepth = 4;
  static constexpr int kLongestSpan = kBlockDepth;
  static constexpr int kOffset = HWY_ARCH_X86 ? 128 : 0;

  static HWY_INLINE int32_t start(int32_t low, int32_t high) { return -kOffset * (low + high); }
  static HWY_INLINE Words add(Words sum, Words weights, Words inputs) {
#ifdef NB_ISA_VNNI
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(weights.raw), "v"(inputs.raw));
#elif defined(__ARM_FEATURE_DOTPROD)  // the directive below would lower such a build's architecture
    sum.raw = vdotq_s32(sum.raw, vreinterpretq_s8_s32(weights.raw), vreinterpretq_s8_s32(inputs.raw));
#else
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum.raw)
        : "w"(weights.raw), "w"(inputs.raw));
#endif
    return sum;
  }
  static HWY_INLINE Floats total(Words sum) { return hn::ConvertTo(kF32, sum); }
};

using Int8Arithmetic = DotArithmetic;
using NibbleArithmetic = DotArithmetic;

#else

using Int8Arithmetic = PairArithmetic;
using NibbleArithmetic = SmallQuadArithmetic;

#endif

}  // namespace nb::cpu::NB_ISA
HWY_AFTER_NAMESPACE();
