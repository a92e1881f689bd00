#include "backends/vulkan/kernels/attention_plan.hpp"

#include "backends/vulkan/kernels/spirv.hpp"
#include "core/attention_views.hpp"

namespace nb::vulkan {
namespace {

constexpr int kMaxDim = 256;
constexpr int kMaxSplits = 64;
constexpr int kLeastTiles = 4;         // of a split
constexpr int kFill = 2;               // workgroups per processor that splitting aims for
constexpr double kTileLatency = 2000;  // clocks

// Both are as in shaders/attention.glsl.
struct Tensors {
  Heads query, key, value, result, mask;
  int64_t mask_key_pitch;
  Address lse, lengths, sinks;
  int64_t result_split_pitch, lse_split_pitch;
  Address texts, table;
  int64_t table_pitch;
};
struct Parameters {
  uint32_t first_group, kv_heads, group_heads, queries, keys, dim, value_dim, splits;
  Address tensors;
  float scale, softcap;
  int32_t left, right;
  uint32_t bottom_right, has_mask;
  Element mask_element, result_element;
  uint32_t tiles, texts, pages;
};

// As in shaders/attention_texts.comp.
struct ListParameters {
  uint32_t first_group, batch, queries, keys, query_rows, tile_rows;
  Address query_bounds, key_bounds, lengths, texts;
};
constexpr int64_t kTextBytes = sizeof(Text) + sizeof(uint32_t);

int64_t tiles_of(const AttentionProblem& problem, int tile_rows) {
  if (problem.kv_heads == 0) return 0;
  return problem.batch * problem.kv_heads *
         ceil_div(problem.heads / problem.kv_heads * problem.queries, tile_rows);
}

int64_t splits_of(const AttentionVariant& variant, const AttentionProblem& problem, const Device& device) {
  // An LSE beside a huge additive mask is too coarse to weigh the splits.
  if (!variant.split || problem.packed || (problem.mask && problem.mask != DType::boolean)) return 1;
  const int64_t tiles = std::max<int64_t>(tiles_of(problem, variant.config.tile[0]), 1);
  // The splits' f32 results take no more room than the keys and values.
  const int64_t room =
      problem.keys * problem.kv_heads / std::max<int64_t>(2 * problem.queries * problem.heads, 1);
  const int64_t wanted = std::min(
      {kFill * device.processors / tiles, problem.keys / (kLeastTiles * variant.config.tile[1]), room});
  return std::clamp<int64_t>(wanted, 1, kMaxSplits);
}

Program program_of(const AttentionProblem& problem, const AttentionVariant& variant) {
  const auto access_for = [&](int64_t dim) {
    return access_of(problem.alignment, 16, dim, variant.dim_step);
  };
  const Access access = std::min(access_for(problem.dim), access_for(problem.value_dim));
  Program program{
      variant.code,
      words(variant.threads, element_of(problem.dtype), access, padded_dim(problem.dim, variant.dim_step),
            padded_dim(problem.value_dim, variant.dim_step), variant.config.tile[0], variant.config.tile[1],
            problem.packed, problem.page),
      variant.full_subgroups};
  program.constants.insert(program.constants.end(), variant.constants.begin(), variant.constants.end());
  return program;
}

// A window's side, with an open one wider than any call.
int32_t reach(int64_t side) {
  return side == Visibility::kOpen ? 2 * kMaxSize : std::min(side, 2 * kMaxSize);
}

Parameters parameters_of(const AttentionArgs& args) {
  Parameters call{.scale = args.scale,
                  .softcap = args.softcap,
                  .left = reach(args.visibility.left),
                  .right = args.visibility.causal ? 0 : reach(args.visibility.right),
                  .bottom_right = args.visibility.align == CausalAlign::bottom_right,
                  .has_mask = args.mask.has_value(),
                  .mask_element = element_of(args.mask ? args.mask->dtype : DType::boolean),
                  .result_element = element_of(args.out.dtype)};
  call.kv_heads = args.key.sizes[1];
  call.group_heads = args.query.sizes[1] / args.key.sizes[1];
  call.queries = args.query.sizes[2];
  call.keys = args.key_room();
  call.texts = Texts(args).count();
  call.pages = args.key.sizes[0];
  call.dim = args.query.sizes[3];
  call.value_dim = args.value.sizes[3];
  return call;
}

}  // namespace

Refusal refuses_attention(const AttentionProblem& problem) {
  if (std::max(problem.dim, problem.value_dim) > kMaxDim) return text("takes dims up to {}", kMaxDim);
  if (std::max(problem.packed ? 0 : problem.batch * problem.heads * problem.queries, problem.keys) >
      kMaxSize) {
    return "takes at most 2^28 keys, and queries of all heads";
  }
  return {};
}

void add_splits(std::vector<AttentionVariant>& list, AttentionVariant variant,
                const AttentionProblem& problem, const Device& device, double clocks) {
  for (const bool split : {false, true}) {
    variant.split = split;
    const int64_t splits = splits_of(variant, problem, device);
    if (split && splits == 1) break;
    const double rounds = ceil_div(problem.keys, splits * variant.config.tile[1]);
    if (split) variant.config.name += "-split";
    variant.config.seconds = Cost::of_grid(device, tiles_of(problem, variant.config.tile[0]) * splits,
                                           rounds * clocks, rounds * kTileLatency) +
                             (split ? 2 * Cost::kDispatch : 0);
    list.push_back(variant);
  }
}

struct AttentionPlan::Scratch {
  Memory tensors;
  Memory texts;
  Memory table;  // the rest only where keys are split
  Memory results;
  Memory lses;
  int64_t lse_bytes = 0;  // of one split
  int64_t result_bytes = 0;
  int64_t bytes = 0;
};

AttentionPlan::AttentionPlan(const AttentionProblem& problem, const Device& device,
                             const AttentionVariant& variant)
    : device_(device.index),
      tile_rows_(variant.config.tile[0]),
      splits_(splits_of(variant, problem, device)),
      pipeline_(compile(device, program_of(problem, variant))),
      lister_(problem.packed ? &compile(device, {spirv::kAttentionTexts}) : nullptr) {
  if (splits_ > 1) merger_.emplace(device);
}

AttentionPlan::Scratch AttentionPlan::scratch_for(const AttentionArgs& args, Memory workspace) const {
  Workspace pieces(workspace);
  Scratch scratch{.tensors = pieces.take(sizeof(Tensors))};
  if (lister_ != nullptr) scratch.texts = pieces.take((Texts(args).count() + 1) * kTextBytes);
  if (merger_) {
    scratch.lse_bytes = 4 * args.out.sizes[0] * args.out.sizes[1] * args.out.sizes[2];
    scratch.result_bytes = scratch.lse_bytes * args.out.sizes[3];
    scratch.table = pieces.take(splits_ * sizeof(Merger::Part));
    scratch.results = pieces.take(splits_ * scratch.result_bytes);
    scratch.lses = pieces.take(splits_ * scratch.lse_bytes);
  }
  scratch.bytes = pieces.used();
  return scratch;
}

int64_t AttentionPlan::workspace_bytes(const AttentionArgs& args) const {
  return scratch_for(args, {}).bytes;
}

void AttentionPlan::launch(const AttentionArgs& args, const Context& context) const {
  const Scratch scratch = scratch_for(args, context.workspace);
  Parameters call = parameters_of(args);
  call.splits = splits_;
  call.tiles = ceil_div(call.group_heads * call.queries, tile_rows_) + (lister_ != nullptr ? call.texts : 0);
  const int64_t tiles = args.out.sizes[0] * call.kv_heads * call.tiles;
  const double operations = 2.0 * tiles * tile_rows_ * call.keys * (call.dim + call.value_dim + kPiece);

  enqueue(device_, context, [&](Commands& commands) {
    call.tensors = commands.address(scratch.tensors, scratch.bytes);
    Tensors tensors{.query = heads_of(commands, args.query),
                    .key = heads_of(commands, args.key),
                    .value = heads_of(commands, args.value),
                    .result = heads_of(commands, args.out),
                    .mask = args.mask ? heads_of(commands, *args.mask) : Heads{},
                    .mask_key_pitch = args.mask ? args.mask->pitch(3) : 0,
                    .lse = commands.address(args.lse),
                    .lengths = commands.address(args.kv_lengths),
                    .sinks = commands.address(args.sinks),
                    .result_split_pitch = scratch.result_bytes,
                    .lse_split_pitch = scratch.lse_bytes};
    if (args.paging) {
      tensors.table = commands.address(args.paging->table);
      tensors.table_pitch = args.paging->table.pitch(0);
    }
    if (lister_ != nullptr) {
      tensors.texts = commands.address(scratch.texts, (call.texts + 1) * kTextBytes);
      const ListParameters list{0,
                                call.texts - 2,
                                call.queries,
                                call.keys,
                                call.group_heads,
                                static_cast<uint32_t>(tile_rows_),
                                commands.address(args.packed_queries->bounds),
                                args.packed_keys ? commands.address(args.packed_keys->bounds) : 0,
                                tensors.lengths,
                                tensors.texts};
      commands.dispatch(*lister_, list, 1, call.texts);
    }
    std::vector<Merger::Part> parts;
    if (merger_) {
      const auto& [batch, heads, queries, dim] = args.out.sizes;
      for (int64_t split = 0; split < splits_; ++split) {
        const Memory results = scratch.results + split * scratch.result_bytes;
        parts.push_back(
            {heads_of(commands, TensorView::dense(results, DType::f32, {batch, heads, queries, dim})),
             commands.address(scratch.lses + split * scratch.lse_bytes, scratch.lse_bytes)});
      }
      tensors.result = parts.front().out;
      tensors.lse = parts.front().lse;
      call.result_element = Element::f32;
    }
    commands.write(scratch.tensors, std::as_bytes(std::span(&tensors, 1)));
    commands.dispatch(pipeline_, call, tiles * splits_, operations);
    if (merger_)
      merger_->record(commands, scratch.table, parts, DType::f32, args.out, commands.address(args.lse));
  });
}

}  // namespace nb::vulkan
