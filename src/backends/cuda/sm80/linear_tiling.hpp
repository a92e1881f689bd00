// The ways to cut a linear layer into blocks for the mma.sync kernels, and what each should cost.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/sm80/linear_params.hpp"
#include "core/kernel.hpp"

namespace nb::gpu::sm80 {

// How an input meets the weights.
enum class Route : uint8_t {
  floats,    // the weights are widened to its type
  bytes,     // both have the same 8-bit codes
  expanded,  // a first kernel turns it into bf16, which holds its values exactly
};

std::optional<Route> route_of(const LinearProblem& problem);

// The copy of a format's block scales that a stage holds. `aligned`: every row's start on a word.
BlockScales block_scales_of(const std::optional<Format>& format, StageShape shape, bool aligned);

struct LinearTiling {
  int tokens;
  int rows;
  int splits;
  int warps;
  int stages;  // 0 where weights stream straight into registers

  bool streams() const { return stages == 0; }
  std::string name() const;
  StageShape shape(const LinearProblem& problem) const;
  int stage_bytes(const LinearProblem& problem) const;
  int shared_bytes(const LinearProblem& problem) const;
};

// The most promising few, best first. The rest follow with infinite estimates, for tuning tables to name.
std::vector<Config> linear_configs(const LinearProblem& problem, const Device& device);
// The best with this many tokens that stages its operands and does not split K, and its estimate.
std::optional<std::pair<LinearTiling, double>> whole_tiling(const LinearProblem& problem,
                                                            const Device& device, int tokens);
LinearTiling linear_tiling(const LinearProblem& problem, const Device& device, std::string_view config);

}  // namespace nb::gpu::sm80
