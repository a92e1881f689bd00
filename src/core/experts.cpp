#include "core/experts.hpp"

#include <algorithm>

#include "core/bucket.hpp"
#include "core/error.hpp"
#include "core/expect.hpp"
#include "core/turn.hpp"

namespace nb {
namespace {

constexpr float kClampedSlope = 1.702F;

constexpr Label label(std::string_view argument) { return {Experts::kName, argument}; }

void validate_weight(const Label& label, const Operand& weight, int64_t columns) {
  if (!weight.format)
    fail(NB_INVALID_TYPE, "{} has type {}; expected a format", label.str(), name(weight.dtype));
  expect_alignment(label.with("alignment"), weight.alignment, weight.dtype);
  expect_hadamard(weight.format->hadamard, columns);
}

Operand describe_weight(const Label& label, const MatrixView& weight) {
  expect_matrix(label, weight);
  return {weight.format ? weight.format->data_dtype() : weight.data.dtype, weight.format, weight.layout,
          weight.data.alignment()};
}

std::optional<DType> describe_bias(const Label& label, const std::optional<TensorView>& bias, int64_t experts,
                                   int64_t rows) {
  if (!bias) return {};
  Expect(label, *bias).shape({experts, rows}, "one per expert and weight row").contiguous();
  return bias->dtype;
}

}  // namespace

ActivationTerms terms_of(Activation activation, float limit) {
  const auto terms = [=](Epilogue curve, bool gated) {
    return ActivationTerms{.curve = curve, .gated = gated, .limit = limit};
  };
  switch (activation) {
    case Activation::silu:
    case Activation::ungated_silu:
      return terms(Epilogue::silu, activation == Activation::silu);
    case Activation::gelu:
    case Activation::ungated_gelu:
      return terms(Epilogue::gelu, activation == Activation::gelu);
    case Activation::gelu_tanh:
    case Activation::ungated_gelu_tanh:
      return terms(Epilogue::gelu_tanh, activation == Activation::gelu_tanh);
    case Activation::relu:
    case Activation::ungated_relu:
      return terms(Epilogue::relu, activation == Activation::relu);
    case Activation::ungated_relu2:
      return {.curve = Epilogue::relu, .gated = false, .squared = true, .limit = limit};
    case Activation::clamped:
      return {.slope = kClampedSlope, .offset = 1, .limit = limit};
  }
  __builtin_unreachable();
}

void validate(const ExpertsProblem& problem) {
  const ExpertsProblem& p = problem;
  expect_size(label("tokens"), p.tokens);
  expect_size(label("experts"), p.experts, 1);
  expect_size(label("top"), p.top);
  expect_size(label("outer"), p.outer, 1);
  expect_size(label("inner"), p.inner, 1);
  expect_size(label("tokens times top"), p.tokens * p.top);
  expect_size(label("gate_up rows"), p.experts * p.gate_up_rows());
  expect_size(label("down rows"), p.experts * p.outer);
  expect_float(label("input"), p.dtype);
  expect_float(label("weights"), p.weights);
  expect_alignment(label("alignment"), p.alignment, p.dtype);
  validate_weight(label("gate_up"), p.gate_up, p.outer);
  validate_weight(label("down"), p.down, p.inner);
  if (p.gate_up_bias) expect_float(label("gate_up_bias"), *p.gate_up_bias);
  if (p.down_bias) expect_float(label("down_bias"), *p.down_bias);
  if (p.indices != DType::i32 && p.indices != DType::i64)
    fail(NB_INVALID_TYPE, "experts: indices has type {}; expected i32 or i64", name(p.indices));
  if (p.input_format && p.input_format->block_rows != 1) {
    fail(NB_INVALID_VALUE, "experts: input_format is {}; expected a format in which tokens share no scale",
         name(*p.input_format));
  }
  if (hadamard_of(p.input_format) != 0) {
    fail(NB_INVALID_VALUE, "experts: input_format is {}; expected no hadamard, since the weights' is applied",
         format_label(*p.input_format));
  }
}

ExpertsProblem describe(const ExpertsArgs& args) {
  Expect(label("input"), args.input).rank(2, "[tokens, width]").unit_last_stride();
  expect_size(label("input width"), args.outer(), 1);
  ExpertsProblem p{.tokens = args.tokens(),
                   .outer = args.outer(),
                   .inner = args.inner(),
                   .dtype = args.input.dtype,
                   .gate_up = describe_weight(label("gate_up"), args.gate_up),
                   .down = describe_weight(label("down"), args.down),
                   .input_format = args.input_format,
                   .activation = args.activation,
                   .limited = args.limit != kNoLimit,
                   .indices = args.indices.dtype,
                   .weights = args.weights.dtype,
                   .alignment = std::min(args.input.alignment(), args.out.alignment())};
  if (args.down.rows == 0 || args.down.rows % p.outer != 0) {
    fail(NB_INVALID_VALUE,
         "experts: down has {} rows; expected input's width, {}, for each of one or more experts",
         args.down.rows, p.outer);
  }
  p.experts = args.experts();
  if (args.gate_up.rows != p.experts * p.gate_up_rows() || args.gate_up.columns != p.outer) {
    fail(NB_INVALID_VALUE,
         "experts: gate_up has {} rows of {}; expected {} experts times {} rows of {}, for this down and {}",
         args.gate_up.rows, args.gate_up.columns, p.experts, p.gate_up_rows(), p.outer, name(p.activation));
  }
  Expect(label("indices"), args.indices).rank(2, "[tokens, top]");
  p.top = args.top();
  Expect(label("indices"), args.indices).shape({p.tokens, p.top}, "a row per token").unit_last_stride();
  Expect(label("weights"), args.weights).shape({p.tokens, p.top}, "that of indices").unit_last_stride();
  Expect(label("out"), args.out)
      .dtype(p.dtype, "input's")
      .shape({p.tokens, p.outer}, "input's")
      .unit_last_stride();
  p.gate_up_bias = describe_bias(label("gate_up_bias"), args.gate_up_bias, p.experts, p.gate_up_rows());
  p.down_bias = describe_bias(label("down_bias"), args.down_bias, p.experts, p.outer);
  if (!(args.limit > 0))
    fail(NB_INVALID_VALUE, "experts: limit is {}; expected a positive number", args.limit);
  validate(p);
  return p;
}

ExpertsProblem key_of(ExpertsProblem problem) {
  problem.tokens = bucket(problem.tokens);
  return problem;
}

int64_t expert_at(const ExpertsArgs& args, int64_t token, int64_t slot) {
  const TensorView& indices = args.indices;
  const int64_t place = token * indices.strides[0] + slot;
  const int64_t index =
      indices.dtype == DType::i64 ? indices.data<int64_t>()[place] : indices.data<int32_t>()[place];
  return index >= 0 && index < args.experts() ? index : -1;
}

MatrixView rows_of(const MatrixView& matrix, int64_t first, int64_t count) {
  const auto cut = [](TensorView& part, int64_t start, int64_t rows) {
    part.memory = part.memory + start * part.pitch(0);
    part.sizes[0] = rows;
  };
  MatrixView some = matrix;
  some.rows = count;
  for_each_part(some, [&](std::string_view, TensorView& part) {
    if (part.sizes[0] == matrix.rows) {
      cut(part, first, count);
    } else if (const int block = matrix.format->block_rows; block > 1) {
      cut(part, first / block, ceil_div(count, block));
    }
  });
  return some;
}

}  // namespace nb
