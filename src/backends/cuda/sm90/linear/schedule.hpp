// Which block computes which tile of a product, and in what order.
#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"

namespace nb::gpu::linear {

constexpr int kStepBytes = 128;  // of each row, per step along K
constexpr int kChunk = 64;       // tile widths are multiples of this
constexpr int kMaxRows = 128;
constexpr int kMaxWidth = 256;  // of what the epilogue takes at once
constexpr int kBroadWidth = kMaxWidth + kChunk;

// Division by one multiplication.
class Divisor {
 public:
  constexpr Divisor(int value = 1) : value_(value), magic_((uint64_t{1} << 63) / value + 1) {}

  NB_HOST_DEVICE int value() const { return value_; }
  NB_HOST_DEVICE int quotient(int number) const {
    return static_cast<int>(static_cast<unsigned __int128>(2U * number) * magic_ >> 64);
  }

 private:
  int value_;
  uint64_t magic_;
};

// The columns of a gated product are chunks of the weight and of the up weight in turn.
struct WeightRow {
  int row;
  bool up;
};
NB_HOST_DEVICE inline WeightRow weight_row(unsigned column, bool gated) {
  if (!gated) return {static_cast<int>(column), false};
  return {static_cast<int>(column / (2 * kChunk) * kChunk + column % kChunk), column / kChunk % 2 != 0};
}

// All that a main loop needs to know of its tile.
struct Span {
  int width;
  int steps;
};

struct Tile {
  int row;
  int column;
  int width;
  int region;
  int split;
  int first_step;
  int steps;
  int end_row;       // the rows from here on belong to another group, or to none
  int first_weight;  // the weight's row for column 0
};

// An item is one tile for each block of a cluster. Clusters take items in turn. The columns fall in
// two regions, the second of narrower tiles, which fill the last wave. A region is walked in bands
// of rows, column by column, so that the tiles in flight share their operands in L2.
struct Schedule {
  struct Region {
    int width = kChunk;
    int slice = kChunk;  // of the width, that one block fetches
    int first_column = 0;
    Divisor band_items;
  };

  int rows = kMaxRows;  // of a tile
  int cluster_rows = 1;
  int cluster_columns = 1;
  Region regions[2];
  int first_region_items = 0;  // per split
  Divisor split_items;
  int items = 0;
  Divisor band;       // in rows of clusters
  Divisor last_band;  // the band that is left after `whole_bands`
  int whole_bands = 0;
  int steps = 0;
  int split_steps = 0;
  int last_steps = 0;  // of the last split
  int end_row = 0;

  NB_HOST_DEVICE int cluster_size() const { return cluster_rows * cluster_columns; }

  NB_HOST_DEVICE Span span(int item) const {
    const int last_split = items - split_items.value();  // only a product without splits has two regions
    const bool narrow = last_split == 0 && item >= first_region_items;
    return {narrow ? regions[1].width : regions[0].width, item < last_split ? split_steps : last_steps};
  }

  // `down` and `across` place the block in its cluster.
  NB_HOST_DEVICE Tile tile(int item, int down, int across) const {
    const int split = split_items.quotient(item);
    item -= split * split_items.value();
    const int index = item < first_region_items ? 0 : 1;
    item -= index * first_region_items;
    const Region& region = regions[index];
    const int bands = region.band_items.quotient(item);
    item -= bands * region.band_items.value();
    const Divisor& height = bands < whole_bands ? band : last_band;
    const int column = height.quotient(item);
    const int row = bands * band.value() + item - column * height.value();
    const int first_step = split * split_steps;
    return {.row = (row * cluster_rows + down) * rows,
            .column = region.first_column + (column * cluster_columns + across) * region.width,
            .width = region.width,
            .region = index,
            .split = split,
            .first_step = first_step,
            .steps = steps - first_step < split_steps ? last_steps : split_steps,
            .end_row = end_row,
            .first_weight = 0};
  }
};

}  // namespace nb::gpu::linear
