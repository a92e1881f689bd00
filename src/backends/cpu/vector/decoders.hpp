// From a vector of stored words to an arithmetic's operands.
//
// A stored word holds kColumns columns of one weight row, and so makes kColumns / kDepth operands.
// Integer operands take their columns in the order that is cheapest to extract; kOrder gives that
// order for eight columns, and the input is put in it too.
#pragma once

#include <array>

#include "backends/cpu/vector/arithmetic.hpp"

HWY_BEFORE_NAMESPACE();
namespace nb::cpu::NB_ISA {

using ColumnOrder = std::array<uint8_t, 8>;

// Moves byte `index` of each word to the top.
HWY_INLINE Words byte_on_top(Words words, int index) { return hn::ShiftLeftSame(words, 24 - 8 * index); }

HWY_INLINE Words byte_as_float(Words words, int index) {
  return bits_of(hn::ConvertTo(kF32, hn::ShiftRight<24>(byte_on_top(words, index))));
}

// Operands that an earlier pass has stored.
template <class Arithmetic>
struct Decoded {
  static constexpr int kColumns = Arithmetic::kDepth;

  explicit HWY_INLINE Decoded(const NibbleTable& /*table*/) {}
  HWY_INLINE Words operand(Words stored, int /*index*/) const { return stored; }
};

template <class Arithmetic>
struct Int8Decoder {
  static constexpr int kColumns = 4;
  static constexpr ColumnOrder kOrder =
      Arithmetic::kDepth == 2 ? ColumnOrder{0, 2, 1, 3, 4, 6, 5, 7} : ColumnOrder{0, 1, 2, 3, 4, 5, 6, 7};

  explicit HWY_INLINE Int8Decoder(const NibbleTable& /*table*/) {}
  HWY_INLINE Words operand(Words stored, int index) const {
    if constexpr (Arithmetic::kDepth == 1) return byte_as_float(stored, index);
    if constexpr (Arithmetic::kDepth == 2) {
      const auto halves = hn::BitCast(kI16, stored);
      return hn::BitCast(kI32, hn::ShiftRight<8>(index == 0 ? hn::ShiftLeft<8>(halves) : halves));
    }
    return hn::BitCast(kI32, hn::BitCast(kU8, stored) + hn::Set(kU8, Arithmetic::kOffset));
  }
};

template <class Arithmetic>
class NibbleDecoder {
 public:
  static constexpr int kColumns = 8;
  static constexpr ColumnOrder kOrder{0, 2, 4, 6, 1, 3, 5, 7};

  explicit HWY_INLINE NibbleDecoder(const NibbleTable& table)
      : table_(hn::BitCast(kU8, hn::LoadDup128(kI8, table.data())) + hn::Set(kU8, Arithmetic::kOffset)) {}
  HWY_INLINE Words operand(Words stored, int index) const {
    const Words shifted = index % 2 == 0 ? stored : hn::ShiftRight<4>(stored);
    const auto nibbles = hn::And(hn::BitCast(kU8, shifted), hn::Set(kU8, 0xF));
    const Words bytes = hn::BitCast(kI32, hn::TableLookupBytes(table_, nibbles));
    return Arithmetic::kDepth == 1 ? byte_as_float(bytes, index / 2) : bytes;
  }

 private:
  hn::Vec<decltype(kU8)> table_;
};

// Never makes an f32 subnormal, which some CPUs are slow on and some programs flush to zero.
struct E4m3Decoder {
  static constexpr int kColumns = 4;

  explicit HWY_INLINE E4m3Decoder(const NibbleTable& /*table*/) {}
  HWY_INLINE Words operand(Words stored, int index) const {
    const Words top = byte_on_top(stored, index);
    const Words field = hn::Set(kI32, 0x7F << 20);
    const Words magnitude = hn::And(hn::ShiftRight<4>(top), field);
    const Floats as_normal = from_bits(magnitude + hn::Set(kI32, 120 << 23));
    // The second is a subnormal code's value, and is the smaller for those codes alone.
    const Floats value = hn::Min(as_normal, hn::MulSub(as_normal, splat(2), splat(0x1p-6F)));
    return hn::Or(bits_of(hn::CopySignToAbs(value, from_bits(top))),
                  hn::VecFromMask(kI32, magnitude == field));
  }
};

}  // namespace nb::cpu::NB_ISA
HWY_AFTER_NAMESPACE();
