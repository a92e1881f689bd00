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
  int longest_run = 1 << 30;  // the steps that one sum may take
};

struct Extent {
  int rows = 0;
  int columns = 0;
  int steps = 0;
};

struct Tiling {
  int rows = kMaxRows;
  int width = kMaxWidth;
  int teams = 1;
  int cluster_rows = 1;
  int cluster_columns = 1;
  int splits = 1;
};

// `clusters` is how many run at once.
Schedule make_schedule(const Traits& traits, const Tiling& tiling, const Extent& extent, int clusters);

struct Workload {
  Extent extent;
  int output_bytes = 2;  // per element
  bool activation = false;
  bool staged = false;  // the output needs the second stage even without splits
};

struct Estimate {
  std::string name;
  Tiling tiling;
  double seconds = 0;
};

double estimate_seconds(const Traits& traits, const Tiling& tiling, const Workload& work,
                        const Device& device);

// Fastest first.
std::vector<Estimate> rank_tilings(const Traits& traits, const Workload& work, const Device& device);

}  // namespace nb::gpu::linear
