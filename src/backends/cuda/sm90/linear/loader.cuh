// The producer warpgroup.
#pragma once

#include "backends/cuda/sm90/linear/block.cuh"
#include "backends/cuda/sm90/linear/output.cuh"

namespace nb::gpu::linear {

// By `Threads` producer threads: stages the terms of what the epilogue takes in this round.
template <int Threads>
__device__ inline void stage_terms(const Block& block, const Tile& tile, int round, int thread) {
  constexpr int kColumns = ceil_div(kMaxWidth, Threads);
  constexpr int kRows = ceil_div(kMaxRows, Threads);
  const Output& output = block.params.output;
  float rows[kRows];
  float2 columns[kColumns] = {};
#pragma unroll
  for (int index = 0; index < kRows; ++index) {
    rows[index] = output.row_factors[min(tile.row + thread + index * Threads, tile.end_row - 1)];
  }
#pragma unroll
  for (int index = 0; index < kColumns; ++index) {
    if (thread + index * Threads >= tile.width) break;
    const WeightRow source = weight_row(tile.column + thread + index * Threads, output.gated);
    columns[index] = column_terms(output, tile.first_weight + min(source.row, output.columns - 1), source.up);
  }

  block.header().terms_used.wait((round + 1) % 2);
  Terms& terms = block.header().terms;
#pragma unroll
  for (int index = 0; index < kColumns; ++index) {
    if (thread + index * Threads >= tile.width) break;
    terms.factors[Terms::place_of(thread + index * Threads)] = columns[index].x;
    terms.bias[Terms::place_of(thread + index * Threads)] = columns[index].y;
  }
  bool huge = false;
#pragma unroll
  for (int index = 0; index < kRows; ++index) {
    if (thread + index * Threads >= kMaxRows) break;
    huge |= is_huge(rows[index]);
    terms.rows[thread + index * Threads] = is_huge(rows[index]) ? kHugeFactor : rows[index];
  }
  huge = __any_sync(~0U, huge);
  if (thread % 32 == 0) terms.huge[thread / 32] = huge;
  if (thread == 0) terms.tile = tile;
  block.header().terms_staged[round % 2].arrive();
}

// One thread drives the TMA unit and three warps stage the epilogue's terms. Blocks in a column of
// the cluster each fetch a slice of their weights for all; blocks in a row do so with their input.
struct Loader {
  static constexpr int kTermThreads = 96;

  template <bool Broad, bool Branches>
  __device__ static void run(const Block& block, int warp) {
    if (warp == 0) {
      if (ptx::elect_one())
        block.params.gated ? copy_operands<true, Branches>(block) : copy_operands<false, Branches>(block);
    } else {
      ptx::wait_for_previous_grid();
      for (int round = 0; block.has_turn(round >> Broad); ++round) {
        Tile tile = block.tile(round >> Broad);
        if constexpr (Broad) {
          tile.column += broad_part(round % 2).column;
          tile.width = broad_part(round % 2).width;
        }
        stage_terms<kTermThreads>(block, tile, round, threadIdx.x - 32);
      }
    }
  }

 private:
  // Calls `use` with the place in the tile, the map and the row of each box of weights that this block
  // fetches.
  template <bool Gated, class Use>
  __device__ static void for_each_box(const GemmParams& params, const CUtensorMap (&maps)[2],
                                      const Tile& tile, Use use) {
    const int slice = params.schedule.regions[tile.region].slice;
    const int first = slice * Block::down();
    if constexpr (!Gated) {
      use(first, maps[tile.region], tile.first_weight + tile.column + first);
    } else {
#pragma unroll 1
      for (int across = first; across < first + slice; across += kChunk) {
        const WeightRow source = weight_row(tile.column + across, true);
        use(across, maps[source.up], tile.first_weight + source.row);
      }
    }
  }

  // This block's part of an operand that `sharers` blocks read.
  __device__ static void copy_slice(uint8_t* to, const CUtensorMap& map, int byte, int row, int sharers,
                                    uint16_t mask, ptx::Barrier& full) {
    if (sharers == 1) {
      ptx::tma_load(to, map, {byte, row}, full);
    } else {
      ptx::tma_multicast(to, map, {byte, row}, full, mask);
    }
  }

  template <bool Gated, bool Branches>
  __device__ static void copy_operands(const Block& block) {
    const GemmParams& params = block.params;
    const Schedule& schedule = params.schedule;
    auto& ring = block.header().ring;
    const int height = schedule.cluster_rows;
    const uint16_t weight_mask = ((1 << height) - 1) << Block::across() * height;
    const uint16_t input_mask = ((1 << schedule.cluster_size()) - 1) / ((1 << height) - 1) << Block::down();
    const int input_slice = schedule.rows / schedule.cluster_columns * Block::across();

    // L2 is coherent, so weights may be drawn into it while the previous kernel still runs. A block seldom
    // starts much before that one ends, and more steps would hold up the real copies.
    constexpr int kStepsDrawn = 2;
    const Tile first = block.tile(0);
    ptx::prefetch_map(params.input_map);
    for (int step = 0; step < min(first.steps, kStepsDrawn); ++step) {
      for_each_box<Gated>(params, params.weight_maps, first,
                          [&](int /*across*/, const CUtensorMap& map, int row) {
                            ptx::tma_prefetch(map, (first.first_step + step) * kStepBytes, row);
                          });
    }
    if (!params.partials.data) ptx::prefetch_map(params.output_map);
    ptx::wait_for_previous_grid();

    Cursor at;
    for (int turn = 0; block.has_turn(turn); ++turn) {
      const Tile tile = block.tile(turn);
      const auto copy = [&](const CUtensorMap& input_map, const CUtensorMap(&weight_maps)[2], int step) {
        ptx::Barrier& full =
            ring.acquire(at, params.input_rows * params.input_step + tile.width * kStepBytes);
        for_each_box<Gated>(params, weight_maps, tile, [&](int across, const CUtensorMap& map, int row) {
          copy_slice(block.weight(at) + across * kStepBytes, map, step * kStepBytes, row, height, weight_mask,
                     full);
        });
        copy_slice(block.input(at) + input_slice * params.input_step, input_map, step * params.input_step,
                   tile.row + input_slice, schedule.cluster_columns, input_mask, full);
        block.advance(at);
      };
      // The branch's steps will not hold up the ring for memory.
      for (int step = 0; Branches && step < params.branch.steps; ++step) {
        for_each_box<Gated>(params, params.branch.up_maps, tile,
                            [&](int /*across*/, const CUtensorMap& map, int row) {
                              ptx::tma_prefetch(map, step * kStepBytes, row);
                            });
      }
#pragma unroll 1
      for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step)
        copy(params.input_map, params.weight_maps, step);
#pragma unroll 1
      for (int step = 0; Branches && step < params.branch.steps; ++step)
        copy(params.branch.low_map, params.branch.up_maps, step);
    }
    // The block must outlive its neighbours' last arrivals on its barriers.
#pragma unroll 1
    for (int stage = 0; schedule.cluster_size() > 1 && stage < params.stages; ++stage) {
      ring.wait_until_free(at);
      block.advance(at);
    }
  }
};

}  // namespace nb::gpu::linear
