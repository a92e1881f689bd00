#include "core/quantize.hpp"

#include <algorithm>

#include "core/bucket.hpp"
#include "core/error.hpp"
#include "core/expect.hpp"
#include "core/turn.hpp"

namespace nb {
namespace {

constexpr Label label(std::string_view argument) { return {Quantize::kName, argument}; }

void expect_scales_suffice(const Format& format) {
  if (format.has_offsets() || format.has_tensor_scale()) {
    fail(NB_INVALID_VALUE, "quantize: scales are given, but {} chooses them with its {}; expected none",
         name(format), format.has_offsets() ? "offsets" : "tensor_scale");
  }
}

}  // namespace

void validate(const QuantizeProblem& problem) {
  expect_size(label("rows"), problem.rows);
  expect_size(label("columns"), problem.columns);
  expect_float(label("input"), problem.dtype);
  if (problem.given_scales) expect_scales_suffice(problem.format);
  expect_hadamard(problem.format.hadamard, problem.columns);
  expect_alignment(label("alignment"), problem.alignment, problem.format.data_dtype());
}

QuantizeProblem describe(const QuantizeArgs& args) {
  const MatrixView& out = args.out;
  if (!out.format || out.layout != Layout::plain) {
    fail(NB_INVALID_VALUE, "quantize: out must have a format and the plain layout");
  }
  Expect(label("input"), args.input)
      .floats()
      .shape({out.rows, out.columns}, "out's rows and columns")
      .unit_last_stride();
  expect_output_matrix(label("out"), out);
  if (args.given_scales) {
    expect_scales_suffice(*out.format);
    expect_scales(label("scales"), *args.given_scales, out);
  }
  if (!(args.amax_limit > 0)) {
    fail(NB_INVALID_VALUE, "quantize: amax_limit is {}; expected a positive number", args.amax_limit);
  }
  return {
      .rows = out.rows,
      .columns = out.columns,
      .dtype = args.input.dtype,
      .format = *out.format,
      .scale_rule = out.format->scale == ScaleType::e8m0 ? args.scale_rule : default_scale_rule(*out.format),
      .given_scales = args.given_scales.has_value(),
      .alignment = std::min(args.input.alignment(), out.data.alignment())};
}

QuantizeProblem key_of(QuantizeProblem problem) {
  problem.rows = bucket(problem.rows);
  return problem;
}

}  // namespace nb
