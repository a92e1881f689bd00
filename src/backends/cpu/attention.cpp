// softmax(Q K^T) V with an online softmax, in f32, for every argument and recipe.
//
// The rows of a KV head are its queries times its group of query heads. Threads share runs of up to
// 256 rows. A run converts each block of 96 keys and values to f32 once, and takes it through its
// tiles of rows: "wide" tiles hold a row per lane, "single" tiles one row. A tile skips the keys that
// none of its rows sees, and nothing past a length is read. Memory is a few blocks per thread.
#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "backends/cpu/addresses.hpp"
#include "backends/cpu/attention_query.hpp"
#include "backends/cpu/kernels.hpp"
#include "core/text.hpp"
#include "core/threads.hpp"

namespace nb::cpu {
namespace {

constexpr int kRunRows = 256;
constexpr int kMaxLanes = 2 * kWidestVector;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// An odd number of cache lines, so that a column of a block spreads over all sets of the cache.
int64_t block_pitch(int64_t dim) { return (ceil_div(dim, kWidestVector) | 1) * kWidestVector; }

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

KeyRange seen_by(std::span<const Query> queries) {
  KeyRange range;
  for (const Query& query : queries) {
    if (query.begin < query.end) range = {std::min(range.begin, query.begin), std::max(range.end, query.end)};
  }
  return range;
}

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

  void attend(int64_t first_row, int rows) {
    start(first_row, rows);
    const std::span<const Query> queries(queries_.data(), rows);
    const KeyRange range = seen_by(queries);
    for (int64_t first = range.begin / kKeyBlock * kKeyBlock; first < range.end; first += kKeyBlock) {
      read_block(first);
      for (int row = 0; row < rows; row += steps_.lanes) {
        step(row, queries.subspan(row, std::min(steps_.lanes, rows - row)), first);
      }
    }
    for (int row = 0; row < rows; ++row) finish(row);
  }

 private:
  struct Block {
    const float* data;
    int64_t pitch;
  };

  // A row's first element, in a buffer of [tile][width][lane].
  float* lane_of(Memory buffer, int64_t width, int row) const {
    const int lane = row % steps_.lanes;
    return buffer.as<float>() + (row - lane) * width + lane;
  }

  void start(int64_t first_row, int rows) {
    const int lanes = steps_.lanes;
    const int padded = round_up(rows, lanes);
    std::fill_n(maximum_.begin(), padded, -kInfinity);
    std::fill_n(sum_.begin(), padded, 0.0F);
    std::fill_n(scratch_.out.as<float>(), padded * scratch_.value_dim, 0.0F);
    std::fill_n(lane_of(scratch_.queries, scratch_.dim, padded - lanes), lanes * scratch_.dim, 0.0F);
    auto* values = scratch_.row.as<float>();
    for (int row = 0; row < rows; ++row) {
      Query& query = queries_[row];
      query = query_at(args_, head_, first_row + row);
      query.offset =
          operands_.read_query(head_, row_of(args_.query, head_.batch, query.head, query.token), values);
      float* to = lane_of(scratch_.queries, scratch_.dim, row);
      for (int64_t i = 0; i < scratch_.dim; ++i) to[i * lanes] = values[i];
    }
  }

  // Single tiles read each row of a block once and in order, so f32 rows need no copy.
  bool reads_in_place(const TensorView& tensor) const {
    return steps_.lanes == 1 && args_.recipe == Recipe::exact && tensor.dtype == DType::f32 &&
           tensor.sizes[3] % kWidestVector == 0;
  }

  Block in_place(const TensorView& tensor, int64_t first) const {
    return {reinterpret_cast<const float*>(row_of(tensor, head_.batch, head_.kv_head, first)),
            tensor.strides[2]};
  }

  void read_block(int64_t first) {
    const int count = std::min<int64_t>(kKeyBlock, head_.length - first);
    if (reads_in_place(args_.key) && reads_in_place(args_.value)) {
      keys_ = in_place(args_.key, first);
      values_ = in_place(args_.value, first);
      return;
    }
    const FloatRows keys{scratch_.keys.as<float>(), scratch_.key_pitch};
    const FloatRows values{scratch_.values.as<float>(), scratch_.value_pitch};
    operands_.read_keys(head_, first, count, keys);
    operands_.read_values(head_, first, count, values);
    keys_ = {keys.data, keys.pitch};
    values_ = {values.data, values.pitch};
  }

  // Takes the tile that starts at `row` through the block that starts at `block`.
  void step(int row, std::span<const Query> tile, int64_t block) {
    const KeyRange range = seen_by(tile);
    if (range.begin >= block + kKeyBlock || range.end <= block) return;
    const int skipped = std::max<int64_t>(range.begin - block, 0) / 2 * 2;
    const int count = std::min<int64_t>(range.end - block, kKeyBlock) - skipped;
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
    std::array<float, kMaxLanes> rescale;
    steps_.soften(scores.data(), count, args_.recipe != Recipe::exact, &maximum_[row], &sum_[row],
                  rescale.data());
    steps_.gather(scores.data(), values_.data + skipped * values_.pitch, values_.pitch, count,
                  args_.value.sizes[3], rescale.data(), lane_of(scratch_.out, scratch_.value_dim, row));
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
    routines_.write(values, dim, args_.out.dtype, row_of(args_.out, head_.batch, query.head, query.token));
    if (args_.lse) {
      *reinterpret_cast<float*>(row_of(*args_.lse, head_.batch, query.head, query.token)) =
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

class AttentionPlan final : public Plan<Attention> {
 public:
  AttentionPlan(const RowRoutines& routines, const AttentionSteps& steps)
      : routines_(routines), steps_(steps) {}

  int64_t workspace_bytes(const AttentionArgs& args) const override {
    Workspace workspace;
    const RecipeOperands measured(args, routines_, workspace);
    return workspace.used() + processor_count() * scratch_bytes(args);
  }

  void launch(const AttentionArgs& args, const Context& context) const override {
    Workspace workspace(context.workspace);
    const RecipeOperands operands(args, routines_, workspace);
    const int64_t heads = args.key.sizes[0] * args.key.sizes[1];
    const int64_t rows = rows_per_head(args);
    const int64_t per_row = args.key.sizes[2] * (args.key.sizes[3] + args.value.sizes[3]);
    const int threads = team_size(context.threads, heads * rows * per_row);
    if (args.recipe != Recipe::exact) {
      parallel_for(threads, heads,
                   [&](int64_t head, int /*thread*/) { operands.measure(head_at(args, head)); });
    }

    // Shorter runs where there would be too few to share out, but not so short that conversion dominates.
    const int64_t wanted = std::min(ceil_div(tasks_for(threads), heads), ceil_div(rows, 2 * steps_.lanes));
    const int64_t length = round_up(ceil_div(rows, std::max(wanted, ceil_div(rows, kRunRows))), steps_.lanes);
    const int64_t runs = ceil_div(rows, length);
    const int64_t bytes = scratch_bytes(args);
    parallel_for(threads, heads * runs, [&](int64_t index, int thread) {
      Workspace own(context.workspace + workspace.used() + thread * bytes);
      const Scratch scratch(args, scratch_rows(args), own);
      const int64_t first = index % runs * length;
      Run(args, routines_, steps_, operands, scratch, head_at(args, index / runs))
          .attend(first, std::min(length, rows - first));
    });
  }

 private:
  static int64_t rows_per_head(const AttentionArgs& args) {
    return args.query.sizes[2] * (args.query.sizes[1] / args.key.sizes[1]);
  }
  int64_t scratch_rows(const AttentionArgs& args) const {
    return std::min<int64_t>(kRunRows, round_up(rows_per_head(args), steps_.lanes));
  }
  int64_t scratch_bytes(const AttentionArgs& args) const {
    Workspace workspace;
    const Scratch measured(args, scratch_rows(args), workspace);
    return workspace.used();
  }

  const RowRoutines& routines_;
  const AttentionSteps& steps_;
};

Refusal refuses(const AttentionProblem& problem) {
  if (problem.recipe != Recipe::exact && std::max(problem.dim, problem.value_dim) > kMaxRecipeDim) {
    return text("the 8-bit recipes take dims up to {}", kMaxRecipeDim);
  }
  return std::nullopt;
}

std::vector<Config> configs(const AttentionProblem& problem, const InstructionSet& set) {
  constexpr double kSingleSlowdown = 3;
  const int64_t rows = problem.queries * (problem.heads / std::max<int64_t>(1, problem.kv_heads));
  const int lanes = set.attention.wide.lanes;
  const double per_row =
      2.0 * problem.batch * problem.kv_heads * problem.keys * (problem.dim + problem.value_dim) / set.flops;
  return {{.name = "wide", .seconds = per_row * round_up(rows, lanes), .tile = {lanes, kKeyBlock, 1}},
          {.name = "single", .seconds = per_row * kSingleSlowdown * rows, .tile = {2, kKeyBlock, 1}}};
}

std::unique_ptr<Plan<Attention>> plan(const AttentionProblem& /*problem*/, const InstructionSet& set,
                                      std::string_view config) {
  return std::make_unique<AttentionPlan>(set.rows,
                                         config == "single" ? set.attention.single : set.attention.wide);
}

}  // namespace

const Operation<Attention> kAttention{refuses,
                                      configs,
                                      plan,
                                      {kShapedScores | Options{Option::exact_recipe, Option::int8_recipe,
                                                               Option::fp8_recipe, Option::mxfp8_recipe}}};

}  // namespace nb::cpu
