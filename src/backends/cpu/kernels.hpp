// The operations of this back end, each as a function of an instruction set.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "backends/cpu/routines.hpp"
#include "core/backend.hpp"

namespace nb::cpu {

// Kernel<Op>'s three functions, with the instruction set in place of the device.
template <class Op>
struct Operation {
  using Problem = typename Op::Problem;

  Refusal (*refuses)(const Problem&);  // null if it takes every problem that `takes` allows
  std::vector<Config> (*configs)(const Problem&, const InstructionSet&);
  std::unique_ptr<Plan<Op>> (*plan)(const Problem&, const InstructionSet&, std::string_view config);
  Takes takes;
};

extern const Operation<Quantize> kQuantize;
extern const Operation<Linear> kLinear;
extern const Operation<Attention> kAttention;
extern const Operation<Merge> kMerge;
extern const Operation<Transform> kTransform;
extern const Operation<Rotate> kRotate;
extern const Operation<Append> kAppend;
extern const Operation<Experts> kExperts;

}  // namespace nb::cpu
