#include "backends/cuda/sm90/linear/product.hpp"

#include <algorithm>

#include "backends/cuda/runtime/tensor_map.hpp"
#include "backends/cuda/sm90/linear/rates.hpp"
#include "core/error.hpp"

namespace nb::gpu::linear {
namespace {

// Keeps coordinates, counts of tiles and offsets of block scales within 32 bits.
constexpr int64_t kLongestSide = int64_t{1} << 29;
constexpr int64_t kLargestMatrix = int64_t{1} << 36;

// A TMA store writes whole groups of 16 bytes, even across the end of a row.
bool needs_staging(const LinearProblem& problem) {
  return problem.out_alignment < 16 || problem.n * size_of(problem.out) % 16 != 0;
}

Extent extent_of(const Engine& engine, int64_t m, int64_t n, int64_t k, bool gated) {
  return {static_cast<int>(m), static_cast<int>(gated ? 2 * round_up(n, kChunk) : n),
          static_cast<int>(ceil_div(k * engine.input_bytes, kStepBytes)), gated ? 2 * kChunk : kChunk};
}

std::vector<Estimate> rank(const Engine& engine, const LinearProblem& problem, const Device& device) {
  return rank_tilings(engine.traits,
                      {.extent = extent_of(engine, std::max<int64_t>(problem.m, 1),
                                           std::max<int64_t>(problem.n, 1), problem.k, problem.gated),
                       .output_bytes = size_of(problem.out) / (problem.gated ? 2 : 1),
                       .slow_epilogue = problem.epilogue != Epilogue::none || problem.residual,
                       .staged = needs_staging(problem)},
                      device);
}

Tiling find_tiling(const Engine& engine, const LinearProblem& problem, const Device& device,
                   std::string_view config) {
  for (const Estimate& estimate : rank(engine, problem, device)) {
    if (estimate.name == config) return estimate.tiling;
  }
  fail(NB_INVALID_VALUE, "linear: this kernel has no configuration {} for this problem", config);
}

CUtensorMap output_map(const Output& output) {
  const int size = size_of(output.dtype);
  return make_tensor_map(output.data, size, 128,
                         {{output.columns, 0, 128 / size}, {output.rows, output.stride * size, kWarpRows}});
}

}  // namespace

Refusal refuses_product(const LinearProblem& problem, const Device& device) {
  if (device.architecture != 90) return "needs compute capability 9.0";
  if (problem.k == 0) return "needs K above 0";
  if (problem.input.alignment < 16 || problem.weight.alignment < 16) {
    return "needs the rows of input and weight aligned to 16 bytes";
  }
  if (std::max({problem.m, problem.n, problem.k}) > kLongestSide ||
      std::max({problem.m * problem.n, problem.m * problem.k, problem.n * problem.k}) > kLargestMatrix) {
    return "takes sides up to 2^29 and matrices up to 2^36 elements";
  }
  return {};
}

Refusal refuses_branch(const Engine& engine, const LinearProblem& problem) {
  const auto& [rank, low, down, up] = problem.branch;
  if (!engine.traits.branches) return "adds a branch only to INT8 products";
  if (low == DType::f32 || up != Operand{*low} || down.alignment < 16 ||
      rank > kMostBranchSteps * kStepBytes / 2)
    return "takes a branch of one 16-bit type, with rows aligned to 16 bytes and a rank of up to 256";
  if (needs_staging(problem) || problem.k > int64_t{engine.traits.longest_run} * kStepBytes)
    return "takes a branch only where K is whole, and the output's rows start and end on 16 bytes";
  return {};
}

std::vector<Config> product_configs(const Engine& engine, const LinearProblem& problem, const Device& device,
                                    double extra_seconds) {
  std::vector<Config> configs;
  for (const auto& [name, tiling, seconds] : rank(engine, problem, device)) {
    configs.push_back({name,
                       seconds + extra_seconds,
                       {tiling.rows * tiling.cluster_rows, tiling.width * tiling.cluster_columns,
                        kStepBytes / engine.input_bytes}});
  }
  return configs;
}

std::vector<Estimate> rank_grouped(const Engine& engine, const GroupedWork& work, const Device& device) {
  std::vector<Estimate> ranked;
  LinearProblem stacked = work.product;
  // Each chunk of columns must lie within one block of scales.
  if (needs_staging(stacked) || (stacked.weight.is(FormatId::fp8_block) && stacked.n % kChunk != 0))
    return ranked;
  const double reading =
      work.groups_in_use() * stacked.n * (stacked.gated ? 2 : 1) * stacked.k / kMemoryBytesPerSecond;
  for (const int rows : {kMaxRows / 2, kMaxRows}) {
    stacked.m = work.tiles(rows) * rows;
    for (Estimate& estimate : rank(engine, stacked, device)) {
      const Tiling& tiling = estimate.tiling;
      if (tiling.rows != rows || tiling.cluster_rows > 1 || tiling.splits > 1) continue;
      estimate.seconds = overlapped({estimate.seconds, reading});
      ranked.push_back(std::move(estimate));
    }
  }
  return ranked;
}

Product::Product(const Engine& engine, const LinearProblem& problem, const Device& device,
                 std::string_view config)
    : engine_(engine),
      tiling_(find_tiling(engine, problem, device, config)),
      staged_(tiling_.splits > 1 || needs_staging(problem)) {}

int64_t Product::workspace_bytes(const LinearArgs& args) const {
  const Extent extent =
      extent_of(engine_, args.input.rows, args.weight.rows, args.input.columns, args.up.has_value());
  return staged_ ? Partials::of(tiling_.splits, extent.rows, extent.columns).bytes() : 0;
}

void Product::run(const Queue& queue, const Codes& input, const Weights& weights, const Output& output,
                  Memory workspace, const Groups& groups, const std::optional<Branch>& branch) const {
  const Extent extent = extent_of(engine_, output.rows, output.columns, input.columns, output.gated);
  const int input_step =
      engine_.traits.folds ? static_cast<int>(input.format.row_bytes(kStepBytes)) : kStepBytes;
  GemmParams params{.teams = tiling_.teams,
                    .gated = output.gated,
                    .input_step = input_step,
                    .stage_bytes = tiling_.rows * input_step + tiling_.width * kStepBytes,
                    .input_scales = input.scales,
                    .weight_scales = static_cast<const float*>(weights.main.scales),
                    .up_scales = static_cast<const float*>(weights.up.scales),
                    .weight_rows = output.columns};
  params.store_steps = tiling_.teams == 1 ? (extent.steps - 2) / 3 : 0;
  params.stages =
      std::min<int>(kMaxStages, (queue.device().shared_memory - kFirstStage) / params.stage_bytes);
  const dim3 cluster(tiling_.cluster_rows, tiling_.cluster_columns);
  Launch launch{.grid = cluster,
                .block = kGemmThreads,
                .shared_bytes = static_cast<size_t>(kFirstStage + params.stages * params.stage_bytes),
                .cluster = cluster,
                .overlap = true};
  const GemmKernel kernel = tiling_.width == kBroadWidth ? engine_.kernels.broad : engine_.kernels.usual;
  const int clusters = queue.resident_clusters(kernel, launch);
  params.groups = groups.across(extent.columns, tiling_.width * tiling_.cluster_columns);
  params.schedule =
      groups ? group_schedule(tiling_, extent.steps, groups.most_tiles * params.groups.column_tiles)
             : make_schedule(tiling_, extent, clusters);
  launch.cluster = dim3(params.schedule.cluster_rows, params.schedule.cluster_columns);
  launch.grid = dim3(launch.cluster.x, launch.cluster.y, std::min(clusters, params.schedule.items));

  const int64_t row_bytes = int64_t{input.columns} * engine_.input_bytes;
  // The TMA unit is slow to fill absent rows. Whatever lies in their place gives sums that are never stored.
  params.input_rows = params.schedule.cluster_size() == 1 ? std::min(tiling_.rows, input.rows) : tiling_.rows;
  const int input_box = params.input_rows / params.schedule.cluster_columns;
  params.input_map = map_rows(input, row_bytes * input_step / kStepBytes, input_step, input_box);
  const auto map_weights = [&](CUtensorMap(&maps)[2], const Codes& main, const Codes& up, int64_t bytes) {
    const Schedule& schedule = params.schedule;
    maps[0] = map_rows(main, bytes, kStepBytes, output.gated ? kChunk : schedule.regions[0].slice);
    if (output.gated) {
      maps[1] = map_rows(up, bytes, kStepBytes, kChunk);
    } else if (schedule.first_region_items < schedule.split_items.value()) {
      maps[1] = map_rows(main, bytes, kStepBytes, schedule.regions[1].slice);
    }
  };
  map_weights(params.weight_maps, weights.main, weights.up, row_bytes);
  if (engine_.traits.branches) {
    const TensorView& low = *branch->low;
    const auto bytes = static_cast<int>(low.sizes[1] * size_of(low.dtype));
    params.branch = {.low_map = map_rows({low.data<const uint8_t>(), low.pitch(0), input.rows}, bytes,
                                         kStepBytes, input_box),
                     .steps = ceil_div(bytes, kStepBytes),
                     .bytes = bytes,
                     .dtype = low.dtype};
    const Codes first{branch->up.data.data<const uint8_t>(), branch->up.data.pitch(0), output.columns};
    const Codes second{output.gated ? first.data + first.rows * first.pitch : nullptr, first.pitch,
                       first.rows};
    map_weights(params.branch.up_maps, first, second, bytes);
  }
  if (staged_) {
    params.output = {.rows = extent.rows, .columns = extent.columns};
    params.partials = Partials::of(tiling_.splits, extent.rows, extent.columns, workspace);
  } else {
    params.output = output;
    params.output_map = output_map(output);
  }
  queue.launch(kernel, launch, params);
  if (staged_) finish(queue, params.partials, output);
}

}  // namespace nb::gpu::linear
