// The host side that the recipes of attention_loop.cuh share: limits, estimates and the launch.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/cuda/runtime/launch.hpp"
#include "backends/cuda/runtime/tensor_map.hpp"
#include "backends/cuda/sm90/attention_deal.hpp"
#include "backends/cuda/sm90/attention_loop.cuh"
#include "backends/cuda/sm90/attention_padding.hpp"
#include "backends/cuda/sm90/attention_parts.cuh"
#include "core/error.hpp"

namespace nb::gpu::sm90 {

inline int padded_dim(int64_t dim, int64_t value_dim) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::max<int64_t>({dim, value_dim, 64})));
}
inline int padded_dim(const AttentionProblem& problem) { return padded_dim(problem.dim, problem.value_dim); }
inline int padded_dim(const AttentionArgs& args) {
  return padded_dim(args.key.sizes[3], args.value.sizes[3]);
}

// Whether a shape is offered for a problem. At dim 64 the one for block masks is of no other use.
inline bool suits(const AttentionShape& shape, const AttentionProblem& problem) {
  const bool masked = problem.query_block > 0;
  return shape.dim == padded_dim(problem) && (shape.takes_block_masks() ? masked || shape.dim > 64 : !masked);
}

inline Refusal loop_refuses(const AttentionProblem& problem, const Device& device, int max_dim) {
  if (device.architecture != 90) return "needs a Hopper GPU";
  if (problem.dtype == DType::f32) return "takes bf16 and f16 only";
  if (std::max(problem.dim, problem.value_dim) > max_dim) return text("takes head dims up to {}", max_dim);
  if (problem.dim == 0 || problem.dim % 8 != 0 || problem.value_dim % 8 != 0) {
    return "needs head dims that are multiples of 8";
  }
  if (problem.alignment < 16) return "needs addresses and strides that are multiples of 16 bytes";
  if (problem.keys == 0) return "needs at least one key";
  if (const Visibility& seen = problem.visibility; problem.query_block > 0) {
    if (problem.query_block % kMaskBlock != 0 || problem.key_block % kMaskBlock != 0)
      return text("takes a block mask whose sizes are multiples of {}", kMaskBlock);
    if (problem.mask || problem.kv_lengths || problem.softcap || seen.windowed() ||
        seen.align != CausalAlign::top_left || padded_dim(problem) > 128)
      return "takes a block mask up to dim 128, and with nothing else that hides keys but top-left causality";
  }
  if (std::max({problem.queries, problem.keys,
                problem.batch * problem.heads * ceil_div(problem.queries, 64)}) > tile::kMaxTokens) {
    return text("takes up to {} tokens, and as many tiles", tile::kMaxTokens);
  }
  return std::nullopt;
}

inline std::string shape_name(const AttentionShape& shape) {
  return text("{}x{}", shape.tile_queries(), shape.keys);
}

// How a problem falls into tiles.
struct Division {
  int64_t tiles;
  int64_t blocks;  // of keys, in the average tile
  tile::SharedRound shared;

  Division(const AttentionShape& shape, const AttentionProblem& problem, int workers) {
    const int rows = shape.tile_queries();
    const Visibility& seen = problem.visibility;
    int64_t keys = problem.keys;
    if (seen.causal) {
      const int64_t square = std::min(problem.queries, keys);
      keys = (seen.align == CausalAlign::top_left ? square : keys) -
             (square - std::min<int64_t>(rows, square)) / 2;
    }
    if (seen.left != Visibility::kOpen && (seen.causal || seen.right != Visibility::kOpen)) {
      keys =
          std::min(keys, std::min(seen.left, keys) + (seen.causal ? 0 : std::min(seen.right, keys)) + rows);
    }
    tiles = problem.batch * problem.heads * ceil_div(problem.queries, rows);
    blocks = ceil_div(keys, shape.keys);
    // Causal rounds are even already.
    if ((seen.causal && tiles >= workers) || is_dealt(problem)) return;
    // The slots hold at most half as much as K and V.
    const int64_t values =
        problem.batch * problem.kv_heads * problem.keys * (problem.dim + problem.value_dim);
    shared = tile::SharedRound::of(tiles, workers, blocks, values / 2 / (rows * (problem.value_dim + 4)));
  }
};

// `flops` is the shape's rate per SM on long sequences.
inline Config loop_config(const AttentionShape& shape, double flops, const AttentionProblem& problem,
                          const Device& device) {
  constexpr double kBoundaryKeys = 48;  // what changing tiles costs, as keys
  constexpr double kLaunchSeconds = 4e-6;
  constexpr double kBytesPerSecond = 2.7e12;
  const int workers = device.processors;
  const auto [tiles, blocks, shared] = Division(shape, problem, workers);
  double rounds = problem.visibility.causal ? std::max(static_cast<double>(tiles) / workers, 1.0)
                                            : ceil_div(tiles, workers);
  if (shared.workers > 0) rounds -= 1 - static_cast<double>(shared.tiles) / shared.workers;
  const auto keys = static_cast<double>(blocks * shape.keys);
  const double tile_flops = 4.0 * shape.tile_queries() * shape.dim * (keys + kBoundaryKeys);
  const double bytes =
      2 * keys * static_cast<double>(problem.batch * problem.kv_heads * (problem.dim + problem.value_dim));
  return {.name = shape_name(shape),
          .seconds = (shared.workers > 0 || is_dealt(problem) ? 3 : 1) * kLaunchSeconds +
                     std::max(rounds * tile_flops / flops, bytes / kBytesPerSecond),
          .tile = {shape.tile_queries(), shape.keys, 1}};
}

// A variant has a `shape` and its `flops`; `fits(variant, problem)` says whether it applies.
template <class Variants, class Fits>
std::vector<Config> loop_configs(const Variants& variants, Fits fits, const AttentionProblem& problem,
                                 const Device& device) {
  std::vector<Config> found;
  for (const auto& variant : variants) {
    if (fits(variant, problem)) found.push_back(loop_config(variant.shape, variant.flops, problem, device));
  }
  return found;
}

template <class Variants, class Fits>
const auto& named_variant(const Variants& variants, Fits fits, const AttentionProblem& problem,
                          std::string_view config) {
  for (const auto& variant : variants) {
    if (fits(variant, problem) && shape_name(variant.shape) == config) return variant;
  }
  fail(NB_INVALID_VALUE, "attention: there is no configuration '{}'", config);
}

// Boxes of `rows` tokens by one panel, from a [batch, heads, tokens, dim] tensor.
inline CUtensorMap panel_map(const TensorView& tensor, int rows) {
  return make_tensor_map(tensor.data(), 2, 128,
                         {{tensor.sizes[3], 0, kPanelChannels},
                          {tensor.sizes[2], tensor.pitch(2), rows},
                          {tensor.sizes[1], tensor.pitch(1), 1},
                          {tensor.sizes[0], tensor.pitch(0), 1}});
}

// The same for packed keys. In place of the batch it takes the token at which a text starts, so that the rows
// before that are zeros.
inline CUtensorMap packed_map(const TensorView& tensor, int rows) {
  const int64_t tokens = tensor.sizes[2];
  return make_tensor_map(tensor.data(), 2, 128,
                         {{tensor.sizes[3], 0, kPanelChannels},
                          {tokens, tensor.pitch(2), rows},
                          {tensor.sizes[1], tensor.pitch(1), 1},
                          {tokens + 1, tensor.pitch(2), 1}});
}

// A launch's SMs, and what it has in the workspace apart from its recipe's own.
struct LoopSetup {
  int workers;
  tile::SharedRound shared;
  TensorView part_out;  // [1, slot, row, channel]
  tile::SplitLse* part_lse = nullptr;
  Padded padded;
  bool applies_mask = false;  // else it runs only where the mask, if there is one, only pads
  const int* chosen = nullptr;
  float* energies = nullptr;
  Deal deal;
  // For an ordered audit, as in AttentionSchedule and LoopParams.
  tile::KeyShare share = tile::KeyShare::all;
  int query_step = 1;
  int query_offset = 0;
  const int* key_limits = nullptr;

  Gate gate() const {
    if (padded.paddings == nullptr) return Gate::open;
    return applies_mask ? Gate::if_holes : Gate::unless_holes;
  }
  tile::AttentionSchedule schedule(const AttentionArgs& args, int tile_queries, int64_t cached_bytes) const {
    auto schedule = tile::AttentionSchedule::of(args, tile_queries, cached_bytes);
    schedule.paddings = padded.paddings;
    schedule.order = applies_mask ? nullptr : padded.order;
    schedule.chosen = chosen;
    schedule.shared = shared;
    schedule.dealt = deal.dealt;
    schedule.take_share(share, tile_queries);
    schedule.query_step = query_step;
    schedule.query_offset = query_offset;
    if (deal.most_tiles > 0) schedule.tiles = deal.most_tiles;
    return schedule;
  }
};

inline LoopSetup set_up_loop(const AttentionShape& shape, const AttentionArgs& args, int workers,
                             bool may_share, Workspace& workspace) {
  const auto shared = may_share ? Division(shape, describe(args), workers).shared : tile::SharedRound{};
  LoopSetup setup{
      workers, shared,
      take_dense(workspace, args.out.dtype, {1, shared.slots(), shape.tile_queries(), args.out.sizes[3]}),
      workspace.take(shared.slots() * shape.tile_queries() * sizeof(tile::SplitLse)).as<tile::SplitLse>()};
  setup.padded = Padded::lay_out(args, workspace);
  setup.deal = Deal::lay_out(args, shape.tile_queries(), shape.keys, workspace);
  return setup;
}

// merge_parts must follow.
template <class Math>
LoopParams launch_loop(const AttentionArgs& args, const Queue& queue, const typename Math::Params& math,
                       const LoopSetup& setup) {
  constexpr AttentionShape kShape = Math::kShape;
  using Loop = AttentionLoop<Math>;
  static_assert((sizeof(typename Loop::Shared) + 1024) * kShape.blocks_per_sm <= 228 * 1024);
  const bool shares = setup.shared.workers > 0;
  LoopParams loop{.query = panel_map(args.query, 64),
                  .out = panel_map(args.out, 64),
                  .part_out = shares ? panel_map(setup.part_out, 64) : CUtensorMap{},
                  .out_row = args.packed_queries ? panel_map(args.out, 1) : CUtensorMap{},
                  .schedule = setup.schedule(args, kShape.tile_queries(), queue.device().cache_bytes / 3),
                  .group = static_cast<uint32_t>(args.query.sizes[1] / args.key.sizes[1]),
                  .sinks = args.sinks ? args.sinks->data<const float>() : nullptr,
                  .lse = args.lse ? args.lse->data<float>() : nullptr,
                  .part_lse = setup.part_lse,
                  .energies = setup.energies,
                  .gate = setup.gate(),
                  .blocks = setup.deal.blocks,
                  .key_limits = setup.key_limits};
  queue.launch(attention_kernel<Math>,
               {.grid = static_cast<unsigned>(loop.schedule.workers(setup.workers * kShape.blocks_per_sm)),
                .block = kShape.threads(),
                .shared_bytes = sizeof(typename Loop::Shared),
                .overlap = true},
               {loop, math});
  return loop;
}

template <AttentionShape kShape>
void merge_parts(const AttentionArgs& args, const Queue& queue, const LoopParams& loop,
                 const LoopSetup& setup) {
  if (setup.shared.workers == 0) return;
  constexpr unsigned kBlocksPerTile = kShape.tile_queries() * kShape.dim / (8 * kMergeThreads);
  queue.launch(merge_parts_kernel<kShape.tile_queries(), kShape.dim>,
               {.grid = {static_cast<unsigned>(setup.shared.tiles), kBlocksPerTile},
                .block = kMergeThreads,
                .overlap = true},
               {loop,
                setup.part_out.data(),
                args.out.data(),
                {args.out.pitch(0), args.out.pitch(1), args.out.pitch(2)},
                static_cast<int>(args.out.sizes[3]),
                args.out.dtype});
}

}  // namespace nb::gpu::sm90
