// The host's view of the product with swapped operands.
#pragma once

#include <cuda.h>

#include "backends/cuda/sm90/linear/codes.hpp"

namespace nb::gpu::linear {

constexpr int kSwappedStep = 128;      // elements along K
constexpr int kSwappedStages = 8;      // at most
constexpr int kSwappedMostRows = 256;  // of weights, in a tile
constexpr int kSwappedHeader = 1024;   // bytes of shared memory before the first stage
constexpr int kSumPadding = 4;         // floats after each token's sums, against bank conflicts

// A consumer warpgroup takes this many slices of 64 rows. With two it needs a whole warpgroup's registers
// from the producer, and so a tile of the most rows.
constexpr int swapped_slices(int tokens) { return tokens > 64 ? 2 : 1; }
constexpr int swapped_threads(int tokens, int rows) {
  return swapped_slices(tokens) == 2 ? rows + 128 : 2 * rows + 32;
}

struct SwappedParams {
  CUtensorMap input_map;
  CUtensorMap weight_map;
  Codes weight;
  Output output;
  Partials partials;
  int rows = 0;   // of a tile
  int slabs = 0;  // of input in a stage: the bytes of an element
  int steps = 0;
  int split_steps = 0;
  int stages = 0;
  int stage_bytes = 0;
};

using SwappedKernel = void (*)(SwappedParams);

// `input` is bf16, f16, or e4m3 beside MXFP4 with folded factors; `tokens` is 16, 32, 64 or 128. The grid is
// [token tiles, row tiles, splits].
SwappedKernel swapped_kernel(DType input, int tokens);

}  // namespace nb::gpu::linear
