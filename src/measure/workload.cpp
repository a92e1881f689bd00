#include "measure/workload.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "measure/attention_views.hpp"

namespace nb::measure {
namespace {

double matrix_bytes(const Operand& operand, int64_t rows, int64_t columns) {
  if (!operand.format) return 1.0 * rows * columns * size_of(operand.dtype);
  const Format& format = *operand.format;
  return 1.0 * rows * format.row_bytes(columns) +
         (format.has_offsets() ? 2.0 : 1.0) * format.scale_rows(rows) * format.scale_columns(columns) *
             size_of(format.scale_dtype());
}

Workload workload(const QuantizeProblem& p) {
  const int reads = p.format.block_rows == Format::kWhole && !p.given_scales ? 2 : 1;
  const double written = matrix_bytes({.format = p.format}, p.rows, p.columns);
  return {0, reads * matrix_bytes({p.dtype}, p.rows, p.columns) + written, written > 0};
}

Workload workload(const LinearProblem& p) {
  const double written = matrix_bytes({p.out}, p.m, p.n);
  const int weights = p.gated ? 2 : 1;
  return {2.0 * weights * p.m * p.n * p.k,
          matrix_bytes(p.input, p.m, p.k) + weights * matrix_bytes(p.weight, p.n, p.k) +
              written * (p.residual ? 2 : 1),
          written > 0, p.input.format || p.input_format};
}

// With even routing, under which only some experts are read.
Workload workload(const ExpertsProblem& p) {
  const double used = p.experts * (1 - std::pow(std::max(0.0, 1 - 1.0 * p.top / p.experts), p.tokens));
  const double expert =
      matrix_bytes(p.gate_up, p.gate_up_rows(), p.outer) + matrix_bytes(p.down, p.outer, p.inner);
  return {2.0 * p.tokens * p.top * p.outer * (p.gate_up_rows() + p.inner),
          used * expert + 2 * matrix_bytes({p.dtype}, p.tokens, p.outer), p.tokens > 0,
          p.input_format.has_value()};
}

Workload workload(const AttentionProblem& whole) {
  const double width = whole.dim + whole.value_dim;
  const double listed = whole.query_block > 0 ? 1.0 / kBlocksPerListed : 1;
  Workload work{0, 0, whole.batch > 0 && whole.heads > 0 && whole.queries > 0 && whole.value_dim > 0,
                whole.recipe != Recipe::exact};
  // Evenly spread texts stand for the others.
  const int64_t step = (whole.batch >> 12) | 1;
  for (int64_t entry = 0; entry < whole.batch; entry += step) {
    const AttentionProblem p = text_of(whole, entry);
    const double key_bytes = p.e4m3_cache ? width + 2 * sizeof(float) : width * size_of(p.dtype);
    const double mask = p.mask ? 1.0 * (p.mask_per_query ? p.queries : 1) * p.keys * size_of(*p.mask) : 0;
    work.flops += 2 * width * step * p.heads * visible_pairs(p) * listed;
    work.bytes +=
        step * (width * p.heads * p.queries * size_of(p.dtype) + key_bytes * p.kv_heads * p.keys + mask);
  }
  return work;
}

Workload workload(const AppendProblem& p) {
  return {0, p.elements() * (size_of(p.dtype) + (p.e4m3_cache ? 1 : size_of(p.dtype))), p.elements() > 0};
}

Workload workload(const MergeProblem& p) {
  const double rows = 1.0 * p.batch * p.heads * p.queries;
  return {0, (p.parts + 1) * rows * (p.dim * size_of(p.dtype) + size_of(DType::f32)), rows > 0};
}

Workload workload(const TransformProblem& p) {
  const int reads = p.prologue.multiplier ? 2 : 1;
  const double written = matrix_bytes({p.dtype, p.format}, p.rows, p.columns);
  return {0, reads * matrix_bytes({p.dtype}, p.rows, p.columns) + written, written > 0};
}

Workload workload(const RotateProblem& p) {
  const double written = 1.0 * p.batch * p.heads * p.tokens * p.dim * size_of(p.dtype);
  const double table = p.rotation.rope ? matrix_bytes({*p.rotation.rope}, p.tokens, p.dim) : 0;
  return {0, 2 * (written + table), written > 0};
}

}  // namespace

Workload workload_of(const AnyProblem& problem) {
  return std::visit([](const auto& exact) { return workload(exact); }, problem);
}

void expect_runnable(const AnyProblem& problem, const Device& device) {
  const Workload work = workload_of(problem);
  if (!work.writes) fail(NB_INVALID_VALUE, "{} has an empty output, so no kernel runs", to_text(problem));
  if (device.memory_bytes > 0 && work.bytes > static_cast<double>(device.memory_bytes)) {
    fail(NB_OUT_OF_MEMORY, "{} needs {:.1f} GB; {} has {:.1f}", to_text(problem), work.bytes / 1e9,
         device.name, static_cast<double>(device.memory_bytes) / 1e9);
  }
}

}  // namespace nb::measure
