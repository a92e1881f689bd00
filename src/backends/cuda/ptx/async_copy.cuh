// Copies from global to shared memory that each thread starts for itself and waits for in groups.
#pragma once

#include <cstdint>

namespace nb::gpu::ptx {

// Both read `bytes` and fill the rest with zeros. Addresses are aligned to the full size.
__device__ inline void copy_16_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}
__device__ inline void copy_4_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when all but the thread's latest `Pending` groups have landed.
template <int Pending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// The same for a count known at run time; one above `Most` waits as `Most` does.
template <int Most>
__device__ inline void wait_for_copies(int pending) {
  if constexpr (Most > 0) {
    if (pending < Most) return wait_for_copies<Most - 1>(pending);
  }
  wait_for_copies<Most>();
}

// L2 is coherent, so this is safe even while an earlier grid is still writing the address.
__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace nb::gpu::ptx
