// Global loads and stores that are issued where they are written. A load through L1 can so run ahead of its
// use.
#pragma once

#include <cstdint>

namespace nb::gpu::ptx {

__device__ inline uint8_t load_cached(const uint8_t* from) {
  uint32_t value = 0;
  asm volatile("ld.global.ca.u8 %0, [%1];" : "=r"(value) : "l"(from));
  return static_cast<uint8_t>(value);
}

// Zero-extended.
__device__ inline uint32_t load_cached(const uint16_t* from) {
  uint32_t value = 0;
  asm volatile("ld.global.ca.u16 %0, [%1];" : "=r"(value) : "l"(from));
  return value;
}

__device__ inline uint32_t load_cached(const uint32_t* from) {
  uint32_t value = 0;
  asm volatile("ld.global.ca.u32 %0, [%1];" : "=r"(value) : "l"(from));
  return value;
}

__device__ inline uint4 load_cached(const uint4* from) {
  uint4 value;
  asm volatile("ld.global.ca.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from));
  return value;
}

// With no branch, which the compiler would put around the value's computation too.
__device__ inline void store_if(bool wanted, uint32_t* to, uint32_t value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2;}" ::"r"(static_cast<int>(wanted)),
      "l"(to), "r"(value)
      : "memory");
}

}  // namespace nb::gpu::ptx
