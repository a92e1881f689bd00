// The producer warpgroup.
#pragma once

#include "backends/cuda/sm90/linear/epilogue.cuh"

namespace nb::gpu::linear {

// One thread drives the TMA unit and three warps stage the epilogue's terms. Blocks in a column of
// the cluster each fetch a slice of their weights for all; blocks in a row do so with their input.
struct Loader {
  static constexpr int kTermThreads = 96;

  __device__ static void run(const Block& block, int warp) {
    if (warp == 0) {
      if (ptx::elect_one()) copy_operands(block);
    } else {
      ptx::wait_for_previous_grid();
      for (int turn = 0; block.has_turn(turn); ++turn) {
        stage_terms<kTermThreads>(block, turn, threadIdx.x - 32);
      }
    }
  }

 private:
  // This block's part of an operand that `sharers` blocks read.
  __device__ static void copy_slice(uint8_t* to, const CUtensorMap& map, int step, int row, int sharers,
                                    uint16_t mask, ptx::Barrier& full) {
    if (sharers == 1) {
      ptx::tma_load(to, map, {step * kStepBytes, row}, full);
    } else {
      ptx::tma_multicast(to, map, {step * kStepBytes, row}, full, mask);
    }
  }

  __device__ static void copy_operands(const Block& block) {
    const GemmParams& params = block.params;
    const Schedule& schedule = params.schedule;
    auto& ring = block.header().ring;
    const int height = schedule.cluster_rows;
    const uint16_t weight_mask = ((1 << height) - 1) << Block::across() * height;
    const uint16_t input_mask = ((1 << schedule.cluster_size()) - 1) / ((1 << height) - 1) << Block::down();
    const int input_slice = schedule.rows / schedule.cluster_columns * Block::across();

    // L2 is coherent, so weights may be drawn into it while the previous kernel still runs.
    const Tile first = block.tile(0);
    ptx::prefetch_map(params.input_map);
    for (int step = 0; step < min(first.steps, params.stages); ++step) {
      ptx::tma_prefetch(params.weight_maps[first.region], (first.first_step + step) * kStepBytes,
                        first.column + first.width / height * Block::down());
    }
    if (!params.partials.data) ptx::prefetch_map(params.output_map);
    ptx::wait_for_previous_grid();

    Cursor at;
    for (int turn = 0; block.has_turn(turn); ++turn) {
      const Tile tile = block.tile(turn);
      const int weight_slice = tile.width / height * Block::down();
#pragma unroll 1
      for (int step = tile.first_step; step < tile.first_step + tile.steps; ++step) {
        ptx::Barrier& full = ring.acquire(at, (schedule.rows + tile.width) * kStepBytes);
        copy_slice(block.weight(at) + weight_slice * kStepBytes, params.weight_maps[tile.region], step,
                   tile.column + weight_slice, height, weight_mask, full);
        copy_slice(block.input(at) + input_slice * kStepBytes, params.input_map, step, tile.row + input_slice,
                   schedule.cluster_columns, input_mask, full);
        block.advance(at);
      }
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
