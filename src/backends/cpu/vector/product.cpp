// ProductRoutines: the register tiles of the linear layers.
//
// A tile keeps rows x panels x 16 sums in registers over one span, then adds them, times the span's
// scales, to f32 sums in memory. Direct tiles decode weights as they go and read several panels at
// once, which suits the few rows that run at the speed of memory. Decoded tiles read operands that
// were stored once for many rows. Both add in the same order, so they give the same bits.
#include <cstring>
#include <utility>

#include "backends/cpu/vector/decoders.hpp"

HWY_BEFORE_NAMESPACE();
namespace nb::cpu::NB_ISA {
namespace {

constexpr int kVectors = kPanelRows / kLanes;  // across one panel
constexpr int kLine = kPanelRows * 4;          // bytes: one word of each row of a panel
constexpr int kRegisters = HWY_ARCH_X86 && kLanes < 16 ? 16 : 32;

constexpr int kDecodedPanels = kVectors == 1 ? 2 : 1;
constexpr int kDecodedRows = HWY_MIN(kMaxTileRows, (kRegisters - kVectors - 2) / (kVectors * kDecodedPanels));
constexpr int kDirectRows = HWY_MIN(4, kDecodedRows);

// Eight sums in flight hide the latency of a multiply-add.
constexpr int direct_panels(int rows) { return HWY_MAX(1, HWY_MIN(kMaxTilePanels, 8 / (rows * kVectors))); }

HWY_INLINE Words load_words(const std::byte* from) {
  return hn::BitCast(kI32, hn::LoadU(kU8, reinterpret_cast<const uint8_t*>(from)));
}

HWY_INLINE Words broadcast_word(const std::byte* from) {
  float word = 0;
  std::memcpy(&word, from, sizeof word);
  return bits_of(splat(word));
}

template <class Arithmetic, class Decoder, int Rows, int Panels>
void multiply(const Tile& tile) {
  using Sum = typename Arithmetic::Sum;
  constexpr int kOperands = Decoder::kColumns / Arithmetic::kDepth;
  constexpr int kInputPitch = kBlockDepth * 4 / Arithmetic::kDepth;
  constexpr int kFetchStep = HWY_MIN(kLine, kPanelRows * Decoder::kColumns);  // keeps pace with 8-bit codes
  const Decoder decoder(*tile.table);
  const std::byte* input = tile.input;
  const SpanTerms* terms = tile.terms;
  auto weights = tile.weights;
  auto next = tile.next;

  for (int first = 0; first < tile.depth; first += tile.span, ++terms) {
    Sum sums[Rows][Panels * kVectors];
    NB_UNROLL for (int row = 0; row < Rows; ++row) {
      const Words start = hn::Set(kI32, Arithmetic::kOffset == 0 ? 0 : terms[row * kMaxSpans].start);
      NB_UNROLL for (Sum& sum : sums[row]) sum = as<Sum>(start);
    }

    const int64_t lines =
        HWY_MIN(tile.span, tile.depth - first) / kLeastSpan * (kLeastSpan / Decoder::kColumns);
#pragma GCC unroll 2
    for (int64_t line = 0; line < lines; ++line) {
      NB_UNROLL for (int panel = 0; panel < Panels; ++panel) {
        __builtin_prefetch(next[panel], 0, 2);
        NB_UNROLL for (int operand = 0; operand < kOperands; ++operand) {
          Words columns[kVectors];
          NB_UNROLL for (int v = 0; v < kVectors; ++v) {
            columns[v] = decoder.operand(load_words(weights[panel] + v * 4 * kLanes), operand);
          }
          NB_UNROLL for (int row = 0; row < Rows; ++row) {
            const Words inputs = broadcast_word(input + row * kInputPitch + 4 * operand);
            NB_UNROLL for (int v = 0; v < kVectors; ++v) {
              Sum& sum = sums[row][panel * kVectors + v];
              sum = Arithmetic::add(sum, columns[v], inputs);
            }
          }
        }
        weights[panel] += kLine;
        next[panel] += kFetchStep;
      }
      input += 4 * kOperands;
    }

    const int group = (first >> tile.group_shift) * kPanelRows;
    float* totals = tile.sums;
    const int64_t pitch = tile.sums_pitch;
    NB_UNROLL for (int column = 0; column < Panels * kVectors; ++column) {
      const Floats scale = load(tile.scales[column / kVectors] + group + column % kVectors * kLanes);
      NB_UNROLL for (int row = 0; row < Rows; ++row) {
        float* total = totals + row * pitch + column * kLanes;
        const Floats sum = Arithmetic::total(sums[row][column]);
        if constexpr (Arithmetic::kDepth == 1) {
          store(hn::MulAdd(sum, scale, load(total)), total);
        } else {
          store(hn::MulAdd(sum * scale, splat(terms[row * kMaxSpans].scale), load(total)), total);
        }
      }
    }
  }
}

template <class Arithmetic, class Decoder>
void decode(const std::byte* codes, int depth, const NibbleTable& table, std::byte* to) {
  constexpr int kOperands = Decoder::kColumns / Arithmetic::kDepth;
  const Decoder decoder(table);
  for (int column = 0; column < depth; column += Decoder::kColumns, codes += kLine, to += kOperands * kLine) {
    NB_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Words stored = load_words(codes + v * 4 * kLanes);
      NB_UNROLL for (int operand = 0; operand < kOperands; ++operand) {
        hn::StoreU(decoder.operand(stored, operand), kI32,
                   reinterpret_cast<int32_t*>(to + operand * kLine) + v * kLanes);
      }
    }
  }
}

template <class Arithmetic, class Decoder>
void prepare(const int8_t* codes, int depth, int span, std::byte* to, SpanTerms* terms) {
  constexpr int kStep = 16;
  const hn::Full128<int8_t> bytes;
  const hn::Full128<uint8_t> indices;
  const hn::Full128<int16_t> halves;
  const hn::Full128<int32_t> words;
  static constexpr ColumnOrder kOrder = Decoder::kOrder;
  const auto eight = hn::LoadU(hn::Full64<uint8_t>(), kOrder.data());
  const auto order = hn::Combine(indices, eight + hn::Set(hn::Full64<uint8_t>(), 8), eight);

  for (int first = 0; first < depth; first += span, ++terms) {
    [[maybe_unused]] auto sums = hn::Zero(halves);
    for (int i = first; i < HWY_MIN(first + span, depth); i += kStep) {
      const auto ordered = hn::TableLookupBytes(hn::LoadU(bytes, codes + i), hn::BitCast(bytes, order));
      if constexpr (Arithmetic::kDepth == 2) {
        int16_t* wide = reinterpret_cast<int16_t*>(to) + i;
        hn::StoreU(hn::PromoteLowerTo(halves, ordered), halves, wide);
        hn::StoreU(hn::PromoteUpperTo(halves, ordered), halves, wide + kStep / 2);
      } else {
        hn::StoreU(ordered, bytes, reinterpret_cast<int8_t*>(to) + i);
        sums = sums + hn::SatWidenMulPairwiseAdd(halves, hn::Set(indices, 1), ordered);
      }
    }
    if constexpr (Arithmetic::kOffset != 0) {
      terms->start = Arithmetic::start(hn::ReduceSum(words, hn::PromoteEvenTo(words, sums)),
                                       hn::ReduceSum(words, hn::PromoteOddTo(words, sums)));
    }
  }
}

template <class Arithmetic, class Decoder, int... Direct, int... Many>
constexpr Product make_product(std::integer_sequence<int, Direct...> /*rows*/,
                               std::integer_sequence<int, Many...> /*rows*/) {
  Product product{.operand_bytes = 4 / Arithmetic::kDepth,
                  .longest_span = Arithmetic::kLongestSpan,
                  .direct_rows = kDirectRows,
                  .decoded_rows = kDecodedRows,
                  .direct = {TileRoutine{multiply<Arithmetic, Decoder, Direct + 1, direct_panels(Direct + 1)>,
                                         direct_panels(Direct + 1)}...},
                  .decoded = {TileRoutine{multiply<Arithmetic, Decoded<Arithmetic>, Many + 1, kDecodedPanels>,
                                          kDecodedPanels}...},
                  .decode = decode<Arithmetic, Decoder>};
  if constexpr (Arithmetic::kDepth > 1) product.prepare = prepare<Arithmetic, Decoder>;
  return product;
}

template <class Arithmetic, class Decoder>
constexpr Product kProduct = make_product<Arithmetic, Decoder>(
    std::make_integer_sequence<int, kDirectRows>(), std::make_integer_sequence<int, kDecodedRows>());

Product choose(CodeType weight, bool integer_input) {
  switch (weight) {
    case CodeType::e4m3:
      return kProduct<FloatArithmetic, E4m3Decoder>;
    case CodeType::int8:
      return integer_input ? kProduct<Int8Arithmetic, Int8Decoder<Int8Arithmetic>>
                           : kProduct<FloatArithmetic, Int8Decoder<FloatArithmetic>>;
    case CodeType::e2m1:
    case CodeType::int4:
      return integer_input ? kProduct<NibbleArithmetic, NibbleDecoder<NibbleArithmetic>>
                           : kProduct<FloatArithmetic, NibbleDecoder<FloatArithmetic>>;
  }
  __builtin_unreachable();
}

HWY_INLINE Floats e8m0_values(Words exponents) {
  const Words power = hn::Max(hn::ShiftLeft<23>(exponents), bits_of(splat(0x1p-127F)));
  return from_bits(hn::Or(power, hn::VecFromMask(kI32, exponents == hn::Set(kI32, kE8m0Nan))));
}

void widen_scales(ScaleType type, const std::byte* from, int count, float factor, float* to) {
  const hn::Rebind<uint8_t, decltype(kI32)> bytes;
  const E4m3Decoder e4m3({});
  for (int i = 0; i < count; i += kLanes) {
    const Words stored = hn::PromoteTo(kI32, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from) + i));
    store(
        (type == ScaleType::e8m0 ? e8m0_values(stored) : from_bits(e4m3.operand(stored, 0))) * splat(factor),
        to + i);
  }
}

void add_offsets(const float* scales, const float* offsets, const float* inputs, int groups, float* sums) {
  NB_UNROLL for (int lane = 0; lane < kPanelRows; lane += kLanes) {
    Floats sum = load(sums + lane);
    for (int group = 0; group < groups; ++group) {
      const int at = group * kPanelRows + lane;
      sum = hn::MulAdd(hn::MulAdd(load(scales + at), splat(kInt4Bias), load(offsets + at)),
                       splat(inputs[group]), sum);
    }
    store(sum, sums + lane);
  }
}

}  // namespace

extern const ProductRoutines kProducts{choose, widen_scales, add_offsets};

}  // namespace nb::cpu::NB_ISA
HWY_AFTER_NAMESPACE();
