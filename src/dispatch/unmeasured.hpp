// Selection on cards where nobody has timed our kernels: every CUDA card but Hopper.
#pragma once

#include <optional>

#include "core/device.hpp"
#include "core/problem.hpp"

namespace nb {

// There a vendor's kernels are ranked with ours, and a short race settles what estimates cannot.
bool is_unmeasured(const Device& device);

// The problem that is raced in place of all like it, and whose winner they follow: the same with one of a few
// numbers of tokens. Empty for a problem that is not worth a race.
std::optional<LinearProblem> stand_in(LinearProblem problem);
std::optional<AttentionProblem> stand_in(AttentionProblem problem);
template <class Problem>
std::optional<Problem> stand_in(const Problem& /*problem*/) {
  return {};
}

}  // namespace nb
