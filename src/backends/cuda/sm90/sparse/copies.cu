// Copies Q, K and V in the order of grouping.cu, and measures each block on the way. Then puts the results
// back.
#include "backends/cuda/sm90/sparse/rows.cuh"

namespace nb::gpu::sm90 {
namespace {

using tile::FloatChunk;

constexpr int kCopyThreads = 256;

// A block of tokens in the registers of kCopyThreads. Each has one chunk of several rows.
template <class T, int Dim>
class BlockRows {
 public:
  static constexpr int kChunks = Dim / 8;
  static constexpr int kRows = kSparseBlock * kChunks / kCopyThreads;

  __device__ static int channel() { return static_cast<int>(threadIdx.x) % kChunks * 8; }
  __device__ static int place(int i) {
    return static_cast<int>(blockIdx.x * kSparseBlock + (i * kCopyThreads + threadIdx.x) / kChunks);
  }

  __device__ explicit BlockRows(const Side& side) : side_(side) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      tokens[i] = place(i) < side.tokens.count ? side.tokens.token(side.head.index, place(i)) : -1;
  }

  // From the tokens' order to the places', or back.
  __device__ __forceinline__ void copy(const HeadSource& from, const HeadSource& to, bool back) {
    const auto [batch, head, index] = side_.head;
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      bits_[i] = from.load(batch, head, back && tokens[i] >= 0 ? place(i) : tokens[i], channel());
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (tokens[i] >= 0) to.store(batch, head, back ? tokens[i] : place(i), channel(), bits_[i]);
    }
  }

  // Of a whole block. No other stands in.
  __device__ __forceinline__ FloatChunk mean() const {
    __shared__ __align__(16) float parts[kCopyThreads / 32][Dim];
    FloatChunk sum{};
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      sum.apply(floats<T>(bits_[i]), [](float a, float b) { return fmaf(b, 1.0F / kSparseBlock, a); });
#pragma unroll
    for (int reach = kChunks; reach < 32; reach *= 2)
      sum.apply([=](float value) { return value + __shfl_xor_sync(~0U, value, reach); });
    __syncthreads();
    if (lane() < kChunks) *reinterpret_cast<FloatChunk*>(parts[warp()] + channel()) = sum;
    __syncthreads();
    if (threadIdx.x < Dim) {
#pragma unroll
      for (int other = 1; other < kCopyThreads / 32; ++other)
        parts[0][threadIdx.x] += parts[other][threadIdx.x];
    }
    __syncthreads();
    return FloatChunk::load(parts[0], DType::f32, channel());
  }

  // A row's squared distance.
  __device__ __forceinline__ float distance(int i, const FloatChunk& centre,
                                            const FloatChunk& weights) const {
    FloatChunk chunk = floats<T>(bits_[i]);
    float sum = 0;
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      const float away = chunk.values[at] - centre.values[at];
      sum = fmaf(away * weights.values[at], away, sum);
    }
    return tile::lanes_sum(sum, kChunks);
  }

  int tokens[kRows];

 private:
  const Side& side_;
  uint4 bits_[kRows];
};

template <class T, int Dim>
__global__ void __launch_bounds__(kCopyThreads, Dim == 64 ? 2 : 1)
    gather(const __grid_constant__ SparseParams p) {
  using Rows = BlockRows<T, Dim>;
  __shared__ float2 of_warps[kCopyThreads / 32];
  const Side side = Side::of(p);
  const auto [batch, head, index] = side.head;
  const auto block = static_cast<int>(blockIdx.x);
  ptx::follow_previous_grid();
  if (block >= side.tokens.blocks) return;
  Rows rows(side);
  rows.copy(side.tokens.given, side.tokens.grouped, false);
  if (side.is_flat()) {
    if (side.of_keys) rows.copy(p.values, p.grouped_values, false);
    return;
  }
  const FloatChunk weights = FloatChunk::load(side.tokens.weights, DType::f32, index * Dim + Rows::channel());
  const FloatChunk mean = rows.mean();
  float farthest = 0;
#pragma unroll
  for (int i = 0; i < Rows::kRows; ++i) {
    const float distance = rows.distance(i, mean, weights);
    farthest = ptx::max_or_nan(farthest, distance);
    if (Rows::channel() != 0 || rows.tokens[i] < 0) continue;
    if (side.of_keys) p.key_places[side.start() + rows.tokens[i]] = Rows::place(i);
    if (!side.of_keys) p.distances[side.start() + Rows::place(i)] = isfinite(distance) ? distance : 0;
  }
  if (!side.of_keys) return;

  rows.copy(p.values, p.grouped_values, false);
  const FloatChunk mean_value = rows.mean();
  if (threadIdx.x < Rows::kChunks) {
    p.mean_keys.store(batch, head, block, Rows::channel(), mean.pack(tile::kTypeOf<T>));
    p.mean_values.store(batch, head, block, Rows::channel(), mean_value.pack(tile::kTypeOf<T>));
  }
  const float* moments = p.value_moments + index * 2 * Dim;
  const FloatChunk centre = FloatChunk::load(moments, DType::f32, Rows::channel());
  FloatChunk units;
  units.apply([unit = 1 / (moments[Dim] + FLT_MIN)](float /*unset*/) { return unit; });
  float spread = 0;
#pragma unroll
  for (int i = 0; i < Rows::kRows; ++i)
    spread += rows.distance(i, centre, units) / (kSparseBlock * Rows::kChunks);
  const float2 of_warp{warp_amax(farthest), tile::lanes_sum(spread)};
  if (lane() == 0) of_warps[warp()] = of_warp;
  __syncthreads();
  if (threadIdx.x != 0) return;
  float2 all{};
  for (const float2 each : of_warps) all = {ptx::max_or_nan(all.x, each.x), all.y + each.y};
  // A stand-in errs more than in proportion to the spread of its scores, times that of its values.
  constexpr float kWidest = 8;  // so that a few wide blocks leave the others some levels
  const float radius = sqrtf(all.x);
  p.pools[int64_t{index} * side.tokens.blocks + block] = {radius,
                                                          all.x * __expf(fminf(radius, kWidest)) * all.y};
}

template <class T, int Dim>
__global__ void __launch_bounds__(kCopyThreads) scatter(const __grid_constant__ SparseParams p) {
  const Side side = Side::of(p);
  ptx::follow_previous_grid();
  BlockRows<T, Dim>(side).copy(p.grouped_out, p.out, true);
}

}  // namespace

void Sparse::copy_in_order(const Queue& queue) const {
  with_types([&]<class T, int Dim>() {
    queue.launch(gather<T, Dim>, {.grid = grid_of_sides(params_), .block = kCopyThreads, .overlap = true},
                 params_);
  });
}

void Sparse::restore_order(const Queue& queue) const {
  with_types([&]<class T, int Dim>() {
    queue.launch(
        scatter<T, Dim>,
        {.grid = dim3(params_.queries.blocks, params_.all_heads()), .block = kCopyThreads, .overlap = true},
        params_);
  });
}

}  // namespace nb::gpu::sm90
