// The ways to cut a product into tiles, and what each costs.
#pragma once

#include <string>
#include <vector>

#include "backends/cuda/sm90/linear/schedule.hpp"
#include "core/device.hpp"

namespace nb::gpu::linear {

// What limits one of the product's kernels.
struct Traits {
  bool promotes = false;      // adds each step's sum in registers
  bool folds = false;         // takes an MX input as it is stored
  bool branches = false;      // adds a low-rank branch, so K is whole
  int longest_run = 1 << 30;  // the steps that one sum may take
};

struct Extent {
  int rows = 0;
  int columns = 0;  // of sums
  int steps = 0;
  int grain = kChunk;  // divides every tile's width
};

struct Tiling {
  int rows = kMaxRows;
  int width = kMaxWidth;
  int teams = 1;
  int cluster_rows = 1;
  int cluster_columns = 1;
  int splits = 1;
};

// Every split but the last takes the same number of steps, which may leave none for that one.
constexpr bool uses_every_split(int64_t steps, int splits) {
  return ceil_div(steps, ceil_div(steps, splits)) == splits;
}

// `clusters` is how many run at once. The schedule may turn the cluster on its side.
Schedule make_schedule(const Tiling& planned, const Extent& extent, int clusters);

// For a grouped product, whose table gives the tiles' places.
Schedule group_schedule(const Tiling& tiling, int steps, int most_items);

struct Workload {
  Extent extent;
  int output_bytes = 2;        // per element
  bool slow_epilogue = false;  // an activation or a residual
  bool staged = false;         // the output needs the second stage even without splits
};

struct Estimate {
  std::string name;
  Tiling tiling;
  double seconds = 0;
};

// Fastest first.
std::vector<Estimate> rank_tilings(const Traits& traits, const Workload& work, const Device& device);

}  // namespace nb::gpu::linear
