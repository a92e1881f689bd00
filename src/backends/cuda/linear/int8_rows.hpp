// Four-bit weights, rewritten as int8_row in the workspace for a product on INT8 tensor cores.
#pragma once

#include "backends/cuda/runtime/launch.hpp"
#include "backends/cuda/runtime/rates.hpp"
#include "core/linear.hpp"

namespace nb::gpu {

inline constexpr Formats kInt8RowsFormats{FormatId::int8_row, FormatId::int4_row, FormatId::int4_group,
                                          FormatId::uint4_group};

// Whether a problem multiplies an int8_row input by such weights.
inline bool has_nibbles_for_int8(const LinearProblem& problem) {
  return problem.input.is(FormatId::int8_row) && problem.weight.format &&
         problem.weight.format->code == CodeType::int4;
}

// The problem that is left after the rewriting.
inline LinearProblem with_int8_rows(LinearProblem problem) {
  problem.weight = {DType::i8, format_of(FormatId::int8_row)};
  return problem;
}

// The time that it takes, or 0 where there is nothing to rewrite.
inline double int8_rows_seconds(const LinearProblem& problem, const Device& device) {
  if (!has_nibbles_for_int8(problem)) return 0;
  const Rates rates = rates_of(device);
  return (problem.gated ? 2 : 1) *
         (rates.launch + 1.5 * static_cast<double>(problem.n * problem.k) / rates.memory);
}

// The same call with its weights rewritten. Their rows must be aligned to 16 bytes, and K a multiple of 32.
// Given no queue, it only takes its part of the workspace.
LinearArgs with_int8_rows(LinearArgs args, Workspace& workspace, const Queue* queue);

}  // namespace nb::gpu
