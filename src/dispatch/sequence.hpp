// A call as two public operations: a helper, and the same operation with less to do. What one hands to
// the other lies in the workspace, in rows aligned to 16 bytes.
//
//   transform+<kernel>   linear with a prologue, and with its input_format if it has one
//   quantize+<kernel>    linear with input_format
//   round+down+<kernel>  linear with a branch: `down` is quantized, and multiplies the input
//   turn+<kernel>        linear with a float input and a turned weight
//   <kernel>+gate        gated linear: the kernel runs once for each weight
//   <kernel>+activate    linear with a branch and an epilogue
//   round+<kernel>+up    the rest of a branch: `up` is quantized, and its product is added to the output
//   <kernel>+quantize    transform into a format
//   rotate+<kernel>      attention with a rotation: of the queries, and then again of the keys
//   append+<kernel>      attention with new tokens, and with its rotations if it has any
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <variant>

#include "core/kernel.hpp"
#include "core/problem.hpp"

namespace nb {

using HelperProblem =
    std::variant<QuantizeProblem, TransformProblem, RotateProblem, LinearProblem, AppendProblem>;
using HelperPlan =
    std::variant<std::unique_ptr<Plan<Quantize>>, std::unique_ptr<Plan<Transform>>,
                 std::unique_ptr<Plan<Rotate>>, std::unique_ptr<Plan<Linear>>, std::unique_ptr<Plan<Append>>>;

template <class Op>
struct Split {
  HelperProblem helper;
  typename Op::Problem rest;  // may split again
  std::string_view prefix;    // of the name of the kernel that runs the rest
  std::string_view suffix;
  std::unique_ptr<Plan<Op>> (*join)(HelperPlan helper, std::unique_ptr<Plan<Op>> rest);
  int runs = 1;  // of the rest
  // Whether the sequence follows the rest's tuning entry. It must not where a fused kernel may beat it.
  bool follows = true;
};

// Empty where there is nothing to split off. A key splits into keys.
std::optional<Split<Linear>> split(const LinearProblem& problem, DeviceKind device);
std::optional<Split<Attention>> split(const AttentionProblem& problem, DeviceKind device);
std::optional<Split<Transform>> split(const TransformProblem& problem, DeviceKind device);
template <class Problem>
std::optional<Split<OpOf<Problem>>> split(const Problem& /*problem*/, DeviceKind /*device*/) {
  return {};
}

}  // namespace nb
