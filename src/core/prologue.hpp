// What a model does to each row x of a tensor before a linear layer reads it.
//
// Either  y = activation(x) * multiplier,  or  y = (norm(x) * weight + bias) * (1 + scale) + shift,  with
// every part optional. y is computed in f32 and rounded to x's type.
#pragma once

#include <optional>
#include <string_view>

#include "core/tensor.hpp"

namespace nb {

enum class Epilogue : uint8_t { none, gelu, gelu_tanh, silu, relu };
enum class Norm : uint8_t { none, layer, rms };

std::string_view name(Epilogue epilogue);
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
  bool empty() const { return *this == PrologueKind(); }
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

// Throws if the prologue contradicts itself. `op` is the operation's name, for messages.
void validate(std::string_view op, const PrologueKind& prologue);

// Checks the tensors against `input`, which is [rows, columns].
PrologueKind describe(std::string_view op, const Prologue& prologue, const TensorView& input);

// The least alignment among its tensors.
int alignment_of(const Prologue& prologue);

}  // namespace nb
