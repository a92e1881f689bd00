// What a model does to queries and keys before attention, RMSNorm and then RoPE: the call, and its
// description.
//
//   n = x / sqrt(mean(x^2) + epsilon) * norm_weight
//   y = n * cos + turned(n) * sin,  where turned((a, b)) = (-b, a) for each pair of a head's channels
//
// Either step is optional. y is computed in f32 and rounded once.
#pragma once

#include <optional>
#include <string_view>

#include "core/expect.hpp"
#include "core/transform.hpp"

namespace nb {

// Channel 2i with 2i + 1, or channel i with i + dim / 2.
enum class Pairing : uint8_t { interleaved, halves };

std::string_view name(Pairing pairing);

// A rotation without its tensors.
struct RotationKind {
  std::optional<DType> norm;  // the weight's type
  bool across_heads = false;
  std::optional<DType> rope;  // the tables' type
  Pairing pairing = Pairing::interleaved;

  bool operator==(const RotationKind&) const = default;
  bool empty() const { return !norm && !rope; }
};

struct Rotation {
  // Any float type. The mean is over as many elements as it has: [dim], or a whole token's [heads * dim].
  std::optional<TensorView> norm_weight;
  float epsilon = kDefaultEpsilon;
  // Both or neither, of one float type: [batch, tokens, dim], with stride 0 where broadcast.
  std::optional<TensorView> cos;
  std::optional<TensorView> sin;
  Pairing pairing = Pairing::interleaved;

  // The least of its tensors'.
  int alignment() const;
};

struct RotateArgs {
  TensorView input;  // [batch, heads, tokens, dim]
  TensorView out;    // of the same shape and type
  Rotation rotation;
};

struct RotateProblem {
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t tokens = 0;
  int64_t dim = 0;
  DType dtype = DType::bf16;
  RotationKind rotation;
  int alignment = 16;  // the lesser of the input's and the output's

  bool operator==(const RotateProblem&) const = default;
};

struct Rotate {
  using Args = RotateArgs;
  using Problem = RotateProblem;
  static constexpr std::string_view kName = "rotate";
};

// Both throw if their argument contradicts itself.
void validate(const Label& label, const RotationKind& rotation, int64_t dim);
void validate(const RotateProblem& problem);

// Validates a rotation for this input, or a call, and describes it.
RotationKind describe(const Label& label, const Rotation& rotation, const TensorView& input);
RotateProblem describe(const RotateArgs& args);

// False where a valid call has nothing to write.
inline bool has_output(const RotateArgs& args) { return args.out.elements() > 0; }

// The problem with its tokens bucketed.
RotateProblem key_of(RotateProblem problem);

}  // namespace nb
