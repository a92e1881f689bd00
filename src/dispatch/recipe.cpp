#include "dispatch/recipe.hpp"

#include <algorithm>

#include "dispatch/dispatcher.hpp"

namespace nb {

Recipe automatic_recipe(AttentionProblem problem, const Device& device, const Backend& backend) {
  // With fewer tokens quantizing costs what it saves, and narrower heads are limited by the softmax.
  constexpr int64_t kAutoInt8Tokens = 4096;
  constexpr int64_t kNarrowDim = 64;
  const bool suits = device.kind == DeviceKind::cuda && !problem.mask && problem.visibility == Visibility() &&
                     problem.dim > kNarrowDim && std::min(problem.queries, problem.keys) >= kAutoInt8Tokens;
  problem.recipe = Recipe::int8;
  return suits && dispatcher().try_prepare<Attention>(problem, device, &backend)->plan ? Recipe::int8
                                                                                       : Recipe::exact;
}

}  // namespace nb
