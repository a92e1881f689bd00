#include "core/rotate.hpp"

#include <algorithm>

#include "core/bucket.hpp"
#include "core/error.hpp"

namespace nb {
namespace {

constexpr Label label(std::string_view argument) { return {Rotate::kName, argument}; }

}  // namespace

int Rotation::alignment() const {
  const auto of = [](const std::optional<TensorView>& tensor) { return tensor ? tensor->alignment() : 16; };
  return std::min({of(norm_weight), of(cos), of(sin)});
}

void validate(const Label& label, const RotationKind& rotation, int64_t dim) {
  if (rotation.norm) expect_float(label.with("norm_weight"), *rotation.norm);
  if (rotation.rope) expect_float(label.with("cos"), *rotation.rope);
  if (rotation.across_heads && !rotation.norm)
    fail(NB_INVALID_VALUE, "{} has across_heads, which needs a norm", label.str());
  if (rotation.pairing != Pairing::interleaved && !rotation.rope)
    fail(NB_INVALID_VALUE, "{} has a pairing, which needs cos and sin", label.str());
  if (rotation.rope && dim % 2 != 0)
    fail(NB_INVALID_VALUE, "{} turns pairs of channels, but dim is {}; expected an even one", label.str(),
         dim);
}

void validate(const RotateProblem& problem) {
  expect_size(label("batch"), problem.batch);
  expect_size(label("heads"), problem.heads);
  expect_size(label("tokens"), problem.tokens);
  expect_size(label("dim"), problem.dim);
  expect_float(label("input"), problem.dtype);
  expect_alignment(label("alignment"), problem.alignment, problem.dtype);
  validate(label("rotation"), problem.rotation, problem.dim);
}

RotationKind describe(const Label& label, const Rotation& rotation, const TensorView& input) {
  const auto [batch, heads, tokens, dim] = input.sizes;
  RotationKind kind{.pairing = rotation.pairing};
  if (const auto& weight = rotation.norm_weight) {
    kind.norm = weight->dtype;
    kind.across_heads = heads != 1 && weight->sizes[0] != dim;
    Expect(label.with("norm_weight"), *weight)
        .shape({kind.across_heads ? heads * dim : dim}, "heads * dim, or else dim")
        .contiguous();
    expect_epsilon(label.with("epsilon"), rotation.epsilon);
  }
  if (rotation.cos.has_value() != rotation.sin.has_value())
    fail(NB_INVALID_VALUE, "{} has only one of cos and sin; expected both", label.str());
  if (rotation.cos) {
    kind.rope = rotation.cos->dtype;
    for (const auto& [part, table] : {std::pair{"cos", &*rotation.cos}, {"sin", &*rotation.sin}}) {
      Expect(label.with(part), *table)
          .dtype(*kind.rope, "cos's")
          .shape({batch, tokens, dim}, "[batch, tokens, dim], or one that broadcasts over batch and tokens")
          .unit_last_stride();
    }
  }
  return kind;
}

RotateProblem describe(const RotateArgs& args) {
  Expect(label("input"), args.input).rank(4, "[batch, heads, tokens, dim]").floats().unit_last_stride();
  const auto [batch, heads, tokens, dim] = args.input.sizes;
  Expect(label("out"), args.out)
      .dtype(args.input.dtype, "input's")
      .shape({batch, heads, tokens, dim}, "input's")
      .unit_last_stride();
  const RotateProblem problem{.batch = batch,
                              .heads = heads,
                              .tokens = tokens,
                              .dim = dim,
                              .dtype = args.input.dtype,
                              .rotation = describe(label("rotation"), args.rotation, args.input),
                              .alignment = std::min(args.input.alignment(), args.out.alignment())};
  validate(problem);
  return problem;
}

RotateProblem key_of(RotateProblem problem) {
  problem.tokens = bucket(problem.tokens);
  return problem;
}

}  // namespace nb
