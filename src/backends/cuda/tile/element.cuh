// Conversions between f32 and the element types, packed in registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/tensor.hpp"

namespace nb::gpu::tile {

using bf16 = __nv_bfloat16;
using f16 = __half;

template <class T>
inline constexpr DType kTypeOf = std::is_same_v<T, bf16> ? DType::bf16 : DType::f16;

// Two 16-bit floats, the first in the low half. `Saturates` keeps f16 finite.
template <class T, bool Saturates = false>
__device__ inline uint32_t pack2(float first, float second) {
  uint32_t bits = 0;
  if constexpr (std::is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  } else if constexpr (Saturates) {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  }
  return bits;
}

template <class T>
__device__ inline float2 unpack2(uint32_t bits) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)};
  } else {
    return __half22float2(__half2_raw{static_cast<uint16_t>(bits), static_cast<uint16_t>(bits >> 16)});
  }
}

// The same for a type known only at run time, which must be bf16 or f16.
__device__ inline uint32_t pack2(DType dtype, float first, float second) {
  return dtype == DType::bf16 ? pack2<bf16>(first, second) : pack2<f16>(first, second);
}
__device__ inline float2 unpack2(DType dtype, uint32_t bits) {
  return dtype == DType::bf16 ? unpack2<bf16>(bits) : unpack2<f16>(bits);
}

// Four e4m3 codes, rounded to nearest even and saturated. From sm_89.
__device__ inline uint32_t pack4_e4m3(float a, float b, float c, float d) {
  uint32_t bits = 0;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, "
      "%3;"
      " mov.b32 %0, {low, high};}"
      : "=r"(bits)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bits;
}

// One element of any float type.
__device__ inline float load_float(const void* base, DType dtype, int64_t index) {
  if (dtype == DType::f32) return static_cast<const float*>(base)[index];
  return unpack2(dtype, static_cast<const uint16_t*>(base)[index]).x;
}

__device__ inline void store_float(void* base, DType dtype, int64_t index, float value) {
  if (dtype == DType::f32) {
    static_cast<float*>(base)[index] = value;
  } else {
    static_cast<uint16_t*>(base)[index] = static_cast<uint16_t>(pack2(dtype, value, 0));
  }
}

}  // namespace nb::gpu::tile
