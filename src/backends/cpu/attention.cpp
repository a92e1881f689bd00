// Attention for every argument and recipe: how threads share its rows.
//
// The rows of a KV head are its queries times its group of query heads, and threads take runs of them. Under
// a block mask or with `sparse_error`, a run keeps to one head and one block of queries, so that its rows
// skip the same keys.
#include <algorithm>
#include <span>
#include <utility>

#include "backends/cpu/attention_run.hpp"
#include "backends/cpu/kernels.hpp"
#include "core/text.hpp"
#include "core/threads.hpp"

namespace nb::cpu {
namespace {

using attention::kRunRows;
using attention::Rows;
using attention::Run;
using attention::Scratch;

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
  AttentionPlan(const InstructionSet& set, const AttentionSteps& steps)
      : routines_(set.rows), all_steps_(set.attention), steps_(steps) {}

  int64_t workspace_bytes(const AttentionArgs& args) const override {
    Workspace workspace;
    const Tables measured(args, routines_, workspace);
    return workspace.used() + sparse_bytes(args, measured) + processor_count() * scratch_bytes(args);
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

    if (has_sparse_heads(args))
      return launch_sparse(args, tables, threads, context.workspace + workspace.used());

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
  // The memory of all query heads' choices.
  int64_t sparse_bytes(const AttentionArgs& args, const Tables& tables) const {
    if (!has_sparse_heads(args)) return 0;
    Workspace workspace;
    const SparseHead measured(args, all_steps_, tables.operands, {}, 0, workspace);
    return workspace.used() * args.query.sizes[0] * args.query.sizes[1];
  }

  void launch_sparse(const AttentionArgs& args, const Tables& tables, int threads, Memory memory) const {
    const auto [entries, heads, queries, dim] = args.query.sizes;
    const int64_t kv_heads = args.key.sizes[1];
    const int64_t shared = sparse_bytes(args, tables);
    const auto head_at = [&](int64_t index) {
      const int64_t number = index / (args.query.sizes[1] / kv_heads);
      return Head{tables.texts[number / kv_heads].text, number % kv_heads, number};
    };
    const int64_t count = entries * heads;
    const auto sparse_at = [&](int64_t index) {
      Workspace own(memory + shared / count * index);
      return SparseHead(args, all_steps_, tables.operands, head_at(index), index % args.query.sizes[1], own);
    };
    const auto for_parts = [&](int64_t parts, const auto& use) {
      parallel_for(threads, count * parts, [&](int64_t task, int thread) {
        Workspace own(memory + shared + thread * scratch_bytes(args));
        const Scratch scratch(args, scratch_rows(args), own);
        use(task / parts, task % parts, SparseScratch(args, all_steps_.wide.lanes, own), scratch);
      });
    };
    for_parts(2, [&](int64_t index, int64_t part, const SparseScratch& scratch, const Scratch&) {
      part == 0 ? sparse_at(index).group_keys(scratch) : sparse_at(index).group_queries(scratch);
    });
    for_parts(sparse_at(0).sample_tiles(), [&](int64_t index, int64_t tile, const SparseScratch& scratch,
                                               const Scratch&) { sparse_at(index).measure(tile, scratch); });
    for (int64_t index = 0; index < count; ++index) sparse_at(index).choose_cut();
    for_parts(ceil_div(queries, kRunRows), [&](int64_t index, int64_t run, const SparseScratch& for_levels,
                                               const Scratch& scratch) {
      const SparseHead sparse = sparse_at(index);
      const Head head = sparse.is_dense() ? head_at(index) : sparse.grouped();
      const int64_t end = std::min<int64_t>((run + 1) * kRunRows, head.text.queries);
      Rows rows{index % args.query.sizes[1], 1, run * kRunRows, static_cast<int>(end - run * kRunRows)};
      Run attending(args, routines_, steps_, tables.operands, scratch, head);
      if (sparse.is_dense()) return attending.attend(rows, tables.blocks);
      for (rows.order = sparse.query_order().data(); rows.first < end; rows.first += kSparseBlock) {
        rows.count = std::min<int64_t>(kSparseBlock, end - rows.first);
        attending.attend(rows, sparse, sparse.standing_in(rows.first, for_levels));
      }
    });
  }

  static int64_t rows_per_head(const AttentionArgs& args) {
    return args.query.sizes[2] * (args.query.sizes[1] / args.key.sizes[1]);
  }
  int64_t scratch_rows(const AttentionArgs& args) const {
    return std::min<int64_t>(kRunRows, round_up(rows_per_head(args), steps_.lanes));
  }
  int64_t scratch_bytes(const AttentionArgs& args) const {
    Workspace workspace;
    const Scratch measured(args, scratch_rows(args), workspace);
    if (has_sparse_heads(args)) const SparseScratch more(args, all_steps_.wide.lanes, workspace);
    return workspace.used();
  }

  const RowRoutines& routines_;
  const AttentionRoutines& all_steps_;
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
  return std::make_unique<AttentionPlan>(set, config == "single" ? set.attention.single : set.attention.wide);
}

}  // namespace

const Operation<Attention> kAttention{
    refuses,
    configs,
    plan,
    {kShapedScores | Options{Option::exact_recipe, Option::int8_recipe, Option::fp8_recipe,
                             Option::mxfp8_recipe, Option::packed, Option::paged, Option::e4m3_cache,
                             Option::block_mask, Option::sparse}}};

}  // namespace nb::cpu
