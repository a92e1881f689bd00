// The four neighbouring lanes that share a row of a tensor core's fragment.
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

}  // namespace nb::gpu::tile
