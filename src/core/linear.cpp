#include "core/linear.hpp"

#include <algorithm>

#include "core/bucket.hpp"
#include "core/error.hpp"
#include "core/expect.hpp"
#include "core/turn.hpp"

namespace nb {
namespace {

constexpr Label label(std::string_view argument) { return {Linear::kName, argument}; }

Operand operand_of(const MatrixView& matrix) {
  return {matrix.format ? matrix.format->data_dtype() : matrix.data.dtype, matrix.format, matrix.layout,
          matrix.data.alignment()};
}

void validate_operand(const Label& label, const Operand& operand) {
  if (!operand.format) expect_float(label, operand.dtype);
  if (!operand.format && operand.layout != Layout::plain) {
    fail(NB_INVALID_VALUE, "{} has layout {}, but only quantized weights are packed", label.str(),
         name(operand.layout));
  }
  expect_alignment(label.with("alignment"), operand.alignment, operand.dtype);
}

void validate_turn(const LinearProblem& problem) {
  const int wanted = hadamard_of(problem.weight.format);
  expect_hadamard(wanted, problem.k);
  const auto spelled = [](int hadamard) { return hadamard == 0 ? "none" : std::to_string(hadamard); };
  const int given = hadamard_of(problem.input.format ? problem.input.format : problem.input_format);
  if (given != wanted && (given != 0 || problem.input.format)) {
    fail(NB_INVALID_VALUE, "linear: {} has hadamard {}; expected the weight's, {}",
         problem.input.format ? "input" : "input_format", spelled(given), spelled(wanted));
  }
}

void expect_up(const LinearArgs& args) {
  if (args.up_bias.has_value() != (args.up && args.bias)) {
    fail(NB_INVALID_VALUE, "linear: up_bias is {}; expected one exactly where there are both up and bias",
         args.up_bias ? "given" : "absent");
  }
  if (!args.up) return;
  const MatrixView& up = *args.up;
  const MatrixView& weight = args.weight;
  expect_matrix(label("up"), up);
  if (up.rows != weight.rows || up.columns != weight.columns) {
    fail(NB_INVALID_VALUE, "linear: up has shape [{}, {}]; expected weight's, [{}, {}]", up.rows, up.columns,
         weight.rows, weight.columns);
  }
  if (up.format != weight.format || up.layout != weight.layout || up.data.dtype != weight.data.dtype)
    fail(NB_INVALID_VALUE,
         "linear: up differs from weight in its format, group size, hadamard or layout; expected the same");
  if (args.up_bias) {
    Expect(label("up_bias"), *args.up_bias)
        .dtype(args.bias->dtype, "bias's")
        .shape({up.rows}, "one per weight row")
        .contiguous();
  }
}

void validate_prologue(const LinearProblem& problem) {
  validate(Linear::kName, problem.prologue);
  if (problem.prologue.hadamard != 0)
    fail(NB_INVALID_VALUE, "linear: hadamard is {}; expected it in the weight's format",
         problem.prologue.hadamard);
  if (!problem.prologue.empty() && problem.input.format)
    fail(NB_INVALID_VALUE, "linear: a norm needs a float input, but input is {}",
         name(*problem.input.format));
}

void validate_branch(const LinearProblem& problem) {
  const auto& [rank, low, down, up] = problem.branch;
  expect_size(label("rank"), rank);
  if (rank == 0) return;
  validate_operand(label(low ? "branch_low" : "branch_down"),
                   low ? Operand{*low, {}, {}, down.alignment} : down);
  validate_operand(label("branch_up"), up);
  if (down.format || up.format) {
    const bool codes = problem.input.format || problem.input_format;
    const int turn = codes ? hadamard_of(problem.weight.format) : 0;
    if ((down.format && down.format->hadamard != turn) || hadamard_of(up.format) != 0 ||
        (up.format && problem.gated))
      fail(NB_INVALID_VALUE, "linear: the branch's formats do not suit the call; expected floats");
  }
  if (problem.residual && problem.epilogue != Epilogue::none)
    fail(NB_INVALID_VALUE, "linear: a call with a branch takes an epilogue or a residual, not both");
}

BranchKind describe(const Branch& branch, const LinearProblem& problem) {
  const int64_t rank = branch.low ? branch.low->sizes[1] : branch.down.rows;
  BranchKind kind{.rank = rank, .up = operand_of(branch.up)};
  if (branch.low) {
    Expect(label("branch_low"), *branch.low)
        .floats()
        .shape({problem.m, rank}, "[M, rank]")
        .unit_last_stride();
    kind.low = branch.low->dtype;
    kind.down.alignment = branch.low->alignment();
  } else {
    if (!branch.down.format)
      Expect(label("branch_down"), branch.down.data).shape({rank, problem.k}, "[rank, K]");
    expect_matrix(label("branch_down"), branch.down);
    kind.down = operand_of(branch.down);
  }
  if (!branch.up.format) {
    Expect(label("branch_up"), branch.up.data)
        .shape({problem.n * (problem.gated ? 2 : 1), rank}, problem.gated ? "[2N, rank]" : "[N, rank]");
  }
  expect_matrix(label("branch_up"), branch.up);
  return rank == 0 ? BranchKind() : kind;
}

}  // namespace

void validate(const LinearProblem& problem) {
  expect_size(label("m"), problem.m);
  expect_size(label("n"), problem.n);
  expect_size(label("k"), problem.k);
  validate_operand(label("input"), problem.input);
  validate_operand(label("weight"), problem.weight);
  expect_float(label("out"), problem.out);
  expect_alignment(label("out alignment"), problem.out_alignment, problem.out);
  if (problem.bias) expect_float(label("bias"), *problem.bias);
  if (problem.input.layout != Layout::plain) {
    fail(NB_INVALID_VALUE, "linear: input has layout {}; expected plain", name(problem.input.layout));
  }
  if (problem.input.format && problem.input_format) {
    fail(NB_INVALID_VALUE, "linear: input_format is {}, but input is already quantized as {}",
         name(*problem.input_format), name(*problem.input.format));
  }
  validate_turn(problem);
  validate_prologue(problem);
  validate_branch(problem);
  if (problem.gated && problem.residual) fail(NB_INVALID_VALUE, "linear: a gated product takes no residual");
}

LinearProblem describe(const LinearArgs& args) {
  expect_matrix(label("input"), args.input);
  expect_matrix(label("weight"), args.weight);
  LinearProblem problem{.m = args.input.rows,
                        .n = args.weight.rows,
                        .k = args.input.columns,
                        .input = operand_of(args.input),
                        .weight = operand_of(args.weight),
                        .input_format = args.input_format,
                        .out = args.out.dtype,
                        .out_alignment = args.out.alignment(),
                        .residual = args.residual.has_value(),
                        .epilogue = args.epilogue,
                        .accumulate = args.accumulate,
                        .gated = args.up.has_value()};
  if (args.weight.columns != problem.k) {
    fail(NB_INVALID_VALUE,
         "linear: input has {} columns, but weight has shape [{}, {}]; expected equal last sizes", problem.k,
         problem.n, args.weight.columns);
  }
  Expect(label("out"), args.out)
      .shape({problem.m, problem.n}, "input rows by weight rows")
      .unit_last_stride();
  if (args.bias) {
    Expect(label("bias"), *args.bias).shape({problem.n}, "one per weight row").contiguous();
    problem.bias = args.bias->dtype;
  }
  if (args.residual) {
    Expect(label("residual"), *args.residual)
        .dtype(problem.out, "the output's")
        .shape({problem.m, problem.n}, "the output's")
        .unit_last_stride();
    problem.out_alignment = std::min(problem.out_alignment, args.residual->alignment());
  }
  expect_up(args);
  if (args.up) problem.weight.alignment = std::min(problem.weight.alignment, args.up->data.alignment());
  if (args.input.format && args.prologue.norm != Norm::none) {
    problem.prologue.norm = args.prologue.norm;  // for validation to refuse
  } else {
    problem.prologue = describe(Linear::kName, args.prologue, args.input.data);
  }
  problem.input.alignment =
      std::min(problem.input.alignment, std::max(alignment_of(args.prologue), size_of(problem.input.dtype)));
  if (args.branch) problem.branch = describe(*args.branch, problem);
  validate(problem);
  return problem;
}

LinearProblem unturned(LinearProblem problem) {
  for (auto* format : {&problem.input.format, &problem.weight.format, &problem.input_format}) {
    if (*format) (*format)->hadamard = 0;
  }
  return problem;
}

LinearProblem key_of(LinearProblem problem) {
  problem.m = bucket(problem.m);
  if (problem.input.format && problem.branch.needs_low()) return problem;
  const int hadamard = input_turn(problem);
  problem = unturned(problem);
  if (hadamard != 0) problem.weight.format->hadamard = hadamard;
  return problem;
}

}  // namespace nb
