// The host's view of the product with swapped operands.
#pragma once

#include <cuda.h>

#include "backends/cuda/linear/groups.hpp"
#include "backends/cuda/sm90/linear/codes.hpp"

namespace nb::gpu::linear {

constexpr int kSwappedStages = 24;    // at most
constexpr int kSwappedHeader = 1024;  // bytes of shared memory before the first stage

// With mma.sync, a step is this many bytes of each row of weights. A token's bytes in a stage are those of
// the step, and an eighth more, which puts the next token on other banks.
constexpr int kMmaStepBytes = 128;
constexpr int kMmaWarpRows = 32;
constexpr int kMmaWarps = 8;  // consumers, at most
constexpr int kMostDigitTokens = 4;
// The kernels take the registers that let an SM hold this many warps: two blocks, but not two with spare
// warps.
constexpr int kWarpsOfTwoBlocks = 20;
constexpr int kLoneBlockWarps = kWarpsOfTwoBlocks / 2 + 1;
constexpr int mma_input_pitch(int step_bytes) { return step_bytes + step_bytes / 8; }

// With wgmma, it is this many elements, and the input is in swizzled slabs.
constexpr int kWgmmaStep = 128;
constexpr int kSlabPitch = 128;
constexpr int kWgmmaSlabs = 2;
constexpr int kWgmmaWarpRows = 16;
constexpr int kFragmentTokens = 8;
constexpr int kFragmentBytes = kWgmmaWarpRows * kFragmentTokens * 4;  // of a warp's sums
constexpr int kWgmmaTokens[] = {32, 64, 96, 128, 192, 256};
constexpr int wgmma_tokens(int code_bits) { return code_bits == 4 ? 256 : 192; }  // at most
constexpr int wgmma_warps(int tokens) { return tokens > 192 ? 8 : (tokens > 128 ? 12 : 16); }

// In quads, of a token's sums in shared memory. An odd pitch keeps the tokens on different banks.
constexpr int sum_pitch(int rows) { return rows / 4 + 1; }

// With many tokens the producer has a whole warpgroup, so that it can give its registers away.
constexpr int producer_threads(int tokens) { return tokens > 64 ? 128 : 32; }

// The shape of a block's work and of its shared memory.
struct SwappedLayout {
  int row_warps = 0;     // in a team
  int teams = 0;         // divides kSwappedStages
  int halves = 0;        // 2 if it is gated
  int columns = 0;       // of the output: the rows of a half
  int steps = 0;         // of the whole of K
  int weight_step = 0;   // bytes of a row
  int map_step = 0;      // elements of the input's map; 0 if the consumers load the input
  int tokens = 0;        // of a block; TMA is slow to make up absent ones, so the tiles are made even
  int step_bytes = 0;    // that its copies bring
  int weight_stage = 0;  // bytes
  int input_stage = 0;
  int stages = 0;
  int token_stride = 0;            // tokens that are finished at once
  bool producer_finishes = false;  // in place of the consumers
  int inbox = 0;                   // with wgmma, the most fragments that the splits send a row warp
  int slabs = 0;                   // boxes of the input in a stage; none where the block prepares it
  int prepared = 0;                // the steps that it then holds at once
  int run_shift = 0;               // log2 of a step's runs of 128 elements
  int ahead = 0;                   // steps drawn into L2 before the previous kernel has ended
  int later = 0;         // and just after, which keeps the memory busy while the block waits for its input
  int last_steps = 1;    // the next kernel may start when so many are left to copy
  int pace = 0;          // cycles between the steps that are fetched before the previous kernel has ended
  int spare_warps = 0;   // which make a block too large to share an SM with another of its grid
  bool digits = false;   // whether the prepared input is in INT8 digits
  bool settled = false;  // whether the weights may be read before the previous kernel has ended
};

// A block's tile of the output.
struct alignas(16) SwappedPlace {
  int first_token;
  int tokens;  // 0 if it is grouped, and has no work
  int first_column;
  int first_weight;  // the weight's row for column 0
  int first_input;   // the input's row for the first token
};

// Rows of a norm's gains or offsets, each for an equal run of tokens.
struct NormTerm {
  const uint8_t* data = nullptr;
  int64_t pitch = 0;
  int run = 1;

  NB_HOST_DEVICE const uint8_t* row(int token) const {
    return pitch == 0 ? data : data + token / run * pitch;
  }
};

// y = norm(x) * gain + offset, with terms of the input's type.
struct SwappedNorm {
  Norm kind = Norm::none;
  bool adds_one = false;  // to the gain
  float epsilon = 0;
  float per_column = 0;
  NormTerm gain;
  NormTerm offset;
};

struct SwappedParams {
  CUtensorMap input_map;
  CUtensorMap weight_maps[2];  // the second is the up weight's
  Codes input;
  Codes weight;
  const void* up_scales;
  const void* up_offsets;
  Output output;
  SwappedLayout layout;
  Groups groups;
  DType input_type;
  bool interleaved;  // the input, as `widen` can make it; only for wgmma and MXFP4 weights
  SwappedNorm norm;
};

// The grid is [splits, token tiles, row tiles], and the splits are a cluster.
using SwappedKernel = void (*)(SwappedParams);

// `input` is bf16, f16, or that of the weights' codes; `tokens` is 8 or, unless they are MXFP4, 16. The
// kernels for bf16 can prepare their input, from either 16-bit type.
SwappedKernel swapped_mma_kernel(DType input, int tokens);

// `input` is bf16 or f16; `tokens` is one of kWgmmaTokens.
SwappedKernel swapped_wgmma_kernel(DType input, int tokens);

// For four-bit weights and an int8_row input; `tokens` is one of those, but not 96.
SwappedKernel swapped_int8_kernel(int tokens);

}  // namespace nb::gpu::linear
