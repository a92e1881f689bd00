#include <cub/block/block_radix_sort.cuh>

#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm90/attention_deal.hpp"

namespace nb::gpu::sm90 {
namespace {

constexpr int kThreads = 512;

struct DealParams {
  Deal deal;
  tile::AttentionSchedule schedule;
  bool packed;
  bool paged;
  bool exact;
  int group;
  int workers;
  int listing_blocks;  // those of the grid that list tiles; each of the others has a row of `used`
};

// Under a block mask the main loop reads the listed blocks, and weighs them as if they were neighbours that
// end where the last one does. No other can hide a key.
__device__ inline void keep_listed_blocks(const DealParams& params, tile::QueryTile& tile) {
  const BlockBits& bits = params.deal.blocks;
  const uint32_t* row = bits.row(bits.row_number(tile.batch, tile.head, tile.first_query));
  int count = 0;
  int last = 0;
  for (int first = 0; first < tile.blocks; first += 32) {
    const uint32_t word = row[first / 32] & ~0U >> max(first + 32 - tile.blocks, 0);
    count += __popc(word);
    if (word != 0) last = first + 31 - __clz(static_cast<int>(word));
  }
  const int keys = params.deal.block_keys;
  tile.blocks = max(count, 1);
  tile.first_key = (last + 1 - tile.blocks) * keys;
  tile.first_read = bits.next(row, 0) * keys;
  if (count > 0) return;
  tile.kept = {0, 0};
  tile.first_read = params.exact ? -keys : 0;  // the TMA unit's zeros, or a block that has been packed
}

// Within a text, heads vary slowest, and the last queries come first.
__device__ inline tile::QueryTile tile_at(const DealParams& params, int index) {
  const tile::AttentionSchedule& schedule = params.schedule;
  const Deal& deal = params.deal;
  if (const int each = deal.blocks.query_blocks; deal.chosen != nullptr)
    index = deal.chosen[1 + index / each] * each + index % each;
  const auto& [text, first_tile] = deal.texts.holder(index / schedule.heads);
  const int tiles = ceil_div(text.queries, deal.tile_queries);
  const int within = index - first_tile * schedule.heads;
  const int end = text.first_query + text.queries;
  tile::QueryTile tile{.batch = params.packed ? 0 : text.entry,
                       .head = within / tiles,
                       .first_query = text.first_query + (tiles - 1 - within % tiles) * deal.tile_queries,
                       .end_query = end,
                       .kept = {0, text.keys},
                       .shift = schedule.bottom_right != 0 ? text.keys - end : -text.first_query,
                       .key_batch = params.packed && !params.paged ? text.first_key : text.entry};
  if (deal.blocks.words != nullptr) {
    schedule.cover(tile, deal.tile_queries, deal.block_keys, tile::BlockOrigin::zero);
    keep_listed_blocks(params, tile);
  } else {
    schedule.cover(tile, deal.tile_queries, deal.block_keys,
                   params.paged ? tile::BlockOrigin::page : tile::BlockOrigin::end);
    if (text.keys == 0) tile.first_read = -deal.block_keys;
  }
  return tile;
}

__device__ inline void join_rows(const DealParams& params, int number) {
  const BlockBits& bits = params.deal.blocks;
  const BlockBits& used = params.deal.used;
  uint32_t* joined = used.row(number);
  const uint32_t* rows =
      bits.row(bits.row_number(number / used.heads, number % used.heads * params.group, 0));
  const int64_t count = int64_t{bits.heads == 1 ? 1 : params.group} * bits.query_blocks;
  for (int word = static_cast<int>(threadIdx.x / 32); word < bits.row_words(); word += kThreads / 32) {
    uint32_t any = 0;
    for (int64_t row = threadIdx.x % 32; row < count; row += 32) any |= rows[row * bits.row_words() + word];
    any = __reduce_or_sync(~0U, any);
    if (threadIdx.x % 32 == 0) joined[word] = any;
  }
}

// A thread per tile, counted back from the last.
__global__ void __launch_bounds__(kThreads) deal_kernel(const __grid_constant__ DealParams params) {
  constexpr int kLengthBits = 12;
  using Sort = cub::BlockRadixSort<uint16_t, kThreads, 1, uint16_t>;
  __shared__ Sort::TempStorage sorting;
  __shared__ int ranks[kThreads];
  const int block = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  ptx::follow_previous_grid();
  if (block >= params.listing_blocks) return join_rows(params, block - params.listing_blocks);
  const tile::Dealt& dealt = params.deal.dealt;
  const int count = params.deal.chosen != nullptr ? *params.deal.chosen * params.deal.blocks.query_blocks
                                                  : params.deal.texts.tiles() * params.schedule.heads;
  int index = count - (block + 1) * kThreads + thread;
  const bool exists = index >= 0;
  const tile::QueryTile tile = exists ? tile_at(params, index) : tile::QueryTile{};
  if (block == 0) {
    if (thread == 0) *dealt.counts = {count, tile::Dealt::kFixedRounds * params.workers};
    uint16_t length[] = {static_cast<uint16_t>(exists ? min(tile.blocks + 1, (1 << kLengthBits) - 1) : 0)};
    uint16_t owner[] = {static_cast<uint16_t>(thread)};
    Sort(sorting).SortDescending(length, owner, 0, kLengthBits);
    ranks[owner[0]] = thread;
    __syncthreads();
    index = max(count - kThreads, 0) + ranks[thread];
  }
  if (exists) dealt.tiles[index] = tile;
}

Deal lay_out_tiles(const AttentionArgs& args, const BlockBits& bits, int tile_queries, int block_keys,
                   Workspace& workspace) {
  Deal deal{.texts = TextTable::lay_out(args, 1, tile_queries, workspace),
            .blocks = bits,
            .tile_queries = tile_queries,
            .block_keys = block_keys};
  deal.most_tiles = static_cast<int>(deal.texts.most_tiles * args.query.sizes[1]);
  deal.dealt = {workspace.take(deal.most_tiles * int64_t{sizeof(tile::QueryTile)}).as<tile::QueryTile>(),
                workspace.take(sizeof(tile::Dealt::Counts)).as<tile::Dealt::Counts>()};
  return deal;
}

}  // namespace

Deal Deal::of_bits(const AttentionArgs& args, const BlockBits& bits, const int* chosen,
                   Workspace& workspace) {
  Deal deal = lay_out_tiles(args, bits, bits.query_block, bits.query_block, workspace);
  deal.chosen = chosen;
  return deal;
}

Deal Deal::lay_out(const AttentionArgs& args, int tile_queries, int block_keys, Workspace& workspace) {
  if (!args.packed_queries && !args.paging && !args.block_mask) return {};
  Deal deal = lay_out_tiles(args, lay_out_block_bits(args, block_keys, workspace), tile_queries, block_keys,
                            workspace);
  if (!args.block_mask || args.recipe == Recipe::exact) return deal;
  deal.used = deal.blocks;
  deal.used.heads = static_cast<int>(std::min<int64_t>(deal.blocks.heads, args.key.sizes[1]));
  deal.used.query_blocks = 1;
  deal.used.words = workspace.take(deal.used.bytes()).as<uint32_t>();
  return deal;
}

void Deal::prepare(const AttentionArgs& args, const Queue& queue, int workers) const {
  if (most_tiles == 0) return;
  texts.fill(args, queue);
  if (args.block_mask) fill_block_bits(args, block_keys, blocks, queue);
  const int listing_blocks = ceil_div(most_tiles, kThreads);
  queue.launch(
      deal_kernel,
      {.grid = static_cast<unsigned>(listing_blocks + used.rows()), .block = kThreads, .overlap = true},
      {.deal = *this,
       .schedule = tile::AttentionSchedule::of(args, tile_queries, 0),
       .packed = args.packed_queries.has_value(),
       .paged = args.paging.has_value(),
       .exact = args.recipe == Recipe::exact,
       .group = static_cast<int>(args.query.sizes[1] / args.key.sizes[1]),
       .workers = std::min(workers, most_tiles),
       .listing_blocks = listing_blocks});
}

}  // namespace nb::gpu::sm90
