// The Hopper attention kernels' schedule and swizzle, run on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "backends/cuda/tile/attention_schedule.hpp"
#include "backends/cuda/tile/swizzle.hpp"

namespace nb::gpu::tile {
namespace {

constexpr int kQueries = 128;
constexpr int kKeys = 96;
constexpr int64_t kCache = 16 << 20;

AttentionArgs call(int64_t batch, int64_t heads, int64_t kv_heads, int64_t queries, int64_t keys,
                   Visibility visibility = {}) {
  return {.query = TensorView::dense({}, DType::bf16, {batch, heads, queries, 128}),
          .key = TensorView::dense({}, DType::bf16, {batch, kv_heads, keys, 128}),
          .visibility = visibility};
}

std::vector<QueryTile> tiles_of(const AttentionSchedule& schedule, int worker, int workers) {
  std::vector<QueryTile> tiles;
  tiles.reserve(schedule.rounds(worker, workers));
  for (int round = 0; round < schedule.rounds(worker, workers); ++round)
    tiles.push_back(schedule.work<kQueries, kKeys, BlockOrigin::end>(round, worker, workers));
  return tiles;
}

TEST(AttentionSchedule, RunsEachTileOnce) {
  for (const bool causal : {false, true}) {
    for (const int workers : {1, 7, 132}) {
      const auto schedule =
          AttentionSchedule::of(call(3, 10, 5, 1000, 9000, {.causal = causal}), kQueries, kCache);
      std::set<std::tuple<int, int, int>> seen;
      for (int worker = 0; worker < workers; ++worker) {
        for (const QueryTile& tile : tiles_of(schedule, worker, workers)) {
          EXPECT_TRUE(tile.batch < 3 && tile.head < 10 && tile.first_query < 1000);
          EXPECT_TRUE(seen.emplace(tile.batch, tile.head, tile.first_query).second);
        }
      }
      EXPECT_EQ(seen.size(), 3 * 10 * 8);
    }
  }
}

// Adds one for each key that a query weighs in this tile.
void count_weighed(const AttentionSchedule& schedule, const QueryTile& tile, int query,
                   std::vector<int>& counts) {
  const KeySpan seen = schedule.visible(tile, query);
  const int end = std::min(seen.end, tile.first_key + tile.blocks * kAuditedBlockKeys);
  for (int key = std::max(seen.begin, tile.first_key); key < end; ++key)
    ++counts.at(key < tile.first_key + kAuditedBlockKeys ? key - tile.first_key + tile.first_read : key);
}

template <int Queries>
void expect_split(int queries, int keys, Visibility visibility) {
  const auto whole = AttentionSchedule::of(call(1, 1, 1, queries, keys, visibility), Queries, kCache);
  auto near = whole;
  auto far = whole;
  near.take_share(KeyShare::near, Queries);
  far.take_share(KeyShare::far, Queries);
  const auto by_query = []<BlockOrigin Origin>(const AttentionSchedule& schedule) {
    std::map<int, QueryTile> tiles;
    for (int index = 0; index < schedule.tiles; ++index) {
      const QueryTile tile = schedule.tile<Queries, kAuditedBlockKeys, Origin>(index);
      tiles[tile.first_query] = tile;
    }
    return tiles;
  };
  const auto near_tiles = by_query.template operator()<BlockOrigin::end>(near);
  auto far_tiles = by_query.template operator()<BlockOrigin::zero>(far);
  int far_blocks = 0;
  for (int index = 0; index < whole.tiles; ++index) {
    const QueryTile all = whole.tile<Queries, kAuditedBlockKeys, BlockOrigin::end>(index);
    const QueryTile exact = near_tiles.at(all.first_query);
    const QueryTile narrow = far_tiles[all.first_query];
    if (narrow.kept.end > 0) {
      far_blocks += narrow.blocks;
      EXPECT_GE(all.first_query, kLeadQueries);
      EXPECT_LE(narrow.first_key + narrow.blocks * kAuditedBlockKeys,
                whole.visible(all, all.first_query).end);
      EXPECT_LE(exact.blocks, 4);
    }
    for (int query = all.first_query; query < std::min(all.first_query + Queries, queries); query += 21) {
      std::vector<int> expected(keys);
      std::vector<int> found(keys);
      count_weighed(whole, all, query, expected);
      count_weighed(near, exact, query, found);
      count_weighed(far, narrow, query, found);
      ASSERT_EQ(found, expected) << query;
    }
  }
  EXPECT_GT(far_blocks, 0);
}

TEST(AttentionSchedule, SplitsKeysIntoNearOnesAndWholeEarlierBlocks) {
  constexpr CausalAlign kEnd = CausalAlign::bottom_right;
  for (const Visibility& seen :
       {Visibility{.causal = true}, Visibility{true, kEnd}, Visibility{true, kEnd, 700},
        Visibility{.left = 90, .right = 300}, Visibility{.right = 5}}) {
    for (const auto& [queries, keys] : {std::pair{1536, 1536}, {1001, 2000}, {2000, 1003}}) {
      expect_split<128>(queries, keys, seen);
      expect_split<192>(queries, keys, seen);
    }
  }
}

TEST(AttentionSchedule, SharesCausalWorkEvenly) {
  constexpr int kWorkers = 132;
  const auto schedule = AttentionSchedule::of(call(2, 32, 8, 8192, 8192, {.causal = true}), kQueries, kCache);
  std::vector<int> blocks(kWorkers);
  for (int worker = 0; worker < kWorkers; ++worker) {
    for (const QueryTile& tile : tiles_of(schedule, worker, kWorkers)) blocks[worker] += tile.blocks;
  }
  EXPECT_LT(std::ranges::max(blocks), 1.02 * std::ranges::min(blocks));
}

// Each tile's slots, in order, must hold each of its blocks once. Returns the busiest worker's blocks.
int expect_shared_cover(int heads, int keys, int32_t length) {
  constexpr int kProcessors = 132;
  AttentionArgs args = call(1, heads, heads, kQueries, keys);
  args.kv_lengths = TensorView::dense({&length}, DType::i32, {1});
  auto schedule = AttentionSchedule::of(args, kQueries, kCache);
  schedule.shared = SharedRound::of(heads, kProcessors, ceil_div(keys, kKeys), 1000);
  const int workers = schedule.workers(kProcessors);
  std::map<int, QueryTile> slots;
  int whole_tiles = 0;
  int busiest = 0;
  for (int worker = 0; worker < workers; ++worker) {
    int blocks = 0;
    for (const QueryTile& tile : tiles_of(schedule, worker, workers)) {
      blocks += tile.blocks;
      whole_tiles += tile.slot < 0 ? 1 : 0;
      EXPECT_TRUE(tile.slot < 0 ||
                  (tile.slot < schedule.shared.slots() && slots.emplace(tile.slot, tile).second));
    }
    busiest = std::max(busiest, blocks);
  }
  EXPECT_EQ(whole_tiles, schedule.whole_tiles());
  for (int number = 0; number < schedule.shared.tiles; ++number) {
    const QueryTile whole = schedule.tile<kQueries, kKeys, BlockOrigin::end>(whole_tiles + number);
    int key = whole.first_key;
    for (int slot = schedule.shared.first_slot(number); slot <= schedule.shared.last_slot(number); ++slot) {
      const QueryTile part = slots.at(slot);
      slots.erase(slot);
      EXPECT_TRUE(part.head == whole.head && part.first_key == key && key + part.blocks * kKeys <= length);
      if (part.kept.begin < part.kept.end) key += part.blocks * kKeys;
    }
    EXPECT_EQ(key, length);
  }
  EXPECT_TRUE(slots.empty());
  return busiest;
}

TEST(AttentionSchedule, SharesTheKeysOfALastRound) {
  for (int heads = 1; heads < 400; ++heads) {
    for (const int32_t length : {1, 500, 9000}) expect_shared_cover(heads, 9000, length);
  }
  EXPECT_EQ(expect_shared_cover(132 + 66, 100 * kKeys, 100 * kKeys), 150);
  EXPECT_EQ(expect_shared_cover(1, 1320 * kKeys, 1320 * kKeys), 10);
  EXPECT_EQ(expect_shared_cover(132 + 66, 4 * kKeys, 4 * kKeys), 8) << "too short to be worth sharing";
}

// The definition in core/attention.hpp.
bool sees(const Visibility& visibility, int queries, int length, int query, int key) {
  const int position = query + (visibility.align == CausalAlign::bottom_right ? length - queries : 0);
  return key >= 0 && key < length && (!visibility.causal || key <= position) &&
         (visibility.left == Visibility::kOpen || key >= position - visibility.left) &&
         (visibility.right == Visibility::kOpen || key <= position + visibility.right);
}

template <BlockOrigin Origin>
void expect_exact_cover(const Visibility& visibility, int32_t length, const Padding* padding) {
  constexpr int kAllQueries = 300;
  constexpr int kAllKeys = 500;
  AttentionArgs args = call(1, 1, 1, kAllQueries, kAllKeys, visibility);
  args.kv_lengths = TensorView::dense({&length}, DType::i32, {1});
  auto schedule = AttentionSchedule::of(args, kQueries, kCache);
  schedule.paddings = padding;
  const int clamped = std::clamp(length, 0, kAllKeys);
  for (int index = 0; index < schedule.tiles; ++index) {
    const QueryTile tile = schedule.tile<kQueries, kKeys, Origin>(index);
    const int end = tile.first_key + tile.blocks * kKeys;
    ASSERT_GE(tile.blocks, 1);
    if (Origin == BlockOrigin::end) {
      ASSERT_LE(end, clamped) << "keys past the length may be NaN";
    } else {
      ASSERT_TRUE(tile.first_key >= 0 && tile.first_key % kKeys == 0 && end - kKeys < std::max(clamped, 1));
    }
    for (int query = tile.first_query; query < std::min(tile.first_query + kQueries, kAllQueries); ++query) {
      const KeySpan span = schedule.visible(tile, query);
      for (int key = -kKeys; key < kAllKeys + kKeys; ++key) {
        const bool kept = padding == nullptr || (key >= padding->kept.begin && key < padding->kept.end);
        ASSERT_EQ(key >= std::max(span.begin, tile.first_key) && key < std::min(span.end, end),
                  kept && sees(visibility, kAllQueries, clamped, query, key))
            << "query " << query << ", key " << key << ", length " << length;
      }
    }
  }
}

TEST(AttentionSchedule, CoversExactlyTheVisibleKeys) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  const Padding left_padded{{130, 480}, false};
  const Padding all_padding{{500, 0}, false};
  for (const CausalAlign align : {CausalAlign::top_left, CausalAlign::bottom_right}) {
    for (const Visibility& visibility :
         {Visibility{false, align}, Visibility{true, align}, Visibility{true, align, 40, 9},
          Visibility{false, align, 0, 0}, Visibility{false, align, kHuge, kHuge}}) {
      for (const int32_t length : {-5, 0, 1, 96, 333, 900}) {
        expect_exact_cover<BlockOrigin::zero>(visibility, length, nullptr);
        for (const Padding* padding : {static_cast<const Padding*>(nullptr), &left_padded, &all_padding}) {
          expect_exact_cover<BlockOrigin::end>(visibility, length, padding);
        }
      }
    }
  }
}

TEST(Swizzle, MovesChunksByTheirRow) {
  EXPECT_EQ(swizzled<128>(0, 21), 21);
  EXPECT_EQ(swizzled<128>(3, 16), 3 * 128 + 32);
  EXPECT_EQ(swizzled<128>(15, 0), 15 * 128 + 112);
  EXPECT_EQ(swizzled<64>(1, 16), 64 + 16);
  EXPECT_EQ(swizzled<64>(6, 0), 6 * 64 + 48);
}

}  // namespace
}  // namespace nb::gpu::tile
