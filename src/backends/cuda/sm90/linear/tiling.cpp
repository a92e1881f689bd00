#include "backends/cuda/sm90/linear/tiling.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/text.hpp"

namespace nb::gpu::linear {
namespace {

// Two splits stand for the best number from two up.
constexpr std::array<Tiling, 13> kTilings{{
    {128, 256, 1, 2, 1, 1},
    {128, 256, 1, 1, 2, 1},
    {128, 192, 1, 2, 1, 1},
    {128, 192, 1, 1, 1, 1},
    {128, 128, 2, 2, 1, 1},
    {128, 128, 1, 1, 1, 1},
    {128, 64, 1, 1, 1, 1},
    {64, 128, 2, 1, 1, 1},
    {64, 64, 2, 1, 1, 1},
    {128, 256, 1, 2, 1, 2},
    {128, 128, 1, 2, 1, 2},
    {128, 128, 1, 1, 1, 2},
    {64, 128, 2, 1, 1, 2},
}};
constexpr int kMostSplits = 32;
constexpr int64_t kBandBytes = 12 << 20;  // of input, kept in L2 while the weights pass by

// The model's constants, fitted on an H100 SXM.
constexpr double kCyclesPerSecond = 1.33e9;  // at the power limit
constexpr double kBlockBytesPerCycle = 64;
constexpr double kCacheBytesPerSecond = 7e12;
constexpr double kMemoryBytesPerSecond = 3e12;
constexpr double kLaunchSeconds = 3.6e-6;
constexpr double kFinishSeconds = 2e-6;

double step_cycles(const Traits& /*traits*/, const Tiling& tiling, int width) {
  const double product = tiling.rows * width / 32.0 * (width * tiling.rows <= 128 * 128 ? 1.12 : 1.0);
  return std::max(product, (tiling.rows + width) * kStepBytes / kBlockBytesPerCycle);
}

double tile_cycles(const Traits& traits, const Tiling& tiling, int width, int steps) {
  const double epilogue = tiling.teams == 1 ? 800 + 5.0 * width : 100;
  return steps * step_cycles(traits, tiling, width) + epilogue;
}

// When the last cluster ends, if they take `wide` items and then `narrow` ones in turn.
double makespan(int wide, double wide_cost, int narrow, double narrow_cost, int clusters) {
  const int first_wide = ceil_div(wide, clusters);
  return std::max(first_wide * wide_cost + (ceil_div(wide + narrow, clusters) - first_wide) * narrow_cost,
                  std::floor(1.0 * wide / clusters) * wide_cost + ceil_div(narrow, clusters) * narrow_cost);
}

// Counted in columns of clusters.
struct Partition {
  int wide = 0;
  int narrow = 0;
  int narrow_width = kChunk;
  double cycles = 0;
};

Partition partition(const Traits& traits, const Tiling& tiling, const Extent& extent, int clusters) {
  const int height = ceil_div(extent.rows, tiling.rows * tiling.cluster_rows) * tiling.splits;
  const int steps = ceil_div(extent.steps, tiling.splits);
  const int span = tiling.width * tiling.cluster_columns;
  const int all = ceil_div(extent.columns, span);
  const double wide_cost = tile_cycles(traits, tiling, tiling.width, steps);
  Partition best{.wide = all, .cycles = makespan(all * height, wide_cost, 0, 0, clusters)};
  if (tiling.splits > 1) return best;

  const int waves = (all * height - 1) / clusters;
  for (const int wide : {all - 1, waves * clusters / height, (waves - 1) * clusters / height}) {
    if (wide <= 0) continue;
    for (int width = tiling.width - kChunk; width > 0; width -= kChunk) {
      const int narrow = ceil_div(extent.columns - wide * span, width * tiling.cluster_columns);
      const double cycles = makespan(wide * height, wide_cost, narrow * height,
                                     tile_cycles(traits, tiling, width, steps), clusters);
      if (cycles < best.cycles) best = {wide, narrow, width, cycles};
    }
  }
  return best;
}

// A cluster cannot span GPCs, whose SMs come in pairs.
int expected_clusters(const Tiling& tiling, const Device& device) {
  const int size = tiling.cluster_rows * tiling.cluster_columns;
  return std::max(1, size <= 2 ? device.processors / size : device.processors * 10 / 11 / size);
}

// A name says whether K is split, not how often, so that it stays good as sizes change.
std::string name_of(const Tiling& tiling) {
  return text("{}x{}{}_cluster{}x{}{}", tiling.rows, tiling.width, tiling.teams == 2 ? "_turns" : "",
              tiling.cluster_rows, tiling.cluster_columns, tiling.splits > 1 ? "_split" : "");
}

}  // namespace

Schedule make_schedule(const Traits& traits, const Tiling& tiling, const Extent& extent, int clusters) {
  const Partition columns = partition(traits, tiling, extent, clusters);
  const int cluster_height = tiling.rows * tiling.cluster_rows;
  const int height = ceil_div(extent.rows, cluster_height);
  const int split_steps = ceil_div(extent.steps, tiling.splits);
  // No lower than makes one wave about square.
  const int tallest = std::max<int64_t>(kBandBytes / kStepBytes / split_steps, 2304) / cluster_height;
  const int band = ceil_div(height, ceil_div(height, tallest));
  const int split_items = height * (columns.wide + columns.narrow);
  return {.rows = tiling.rows,
          .cluster_rows = tiling.cluster_rows,
          .cluster_columns = tiling.cluster_columns,
          .regions = {{tiling.width, 0, band * columns.wide},
                      {columns.narrow_width, columns.wide * tiling.width * tiling.cluster_columns,
                       std::max(1, band * columns.narrow)}},
          .first_region_items = height * columns.wide,
          .split_items = split_items,
          .items = split_items * ceil_div(extent.steps, split_steps),
          .band = band,
          .last_band = std::max(1, height % band),
          .whole_bands = height / band,
          .steps = extent.steps,
          .split_steps = split_steps};
}

double estimate_seconds(const Traits& traits, const Tiling& tiling, const Workload& work,
                        const Device& device) {
  const Extent& extent = work.extent;
  const double compute =
      partition(traits, tiling, extent, expected_clusters(tiling, device)).cycles / kCyclesPerSecond;
  const double depth = 1.0 * extent.steps * kStepBytes;
  const double input = extent.rows * depth;
  const double weight = extent.columns * depth;
  const double elements = 1.0 * extent.rows * extent.columns;
  const double cache = (input * ceil_div(extent.columns, tiling.width * tiling.cluster_columns) +
                        weight * ceil_div(extent.rows, tiling.rows * tiling.cluster_rows)) /
                       kCacheBytesPerSecond;
  const double memory = (input + weight + elements * work.output_bytes) / kMemoryBytesPerSecond;
  const double finish =
      tiling.splits > 1 || work.staged ? kFinishSeconds + elements * tiling.splits * 8 / 4e12 : 0;
  return kLaunchSeconds + std::max({compute, cache, memory}) + 0.05 * (compute + cache) + finish;
}

std::vector<Estimate> rank_tilings(const Traits& traits, const Workload& work, const Device& device) {
  const int steps = work.extent.steps;
  const int fewest = ceil_div(steps, traits.longest_run);
  std::vector<Estimate> ranked;
  for (Tiling tiling : kTilings) {
    if (traits.promotes && tiling.teams == 2 && tiling.rows == kMaxRows) continue;
    const int first = std::max(fewest, tiling.splits);
    const int last = tiling.splits == 1 ? first : std::max(first, kMostSplits);
    Estimate best{.name = name_of(tiling), .seconds = INFINITY};
    for (tiling.splits = first; tiling.splits <= last; ++tiling.splits) {
      if (ceil_div(steps, ceil_div(steps, tiling.splits)) < tiling.splits) continue;  // one would be empty
      const double seconds = estimate_seconds(traits, tiling, work, device);
      if (seconds < best.seconds) best = {best.name, tiling, seconds};
    }
    if (std::isfinite(best.seconds)) ranked.push_back(std::move(best));
  }
  std::ranges::stable_sort(ranked, {}, &Estimate::seconds);
  return ranked;
}

}  // namespace nb::gpu::linear
