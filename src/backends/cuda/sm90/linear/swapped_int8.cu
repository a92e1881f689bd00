// The product with swapped operands of four-bit weights and an int8_row input, on INT8 tensor cores. Each
// block expresses its part of a row of weights in INT8 (linear/int8_rows.cuh), in registers, so its sums stay
// integers until the end.
//
// A warpgroup has 64 rows. Of each 32 elements, lane t of a quad needs the nibbles of half words t and 4 + t.
// It also makes, for the whole quad, the lines of its row t % 2 in the step's half t / 2.
//
// Limits: K a multiple of 32, and under 2^17.
#include "backends/cuda/linear/int8_rows.cuh"
#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/ptx/wgmma.cuh"
#include "backends/cuda/sm90/linear/swapped_block.cuh"
#include "backends/cuda/tile/swizzle.hpp"

namespace nb::gpu::linear {
namespace {

constexpr int kRows = kWgmmaWarpRows / 8;
constexpr int kPitch = kWgmmaStep / 2;  // of a stage's weights
template <int Tokens>
using Block = SwappedBlock<Tokens, kRows>;

// The groups of a warp's rows. Half a step has `Groups` of them.
template <int Groups>
class RowGroups {
 public:
  __device__ explicit RowGroups(const QuadWeights<kRows>& weights)
      : codes_(weights.codes),
        scales_(weights.scales),
        offsets_(codes_.offsets != nullptr ? weights.offsets : weights.scales),
        start_(kept(weights.start(threadIdx.x % kRows))) {}

  // Finds the factor of the lane's row over these steps. The warp reads each of its rows together.
  __device__ void measure(int first_row, int first_step, int end_step) {
    float reaches[kWgmmaWarpRows] = {};
    const auto measure_as = [&](ScaleType type) {
      const int end = min(((end_step * kWgmmaStep - 1) >> codes_.column_shift) + 1, codes_.row_scales);
#pragma unroll 1
      for (int first = first_step * kWgmmaStep >> codes_.column_shift; first < end; first += 32) {
        const uint32_t group = min(first + static_cast<int>(threadIdx.x % 32), end - 1);
        uint2 stored[kWgmmaWarpRows];
#pragma unroll
        for (int row = 0; row < kWgmmaWarpRows; ++row)
          stored[row] = load(type, min(first_row + row, codes_.rows - 1) * codes_.row_scales + group);
#pragma unroll
        for (int row = 0; row < kWgmmaWarpRows; ++row)
          reaches[row] = NibbleGroup::of(type, stored[row], codes_.offsets != nullptr).reach(reaches[row]);
      }
    };
    if (codes_.format.scale == ScaleType::f32) {
      measure_as(ScaleType::f32);
    } else {
      codes_.format.scale == ScaleType::bf16 ? measure_as(ScaleType::bf16) : measure_as(ScaleType::f16);
    }
    const int own = lane_row<kRows>(threadIdx.x % kRows);
    float reach = 0;
#pragma unroll
    for (int row = 0; row < kWgmmaWarpRows; ++row) {
      const float of_row = warp_reach(reaches[row]);
      reach = own == row ? of_row : reach;
    }
    factor_ = int8_factor(reach);
    units_ = Int8Line::units_of(factor_);
  }
  __device__ float factor(int row) const { return __shfl_sync(~0U, factor_, row, 4); }

  // It may be given a step past the end.
  __device__ void fetch(int step) {
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      const int column = step * kWgmmaStep + (threadIdx.x & 2) * 32 + group * 32;
      next_[group] =
          load(codes_.format.scale, start_ + min(column >> codes_.column_shift, codes_.row_scales - 1));
    }
  }
  // Makes the lines of the step last fetched.
  __device__ void take() {
#pragma unroll
    for (int group = 0; group < Groups; ++group)
      lines_[group] = Int8Line::pack(
          NibbleGroup::of(codes_.format.scale, next_[group], codes_.offsets != nullptr), units_);
  }
  __device__ Int8Line line(int row, int half, int group) const {
    return Int8Line(from_quad(lines_[group], 2 * half + row));
  }

 private:
  __device__ uint2 load(ScaleType type, uint32_t index) const {
    return {tile::load_group(type, scales_, index), tile::load_group(type, offsets_, index)};
  }

  const Codes& codes_;
  const void* scales_;
  const void* offsets_;
  uint32_t start_;
  float factor_;
  float units_;
  uint2 next_[Groups];
  uint32_t lines_[Groups];
};

template <int Tokens, int Groups>
__device__ __forceinline__ void multiply(const Block<Tokens>& block, typename Block<Tokens>::Walk walk,
                                         typename Block<Tokens>::Sums& sums) {
  using Sums = typename Block<Tokens>::Sums;
  // Large tiles have few warps to take turns, so each keeps half a step in flight while it decodes the next.
  constexpr bool kOverlaps = Tokens > 128;
  const uint32_t offset =
      kept(ptx::shared_address(block.weights(0)) + tile::swizzled<kPitch>(walk.row + lane_row<kRows>(0), 0));
  const uint32_t picks = kept(0x0100 + 0x0202 * (threadIdx.x % 4));
  const QuadWeights<kRows> rows = block.quad_weights(walk);
  RowGroups<Groups> groups(rows);
  // The tokens' scales lie behind the stages.
  auto* const token_factors = reinterpret_cast<float*>(block.input(block.layout.stages));
  ptx::wait_for_previous_grid();
  groups.fetch(walk.step);
  for (int token = threadIdx.x; token < block.tokens(); token += 32 * block.consumer_warps()) {
    ptx::copy_4_async(ptx::shared_address(token_factors + token),
                      static_cast<const float*>(block.params.input.scales) + block.first_token() + token, 4);
  }
  ptx::commit_copies();
  groups.measure(rows.first, walk.step, walk.end);
  groups.take();
  groups.fetch(walk.step + block.layout.teams);
  ptx::wait_for_copies<0>();
  block.sync_consumers();

  int32_t own[Tokens / 2] = {};
  ptx::pin(own);
  uint32_t previous = kSwappedStages;  // the barrier of a stage that is still being read
#pragma unroll 1
  for (; walk.step < walk.end; block.advance(walk)) {
    const uint32_t weights = offset + walk.stage * block.layout.weight_stage;
    const auto input = ptx::Descriptor::of<kSlabPitch>(ptx::shared_address(block.input(walk.stage)));
    block.ring().wait(walk.at);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[2][4];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Int8Line first = groups.line(row, half, 0);
        const Int8Line lines[] = {first, Groups == 1 ? first : groups.line(row, half, Groups - 1)};
#pragma unroll
        for (int part = 0; part < 2; ++part) {
          const uint32_t place = weights ^ tile::swizzled<kPitch>(row, 32 * half + 16 * part);
          const uint4 codes = *static_cast<const uint4*>(__cvta_shared_to_generic(place));
          words[part][row] = lines[part].four(tile::detail::permute(codes.x, codes.y, picks));
          words[part][2 + row] = lines[part].four(tile::detail::permute(codes.z, codes.w, picks));
        }
      }
#pragma unroll
      for (auto& part : words) ptx::pin(part);
      ptx::wgmma_fence();
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const uint32_t (&four)[4] = words[part];
        ptx::wgmma<ptx::Mma::s8>(own, uint4{four[0], four[1], four[2], four[3]},
                                 input + (64 * half + 32 * part));
      }
      ptx::wgmma_commit();
      if (half == 1) {
        groups.take();
        groups.fetch(walk.step + 2 * block.layout.teams);
      }
      if constexpr (kOverlaps) ptx::wgmma_wait<1>();
      if (Tokens == 128 && half == 0) ptx::wgmma_wait<0>();  // for want of registers
      if (kOverlaps && half == 0 && previous < kSwappedStages && threadIdx.x % 32 == 0)
        block.ring().release({previous});
    }
    previous = walk.at.stage;
    if constexpr (!kOverlaps) {
      ptx::wgmma_wait<0>();
      if (threadIdx.x % 32 == 0) block.ring().release(walk.at);
    }
  }
  // Nothing waits for the last stage.
  ptx::wgmma_wait<0>();
  ptx::pin(own);
  const float factors[kRows] = {groups.factor(0), groups.factor(1)};
#pragma unroll
  for (int index = 0; index < Tokens / 2; ++index) {
    const float2 tokens =
        *reinterpret_cast<const float2*>(token_factors + index / 4 * 8 + Sums::first_token());
    sums.slices[0][index] =
        static_cast<float>(own[index]) * factors[index / 2 % 2] * (index % 2 == 0 ? tokens.x : tokens.y);
  }
}

template <int Tokens>
__global__ void __launch_bounds__(32 * wgmma_warps(Tokens) + producer_threads(Tokens), 1)
    swapped_int8(const __grid_constant__ SwappedParams params) {
  const Block<Tokens> block(params);
  block.run_wgmma([&](auto walk, auto& sums) {
    if (params.weight.format.block_columns == 32) return multiply<Tokens, 2>(block, walk, sums);
    multiply<Tokens, 1>(block, walk, sums);
  });
}

}  // namespace

SwappedKernel swapped_int8_kernel(int tokens) {
  if (tokens <= 64) return tokens == 32 ? swapped_int8<32> : swapped_int8<64>;
  if (tokens == 128) return swapped_int8<128>;
  return tokens == 192 ? swapped_int8<192> : swapped_int8<256>;
}

}  // namespace nb::gpu::linear
