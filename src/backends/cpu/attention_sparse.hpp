// What `sparse_error` lets one head leave out.
//
// Queries are grouped into blocks and keys into pools, each of similar tokens. For a block of queries, a pool
// is either computed key by key, or its mean key and mean value stand in for it. The scores of the mean keys
// give each pool a level, which is higher the less it matters to the block. Pools stand in from the head's
// `cut` on. That is the lowest level at which a sample of exact rows shows the error to be within the budget.
#pragma once

#include <span>

#include "backends/cpu/attention_recipe.hpp"

namespace nb::cpu {

inline constexpr int kSparseBlock = 128;  // queries
inline constexpr int kPool = 32;          // keys

// Whether any head of a call may be approximated.
bool has_sparse_heads(const AttentionArgs& args);

// One thread's memory.
struct SparseScratch {
  SparseScratch(const AttentionArgs& args, int lanes, Workspace& workspace);

  FloatRows keys;  // or any rows of queries
  FloatRows values;
  float* queries;   // [dim][lane]
  float* scores;    // [pool][lane]
  float* weights;   // the same
  float* out;       // [value_dim][lane]
  float* squares;   // [pool]
  float* sums;      // [lane][level][exact or standing in][value_dim + 1]
  uint8_t* levels;  // [lane][pool]
};

// One query head of one batch entry. It is a view of the workspace, so any thread may make its own.
class SparseHead {
 public:
  SparseHead(const AttentionArgs& args, const AttentionRoutines& routines, const RecipeOperands& operands,
             const Head& head, int64_t query_head, Workspace& workspace);

  // The steps of the choice. Each needs those before it, but the first two and the tiles need not each other.
  void group_queries(const SparseScratch& scratch) const;
  void group_keys(const SparseScratch& scratch) const;
  int64_t sample_tiles() const { return ceil_div(std::ssize(samples_), routines_.wide.lanes); }
  void measure(int64_t tile, const SparseScratch& scratch) const;
  void choose_cut() const;

  // The rest is for after them.
  bool is_dense() const { return *cut_ == kLevels; }
  const Head& grouped() const { return grouped_; }
  std::span<const Ranked> query_order() const { return queries_; }
  int64_t pools() const { return ceil_div(std::ssize(keys_), kPool); }
  FloatRows mean_keys() const { return mean_keys_; }
  FloatRows mean_values() const { return mean_values_; }
  // For each pool, whether it stands in for the block that holds this place of the queries' order.
  std::span<const uint8_t> standing_in(int64_t place, const SparseScratch& scratch) const;

  static constexpr int kLevels = 48;

 private:
  // An exact row. Its squares are multiplied by the number of rows that it stands for.
  struct Sample {
    int64_t place;  // in the queries' order
    float rows;
    double size;                         // the output's square
    std::array<double, kLevels> error;   // its square, for each cut
    std::array<int32_t, kLevels> pools;  // at each level
  };

  struct Pool {
    float radius;  // how far the score of its farthest key lies from the mean's, for a typical query
    float harm;    // how much its stand-in errs for a given weight; a square, with a mean of 1
  };

  bool is_long() const;
  void read_queries(std::span<const Ranked> tokens, FloatRows to) const;
  void read_keys(std::span<const Ranked> tokens, FloatRows to) const;
  void fill_lanes(std::span<const Ranked> tokens, const SparseScratch& scratch) const;
  Channels query_squares(const SparseScratch& scratch) const;
  Channels key_variances(const SparseScratch& scratch) const;
  void draw_samples(const Channels& weights, const SparseScratch& scratch) const;
  void find_reaches(const SparseScratch& scratch) const;
  void pool_keys(const Channels& weights, const SparseScratch& scratch) const;
  void weigh_pools(std::span<const Ranked> tile, const SparseScratch& scratch) const;
  void keep_own_keys(std::span<const Ranked> tile, const float* log_sums, const SparseScratch& scratch) const;
  void find_levels(int64_t block, const SparseScratch& scratch, uint8_t* levels) const;
  void sum_by_level(int lanes, const SparseScratch& scratch) const;
  void find_errors(const float* sums, Sample& sample) const;
  bool keeps_budget(int cut) const;

  const AttentionArgs& args_;
  const AttentionRoutines& routines_;
  const RecipeOperands& operands_;
  int64_t dim_;
  int64_t value_dim_;
  int64_t query_head_;
  Head head_;
  Head grouped_;
  std::span<Ranked> queries_;
  std::span<Ranked> keys_;
  int32_t* pool_of_key_;
  FloatRows mean_keys_;
  FloatRows mean_values_;
  Pool* pools_;
  std::span<Sample> samples_;
  int* cut_;
};

}  // namespace nb::cpu
