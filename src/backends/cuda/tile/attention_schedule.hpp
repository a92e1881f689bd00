// Which tiles of queries a persistent block takes, and which keys each of them reads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/attention.hpp"

namespace nb::gpu::tile {

// Positions are ints. With this limit on tokens, a position plus or minus a window cannot overflow.
constexpr int kMaxTokens = 1 << 29;

// Unsigned division is much the shorter on a GPU.
NB_HOST_DEVICE inline int divide(uint32_t a, uint32_t b) { return static_cast<int>(a / b); }
NB_HOST_DEVICE inline int remainder(uint32_t a, uint32_t b) { return static_cast<int>(a % b); }

struct KeySpan {
  int begin;
  int end;
};

// What a mask that may only pad says of one batch entry's keys.
struct Padding {
  KeySpan kept;  // everything outside is hidden
  bool holes;    // whether it does more than the rest of this describes
  // With the hidden keys left out there are `length`. The first `gathered` come from anywhere, and the others
  // from `shift` further on.
  int length;
  int gathered;
  int shift;
};

// One head's run of queries, and the blocks of keys that cover all that they see.
struct QueryTile {
  int batch;
  int head;
  int first_query;
  int end_query;  // of its batch entry or its text
  KeySpan kept;   // the batch entry's keys, less padding
  int shift;      // from a query's index to its position
  int first_key;
  int blocks;     // at least 1
  int slot = -1;  // where the result goes, if this is only a part of the tile's keys
  // Where its keys are loaded from. They differ from `batch` and `first_key` only in a dealt tile.
  int key_batch = 0;
  int first_read = 0;
};

// Tiles that a pass has listed. Workers take the first rounds' in a fixed order, and claim the others.
struct Dealt {
  static constexpr int kFixedRounds = 2;
  struct Counts {
    int tiles;
    int claimed;
  };

  QueryTile* tiles = nullptr;
  Counts* counts = nullptr;
};

// The tiles of a last round that would leave workers idle. `workers` share their keys evenly, so each has a
// part of one or two. Worker w leaves its part of tile t in slot w + t, and a later pass merges them.
struct SharedRound {
  int tiles = 0;
  int workers = 0;  // more than `tiles`, or 0

  // `blocks` is a tile's usual length. A worker's share must outweigh its extra start, and the merge.
  static SharedRound of(int64_t tiles, int workers, int64_t blocks, int64_t max_slots) {
    constexpr int kLeastShare = 4;
    constexpr int kLeastSaving = 6;
    tiles %= workers;
    const int64_t sharing = std::min({int64_t{workers}, tiles * blocks / kLeastShare, max_slots - tiles});
    if (sharing <= tiles || blocks - ceil_div(tiles * blocks, sharing) < kLeastSaving) return {};
    return {static_cast<int>(tiles), static_cast<int>(sharing)};
  }

  int slots() const { return tiles + workers; }
  NB_HOST_DEVICE int first_tile(int worker) const { return divide(worker * tiles, workers); }
  NB_HOST_DEVICE int parts_of_worker(int worker) const {
    return worker < workers ? divide((worker + 1) * tiles - 1, workers) - first_tile(worker) + 1 : 0;
  }
  NB_HOST_DEVICE int first_slot(int tile) const { return divide(tile * workers, tiles) + tile; }
  NB_HOST_DEVICE int last_slot(int tile) const { return divide((tile + 1) * workers - 1, tiles) + tile; }

  // The first of a tile's blocks that the workers before this one leave.
  NB_HOST_DEVICE int first_block(int worker, int tile, int blocks) const {
    return divide(std::clamp(worker * tiles - tile * workers, 0, workers) * static_cast<uint32_t>(blocks),
                  workers);
  }
};

enum class BlockOrigin : uint8_t {
  zero,  // blocks start at multiples of their size
  end,   // the last block ends on the last visible key, so that nothing past it is ever read
  page,  // blocks start at multiples of the least page
};

// The two shares of a tile's keys in an ordered audit, which sm90/attention_order.cuh describes.
enum class KeyShare : uint8_t { all, near, far };

// The queries of an ordered audit whose keys are all near. It is a multiple of every tile's.
constexpr int kLeadQueries = 384;
// The keys of a block, in the launches of an audited call that has a positive scale. The launch for its
// sampled rows may take a whole fraction of that.
constexpr int kAuditedBlockKeys = 128;

struct AttentionSchedule {
  int batch;
  int heads;
  int queries;
  int keys;
  int left;
  int right;
  int bottom_right;
  int query_tiles;  // per head
  int tiles;
  int section_tiles;  // 0 where all tiles cost the same
  const int32_t* lengths;
  const Padding* paddings = nullptr;
  // If hidden keys are left out: [batch, keys], where each gathered one came from.
  const int* order = nullptr;
  // If only some heads run: their count, then each one's number across the batch. No round is shared then.
  const int* chosen = nullptr;
  SharedRound shared;
  Dealt dealt;
  KeyShare share = KeyShare::all;
  // If the queries are evenly spaced ones of a longer call: their distance, and what their positions add.
  int query_step = 1;
  int query_offset = 0;

  // `cached_bytes` is how much of K and V should be in use at once.
  static AttentionSchedule of(const AttentionArgs& args, int tile_queries, int64_t cached_bytes) {
    const auto reach = [](int64_t side) {
      return static_cast<int>(side == Visibility::kOpen ? 2 * kMaxTokens
                                                        : std::min<int64_t>(side, 2 * kMaxTokens));
    };
    const auto [batch, heads, queries, dim] = args.query.sizes;
    const int64_t query_tiles = ceil_div(queries, tile_queries);
    const int64_t kv_head_bytes = std::max<int64_t>(args.key.sizes[2] * dim * 4, 1);
    const int64_t section_heads = std::min(
        std::max<int64_t>(cached_bytes / kv_head_bytes, 1) * (heads / args.key.sizes[1]), batch * heads);
    return {.batch = static_cast<int>(batch),
            .heads = static_cast<int>(heads),
            .queries = static_cast<int>(queries),
            .keys = static_cast<int>(args.key.sizes[2]),
            .left = reach(args.visibility.left),
            .right = args.visibility.causal ? 0 : reach(args.visibility.right),
            .bottom_right = args.visibility.align == CausalAlign::bottom_right,
            .query_tiles = static_cast<int>(query_tiles),
            .tiles = static_cast<int>(batch * heads * query_tiles),
            .section_tiles = args.visibility.causal ? static_cast<int>(section_heads * query_tiles) : 0,
            .lengths = args.kv_lengths ? args.kv_lengths->data<const int32_t>() : nullptr};
  }

  // The far share has no tiles in the lead.
  void take_share(KeyShare wanted, int tile_queries) {
    share = wanted;
    if (share != KeyShare::far) return;
    const int section_heads = section_tiles / query_tiles;
    query_tiles -= kLeadQueries / tile_queries;
    tiles = batch * heads * query_tiles;
    section_tiles = section_heads * query_tiles;
  }

  NB_HOST_DEVICE int whole_tiles() const {
    return chosen == nullptr ? tiles - shared.tiles : chosen[0] * query_tiles;
  }
  int workers(int processors) const { return std::min(std::max(tiles, shared.workers), processors); }

  NB_HOST_DEVICE int rounds(int worker, int workers) const {
    const int full = divide(whole_tiles(), workers);
    return full + (index(full, worker, workers) < whole_tiles() ? 1 : shared.parts_of_worker(worker));
  }

  template <int Queries, int Keys, BlockOrigin Origin>
  NB_HOST_DEVICE QueryTile work(int round, int worker, int workers) const {
    const int own = index(round, worker, workers);
    const bool whole = own < whole_tiles();
    const int number = whole ? 0 : shared.first_tile(worker) + round - divide(whole_tiles(), workers);
    QueryTile part = tile<Queries, Keys, Origin>(whole ? own : whole_tiles() + number);
    if (whole) return part;
    const int begin = shared.first_block(worker, number, part.blocks);
    const int end = shared.first_block(worker + 1, number, part.blocks);
    if (begin == end) part.kept = {0, 0};
    part.first_read = part.first_key += begin * Keys;
    part.blocks = std::max(end - begin, 1);
    part.slot = worker + number;
    return part;
  }

  NB_HOST_DEVICE int length(int entry) const {
    return lengths == nullptr ? keys : std::clamp(lengths[entry], 0, keys);
  }

  // From a query's index to its position.
  NB_HOST_DEVICE int shift(int entry) const {
    return query_offset + (bottom_right ? length(entry) - queries : 0);
  }

  // Whether every query sees the first keys, and so any sink among them.
  NB_HOST_DEVICE bool sees_first_keys() const { return left >= keys + queries; }

  // The length with hidden keys left out, and where each then lies in the caller's tensor.
  NB_HOST_DEVICE int closed_length(int entry) const {
    if (order == nullptr) return length(entry);
    return paddings[entry].holes ? 0 : paddings[entry].length;
  }
  NB_HOST_DEVICE int source_key(int entry, int key) const {
    if (order == nullptr) return key;
    return key < paddings[entry].gathered ? order[int64_t{entry} * keys + key] : key + paddings[entry].shift;
  }

  // Empty if begin >= end.
  NB_HOST_DEVICE KeySpan visible(const QueryTile& tile, int query) const {
    const int position = query * query_step + tile.shift;
    return {std::max(position - left, tile.kept.begin), std::min(position + right + 1, tile.kept.end)};
  }

  // A tile's queries alone.
  template <int Queries, bool Shares = false>
  NB_HOST_DEVICE QueryTile place(int index) const {
    Place place = section_tiles == 0 ? Place{divide(index, query_tiles), remainder(index, query_tiles)}
                                     : place_in_section(index);
    // The lead's tiles may be long. So they come first, and go to different workers.
    if (Shares && share == KeyShare::near)
      place = {remainder(index, batch * heads), divide(index, batch * heads)};
    if (chosen != nullptr) place.head = chosen[1 + place.head];
    return queries_from(place.head,
                        place.query_tile * Queries + (Shares && share == KeyShare::far ? kLeadQueries : 0));
  }

  // `head` counts across the batch.
  NB_HOST_DEVICE QueryTile queries_from(int head, int first) const {
    return {.batch = divide(head, heads),
            .head = remainder(head, heads),
            .first_query = first,
            .end_query = queries};
  }

  template <int Queries, int Keys, BlockOrigin Origin>
  NB_HOST_DEVICE QueryTile tile(int index) const {
    // Other blocks are for short calls, which feel every instruction.
    constexpr bool kShares = Keys == kAuditedBlockKeys;
    QueryTile tile = with_keys(place<Queries, kShares>(index), Queries, Keys, Origin);
    if (kShares && share != KeyShare::all) keep_share(tile, Queries, Keys, Origin);
    return tile;
  }

  // Completes a tile of which only the queries are known.
  NB_HOST_DEVICE QueryTile with_keys(QueryTile tile, int tile_queries, int block_keys,
                                     BlockOrigin origin) const {
    tile.kept = {0, length(tile.batch)};
    tile.shift = shift(tile.batch);
    if (paddings != nullptr) {
      const KeySpan kept =
          order == nullptr ? paddings[tile.batch].kept : KeySpan{0, paddings[tile.batch].length};
      tile.kept = {kept.begin, std::min(kept.end, tile.kept.end)};
    }
    tile.key_batch = tile.batch;
    cover(tile, tile_queries, block_keys, origin);
    return tile;
  }

  // Gives a tile the blocks that hold all that its queries see.
  NB_HOST_DEVICE void cover(QueryTile& tile, int tile_queries, int block_keys, BlockOrigin origin) const {
    const int end = end_of_keys(tile, tile_queries);
    int begin = std::min(visible(tile, tile.first_query).begin, std::max(end - 1, 0));
    if (origin != BlockOrigin::end)
      begin -= remainder(begin, origin == BlockOrigin::zero ? block_keys : Paging::kLeastPage);
    tile.blocks = std::max(divide(end - begin + block_keys - 1, block_keys), 1);
    tile.first_read = tile.first_key = origin == BlockOrigin::end ? end - tile.blocks * block_keys : begin;
  }

  // Workers take tiles in rounds, and every other round in reverse, which evens out a steady slope
  // in their cost.
  NB_HOST_DEVICE static int index(int round, int worker, int workers) {
    return round * workers + (round % 2 == 0 ? worker : workers - 1 - worker);
  }

 private:
  struct Place {
    int head;  // counted across the batch
    int query_tile;
  };

  NB_HOST_DEVICE int end_of_keys(const QueryTile& tile, int tile_queries) const {
    return std::max(visible(tile, std::min(tile.first_query + tile_queries, tile.end_query) - 1).end, 0);
  }

  // The near keys are the first block, and as few blocks back from the end as leave the far keys in whole
  // blocks that come after no query's own keys. The first block is weighed as if it lay just before those.
  NB_HOST_DEVICE void keep_share(QueryTile& tile, int tile_queries, int block_keys,
                                 BlockOrigin origin) const {
    const int end = end_of_keys(tile, tile_queries);
    const int past = divide(std::max(visible(tile, tile.first_query).end, 0), block_keys) * block_keys;
    const int near_blocks = std::max(divide(end - past + block_keys - 1, block_keys), 1);
    const int split = end - near_blocks * block_keys;
    const bool all_near = tile.first_query < kLeadQueries || split < 2 * block_keys;
    if (share == KeyShare::far) {
      tile.kept = all_near ? KeySpan{0, 0} : KeySpan{sees_first_keys() ? block_keys : 0, split};
      cover(tile, tile_queries, block_keys, origin);
    } else if (!all_near && sees_first_keys()) {
      tile.first_key = split - block_keys;
      tile.first_read = 0;
      tile.blocks = near_blocks + 1;
    } else if (!all_near) {
      tile.kept.begin = split;
      cover(tile, tile_queries, block_keys, origin);
    }
  }

  // Causal tiles run in sections of heads whose K and V fit in L2, sorted by cost within each. The
  // direction alternates, so that cost never jumps, and the last section ends on its cheapest tiles.
  NB_HOST_DEVICE Place place_in_section(int index) const {
    const int section = divide(index, section_tiles);
    const int first = section * section_tiles;
    const int section_heads = divide(std::min(section_tiles, tiles - first), query_tiles);
    const int step = divide(index - first, section_heads);
    const bool falling = (divide(tiles - 1, section_tiles) - section) % 2 == 0;
    return {divide(first, query_tiles) + remainder(index - first, section_heads),
            falling ? query_tiles - 1 - step : step};
  }
};

}  // namespace nb::gpu::tile
