#include "backends/cudnn/requirements.hpp"

#include <algorithm>

namespace nb::cudnn {

Refusal refusal(const AttentionProblem& problem, const Device& device, vendor::Version version) {
  if (Refusal reason = lacking(kTakes, problem)) return reason;
  const auto* requirement =
      std::ranges::find(kRequirements, name(problem.recipe), &vendor::Requirement::mode);
  if (Refusal reason = requirement->refuses(device, version)) return reason;
  if (Refusal reason = requirement->refuses_size("the head dim", problem.dim)) return reason;
  if (Refusal reason = requirement->refuses_size("the value's head dim", problem.value_dim)) return reason;
  if (problem.dtype == DType::f32) return "takes bf16 or f16, not f32";
  if (problem.keys < 2) return "needs at least two keys";
  if (problem.queries < 2 && device.architecture < 100 && problem.recipe == Recipe::fp8) {
    return "has no fp8 kernel for one query on Hopper";
  }
  if (problem.queries < 2 && problem.lse) return "gives an LSE for one query that differs from run to run";
  if (problem.alignment < 16) return "needs rows aligned to 16 bytes, and no broadcast axis";
  const bool bottom_right =
      problem.visibility.causal && problem.visibility.align == CausalAlign::bottom_right;
  if (bottom_right && problem.recipe != Recipe::exact) return "aligns to the bottom right only in exact";
  return {};
}

}  // namespace nb::cudnn
