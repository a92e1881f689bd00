// Turning (core/turn.hpp) of chunks of 8 elements that a warp holds in registers. Every lane must take part.
//
// Chunks are spread in one of two ways. Either neighbouring lanes hold neighbouring chunks, or each quad
// holds 128 elements, as four stretches of 32. The second way needs half as many shuffles, and none on tensor
// cores.
#pragma once

#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/tile/float_chunk.cuh"
#include "core/turn.hpp"

namespace nb::gpu::tile {

inline constexpr int kStretch = 4 * FloatChunk::kSize;
using QuadRun = FloatChunk[4];

// Between the 16-bit float types and their names.
template <DType Type>
using Half = std::conditional_t<Type == DType::bf16, bf16, f16>;
namespace detail {

__device__ inline void butterfly(float& a, float& b) {
  const float sum = a + b;
  b = a - b;
  a = sum;
}

__device__ inline void pair_lanes(FloatChunk& chunk, int distance) {
  const float sign = (threadIdx.x & distance) != 0 ? -1.0F : 1.0F;
  chunk.apply([=](float own) { return fmaf(own, sign, __shfl_xor_sync(0xffffffffU, own, distance)); });
}

__device__ inline void pair_elements(FloatChunk& chunk, int distance) {
#pragma unroll
  for (int i = 0; i < FloatChunk::kSize; ++i) {
    if ((i & distance) == 0) butterfly(chunk.values[i], chunk.values[i | distance]);
  }
}

// Within a rounding of the same, and with no third register, which a branch around it would have to move.
__device__ inline void butterfly_in_place(float& a, float& b) {
  a += b;
  b = fmaf(b, -2.0F, a);
}

// The pairs that are 32 elements apart or more.
template <void (&Butterfly)(float&, float&) = butterfly>
__device__ inline void pair_stretches(QuadRun& run, int hadamard) {
  if (hadamard > 4 * kStretch) {
#pragma unroll
    for (FloatChunk& chunk : run) pair_lanes(chunk, 4);
  }
#pragma unroll
  for (int distance = 2; distance > 0; distance /= 2) {
    if (hadamard <= distance * kStretch) continue;
#pragma unroll
    for (int i = 0; i < 4 * FloatChunk::kSize; ++i) {
      const int chunk = i / FloatChunk::kSize;
      if ((chunk & distance) == 0)
        Butterfly(run[chunk].values[i % FloatChunk::kSize],
                  run[chunk | distance].values[i % FloatChunk::kSize]);
    }
  }
}

// The pairs within a stretch, and the factor.
__device__ inline void finish_turn(FloatChunk& chunk, float factor) {
  pair_lanes(chunk, 2);
  pair_lanes(chunk, 1);
  pair_elements(chunk, 4);
  pair_elements(chunk, 2);
  pair_elements(chunk, 1);
  chunk.apply([=](float value) { return __fmul_rn(value, factor); });
}

}  // namespace detail

// Bit for bit as defined, where neighbouring lanes hold a run. `lanes` of them do, if its farthest pairs were
// joined already.
template <int Count>
__device__ inline void turn_across_lanes(FloatChunk (&chunks)[Count], int hadamard, int lanes = 32) {
#pragma unroll 1
  for (int distance = min(hadamard / FloatChunk::kSize, lanes) / 2; distance > 2; distance /= 2) {
#pragma unroll
    for (FloatChunk& chunk : chunks) detail::pair_lanes(chunk, distance);
  }
#pragma unroll
  for (FloatChunk& chunk : chunks) detail::finish_turn(chunk, turn_factor(hadamard));
}

// Bit for bit as defined.
__device__ inline void turn_in_quads(QuadRun& run, int hadamard) {
  detail::pair_stretches(run, hadamard);
#pragma unroll
  for (FloatChunk& chunk : run) detail::finish_turn(chunk, turn_factor(hadamard));
}

// The same for bf16 or f16 in a third of the instructions, but with sums in the tensor cores' order, and
// without `turn_factor`. A Sylvester matrix treats all bits of an index alike, so a stretch's elements may be
// dealt to its quad's registers in any regular way: each result takes its element's place.
template <class T>
__device__ inline void turn_by_products(const uint4 (&bits)[4], int hadamard, QuadRun& run) {
  // This lane's part of the matrix of 8: rows 2 * member and the next, of the column that has its quad's
  // number.
  const unsigned quad = threadIdx.x % 32 / 4;
  const float sign = __popc(threadIdx.x % 4 * 2 & quad) % 2 != 0 ? -1.0F : 1.0F;
  const uint32_t signs = pack2<T>(sign, quad % 2 != 0 ? -sign : sign);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    run[i] = {};
    ptx::mma<T>(reinterpret_cast<float (&)[4]>(run[i].values[0]), bits[i], {signs, signs});
    ptx::mma<T>(reinterpret_cast<float (&)[4]>(run[i].values[4]), bits[i], {signs, signs ^ 0x80008000U});
    detail::pair_elements(run[i], 2);
  }
  detail::pair_stretches<detail::butterfly_in_place>(run, hadamard);
}

}  // namespace nb::gpu::tile
