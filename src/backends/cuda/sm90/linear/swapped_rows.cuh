// A lane's part in the product with swapped operands: two or four adjacent rows of weights, and their sums.
#pragma once

#include "backends/cuda/sm90/linear/swapped.hpp"
#include "backends/cuda/tile/swizzle.hpp"

namespace nb::gpu::linear {

// The rows of a quad's fragments, among its warp's. Their order keeps the quads on different banks.
template <int Rows>
__device__ inline int quad_row(int quad, int index) {
  return Rows * quad + (index ^ quad * Rows / 8);
}
template <int Rows>
__device__ inline int lane_row(int index) {
  return quad_row<Rows>(threadIdx.x % 32 / 4, index);
}

__device__ inline uint32_t from_quad(uint32_t value, int place) { return __shfl_sync(~0U, value, place, 4); }

// Keeps a value in a register, where the compiler would compute it again in each step.
__device__ inline uint32_t kept(uint32_t value) { return __shfl_sync(~0U, value, threadIdx.x % 32); }

// Where a lane points ldmatrix in a stage of weights, for the first 16 bytes of its warp's rows.
template <int Rows>
__device__ inline uint32_t matrix_offset(int warp_row) {
  return kept(
      tile::swizzled<kMmaStepBytes>(warp_row + quad_row<Rows>(threadIdx.x % 8, threadIdx.x % 32 / 8), 0));
}

// Slices of 16 rows, in fragments of 8 tokens. A lane has two tokens of each fragment, and counts them in
// turns.
template <int Tokens, int Rows>
struct LaneSums {
  static constexpr bool kWgmma = Rows == kWgmmaWarpRows / 8;
  static constexpr int kTurns = Tokens / 4;

  alignas(float4) float slices[Rows / 2][Tokens / 2] = {};

  __device__ float& at(int row, int turn) { return slices[row / 2][turn / 2 * 4 + row % 2 * 2 + turn % 2]; }

  // A turn's token is this far from the lane's first.
  __device__ static int first_token() { return threadIdx.x % 4 * 2; }
  __device__ static constexpr int token_offset(int turn) { return turn / 2 * 8 + turn % 2; }

  // Four sums, in the registers' order.
  __device__ float4& fragment(int index) { return reinterpret_cast<float4*>(slices)[index]; }

  // To the warp's columns of a row for each token.
  __device__ void store(float* to, int pitch) {
    to += first_token() * pitch + threadIdx.x % 32 / 4 * Rows;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      float* place = to + token_offset(turn) * pitch;
      if constexpr (Rows == 4) {
        float4 rows{at(0, turn), at(1, turn), at(2, turn), at(3, turn)};
        if (threadIdx.x & 8) rows = {rows.y, rows.x, rows.w, rows.z};
        *reinterpret_cast<float4*>(place) = threadIdx.x & 16 ? float4{rows.z, rows.w, rows.x, rows.y} : rows;
      } else {
        const float2 rows{at(0, turn), at(1, turn)};
        *reinterpret_cast<float2*>(place) = threadIdx.x & 16 ? float2{rows.y, rows.x} : rows;
      }
    }
  }
};

}  // namespace nb::gpu::linear
