#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/attention_views.hpp"
#include "core/codec.hpp"
#include "core/host.hpp"
#include "core/threads.hpp"
#include "reference/reference.hpp"

namespace nb::reference {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

struct Row {
  int64_t batch;
  int64_t head;
  int64_t token;

  // Of a row number in a tensor [batch, heads, tokens, ...].
  static Row of(const TensorView& tensor, int64_t row) {
    const int64_t tokens = tensor.sizes[2];
    return {row / tokens / tensor.sizes[1], row / tokens % tensor.sizes[1], row % tokens};
  }
  int64_t offset(const TensorView& tensor) const {
    return batch * tensor.strides[0] + head * tensor.strides[1] + token * tensor.strides[2];
  }
};

void append_row(const TensorView& tensor, Row row, std::vector<double>& values) {
  for (int64_t d = 0; d < tensor.sizes[3]; ++d) values.push_back(load(tensor, row.offset(tensor) + d));
}

void append_rotated(const TensorView& tensor, const Rotation& rotation, Row row,
                    std::vector<double>& values) {
  if (!rotation.norm_weight && !rotation.cos) return append_row(tensor, row, values);
  for (const double value : rotate(tensor, rotation, row.batch, row.head, row.token))
    values.push_back(rounded_to(tensor.dtype, value));
}

// Adds softmax(scores and sink) @ values to `out`, and returns the LSE. Hidden values are not read.
double blend(std::span<const double> scores, double sink, std::span<const double> values,
             std::span<double> out) {
  double top = sink;
  for (const double score : scores) top = score > top || std::isnan(score) ? score : top;
  if (top == kHidden) return kHidden;
  double total = std::exp(sink - top);
  for (const double score : scores) total += std::exp(score - top);
  for (size_t index = 0; index < scores.size(); ++index) {
    if (scores[index] == kHidden) continue;
    const double weight = std::exp(scores[index] - top) / total;
    for (size_t d = 0; d < out.size(); ++d) out[d] += weight * values[index * out.size() + d];
  }
  return top + std::log(total);
}

bool sees(const Visibility& visibility, int64_t position, int64_t key) {
  if (visibility.causal && key > position) return false;
  if (visibility.left != Visibility::kOpen && key < position - visibility.left) return false;
  return visibility.right == Visibility::kOpen || key <= position + visibility.right;
}

// The texts of a call, by the rows that they hold.
class TextFinder {
 public:
  explicit TextFinder(const AttentionArgs& args) : packed_(args.packed_queries.has_value()) {
    Texts(args).for_each([&](const Text& text) { texts_.push_back(text); });
  }
  const Text& operator()(Row row) const {
    if (!packed_) return texts_[row.batch];
    return *std::ranges::partition_point(
        texts_, [&](const Text& text) { return text.first_query + text.queries <= row.token; });
  }

 private:
  bool packed_;
  std::vector<Text> texts_;
};

// The keys and values of one head of one text.
class KeyHead {
 public:
  KeyHead(const AttentionArgs& args, const Text& text, int64_t head)
      : args_(args), text_(text), length_(text.keys) {
    const Paging paging = args.paging.value_or(Paging{});
    const int64_t first_new =
        args.new_tokens ? int64_t{args.kv_lengths->data<int32_t>()[text.entry]} - text.queries : length_;
    for (int64_t key = 0; key < length_; ++key) {
      const auto [outer, token] = locate_key(args, text, key);
      if (outer >= 0 && key >= first_new) {
        append_new(args.new_tokens->key, args.key_rotation, {text.entry, head, key - first_new}, keys_);
        append_new(args.new_tokens->value, {}, {text.entry, head, key - first_new}, values_);
        continue;
      }
      append_stored(args.key, args.paging ? Rotation() : args.key_rotation, paging.key_scales,
                    {outer, head, token}, keys_);
      append_stored(args.value, {}, paging.value_scales, {outer, head, token}, values_);
    }
  }

  double attend(Row row, std::span<double> out) const {
    std::vector<double> query;
    append_rotated(args_.query, args_.query_rotation, row, query);
    const std::vector<bool> blocks = listed_blocks(row);
    const bool from_end = args_.visibility.align == CausalAlign::bottom_right;
    const int64_t position = row.token - text_.first_query + (from_end ? length_ - text_.queries : 0);
    std::vector<double> scores(length_, kHidden);
    for (int64_t key = 0; key < length_; ++key) {
      if (args_.block_mask && !blocks[key / args_.block_mask->key_block]) continue;
      const double bias = sees(args_.visibility, position, key) ? mask_bias(row, key) : kHidden;
      if (bias == kHidden) continue;
      double score = args_.scale * std::transform_reduce(query.begin(), query.end(),
                                                         keys_.begin() + key * std::ssize(query), 0.0);
      if (args_.softcap != 0) score = args_.softcap * std::tanh(score / args_.softcap);
      scores[key] = score + bias;
    }
    return blend(scores, args_.sinks ? load(*args_.sinks, row.head) : kHidden, values_, out);
  }

 private:
  static void append_stored(const TensorView& tensor, const Rotation& rotation,
                            const std::optional<TensorView>& scales, Row row, std::vector<double>& values) {
    if (row.batch < 0) return values.resize(values.size() + tensor.sizes[3]);
    append_rotated(tensor, rotation, row, values);
    if (!scales) return;
    for (double& value : std::span(values).last(tensor.sizes[3])) value *= load(*scales, row.offset(*scales));
  }

  // As the cache will hold it.
  void append_new(const TensorView& tensor, const Rotation& rotation, Row row,
                  std::vector<double>& values) const {
    if (args_.key.dtype != DType::e4m3) return append_rotated(tensor, rotation, row, values);
    const std::vector<double> exact = rotate(tensor, rotation, row.batch, row.head, row.token);
    const auto [least, most] = std::ranges::minmax(exact);
    const float scale = f32_scale(CodeType::e4m3, static_cast<float>(std::max(-least, most)), INFINITY);
    for (const double value : exact)
      values.push_back(scale * decode_e4m3(encode_e4m3(static_cast<float>(value / scale))));
  }

  std::vector<bool> listed_blocks(Row row) const {
    if (!args_.block_mask) return {};
    std::vector<bool> listed(ceil_div(length_, args_.block_mask->key_block));
    row.token /= args_.block_mask->query_block;
    for (const auto& list : args_.block_mask->lists) {
      if (!list) continue;
      const int64_t count = list->counts.data<int32_t>()[row.offset(list->counts)];
      for (int64_t at = 0; at < std::min(count, list->indices.sizes[3]); ++at) {
        const int32_t block = list->indices.data<int32_t>()[row.offset(list->indices) + at];
        if (block >= 0 && block < std::ssize(listed)) listed[block] = true;
      }
    }
    return listed;
  }

  double mask_bias(Row row, int64_t key) const {
    if (!args_.mask) return 0;
    const double entry = load(*args_.mask, row.offset(*args_.mask) + key * args_.mask->strides[3]);
    if (args_.mask->dtype != DType::boolean) return entry;
    return entry != 0 ? 0 : kHidden;
  }

  const AttentionArgs& args_;
  Text text_;
  int64_t length_;
  std::vector<double> keys_;
  std::vector<double> values_;
};

Attended zeros(size_t rows, int64_t dim) {
  return {std::vector<double>(rows * dim), std::vector<double>(rows)};
}

}  // namespace

Attended attention(const AttentionArgs& args, std::span<const int64_t> rows) {
  const int64_t dim = args.value.sizes[3];
  const int64_t kv_heads = args.key.sizes[1];
  const TextFinder text_of(args);
  const auto kv_head_of = [&](int64_t number) {
    const Row row = Row::of(args.query, number);
    return std::pair(&text_of(row), row.head / (args.query.sizes[1] / kv_heads));
  };
  Attended result = zeros(rows.size(), dim);
  for (int64_t first = 0, end = 0; first < std::ssize(rows); first = end) {
    const auto shared = kv_head_of(rows[first]);
    while (end < std::ssize(rows) && kv_head_of(rows[end]) == shared) ++end;
    const KeyHead head(args, *shared.first, shared.second);
    parallel_for(team_size(0, (end - first) * shared.first->keys * dim), end - first,
                 [&](int64_t task, int /*thread*/) {
                   const int64_t index = first + task;
                   result.lse[index] = head.attend(Row::of(args.query, rows[index]),
                                                   std::span(result.out).subspan(index * dim, dim));
                 });
  }
  return result;
}

Attended merge(const MergeArgs& args, std::span<const int64_t> rows) {
  const int64_t dim = args.outputs.front().sizes[3];
  Attended result = zeros(rows.size(), dim);
  for (size_t index = 0; index < rows.size(); ++index) {
    std::vector<double> scores;
    std::vector<double> values;
    for (size_t part = 0; part < args.outputs.size(); ++part) {
      scores.push_back(load(args.lses[part], rows[index]));
      append_row(args.outputs[part], Row::of(args.outputs[part], rows[index]), values);
    }
    result.lse[index] = blend(scores, kHidden, values, std::span(result.out).subspan(index * dim, dim));
  }
  return result;
}

}  // namespace nb::reference
