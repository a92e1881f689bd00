// The bounds, pages and block masks of attention's cases.
//
// A timing gets ordinary ones: texts of evenly spread lengths, full pages in a random order, a quarter of the
// blocks. A check also gets empty texts, tokens outside every text, and numbers that point anywhere.
#pragma once

#include "measure/fixture.hpp"

namespace nb::measure {

// One entry of a problem as a problem of its own.
AttentionProblem text_of(const AttentionProblem& problem, int64_t entry);

// The slot of each new token of a call on the host, or -1 for one that has no place.
std::vector<int32_t> new_slots(const AttentionArgs& args);

constexpr int kBlocksPerListed = 4;

class ViewArrays {
 public:
  ViewArrays(Tensors& tensors, const AttentionProblem& problem);

  // The sizes of the batch axis and the token axis.
  std::array<int64_t, 2> query_sizes() const { return query_sizes_; }
  std::array<int64_t, 2> key_sizes() const { return key_sizes_; }

  // Those of an e4m3 cache's keys and values, or nulls. The caller makes them inputs or outputs.
  std::array<Array*, 2> scales() const { return scales_; }

  void add_to(AttentionArgs& args, int copy) const;

  // Puts NaN in each key and value that no query may read, or that a new token will replace. `args` is the
  // host's.
  void poison_unread(const AttentionArgs& args, Array& key, Array& value) const;

 private:
  Array& integers(Tensors& tensors, std::string name, std::initializer_list<int64_t> sizes) const;
  void make_bounds(Tensors& tensors);
  void make_pages(Tensors& tensors);
  void make_block_mask(Tensors& tensors);

  AttentionProblem problem_;
  bool hostile_;
  std::array<int64_t, 2> query_sizes_;
  std::array<int64_t, 2> key_sizes_;
  std::array<Array*, 2> bounds_{};  // of the queries, and of the keys
  Array* table_ = nullptr;
  std::array<Array*, 2> scales_{};
  std::array<Array*, 2> counts_{};
  std::array<Array*, 2> indices_{};
};

}  // namespace nb::measure
