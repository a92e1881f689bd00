// Joining attention over disjoint sets of keys, by their LSEs: the call, and its description.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/tensor.hpp"

namespace nb {

struct MergeArgs {
  static constexpr int kMaxParts = 64;

  std::vector<TensorView> outputs;  // each [batch, heads, queries, dim], of out's type
  std::vector<TensorView> lses;     // each f32 [batch, heads, queries], contiguous
  TensorView out;
  TensorView lse;
};

struct MergeProblem {
  int64_t parts = 2;
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t queries = 0;
  int64_t dim = 0;
  DType dtype = DType::bf16;
  int alignment = 16;

  bool operator==(const MergeProblem&) const = default;
};

struct Merge {
  using Args = MergeArgs;
  using Problem = MergeProblem;
  static constexpr std::string_view kName = "merge";
};

// Throws unless there are 1 to kMaxParts.
void expect_parts(int64_t parts);

// Throws if the problem contradicts itself.
void validate(const MergeProblem& problem);

// Validates a call and describes it.
MergeProblem describe(const MergeArgs& args);

// False where a valid call has nothing to write.
inline bool has_output(const MergeArgs& args) { return args.lse.elements() > 0; }

// The problem with its queries bucketed.
MergeProblem key_of(MergeProblem problem);

}  // namespace nb
