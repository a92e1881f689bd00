// The special-function unit's approximations, without the library's range handling around them.
#pragma once

namespace nb::gpu::ptx {

__device__ inline float exp2(float x) {
  float y = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float reciprocal(float x) {
  float y = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// A maximum that keeps NaN, which fmaxf drops.
__device__ inline float max_or_nan(float a, float b) {
  float y = 0;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

}  // namespace nb::gpu::ptx
