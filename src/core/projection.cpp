#include "core/projection.hpp"

namespace nb {
namespace {

constexpr int kRowAlignment = 16;
constexpr int kPaddedColumns = 8;

// `product` has a float input, of which the pass gets `rows` rows.
Projection with_pass(LinearProblem product, const std::optional<Format>& input_format, int64_t rows,
                     bool turns_inside) {
  Projection projection{product};
  const int hadamard = product.weight.format->hadamard;
  const Operand& floats = product.input;
  if (input_format) {
    const Format format = input_format->turned_by(hadamard);
    projection.quantize = {rows,  product.k,       floats.dtype, format, default_scale_rule(format),
                           false, floats.alignment};
    projection.product.input = {format.data_dtype(), input_format};
  } else if (hadamard != 0 && !turns_inside) {
    projection.turn = {.rows = rows,
                       .columns = product.k,
                       .dtype = floats.dtype,
                       .prologue = {.hadamard = hadamard},
                       .alignment = floats.alignment};
    projection.product.input = {turned_type(floats.dtype)};
  }
  if (projection.quantize || projection.turn) projection.product.weight.format->hadamard = 0;
  return projection;
}

MatrixView as_matrix(const TensorView& floats) {
  return {.rows = floats.sizes[0], .columns = floats.sizes[1], .data = floats};
}

}  // namespace

Projection Projection::first(const ExpertsProblem& problem, DType between, bool turns_inside) {
  return with_pass({.m = problem.tokens * problem.top,
                    .n = problem.gate_up_rows(),
                    .k = problem.outer,
                    .input = {.dtype = problem.dtype, .alignment = problem.alignment},
                    .weight = problem.gate_up,
                    .out = between,
                    .bias = problem.gate_up_bias},
                   problem.input_format, problem.tokens, turns_inside);
}

Projection Projection::second(const ExpertsProblem& problem, DType between, bool turns_inside) {
  return with_pass({.m = problem.tokens * problem.top,
                    .n = problem.outer,
                    .k = problem.inner,
                    .input = {between},
                    .weight = problem.down,
                    .out = between,
                    .bias = problem.down_bias},
                   problem.input_format, problem.tokens * problem.top, turns_inside);
}

TensorView take_rows(Workspace& workspace, DType dtype, int64_t rows, int64_t columns) {
  const int64_t pitch = round_up(round_up(columns, kPaddedColumns) * size_of(dtype), kRowAlignment);
  return {workspace.take(rows * pitch), dtype, 2, {rows, columns}, {pitch / size_of(dtype), 1}};
}

ProjectionInput::ProjectionInput(const Projection& projection, std::unique_ptr<Plan<Quantize>> quantize,
                                 std::unique_ptr<Plan<Transform>> turn)
    : projection_(projection), quantize_(std::move(quantize)), turn_(std::move(turn)) {}

MatrixView ProjectionInput::take(int64_t rows, int64_t columns, Workspace& workspace) const {
  const Operand& input = projection_.product.input;
  if (!input.format) return as_matrix(take_rows(workspace, input.dtype, rows, columns));
  MatrixView codes = MatrixView::dense(*input.format, rows, columns);
  codes.data = take_rows(workspace, input.dtype, rows, codes.data.sizes[1]);
  codes.scales.memory = workspace.take(codes.scales.extent_bytes());
  return codes;
}

MatrixView ProjectionInput::place(const TensorView& floats, Workspace& workspace) const {
  return quantize_ || turn_ ? take(floats.sizes[0], floats.sizes[1], workspace) : as_matrix(floats);
}

// With no scale shared between rows, neither pass needs a workspace.
void ProjectionInput::prepare(const TensorView& floats, MatrixView to, const Context& context) const {
  if (turn_) turn_->launch({floats, to, {.hadamard = projection_.turn->prologue.hadamard}}, {context.stream});
  if (!quantize_) return;
  to.format = projection_.quantize->format;
  quantize_->launch({.input = floats, .out = to, .scale_rule = projection_.quantize->scale_rule},
                    {context.stream});
}

}  // namespace nb
