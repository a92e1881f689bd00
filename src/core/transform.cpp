#include "core/transform.hpp"

#include <algorithm>

#include "core/bucket.hpp"
#include "core/error.hpp"
#include "core/expect.hpp"

namespace nb {
namespace {

constexpr Label label(std::string_view argument) { return {Transform::kName, argument}; }

std::optional<DType> per_column(const Label& label, const std::optional<TensorView>& tensor,
                                int64_t columns) {
  if (!tensor) return {};
  Expect(label, *tensor).shape({columns}, "one per column").contiguous();
  return tensor->dtype;
}

std::optional<DType> per_entry(const Label& label, const std::optional<TensorView>& tensor,
                               const TensorView& input) {
  if (!tensor) return {};
  const int64_t entries = tensor->sizes[0];
  Expect(label, *tensor).shape({entries, input.sizes[1]}, "[entries, columns]").unit_last_stride();
  if (input.sizes[0] > 0 && (entries == 0 || input.sizes[0] % entries != 0)) {
    fail(NB_INVALID_VALUE, "{} has {} rows; expected a divisor of input's {}", label.str(), entries,
         input.sizes[0]);
  }
  return tensor->dtype;
}

void validate(const PrologueKind& prologue) {
  bool normalizes = prologue.norm != Norm::none;
  for (const auto& [part, dtype] : {std::pair{"weight", prologue.weight},
                                    {"bias", prologue.bias},
                                    {"scale", prologue.scale},
                                    {"shift", prologue.shift}}) {
    if (dtype) expect_float(label(part), *dtype);
    normalizes = normalizes || dtype;
  }
  if (prologue.activates() && normalizes) {
    fail(
        NB_INVALID_VALUE,
        "transform: it has an activation or a multiplier, and a norm, weight, bias, scale or shift; expected "
        "only one of the two kinds");
  }
}

PrologueKind describe(const Prologue& prologue, const TensorView& input) {
  const int64_t columns = input.sizes[1];
  if (prologue.multiplier) {
    Expect(label("multiplier"), *prologue.multiplier)
        .dtype(input.dtype, "input's")
        .shape({input.sizes[0], columns}, "input's")
        .unit_last_stride();
  }
  expect_epsilon(label("epsilon"), prologue.epsilon);
  return {prologue.activation,
          prologue.multiplier.has_value(),
          prologue.norm,
          per_column(label("weight"), prologue.weight, columns),
          per_column(label("bias"), prologue.bias, columns),
          per_entry(label("scale"), prologue.scale, input),
          per_entry(label("shift"), prologue.shift, input),
          prologue.hadamard};
}

int least_alignment(const TransformArgs& args) {
  const Prologue& prologue = args.prologue;
  int least = std::min(args.input.alignment(), args.out.data.alignment());
  for (const auto* tensor :
       {&prologue.multiplier, &prologue.weight, &prologue.bias, &prologue.scale, &prologue.shift}) {
    if (*tensor) least = std::min(least, (*tensor)->alignment());
  }
  return least;
}

}  // namespace

void validate(const TransformProblem& problem) {
  expect_size(label("rows"), problem.rows);
  expect_size(label("columns"), problem.columns);
  expect_float(label("input"), problem.dtype);
  expect_alignment(label("alignment"), problem.alignment, DType::u8);
  validate(problem.prologue);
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
  expect_matrix(label("out"), out);
  const TransformProblem problem{.rows = out.rows,
                                 .columns = out.columns,
                                 .dtype = args.input.dtype,
                                 .format = out.format,
                                 .prologue = describe(args.prologue, args.input),
                                 .alignment = least_alignment(args)};
  if (!out.format) Expect(label("out"), out.data).dtype(problem.out_dtype(), "input's");
  validate(problem);
  return problem;
}

TransformProblem key_of(TransformProblem problem) {
  problem.rows = bucket(problem.rows);
  return problem;
}

}  // namespace nb
