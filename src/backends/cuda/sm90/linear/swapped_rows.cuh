// A lane's part in the product with swapped operands: two or four adjacent rows of weights, and their sums.
#pragma once

#include "backends/cuda/sm90/linear/swapped.hpp"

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

// Slices of 16 rows, in fragments of 8 tokens. A lane has two tokens of each fragment, and counts them in
// turns.
template <int Tokens, int Rows>
struct LaneSums {
  static constexpr int kTurns = Tokens / 4;
  static constexpr int kQuads = kTurns * Rows / 4;

  float slices[Rows / 2][Tokens / 2] = {};

  __device__ float& at(int row, int turn) { return slices[row / 2][turn / 2 * 4 + row % 2 * 2 + turn % 2]; }

  __device__ float4 fragment(int index) const {
    const float* from = slices[index % (Rows / 2)] + index / (Rows / 2) * 4;
    return {from[0], from[1], from[2], from[3]};
  }
  __device__ void add_fragment(int index, float4 terms) {
    float* to = slices[index % (Rows / 2)] + index / (Rows / 2) * 4;
    to[0] += terms.x;
    to[1] += terms.y;
    to[2] += terms.z;
    to[3] += terms.w;
  }

  // The sums of four adjacent rows for one token, in order. Two quads with two rows each trade a token for
  // them.
  __device__ static int quad_token(int index) {
    const int first = threadIdx.x % 4 * 2;
    return Rows == 4 ? index / 2 * 8 + first + index % 2 : index * 8 + first + threadIdx.x / 4 % 2;
  }
  __device__ float4 quad(int index) {
    if constexpr (Rows == 4) {
      float4 rows{at(0, index), at(1, index), at(2, index), at(3, index)};
      if (threadIdx.x & 8) rows = {rows.y, rows.x, rows.w, rows.z};
      return threadIdx.x & 16 ? float4{rows.z, rows.w, rows.x, rows.y} : rows;
    } else {
      const bool odd = threadIdx.x & 4;
      const auto trade = [&](int row) {
        const float first = at(row, 2 * index);
        const float second = at(row, 2 * index + 1);
        const float other = __shfl_xor_sync(~0U, odd ? first : second, 4);
        return odd ? float2{other, second} : float2{first, other};
      };
      const float2 upper = trade(0);
      const float2 lower = trade(1);
      return threadIdx.x & 16 ? float4{lower.x, upper.x, lower.y, upper.y}
                              : float4{upper.x, lower.x, upper.y, lower.y};
    }
  }
};

}  // namespace nb::gpu::linear
