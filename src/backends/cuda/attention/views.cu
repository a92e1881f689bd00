#include <cub/block/block_scan.cuh>

#include "backends/cuda/attention/views.hpp"
#include "backends/cuda/ptx/control.cuh"

namespace nb::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

// One block, in which each thread has a run of texts.
__global__ void __launch_bounds__(kThreads)
    texts_kernel(const __grid_constant__ Texts texts, const __grid_constant__ TextTable table, bool packed) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scratch[2];
  const int each = ceil_div(table.count, kThreads);
  const int first = min(static_cast<int>(threadIdx.x) * each, table.count);
  const int end = min(first + each, table.count);
  ptx::follow_previous_grid();

  int begin = 0;
  for (int index = first; packed && index < end; ++index) begin = max(begin, texts.query_end(index));
  Scan(scratch[0]).ExclusiveScan(begin, begin, 0, [](int a, int b) { return max(a, b); });
  int tiles = 0;
  for (int index = first; index < end; ++index) {
    const Text text = packed ? texts.packed(index, begin) : texts.whole(index);
    table.entries[index] = {text, tiles};
    begin += text.queries;
    tiles += ceil_div(text.queries * table.query_rows, table.tile_rows);
  }
  int before = 0;
  Scan(scratch[1]).ExclusiveSum(tiles, before);
  for (int index = first; index < end; ++index) table.entries[index].first_tile += before;
  if (threadIdx.x == kThreads - 1) table.entries[table.count].first_tile = before + tiles;
}

// A warp per row.
__global__ void __launch_bounds__(kThreads)
    bits_kernel(const __grid_constant__ BlockMask mask, const __grid_constant__ BlockBits bits,
                int units_per_block) {
  const int64_t number = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const int lane = static_cast<int>(threadIdx.x % 32);
  ptx::follow_previous_grid();
  if (number >= bits.rows()) return;
  uint32_t* row = bits.row(number);
  for (int word = lane; word < bits.row_words(); word += 32) row[word] = 0;
  __syncwarp();
  for_each_listed(mask, bits, units_per_block, number, lane, 32,
                  [&](uint32_t unit) { atomicOr(row + unit / 32, 1U << unit % 32); });
}

}  // namespace

TextTable TextTable::lay_out(const AttentionArgs& args, int query_rows, int tile_rows, Workspace& workspace) {
  const int count = Texts(args).count();
  const int64_t rows = args.query.sizes[2] * query_rows;
  const int64_t most =
      args.packed_queries ? std::min(rows / tile_rows + count, rows) : count * ceil_div(rows, tile_rows);
  return {workspace.take((count + 1) * int64_t{sizeof(Entry)}).as<Entry>(), count, query_rows, tile_rows,
          static_cast<int>(most)};
}

void TextTable::fill(const AttentionArgs& args, const Queue& queue) const {
  queue.launch(texts_kernel, {.block = kThreads, .overlap = true}, Texts(args), *this,
               args.packed_queries.has_value());
}

BlockBits lay_out_block_bits(const AttentionArgs& args, int unit, Workspace& workspace) {
  if (!args.block_mask) return {};
  BlockBits bits = BlockBits::of(args, unit);
  bits.words = workspace.take(std::max<int64_t>(bits.bytes(), 1)).as<uint32_t>();
  return bits;
}

void fill_block_bits(const AttentionArgs& args, int unit, const BlockBits& bits, const Queue& queue) {
  queue.launch(
      bits_kernel,
      {.grid = static_cast<unsigned>(ceil_div(bits.rows(), kWarps)), .block = kThreads, .overlap = true},
      *args.block_mask, bits, static_cast<int>(args.block_mask->key_block / unit));
}

}  // namespace nb::gpu
