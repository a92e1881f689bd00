// softmax(Q K^T) V for a run of up to 256 rows, with an online softmax, in f32.
//
// A run converts each block of 96 keys and values to f32 once, and takes it through its tiles of rows: "wide"
// tiles hold a row per lane, "single" tiles one row. A tile skips the keys that none of its rows sees, and
// nothing past a length is read. With `sparse_error`, stand-ins for the skipped keys join the same softmax.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "backends/cpu/addresses.hpp"
#include "backends/cpu/attention_query.hpp"
#include "backends/cpu/attention_sparse.hpp"

namespace nb::cpu::attention {

inline constexpr int kRunRows = 256;
inline constexpr int kMaxLanes = 2 * kWidestVector;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// An odd number of cache lines, so that a column of a block spreads over all sets of the cache.
inline int64_t block_pitch(int64_t dim) { return (ceil_div(dim, kWidestVector) | 1) * kWidestVector; }

// One thread's memory.
struct Scratch {
  Scratch(const AttentionArgs& args, int64_t rows, Workspace& workspace)
      : dim(round_up(args.query.sizes[3], kWidestVector)),
        value_dim(round_up(args.value.sizes[3], kWidestVector)),
        key_pitch(block_pitch(dim)),
        value_pitch(block_pitch(value_dim)) {
    const auto floats = [&](int64_t count) { return workspace.take(count * int64_t{sizeof(float)}); };
    queries = floats(rows * dim);
    out = floats(rows * value_dim);
    keys = floats(kKeyBlock * key_pitch);
    values = floats(kKeyBlock * value_pitch);
    row = floats(std::max(dim, value_dim));
  }

  int64_t dim;  // padded, as is value_dim
  int64_t value_dim;
  int64_t key_pitch;
  int64_t value_pitch;
  Memory queries;  // [tile][dim][lane]
  Memory out;      // [tile][value_dim][lane]
  Memory keys;
  Memory values;
  Memory row;
};

struct KeyRange {
  int64_t begin = std::numeric_limits<int64_t>::max();
  int64_t end = 0;
};

inline KeyRange seen_by(std::span<const Query> queries) {
  KeyRange range;
  for (const Query& query : queries) {
    if (query.begin < query.end) range = {std::min(range.begin, query.begin), std::max(range.end, query.end)};
  }
  return range;
}

// Rows that run through `heads` query heads, token after token.
struct Rows {
  int64_t first_head;
  int64_t heads;
  int64_t first;
  int count;
  const Ranked* order = nullptr;  // of the tokens, if not as they lie
};

// Attention for a run of one head's rows.
class Run {
 public:
  Run(const AttentionArgs& args, const RowRoutines& routines, const AttentionSteps& steps,
      const RecipeOperands& operands, const Scratch& scratch, const Head& head)
      : args_(args),
        routines_(routines),
        steps_(steps),
        operands_(operands),
        scratch_(scratch),
        head_(head) {}

  void attend(const Rows& rows, const BlockBits& blocks) {
    start(rows);
    const std::span<const Query> queries(queries_.data(), rows.count);
    const KeyRange range = seen_by(queries);
    if (!args_.block_mask) {
      attend(queries, range);
    } else {
      const uint32_t* listed = blocks.row(blocks.row_number(head_.text.entry, rows.first_head, rows.first));
      const int64_t size = args_.block_mask->key_block;
      for (int first = blocks.next(listed, 0), end = 0; first < blocks.units;
           first = blocks.next(listed, end)) {
        for (end = first + 1; end < blocks.units && BlockBits::has(listed, end);) ++end;
        attend(queries, {std::max(range.begin, first * size), std::min(range.end, end * size)});
      }
    }
    for (int row = 0; row < rows.count; ++row) finish(row);
  }

  void attend(const Rows& rows, const SparseHead& sparse, std::span<const uint8_t> stands_in) {
    start(rows);
    const std::span<const Query> queries(queries_.data(), rows.count);
    for (auto first = stands_in.begin(); first != stands_in.end();) {
      const auto end = std::find(first, stands_in.end(), 1);
      attend(queries, {(first - stands_in.begin()) * kPool,
                       std::min<int64_t>((end - stands_in.begin()) * kPool, head_.text.keys)});
      first = std::find(end, stands_in.end(), 0);
    }
    for (int64_t first = 0; first < sparse.pools(); first += kKeyBlock) {
      keys_ = {sparse.mean_keys()[first], sparse.mean_keys().pitch};
      values_ = {sparse.mean_values()[first], sparse.mean_values().pitch};
      const auto pools = stands_in.subspan(first, std::min<int64_t>(kKeyBlock, sparse.pools() - first));
      for (int row = 0; row < rows.count; row += steps_.lanes) add_stand_ins(row, pools);
    }
    for (int row = 0; row < rows.count; ++row) finish(row);
  }

 private:
  void attend(std::span<const Query> queries, KeyRange range) {
    const int rows = std::ssize(queries);
    for (int64_t first = range.begin; first < range.end; first += kKeyBlock) {
      const KeyRange block{first, std::min(first + kKeyBlock, range.end)};
      read_block(first, block.end - first);
      for (int row = 0; row < rows; row += steps_.lanes)
        step(row, queries.subspan(row, std::min(steps_.lanes, rows - row)), block);
    }
  }

  struct Block {
    const float* data;
    int64_t pitch;
  };

  // A row's first element, in a buffer of [tile][width][lane].
  float* lane_of(Memory buffer, int64_t width, int row) const {
    const int lane = row % steps_.lanes;
    return buffer.as<float>() + (row - lane) * width + lane;
  }

  void start(const Rows& rows) {
    const int lanes = steps_.lanes;
    const int padded = round_up(rows.count, lanes);
    std::fill_n(maximum_.begin(), padded, -kInfinity);
    std::fill_n(sum_.begin(), padded, 0.0F);
    std::fill_n(scratch_.out.as<float>(), padded * scratch_.value_dim, 0.0F);
    std::fill_n(lane_of(scratch_.queries, scratch_.dim, padded - lanes), lanes * scratch_.dim, 0.0F);
    auto* values = scratch_.row.as<float>();
    for (int row = 0; row < rows.count; ++row) {
      Query& query = queries_[row];
      const int64_t number = rows.first + row;
      query = query_at(args_, head_.text, rows.first_head + number % rows.heads,
                       rows.order != nullptr ? rows.order[number].token : number / rows.heads);
      query.offset = operands_.read_query(head_, head_.row(args_.query, query.head, query.token), values);
      float* to = lane_of(scratch_.queries, scratch_.dim, row);
      for (int64_t i = 0; i < scratch_.dim; ++i) to[i * lanes] = values[i];
    }
  }

  // Single tiles read each row of a block once and in order, so f32 rows need no copy.
  bool reads_in_place(const TensorView& tensor) const {
    return steps_.lanes == 1 && args_.recipe == Recipe::exact && tensor.dtype == DType::f32 &&
           tensor.sizes[3] % kWidestVector == 0;
  }

  Block in_place(const TensorView& tensor, TokenPlace first) const {
    return {reinterpret_cast<const float*>(row_of(tensor, first.outer, head_.kv_head, first.token)),
            tensor.strides[2]};
  }

  void read_block(int64_t first, int count) {
    const TokenPlace place = locate_key(args_, head_.text, first);
    const bool one_run =
        head_.key_order == nullptr && place.outer >= 0 && place.token + count <= args_.key.sizes[2];
    if (one_run && reads_in_place(args_.key) && reads_in_place(args_.value)) {
      keys_ = in_place(args_.key, place);
      values_ = in_place(args_.value, place);
      return;
    }
    const FloatRows keys{scratch_.keys.as<float>(), scratch_.key_pitch};
    const FloatRows values{scratch_.values.as<float>(), scratch_.value_pitch};
    operands_.read_keys(head_, first, count, keys);
    operands_.read_values(head_, first, count, values);
    keys_ = {keys.data, keys.pitch};
    values_ = {values.data, values.pitch};
  }

  // Takes the tile that starts at `row` through the keys that were read last.
  void step(int row, std::span<const Query> tile, KeyRange read) {
    const KeyRange range = seen_by(tile);
    if (range.begin >= read.end || range.end <= read.begin) return;
    const int64_t block = read.begin;
    const int skipped = std::max<int64_t>(range.begin - block, 0) / 2 * 2;
    const int count = std::min(range.end, read.end) - block - skipped;
    const int lanes = steps_.lanes;

    alignas(64) std::array<float, kKeyBlock * kMaxLanes> scores;
    steps_.score(lane_of(scratch_.queries, scratch_.dim, row), args_.query.sizes[3],
                 keys_.data + skipped * keys_.pitch, keys_.pitch, count, scores.data());
    if (args_.softcap != 0) cap(tile, count, scores.data());
    for (size_t lane = 0; lane < tile.size(); ++lane) {
      const Query& query = tile[lane];
      if (args_.mask || query.begin > block + skipped || query.end < block + skipped + count) {
        mask_scores(args_, routines_, query, block + skipped, count, scores.data() + lane, lanes);
      }
    }
    accumulate(row, scores.data(), values_.data + skipped * values_.pitch, count,
               args_.recipe != Recipe::exact);
  }

  // The keys that were read last are the means of pools, and each weighs as much as a whole one.
  void add_stand_ins(int row, std::span<const uint8_t> stands_in) {
    const int count = std::ssize(stands_in);
    const float size = std::log(float{kPool});
    alignas(64) std::array<float, kKeyBlock * kMaxLanes> scores;
    steps_.score(lane_of(scratch_.queries, scratch_.dim, row), args_.query.sizes[3], keys_.data, keys_.pitch,
                 count, scores.data());
    for (int pool = 0; pool < count; ++pool) {
      const float added = stands_in[pool] != 0 ? size : -kInfinity;
      float* own = &scores[pool * steps_.lanes];
#pragma omp simd
      for (int lane = 0; lane < steps_.lanes; ++lane) own[lane] += added;
    }
    accumulate(row, scores.data(), values_.data, count, false);
  }

  void accumulate(int row, float* scores, const float* values, int count, bool round_to_e4m3) {
    std::array<float, kMaxLanes> rescale;
    steps_.soften(scores, count, round_to_e4m3, &maximum_[row], &sum_[row], rescale.data());
    steps_.gather(scores, values, values_.pitch, count, args_.value.sizes[3], rescale.data(),
                  lane_of(scratch_.out, scratch_.value_dim, row));
  }

  // A row's offset cancels in the softmax and joins only its LSE, unless scores are capped.
  void cap(std::span<const Query> tile, int count, float* scores) const {
    if (args_.recipe == Recipe::int8) {
      for (size_t lane = 0; lane < tile.size(); ++lane) {
        for (int key = 0; key < count; ++key) scores[key * steps_.lanes + lane] += tile[lane].offset;
      }
    }
    routines_.cap(args_.softcap, scores, count * steps_.lanes);
  }

  void finish(int row) const {
    const Query& query = queries_[row];
    float maximum = maximum_[row] + (args_.softcap == 0 ? query.offset : 0);
    float sum = sum_[row];
    float factor = 1;
    const float sink = args_.sinks ? args_.sinks->data<float>()[query.head] : -kInfinity;
    if (sink != -kInfinity) {
      const float joint = std::max(maximum, sink);
      factor = std::exp(maximum - joint);
      sum = sum * factor + std::exp(sink - joint);
      maximum = joint;
    }

    auto* values = scratch_.row.as<float>();
    const int64_t dim = args_.value.sizes[3];
    if (sum_[row] == 0) {
      std::fill_n(values, dim, 0.0F);
    } else {
      const float* from = lane_of(scratch_.out, scratch_.value_dim, row);
      factor /= sum;
      for (int64_t i = 0; i < dim; ++i) values[i] = from[i * steps_.lanes] * factor;
    }
    if (args_.recipe != Recipe::exact && args_.out.dtype == DType::f16) {
      // The rounding of V can take a mean past the largest of its terms.
      constexpr float kLargest = 65504;
      for (int64_t i = 0; i < dim; ++i) values[i] = std::clamp(values[i], -kLargest, kLargest);
    }
    routines_.write(values, dim, args_.out.dtype, head_.row(args_.out, query.head, query.token));
    if (args_.lse) {
      *reinterpret_cast<float*>(head_.row(*args_.lse, query.head, query.token)) =
          sum == 0 ? -kInfinity : maximum + std::log(sum);
    }
  }

  const AttentionArgs& args_;
  const RowRoutines& routines_;
  const AttentionSteps& steps_;
  const RecipeOperands& operands_;
  const Scratch& scratch_;
  Head head_;
  Block keys_{};
  Block values_{};
  std::array<Query, kRunRows> queries_;
  std::array<float, kRunRows> maximum_;
  std::array<float, kRunRows> sum_;
};

}  // namespace nb::cpu::attention
