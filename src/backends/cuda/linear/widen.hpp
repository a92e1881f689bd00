// Quantized operands of any format, rewritten as 16-bit floats in the workspace for a plain product.
#pragma once

#include "backends/cuda/linear/destination.hpp"
#include "backends/cuda/runtime/launch.hpp"

namespace nb::gpu {

// Row r stands for data[r] times factors.at(r).
struct FactoredRows {
  TensorView data;
  RowFactors factors;
};

// The formats that `widen` reads, with scales of any type.
inline constexpr Formats kWidenedFormats = kWeightFormats;

// Why a problem's operands cannot meet in one 16-bit type within its error bound.
Refusal refuses_widening(const LinearProblem& problem);

// That type: a float input's own; else bf16 for MX codes, which it holds exactly, and the finer f16 for
// others.
DType widened_type(const LinearProblem& problem);

// The time of the passes over the problem's quantized operands.
double widening_seconds(const LinearProblem& problem, const Device& device);

// What becomes of the scales. Only bf16 has the range to fold them.
enum class Scales : uint8_t {
  folded,    // into the values, with one rounding: there are no factors
  factored,  // a row's or tensor's scale is its factor, and other block scales leave one that centres the row
             // in f16
};

// Floats are returned as they are. Given no queue, it only takes its part of the workspace.
FactoredRows widen(const MatrixView& matrix, DType type, Scales scales, Workspace& workspace,
                   const Queue* queue);

}  // namespace nb::gpu
