#include "core/merge.hpp"

#include <algorithm>

#include "core/bucket.hpp"
#include "core/error.hpp"
#include "core/expect.hpp"

namespace nb {
namespace {

constexpr Label label(std::string_view argument) { return {Merge::kName, argument}; }

}  // namespace

void expect_parts(int64_t parts) {
  if (parts < 1 || parts > MergeArgs::kMaxParts) {
    fail(NB_INVALID_VALUE, "merge: outputs has {} parts; expected 1 to {}", parts, MergeArgs::kMaxParts);
  }
}

void validate(const MergeProblem& problem) {
  expect_parts(problem.parts);
  expect_size(label("batch"), problem.batch);
  expect_size(label("heads"), problem.heads);
  expect_size(label("queries"), problem.queries);
  expect_size(label("dim"), problem.dim);
  expect_float(label("outputs"), problem.dtype);
  expect_alignment(label("alignment"), problem.alignment, problem.dtype);
}

MergeProblem describe(const MergeArgs& args) {
  const auto parts = std::ssize(args.outputs);
  expect_parts(parts);
  if (std::ssize(args.lses) != parts) {
    fail(NB_INVALID_VALUE, "merge: lses has {} parts; expected {}, as outputs has", args.lses.size(), parts);
  }
  const TensorView& first = args.outputs.front();
  Expect(label("outputs"), first).rank(4, "[batch, heads, queries, dim]");
  MergeProblem p{parts, first.sizes[0], first.sizes[1], first.sizes[2], first.sizes[3], first.dtype};
  const auto expect_output = [&](std::string_view argument, const TensorView& tensor) {
    Expect(label(argument), tensor)
        .dtype(p.dtype, "the first part's")
        .shape({p.batch, p.heads, p.queries, p.dim}, "the first part's")
        .unit_last_stride();
    p.alignment = std::min(p.alignment, tensor.alignment());
  };
  const auto expect_lse = [&](std::string_view argument, const TensorView& tensor) {
    Expect(label(argument), tensor)
        .dtype(DType::f32)
        .shape({p.batch, p.heads, p.queries}, "[batch, heads, queries]")
        .contiguous();
  };
  for (const TensorView& output : args.outputs) expect_output("a part of outputs", output);
  for (const TensorView& lse : args.lses) expect_lse("a part of lses", lse);
  expect_output("out", args.out);
  expect_lse("lse", args.lse);
  validate(p);
  return p;
}

MergeProblem key_of(MergeProblem problem) {
  problem.queries = bucket(problem.queries);
  return problem;
}

}  // namespace nb
