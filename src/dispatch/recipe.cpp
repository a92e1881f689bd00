#include "dispatch/recipe.hpp"

#include <algorithm>

#include "dispatch/dispatcher.hpp"

namespace nb {

Recipe automatic_recipe(AttentionProblem problem, const Device& device, const Backend& backend) {
  // The fewest queries and keys at which `auto` takes int8. Below it, quantizing costs what it saves.
  constexpr int64_t kAutoInt8Tokens = 4096;
  const bool suits = device.kind == DeviceKind::cuda && !problem.mask && problem.visibility == Visibility() &&
                     std::min(problem.queries, problem.keys) >= kAutoInt8Tokens;
  problem.recipe = Recipe::int8;
  return suits && dispatcher().try_prepare<Attention>(problem, device, &backend)->plan ? Recipe::int8
                                                                                       : Recipe::exact;
}

}  // namespace nb
