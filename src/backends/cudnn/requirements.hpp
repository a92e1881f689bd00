// The attention that cuDNN takes, what each recipe needs, and what it costs.
#pragma once

#include <array>

#include "backends/vendor/requirement.hpp"
#include "core/attention.hpp"

namespace nb::cudnn {

// Earlier versions have known faults in attention, or lack causal decoding.
inline constexpr vendor::Version kOldest = 91002;

// One row per recipe. Sizes are head dims. On Hopper, 9.14's fp8 results are wrong once a call has more tiles
// of queries than the card has SMs, so fp8 starts at the oldest version that is known to be right.
inline constexpr std::array<vendor::Requirement, 3> kRequirements{{
    {"exact", 80, vendor::Requirement::kAny, kOldest, 8, 256},
    {"fp8", 90, 109, 91900, 16, 128},
    {"mxfp8", 100, 109, 92100, 32, 128},
}};

Refusal refusal(const AttentionProblem& problem, const Device& device, vendor::Version version);

// Calls with no more queries than this are taken for decoding steps.
inline constexpr int64_t kTileQueries = 128;

// With a share of the time that it takes to build a graph for each new shape.
double estimate(const AttentionProblem& problem, const Device& device);

inline constexpr Takes kTakes{{Option::exact_recipe, Option::fp8_recipe, Option::mxfp8_recipe, Option::causal,
                               Option::kv_lengths, Option::lse, Option::sparse}};

// Whether the 8-bit recipes can write a 16-bit output. Otherwise they write e4m3.
constexpr bool writes_16_bits(int architecture, vendor::Version version) {
  return architecture >= 100 && version >= 91300;
}

}  // namespace nb::cudnn
