// The host's view of the product of a few tokens with four-bit weights in groups.
#pragma once

#include "backends/cuda/sm90/linear/swapped.hpp"

namespace nb::gpu::linear {

constexpr int kNibbleStep = 2 * kMmaStepBytes;  // elements

// One token's elements for one step, in the form that makes the weights cheapest to decode.
struct PreparedStep {
  // As f16, divided by the token's factor and times 2^14, in the order that the product reads them.
  uint4 halves[kNibbleStep / 8];
  // For integer weights: the sum of each 32 or 64 of those, in the products' units, as two bf16 that add up
  // to it.
  uint32_t sums[8];
  uint32_t unused[8];
};
static_assert(sizeof(PreparedStep) == mma_input_pitch(2 * kNibbleStep));

// The columns whose products are summed before a scale is applied. NVFP4 applies its own to the codes.
constexpr int summed_columns(const Format& weight) { return weight.block_columns == 32 ? 32 : 64; }

// Turns a 16-bit input as `weight` is, and writes it as PreparedStep[rows][steps], with a power of two for
// each row as its factor.
void prepare_input(const Queue& queue, const Codes& input, DType type, const Format& weight, PreparedStep* to,
                   float* factors);

// `tokens` is 8 or 16.
SwappedKernel nibbles_kernel(const Format& weight, int tokens);

}  // namespace nb::gpu::linear
