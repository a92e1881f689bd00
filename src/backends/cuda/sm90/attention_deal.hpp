// Packed texts, pages and block masks make tiles whose lengths are known on the device alone. So a pass lists
// them, and the main loop's blocks claim them from that list as they come free. The last few hundred are
// sorted from the longest down, so that all blocks end together. The others keep their order, in which
// neighbours share keys.
#pragma once

#include "backends/cuda/attention/views.hpp"
#include "backends/cuda/tile/attention_schedule.hpp"

namespace nb::gpu::sm90 {

inline bool is_dealt(const AttentionProblem& problem) {
  return problem.packed || problem.page > 0 || problem.query_block > 0;
}

// That pass's memory, all empty for any other call.
struct Deal {
  tile::Dealt dealt;
  TextTable texts;
  BlockBits blocks;
  // For 8-bit recipes under a block mask: a row for each KV head, of the blocks that any of its queries sees.
  BlockBits used;
  const int* chosen = nullptr;  // the heads that have tiles, as in AttentionSchedule; null for all
  int tile_queries = 0;
  int block_keys = 0;
  int most_tiles = 0;

  static Deal lay_out(const AttentionArgs& args, int tile_queries, int block_keys, Workspace& workspace);
  // For a call whose blocks and heads another pass chooses. Its tiles and blocks are those of the bits.
  static Deal of_bits(const AttentionArgs& args, const BlockBits& bits, const int* chosen,
                      Workspace& workspace);

  // Before a main loop of `workers` blocks.
  void prepare(const AttentionArgs& args, const Queue& queue, int workers) const;
};

}  // namespace nb::gpu::sm90
