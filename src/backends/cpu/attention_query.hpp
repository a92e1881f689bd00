// One row of attention: which keys it sees, and what its mask does to their scores.
#pragma once

#include "backends/cpu/attention_recipe.hpp"

namespace nb::cpu {

struct Query {
  int64_t head = 0;
  int64_t token = 0;
  int64_t begin = 0;  // it sees no key outside begin..end
  int64_t end = 0;
  const std::byte* mask = nullptr;
  float offset = 0;  // what its scores lack
};

Query query_at(const AttentionArgs& args, const Text& text, int64_t head, int64_t token);

// Applies the mask and the range to the scores of `count` keys from `first`, `pitch` floats apart.
void mask_scores(const AttentionArgs& args, const RowRoutines& routines, const Query& query, int64_t first,
                 int count, float* scores, int pitch);

}  // namespace nb::cpu
