// The product with swapped operands as one stage of a plan.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/sm90/linear/codes.hpp"

namespace nb::gpu::linear {

struct SwappedTiling {
  int tokens = 0;
  int rows = 0;
  int splits = 1;
};

// `type` is the input's as the tensor cores read it. `extra_seconds` is the cost of the other stages.
std::vector<Config> swapped_configs(DType type, const LinearProblem& problem, const Device& device,
                                    double extra_seconds);

class SwappedProduct {
 public:
  SwappedProduct(DType type, const LinearProblem& problem, const Device& device, std::string_view config);

  int64_t workspace_bytes(const LinearArgs& args) const;
  void run(const Queue& queue, const Codes& input, const Codes& weight, const Output& output,
           Memory workspace) const;

 private:
  DType type_;
  SwappedTiling tiling_;
};

}  // namespace nb::gpu::linear
