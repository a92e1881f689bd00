// What a model does to the rows of a tensor before a linear layer reads them: the call, and its description.
//
// The rows go through a prologue (core/prologue.hpp). Then, if the output has a format, they are quantized as
// by `quantize` with its defaults.
//
// One more kind serves `linear`: y = turn(x) and nothing else, into floats of `turned_type`.
#pragma once

#include <optional>
#include <string_view>

#include "core/linear.hpp"
#include "core/prologue.hpp"
#include "core/turn.hpp"

namespace nb {

struct TransformArgs {
  TensorView input;  // [rows, columns]
  MatrixView out;    // plain; of the input's type unless it has a format or is turned
  Prologue prologue;
};

struct TransformProblem {
  int64_t rows = 0;
  int64_t columns = 0;
  DType dtype = DType::bf16;
  std::optional<Format> format;
  PrologueKind prologue;
  int alignment = 16;  // the least of its tensors', scales aside

  bool operator==(const TransformProblem&) const = default;
  DType out_dtype() const {
    if (format) return format->data_dtype();
    return prologue.hadamard == 0 ? dtype : turned_type(dtype);
  }
};

struct Transform {
  using Args = TransformArgs;
  using Problem = TransformProblem;
  static constexpr std::string_view kName = "transform";
};

// Throws if the problem contradicts itself.
void validate(const TransformProblem& problem);

// Validates a call, and describes it.
TransformProblem describe(const TransformArgs& args);

// False where a valid call has nothing to write.
inline bool has_output(const TransformArgs& args) { return has_elements(args.out); }

// The problem with its rows bucketed.
TransformProblem key_of(TransformProblem problem);

}  // namespace nb
