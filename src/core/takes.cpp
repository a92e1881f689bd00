// Each `ask` binds every field of its problem, so that a new field does not compile until it is listed here.
#include "core/takes.hpp"

#include "core/problem.hpp"
#include "core/text.hpp"

namespace nb {
namespace {

// Keeps the first reason.
struct Questions {
  const Takes& takes;
  Refusal refusal;

  void operator()(bool asked, Option option, std::string_view reason) {
    if (!refusal && asked && !takes.options.has(option)) refusal = reason;
  }
  void operator()(const std::optional<Format>& format) {
    if (!refusal && format && !takes.formats.has(format->id)) refusal = text("takes no {}", name(*format));
    (*this)(format && format->has_short_scales(), Option::short_scales, "takes no 16-bit scales");
  }
  void as_input(const std::optional<Format>& format) {
    (*this)(format);
    (*this)(format && format->is_for_weights(), Option::any_input_format,
            "takes that format only as a weight");
  }
};

void ask(const QuantizeProblem& problem, Questions& needs) {
  const auto& [rows, columns, dtype, format, scale_rule, given_scales, alignment] = problem;
  needs(format);
  needs(format.hadamard != 0, Option::turned_format, "writes no turned format");
  needs(given_scales, Option::given_scales, "takes no given scales");
}

void ask(const Operand& operand, Questions& needs) {
  const auto& [dtype, format, layout, alignment] = operand;
  needs(format);
  needs(layout != Layout::plain, Option::packed_weight, "reads only plain weights");
}

// Its activation and its turn mean different things to the two operations, which ask for them.
void ask(const PrologueKind& prologue, Questions& needs) {
  const auto& [activation, multiplier, norm, weight, bias, scale, shift, hadamard] = prologue;
  needs(multiplier, Option::multiplier, "takes no multiplier");
  needs(norm != Norm::none || weight || bias, Option::norm, "has no norm");
  needs(scale || shift, Option::modulation, "takes no scale or shift");
}

void ask(const LinearProblem& problem, Questions& needs) {
  const auto& [m, n, k, input, weight, input_format, out, out_alignment, bias, residual, epilogue, accumulate,
               gated, prologue, branch] = problem;
  ask(prologue, needs);
  needs(prologue.activates(), Option::multiplier, "does not activate its input");
  needs(branch.rank > 0, Option::branch, "adds no branch");
  needs(branch.needs_low(), Option::branch_down, "does not start a branch");
  needs(gated, Option::gate, "has no gated epilogue");
  needs(input_format.has_value(), Option::input_format, "does not quantize its input");
  needs.as_input(input_format);
  needs.as_input(input.format);
  needs(input_turn(problem) != 0, Option::turn, "does not turn its input");
  ask(input, needs);
  ask(weight, needs);
  needs(bias.has_value(), Option::bias, "adds no bias");
  needs(residual, Option::residual, "adds no residual");
  needs(epilogue != Epilogue::none, Option::activation, "has no activation");
}

// Every kernel has all activations.
void ask(const ExpertsProblem& problem, Questions& needs) {
  const auto& [tokens, experts, top, outer, inner, dtype, gate_up, down, input_format, activation, limited,
               gate_up_bias, down_bias, indices, weights, alignment] = problem;
  needs(input_format.has_value(), Option::input_format, "does not quantize its input");
  needs.as_input(input_format);
  needs(hadamard_of(gate_up.format) != 0 || hadamard_of(down.format) != 0, Option::turn,
        "does not turn its input");
  ask(gate_up, needs);
  ask(down, needs);
  needs(gate_up_bias || down_bias, Option::bias, "adds no bias");
}

void ask(const TransformProblem& problem, Questions& needs) {
  const auto& [rows, columns, dtype, format, prologue, alignment] = problem;
  needs(format);
  needs(hadamard_of(format) != 0, Option::turned_format, "writes no turned format");
  needs(prologue.hadamard != 0, Option::turn, "does not turn floats");
  needs(prologue.activation != Epilogue::none, Option::activation, "has no activation");
  ask(prologue, needs);
}

void ask(const RotateProblem& problem, Questions& needs) {
  const auto& [batch, heads, tokens, dim, dtype, rotation, alignment] = problem;
  const auto& [norm, across_heads, rope, pairing] = rotation;
  needs(norm.has_value(), Option::norm, "has no norm");
  needs(rope.has_value(), Option::rope, "has no RoPE");
}

Option option_of(Recipe recipe) {
  switch (recipe) {
    case Recipe::exact:
      return Option::exact_recipe;
    case Recipe::int8:
      return Option::int8_recipe;
    case Recipe::fp8:
      return Option::fp8_recipe;
    case Recipe::mxfp8:
      return Option::mxfp8_recipe;
  }
  __builtin_unreachable();
}

void ask(const AttentionProblem& problem, Questions& needs) {
  const auto& [batch, heads, kv_heads, queries, keys, dim, value_dim, dtype, recipe, audited, visibility,
               mask, mask_per_query, kv_lengths, sinks, softcap, lse, alignment, query_rotation, key_rotation,
               packed, page, e4m3_cache, appends, unaligned_tokens, query_block, key_block, sparse] = problem;
  needs(true, option_of(recipe), text("has no {} recipe", name(recipe)));
  needs(audited, Option::audit, "does not audit its result");
  needs(!query_rotation.empty(), Option::query_rotation, "does not rotate queries");
  needs(!key_rotation.empty(), Option::key_rotation, "does not rotate keys");
  needs(visibility.causal, Option::causal, "is not causal");
  needs(visibility.windowed(), Option::window, "takes no window");
  needs(mask.has_value(), Option::mask, "takes no mask tensor");
  needs(kv_lengths, Option::kv_lengths, "takes no kv_lengths");
  needs(sinks, Option::sinks, "takes no sinks");
  needs(softcap, Option::softcap, "takes no softcap");
  needs(lse, Option::lse, "gives no LSE");
  needs(packed, Option::packed, "takes no packed texts");
  needs(page > 0, Option::paged, "takes no pages");
  needs(e4m3_cache, Option::e4m3_cache, "takes no e4m3 cache");
  needs(appends, Option::new_tokens, "does not append");
  needs(query_block > 0, Option::block_mask, "takes no block_mask");
  needs(sparse, Option::sparse, "takes no sparse_error");
}

void ask(const AppendProblem& problem, Questions& needs) {
  const auto& [batch, heads, kv_heads, tokens, dim, value_dim, dtype, e4m3_cache, query_rotation,
               key_rotation] = problem;
  needs(e4m3_cache, Option::e4m3_cache, "writes no e4m3 cache");
  needs(heads > 0, Option::query_rotation, "takes no queries");
  needs(!key_rotation.empty(), Option::key_rotation, "does not rotate keys");
}

void ask(const MergeProblem& problem, Questions& /*needs*/) {
  [[maybe_unused]] const auto& [parts, batch, heads, queries, dim, dtype, alignment] = problem;
}

}  // namespace

template <class Problem>
Refusal lacking(const Takes& takes, const Problem& problem) {
  Questions needs{takes};
  ask(problem, needs);
  return needs.refusal;
}

#define NB_INSTANTIATE(Op) template Refusal lacking(const Takes&, const Op::Problem&);
NB_FOR_EACH_OP(NB_INSTANTIATE)

}  // namespace nb
