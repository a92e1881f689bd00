// The product with swapped operands by wgmma, for 32 to 256 tokens. Weights are the 64-row operand, the only
// one that can come from registers. The input stays in shared memory, which fixes the order of K: of each
// eight elements, a lane needs the pair that has its place in the quad.
//
// A warpgroup has 64 rows, and decodes parts of 32 elements while the tensor cores work for the others.
#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/wgmma.cuh"
#include "backends/cuda/sm90/linear/swapped_block.cuh"
#include "backends/cuda/tile/decode.cuh"
#include "backends/cuda/tile/swizzle.hpp"

namespace nb::gpu::linear {
namespace {

using tile::detail::permute;
using tile::detail::twice;

constexpr int kRows = kWgmmaWarpRows / 8;
constexpr int kParts = kWgmmaStep / 32;
template <int Tokens>
using Block = SwappedBlock<Tokens, kRows>;

// A step's scales as bf16. An MXFP4 scale joins the factor that decoding needs anyway, as far as their
// product fits. NVFP4's take in all of that factor but kNvfp4Rest. Any other scale is split in two.
template <CodeType Code, ScaleSpan Kind>
constexpr bool kMayHaveOffsets = Code == CodeType::int4 && Kind == ScaleSpan::part;

template <CodeType Code, ScaleSpan Kind>
class StepFactors {
 public:
  template <int Count>
  __device__ explicit StepFactors(const Words<Count>& stored) : bytes_(stored.words[0]) {
    if constexpr (Kind == ScaleSpan::half) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) own_[row] = tile::nvfp4_factors(stored.words[row]);
    } else if constexpr (Code == CodeType::e2m1) {
      has_rest_ = !__all_sync(~0U, can_join(bytes_));
    } else if constexpr (Kind != ScaleSpan::mx) {
#pragma unroll
      for (int index = 0; index < Count; ++index) own_[index] = tile::split_scale(stored.words[index]);
    }
  }

  __device__ void set_offsets(const Words<kRows>& scales, const Words<kRows>& offsets) {
    const auto centred = [&](int row) {
      return tile::centred_offset(__uint_as_float(scales.words[row]), __uint_as_float(offsets.words[row]));
    };
    own_offsets_ = tile::pack2<tile::bf16>(centred(0), centred(1));
  }

  // For each part in turn.
  __device__ void apply(uint32_t (&pairs)[4], int row, int part) {
    using tile::bf16;
    if constexpr (Kind == ScaleSpan::row) return;
    if (kMayHaveOffsets<Code, Kind> && row == 0) offsets_ = from_quad(own_offsets_, part);
    if (Kind == ScaleSpan::part || Kind == ScaleSpan::half) present_[row] = from_quad(own_[row], part);
    if (Kind == ScaleSpan::run && part == 0) present_[row] = from_quad(own_[0], row);
    if (Kind == ScaleSpan::mx && part % 2 == 0) present_[row] = from_quad(mx_factors(part / 2), row);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      using tile::detail::fma2;
      uint32_t& pair = pairs[index];
      const auto half = [&](int which) { return tile::both_halves(present_[row], which); };
      if constexpr (Kind == ScaleSpan::mx || Kind == ScaleSpan::half) {
        pair = tile::multiply2<bf16>(pair, half(Kind == ScaleSpan::mx ? part % 2 : index / 2));
      } else if constexpr (kMayHaveOffsets<Code, Kind>) {
        pair = fma2<bf16>(pair, half(1), fma2<bf16>(pair, half(0), tile::both_halves(offsets_, row)));
      } else {
        pair = fma2<bf16>(pair, half(1), tile::multiply2<bf16>(pair, half(0)));
      }
    }
  }

  // What could not be joined.
  template <int Parts>
  __device__ void apply_rest(uint32_t (&pairs)[Parts][kRows][4], int first_part) const {
    if (!has_rest_) return;
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      const uint32_t byte = bytes_ >> 8 * (first_part + part) & 255;
      const float rest = decode_e8m0(byte == kE8m0Nan ? byte : max(byte, tile::kLargestJoinedScale) - 1);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const uint32_t factor = from_quad(tile::pack2<tile::bf16>(rest, rest), row);
#pragma unroll
        for (uint32_t& pair : pairs[part][row]) pair = tile::multiply2<tile::bf16>(pair, factor);
      }
    }
  }

 private:
  __device__ uint32_t mx_factors(int pair) const {
    const uint32_t bytes = scale_pair(bytes_, pair);
    if constexpr (Code == CodeType::e2m1)
      return tile::joined_factors(__vminu2(bytes, twice(tile::kLargestJoinedScale)));
    return tile::pack2<tile::bf16>(decode_e8m0(bytes & 255), decode_e8m0(bytes >> 16));
  }

  uint32_t bytes_;
  bool has_rest_ = false;
  uint32_t own_[kRows] = {};
  uint32_t present_[kRows] = {};
  uint32_t own_offsets_ = 0;  // of both rows, as are the present ones
  uint32_t offsets_ = 0;
};

// A lane's codes for `Batch` parts. `load` takes the address of the stage's weights plus `offset`.
template <class T, CodeType Code, int Batch>
class OrderedCodes {
  static constexpr int kVectors = code_bits(Code) / 4;  // in a part
  static constexpr int kPitch = kParts * kVectors * 16;

 public:
  __device__ static uint32_t offset(int warp_row) {
    return tile::swizzled<kPitch>(warp_row + lane_row<kRows>(0), 0);
  }

  __device__ void load(uint32_t address, int first_part) {
#pragma unroll
    for (int index = 0; index < Batch * kVectors; ++index) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const uint32_t place = address ^ tile::swizzled<kPitch>(row, 16 * (first_part * kVectors + index));
        vectors_[row][index] = *static_cast<const uint4*>(__cvta_shared_to_generic(place));
      }
    }
  }

  __device__ uint4 decode(int row, int part) const {
    const uint4 first = vectors_[row][part % Batch * kVectors];
    if constexpr (kVectors == 1) {
      return {from_nibbles(first.x), from_nibbles(first.y), from_nibbles(first.z), from_nibbles(first.w)};
    } else {
      const uint4 second = vectors_[row][part % Batch * kVectors + 1];
      return {from_bytes(first.x, first.y), from_bytes(first.z, first.w), from_bytes(second.x, second.y),
              from_bytes(second.z, second.w)};
    }
  }

 private:
  __device__ static uint32_t from_nibbles(uint32_t word) {
    const uint32_t place = threadIdx.x % 4;
    if constexpr (Code == CodeType::int4) {
      return tile::detail::low_nibbles_to_int4<T>(permute(word, word >> 4, 0x0400 + 0x0101 * place));
    } else {
      // Each code heads a byte whose sign fills the next. The result is 2^-126 times its value.
      return permute(word << 4, word, 0xc480 + 0x1111 * place) << 2 & twice(0x81c0);
    }
  }

  __device__ static uint32_t from_bytes(uint32_t low, uint32_t high) {
    const uint32_t place = threadIdx.x % 4;
    if constexpr (Code == CodeType::e4m3 && !tile::detail::kIsBf16<T>) {
      return tile::decode_pair<T, Code>(permute(low, high, 0x10 + 0x22 * place), 0);
    } else {
      const uint32_t extended = permute(low, high, 0x9180 + 0x2222 * place);
      if constexpr (Code == CodeType::e4m3) {
        // The NaN code reads as 480, the only value that the second product takes to infinity.
        const uint32_t pair = tile::multiply2<T>(extended << 4 & twice(0x87f0), twice(0x7b80));
        return tile::detail::fma2<T>(tile::multiply2<T>(pair, twice(0x7b10)), 0, pair);
      } else if constexpr (tile::detail::kIsBf16<T>) {
        return tile::detail::low_bytes_to_int8_in_bf16(extended);
      } else {
        return tile::detail::add2<T>((extended & twice(0x00ff)) ^ twice(0x6480), twice(0xe480));
      }
    }
  }

  uint4 vectors_[kRows][Batch * kVectors];
};

// The same for MXFP4 beside an interleaved input, where a lane has whole words, at two thirds of the cost.
class InterleavedCodes {
  static constexpr int kPitch = kParts * 16;

 public:
  __device__ static uint32_t offset(int warp_row) {
    const int lane = threadIdx.x % 32;
    return tile::swizzled<kPitch>(warp_row + quad_row<kRows>(lane % 8, lane / 8 % 2), lane / 16 * 16);
  }
  __device__ void load(uint32_t address, int first_part) {
    if (first_part % 2 == 0) words_ = ptx::load_matrices(address ^ 16 * first_part);
  }
  __device__ uint4 decode(int row, int part) const {
    const uint32_t words[2][kRows] = {{words_.x, words_.y}, {words_.z, words_.w}};
    return tile::spread_e2m1_interleaved(words[part % 2][row]);
  }

 private:
  uint4 words_;
};

template <class T, CodeType Code, ScaleSpan Kind, bool Interleaved, int Tokens>
__device__ __forceinline__ void multiply(const Block<Tokens>& block, typename Block<Tokens>::Walk walk,
                                         typename Block<Tokens>::Sums& sums) {
  constexpr ptx::Mma kKind = std::is_same_v<T, tile::bf16> ? ptx::Mma::bf16 : ptx::Mma::f16;
  // As far as registers allow, several parts are decoded at once.
  constexpr bool kNibbles = code_bits(Code) == 4;
  constexpr int kBatch = kNibbles && (Tokens <= 32 || Tokens > 192 || (Tokens == 64 && Interleaved)) ? 2 : 1;
  // Large tiles have few warps to take turns, so each keeps a batch in flight. At 128 tokens it lacks the
  // registers.
  constexpr bool kOverlaps = Tokens > 64 && Tokens != 128;
  std::conditional_t<Interleaved, InterleavedCodes, OrderedCodes<T, Code, kBatch>> codes;
  const uint32_t offset = kept(codes.offset(walk.row));
  StepScales<Kind, 1, kRows> ahead(block.quad_weights(walk));
  StepScales<kMayHaveOffsets<Code, Kind> ? Kind : ScaleSpan::row, 1, kRows> offsets(
      block.quad_weights(walk), block.quad_weights(walk).offsets);
  const auto fetch = [&](int step) {
    ahead.fetch(step);
    if (block.params.weight.offsets) offsets.fetch(step);
  };
  ptx::pin(sums.slices[0]);
  ptx::wait_for_previous_grid();
  fetch(walk.step);

#pragma unroll 1
  for (; walk.step < walk.end; block.advance(walk)) {
    const uint32_t weights = ptx::shared_address(block.weights(walk.stage)) + offset;
    const auto input = ptx::Descriptor::of<kSlabPitch>(ptx::shared_address(block.input(walk.stage)));
    block.ring().wait(walk.at);
    codes.load(weights, 0);
    StepFactors<Code, Kind> factors(ahead.take());
    if constexpr (kMayHaveOffsets<Code, Kind>) {
      if (block.params.weight.offsets) factors.set_offsets(ahead.take(), offsets.take());
    }
    fetch(walk.step + block.layout.teams);
#pragma unroll
    for (int part = 0; part < kParts; part += kBatch) {
      uint32_t pairs[kBatch][kRows][4];
#pragma unroll
      for (int index = 0; index < kBatch * kRows; ++index) {
        const int row = index % kRows;
        const uint4 decoded = codes.decode(row, part + index / kRows);
        auto& to = pairs[index / kRows][row];
        to[0] = decoded.x;
        to[1] = decoded.y;
        to[2] = decoded.z;
        to[3] = decoded.w;
        factors.apply(to, row, part + index / kRows);
      }
      factors.apply_rest(pairs, part);
#pragma unroll
      for (int index = 0; index < kBatch * kRows; ++index) ptx::pin(pairs[index / kRows][index % kRows]);
      ptx::wgmma_fence();
#pragma unroll
      for (int index = 0; index < 2 * kBatch; ++index) {
        const auto& [upper, lower] = pairs[index / 2];
        const int pair = index % 2 * 2;
        const int byte = 64 * part + 32 * index;
        ptx::wgmma<kKind>(sums.slices[0], uint4{upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]},
                          input + (byte / kSlabPitch * Tokens * kSlabPitch + byte % kSlabPitch));
      }
      ptx::wgmma_commit();
      if (part + kBatch < kParts) codes.load(weights, part + kBatch);
      if (!kOverlaps || part > 0) ptx::wgmma_wait<kOverlaps>();
    }
    if constexpr (kOverlaps) ptx::wgmma_wait<0>();
    if (threadIdx.x % 32 == 0) block.ring().release(walk.at);
  }
  ptx::pin(sums.slices[0]);
  if constexpr (Kind == ScaleSpan::half) {
#pragma unroll
    for (float& sum : sums.slices[0]) sum *= tile::kNvfp4Rest;
  }
}

template <class T, int Tokens>
__global__ void __launch_bounds__(32 * wgmma_warps(Tokens) + producer_threads(Tokens), 1)
    swapped_wgmma(const __grid_constant__ SwappedParams params) {
  const Block<Tokens> block(params);
  block.run_wgmma([&](auto walk, auto& sums) {
    with_format<T>(params.weight.format, [&]<CodeType Code, ScaleSpan Kind>() {
      if constexpr (Code == CodeType::e2m1 && Kind == ScaleSpan::mx) {
        if (params.interleaved) return multiply<T, Code, Kind, true>(block, walk, sums);
      }
      if constexpr ((std::is_same_v<T, tile::bf16> || Kind == ScaleSpan::row) &&
                    Tokens <= wgmma_tokens(code_bits(Code)))
        multiply<T, Code, Kind, false>(block, walk, sums);
    });
  });
}

template <class T, size_t Index = 0>
SwappedKernel kernel_for(int tokens) {
  if constexpr (Index + 1 < std::size(kWgmmaTokens)) {
    if (tokens > kWgmmaTokens[Index]) return kernel_for<T, Index + 1>(tokens);
  }
  return swapped_wgmma<T, kWgmmaTokens[Index]>;
}

}  // namespace

SwappedKernel swapped_wgmma_kernel(DType input, int tokens) {
  return input == DType::bf16 ? kernel_for<tile::bf16>(tokens) : kernel_for<tile::f16>(tokens);
}

}  // namespace nb::gpu::linear
