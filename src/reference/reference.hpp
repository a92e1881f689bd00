// The slow definition of each operation, in float64, on plain tensors in host memory.
//
// Results come back as doubles, one row after another, and the call's own outputs are left alone.
// `rows` picks the rows to compute, so that a large problem can be spot-checked. A row of attention
// or merge is (batch * heads + head) * queries + query.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/operations.hpp"

namespace nb::reference {

// 0, 1, ... count - 1.
std::vector<int64_t> all_rows(int64_t count);

// Writes `args.out`, with the very bits that every back end must give.
void quantize(const QuantizeArgs& args);

double activate(Epilogue epilogue, double x);

// One row, before it is rounded or quantized. Of `args.out`, only the sizes are read.
std::vector<double> transform(const TransformArgs& args, int64_t row);

// One head of one token, before it is rounded.
std::vector<double> rotate(const TensorView& input, const Rotation& rotation, int64_t batch, int64_t head,
                           int64_t token);

// [rows.size(), N]. The input goes through its prologue first, and with `input_format` through `quantize`.
// A branch is exact.
std::vector<double> linear(const LinearArgs& args, std::span<const int64_t> rows);

// [tokens.size(), H]. With `input_format`, each product's input goes through `quantize` first.
std::vector<double> experts(const ExpertsArgs& args, std::span<const int64_t> tokens);

struct Attended {
  std::vector<double> out;  // [rows.size(), value dim]
  std::vector<double> lse;  // [rows.size()]
};

// Exact, whatever the recipe, on rotated queries and keys that are rounded to their type. Neighbouring rows
// that share a head of keys decode it once.
Attended attention(const AttentionArgs& args, std::span<const int64_t> rows);

// A part with an LSE of -inf adds nothing, whatever its output holds.
Attended merge(const MergeArgs& args, std::span<const int64_t> rows);

}  // namespace nb::reference
