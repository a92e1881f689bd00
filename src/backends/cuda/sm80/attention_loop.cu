// softmax(Q K^T) V on mma.sync, with every option, at any alignment and any head size up to 256.
//
// Tile: up to 128 rows of one KV head (see attention_params.hpp) by 16 to 64 keys. With many rows, four
// warps take 32 each (16 at dim 256). With few, as in decoding, the warps divide each tile's keys and join
// their results at the end. Queries stay in shared memory; keys and values pass through a ring of stages,
// filled by cp.async, with one barrier per tile.
//
// Lengths, causality, windows and the outline of a mask all become one range of keys per row. A block
// visits only the union of its rows' ranges, which the splits share evenly, and reads the mask itself only
// if some row's has holes or biases. Keys and values past that union are replaced by zeros, never read.
// Tiles that every row sees whole, as most do, take a loop with none of these tests.
//
// Each warp copies a run of a tile's keys, which never crosses a page. A block mask has a bit for each tile.
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm80/attention_warp.cuh"
#include "backends/cuda/tile/row_copy.cuh"

namespace nb::gpu::sm80 {
namespace {

struct BlockPlace {
  Text text;
  int split;
  int splits;
  int batch;  // of the query tensor
  int kv_head;
  int first_row;
  int rows;  // that exist; none in a block that packed texts leave over

  // The last rows come first: under a causal mask they have the most to do.
  __device__ static BlockPlace of(const AttentionParams& p) {
    const unsigned whole = min(blockIdx.x, static_cast<unsigned>(p.split.whole_heads * p.row_tiles));
    const unsigned number = whole + (blockIdx.x - whole) / p.split.splits;
    const unsigned head = number / p.row_tiles;
    int tile = p.row_tiles - 1 - static_cast<int>(number % p.row_tiles);
    BlockPlace place{.split = static_cast<int>((blockIdx.x - whole) % p.split.splits),
                     .splits = head < p.split.whole_heads ? 1 : p.split.splits,
                     .batch = static_cast<int>(head / p.kv_heads),
                     .kv_head = static_cast<int>(head % p.kv_heads)};
    if (p.texts.entries == nullptr) {
      place.text = {place.batch, 0, p.queries, 0, p.length(place.batch)};
    } else if (tile < p.texts.tiles()) {
      const TextTable::Entry& holder = p.texts.holder(tile);
      place.text = holder.text;
      tile -= holder.first_tile;
    }
    place.first_row = tile * p.tile_rows;
    place.rows = min(p.tile_rows, place.text.queries * p.group - place.first_row);
    return place;
  }

  // The head and query of a row of the tile. Rows that do not exist repeat the last that does.
  __device__ int2 locate(const AttentionParams& p, int row) const {
    const unsigned packed = first_row + min(row, rows - 1);
    return {kv_head * p.group + static_cast<int>(packed % p.group), static_cast<int>(packed / p.group)};
  }
};

struct Head {
  const std::byte* keys;
  const std::byte* values;
  const float* key_scales;
  const float* value_scales;
  const uint32_t* listed;  // its row of a block mask, or null
  int entry;

  __device__ static Head of(const AttentionParams& p, const BlockPlace& block) {
    const int outer = p.pages.page_size > 0 ? 0 : block.batch;
    const int head = static_cast<int>(static_cast<unsigned>(block.kv_head) / p.sharing);
    const BlockBits& bits = p.blocks;
    return {p.key.at(outer, head, block.text.first_key),
            p.value.at(outer, head, block.text.first_key),
            p.key_scales.at<float>(outer, head, 0),
            p.value_scales.at<float>(outer, head, 0),
            bits.words ? bits.row(bits.row_number(block.batch, block.kv_head, block.first_row)) : nullptr,
            block.text.entry};
  }
};

// Fills in a row's entry, and says whether its mask has to be read.
__device__ inline bool describe_row(const AttentionParams& p, const BlockPlace& block, int2 place,
                                    RowInfo& info) {
  MaskSpan span{0, block.text.keys, 1};
  if (p.mask.spans.data) span = *p.mask.spans.at<MaskSpan>(block.batch, place.x, place.y);
  info.keys = visible_keys(p, block.text, place.y, span);
  info.mask = p.mask.values.at(block.batch, place.x, place.y);
  info.scale = {p.scale, 0};
  if (p.query_scales.data) info.scale = *p.query_scales.at<QueryScale>(block.batch, place.x, place.y);
  return span.plain == 0;
}

// The keys that any of some rows sees, and those that all of them see.
struct alignas(16) Coverage {
  KeyRange any;
  KeyRange all;

  __device__ static Coverage of(const RowInfo* rows, int count) {
    KeyRange any{kNoKeys.begin, kNoKeys.end};
    KeyRange all{0, INT_MAX};
    for (int row = static_cast<int>(threadIdx.x % 32); row < count; row += 32) {
      const KeyRange keys = rows[row].keys;
      any = {min(any.begin, keys.begin), max(any.end, keys.end)};
      all = {max(all.begin, keys.begin), min(all.end, keys.end)};
    }
    any = {__reduce_min_sync(kAllLanes, any.begin), __reduce_max_sync(kAllLanes, any.end)};
    all = {__reduce_max_sync(kAllLanes, all.begin), __reduce_min_sync(kAllLanes, all.end)};
    return {any, all};
  }
};

// A split's whole tiles of `keys`.
template <int TileKeys>
__device__ inline KeyRange share_of(KeyRange keys, int split, int splits) {
  if (keys.begin >= keys.end) return {0, 0};
  const int begin = keys.begin & -TileKeys;
  const int each = max(ceil_div(ceil_div(keys.end - begin, TileKeys), splits) * TileKeys, kLeastSplit);
  return {begin + split * each, min(begin + (split + 1) * each, keys.end)};
}

// With the even channels of each 16 first, as e4m3 keys need them.
template <AttentionShape kShape>
__device__ inline void load_queries_by_parity(const AttentionParams& p, std::byte* const* rows,
                                              std::byte* to) {
  constexpr int kRuns = kShape.dim / 16;
#pragma unroll 1
  for (unsigned run = threadIdx.x; run < p.tile_rows * kRuns; run += blockDim.x) {
    const int at = static_cast<int>(run % kRuns * 32);
    const uint4 a = tile::load_16(rows[run / kRuns] + at, p.key_bytes - at, p.query.aligned);
    const uint4 b = tile::load_16(rows[run / kRuns] + at + 16, p.key_bytes - at - 16, p.query.aligned);
    auto* halves = reinterpret_cast<uint4*>(to + run / kRuns * kShape.query_pitch() + at);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t picks = odd == 0 ? 0x5410 : 0x7632;
      halves[odd] = {__byte_perm(a.x, a.y, picks), __byte_perm(a.z, a.w, picks), __byte_perm(b.x, b.y, picks),
                     __byte_perm(b.z, b.w, picks)};
    }
  }
}

// Joins the key warps' masses, turns each into its share, and finds where the rows go.
template <int KeyWarps>
__device__ inline void join_masses(const AttentionParams& p, const BlockPlace& block, Mass* masses,
                                   std::byte** targets) {
  const bool partial = block.splits > 1;
  if (const auto row = static_cast<int>(threadIdx.x); row < block.rows) {
    const int2 place = block.locate(p, row);
    Mass whole = mass_of_lse(p.sinks && block.split == 0 ? p.sinks[place.x] : -INFINITY);
#pragma unroll
    for (int warp = 0; warp < KeyWarps; ++warp) whole = join(whole, masses[warp * p.tile_rows + row]);
#pragma unroll
    for (int warp = 0; warp < KeyWarps; ++warp) {
      Mass& part = masses[warp * p.tile_rows + row];
      part.sum = share(part, whole);
    }
    const int query = block.text.first_query + place.y;
    int64_t index = (int64_t{block.batch} * p.heads() + place.x) * p.queries + query;
    if (partial) index += block.split * (p.all_rows() - p.split.whole_rows) - p.split.whole_rows;
    if (partial) p.split.masses[index] = whole;
    if (!partial && p.lse) p.lse[index] = lse_of(whole);
    targets[row] = partial ? reinterpret_cast<std::byte*>(p.split.rows + index * p.split.pitch)
                           : p.out.at(block.batch, place.x, query);
  }
}

// Adds the key warps' sums of `Channels` channels from `first` on, which lie in shared memory, and stores
// them.
template <int Channels, int KeyWarps>
__device__ inline void store_rows(const AttentionParams& p, const BlockPlace& block, const Mass* masses,
                                  const float* sums, int pitch, std::byte* const* targets, int first) {
  const bool partial = block.splits > 1;
  const auto channel = static_cast<int>(first + threadIdx.x * 4 % Channels);
  if (channel >= p.value_dim) return;
#pragma unroll 2
  for (unsigned row = threadIdx.x * 4 / Channels; row < block.rows; row += blockDim.x * 4 / Channels) {
    float4 values{};
#pragma unroll
    for (int warp = 0; warp < KeyWarps; ++warp) {
      const unsigned part = warp * p.tile_rows + row;
      const float factor = masses[part].sum;
      if (factor != 0)
        add_scaled(values, *reinterpret_cast<const float4*>(sums + part * pitch + channel - first), factor);
    }
    if (partial) {
      reinterpret_cast<float4*>(targets[row])[channel / 4] = values;
    } else {
      store_channels(targets[row], p.dtype, p.out.aligned, channel, p.value_dim, values);
    }
  }
}

template <int Dim, bool Decode>
constexpr int kMaxThreads = AttentionShape{Dim, false, Decode}.max_threads();

template <class T, int Dim, bool Int8, bool Decode, bool E4m3 = false>
__global__ void __launch_bounds__(kMaxThreads<Dim, Decode>, 1)
    attention_kernel(const __grid_constant__ AttentionParams p) {
  constexpr AttentionShape kShape{Dim, Int8, Decode, E4m3};
  constexpr int kTileKeys = kShape.tile_keys();
  constexpr int kCopiers = kShape.min_threads();
  constexpr int kRun = kTileKeys / (kCopiers / 32);
  static_assert(Paging::kLeastPage % kRun == 0);
  constexpr int kValuesOffset = kShape.values_offset();
  constexpr int kStageBytes = kShape.stage_bytes();
  using KeyCopy = tile::RowCopy<kShape.key_bytes(), kShape.key_pitch()>;
  using ValueCopy = tile::RowCopy<kShape.value_bytes(), kShape.value_pitch()>;
  using QueryCopy = tile::RowCopy<kShape.query_bytes(), kShape.query_pitch()>;
  extern __shared__ __align__(16) std::byte shared[];
  __shared__ RowInfo rows[kMaxAttentionRows];
  __shared__ std::byte* row_data[kMaxAttentionRows];  // the query, and in the end the output
  // Many rows leave no registers for these.
  __shared__ Coverage coverages[kShape.max_threads() / 32];  // by warp
  __shared__ KeyRange plains[kShape.max_threads() / 32];
  __shared__ Head shared_head;
  __shared__ BlockPlace shared_block;

  ptx::follow_previous_grid();
  const BlockPlace block = BlockPlace::of(p);
  if (block.rows <= 0) return;
  const int2 place = block.locate(p, static_cast<int>(threadIdx.x));
  if (threadIdx.x == 0) shared_block = block;
  bool own_row_masked = false;
  if (threadIdx.x < p.tile_rows) {
    row_data[threadIdx.x] = p.query.at(block.batch, place.x, block.text.first_query + place.y);
    own_row_masked = describe_row(p, block, place, rows[threadIdx.x]);
  }
  if (!Decode && threadIdx.x == 0) shared_head = Head::of(p, block);
  const Head own_head = Decode ? Head::of(p, block) : Head{};
  const Head& head = Decode ? own_head : shared_head;
  const bool masked = __syncthreads_or(own_row_masked) != 0;
  const bool logits = masked || p.softcap != 0 || (!Int8 && p.scale < kLeastUnit);
  const Coverage whole = Coverage::of(rows, p.tile_rows);
  const KeyRange keys = share_of<kTileKeys>(whole.any, block.split, block.splits);

  // Behind a shuffle, or ptxas derives it again at every step.
  const uint32_t queries = ptx::uniform(static_cast<int>(ptx::shared_address(shared)));
#pragma unroll 1
  for (unsigned row = threadIdx.x / QueryCopy::kChunks; !E4m3 && row < p.tile_rows && keys.begin < keys.end;
       row += blockDim.x / QueryCopy::kChunks) {
    tile::copy_16(queries + row * kShape.query_pitch() + QueryCopy::column(),
                  row_data[row] + QueryCopy::column(), QueryCopy::bytes_within(p.key_bytes), p.query.aligned);
  }
  const uint32_t ring = queries + p.tile_rows * kShape.query_pitch();
  const auto fetch_scales = [&](const float* scales, int key, int offset) {
    if (Int8 && threadIdx.x < kTileKeys / 4) {
      ptx::copy_16_async(ring + offset + kShape.scales_offset() + 16 * threadIdx.x,
                         scales + key + 4 * threadIdx.x, 16);
    }
  };
  // The keys before `seen` become zeros too.
  const auto fetch = [&](int key, int offset, int seen) {
    if (key < keys.end && (!Decode || threadIdx.x < kCopiers)) {
      // Where the tile would start if it all lay as this warp's run does.
      TokenPlace at{0, key};
      const int run = static_cast<int>(threadIdx.x / 32 * kRun);
      if (!Int8 && p.pages.page_size > 0 && key + run < keys.end) {
        at = p.pages.locate(head.entry, key + run);
        at.token -= run;
      }
      const int count = at.outer < 0 ? 0 : keys.end - key;
      const auto rows_of = [&](const std::byte* data, const HeadTensor& tensor, int bytes) {
        return tile::Rows{data + at.outer * tensor.batch_pitch + at.token * tensor.token_pitch,
                          tensor.token_pitch,
                          count,
                          E4m3 ? bytes / 2 : bytes,
                          tensor.aligned,
                          seen - key};
      };
      KeyCopy::template fill<32, kRun>(ring + offset, rows_of(head.keys, p.key, p.key_bytes));
      ValueCopy::template fill<32, kRun>(ring + offset + kValuesOffset,
                                         rows_of(head.values, p.value, 2 * p.value_dim));
      fetch_scales(head.key_scales, key, offset);
      if constexpr (E4m3) {
        const bool of_values = threadIdx.x % 32 >= kRun;
        const HeadTensor& scales = of_values ? p.value_scales : p.key_scales;
        const int row = run + static_cast<int>(threadIdx.x % kRun);
        const uint32_t to = ring + offset + kShape.scales_offset() + 4 * (row + (of_values ? kTileKeys : 0));
        if (scales.data != nullptr && row < count && row >= seen - key) {
          const auto* first =
              reinterpret_cast<const std::byte*>(of_values ? head.value_scales : head.key_scales);
          ptx::copy_4_async(to, first + at.outer * scales.batch_pitch + (at.token + row) * scales.token_pitch,
                            4);
        } else {
          *static_cast<float*>(__cvta_shared_to_generic(to)) = 1;
        }
      }
    }
    ptx::commit_copies();
  };
  // The first tile from `key` on that is not skipped.
  const auto listed_from = [&](int key) {
    if (Int8 || p.blocks.words == nullptr) return key;
    return p.blocks.next(head.listed, tile::divide(key, kTileKeys)) * kTileKeys;
  };
  const int stages = Decode ? p.stages : kManyRowsStages;
  int ahead = listed_from(keys.begin);  // the next to fetch
#pragma unroll 1
  for (int slot = 0; slot < stages - 1; ++slot, ahead = listed_from(ahead + kTileKeys))
    fetch(ahead, slot * kStageBytes, whole.any.begin);
  if constexpr (E4m3) {
    if (keys.begin < keys.end) load_queries_by_parity<kShape>(p, row_data, shared);
  }

  const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
  const int warp_row = warp / kShape.key_warps() * kShape.warp_rows();
  const int warp_key = warp % kShape.key_warps() * kShape.warp_keys();
  const Coverage own_coverage = Coverage::of(rows + warp_row, min(kShape.warp_rows(), block.rows - warp_row));
  if (!Decode && threadIdx.x % 32 == 0) coverages[warp] = own_coverage;
  WarpAttention<T, kShape> attention(rows + warp_row, queries + warp_row * kShape.query_pitch(), logits);
  const int last_offset = (stages - 1) * kStageBytes;
  int offset = last_offset;
  const bool whole_rows = p.key.aligned && p.value.aligned && p.key_bytes == kShape.key_bytes() &&
                          p.value_dim == Dim && p.pages.page_size == 0 && p.blocks.words == nullptr;
  // Every row sees the tiles that start in this range, and a whole tile follows each.
  const KeyRange own_plain{whole.all.begin, Decode || logits || !whole_rows
                                                ? 0
                                                : min(whole.all.end, keys.end - kTileKeys) - kTileKeys + 1};
  if (!Decode && threadIdx.x % 32 == 0) plains[warp] = own_plain;
  __syncwarp();
  bool own_copies = false;  // whether the warp reads nothing but what it has copied, or has waited for
  for (int key = listed_from(keys.begin); key < keys.end; key = listed_from(key + kTileKeys)) {
    const KeyRange plain = Decode ? own_plain : plains[threadIdx.x / 32];
    if (!Decode && key >= plain.begin && key < plain.end) {
      const std::byte* next_keys =
          KeyCopy::source(head.keys + (key + kTileKeys) * p.key.token_pitch, p.key.token_pitch);
      const std::byte* next_values =
          ValueCopy::source(head.values + (key + kTileKeys) * p.value.token_pitch, p.value.token_pitch);
#pragma unroll 1
      do {
        key += kTileKeys;
        const float* scales = head.key_scales;  // read while the warp waits anyway
        ptx::wait_for_copies<0>();
        __syncthreads();
        // 16-bit scores take long enough to hide the copies' start. INT8's do better after it.
        if constexpr (!Int8) attention.score(ring + (offset ^ kStageBytes), 0, kShape.key_bytes());
        fetch_scales(scales, key, offset);
        KeyCopy::template stream<kCopiers, kTileKeys>(ring + offset, next_keys, p.key.token_pitch);
        ValueCopy::template stream<kCopiers, kTileKeys>(ring + offset + kValuesOffset, next_values,
                                                        p.value.token_pitch);
        ptx::commit_copies();
        offset ^= kStageBytes;
        if constexpr (Int8) attention.score(ring + offset, 0, kShape.key_bytes());
        // With 16-bit scores the guess is slower than the search.
        if constexpr (!Int8) {
          attention.weigh(ring + offset, 0);
        } else if (!attention.try_weighing()) {
          attention.score(ring + offset, 0, kShape.key_bytes());
          attention.weigh(ring + offset, 0);
        }
        attention.add(ring + offset, 0, Dim);
      } while (key < plain.end);
    }
    ptx::wait_for_copies<kMaxAttentionStages - 2>(stages - 2);
    if (own_copies) {
      __syncwarp();
    } else {
      __syncthreads();
    }
    own_copies = Decode && blockDim.x == kCopiers;
    fetch(Decode ? ahead : listed_from(key + kTileKeys), offset, 0);
    if (Decode) ahead = listed_from(ahead + kTileKeys);
    offset = offset == last_offset ? 0 : offset + kStageBytes;

    const Coverage& coverage = Decode ? own_coverage : coverages[threadIdx.x / 32];
    const KeyRange own{key + warp_key, key + warp_key + kShape.warp_keys()};
    if (own.begin >= coverage.any.end || own.end <= coverage.any.begin) continue;
    attention.score(ring + offset, warp_key, p.key_bytes);
    if (logits) attention.make_logits(p.softcap);
    if (!E4m3 && masked) {
      if (p.mask.dtype == DType::boolean) {
        attention.template add_mask<bool>(own.begin, keys.end, p.mask.key_stride);
      } else if (p.mask.dtype == DType::f32) {
        attention.template add_mask<float>(own.begin, keys.end, p.mask.key_stride);
      } else {
        attention.template add_mask<T>(own.begin, keys.end, p.mask.key_stride);
      }
    }
    if (own.begin < coverage.all.begin || own.end > coverage.all.end) attention.hide_unseen(own.begin);
    attention.weigh(ring + offset, warp_key);
    attention.add(ring + offset, warp_key, p.value_dim);
  }

  ptx::wait_for_copies<0>();
  __syncthreads();
  auto* sums = reinterpret_cast<float*>(shared);
  const int part = warp % kShape.key_warps() * p.tile_rows + warp_row;
  auto* masses = reinterpret_cast<Mass*>(shared + kShape.masses_offset(p.tile_rows));
  attention.write_masses(masses + part, logits);
#pragma unroll
  for (int first = 0; first < Dim; first += kShape.sum_channels()) {
    if (first > 0) __syncthreads();
    attention.write_sums(sums + part * kShape.sum_pitch(), first);
    __syncthreads();
    if (first == 0) {
      join_masses<kShape.key_warps()>(p, shared_block, masses, row_data);
      __syncthreads();
    }
    store_rows<kShape.sum_channels(), kShape.key_warps()>(p, shared_block, masses, sums, kShape.sum_pitch(),
                                                          row_data, first);
  }
}

template <class T, int Dim>
AttentionFunction select(AttentionShape shape) {
  if constexpr (Dim <= 128) {
    if (shape.int8) return attention_kernel<T, Dim, true, false>;
  }
  if (shape.e4m3) return attention_kernel<T, Dim, false, true, true>;
  return shape.decode ? attention_kernel<T, Dim, false, true> : attention_kernel<T, Dim, false, false>;
}

template <class T>
AttentionFunction select(AttentionShape shape) {
  if (shape.dim == 64) return select<T, 64>(shape);
  return shape.dim == 128 ? select<T, 128>(shape) : select<T, 256>(shape);
}

}  // namespace

AttentionFunction attention_function(DType dtype, AttentionShape shape) {
  return dtype == DType::bf16 ? select<tile::bf16>(shape) : select<tile::f16>(shape);
}

}  // namespace nb::gpu::sm80
