#include "dispatch/recipe.hpp"

#include <algorithm>

#include "dispatch/dispatcher.hpp"

namespace nb {

AttentionProblem with_auto_recipe(const AttentionProblem& problem, const Device& device,
                                  const Backend& backend) {
  // With fewer tokens an H100 gains under a tenth. Narrow heads spend more of their time in the softmax.
  const int64_t least_tokens = problem.dim > 64 ? 3072 : 4096;
  const bool suits = device.kind == DeviceKind::cuda && problem.visibility == Visibility() &&
                     std::min(problem.queries, problem.keys) >= least_tokens;
  AttentionProblem narrow = problem;
  narrow.recipe = Recipe::int8;
  narrow.audited = true;
  return suits && dispatcher().try_prepare<Attention>(narrow, device, &backend)->plan ? narrow : problem;
}

}  // namespace nb
