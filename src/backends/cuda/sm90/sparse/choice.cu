// Chooses the blocks of keys that stand in for each block of queries. The grid's rows are the heads.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "backends/cuda/sm90/attention_exact.hpp"
#include "backends/cuda/sm90/sparse/rows.cuh"

namespace nb::gpu::sm90 {
namespace {

using tile::FloatChunk;
using tile::kLog2e;

constexpr int kCompareWarps = 4;
constexpr int kCutThreads = 1024;

__device__ inline Head own_head(const SparseParams& p) {
  return Head::at(static_cast<int>(blockIdx.y), p.queries.heads);
}
__device__ inline int level_pitch(const SparseParams& p) { return 32 * p.exact.row_words(); }
__device__ inline uint8_t* levels_of(const SparseParams& p, Head head, int block) {
  return p.levels + (int64_t{head.index} * p.queries.blocks + block) * level_pitch(p);
}

// By a whole block. The first samples are evenly spaced. A query that is far from its neighbours errs most,
// so two thirds of the others are drawn by that distance.
__device__ void draw_samples(const SparseParams& p, Head head) {
  constexpr int kDrawn = kSparseSamples - kAuditedRows;
  constexpr uint32_t kUnit = 512;  // every query's chance, as an integer that all of them can add up in
  using Reduce = cub::BlockReduce<float, kRowsThreads>;
  using Scan = cub::BlockScan<uint32_t, kRowsThreads>;
  __shared__ Reduce::TempStorage reducing;
  __shared__ Scan::TempStorage scanning;
  __shared__ float per_distance;
  const int count = p.queries.count;
  const auto thread = static_cast<int>(threadIdx.x);
  Sample* samples = p.samples + head.index * kSparseSamples;
  const int even = p.first_audited + thread * p.audited_step;
  if (p.is_flat(head)) {
    samples[thread] = {thread < kAuditedRows ? even : 0, 0};
    return;
  }

  const float* distances = p.distances + int64_t{head.index} * count;
  const auto for_own = [&](auto use) {
    constexpr int kBatch = 8;  // loads in flight
#pragma unroll 1
    for (int first = thread; first < count; first += kBatch * kRowsThreads) {
      float batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = distances[min(first + i * kRowsThreads, count - 1)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (const int place = first + i * kRowsThreads; place < count) use(place, batch[i]);
      }
    }
  };
  const float share = 1 / static_cast<float>(count);
  float sum = 0;
  for_own([&](int /*place*/, float distance) { sum += distance * share; });
  sum = Reduce(reducing).Sum(sum);
  if (thread == 0) per_distance = sum > 0x1p-100F ? 2 * kUnit / sum : 0;
  __syncthreads();
  const auto chance = [factor = per_distance](float distance) {
    return kUnit + static_cast<uint32_t>(distance * factor);
  };
  uint32_t reached = 0;
  uint32_t total = 0;
  for_own([&](int /*place*/, float distance) { reached += chance(distance); });
  Scan(scanning).ExclusiveSum(reached, reached, total);

  const float per_chance = kDrawn / static_cast<float>(total);
  const auto sample_at = [&](int place, float distance) {
    return Sample{place,
                  ptx::reciprocal(kAuditedRows * share + static_cast<float>(chance(distance)) * per_chance)};
  };
  if (thread < kAuditedRows) samples[thread] = sample_at(even, distances[even]);
  const uint32_t stride = total / kDrawn;
  const auto point = [&](uint32_t draw) {
    return draw < kDrawn ? draw * stride + scattered(draw, stride) : ~0U;
  };
  uint32_t draw = reached / stride;
  if (point(draw) < reached) ++draw;
  uint32_t next = point(draw);
  for_own([&](int place, float distance) {
    for (reached += chance(distance); next < reached; next = point(++draw))
      samples[kAuditedRows + draw] = sample_at(place, distance);
  });
}

// A block for each block of queries, after one that draws the samples. From one level to the next, importance
// halves. No sample finds a rare query that one key takes by surprise, so level 0, which never stands in,
// has:
// - the blocks whose farthest key could take much of any query's weight;
// - that of a token's own key, which can match it far better than a radius suggests;
// - a last block that is not full, and all whose importance is not finite.
template <class T, int Dim>
__global__ void __launch_bounds__(kRowsThreads, Dim == 64 ? 3 : 2)
    find_levels(const __grid_constant__ SparseParams p) {
  constexpr float kLog2Much = -1;
  constexpr int kLevelOfOne = 12;
  const Head head = own_head(p);
  const Head kv_head = p.kv_head(head);
  const int block = static_cast<int>(blockIdx.x) - 1;
  const int pools = p.keys.blocks;
  ptx::follow_previous_grid();
  if (block < 0) return draw_samples(p, head);
  if (p.is_flat(head)) return;
  auto& staged = shared<StagedKeys<Dim>>();
  // The most in any warp, as bits, which order as the floats do.
  auto* importance = reinterpret_cast<uint32_t*>(&staged + 1);
  auto* pool_radii = reinterpret_cast<float*>(importance + level_pitch(p));
  const Pool* of_pools = p.pools + int64_t{kv_head.index} * pools;
  for (auto pool = static_cast<int>(threadIdx.x); pool < level_pitch(p); pool += kRowsThreads) {
    importance[pool] = 0;
    pool_radii[pool] = of_pools[min(pool, pools - 1)].radius;
  }

  const auto place = [&](int row) {
    return min(block * kSparseBlock + 16 * warp() + quad() + 8 * row, p.queries.count - 1);
  };
  using Rows = WarpRows<T, Dim>;
  const Rows rows(p.queries.grouped, head, place);
  const float unit = p.scale * kLog2e;
  using Logits = float[2][kStepKeys / 4];  // of each row, with the pools at `column`
  const auto column = [](int i) { return i / 2 * 8 + 2 * member() + i % 2; };
  const auto for_pools = [&](auto use) {
#pragma unroll 1
    for (int first = 0; first < pools; first += kStepKeys) {
      if (first % kSparseBlock == 0) {
        __syncthreads();
        staged.fetch(p.mean_keys, kv_head, first, pools);
        await_copies();
      }
      Logits logits;
#pragma unroll
      for (int part = 0; part < kStepKeys / 8; ++part) {
        float products[4];
        staged.multiply(products, rows, first + 8 * part);
#pragma unroll
        for (int i = 0; i < 4; ++i) logits[i / 2][2 * part + i % 2] = products[i] * unit;
      }
      use(first, logits);
    }
  };
  float lse[2] = {-FLT_MAX, -FLT_MAX};
  float mass[2] = {};
  for_pools([&](int first, Logits& logits) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top = lse[row];
#pragma unroll
      for (int i = 0; i < kStepKeys / 4; ++i) {
        if (column(i) >= pools - first) logits[row][i] = -INFINITY;
        top = fmaxf(top, logits[row][i]);
      }
      mass[row] *= ptx::exp2(lse[row] - top);
#pragma unroll
      for (const float logit : logits[row]) mass[row] += ptx::exp2(logit - top);
      lse[row] = top;
    }
  });

  // A score passes this many radii in a share of the rows that is far below the budget's square.
  const float radii = sqrtf(2 * (__logf(32) - 2 * __logf(p.budget))) * kLog2e;
  float reach[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float top = tile::quad_max(lse[row]);
    lse[row] = top + __log2f(tile::quad_sum(mass[row] * ptx::exp2(lse[row] - top)));
    // The query's size beside a typical one's, in the norm that is dual to a radius's.
    float size = 0;
#pragma unroll
    for (int i = 0; i < Rows::kVectors; ++i) {
      const FloatChunk weights =
          FloatChunk::load(p.keys.weights, DType::f32, kv_head.index * Dim + Rows::channel(i));
      FloatChunk chunk = rows.chunk(row, i);
      chunk.apply(weights,
                  [&](float value, float weight) { return value * p.scale * rsqrtf(weight + FLT_MIN); });
      size += chunk.squares();
    }
    reach[row] = radii * sqrtf(tile::quad_sum(size) / static_cast<float>(p.keys.given.dim));
    // Queries that are fewer than the keys may be the first tokens or the last.
    const int token = p.queries.token(head.index, place(row));
#pragma unroll 1
    for (int end = 0; end < (p.keys.count == p.queries.count ? 1 : 2); ++end) {
      const int key = min(max(token + end * (p.keys.count - p.queries.count), 0), p.keys.count - 1);
      float product = 0;
#pragma unroll
      for (int i = 0; i < Rows::kVectors; ++i) {
        const FloatChunk own =
            floats<T>(p.keys.given.load(kv_head.batch, kv_head.head, key, Rows::channel(i)));
        const FloatChunk query = rows.chunk(row, i);
#pragma unroll
        for (int at = 0; at < 8; ++at) product = fmaf(own.values[at], query.values[at], product);
      }
      if (tile::quad_sum(product) * unit > lse[row] + kLog2Block + __log2f(p.budget) && member() == 0)
        atomicMax(importance + p.key_places[int64_t{kv_head.index} * p.keys.count + key] / kSparseBlock, ~0U);
    }
  }

  for_pools([&](int first, const Logits& logits) {
    float squares[kStepKeys / 4] = {};
#pragma unroll
    for (int i = 0; i < kStepKeys / 2; ++i) {
      const int row = i % 2;
      const float share = logits[row][i / 2] - lse[row];
      const float most = fmaf(reach[row], pool_radii[first + column(i / 2)], share);
      squares[i / 2] += most < kLog2Block + kLog2Much ? ptx::exp2(2 * share) : INFINITY;
    }
    // Each quad ends with the warp's sum of the element that has its number.
#pragma unroll
    for (int half = 4; half > 0; half /= 2) {
      const bool upper = (quad() & half) != 0;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const float given = __shfl_xor_sync(~0U, upper ? squares[i] : squares[i + half], 4 * half);
        squares[i] = (upper ? squares[i + half] : squares[i]) + given;
      }
    }
    atomicMax(importance + first + column(quad()), __float_as_uint(squares[0]));
  });
  __syncthreads();
  for (auto pool = static_cast<int>(threadIdx.x); pool < level_pitch(p); pool += kRowsThreads) {
    const float weighed =
        pool < p.keys.count / kSparseBlock ? __uint_as_float(importance[pool]) * of_pools[pool].harm : NAN;
    const int level =
        min(max(kLevelOfOne + 127 - static_cast<int>(__float_as_uint(weighed) >> 23), 1), kSparseLevels - 1);
    levels_of(p, head, block)[pool] = pool >= pools ? UINT8_MAX : (isfinite(weighed) ? level : 0);
  }
}

__device__ inline int64_t part_row(const SparseParams& p, Head head, int sample) {
  return (int64_t{head.index} * kSparseSamples + sample) * p.keys.blocks;
}

// Flat heads are measured only for an audit.
__device__ inline bool is_measured(const SparseParams& p, Head head, int sample) {
  return !p.is_flat(head) || (p.audited.data != nullptr && sample < kAuditedRows);
}

// A block for each block of keys.
template <class T, int Dim>
__global__ void __launch_bounds__(kRowsThreads, Dim == 64 ? 2 : 1)
    attend_samples(const __grid_constant__ SparseParams p) {
  const Head head = own_head(p);
  const Head kv_head = p.kv_head(head);
  const auto block = static_cast<int>(blockIdx.x);
  const int end = min((block + 1) * kSparseBlock, p.keys.count);
  auto& staged = shared<StagedPairs<Dim>>();
  ptx::follow_previous_grid();
  if (!is_measured(p, head, 0)) return;
  staged.fetch(p.keys.grouped, p.grouped_values, kv_head, block * kSparseBlock, end);
  const float unit = p.scale * kLog2e;
#pragma unroll 1
  for (int first = 0; first < kSparseSamples && is_measured(p, head, first); first += kSparseBlock) {
    const auto sample = [&](int row) { return first + 16 * warp() + quad() + 8 * row; };
    const WarpRows<T, Dim> rows(p.queries.grouped, head, [&](int row) {
      return p.samples[head.index * kSparseSamples + sample(row)].place;
    });
    float pooled[4];
    rows.multiply(pooled, p.mean_keys, kv_head, p.is_flat(head) ? -1 : block);
    if (first == 0) await_copies();
    WarpAttention<T, Dim> attention;
#pragma unroll 1
    for (int key = block * kSparseBlock; key < end; key += kStepKeys)
      attention.add(rows, staged, key, bits_from(key, end), unit, 0);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float lse = attention.finish(row);
      attention.store(row, p.parts, head.index, sample(row), block);
      if (member() == 0)
        p.part_weights[part_row(p, head, sample(row)) + block] = {lse,
                                                                  fmaf(pooled[2 * row], unit, kLog2Block)};
    }
  }
}

// A warp for each sample, whose lanes share out the channels: what its stand-ins change, summed by level,
// gives its error at each cut.
template <class T, int Dim>
__global__ void __launch_bounds__(32 * kCompareWarps, Dim == 64 ? 3 : 2)
    compare_samples(const __grid_constant__ SparseParams p) {
  constexpr int kPairs = Dim / 64;
  // A few rows make most of the error, and a sample tends to miss them. So it may show only a share of the
  // budget.
  constexpr float kShare = 0.8F;
  constexpr float kLeastSize = 0x1p-80F;  // whose errors still have squares
  extern __shared__ float2 changes[];     // [warp][level][pair of channels, then the mass]
  constexpr int kPitch = Dim / 2 + 1;
  const Head head = own_head(p);
  const Head kv_head = p.kv_head(head);
  const int number = static_cast<int>(blockIdx.x) * kCompareWarps + warp();
  float2* own = changes + warp() * kSparseLevels * kPitch;
  ptx::follow_previous_grid();
  if (!is_measured(p, head, number)) return;
  for (int at = lane(); at < kSparseLevels * kPitch; at += 32) own[at] = {};
  const bool flat = p.is_flat(head);
  const Sample sample = p.samples[head.index * kSparseSamples + number];
  const float2* weights = p.part_weights + part_row(p, head, number);
  const uint8_t* levels = levels_of(p, head, sample.place / kSparseBlock);
  float top = -FLT_MAX;
#pragma unroll 4
  for (int block = lane(); block < p.keys.blocks; block += 32) top = fmaxf(top, weights[block].x);
#pragma unroll
  for (int lanes = 1; lanes < 32; lanes *= 2) top = fmaxf(top, __shfl_xor_sync(~0U, top, lanes));
  __syncwarp();

  // Past the last channel or block it reads another, so that no load waits for a branch.
  const auto pair_at = [&](const HeadSource& source, int batch, int head, int block, int pair) {
    const int channel = 64 * pair + 2 * lane();
    const std::byte* first = source.at(batch, head, 0, min(channel, source.dim - 2));
    return *reinterpret_cast<const uint32_t*>(first + min(block, p.keys.blocks - 1) *
                                                          static_cast<int>(source.pitches[2]));
  };
  constexpr int kBatch = 16;  // blocks, which are loaded while the last ones are added up
  struct Batch {
    float2 logs;  // of the lane's block
    int level;
    uint32_t parts[kBatch][kPairs], means[kBatch][kPairs];
  };
  const auto load = [&](Batch& batch, int first) {
    const int mine = first + lane() % kBatch;
    batch.logs = mine >= p.keys.blocks ? float2{-INFINITY, -INFINITY} : weights[mine];
    batch.level = mine >= p.keys.blocks || flat ? 0 : levels[mine];
#pragma unroll
    for (int i = 0; i < kBatch * kPairs; ++i) {
      const int block = i / kPairs, pair = i % kPairs;
      batch.parts[block][pair] = pair_at(p.parts, head.index, number, first + block, pair);
      batch.means[block][pair] = pair_at(p.mean_values, kv_head.batch, kv_head.head, first + block, pair);
    }
  };
  float2 whole[kPairs] = {};
  float mass = 0;
  Batch next;
  load(next, 0);
#pragma unroll 1
  for (int first = 0; first < p.keys.blocks; first += kBatch) {
    const auto [logs, own_level, parts, means] = next;
    load(next, first + kBatch);
    const float2 both{ptx::exp2(logs.x - top), ptx::exp2(logs.y - top)};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float exact = __shfl_sync(~0U, both.x, i);
      const float pooled = __shfl_sync(~0U, both.y, i);
      float2* change = own + __shfl_sync(~0U, own_level, i) * kPitch;
      mass += exact;
      if (lane() == 0) change[Dim / 2].x += pooled - exact;
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const float2 part = tile::unpack2<T>(parts[i][pair]), mean = tile::unpack2<T>(means[i][pair]);
        float2& sum = change[32 * pair + lane()];
        whole[pair] = {fmaf(exact, part.x, whole[pair].x), fmaf(exact, part.y, whole[pair].y)};
        sum = {sum.x + (pooled * mean.x - exact * part.x), sum.y + (pooled * mean.y - exact * part.y)};
      }
    }
  }
  __syncwarp();

  const auto is_channel = [&](int pair) { return 64 * pair + 2 * lane() < p.parts.dim; };
  float2 right[kPairs];
  float size = 0;
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    right[pair] = {whole[pair].x / mass, whole[pair].y / mass};
    if (is_channel(pair)) size += right[pair].x * right[pair].x + right[pair].y * right[pair].y;
    if (const int channel = 64 * pair + 2 * lane();
        p.audited.data != nullptr && number < kAuditedRows && channel < p.audited.dim)
      *reinterpret_cast<uint32_t*>(p.audited.at(head.batch, head.head, number, channel)) =
          tile::pack2<T, true>(right[pair].x, right[pair].y);
  }
  if (flat) return;
  size = tile::lanes_sum(size);
  const float allowed = size >= kLeastSize ? kShare * p.budget * kShare * p.budget * size : NAN;
#pragma unroll 4
  for (int cut = kSparseLevels - 1; cut > 0; --cut) {
    const float2* change = own + cut * kPitch;
    const float inverse = ptx::reciprocal(mass += change[Dim / 2].x);
    float error = 0;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      whole[pair] = {whole[pair].x + change[32 * pair + lane()].x,
                     whole[pair].y + change[32 * pair + lane()].y};
      const float2 away{fmaf(whole[pair].x, inverse, -right[pair].x),
                        fmaf(whole[pair].y, inverse, -right[pair].y)};
      if (is_channel(pair)) error += away.x * away.x + away.y * away.y;
    }
    error = tile::lanes_sum(error);
    if (lane() == 0)
      p.excesses[(head.index * kSparseLevels + cut) * kSparseSamples + number] =
          (error - allowed) * sample.rows;
  }
}

// A block for each head, which lists its blocks below the lowest cut that keeps the budget, and then itself.
__global__ void __launch_bounds__(kCutThreads) choose_cuts(const __grid_constant__ SparseParams p) {
  constexpr double kStandardErrors = 3;
  constexpr double kLeastSaving = 0.25;  // which listed blocks and stand-ins cost
  __shared__ int cut;
  __shared__ unsigned long long listed;
  const Head head = own_head(p);
  const auto join = [&](int* heads) { heads[1 + atomicAdd(heads, 1)] = head.index; };
  if (threadIdx.x == 0) cut = 1, listed = 0;
  __syncthreads();
  ptx::follow_previous_grid();
  if (p.is_flat(head)) {
    if (threadIdx.x == 0) join(p.dense_heads);
    return;
  }
  for (int level = 1 + warp(); level < kSparseLevels; level += kCutThreads / 32) {
    double sum = 0;
    double squares = 0;
#pragma unroll
    for (int sample = lane(); sample < kSparseSamples; sample += 32) {
      const double excess = p.excesses[(head.index * kSparseLevels + level) * kSparseSamples + sample];
      sum += excess;
      squares += excess * excess;
    }
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) {
      sum += __shfl_xor_sync(~0U, sum, lanes);
      squares += __shfl_xor_sync(~0U, squares, lanes);
    }
    const double variance = squares - sum * sum / kSparseSamples;
    const bool keeps =
        isfinite(squares) && sum < 0 && kStandardErrors * kStandardErrors * variance < sum * sum;
    if (!keeps && lane() == 0) atomicMax(&cut, level + 1);
  }
  __syncthreads();

  const int64_t words = int64_t{p.queries.blocks} * p.exact.row_words();
  const auto* levels = reinterpret_cast<const uint4*>(levels_of(p, head, 0));
  uint32_t count = 0;
  for (int64_t word = threadIdx.x; word < words; word += kCutThreads) {
    const uint4 low = levels[2 * word], high = levels[2 * word + 1];
    const uint32_t fours[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i)
      bits |= uint32_t{static_cast<int>(fours[i / 4] >> i % 4 * 8 & 255) < cut} << i;
    p.exact.words[head.index * words + word] = bits;
    count += __popc(bits);
  }
  count = __reduce_add_sync(~0U, count);
  if (lane() == 0) atomicAdd(&listed, count);
  __syncthreads();
  if (threadIdx.x == 0)
    join(listed <= (1 - kLeastSaving) * p.queries.blocks * p.keys.blocks ? p.sparse_heads : p.dense_heads);
}

}  // namespace

void Sparse::choose(const Queue& queue) const {
  const SparseParams& p = params_;
  const auto heads = static_cast<unsigned>(p.all_heads());
  find_order(queue);
  copy_in_order(queue);
  with_types([&]<class T, int Dim>() {
    queue.launch(find_levels<T, Dim>,
                 {.grid = dim3(p.queries.blocks + 1, heads),
                  .block = kRowsThreads,
                  .shared_bytes = sizeof(StagedKeys<Dim>) + 64 * p.exact.row_words() * sizeof(float),
                  .overlap = true},
                 p);
    queue.launch(attend_samples<T, Dim>,
                 {.grid = dim3(p.keys.blocks, heads),
                  .block = kRowsThreads,
                  .shared_bytes = sizeof(StagedPairs<Dim>),
                  .overlap = true},
                 p);
    queue.launch(compare_samples<T, Dim>,
                 {.grid = dim3(kSparseSamples / kCompareWarps, heads),
                  .block = 32 * kCompareWarps,
                  .shared_bytes = kCompareWarps * kSparseLevels * (Dim / 2 + 1) * sizeof(float2),
                  .overlap = true},
                 p);
  });
  queue.launch(choose_cuts, {.grid = dim3(1, heads), .block = kCutThreads, .overlap = true}, p);
  deal_.prepare(grouped_, queue, queue.device().processors);
}

}  // namespace nb::gpu::sm90
