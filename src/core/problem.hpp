// Problems of any operation, their one-line text form, and their hash.
//
//   linear m=16 n=1024 k=8192 input=fp8_row weight=int4_group:64 bias=bf16
//   linear m=1 n=1024 k=8192 weight=int8_row+h128
//   attention heads=32 kv_heads=8 queries=8192 keys=8192 dim=128 causal=1
//   quantize rows=4608 columns=3072 format=mxfp4
//   merge parts=2 heads=8 queries=1024 dim=64
//   transform rows=4608 columns=3072 format=fp8_row norm=layer scale=bf16 shift=bf16
//   rotate heads=24 tokens=4608 dim=128 norm=bf16 rope=f32
//   experts tokens=16 experts=128 top=8 outer=2048 inner=768 gate_up=int8_row+h128
//
// Fields are named as in the structs, may come in any order, and are left out at their default.
// `out` and `weight` default to a float input's type, `kv_heads` to `heads`, `value_dim` to `dim`, and
// `down` to `gate_up`.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "core/operations.hpp"

namespace nb {

AnyProblem key_of(const AnyProblem& problem);

std::string to_text(const AnyProblem& problem);

// Throws on unknown, repeated or missing fields, contradictions, and tensors past 2^40 elements.
AnyProblem parse_problem(std::string_view line);

struct ProblemHash {
  template <OneProblem Problem>
  size_t operator()(const Problem& problem) const;
  size_t operator()(const AnyProblem& problem) const;
};

}  // namespace nb
