#include "core/transform.hpp"

#include <algorithm>

#include "core/bucket.hpp"
#include "core/error.hpp"
#include "core/expect.hpp"

namespace nb {
namespace {

constexpr Label label(std::string_view argument) { return {Transform::kName, argument}; }

}  // namespace

void validate(const TransformProblem& problem) {
  expect_size(label("rows"), problem.rows);
  expect_size(label("columns"), problem.columns);
  expect_float(label("input"), problem.dtype);
  expect_alignment(label("alignment"), problem.alignment, DType::u8);
  validate(Transform::kName, problem.prologue);
  const int hadamard = problem.prologue.hadamard;
  expect_hadamard(hadamard, problem.columns);
  expect_hadamard(hadamard_of(problem.format), problem.columns);
  if (hadamard != 0 && (problem.format || problem.prologue != PrologueKind{.hadamard = hadamard})) {
    fail(NB_INVALID_VALUE,
         "transform: hadamard is {}, beside a format or another step; expected it alone, or in the format",
         hadamard);
  }
}

TransformProblem describe(const TransformArgs& args) {
  const MatrixView& out = args.out;
  if (out.layout != Layout::plain)
    fail(NB_INVALID_VALUE, "transform: out has layout {}; expected plain", name(out.layout));
  Expect(label("input"), args.input)
      .floats()
      .shape({out.rows, out.columns}, "out's rows and columns")
      .unit_last_stride();
  expect_output_matrix(label("out"), out);
  const TransformProblem problem{
      .rows = out.rows,
      .columns = out.columns,
      .dtype = args.input.dtype,
      .format = out.format,
      .prologue = describe(Transform::kName, args.prologue, args.input),
      .alignment = std::min({args.input.alignment(), out.data.alignment(), alignment_of(args.prologue)})};
  if (!out.format) Expect(label("out"), out.data).dtype(problem.out_dtype(), "input's");
  validate(problem);
  return problem;
}

TransformProblem key_of(TransformProblem problem) {
  problem.rows = bucket(problem.rows);
  return problem;
}

}  // namespace nb
