// The four neighbouring lanes that share a row of a tensor core's fragment, and longer runs of lanes.
#pragma once

namespace nb::gpu::tile {

// A lane is member `member` of quad `quad`, as in ptx/mma.cuh.
__device__ inline int quad() { return static_cast<int>(threadIdx.x % 32 / 4); }
__device__ inline int member() { return static_cast<int>(threadIdx.x % 4); }

__device__ inline float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(0xffffffffU, value, 1));
  return fmaxf(value, __shfl_xor_sync(0xffffffffU, value, 2));
}

__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(0xffffffffU, value, 1);
  return value + __shfl_xor_sync(0xffffffffU, value, 2);
}

// Over each run of `lanes` lanes, a power of two.
__device__ inline float lanes_sum(float value, int lanes = 32) {
#pragma unroll
  for (int reach = 1; reach < 32; reach *= 2) {
    if (reach < lanes) value += __shfl_xor_sync(0xffffffffU, value, reach);
  }
  return value;
}

}  // namespace nb::gpu::tile
