// Reads of global memory that a thread starts for itself, well before it needs them.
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

// Loads 16 bytes that will not be needed again, leaving L1 to other data. Does nothing unless `wanted`.
__device__ inline void load_streaming(uint32_t (&to)[4], const void* from, bool wanted) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.L2::128B.v4.b32 {%0,%1,%2,%3}, "
      "[%4];}"
      : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
      : "l"(from), "r"(static_cast<int>(wanted)));
}

// L2 is coherent, so this is safe even while an earlier grid is still writing the address.
__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace nb::gpu::ptx
