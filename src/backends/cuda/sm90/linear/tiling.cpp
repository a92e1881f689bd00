#include "backends/cuda/sm90/linear/tiling.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cuda/sm90/linear/rates.hpp"
#include "core/text.hpp"

namespace nb::gpu::linear {
namespace {

// Two splits stand for the best number from two up.
constexpr std::array<Tiling, 15> kTilings{{
    {128, kBroadWidth, 1, 2, 1, 1},
    {128, 256, 1, 2, 1, 1},
    {128, 256, 1, 1, 2, 1},
    {128, 192, 1, 2, 1, 1},
    {128, 128, 2, 2, 1, 1},
    {128, 128, 2, 1, 2, 1},
    {128, 128, 1, 1, 1, 1},
    {128, 64, 1, 1, 1, 1},
    {64, 128, 2, 1, 1, 1},
    {64, 64, 2, 1, 1, 1},
    {128, 256, 1, 2, 1, 2},
    {128, 128, 1, 2, 1, 2},
    {128, 128, 1, 1, 1, 2},
    {128, 64, 1, 1, 1, 2},
    {64, 128, 2, 1, 1, 2},
}};
constexpr int kMostSplits = 32;
constexpr int64_t kCachedWeightBytes = 48 << 20;
constexpr int64_t kBandBytes = 12 << 20;  // of input, kept in L2 while the weights pass by

// Two teams on tall tiles would be limited by L2. So they go along the rows: blocks that run at once then
// ask for the same input, which is markedly faster.
bool goes_along_rows(const Tiling& tiling) { return tiling.teams == 2 && tiling.rows == kMaxRows; }

// A step waits for the tensor cores, or for 72 bytes a cycle to enter the SM. `effort` is the epilogue's,
// over a plain one's. One team stops for it. Two hide it, slowed by each other's products, if it is short
// enough.
double tile_cycles(const Tiling& tiling, int width, int steps, double effort) {
  const double main = steps * std::max(tiling.rows * width / 32.0, (tiling.rows + width) * kStepBytes / 72.0);
  if (tiling.teams == 1) return main + (width == kBroadWidth ? 4000 : 1400) + 7 * effort * width;
  return std::max(main + 400, (main + (13 + 7 * effort) * width * tiling.rows / 64) / 2);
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

Partition partition(const Tiling& tiling, const Extent& extent, int clusters, double effort = 1) {
  const int height = ceil_div(extent.rows, tiling.rows * tiling.cluster_rows) * tiling.splits;
  const int steps = ceil_div(extent.steps, tiling.splits);
  const int span = tiling.width * tiling.cluster_columns;
  const int all = ceil_div(extent.columns, span);
  const double wide_cost = tile_cycles(tiling, tiling.width, steps, effort);
  Partition best{.wide = all, .cycles = makespan(all * height, wide_cost, 0, 0, clusters)};
  if (tiling.splits > 1 || tiling.width == kBroadWidth) return best;

  const int waves = (all * height - 1) / clusters;
  for (const int wide : {all - 1, waves * clusters / height, (waves - 1) * clusters / height}) {
    if (wide <= 0) continue;
    for (int width = tiling.width - extent.grain; width > 0; width -= extent.grain) {
      const int narrow = ceil_div(extent.columns - wide * span, width * tiling.cluster_columns);
      // Narrow tiles read the input from memory once more, in less time.
      const double narrow_cost = tile_cycles(tiling, width, steps, effort) * (1 + 32.0 / width);
      const double cycles = makespan(wide * height, wide_cost, narrow * height, narrow_cost, clusters);
      if (cycles < best.cycles) best = {wide, narrow, width, cycles};
    }
  }
  return best;
}

double estimate_seconds(const Traits& traits, const Tiling& tiling, const Workload& work,
                        const Device& device) {
  const Extent& extent = work.extent;
  const int clusters = std::max(1, device.processors / (tiling.cluster_rows * tiling.cluster_columns));
  const double across = ceil_div(extent.columns, tiling.width * tiling.cluster_columns);
  const double down = ceil_div(extent.rows, tiling.rows * tiling.cluster_rows);
  const double waves = std::ceil(down * across * tiling.splits / clusters);
  const double depth = 1.0 * extent.steps * kStepBytes;
  const double elements = 1.0 * extent.rows * extent.columns;
  const bool staged = tiling.splits > 1 || work.staged;

  const bool shares_input = goes_along_rows(tiling) && tiling.cluster_rows == 2;
  const double cache_bytes =
      (extent.rows * across * (shares_input ? 0.75 : 1) + extent.columns * down) * depth;
  // Going along the rows, weights that outgrow half of L2 come from memory again and again.
  const double weight_bytes = extent.columns * depth;
  const double rereads = goes_along_rows(tiling) ? std::max(0.0, weight_bytes / 25e6 - 1) * down * 0.075 : 0;
  const double memory_bytes =
      extent.rows * depth + weight_bytes * (1 + rereads) + elements * work.output_bytes;
  // Long products run at the power limit, where work costs its energy.
  const double power = std::max(0.0, 2 * elements * depth / 2.2e15 + cache_bytes / 28e12 - 3e-6);
  const double effort = work.slow_epilogue && !staged ? 3.5 : 1;
  // A broad tile reads its input twice from shared memory, or folds it.
  const double drag = tiling.width < kBroadWidth ? 1 : (traits.folds ? 1.14 : 1.06);
  const double main =
      drag * overlapped({partition(tiling, extent, clusters, effort).cycles / kCyclesPerSecond,
                         cache_bytes / kCacheBytesPerSecond, memory_bytes / kMemoryBytesPerSecond, power});

  const bool clustered = tiling.cluster_rows * tiling.cluster_columns > 1;
  const double start = kLaunchSeconds + (clustered ? 1.2e-6 : 0.9e-6);
  const double last_epilogue = tiling.teams == 2 ? tiling.rows * tiling.width * effort * 3e-11 : 0;
  const double absent_rows =
      clustered ? std::max(0.0, tiling.rows - 1.0 * extent.rows / tiling.cluster_rows) : 0;
  const double zero_fill = waves * ceil_div(extent.steps, tiling.splits) * absent_rows * 1e-9;
  return start + main + last_epilogue + zero_fill + (staged ? finish_seconds(elements * tiling.splits) : 0);
}

// A plan serves many sizes. Where this one's rows would leave half a cluster idle for one more wave, and the
// weights are small, the cluster lies across instead.
Tiling orient(const Tiling& tiling, const Extent& extent, int clusters) {
  if (!goes_along_rows(tiling) || tiling.cluster_rows != 2) return tiling;
  if (int64_t{extent.columns} * extent.steps * kStepBytes > kBandBytes / 2) return tiling;
  Tiling across = tiling;
  std::swap(across.cluster_rows, across.cluster_columns);
  const bool gains =
      partition(across, extent, clusters).cycles < 0.97 * partition(tiling, extent, clusters).cycles;
  return gains ? across : tiling;
}

// A name says whether K is split, not how often, so that it stays good as sizes change.
std::string name_of(const Tiling& tiling) {
  return text("{}x{}{}_cluster{}x{}{}", tiling.rows, tiling.width, tiling.teams == 2 ? "_turns" : "",
              tiling.cluster_rows, tiling.cluster_columns, tiling.splits > 1 ? "_split" : "");
}

}  // namespace

Schedule make_schedule(const Tiling& planned, const Extent& extent, int clusters) {
  const Tiling tiling = orient(planned, extent, clusters);
  const Partition columns = partition(tiling, extent, clusters);
  const int cluster_height = tiling.rows * tiling.cluster_rows;
  const int height = ceil_div(extent.rows, cluster_height);
  const int split_steps = ceil_div(extent.steps, tiling.splits);
  // No lower than makes one wave about square.
  const int tallest = std::max<int64_t>(kBandBytes / kStepBytes / split_steps, 2304) / cluster_height;
  const int thin = int64_t{extent.columns} * extent.steps * kStepBytes <= kCachedWeightBytes ? 1 : 2;
  const int band = ceil_div(height, ceil_div(height, goes_along_rows(tiling) ? thin : tallest));
  const int split_items = height * (columns.wide + columns.narrow);
  return {
      .rows = tiling.rows,
      .cluster_rows = tiling.cluster_rows,
      .cluster_columns = tiling.cluster_columns,
      .regions = {{tiling.width, tiling.width / tiling.cluster_rows, 0, band * columns.wide},
                  {columns.narrow_width, columns.narrow_width / tiling.cluster_rows,
                   columns.wide * tiling.width * tiling.cluster_columns, std::max(1, band * columns.narrow)}},
      .first_region_items = height * columns.wide,
      .split_items = split_items,
      .items = split_items * ceil_div(extent.steps, split_steps),
      .band = band,
      .last_band = std::max(1, height % band),
      .whole_bands = height / band,
      .steps = extent.steps,
      .split_steps = split_steps,
      .last_steps = (extent.steps - 1) % split_steps + 1,
      .end_row = extent.rows};
}

Schedule group_schedule(const Tiling& tiling, int steps, int most_items) {
  return {.rows = tiling.rows,
          .cluster_columns = tiling.cluster_columns,
          .regions = {{tiling.width, tiling.width}},
          .first_region_items = most_items,
          .split_items = most_items,
          .items = most_items,
          .steps = steps,
          .split_steps = steps,
          .last_steps = steps};
}

std::vector<Estimate> rank_tilings(const Traits& traits, const Workload& work, const Device& device) {
  const int steps = work.extent.steps;
  const int fewest = ceil_div(steps, traits.longest_run);
  std::vector<Estimate> ranked;
  for (Tiling tiling : kTilings) {
    // Promotion leaves no registers for tall or broad tiles.
    if (traits.promotes && (goes_along_rows(tiling) || tiling.width == kBroadWidth)) continue;
    if (traits.branches && (tiling.splits > 1 || tiling.width == kBroadWidth)) continue;
    if (traits.folds && tiling.width != kBroadWidth) continue;
    if (tiling.width % work.extent.grain != 0) continue;
    const int first = std::max(fewest, tiling.splits);
    const int last = tiling.splits == 1 ? first : std::max(first, kMostSplits);
    Estimate best{.name = name_of(tiling), .seconds = INFINITY};
    for (tiling.splits = first; tiling.splits <= last; ++tiling.splits) {
      if (!uses_every_split(steps, tiling.splits)) continue;
      const double seconds = estimate_seconds(traits, tiling, work, device);
      if (seconds < best.seconds) best = {best.name, tiling, seconds};
    }
    if (std::isfinite(best.seconds)) ranked.push_back(std::move(best));
  }
  std::ranges::stable_sort(ranked, {}, &Estimate::seconds);
  return ranked;
}

}  // namespace nb::gpu::linear
