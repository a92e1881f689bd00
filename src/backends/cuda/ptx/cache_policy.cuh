// Loads and copies that tell L2 how long to keep their bytes.
#pragma once

#include <cuda.h>

#include "backends/cuda/ptx/mbarrier.cuh"

namespace nb::gpu::ptx {

// For bytes that are read once.
__device__ inline uint64_t evict_first() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Passes L1 by.
__device__ inline uint4 load_16(const void* from, uint64_t policy) {
  uint4 value;
  asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from), "l"(policy));
  return value;
}

// From sm_90.
__device__ inline void tma_load(void* to, const CUtensorMap& map, int32_t column, int32_t row, Barrier& done,
                                uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done.state)), "l"(policy)
      : "memory");
}

}  // namespace nb::gpu::ptx
