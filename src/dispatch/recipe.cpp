#include "dispatch/recipe.hpp"

#include <algorithm>

#include "dispatch/dispatcher.hpp"

namespace nb {
namespace {

bool gains_from_8_bits(const AttentionProblem& problem, const Device& device) {
  // With fewer tokens an H100 gains under a tenth. Narrow heads spend more of their time in the softmax.
  const int64_t least_tokens = problem.dim > 64 ? 3072 : 4096;
  if (device.kind != DeviceKind::cuda || std::min(problem.queries, problem.keys) < least_tokens) return false;
  if (!problem.visibility.by_position()) return true;
  // Such a call pays for one more pass over its queries and output. And one SM takes a head's audited rows
  // through all of the keys, so every other must have at least as much to do.
  constexpr double kPassKeys = 2048;
  constexpr double kAuditQueries = 192;
  const double pairs = static_cast<double>(problem.batch * problem.heads) * visible_pairs(problem);
  return seen_keys(problem) >= static_cast<double>(least_tokens) + kPassKeys &&
         pairs / device.processors >= kAuditQueries * static_cast<double>(problem.keys);
}

}  // namespace

AttentionProblem with_auto_recipe(const AttentionProblem& problem, const Device& device,
                                  const Backend& backend) {
  if (!gains_from_8_bits(problem, device)) return problem;
  AttentionProblem narrow = problem;
  narrow.recipe = Recipe::int8;
  narrow.audited = true;
  return dispatcher().try_prepare<Attention>(narrow, device, &backend)->plan ? narrow : problem;
}

}  // namespace nb
