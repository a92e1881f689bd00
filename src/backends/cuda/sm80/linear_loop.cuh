// out = epilogue(input @ weight^T + bias) + residual on mma.sync, for any sizes and alignments.
//
// Tile: 32, 64 or 128 tokens by up to 256 weight rows. The weights are the 16-row side of each product, so
// few tokens waste little. Each warp takes 32 rows, every token and 128 elements of a stage's K; with
// 32 tokens a stage is 256 deep and two warps share those rows.
//
// All threads copy raw codes and block scales into a ring of stages with cp.async, with one barrier per
// stage. A Product turns a stage into sums. Those go through shared memory, where each thread takes
// one weight row or four, so that stores run along the output's rows.
//
// K may be split between blocks, which then leave their sums in the workspace for a second kernel.
#pragma once

#include "backends/cuda/linear/groups.cuh"
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm80/linear_output.cuh"
#include "backends/cuda/sm80/linear_stages.cuh"

namespace nb::gpu::sm80 {

constexpr int kPrefetchedSteps = 2;  // more only get in the way of the first copies

// Where a warp's part of every stage begins.
struct WarpPlace {
  int row;
  int column;
};

// Whether a group of 8 tokens is beyond the tile's last, asked once in `Every` groups. Besides saving work,
// the branch stops the compiler from starting so many products at once that it runs out of registers.
template <int Every>
__device__ inline bool is_past_last(int group, int tokens) {
  return group > 0 && group % Every == 0 && 8 * group >= tokens;
}

// Blocks go through the tiles in bands of tokens, so that those running together share operands in L2.
__device__ inline BlockTile locate_tile(const LinearParams& p, int tile_tokens) {
  if (p.groups) {
    wait_for_table(p.groups);
    const GroupTile tile = find_tile(p.groups, blockIdx.x);
    const int column = tile.column_tile * p.tile_rows;
    return {0,
            {tile.first_weight + column, min(p.tile_rows, p.groups.weight_rows - column)},
            {tile.first_row, tile.rows},
            tile.first_weight};
  }
  constexpr unsigned kBand = 16;
  const unsigned index = blockIdx.x / p.splits;
  unsigned row_tile = index;
  unsigned token_tile = 0;
  if (p.token_tiles > 1) {
    const unsigned band_start = index / p.row_tiles / kBand * kBand;
    const unsigned height = min(kBand, p.token_tiles - band_start);
    const unsigned within = index - band_start * p.row_tiles;
    row_tile = within / height;
    token_tile = band_start + within % height;
  }
  const int64_t first_row = int64_t{row_tile} * p.tile_rows;
  const int64_t first_token = int64_t{token_tile} * tile_tokens;
  return {static_cast<int>(blockIdx.x % p.splits),
          {first_row, static_cast<int>(min(int64_t{p.tile_rows}, p.weight.rows - first_row))},
          {first_token, static_cast<int>(min(int64_t{tile_tokens}, p.input.rows - first_token))}};
}

// Product has kShape, Sum, and accumulate(sums, stage) for sums[16-row half][8-token group][fragment]. It
// may have start(step), for loads of its own.
template <class Product>
__global__ void __launch_bounds__(Product::kShape.max_threads(), 1)
    linear_kernel(const __grid_constant__ LinearParams p) {
  constexpr StageShape kShape = Product::kShape;
  constexpr int kDepthWarps = kShape.depth_warps();
  extern __shared__ __align__(16) std::byte shared[];
  __shared__ Finishing<kShape.tokens, kMaxTileRows> finishing;

  const BlockTile tile = locate_tile(p, kShape.tokens);
  if (tile.tokens.count == 0) return ptx::wait_for_previous_grid();
  const int steps_each = p.steps / p.splits;
  const int longer = p.steps % p.splits;
  const int first_step = tile.split * steps_each + min(tile.split, longer);
  const int end_step = first_step + steps_each + (tile.split < longer ? 1 : 0);
  const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
  const WarpPlace place{warp / kDepthWarps * kWarpRows, warp % kDepthWarps * kWarpDepth};
  Product product(p, tile, place);
  StageLoader<kShape.tokens, kShape.weight_bits, kShape.input_bits> loader(p, tile.rows, tile.tokens,
                                                                           first_step);
  const uint32_t ring = settled(ptx::shared_address(shared));
  const auto fetch = [&](int step, int offset) {
    if (step < end_step) loader.fetch(ring + offset, step);
    ptx::commit_copies();
  };

  // The first weights set out while the previous grid ends.
  if constexpr (kShape.few_tokens())
    loader.prefetch(min(kPrefetchedSteps, min(end_step, p.whole_steps) - first_step));
  ptx::follow_previous_grid();
#pragma unroll 1
  for (int slot = 0; slot < p.stages - 1; ++slot) fetch(first_step + slot, slot * p.stage_bytes);
  if constexpr (requires { product.start(0); }) product.start(first_step);
  finishing.load(p, tile);

  typename Product::Sum sums[2][kShape.tokens / 8][4] = {};
  const int last_offset = (p.stages - 1) * p.stage_bytes;
  int offset = last_offset;
  for (int step = first_step; step < end_step; ++step) {
    ptx::wait_for_copies<kMaxLinearStages - 2>(p.stages - 2);
    __syncthreads();
    fetch(step + p.stages - 1, offset);
    offset = offset == last_offset ? 0 : offset + p.stage_bytes;
    product.accumulate(sums, shared + offset);
  }

  __syncthreads();
  const int pitch = StageShape::sum_pitch(p.tile_rows);
  auto* tile_sums = reinterpret_cast<float*>(shared);
  stage_sums(tile_sums + warp % kDepthWarps * kShape.tokens * pitch + place.row, pitch, sums);
  __syncthreads();
  if (kDepthWarps == 1 && p.quads) return finishing.store_quads(p, tile, tile_sums, pitch);
  const int first_token = threadIdx.x < p.tile_rows ? 0 : 1;
  const int row = static_cast<int>(threadIdx.x) - first_token * p.tile_rows;
  if (row >= tile.rows.count) return;
#pragma unroll 2
  for (int token = first_token; token < tile.tokens.count; token += kDepthWarps) {
    const float* at = tile_sums + token * pitch + row;
    finishing.store(p, tile, token, row, kDepthWarps == 1 ? at[0] : at[0] + at[kShape.tokens * pitch]);
  }
}

// Product<Tokens>'s kernel.
template <template <int> class Product>
LinearFunction linear_for_tokens(int tokens) {
  if (tokens == 32) return linear_kernel<Product<32>>;
  return tokens == 64 ? linear_kernel<Product<64>> : linear_kernel<Product<128>>;
}

}  // namespace nb::gpu::sm80
