// The host side that the recipes of attention_loop.cuh share: limits, estimates and the launch.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/cuda/runtime/launch.hpp"
#include "backends/cuda/runtime/tensor_map.hpp"
#include "backends/cuda/sm90/attention_loop.cuh"
#include "core/error.hpp"

namespace nb::gpu::sm90 {

inline Refusal loop_refuses(const AttentionProblem& problem, const Device& device, int max_dim) {
  if (device.architecture != 90) return "needs a Hopper GPU";
  if (problem.dtype == DType::f32) return "takes bf16 and f16 only";
  if (std::max(problem.dim, problem.value_dim) > max_dim) return text("takes head dims up to {}", max_dim);
  if (problem.dim == 0 || problem.dim % 8 != 0 || problem.value_dim % 8 != 0) {
    return "needs head dims that are multiples of 8";
  }
  if (problem.alignment < 16) return "needs addresses and strides that are multiples of 16 bytes";
  if (problem.keys == 0) return "needs at least one key";
  if (std::max({problem.queries, problem.keys,
                problem.batch * problem.heads * ceil_div(problem.queries, 64)}) > tile::kMaxTokens) {
    return text("takes up to {} tokens, and as many tiles", tile::kMaxTokens);
  }
  return std::nullopt;
}

inline int padded_dim(const AttentionProblem& problem) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::max<int64_t>({problem.dim, problem.value_dim, 64})));
}

inline std::string shape_name(const AttentionShape& shape) {
  return text("{}x{}", shape.tile_queries(), shape.keys);
}

// `flops` is the shape's rate per SM on long sequences.
inline Config loop_config(const AttentionShape& shape, double flops, const AttentionProblem& problem,
                          const Device& device) {
  const int rows = shape.tile_queries();
  const Visibility& seen = problem.visibility;
  int64_t keys = problem.keys;
  if (seen.causal) {
    const int64_t square = std::min(problem.queries, keys);
    keys = (seen.align == CausalAlign::top_left ? square : keys) -
           (square - std::min<int64_t>(rows, square)) / 2;
  }
  if (seen.left != Visibility::kOpen && (seen.causal || seen.right != Visibility::kOpen)) {
    keys = std::min(keys, std::min(seen.left, keys) + (seen.causal ? 0 : std::min(seen.right, keys)) + rows);
  }
  const int64_t tiles = problem.batch * problem.heads * ceil_div(problem.queries, rows);
  const int workers = device.processors;
  const double rounds =
      seen.causal ? std::max(static_cast<double>(tiles) / workers, 1.0) : ceil_div(tiles, workers);
  constexpr double kBoundaryKeys = 48;  // what changing tiles costs, as keys
  const double tile_flops = 4.0 * rows * shape.dim * (round_up(keys, shape.keys) + kBoundaryKeys);
  return {.name = shape_name(shape),
          .seconds = 4e-6 + rounds * tile_flops / flops,
          .tile = {rows, shape.keys, 1}};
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

template <class Math>
void launch_loop(const AttentionArgs& args, const Queue& queue, const typename Math::Params& math,
                 const tile::Padding* paddings = nullptr, Gate gate = Gate::open) {
  constexpr AttentionShape kShape = Math::kShape;
  using Loop = AttentionLoop<Math>;
  static_assert(sizeof(typename Loop::Shared) <= 227 * 1024);
  LoopParams loop{
      .query = panel_map(args.query, 64),
      .out = panel_map(args.out, 64),
      .schedule = tile::AttentionSchedule::of(args, kShape.tile_queries(), queue.device().cache_bytes / 3),
      .group = static_cast<uint32_t>(args.query.sizes[1] / args.key.sizes[1]),
      .lse = args.lse ? args.lse->data<float>() : nullptr,
      .gate = gate};
  loop.schedule.paddings = paddings;
  queue.launch(attention_kernel<Math>,
               {.grid = static_cast<unsigned>(std::min(loop.schedule.tiles, queue.device().processors)),
                .block = kShape.threads(),
                .shared_bytes = sizeof(typename Loop::Shared),
                .overlap = true},
               {loop, math});
}

}  // namespace nb::gpu::sm90
