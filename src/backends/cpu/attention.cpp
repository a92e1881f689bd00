// softmax(Q K^T) V with an online softmax, in f32, for every argument and recipe.
//
// The rows of a KV head are its queries times its group of query heads. Threads share runs of up to
// 256 rows. A run converts each block of 96 keys and values to f32 once, and takes it through its
// tiles of rows: "wide" tiles hold a row per lane, "single" tiles one row. A tile skips the keys that
// none of its rows sees, and nothing past a length is read. Memory is a few blocks per thread.
// Under a block mask a run keeps to one head and one block of queries, so that its rows skip the same keys.
#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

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

// Rows that run through `heads` query heads, token after token.
struct Rows {
  int64_t first_head;
  int64_t heads;
  int64_t first;
  int count;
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
      query = query_at(args_, head_.text, rows.first_head + number % rows.heads, number / rows.heads);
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
    const bool one_run = place.outer >= 0 && place.token + count <= args_.key.sizes[2];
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

// What all threads share.
struct Tables {
  struct Entry {
    Text text;
    int64_t first_task;
  };

  Tables(const AttentionArgs& args, const RowRoutines& routines, Workspace& workspace)
      : texts(workspace.take(Texts(args).count() * int64_t{sizeof(Entry)}).as<Entry>(), Texts(args).count()),
        operands(args, routines, blocks, workspace) {
    if (!args.block_mask) return;
    blocks = BlockBits::of(args, args.block_mask->key_block);
    blocks.words = workspace.take(blocks.bytes()).as<uint32_t>();
  }

  void read_block_mask(const BlockMask& mask) const {
    std::fill_n(blocks.words, blocks.rows() * blocks.row_words(), 0);
    for (int64_t row = 0; row < blocks.rows(); ++row)
      for_each_listed(mask, blocks, 1, row, 0, 1,
                      [&](uint32_t unit) { blocks.row(row)[unit / 32] |= 1U << unit % 32; });
  }

  std::span<Entry> texts;
  BlockBits blocks;
  RecipeOperands operands;
};

// How a KV head's rows fall into runs of up to `length`.
struct Runs {
  int64_t group;
  int64_t length;
  int64_t query_block;  // or 0

  int64_t count(int64_t queries) const {
    if (query_block == 0) return ceil_div(queries * group, length);
    return group * ceil_div(queries, query_block) * ceil_div(query_block, length);
  }

  Rows at(int64_t index, int64_t kv_head, int64_t queries) const {
    const auto up_to = [&](int64_t rows) { return static_cast<int>(std::clamp<int64_t>(rows, 0, length)); };
    if (query_block == 0)
      return {kv_head * group, group, index * length, up_to(queries * group - index * length)};
    const int64_t pieces = ceil_div(query_block, length);
    const int64_t block = index / group / pieces * query_block;
    const int64_t first = block + index / group % pieces * length;
    return {kv_head * group + index % group, 1, first, up_to(std::min(block + query_block, queries) - first)};
  }
};

class AttentionPlan final : public Plan<Attention> {
 public:
  AttentionPlan(const RowRoutines& routines, const AttentionSteps& steps)
      : routines_(routines), steps_(steps) {}

  int64_t workspace_bytes(const AttentionArgs& args) const override {
    Workspace workspace;
    const Tables measured(args, routines_, workspace);
    return workspace.used() + processor_count() * scratch_bytes(args);
  }

  void launch(const AttentionArgs& args, const Context& context) const override {
    Workspace workspace(context.workspace);
    const Tables tables(args, routines_, workspace);
    const int64_t kv_heads = args.key.sizes[1];
    const int64_t group = args.query.sizes[1] / kv_heads;
    const int64_t heads = std::ssize(tables.texts) * kv_heads;
    const int64_t rows = rows_per_head(args);
    double pairs = 0;
    auto entry = tables.texts.begin();
    Texts(args).for_each([&](const Text& text) {
      (entry++)->text = text;
      pairs += static_cast<double>(text.queries) * std::max(text.keys, 1);
    });
    const double work = pairs * args.query.sizes[1] * (args.key.sizes[3] + args.value.sizes[3]);
    const int threads = team_size(context.threads, std::min(work, 0x1p60));
    if (args.block_mask) tables.read_block_mask(*args.block_mask);
    const auto head_at = [&](int64_t index) {
      return Head{tables.texts[index / kv_heads].text, index % kv_heads, index};
    };
    if (args.recipe != Recipe::exact)
      parallel_for(threads, heads,
                   [&](int64_t head, int /*thread*/) { tables.operands.measure(head_at(head)); });

    // Shorter runs where there would be too few to share out, but not so short that conversion dominates.
    const int64_t wanted = std::min(ceil_div(tasks_for(threads), heads), ceil_div(rows, 2 * steps_.lanes));
    const int64_t length = round_up(ceil_div(rows, std::max(wanted, ceil_div(rows, kRunRows))), steps_.lanes);
    const Runs runs{group, length, std::min<int64_t>(tables.blocks.query_block, args.query.sizes[2])};
    int64_t tasks = 0;
    for (auto& [text, first_task] : tables.texts)
      first_task = std::exchange(tasks, tasks + kv_heads * runs.count(text.queries));
    const int64_t bytes = scratch_bytes(args);
    parallel_for(threads, tasks, [&](int64_t task, int thread) {
      const auto found = std::ranges::upper_bound(tables.texts, task, {}, &Tables::Entry::first_task) - 1;
      const int64_t each = runs.count(found->text.queries);
      const Head head =
          head_at((found - tables.texts.begin()) * kv_heads + (task - found->first_task) / each);
      const Rows own = runs.at((task - found->first_task) % each, head.kv_head, head.text.queries);
      if (own.count == 0) return;
      Workspace memory(context.workspace + workspace.used() + thread * bytes);
      const Scratch scratch(args, scratch_rows(args), memory);
      Run(args, routines_, steps_, tables.operands, scratch, head).attend(own, tables.blocks);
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

const Operation<Attention> kAttention{
    refuses,
    configs,
    plan,
    {kShapedScores | Options{Option::exact_recipe, Option::int8_recipe, Option::fp8_recipe,
                             Option::mxfp8_recipe, Option::packed, Option::paged, Option::e4m3_cache,
                             Option::block_mask}}};

}  // namespace nb::cpu
