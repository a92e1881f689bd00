// How a block of a grouped product reads the table. See groups.hpp.
#pragma once

#include "backends/cuda/linear/groups.hpp"
#include "backends/cuda/ptx/control.cuh"

namespace nb::gpu {

// Comes before any reading of the table.
__device__ inline void wait_for_table(const Groups& groups) {
  if (!groups.settled) ptx::wait_for_previous_grid();
}

__device__ inline GroupTile find_tile(const Groups& groups, unsigned item) {
  const int4 band = __ldcg(reinterpret_cast<const int4*>(groups.bands) + item / groups.column_tiles);
  return GroupTile::of(item, {band.x, band.y, band.z, band.w}, groups.tile_rows, groups.column_tiles,
                       groups.weight_rows);
}

}  // namespace nb::gpu
