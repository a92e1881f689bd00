// Warpgroup matrix products: D[64, N] (+)= A[64, K] * B[N, K]^T, where K is 32 bytes. sm_90a only.
//
// Thread t of the warpgroup holds rows 16 * (t / 32) + t % 32 / 4 and that plus 8. Its d[i] is in the
// second of them if i & 2, at column 8 * (i / 4) + 2 * (t % 4) + (i & 1).
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/cuda/ptx/wgmma_operands.cuh"

namespace nb::gpu::ptx {

// Element types of A and B. Only 16-bit B may be transposed: stored [K, N], with N contiguous.
enum class Mma : uint8_t {
  bf16,
  f16,
  bf16_transposed,
  f16_transposed,
  e4m3,
  e5m2_e4m3,
  s8,
  u8,
};

template <Mma Kind>
using Accumulator = std::conditional_t<Kind == Mma::s8 || Kind == Mma::u8, int32_t, float>;

// Where a tile sits in shared memory, and how it is swizzled.
struct Descriptor {
  uint32_t low;
  uint32_t high;

  // Rows of `Swizzle` bytes (32, 64 or 128), from an address aligned to eight of them. A transposed
  // tile wider than one row continues `panel_bytes` further on.
  template <int Swizzle>
  __host__ __device__ static constexpr Descriptor of(uint32_t address, uint32_t panel_bytes = 16) {
    constexpr uint32_t kMode = Swizzle == 128 ? 1 : (Swizzle == 64 ? 2 : 3);
    return {(address & 0x3ffffU) >> 4 | panel_bytes >> 4 << 16, 8U * Swizzle >> 4 | kMode << 30};
  }
  // A tile of any size, all of it made of the 128 bytes at an address aligned to 16.
  __host__ __device__ static constexpr Descriptor repeating(uint32_t address) {
    return {(address & 0x3ffffU) >> 4, 0};
  }
  __host__ __device__ constexpr Descriptor operator+(uint32_t bytes) const {
    return {low + (bytes >> 4), high};
  }
};

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of these registers across a fence or a wait.
template <class T, int Count>
__device__ inline void pin(T (&registers)[Count]) {
#pragma unroll
  for (int index = 0; index < Count; ++index) {
    T& value = registers[index];
    if constexpr (std::is_same_v<T, float>) {
      asm volatile("" : "+f"(value)::"memory");
    } else {
      asm volatile("" : "+r"(value)::"memory");
    }
  }
}

namespace detail {

template <Mma Kind, int N>
struct Wgmma;

// The inputs are declared read-write only so that they come first, with the same numbers for every N.
// NOLINTBEGIN(bugprone-macro-parentheses)
// clang-format off
#define NB_WGMMA_DEFINE(N, KIND, TYPES, CONSTRAINT, SHARED_TAIL, REGISTER_TAIL)                        \
  template <>                                                                                          \
  struct Wgmma<Mma::KIND, N> {                                                                         \
    template <bool Shared>                                                                             \
    __device__ static void run(Accumulator<Mma::KIND> (&d)[N / 2], uint4 a, uint64_t b, int add) {     \
      if constexpr (Shared) {                                                                          \
        asm volatile("{.reg .pred p; .reg .b64 a; setp.ne.b32 p, %5, 0; mov.b64 a, {%0,%1};"           \
                     " wgmma.mma_async.sync.aligned.m64n" #N TYPES                                     \
                     " {" NB_WGMMA_NAMES_##N "}, a, %4, p" SHARED_TAIL ";}"                            \
                     : NB_WGMMA_INPUTS, NB_WGMMA_VALUES_##N(CONSTRAINT, d));                           \
      } else {                                                                                         \
        asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0;"                                            \
                     " wgmma.mma_async.sync.aligned.m64n" #N TYPES                                     \
                     " {" NB_WGMMA_NAMES_##N "}, {%0,%1,%2,%3}, %4, p" REGISTER_TAIL ";}"              \
                     : NB_WGMMA_INPUTS, NB_WGMMA_VALUES_##N(CONSTRAINT, d));                           \
      }                                                                                                \
    }                                                                                                  \
  };
#define NB_WGMMA_INPUTS "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w), "+l"(b), "+r"(add)
#define NB_WGMMA_DEFINE_KINDS(N)                                                                \
  NB_WGMMA_DEFINE(N, bf16, "k16.f32.bf16.bf16", "+f", ", 1, 1, 0, 0", ", 1, 1, 0")              \
  NB_WGMMA_DEFINE(N, f16, "k16.f32.f16.f16", "+f", ", 1, 1, 0, 0", ", 1, 1, 0")                 \
  NB_WGMMA_DEFINE(N, bf16_transposed, "k16.f32.bf16.bf16", "+f", ", 1, 1, 0, 1", ", 1, 1, 1")   \
  NB_WGMMA_DEFINE(N, f16_transposed, "k16.f32.f16.f16", "+f", ", 1, 1, 0, 1", ", 1, 1, 1")      \
  NB_WGMMA_DEFINE(N, e4m3, "k32.f32.e4m3.e4m3", "+f", ", 1, 1", ", 1, 1")                       \
  NB_WGMMA_DEFINE(N, e5m2_e4m3, "k32.f32.e5m2.e4m3", "+f", ", 1, 1", ", 1, 1")                  \
  NB_WGMMA_DEFINE(N, s8, "k32.s32.s8.s8", "+r", "", "")
NB_WGMMA_EACH_N(NB_WGMMA_DEFINE_KINDS)
NB_WGMMA_DEFINE(72, e4m3, "k32.f32.e4m3.e4m3", "+f", ", 1, 1", ", 1, 1")
NB_WGMMA_DEFINE(136, e4m3, "k32.f32.e4m3.e4m3", "+f", ", 1, 1", ", 1, 1")
NB_WGMMA_DEFINE(128, u8, "k32.s32.u8.u8", "+r", "", "")
// clang-format on
// NOLINTEND(bugprone-macro-parentheses)

__device__ inline uint64_t bits(Descriptor descriptor) {
  uint64_t value = 0;
  asm("mov.b64 %0, {%1,%2};" : "=l"(value) : "r"(descriptor.low), "r"(descriptor.high));
  return value;
}

}  // namespace detail

// N is twice the size of `d`: 8, or a multiple of 16. e4m3 also has 72 and 136, and u8 only 128.
// Without `add`, D is overwritten.
template <Mma Kind, int Count>
__device__ inline void wgmma(Accumulator<Kind> (&d)[Count], Descriptor a, Descriptor b, bool add = true) {
  detail::Wgmma<Kind, 2 * Count>::template run<true>(d, {a.low, a.high, 0, 0}, detail::bits(b), add);
}

// A from registers: the thread's first row, its second, then both again 16 bytes further along K.
template <Mma Kind, int Count>
__device__ inline void wgmma(Accumulator<Kind> (&d)[Count], uint4 a, Descriptor b, bool add = true) {
  detail::Wgmma<Kind, 2 * Count>::template run<false>(d, a, detail::bits(b), add);
}

}  // namespace nb::gpu::ptx
