// A layer of experts: the call, and its description. Each token x goes to the experts that `indices` names:
//
//   out = sum over those e of  weight * (activate(x @ gate_up[e]^T + gate_up_bias[e]) @ down[e]^T +
//   down_bias[e])
//
// An index outside 0..E-1 adds nothing, whatever its weight. Each product treats its input as `linear` does:
// it is turned as the weight is, and quantized if there is an `input_format`.
#pragma once

#include <limits>
#include <optional>
#include <string_view>

#include "core/linear.hpp"

namespace nb {

// What lies between an expert's two products. `clamped` is g * sigmoid(1.702 g) * (up + 1).
enum class Activation : uint8_t {
  silu,
  gelu,
  gelu_tanh,
  relu,
  clamped,
  ungated_silu,
  ungated_gelu,
  ungated_gelu_tanh,
  ungated_relu,
  ungated_relu2,
};

std::string_view name(Activation activation);

inline constexpr float kNoLimit = std::numeric_limits<float>::infinity();
inline constexpr float kClampedLimit = 7;  // of `clamped`, unless the call gives another

// Every activation as one formula, with g = min(gate, limit) and u = clamp(up, -limit, limit):
//
//   curve(slope * g) / slope * (u + offset) if it is gated,  curve(g) * g if it is squared,  else curve(g).
struct ActivationTerms {
  Epilogue curve = Epilogue::silu;
  bool gated = true;
  bool squared = false;
  float slope = 1;
  float offset = 0;
  float limit = kNoLimit;

  // Whether a linear layer's epilogue can apply it.
  bool suits_epilogue() const { return !squared && slope == 1 && offset == 0 && limit == kNoLimit; }
};

ActivationTerms terms_of(Activation activation, float limit = kNoLimit);

// The experts' weights are stacked, one below the other. With T tokens, E experts, an outer width H and an
// inner width I, an expert has G rows of `gate_up`: I of the gate and then I of up, or only I if it is
// ungated.
struct ExpertsArgs {
  TensorView input;                        // [T, H]
  MatrixView gate_up;                      // [E * G, H], quantized
  MatrixView down;                         // [E * H, I], quantized
  TensorView indices;                      // [T, top], i32 or i64
  TensorView weights;                      // [T, top], any float type
  TensorView out;                          // [T, H], of input's type
  std::optional<TensorView> gate_up_bias;  // [E, G], any float type
  std::optional<TensorView> down_bias;     // [E, H]
  std::optional<Format> input_format;      // not turned; its scales must not be shared between tokens
  Activation activation = Activation::silu;
  float limit = kNoLimit;

  int64_t tokens() const { return input.sizes[0]; }
  int64_t top() const { return indices.sizes[1]; }
  int64_t outer() const { return input.sizes[1]; }
  int64_t inner() const { return down.columns; }
  int64_t experts() const { return down.rows / outer(); }
  int64_t gate_up_rows() const { return gate_up.rows / experts(); }
};

struct ExpertsProblem {
  int64_t tokens = 0;
  int64_t experts = 1;
  int64_t top = 1;
  int64_t outer = 1;
  int64_t inner = 1;
  DType dtype = DType::bf16;
  Operand gate_up;
  Operand down;
  std::optional<Format> input_format;
  Activation activation = Activation::silu;
  bool limited = false;
  std::optional<DType> gate_up_bias;
  std::optional<DType> down_bias;
  DType indices = DType::i64;
  DType weights = DType::f32;
  int alignment = 16;  // the lesser of the input's and the output's

  bool operator==(const ExpertsProblem&) const = default;
  int64_t gate_up_rows() const { return terms_of(activation).gated ? 2 * inner : inner; }
};

struct Experts {
  using Args = ExpertsArgs;
  using Problem = ExpertsProblem;
  static constexpr std::string_view kName = "experts";
};

// Throws if the problem contradicts itself.
void validate(const ExpertsProblem& problem);

// Validates a call and describes it.
ExpertsProblem describe(const ExpertsArgs& args);

// False where a valid call has nothing to write.
inline bool has_output(const ExpertsArgs& args) { return args.out.elements() > 0; }

// The problem with its tokens bucketed.
ExpertsProblem key_of(ExpertsProblem problem);

// The expert in one of a token's slots, or -1 if the index is out of range. The indices are in host memory.
int64_t expert_at(const ExpertsArgs& args, int64_t token, int64_t slot);

// Some rows of a plain matrix, from one that starts a block of its scales.
MatrixView rows_of(const MatrixView& matrix, int64_t first, int64_t count);

}  // namespace nb
