// The linear call, and its description.
//
//   out = epilogue(input @ weight^T + bias) + residual,                   or, if it is gated,
//   out = epilogue(input @ weight^T + bias) * (input @ up^T + up_bias).
//
// A turned weight meets a turned input: floats are turned first, and codes must have the same `hadamard`.
//
// A float input may go through a prologue first. A low-rank branch adds (input @ down^T) @ up^T to the
// product before the bias, with the input as the product sees it: after the prologue and `input_format`.
#pragma once

#include <optional>
#include <string_view>

#include "core/format.hpp"
#include "core/prologue.hpp"

namespace nb {

enum class Accumulate : uint8_t { precise, fast };

std::string_view name(Accumulate accumulate);

// Callers give both matrices as floats. Dispatch then quantizes them, or computes `low`, as kernels need.
struct Branch {
  MatrixView down;                // [rank, K]
  MatrixView up;                  // [N, rank]; in a gated call [2N, rank], the up weight's rows last
  std::optional<TensorView> low;  // [M, rank]: input @ down^T, in place of `down`
};

struct LinearArgs {
  MatrixView input;                    // [M, K], plain
  MatrixView weight;                   // [N, K]
  TensorView out;                      // [M, N], any float type
  std::optional<TensorView> bias;      // [N], any float type
  std::optional<TensorView> residual;  // [M, N], of out's type; may be out itself
  std::optional<Format> input_format;  // quantizes a float input first, turned as the weight is
  Epilogue epilogue = Epilogue::none;
  Accumulate accumulate = Accumulate::precise;
  std::optional<MatrixView> up;       // of weight's shape, format and layout, with strides of its own
  std::optional<TensorView> up_bias;  // like bias, wherever there are both up and bias
  Prologue prologue;
  std::optional<Branch> branch;
};

// One side of a product.
struct Operand {
  DType dtype = DType::bf16;  // of the floats, or of the stored codes
  std::optional<Format> format;
  Layout layout = Layout::plain;
  int alignment = 16;  // of the data

  bool operator==(const Operand&) const = default;
  bool is(FormatId id) const { return format && format->id == id; }
};

struct BranchKind {
  int64_t rank = 0;          // 0 where there is no branch
  std::optional<DType> low;  // where it is given
  Operand down;              // or of `low`, its alignment alone
  Operand up;

  bool operator==(const BranchKind&) const = default;
  bool needs_low() const { return rank > 0 && !low; }
};

struct LinearProblem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Operand input;
  Operand weight;
  // Only a kernel that quantizes by itself takes a problem with this set. For the others, dispatch
  // joins a quantizer to the product, whose input is then aligned to 16.
  std::optional<Format> input_format;
  DType out = DType::bf16;
  int out_alignment = 16;  // the lesser of the output's and the residual's
  std::optional<DType> bias;
  bool residual = false;
  Epilogue epilogue = Epilogue::none;
  Accumulate accumulate = Accumulate::precise;
  bool gated = false;     // `weight` then describes up too, with the lesser alignment
  PrologueKind prologue;  // its tensors count towards the input's alignment
  BranchKind branch;

  bool operator==(const LinearProblem&) const = default;
};

struct Linear {
  using Args = LinearArgs;
  using Problem = LinearProblem;
  static constexpr std::string_view kName = "linear";
};

// Throws if the problem contradicts itself.
void validate(const LinearProblem& problem);

// Validates a call and describes it.
LinearProblem describe(const LinearArgs& args);

// False where a valid call has nothing to write.
inline bool has_output(const LinearArgs& args) { return args.out.elements() > 0; }

// What the input is quantized to, where `call` (arguments or a problem) has an `input_format`.
template <class Call>
Format quantized_input(const Call& call) {
  return call.input_format->turned_by(hadamard_of(call.weight.format));
}

// The `hadamard` that the call must apply to its input, or 0.
template <class Call>
int input_turn(const Call& call) {
  return call.input.format ? 0 : hadamard_of(call.weight.format);
}

// The same product of operands that are not turned.
LinearProblem unturned(LinearProblem problem);

// The problem with M bucketed. Codes that are both turned are multiplied like any others, so it has a turn
// only where the input, or a branch's `down`, still needs one.
LinearProblem key_of(LinearProblem problem);

}  // namespace nb
