#include "backends/cpu/attention_query.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <limits>

#include "backends/cpu/addresses.hpp"
#include "core/host.hpp"

namespace nb::cpu {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

// Narrows the range to the keys that a boolean mask allows, so that a causal one halves the work.
void trim_to_mask(Query& query) {
  const auto allowed = [](std::byte flag) { return flag != std::byte{0}; };
  const std::byte* first = std::find_if(query.mask + query.begin, query.mask + query.end, allowed);
  const auto last =
      std::find_if(std::reverse_iterator(query.mask + query.end), std::reverse_iterator(first), allowed);
  query.begin = first - query.mask;
  query.end = last.base() - query.mask;
}

}  // namespace

Query query_at(const AttentionArgs& args, const Text& text, int64_t head, int64_t token) {
  Query query{.head = head, .token = token, .end = text.keys};
  const Visibility& rule = args.visibility;
  const int64_t position = token + (rule.align == CausalAlign::bottom_right ? text.keys - text.queries : 0);
  if (rule.causal) query.end = std::min(query.end, position + 1);
  if (rule.right != Visibility::kOpen) query.end = std::min(query.end, position + rule.right + 1);
  query.end = std::max<int64_t>(query.end, 0);
  if (rule.left != Visibility::kOpen) query.begin = std::clamp<int64_t>(position - rule.left, 0, query.end);
  if (args.mask) {
    query.mask = row_of(*args.mask, text.entry, head, token);
    if (args.mask->dtype == DType::boolean && args.mask->strides[3] == 1) trim_to_mask(query);
  }
  return query;
}

void mask_scores(const AttentionArgs& args, const RowRoutines& routines, const Query& query, int64_t first,
                 int count, float* scores, int pitch) {
  const int begin = std::clamp<int64_t>(query.begin - first, 0, count);
  const int end = std::clamp<int64_t>(query.end - first, begin, count);
  for (int key = 0; key < begin; ++key) scores[key * pitch] = kHidden;
  for (int key = end; key < count; ++key) scores[key * pitch] = kHidden;
  if (!args.mask || begin == end) return;

  const TensorView& mask = *args.mask;
  const int64_t stride = mask.strides[3];
  const std::byte* from = query.mask + (first + begin) * mask.pitch(3);
  scores += begin * pitch;
  count = end - begin;
  if (mask.dtype == DType::boolean) {
    if (stride == 1 && std::memchr(from, 0, count) == nullptr) return;
    for (int key = 0; key < count; ++key) {
      scores[key * pitch] = from[key * stride] == std::byte{0} ? kHidden : scores[key * pitch];
    }
    return;
  }
  std::array<float, kKeyBlock> addends;
  if (stride == 1) {
    routines.read(mask.dtype, from, count, addends.data());
    // The rows of a run are too many streams for the hardware to follow.
    const int bytes = kKeyBlock * size_of(mask.dtype);
    for (int byte = bytes; byte < 2 * bytes; byte += 64) __builtin_prefetch(from + byte, 0, 2);
  } else {
    const int64_t start = (from - mask.data()) / size_of(mask.dtype);
    for (int key = 0; key < count; ++key) addends[key] = load(mask, start + key * stride);
  }
#pragma GCC unroll 8
  for (int key = 0; key < count; ++key) scores[key * pitch] += addends[key];
}

}  // namespace nb::cpu
