// What `sparse_error` lets a call leave out, all chosen on the device.
//
// 1. grouping.cu orders tokens so that each block of 128 holds similar ones. copies.cu copies Q, K and V so.
// 2. choice.cu gives each pair of blocks a level, which is higher the less the keys matter to the queries. A
//    sample of exact rows shows the error if blocks stand in from each level on, and so the head's cut.
// 3. The recipe's own loop runs the blocks below the cut, as under a block mask. Heads that would save too
//    little run dense.
// 4. stand_in.cu adds each other block's mean key and mean value. The rows then return to their places.
#pragma once

#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm90/attention_deal.hpp"
#include "backends/cuda/sm90/attention_source.cuh"

namespace nb::gpu::sm90 {

constexpr int kSparseBlock = 128;
constexpr float kLog2Block = 7;
static_assert(kSparseBlock == 1 << static_cast<int>(kLog2Block));
constexpr int kSparseSamples = 256;  // rows of each head
constexpr int kSparseLevels = 48;
constexpr int kTreeLeaves = 32;

// One head of one batch entry.
struct Head {
  int batch;
  int head;
  int index;  // across the batch

  __device__ static Head at(int index, int heads) { return {index / heads, index % heads, index}; }
};

// The queries or the keys. Each array has a part for every head, and a channel for each of the padded dim's.
struct Tokens {
  HeadSource given;
  HeadSource grouped;
  int heads;  // of a batch entry
  int count;
  int blocks;
  int segment_blocks;    // a first pass sorts the tokens into such segments, and a second sorts each of those
  int* flat;             // whether they spread alike in all directions. Those keep their order, and run dense
  float* weights;        // what each channel's square counts in a distance
  int* orders[2];        // after each pass: the token at each place
  uint8_t* leaves;       // of the token at each place
  int* tallies;          // [block][leaf]
  uint32_t* directions;  // [segment][node][pair of channels], in the tokens' type
  float* thresholds;     // [segment][node]

  NB_HOST_DEVICE int segments() const { return ceil_div(blocks, segment_blocks); }
  __device__ int token(int head, int place) const {
    return flat[head] != 0 ? place : orders[1][int64_t{head} * count + place];
  }
};

// What stands in for a block of keys, beside their means.
struct Pool {
  float radius;  // how far the score of its farthest key lies from the mean's, for a typical query
  float harm;    // how much it errs for a given weight; a square
};

struct Sample {
  int place;
  float rows;  // that it stands for
};

struct SparseParams {
  Tokens queries;
  Tokens keys;
  HeadSource values;
  HeadSource grouped_values;
  HeadSource out;
  HeadSource grouped_out;
  HeadSource mean_keys;
  HeadSource mean_values;
  HeadSource audited;  // gets the rows that an audit needs exactly, which are the first samples; or is null
  int first_audited;
  int audited_step;
  int batch;
  float scale;
  float budget;
  float* value_moments;  // [KV head][each channel's mean, then the sum of their variances]
  int* key_places;       // [KV head][token]
  Pool* pools;           // [KV head][block]
  float* distances;      // [head][place]: a query's square from its block's mean
  Sample* samples;       // [head][sample]
  uint8_t* levels;       // [row of `exact`][its bits]
  HeadSource parts;      // [head][sample][block]: a sample's attention to that block alone
  float2* part_weights;  // its LSE and its stand-in's, in base 2
  float* excesses;       // [head][cut][sample]: squared error less what the budget allows
  BlockBits exact;       // the blocks that do not stand in
  float* lse;            // of those
  int* sparse_heads;     // each list is as AttentionSchedule's `chosen`
  int* dense_heads;

  NB_HOST_DEVICE int all_heads() const { return batch * queries.heads; }
  __device__ Head kv_head(Head head) const {
    return Head::at(head.index / (queries.heads / keys.heads), keys.heads);
  }
  __device__ bool is_flat(Head head) const {
    return (queries.flat[head.index] | keys.flat[kv_head(head).index]) != 0;
  }
};

// A block's head, in a grid whose rows are the heads of Q and then those of K.
struct Side {
  const Tokens& tokens;
  Head head;
  bool of_keys;

  __device__ static Side of(const SparseParams& p) {
    const int row = static_cast<int>(blockIdx.y);
    const bool of_keys = row >= p.all_heads();
    const Tokens& tokens = of_keys ? p.keys : p.queries;
    return {tokens, Head::at(of_keys ? row - p.all_heads() : row, tokens.heads), of_keys};
  }
  __device__ bool is_flat() const { return tokens.flat[head.index] != 0; }
  __device__ int64_t start() const { return int64_t{head.index} * tokens.count; }
};

// Such a grid, with a column for each block of tokens.
inline dim3 grid_of_sides(const SparseParams& p) {
  return {static_cast<unsigned>(std::max(p.queries.blocks, p.keys.blocks)),
          static_cast<unsigned>(p.batch * (p.queries.heads + p.keys.heads))};
}

// A call's memory and passes. All is empty for one that runs dense.
class Sparse {
 public:
  static Sparse lay_out(const AttentionArgs& args, Workspace& workspace);
  explicit operator bool() const { return params_.batch > 0; }

  // The dense call on the grouped tokens, and that with an LSE, for the blocks that `deal` lists.
  const AttentionArgs& grouped() const { return grouped_; }
  AttentionArgs listed() const;
  const Deal& deal() const { return deal_; }
  const int* dense_heads() const { return params_.dense_heads; }

  // Has `choose` write the AuditedRows of the grouped queries exactly.
  void audit(const TensorView& rows) { params_.audited = HeadSource::of(rows); }

  // The steps, with the main loops after the first. `energies` are as in LoopParams.
  void choose(const Queue& queue) const;
  void add_stand_ins(const Queue& queue, float* energies) const;
  void restore_order(const Queue& queue) const;

 private:
  void find_order(const Queue& queue) const;
  void copy_in_order(const Queue& queue) const;

  // Calls `use.operator()<T, Dim>()`.
  template <class Use>
  void with_types(Use use) const {
    const auto with_dim = [&]<class T>() {
      dim_ == 64 ? use.template operator()<T, 64>() : use.template operator()<T, 128>();
    };
    grouped_.query.dtype == DType::bf16 ? with_dim.template operator()<tile::bf16>()
                                        : with_dim.template operator()<tile::f16>();
  }

  SparseParams params_{};
  AttentionArgs grouped_;
  TensorView lse_;
  Deal deal_;
  int dim_ = 0;  // padded
};

// The same number for the same seed, below `count`, with no pattern that data could share.
__device__ inline uint32_t scattered(uint32_t seed, uint32_t count) {
  seed = (seed + 1) * 0x9E3779B1U;
  return __umulhi((seed ^ seed >> 15) * 0x85EBCA6BU, count);
}

}  // namespace nb::gpu::sm90
