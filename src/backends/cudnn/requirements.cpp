#include "backends/cudnn/requirements.hpp"

#include <algorithm>

#include "backends/cuda/runtime/rates.hpp"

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

double estimate(const AttentionProblem& problem, const Device& device) {
  constexpr double kShareOfPeak = 0.65;
  constexpr double kStartSeconds = 30e-6;  // on the host
  constexpr double kBuildSeconds = 5e-3;   // a new shape's graph, over the layers of one pass
  const gpu::Rates rates = gpu::rates_of(device);
  const auto queries = static_cast<double>(round_up(problem.queries, kTileQueries));
  const auto keys = static_cast<double>(problem.keys);
  const auto width = static_cast<double>(problem.batch * (problem.dim + problem.value_dim));
  const double hidden = problem.visibility.causal ? std::min(queries, keys) / 2 : 0;
  const double seen =
      hidden > 0 && problem.visibility.align == CausalAlign::top_left ? hidden : keys - hidden;
  const double products = 2 * width * static_cast<double>(problem.heads) * queries * seen /
                          (kShareOfPeak * rates.peak.halves * device.processors);
  const double traffic = 2 * width * static_cast<double>(problem.kv_heads) * keys / rates.memory;
  // A language model's lengths change from call to call. Its prompts are worth the builds only where the
  // library has faster instructions than mma.sync, and its single steps never are.
  const bool outpaces = rates.peak.halves > 2 * rates.half_products;
  const bool rebuilds = problem.queries <= kTileQueries || (problem.visibility.causal && !outpaces);
  return kStartSeconds + std::max(products, traffic) + (problem.kv_lengths ? 2 * traffic : 0) +
         (rebuilds ? kBuildSeconds : 0);
}

}  // namespace nb::cudnn
