// The pass that takes each channel's statistics, for attention_pack.cuh, from a few hundred tokens.
//
// The whole call waits for it, and most of its time goes to fetching its own instructions. So one short loop
// serves Q, K and V, and the usual calls get copies with no branch to jump over.
#pragma once

#include "backends/cuda/sm90/attention_pack.cuh"
#include "core/balance.hpp"

namespace nb::gpu::sm90 {

constexpr int kSampleThreads = 512;

// Of all the caller's tokens as they are, of those that are not padding, or of any other kind.
enum class Sampling : uint8_t { plain, padded, any };

// By whole warps: the geometric mean of the widths that are not empty.
template <int Dim>
__device__ inline float typical_width(const float (&widths)[Dim]) {
  float logs = 0;
  float count = 0;
#pragma unroll
  for (int first = 0; first < Dim; first += 32) {
    const float width = widths[first + threadIdx.x % 32];
    if (width > kLeastScale * kLeastScale) logs += __log2f(width), count += 1;
  }
  return ptx::exp2(__fdividef(tile::lanes_sum(logs), fmaxf(tile::lanes_sum(count), 1)));
}

// One block per KV head for Q and K, and one for V (blockIdx.y is 1), over 8 tokens per thread.
template <int Dim, class T, Sampling Kind>
__global__ void __launch_bounds__(kSampleThreads)
    sample_kernel(const __grid_constant__ PackParams<Dim> params) {
  constexpr bool kPlain = Kind == Sampling::plain;
  constexpr bool kAny = Kind == Sampling::any;
  constexpr int kChunks = Dim / 8;
  constexpr int kRows = 8;
  constexpr int kWarps = kSampleThreads / 32;
  constexpr float kShare = float{kChunks} / (kSampleThreads * kRows);
  // For K or V, then for Q: each warp's sums, and its squares or, for V, its largest magnitudes.
  __shared__ float2 partial[2][kWarps][Dim];
  __shared__ float widths[2][Dim];
  const bool of_values = blockIdx.y == 1;
  const int batch = tile::divide(blockIdx.x, params.packed.heads);
  const int head = tile::remainder(blockIdx.x, params.packed.heads);
  const int lane = static_cast<int>(threadIdx.x) / kChunks;
  const int channel = static_cast<int>(threadIdx.x) % kChunks * 8;
  const int query_head = head * params.query_heads + tile::remainder(lane, params.query_heads);
  if (kPlain || !params.beside) ptx::wait_for_previous_grid();
  ptx::release_next_grid();
  if (params.doubted != nullptr && blockIdx.x + blockIdx.y + threadIdx.x == 0) *params.doubted = 0;

  const uint32_t* used = kAny ? params.used_blocks(batch, head) : nullptr;
  const int first_used = used == nullptr ? 0 : params.used.next(used, 0) * kPackedKeys;
  int length = kPlain ? params.schedule.length(batch) : params.schedule.closed_length(batch);
  if (first_used >= length) length = 0;
  const bool ordered = kAny && params.ordered();
  const int query_count = ordered ? tile::kLeadQueries : params.schedule.queries;
  if (ordered) length = std::clamp(query_count + params.schedule.shift(batch), 0, length);
  if (ordered && of_values && threadIdx.x == 0)
    params.packed.finite_keys[blockIdx.x] = tile::kMaxTokens + kPackedKeys;
  // Steps of the golden ratio cover the tokens evenly, and follow no period of an image or a video.
  const auto token_of = [&](int row, int tokens) {
    return tokens == 0 ? -1 : static_cast<int>(__umulhi((lane * kRows + row) * 0x9e3779b9U, tokens));
  };
  const auto in_used_block = [&](int key) {
    const int block = params.used.next(used, key / kPackedKeys);
    return min((block < params.used.units ? block * kPackedKeys : first_used) + key % kPackedKeys,
               length - 1);
  };
  int keys[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) keys[row] = token_of(row, length);
  if (used != nullptr && length > 0) {
#pragma unroll
    for (int& key : keys) key = in_used_block(key);
  }
  if constexpr (!kPlain) params.find_tokens(batch, length, keys);
  const HeadSource& source = of_values ? params.value : params.key;
  uint4 bits[kRows][1];
  uint4 queries[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    bits[row][0] = source.load(batch, head, keys[row], channel);
    queries[row] = params.query.load(batch, query_head, token_of(row, of_values ? 0 : query_count), channel);
  }
  if (kAny && !of_values && length > 0 && !params.rotation.empty()) {
    params.rotation.template apply<T, kChunks, kRows / 2>(bits, batch, [&](int row) {
      return used == nullptr ? token_of(row, length) : in_used_block(token_of(row, length));
    });
  }

  const auto join = [&](float a, float b) { return of_values ? fmaxf(a, b) : a + b; };
#pragma unroll 1
  for (int pass = 0; pass < (of_values ? 1 : 2); ++pass) {
    float sums[8]{};
    float squares[8]{};
    float largest[8]{};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float values[8];
      unpack8<T>(bits[row][0], values);
      bits[row][0] = queries[row];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (!isfinite(values[i])) continue;
        sums[i] += values[i];
        squares[i] = fmaf(values[i], values[i], squares[i]);
        largest[i] = fmaxf(largest[i], fabsf(values[i]));
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float2 both{sums[i], of_values ? largest[i] : squares[i]};
#pragma unroll
      for (int step = kChunks; step < 32; step *= 2)
        both = {both.x + __shfl_xor_sync(~0U, both.x, step),
                join(both.y, __shfl_xor_sync(~0U, both.y, step))};
      partial[pass][threadIdx.x / 32][channel + i] = both;
    }
  }
  __syncthreads();

  const unsigned own = threadIdx.x % Dim;
  const unsigned pass = threadIdx.x / Dim;
  float mean = 0;
  if (pass < (of_values ? 1 : 2)) {
    float second = 0;
#pragma unroll 4
    for (const auto& warp : partial[pass]) {
      mean = fmaf(warp[own].x, kShare, mean);
      second = join(second, warp[own].y);
    }
    widths[pass][own] = of_values ? second : fmaxf(second * kShare - (pass == 0 ? mean * mean : 0), 0);
  }
  __syncthreads();
  if (!kPlain) ptx::wait_for_previous_grid();
  if (pass > 0) return;
  HeadStatistics<Dim>& statistics = params.packed.statistics[blockIdx.x];
  const float typical = typical_width(widths[0]);
  if (of_values) {
    // The sample's largest becomes 32, which leaves room for 14 times that. A channel that looked
    // empty must not get so fine a scale that one value in it would coarsen its whole block.
    statistics.value_scale[own] = params.packed.scale(fmaxf(widths[0][own], typical * 0x1p-8F), 32);
    return;
  }
  statistics.mean[own] = isfinite(mean) ? mean : 0;
  const float in_keys = sqrtf(__fdividef(widths[0][own], typical));
  const float in_queries = sqrtf(__fdividef(widths[1][own], typical_width(widths[1])));
  // A channel that is narrow in the first keys can grow as RoPE turns it, so those are no reason to widen it.
  const float spread = balanced_spread(in_keys, in_queries);
  statistics.spread[own] = params.packed.scale(ordered ? fmaxf(spread, 1) : spread, 1);
}

template <int Dim, class T>
auto sample_kernel_for(const PackParams<Dim>& params) {
  if (!params.rotation.empty() || params.used.words != nullptr || params.ordered())
    return sample_kernel<Dim, T, Sampling::any>;
  return params.schedule.order == nullptr ? sample_kernel<Dim, T, Sampling::plain>
                                          : sample_kernel<Dim, T, Sampling::padded>;
}

}  // namespace nb::gpu::sm90
