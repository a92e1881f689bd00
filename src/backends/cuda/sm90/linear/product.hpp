// The product as one stage of a plan, and what every kernel built on it asks of a problem.
#pragma once

#include <string_view>
#include <vector>

#include "backends/cuda/sm90/linear/gemm.hpp"
#include "backends/cuda/sm90/linear/tiling.hpp"

namespace nb::gpu::linear {

// One of the product's kernels.
struct Engine {
  Gemms kernels;
  int input_bytes;  // per element, as the tensor cores read it
  Traits traits;
};

// The reasons that hold whatever the formats.
Refusal refuses_product(const LinearProblem& problem, const Device& device);

// Those for a branch, whose first product is given.
Refusal refuses_branch(const Engine& engine, const LinearProblem& problem);

// `extra_seconds` is the cost of the kernel's other stages.
std::vector<Config> product_configs(const Engine& engine, const LinearProblem& problem, const Device& device,
                                    double extra_seconds);

// Those that neither split K nor share weights between tiles of rows.
std::vector<Estimate> rank_grouped(const Engine& engine, const GroupedWork& work, const Device& device);

class Product {
 public:
  Product(const Engine& engine, const Tiling& grouped) : engine_(engine), tiling_(grouped), staged_(false) {}
  Product(const Engine& engine, const LinearProblem& problem, const Device& device, std::string_view config);

  int64_t workspace_bytes(const LinearArgs& args) const;
  void run(const Queue& queue, const Codes& input, const Weights& weights, const Output& output,
           Memory workspace, const Groups& groups = {}, const std::optional<Branch>& branch = {}) const;

 private:
  Engine engine_;
  Tiling tiling_;
  bool staged_;  // through f32 partial sums in the workspace
};

}  // namespace nb::gpu::linear
