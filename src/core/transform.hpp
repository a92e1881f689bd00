// What a model does to the rows of a tensor before a linear layer reads them: the call, and its description.
//
// Either  y = activation(x) * multiplier,  or  y = (norm(x) * weight + bias) * (1 + scale) + shift,  with
// every part optional. y is computed in f32 and rounded to the input's type. Then, if the output has a
// format, it is quantized as by `quantize` with its defaults.
//
// A third kind serves `linear`: y = turn(x) and nothing else, into floats of `turned_type`.
#pragma once

#include <optional>
#include <string_view>

#include "core/linear.hpp"
#include "core/turn.hpp"

namespace nb {

enum class Norm : uint8_t { none, layer, rms };

std::string_view name(Norm norm);

inline constexpr float kDefaultEpsilon = 1e-6F;

// A prologue without its tensors.
struct PrologueKind {
  Epilogue activation = Epilogue::none;
  bool multiplier = false;
  Norm norm = Norm::none;
  std::optional<DType> weight;
  std::optional<DType> bias;
  std::optional<DType> scale;
  std::optional<DType> shift;
  int hadamard = 0;

  bool operator==(const PrologueKind&) const = default;
  bool activates() const { return activation != Epilogue::none || multiplier; }
};

struct Prologue {
  Epilogue activation = Epilogue::none;
  std::optional<TensorView> multiplier;  // of the input's shape and type
  Norm norm = Norm::none;
  float epsilon = kDefaultEpsilon;
  std::optional<TensorView> weight;  // [columns], any float type, as are those below
  std::optional<TensorView> bias;
  std::optional<TensorView> scale;  // [entries, columns]: each row serves an equal run of the input's rows
  std::optional<TensorView> shift;  // the same, with its own number of entries
  int hadamard = 0;
};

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
inline bool has_output(const TransformArgs& args) {
  return (args.out.format ? args.out.scales : args.out.data).elements() > 0;
}

// The problem with its rows bucketed.
TransformProblem key_of(TransformProblem problem);

}  // namespace nb
