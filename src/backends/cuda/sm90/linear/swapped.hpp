// The host's view of the product with swapped operands.
#pragma once

#include <cuda.h>

#include "backends/cuda/sm90/linear/codes.hpp"

namespace nb::gpu::linear {

constexpr int kSwappedStep = 128;     // elements along K
constexpr int kSwappedStages = 8;     // at most
constexpr int kSwappedGroups = 4;     // warpgroups, at most
constexpr int kSwappedRows = 64;      // of weights, per warpgroup
constexpr int kSwappedHeader = 1024;  // bytes of shared memory before the first stage
constexpr int kSumPadding = 4;        // floats after each token's sums, against bank conflicts

struct SwappedParams {
  CUtensorMap input_map;
  CUtensorMap weight_map;
  Codes weight;
  Output output;
  int token_tiles = 0;
  int splits = 0;
  int steps = 0;
  int stages = 0;
  int input_bytes = 0;  // of one stage
  int stage_bytes = 0;
};

using SwappedKernel = void (*)(SwappedParams);

// `input` is bf16 or f16, with 16, 32, 64 or 128 tokens, or e4m3 or i8, with up to 64.
SwappedKernel swapped_kernel(DType input, int tokens);

}  // namespace nb::gpu::linear
