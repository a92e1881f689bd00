// The threads that work on one row: those of one threadIdx.y, which are a warp or else the whole block.
#pragma once

#include <algorithm>

#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/tile/quad.cuh"
#include "core/arithmetic.hpp"

namespace nb::gpu::sm80 {

constexpr int kMaxThreads = 1024;

// Short rows share a block, since blocks of one warp cannot be started as fast as they end.
inline dim3 team_block(int64_t threads) {
  const auto width = static_cast<unsigned>(std::clamp<int64_t>(round_up(threads, 32), 32, kMaxThreads));
  return {width, width == 32 ? 4U : 1U};
}

// A kernel makes each `Use` once, since nothing guards its shared memory afterwards.
template <int Use, class T, class WarpReduce>
__device__ inline T team_reduce(T value, WarpReduce reduce) {
  __shared__ T of_warps[kMaxThreads / 32];
  const unsigned lane = threadIdx.x % 32;
  value = reduce(value);
  if (blockDim.x == 32) return value;
  if (lane == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  return reduce(lane < blockDim.x / 32 ? of_warps[lane] : T{});
}

template <int Use = 0>
__device__ inline float team_sum(float value) {
  return team_reduce<Use>(value, [](float each) { return tile::lanes_sum(each); });
}

__device__ inline uint32_t team_max(uint32_t value) {
  return team_reduce<0>(value, [](uint32_t each) { return __reduce_max_sync(0xffffffffU, each); });
}

}  // namespace nb::gpu::sm80
