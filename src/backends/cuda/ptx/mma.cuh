// Warp matrix products: D[16, 8] += A[16, K] * B[8, K]^T, where K is 32 bytes.
//
// Lane l is member t = l % 4 of quad g = l / 4. Its `a` holds bytes 4t to 4t + 3 of rows g and g + 8, then
// both again 16 bytes further on; its `b` holds the same bytes of row g. Its d[i] is in row g + 8 * (i / 2),
// at column 2t + i % 2.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <type_traits>

namespace nb::gpu::ptx {

// NOLINTBEGIN(bugprone-macro-parentheses)
#define NB_MMA(SHAPE_AND_TYPES, CONSTRAINT)                                                        \
  asm("mma.sync.aligned." SHAPE_AND_TYPES " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : CONSTRAINT(d[0]), CONSTRAINT(d[1]), CONSTRAINT(d[2]), CONSTRAINT(d[3])                     \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
// NOLINTEND(bugprone-macro-parentheses)

// T is bf16 or f16.
template <class T>
__device__ inline void mma(float (&d)[4], uint4 a, uint2 b) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    NB_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else {
    NB_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  }
}

__device__ inline void mma_int8(int32_t (&d)[4], uint4 a, uint2 b) {
  NB_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

// Only `a` is unsigned.
__device__ inline void mma_uint8(int32_t (&d)[4], uint4 a, uint2 b) {
  NB_MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
}

// From sm_89.
__device__ inline void mma_e4m3(float (&d)[4], uint4 a, uint2 b) {
  NB_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
}

#undef NB_MMA

// Integer sums that start from these bits read as the float kIntegerOrigin + sum while |sum| <= 2^22, which
// saves a slow conversion.
constexpr int32_t kIntegerOriginBits = 0x4b400000;
constexpr float kIntegerOrigin = 12582912.0F;

}  // namespace nb::gpu::ptx
