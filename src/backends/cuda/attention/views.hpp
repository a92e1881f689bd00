// The passes that turn a call's bounds and lists of blocks into tables that its main loop can trust.
#pragma once

#include "backends/cuda/runtime/launch.hpp"
#include "core/attention_views.hpp"

namespace nb::gpu {

// A call's texts, each cut into tiles of `tile_rows` rows, where a query has `query_rows`.
struct TextTable {
  struct Entry {
    Text text;
    int first_tile;
  };

  Entry* entries = nullptr;  // one more than the texts, whose first_tile is the number of tiles
  int count = 0;
  int query_rows = 1;
  int tile_rows = 1;
  int most_tiles = 0;

  static TextTable lay_out(const AttentionArgs& args, int query_rows, int tile_rows, Workspace& workspace);
  void fill(const AttentionArgs& args, const Queue& queue) const;

  NB_HOST_DEVICE int tiles() const { return entries[count].first_tile; }

  // The text that holds a tile below tiles().
  NB_HOST_DEVICE const Entry& holder(int tile) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (entries[middle].first_tile <= tile ? low : high) = middle;
    }
    return entries[low];
  }
};

// With a bit for each `unit` keys, which must divide the mask's blocks. Empty for a call that has no mask.
BlockBits lay_out_block_bits(const AttentionArgs& args, int unit, Workspace& workspace);
void fill_block_bits(const AttentionArgs& args, int unit, const BlockBits& bits, const Queue& queue);

}  // namespace nb::gpu
