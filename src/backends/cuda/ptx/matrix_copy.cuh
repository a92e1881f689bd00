// Moves four 8 x 8 matrices of 16-bit elements between shared memory and a warp's fragments.
// Lane l gives the address of row l % 8 of matrix l / 8.
#pragma once

#include <cstdint>

namespace nb::gpu::ptx {

__device__ inline uint4 load_matrices(uint32_t address) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(address)
               : "memory");
  return r;
}

__device__ inline uint4 load_matrices_transposed(uint32_t address) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(address)
               : "memory");
  return r;
}

// From sm_90.
__device__ inline void store_matrices(uint32_t address, uint4 r) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(r.x),
               "r"(r.y), "r"(r.z), "r"(r.w)
               : "memory");
}

}  // namespace nb::gpu::ptx
