// What the linear kernels share: their limits, their variants, and the plan that launches one.
#pragma once

#include "backends/vulkan/kernels/shader.hpp"
#include "backends/vulkan/runtime/traits.hpp"
#include "core/linear.hpp"

namespace nb::vulkan {

struct LinearVariant {
  Config config;  // its tile is one workgroup's
  SpirV code;
  int threads = 0;
  std::vector<uint32_t> constants;  // those after shaders/linear.glsl's
  bool full_subgroups = false;
  bool texture = false;
  int fill = 0;  // K is split until each processor has this many workgroups
};

// A variant of the loop in shaders/linear_staging.glsl.
struct Staging {
  int m = 0;
  int n = 0;
  int k = 0;
  int element_bytes = 0;
  int terms = 1;

  // The columns that share their scales, if at most `limit`.
  int step(const LinearProblem& problem, int limit) const;
  int64_t shared_bytes(const LinearProblem& problem, int step, int64_t extra_bytes = 0) const;
};

inline constexpr Takes kLinearTakes{kEpilogues | Options{Option::short_scales}, kWeightFormats};
Refusal refuses_linear(const LinearProblem& problem);

bool has_groups(const LinearProblem& problem);
bool has_integer_codes(const LinearProblem& problem);
double weight_bytes(const LinearProblem& problem);

// Adds the variant, whole and, where that is useful, with K split until the processors hold all the
// workgroups that their shared memory allows. `clocks` is a workgroup's share of a processor per round.
void add_splits(std::vector<LinearVariant>& list, LinearVariant variant, const LinearProblem& problem,
                const Device& device, int64_t shared_bytes, double clocks);

// Adds a twin of each variant that reads the weight as a texture, if it fits in one.
void add_textures(std::vector<LinearVariant>& list, const LinearProblem& problem, const Traits& traits);

// The variant for `launch_routed`.
LinearVariant routed_variant(const LinearProblem& problem, const Device& device);

class LinearPlan final : public Plan<Linear> {
 public:
  LinearPlan(const LinearProblem& problem, const Device& device, const LinearVariant& variant);

  int64_t workspace_bytes(const LinearArgs& args) const override;
  void launch(const LinearArgs& args, const Context& context) const override {
    launch_routed(args, {}, context);
  }

  // With `routes`, the weight and the bias are stacks, and each row of the output has the number of its
  // matrix there. Equal runs of those rows share a row of the input.
  void launch_routed(const LinearArgs& args, const std::optional<TensorView>& routes,
                     const Context& context) const;

 private:
  int device_;
  std::array<int, 3> tile_;
  int64_t splits_;
  int64_t max_texels_;
  const Pipeline& product_;
  const Pipeline* textured_ = nullptr;  // the same, with the weight in a texture
  const Pipeline* reduce_ = nullptr;
};

}  // namespace nb::vulkan
