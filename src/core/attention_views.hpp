// How kernels find a call's tokens when they are packed, paged or under a block mask.
//
// Bounds, page numbers and block indices live on the device and may hold anything. What is read through these
// types lies inside its tensor.
#pragma once

#include <algorithm>
#include <bit>

#include "core/attention.hpp"

namespace nb {

// The queries of one batch entry, and the keys that they may see. Both count from their tensor's first token.
struct Text {
  int entry;
  int first_query;
  int queries;
  int first_key;
  int keys;
};

class Texts {
 public:
  explicit Texts(const AttentionArgs& args)
      : query_bounds_(args.packed_queries ? args.packed_queries->bounds.data<int32_t>() : nullptr),
        key_bounds_(args.packed_keys ? args.packed_keys->bounds.data<int32_t>() : nullptr),
        lengths_(args.kv_lengths ? args.kv_lengths->data<int32_t>() : nullptr),
        batch_(static_cast<int>(args.batch())),
        queries_(static_cast<int>(args.query.sizes[2])),
        keys_(static_cast<int>(args.key_room())) {}

  // Packed queries have two more texts, which see no key: those before the first bound and after the last.
  NB_HOST_DEVICE int count() const { return query_bounds_ != nullptr ? batch_ + 2 : batch_; }

  // Where a packed text ends, unless an earlier one ends later.
  NB_HOST_DEVICE int query_end(int index) const {
    return index > batch_ ? queries_ : std::clamp(query_bounds_[index], 0, queries_);
  }

  // `begin` is the largest query_end before this index, or 0.
  NB_HOST_DEVICE Text packed(int index, int begin) const {
    Text text = index == 0 || index > batch_ ? Text{} : whole(index - 1);
    text.first_query = begin;
    text.queries = std::max(query_end(index) - begin, 0);
    return text;
  }

  NB_HOST_DEVICE Text whole(int entry) const {
    Text text{entry, 0, queries_, 0, keys_};
    if (lengths_ != nullptr) text.keys = std::clamp(lengths_[entry], 0, keys_);
    if (key_bounds_ == nullptr) return text;
    text.first_key = std::clamp(key_bounds_[entry], 0, keys_);
    text.keys = std::clamp(key_bounds_[entry + 1], text.first_key, keys_) - text.first_key;
    return text;
  }

  // Calls `use(text)` for each, in order.
  template <class Use>
  void for_each(const Use& use) const {
    for (int index = 0, begin = 0; index < count(); ++index) {
      const Text text = query_bounds_ != nullptr ? packed(index, begin) : whole(index);
      begin += text.queries;
      use(text);
    }
  }

 private:
  const int32_t* query_bounds_;
  const int32_t* key_bounds_;
  const int32_t* lengths_;
  int batch_;
  int queries_;
  int keys_;
};

// A token's indices on the batch axis and the token axis of its tensor.
struct TokenPlace {
  int outer;  // negative for a page that the cache lacks, which stands for zeros
  int token;
};

struct PageTable {
  const int32_t* numbers = nullptr;  // null if the keys are not paged
  int64_t stride = 0;
  uint32_t page_size = 0;
  uint32_t pages = 0;

  static PageTable of(const AttentionArgs& args) {
    if (!args.paging) return {};
    return {args.paging->table.data<int32_t>(), args.paging->table.strides[0],
            static_cast<uint32_t>(args.key.sizes[2]), static_cast<uint32_t>(args.key.sizes[0])};
  }

  // For a key below its text's length.
  NB_HOST_DEVICE TokenPlace locate(int entry, uint32_t key) const {
    TokenPlace place[1];
    locate_runs(entry, key, place);
    return place[0];
  }

  // The same for successive runs of the least page, with one division.
  template <int Count>
  NB_HOST_DEVICE void locate_runs(int entry, uint32_t key, TokenPlace (&places)[Count]) const {
    const int32_t* page = numbers + entry * stride + key / page_size;
    uint32_t token = key % page_size;
    for (TokenPlace& place : places) {
      place = {static_cast<uint32_t>(*page) < pages ? *page : -1, static_cast<int>(token)};
      token += Paging::kLeastPage;
      if (token >= page_size) {
        token = 0;
        ++page;
      }
    }
  }
};

// Where one of a text's keys lies, in any form of call.
inline TokenPlace locate_key(const AttentionArgs& args, const Text& text, int64_t key) {
  if (args.paging) return PageTable::of(args).locate(text.entry, key);
  return {args.packed_keys ? 0 : text.entry, static_cast<int>(text.first_key + key)};
}

// A block mask as rows of bits, one bit for each run of `unit` keys. A list's order, its repeats and its
// indices outside the keys then leave no trace.
struct BlockBits {
  uint32_t* words = nullptr;  // null for no mask
  // Rows are [entries, heads, query_blocks]. Either of the first two is 1 where the mask broadcasts.
  int entries = 0;
  int heads = 0;
  int query_blocks = 0;
  int query_block = 0;
  int units = 0;  // of a row

  // Without memory.
  static BlockBits of(const AttentionArgs& args, int64_t unit) {
    const BlockMask& mask = *args.block_mask;
    BlockBits bits{nullptr,
                   1,
                   1,
                   static_cast<int>(ceil_div(args.query.sizes[2], mask.query_block)),
                   static_cast<int>(mask.query_block),
                   static_cast<int>(ceil_div(args.key.sizes[2], unit))};
    for (const auto& list : mask.lists) {
      if (!list) continue;
      if (list->counts.strides[0] != 0 || list->indices.strides[0] != 0) bits.entries = list->counts.sizes[0];
      if (list->counts.strides[1] != 0 || list->indices.strides[1] != 0) bits.heads = list->counts.sizes[1];
    }
    return bits;
  }

  NB_HOST_DEVICE int row_words() const { return ceil_div(units, 32); }
  NB_HOST_DEVICE int64_t rows() const { return int64_t{entries} * heads * query_blocks; }
  int64_t bytes() const { return rows() * row_words() * int64_t{sizeof(uint32_t)}; }

  NB_HOST_DEVICE int64_t row_number(int entry, int head, int query) const {
    return (int64_t{entries == 1 ? 0 : entry} * heads + (heads == 1 ? 0 : head)) * query_blocks +
           query / query_block;
  }
  NB_HOST_DEVICE uint32_t* row(int64_t number) const { return words + number * row_words(); }

  NB_HOST_DEVICE static bool has(const uint32_t* row, uint32_t unit) {
    return (row[unit / 32] >> unit % 32 & 1U) != 0;
  }

  // A row's first unit from `unit` on, or one that is at least `units` if it has none.
  NB_HOST_DEVICE int next(const uint32_t* row, int unit) const {
    for (; unit < units; unit = (unit | 31) + 1) {
      const uint32_t rest = row[unit >> 5] >> (unit & 31);
      if (rest != 0) return unit + lowest_bit(rest);
    }
    return unit;
  }

 private:
  NB_HOST_DEVICE static int lowest_bit(uint32_t word) {
#ifdef __CUDA_ARCH__
    return __ffs(static_cast<int>(word)) - 1;
#else
    return std::countr_zero(word);
#endif
  }
};

// Calls `use(unit)` for the units in the lists of one of `bits`' rows. Of each list it takes every
// `step`th index from `first` on, so that threads can share a row.
NB_CALLS_BACK
template <class Use>
NB_HOST_DEVICE void for_each_listed(const BlockMask& mask, const BlockBits& bits, int units_per_block,
                                    int64_t row, int first, int step, const Use& use) {
  const auto start = [&](const TensorView& tensor) {
    return static_cast<const int32_t*>(tensor.memory.handle) + tensor.memory.offset / size_of(DType::i32) +
           row / bits.query_blocks / bits.heads * tensor.strides[0] +
           row / bits.query_blocks % bits.heads * tensor.strides[1] +
           row % bits.query_blocks * tensor.strides[2];
  };
  for (const auto& list : mask.lists) {
    if (!list) continue;
    const int32_t* indices = start(list->indices);
    const int64_t count = std::min<int64_t>(*start(list->counts), list->indices.sizes[3]);
    for (int64_t at = first; at < count; at += step) {
      const int64_t begin = int64_t{indices[at]} * units_per_block;
      const int64_t end = begin < 0 ? begin : std::min<int64_t>(begin + units_per_block, bits.units);
      for (int64_t unit = begin; unit < end; ++unit) use(static_cast<uint32_t>(unit));
    }
  }
}

}  // namespace nb
