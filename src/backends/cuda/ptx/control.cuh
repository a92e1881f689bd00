// Instructions that order threads and grids, and hand out registers.
#pragma once

#include <cstdint>

namespace nb::gpu::ptx {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Marks a value as the same across the warp, so that the compiler keeps it in a uniform register.
__device__ inline int uniform(int value) { return __shfl_sync(0xffffffffU, value, 0); }

// Named barriers. Barrier 0 is __syncthreads().
__device__ inline void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ inline void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Programmatic dependent launch; before sm_90 grids never overlap, and both do nothing.
__device__ inline void wait_for_previous_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
__device__ inline void release_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Both, as most kernels start.
__device__ inline void follow_previous_grid() {
  wait_for_previous_grid();
  release_next_grid();
}

// True in one lane of a converged warp. From sm_90.
__device__ inline bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// Registers per thread for a whole warpgroup. sm_90a only.
template <int Count>
__device__ inline void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
__device__ inline void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace nb::gpu::ptx
