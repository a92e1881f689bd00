// The host's view of the product of a few tokens with four-bit weights in groups.
#pragma once

#include "backends/cuda/sm90/linear/swapped.hpp"

namespace nb::gpu::linear {

constexpr int kNibbleStep = 2 * kMmaStepBytes;  // elements

// One token's elements for one step, in the form that makes the weights cheapest to decode.
struct PreparedStep {
  // As f16, divided by the token's factor and times 2^14, in the order that the product reads them.
  uint4 halves[kNibbleStep / 8];
  // For integer weights, the sum of each 32 of those in the products' units, times -8 if the weights have no
  // offsets. Each entry has two sums as bf16, and then what that rounding left of them.
  struct alignas(16) {
    uint2 pairs;
  } sums[4];
};
static_assert(sizeof(PreparedStep) == mma_input_pitch(2 * kNibbleStep));

// What the warps that prepare a block's tokens tell each other.
struct alignas(128) PreparedTokens {
  float2 of_warps[16];  // a sum of squares and a largest magnitude
  float factors[8];
};

// A block can prepare this many tokens for itself, in shared memory: PreparedTokens, then
// PreparedStep[steps][tokens]. It has more warps than that.
constexpr int kMostOwnTokens = 4;

// A 16-bit input, and the RMS norm that it may have.
struct RawInput {
  // A tensor of floats with a row for each `run` tokens.
  struct Term {
    const std::byte* data = nullptr;  // null for none
    DType dtype = DType::f32;
    int64_t pitch = 0;
    int run = 1;
  };

  const uint8_t* data;
  int64_t pitch;
  int rows;
  int columns;
  DType dtype;
  bool normalizes;
  float epsilon;
  Term weight;
  Term scale;  // the values are multiplied by 1 + scale
};

// Where a block keeps its scales, and after them its offsets.
struct ScaleTable {
  int start;  // bytes from the first stage
  int pitch;
  int array_bytes;
  int size;                // of a scale
  bool ends_within_piece;  // an array does, and memcheck counts a shortened cp.async as reading all 16 bytes
};

// Writes the input, turned as `weight` is, as PreparedStep[rows][steps], and each row's factor.
void prepare_input(const Queue& queue, const RawInput& input, const Format& weight, PreparedStep* to,
                   float* factors);

// It prepares `input` itself if the layout has no map of it. `tokens` is 8 or 16, and `resident` blocks share
// an SM. With `digits` it takes its one token and the norm from the parameters instead.
using NibblesKernel = void (*)(SwappedParams, RawInput input, ScaleTable);
NibblesKernel nibbles_kernel(const Weights& weights, int tokens, int resident, bool digits);

}  // namespace nb::gpu::linear
