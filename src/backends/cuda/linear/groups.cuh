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

// The same where the rows are not sorted. Tiles with no rows may then lie anywhere.
__device__ inline GroupTile find_slot(const Groups& groups, unsigned item) {
  const unsigned slot = item / groups.column_tiles;
  const int group = groups.choices[slot];
  if (group < 0) return {};
  return {static_cast<int>(slot), 1, static_cast<int>(item % groups.column_tiles),
          group * groups.weight_rows};
}

}  // namespace nb::gpu
