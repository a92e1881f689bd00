#include "core/kernel.hpp"

#include "core/attention.hpp"
#include "core/linear.hpp"

namespace nb {

Refusal lacking(Fusions fuses, const LinearProblem& problem) {
  return problem.gated && !fuses.gate ? "has no gated epilogue" : Refusal();
}

Refusal lacking(Fusions fuses, const AttentionProblem& problem) {
  if (!problem.query_rotation.empty() && !fuses.query_rotation) return "does not rotate queries";
  return !problem.key_rotation.empty() && !fuses.key_rotation ? "does not rotate keys" : Refusal();
}

}  // namespace nb
