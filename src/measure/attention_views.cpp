#include "measure/attention_views.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/attention_views.hpp"

namespace nb::measure {
namespace {

constexpr int32_t kLargest = std::numeric_limits<int32_t>::max();
constexpr int32_t kStray = 3;  // tokens before the first text and after the last

std::span<int32_t> elements(const Array& array) {
  return {array.host().data<int32_t>(), static_cast<size_t>(array.host().elements())};
}

}  // namespace

AttentionProblem text_of(const AttentionProblem& problem, int64_t entry) {
  AttentionProblem text = problem;
  text.batch = 1;
  if (!problem.packed) return text;
  // Long and short texts take turns, and the first is the longest.
  const int64_t share = entry % 2 == 0 ? problem.batch - entry / 2 : entry / 2 + 1;
  text.queries = ceil_div(problem.queries * share, problem.batch);
  if (problem.page == 0) text.keys = ceil_div(problem.keys * share, problem.batch);
  return text;
}

std::vector<int32_t> new_slots(const AttentionArgs& args) {
  std::vector<int32_t> slots;
  if (!args.new_tokens) return slots;
  Texts(args).for_each([&](const Text& text) {
    const int64_t end = args.kv_lengths->data<int32_t>()[text.entry];
    for (int64_t key = end - text.queries; key < end; ++key) {
      const TokenPlace place = key >= 0 && key < text.keys ? locate_key(args, text, key) : TokenPlace{-1, 0};
      slots.push_back(place.outer < 0 ? -1 : place.outer * static_cast<int>(args.key.sizes[2]) + place.token);
    }
  });
  return slots;
}

ViewArrays::ViewArrays(Tensors& tensors, const AttentionProblem& problem)
    : problem_(problem),
      hostile_(!tensors.tiled()),
      query_sizes_{problem.batch, problem.queries},
      key_sizes_{problem.batch, problem.keys} {
  if (problem.packed) make_bounds(tensors);
  if (problem.page > 0) make_pages(tensors);
  if (problem.query_block > 0) make_block_mask(tensors);
}

Array& ViewArrays::integers(Tensors& tensors, std::string name, std::initializer_list<int64_t> sizes) const {
  Array& array = tensors.dense(std::move(name), DType::i32, sizes);
  std::ranges::fill(elements(array), hostile_ ? kLargest : 0);
  tensors.input(array);
  return array;
}

void ViewArrays::make_bounds(Tensors& tensors) {
  const int64_t texts = problem_.batch;
  for (const bool of_keys : {false, true}) {
    if (of_keys && problem_.page > 0) break;
    bounds_[of_keys] = &integers(tensors, of_keys ? "cu_seqlens_k" : "cu_seqlens_q", {texts + 1});
    const std::span<int32_t> bounds = elements(*bounds_[of_keys]);
    bounds[0] = hostile_ ? kStray : 0;
    for (int64_t entry = 0; entry < texts; ++entry) {
      const AttentionProblem text = text_of(problem_, entry);
      bounds[entry + 1] = bounds[entry] + (of_keys ? text.keys : text.queries);
    }
    (of_keys ? key_sizes_ : query_sizes_) = {1, bounds[texts] + bounds[0]};
    if (!hostile_ || texts < 3) continue;
    bounds[2] = of_keys ? bounds[3] : -kLargest;
    if (problem_.queries % 2 == 0) bounds[texts] = kLargest;
  }
}

void ViewArrays::make_pages(Tensors& tensors) {
  const int64_t width = ceil_div(problem_.keys, problem_.page);
  table_ = &integers(tensors, "block_table", {problem_.batch, width});
  const std::span<int32_t> table = elements(*table_);
  std::iota(table.begin(), table.end(), 1);
  std::ranges::shuffle(table, Random(table.size()));
  if (hostile_ && width > 2) table[1] = width % 2 == 0 ? -kLargest : std::ssize(table) + 1;
  key_sizes_ = {std::ssize(table) + 1, problem_.page};
  for (int part = 0; part < 2 && problem_.e4m3_cache; ++part) {
    scales_[part] = &tensors.dense(part == 0 ? "key_scales" : "value_scales", DType::f32,
                                   {key_sizes_[0], problem_.kv_heads, problem_.page});
    scales_[part]->fill(float_pool(DType::f32, Distribution::positive, 1, 4 + part));
  }
}

// In a check, the first list is the same for all heads, and the second block of keys is in none.
void ViewArrays::make_block_mask(Tensors& tensors) {
  const AttentionProblem& p = problem_;
  const int64_t rows = ceil_div(p.queries, p.query_block);
  const int64_t blocks = ceil_div(p.keys, p.key_block);
  Random random(rows + blocks);
  std::vector<int32_t> choices(blocks);
  std::iota(choices.begin(), choices.end(), 0);
  if (hostile_ && blocks > 1) choices[1] = 0;
  if (hostile_) choices.insert(choices.end(), {-1, static_cast<int32_t>(blocks), kLargest});
  const int64_t width = std::ssize(choices);
  for (int list = 0; list < (hostile_ ? 1 + p.keys % 2 : 1); ++list) {
    const int64_t heads = hostile_ && list == 0 ? 1 : p.heads;
    counts_[list] = &integers(tensors, "block counts", {p.batch, heads, rows});
    indices_[list] = &integers(tensors, "block indices", {p.batch, heads, rows, width});
    int32_t* indices = elements(*indices_[list]).data();
    for (int32_t& count : elements(*counts_[list])) {
      std::ranges::shuffle(choices, random);
      indices = std::ranges::copy(choices, indices).out;
      count =
          hostile_ ? static_cast<int64_t>(random() % (width + 3)) - 1 : ceil_div(blocks, kBlocksPerListed);
    }
  }
}

void ViewArrays::add_to(AttentionArgs& args, int copy) const {
  if (bounds_[0] != nullptr) args.packed_queries = {view_of(*bounds_[0], copy), problem_.queries};
  if (bounds_[1] != nullptr) args.packed_keys = {view_of(*bounds_[1], copy), problem_.keys};
  if (table_ != nullptr)
    args.paging = {view_of(*table_, copy), view_of(scales_[0], copy), view_of(scales_[1], copy)};
  if (counts_[0] == nullptr) return;
  const auto for_all_heads = [&](const Array& array) {
    TensorView view = view_of(array, copy);
    if (view.sizes[1] != problem_.heads) view.strides[1] = 0;
    view.sizes[1] = problem_.heads;
    return view;
  };
  args.block_mask = {{}, problem_.query_block, problem_.key_block};
  for (int list = 0; list < 2 && counts_[list] != nullptr; ++list)
    args.block_mask->lists[list] = {for_all_heads(*counts_[list]), for_all_heads(*indices_[list])};
}

void ViewArrays::poison_unread(const AttentionArgs& args, Array& key, Array& value) const {
  if (!hostile_) return;
  const auto [outers, tokens] = key_sizes_;
  std::vector<bool> read(outers * tokens);
  Texts(args).for_each([&, tokens = tokens](const Text& text) {
    for (int64_t at = 0; at < text.keys; ++at) {
      const TokenPlace place = locate_key(args, text, at);
      if (place.outer >= 0 && (problem_.key_block == 0 || at / problem_.key_block != 1))
        read[place.outer * tokens + place.token] = true;
    }
  });
  for (const int32_t slot : new_slots(args)) {
    if (slot >= 0) read[slot] = false;
  }
  for (int64_t row = 0; row < key.rows(); ++row) {
    if (read[row / tokens / problem_.kv_heads * tokens + row % tokens]) continue;
    key.poison_row(row);
    value.poison_row(row);
    for (Array* scales : scales_) {
      if (scales != nullptr)
        scales->set(row / tokens, row % tokens, std::numeric_limits<double>::quiet_NaN());
    }
  }
}

}  // namespace nb::measure
