// Attention of one query per batch entry over pages, with keys and values loaded straight into registers.
//
// A block takes up to 8 rows of one KV head (see attention_params.hpp), and its warps take tiles of 16 keys
// in turn, with no barrier until they join their results. Both products are transposed, so that the rows are
// mma's narrow side: S^T = K Q^T and O^T = V^T P^T. Channels may meet in any order, so each lane loads whole
// vectors. As soon as a product has read a tile's keys or values, those of a later tile are loaded over them.
//
// e4m3 codes are widened to f16, whose range is too small for bf16 queries and for weights that carry their
// values' scales. Each row of either is therefore scaled by its largest element.
#include <utility>

#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/ptx/cache_policy.cuh"
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/sm80/attention_join.cuh"
#include "backends/cuda/sm80/attention_step.cuh"
#include "backends/cuda/tile/decode.cuh"
#include "backends/cuda/tile/quad.cuh"

namespace nb::gpu::sm80 {
namespace {

using tile::member;
using tile::quad;

constexpr int kTileKeys = Streaming::kTileKeys;
constexpr float kLeastBound = 1e-30F;

// Passes L1 by: little is read twice.
template <class Value>
__device__ inline Value load(const void* from, bool wanted = true, Value otherwise = {}) {
  return wanted ? __ldcg(static_cast<const Value*>(from)) : otherwise;
}

__device__ inline uint32_t word(uint4 vector, int i) {
  return i == 0 ? vector.x : (i == 1 ? vector.y : (i == 2 ? vector.z : vector.w));
}

__device__ inline uint32_t widen(uint32_t codes, int half) {
#if __CUDA_ARCH__ >= 890
  // Spelled so, the upper half needs no shift.
  uint32_t pairs[2];
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low;"
      " cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(codes));
  return pairs[half];
#else
  return tile::decode_pair<tile::f16, CodeType::e4m3>(codes, half);
#endif
}

__device__ inline uint32_t transposed(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

__device__ inline float max_of_quads(float value) {
#pragma unroll
  for (int lanes = 4; lanes < 32; lanes *= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, lanes));
  return value;
}

using Block = StreamBlock;

// Where a tile lies, and its keys that the query sees, counted from its first.
struct Source {
  TokenPlace place;
  KeyRange seen;

  __device__ bool sees(int key) const { return key >= seen.begin && key < seen.end; }
  __device__ bool reads(int key) const { return place.outer >= 0 && sees(key); }
};

// A warp's tiles, in order. Its lanes look up the pages of 32 at once.
class Walk {
 public:
  __device__ Walk(const AttentionParams& p, const Block& block) {
    const int length = p.kv_lengths ? min(max(load<int>(p.kv_lengths + block.batch), 0), p.keys) : p.keys;
    KeyRange keys = visible_keys(p, {block.batch, 0, 1, 0, length}, 0, {0, length, 1});
    if (keys.begin >= keys.end) keys = {0, 0};
    const int begin = keys.begin & -kTileKeys;
    const int each = ceil_div(ceil_div(keys.end - begin, step()), p.split.splits) * step();
    next_ = begin + block.split * each;
    end_ = min(keys.end, next_ + each);
    next_ += static_cast<int>(threadIdx.x / 32) * kTileKeys;
    hidden_ = keys.begin - next_;
  }

  __device__ int end() const { return end_; }
  // The block's last key, counted from the first of the tile that was taken so many calls ago.
  __device__ int last_key_in(int ago) const { return end_ - 1 - next_ + ago * step(); }

  // Past the last tile, it sees no key.
  __device__ Source next(const AttentionParams& p, const Block& block) {
    if (taken_ % 32 == 0) {
      const uint32_t key = next_ + threadIdx.x % 32 * step();
      const PageTable& table = p.pages;
      const int page = load<int>(table.numbers + block.batch * table.stride + key / table.page_size,
                                 key < static_cast<uint32_t>(end_), -1);
      own_ = {static_cast<uint32_t>(page) < table.pages ? page : -1, static_cast<int>(key % table.page_size)};
    }
    const Source source{
        {__shfl_sync(kAllLanes, own_.outer, taken_), __shfl_sync(kAllLanes, own_.token, taken_)},
        {std::exchange(hidden_, 0), end_ - next_}};
    ++taken_;
    next_ += step();
    return source;
  }

  // Draws a later tile's rows of 128 bytes into L2, if its page has been looked up. A lane takes one row.
  __device__ void prefetch(const AttentionParams& p, const Block& block) const {
    const int lane = (taken_ - 1) % 32 + p.stages;
    const int page = __shfl_sync(kAllLanes, own_.outer, lane);
    const int token = __shfl_sync(kAllLanes, own_.token, lane) + static_cast<int>(threadIdx.x % kTileKeys);
    const std::byte* key = p.key.at(page, block.kv_head, token);
    const std::byte* value = p.value.at(page, block.kv_head, token);
    if (p.stages > 0 && lane < 32 && page >= 0)
      ptx::prefetch_to_l2(threadIdx.x % 32 < kTileKeys ? key : value);
  }

 private:
  __device__ static int step() { return static_cast<int>(blockDim.x / 32) * kTileKeys; }

  int hidden_;  // the first tile's keys before the window, if positive
  int end_;
  TokenPlace own_{};
  int next_;
  int taken_ = 0;
};

// A lane has keys `quad` and `quad + 8`, and the values of keys 2 * member + {0, 1, 8, 9}.
template <int RowBytes, bool E4m3>
struct Tile {
  uint4 keys[2][RowBytes / 64];
  uint4 values[4][RowBytes / 128];
  float scale;  // a quad has those of its two keys, and then of their values
  bool seen[2];

  // A model reads all of its weights before it needs these again. The widest tiles have no registers to say
  // so.
  __device__ static uint4 load_vector(const std::byte* from, bool wanted) {
    if (RowBytes > 256) return load<uint4>(from, wanted);
    const uint64_t policy = ptx::evict_first();
    return wanted ? ptx::load_16(from, policy) : uint4{};
  }

  // Into L2. A lane takes one row.
  __device__ static void draw(const AttentionParams& p, int head, const Source& from) {
    const auto key = static_cast<int>(threadIdx.x % kTileKeys);
    const HeadTensor& tensor = threadIdx.x % 32 < kTileKeys ? p.key : p.value;
    if (!from.reads(key)) return;
#pragma unroll
    for (int byte = 0; byte < RowBytes; byte += 128)
      ptx::prefetch_to_l2(tensor.at(from.place.outer, head, from.place.token + key) + byte);
  }

  __device__ void load_keys(const AttentionParams& p, int head, const Source& from) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int key = quad() + 8 * i;
      const int token = from.place.token + key;
      const std::byte* row = p.key.at(from.place.outer, head, token) + 16 * member();
      seen[i] = from.sees(key);
#pragma unroll
      for (int at = 0; at < RowBytes / 64; ++at) keys[i][at] = load_vector(row + 64 * at, from.reads(key));
    }
    if constexpr (E4m3) {
      const int key = quad() + member() % 2 * 8;
      const auto address = [&](const HeadTensor& scales) {
        return scales.data ? scales.at(from.place.outer, head, from.place.token + key) : nullptr;
      };
      const std::byte* own = member() < 2 ? address(p.key_scales) : address(p.value_scales);
      scale = load<float>(own, own != nullptr && from.reads(key), 1);
    }
  }

  __device__ float key_scale(int i) const { return __shfl_sync(kAllLanes, scale, i, 4); }
  __device__ float value_scale(int i) const { return E4m3 ? __shfl_sync(kAllLanes, scale, 2 + i, 4) : 1; }

  __device__ void load_values(const AttentionParams& p, int head, const Source& from) {
    const std::byte* first =
        p.value.at(from.place.outer, head, from.place.token + 2 * member()) + 16 * quad();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int later = i % 2 + i / 2 * 8;
#pragma unroll
      for (int at = 0; at < RowBytes / 128; ++at) {
        values[i][at] =
            load_vector(first + later * p.value.token_pitch + 128 * at, from.reads(2 * member() + later));
      }
    }
  }

  // These put a row in the place of what was loaded. The first takes both of its scales.
  __device__ void replace_key(int key, const uint4* row, const float (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (quad() + 8 * i != key) continue;
#pragma unroll
      for (int at = 0; at < RowBytes / 64; ++at) keys[i][at] = row[member() + 4 * at];
    }
    if (E4m3 && quad() + member() % 2 * 8 == key) scale = scales[member() / 2];
  }

  __device__ void replace_value(int key, const uint4* row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (2 * member() + i % 2 + i / 2 * 8 != key) continue;
#pragma unroll
      for (int at = 0; at < RowBytes / 128; ++at) values[i][at] = row[quad() + 8 * at];
    }
  }
};

// One warp's attention. A lane has query `quad`, and the scores and sums of rows 2 * member + {0, 1}.
template <class T, int Dim, bool E4m3>
class WarpStream {
 public:
  using Staged = StagedRows<T, Dim, E4m3>;
  static constexpr int kRowBytes = Staged::kRowBytes;
  using Keys = Tile<kRowBytes, E4m3>;

  // The queries stay in shared memory, which leaves the registers to the tiles.
  __device__ explicit WarpStream(const Staged& staged)
      : queries_(ptx::shared_address(staged.queries) + threadIdx.x % 32 * 16),
        units_{staged.units[2 * member()], staged.units[2 * member() + 1]} {}

  // Gives the logits of key `i / 2` and row `i % 2`.
  __device__ void score(const Keys& tile, float softcap, float (&logits)[4]) const {
#pragma unroll
    for (float& logit : logits) logit = 0;
#pragma unroll
    for (int i = 0; i < Dim / 32; ++i) {
      const uint4 query = ptx::load_matrices(queries_ + 512 * i);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const auto pair = [&](int key, int half) {
          const uint4 vector = tile.keys[key][E4m3 ? i / 2 : i];
          return E4m3 ? widen(word(vector, i % 2 * 2 + step), half) : word(vector, 2 * step + half);
        };
        ptx::mma<T>(logits, {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)},
                    {word(query, 2 * step), word(query, 2 * step + 1)});
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (E4m3) logits[i] *= tile.key_scale(i / 2);
      logits[i] *= units_[i % 2];
    }
    if (softcap != 0) {
#pragma unroll
      for (float& logit : logits) logit = softcap * tile::tanh(logit * ptx::reciprocal(softcap));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[i] = tile.seen[i / 2] ? logits[i] : -INFINITY;
  }

  // Turns logits into the weights that `accumulate` takes, and rescales the sums to match.
  __device__ uint2 weigh(float (&weights)[4], const float (&value_scales)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float& front = weights[row];
      float& back = weights[row + 2];
      const float top = fmaxf(max_[row], max_of_quads(fmaxf(front, back)));
      float shrink = exp_of(max_[row] - top);
      front = exp_of(front - top);
      back = exp_of(back - top);
      max_[row] = top;
      sum_[row] = fmaf(sum_[row], shrink, front + back);
      float factor = kBoost;
      if constexpr (E4m3) {
        front *= value_scales[0];
        back *= value_scales[1];
        const float earlier = bound_[row] * shrink;
        bound_[row] = fmaxf(fmaxf(earlier, kLeastBound), max_of_quads(fmaxf(fabsf(front), fabsf(back))));
        const float inverse = ptx::reciprocal(bound_[row]);
        // Exactly 1 while the bound stays, or the reciprocal's error would grow with every tile.
        shrink = earlier == bound_[row] ? 1 : earlier * inverse;
        factor *= inverse;
      }
      front *= factor;
      back *= factor;
#pragma unroll
      for (int i = 0; i < Dim / 8; ++i) out_[i / 2][i % 2 * 2 + row] *= shrink;
    }
    return {transposed(tile::pack2<T>(weights[0], weights[1])),
            transposed(tile::pack2<T>(weights[2], weights[3]))};
  }

  // out_[i] has two neighbouring channels.
  __device__ void accumulate(const Keys& tile, uint2 weights) {
#pragma unroll
    for (int i = 0; i < Dim / 16; ++i) {
      const auto pair = [&](int keys, int channel) {
        const int at = E4m3 ? i / 2 : i;
        const uint32_t even = word(tile.values[2 * keys][at / 4], at % 4);
        const uint32_t odd = word(tile.values[2 * keys + 1][at / 4], at % 4);
        return E4m3 ? widen(__byte_perm(even, odd, i % 2 == 0 ? 0x5140 : 0x7362), channel)
                    : __byte_perm(even, odd, channel == 0 ? 0x5410 : 0x7632);
      };
      ptx::mma<T>(out_[i], {pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)}, weights);
    }
  }

  // Writes each row's mass, and its sum of weighted values in the same units.
  __device__ void finish(int rows, const StreamParts<Dim>& parts) const {
    const auto warp = static_cast<int>(threadIdx.x / 32);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float sum = sum_[row];
#pragma unroll
      for (int lanes = 4; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
      const int own = 2 * member() + row;
      if (own >= rows) continue;
      if (quad() == 0) parts.mass(warp, own) = {max_[row], sum};
      const float factor = (E4m3 ? bound_[row] : 1) / kBoost;
#pragma unroll
      for (int i = 0; i < Dim / 16; ++i) {
        const int channel = E4m3 ? 16 * quad() + 2 * i : 8 * quad() + i / 4 * 64 + i % 4 * 2;
        *reinterpret_cast<float2*>(parts.sums(warp, own) + channel) = {out_[i][row] * factor,
                                                                       out_[i][row + 2] * factor};
      }
    }
  }

 private:
  // The largest weight. It is high in f16, whose range would else lose the many keys behind a sink.
  static constexpr float kBoost = std::is_same_v<T, tile::f16> ? 1 << 15 : 1;

  uint32_t queries_;  // the lane's address for reading them
  float units_[2];    // from a score to a logit
  float max_[2] = {-FLT_MAX, -FLT_MAX};
  float sum_[2] = {};    // the lane's part
  float bound_[2] = {};  // of the weights times their values' scales
  float out_[Dim / 16][4] = {};
};

template <class T, int Dim, bool E4m3>
__global__ void __launch_bounds__(32 * Streaming::most_warps(Dim), 1)
    stream_attention(const __grid_constant__ AttentionParams p, const __grid_constant__ StepParams step) {
  using Warp = WarpStream<T, Dim, E4m3>;
  // Widening e4m3 takes the registers of a second tile, so there L2 holds the next ones.
  constexpr int kDepth = E4m3 ? 1 : std::max(Streaming::kWarpBytes / (2 * kTileKeys * Warp::kRowBytes), 1);
  extern __shared__ __align__(16) float sums[];
  __shared__ ptx::Barrier sent;
  __shared__ typename Warp::Staged staged;
  static_assert(sizeof staged + sizeof sent <= Streaming::kStaticBytes);
  const Block block = Block::of(p);
  const StreamParts<Dim> parts(p, sums, sent);
  if (step.clustered) parts.expect_splits(block);
  if (step.releases_early) ptx::release_next_grid();
  // A short call's time is that of loads in a row: the length, the pages, the keys.
  if (!step.pages_are_settled) ptx::wait_for_previous_grid();
  Walk walk(p, block);
  Source firsts[kDepth];
#pragma unroll
  for (Source& source : firsts) {
    source = walk.next(p, block);
    if (step.pages_are_settled && !step.caches_are_settled) Warp::Keys::draw(p, block.kv_head, source);
  }
  if (!step.caches_are_settled) ptx::follow_previous_grid();

  typename Warp::Keys tiles[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    tiles[i].load_keys(p, block.kv_head, firsts[i]);
    tiles[i].load_values(p, block.kv_head, firsts[i]);
  }
  staged.fill(p, step, block, walk.end());
  Warp warp(staged);
#pragma unroll 1
  while (walk.last_key_in(kDepth) >= 0) {
#pragma unroll
    for (auto& tile : tiles) {
      const Source source = walk.next(p, block);
      if constexpr (E4m3) walk.prefetch(p, block);
      const int last = walk.last_key_in(kDepth + 1);
      const bool has_fresh = static_cast<unsigned>(last) < kTileKeys && staged.ends_on_fresh;
      if (has_fresh) tile.replace_key(last, staged.fresh[0], staged.fresh_scales);
      if (has_fresh && E4m3) tile.replace_value(last, staged.fresh[1]);
      float logits[4];
      warp.score(tile, p.softcap, logits);
      const float value_scales[2] = {tile.value_scale(0), tile.value_scale(1)};
      if constexpr (Dim < 256) tile.load_keys(p, block.kv_head, source);
      const uint2 weights = warp.weigh(logits, value_scales);
      if constexpr (Dim == 256) tile.load_keys(p, block.kv_head, source);  // no registers are left before
      if (has_fresh && !E4m3) tile.replace_value(last, staged.fresh[1]);
      warp.accumulate(tile, weights);
      tile.load_values(p, block.kv_head, source);
    }
  }
  warp.finish(block.rows, parts);
  parts.join(block, step.clustered);
}

template <class T>
StreamingFunction select(int dim) {
  if (dim == 256) return stream_attention<T, 256, false>;
  return dim == 64 ? stream_attention<T, 64, false> : stream_attention<T, 128, false>;
}

}  // namespace

StreamingFunction streaming_function(DType dtype, AttentionShape shape) {
  if (shape.e4m3) return stream_attention<tile::f16, 128, true>;
  return dtype == DType::bf16 ? select<tile::bf16>(shape.dim) : select<tile::f16>(shape.dim);
}

}  // namespace nb::gpu::sm80
