// Problems of any operation, their one-line text form, and their hash.
//
//   linear m=16 n=1024 k=8192 input=fp8_row weight=int4_group:64 bias=bf16
//   linear m=1 n=1024 k=8192 weight=int8_row+h128
//   attention heads=32 kv_heads=8 queries=8192 keys=8192 dim=128 causal=1
//   quantize rows=4608 columns=3072 format=mxfp4
//   merge parts=2 heads=8 queries=1024 dim=64
//   transform rows=4608 columns=3072 format=fp8_row norm=layer scale=bf16 shift=bf16
//   rotate heads=24 tokens=4608 dim=128 norm=bf16 rope=f32
//
// Fields are named as in the structs, may come in any order, and are left out at their default.
// `out` and `weight` default to a float input's type, `kv_heads` to `heads`, `value_dim` to `dim`.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <variant>

#include "core/attention.hpp"
#include "core/linear.hpp"
#include "core/merge.hpp"
#include "core/quantize.hpp"

namespace nb {

using AnyProblem = std::variant<QuantizeProblem, LinearProblem, AttentionProblem, MergeProblem,
                                TransformProblem, RotateProblem>;

// For explicit instantiations.
#define NB_FOR_EACH_OP(MACRO) \
  MACRO(Quantize) MACRO(Linear) MACRO(Attention) MACRO(Merge) MACRO(Transform) MACRO(Rotate)

// OpOf<LinearProblem> is Linear, and so on.
Quantize op_of(const QuantizeProblem&);
Linear op_of(const LinearProblem&);
Attention op_of(const AttentionProblem&);
Merge op_of(const MergeProblem&);
Transform op_of(const TransformProblem&);
Rotate op_of(const RotateProblem&);
template <class Problem>
using OpOf = decltype(op_of(std::declval<Problem>()));

AnyProblem key_of(const AnyProblem& problem);

std::string to_text(const AnyProblem& problem);

// Throws on unknown, repeated or missing fields, contradictions, and tensors past 2^40 elements.
AnyProblem parse_problem(std::string_view line);

struct ProblemHash {
  size_t operator()(const QuantizeProblem& problem) const;
  size_t operator()(const LinearProblem& problem) const;
  size_t operator()(const AttentionProblem& problem) const;
  size_t operator()(const MergeProblem& problem) const;
  size_t operator()(const TransformProblem& problem) const;
  size_t operator()(const RotateProblem& problem) const;
  size_t operator()(const AnyProblem& problem) const;
};

}  // namespace nb
