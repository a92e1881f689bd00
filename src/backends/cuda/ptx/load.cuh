// Global loads through L1 that are issued where they are written, and so can run ahead of their use.
#pragma once

#include <cstdint>

namespace nb::gpu::ptx {

__device__ inline uint8_t load_cached(const uint8_t* from) {
  uint32_t value = 0;
  asm volatile("ld.global.ca.u8 %0, [%1];" : "=r"(value) : "l"(from));
  return static_cast<uint8_t>(value);
}

__device__ inline uint32_t load_cached(const uint32_t* from) {
  uint32_t value = 0;
  asm volatile("ld.global.ca.u32 %0, [%1];" : "=r"(value) : "l"(from));
  return value;
}

}  // namespace nb::gpu::ptx
