// Grouping: a way to schedule any of the products, so that each run of the input's rows meets another matrix.
//
// The matrices are stacked, one below the other. The input's rows are sorted by group, and each group is cut
// into tiles of rows. Only the device knows how many there are, so it keeps a table with an entry for each.
// A product is launched for the most tiles that there can be, and its blocks look up their work.
//
// A few rows are not worth sorting. Each is then a tile of its own, whose group is read from the caller's
// indices.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backends/cuda/runtime/launch.hpp"
#include "core/linear.hpp"

namespace nb::gpu {

// Up to kTiles tiles of one group. They are walked column by column, so that they share their weights in L2.
struct alignas(16) Band {
  static constexpr int kTiles = 16;

  int group = 0;
  int first_row = 0;
  int end_row = 0;  // 0 in the entries after the last tile's
  int first_tile = 0;
};

// What one block, or one cluster, computes.
struct GroupTile {
  int first_row = 0;
  int rows = 0;          // 0 past the last tile
  int column_tile = 0;   // from the group's first column
  int first_weight = 0;  // the stack's row for that first column

  // The `item`th of all, given the band of its tile of rows, which is item / column_tiles.
  NB_HOST_DEVICE static GroupTile of(unsigned item, const Band& band, unsigned tile_rows, int column_tiles,
                                     int weight_rows) {
    if (band.end_row == 0) return {};
    const unsigned height = ceil_div<unsigned>(band.end_row - band.first_row, tile_rows);
    const unsigned within = item - band.first_tile * column_tiles;
    const auto first = static_cast<int>(band.first_row + within % height * tile_rows);
    const int left = band.end_row - first;
    return {first, left < static_cast<int>(tile_rows) ? left : static_cast<int>(tile_rows),
            static_cast<int>(within / height), band.group * weight_rows};
  }
};

// The caller's indices, [tokens, top]. A slot is one of a token's choices: token * top + k.
struct Choices {
  const void* indices = nullptr;
  int64_t stride = 0;
  int top = 1;
  int groups = 0;
  bool wide = false;  // i64, or else i32

  // -1 for an index out of range.
  NB_HOST_DEVICE int operator[](unsigned slot) const {
    const int64_t at = stride == top ? slot : slot / top * stride + slot % top;
    const int64_t index =
        wide ? static_cast<const int64_t*>(indices)[at] : static_cast<const int32_t*>(indices)[at];
    return index >= 0 && index < groups ? static_cast<int>(index) : -1;
  }
};

struct Groups {
  static constexpr int kUnsorted = 1;  // as `tile_rows`

  const Band* bands = nullptr;  // one for each tile of rows, if they are sorted
  const int* tiles = nullptr;   // how many there are
  Choices choices;              // if they are not
  int input_uses = 1;           // then this many neighbouring rows of the output have one row of the input
  int most_tiles = 0;
  int tile_rows = 0;     // 0 if the product is not grouped
  int weight_rows = 0;   // from one group's matrix to the next
  int column_tiles = 0;  // set by the product
  bool settled = false;  // the table was complete before the previous kernel started

  NB_HOST_DEVICE explicit operator bool() const { return tile_rows != 0; }

  Groups across(int64_t columns, int tile_columns) const {
    Groups cut = *this;
    cut.column_tiles = static_cast<int>(ceil_div(columns, tile_columns));
    return cut;
  }
};

// A product that can run by groups. `args` then has all the sorted rows, and the whole stack for its weight,
// its scales and its bias. Only `out` has the columns of one group.
class GroupablePlan : public DevicePlan<Linear> {
 public:
  using DevicePlan::DevicePlan;

  virtual void run_groups(const LinearArgs& args, const Groups& groups, const Queue& queue,
                          Memory workspace) const = 0;

 private:
  void run(const LinearArgs& args, const Queue& queue, Memory workspace) const final {
    run_groups(args, {}, queue, workspace);
  }
};

// A grouped product as its cost models see it: with the rows dealt out at random.
struct GroupedWork {
  LinearProblem product;  // N is that of one group, and M that of all
  int64_t groups;

  double rows() const { return static_cast<double>(std::max<int64_t>(product.m, 1)); }
  double groups_in_use() const {
    const auto all = static_cast<double>(groups);
    return all * (1 - std::pow(1 - 1 / all, rows()));
  }
  double mean_rows() const { return rows() / groups_in_use(); }
  int64_t tiles(int tile_rows) const {
    if (tile_rows == Groups::kUnsorted) return product.m;
    return std::llround(groups_in_use() * std::max(1.0, mean_rows() / tile_rows + 0.5));
  }

  // Whether this height of tile is worth an estimate, in a kernel whose tiles have `least` to `most` rows.
  bool suits(int tile_rows, int least, int most) const {
    constexpr int kMostUnsorted = 128;
    if (tile_rows == Groups::kUnsorted) return product.m <= kMostUnsorted && !product.input.format;
    return tile_rows <= std::max<double>(4 * mean_rows(), least) &&
           tile_rows >= std::min<double>(mean_rows() / 3, most);
  }

  // A plain product that has as many tiles, each with weights of its own.
  LinearProblem side_by_side(int tile_rows) const {
    LinearProblem plain = product;
    plain.m = tile_rows;
    plain.n *= tiles(tile_rows);
    return plain;
  }
  // The tiles of such a product waste no columns at the end of each group. These do.
  double padding(int tile_columns) const {
    return static_cast<double>(round_up(product.n, tile_columns)) / static_cast<double>(product.n);
  }
};

// One way to run it.
struct GroupedWay {
  std::string name;
  int tile_rows = 0;
  int row_multiple = 1;  // each group must start at one, and may be written up to the next
  double seconds = 0;
  std::function<std::unique_ptr<GroupablePlan>(const Device&)> plan;
};

// Each is given only work that its linear kernel takes with one row.
using GroupedWays = std::vector<GroupedWay>(const GroupedWork& work, const Device& device);
GroupedWays wgmma_ways;
GroupedWays swapped_ways;
GroupedWays nibbles_ways;
GroupedWays sm80_ways;
GroupedWays sm80_int8_ways;

}  // namespace nb::gpu
