// cp.async for main loops that have no instructions to spare.
#pragma once

#include <cstdint>

namespace nb::gpu::ptx {

// Writes zeros unless `wanted`, and then reads nothing. A run-time size would cost arithmetic on the address.
__device__ inline void copy_16_or_zeros(uint32_t to, const void* from, bool wanted) {
  asm volatile(
      "{.reg .pred skip; setp.eq.b32 skip, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, "
      "skip;}" ::"r"(to),
      "l"(from), "r"(static_cast<int>(wanted))
      : "memory");
}

}  // namespace nb::gpu::ptx
