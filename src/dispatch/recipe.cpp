#include "dispatch/recipe.hpp"

#include <algorithm>

#include "dispatch/dispatcher.hpp"

namespace nb {

Recipe automatic_recipe(AttentionProblem problem, const Device& device, const Backend& backend) {
  // With fewer tokens an H100 gains under a tenth. Narrow heads spend more of their time in the softmax.
  const int64_t least_tokens = problem.dim > 64 ? 3072 : 4096;
  const bool suits = device.kind == DeviceKind::cuda && !problem.mask && problem.visibility == Visibility() &&
                     std::min(problem.queries, problem.keys) >= least_tokens;
  problem.recipe = Recipe::int8;
  return suits && dispatcher().try_prepare<Attention>(problem, device, &backend)->plan ? Recipe::int8
                                                                                       : Recipe::exact;
}

}  // namespace nb
