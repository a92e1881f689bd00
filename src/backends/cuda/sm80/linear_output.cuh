// The epilogue of the mma.sync linear kernels: row scales, bias, activation and residual.
#pragma once

#include "backends/cuda/sm80/linear_params.hpp"
#include "backends/cuda/tile/activation.cuh"
#include "backends/cuda/tile/element.cuh"

namespace nb::gpu::sm80 {

__device__ inline float row_scale(const RowScales& scales, int64_t row) {
  return scales.data ? scales.data[row * scales.stride] : 1.0F;
}

// Finishes the sums of one weight row, which is one column of the output.
struct OutputColumn {
  float scale;
  float bias;

  __device__ static OutputColumn of(const LinearParams& p, int64_t column) {
    return {row_scale(p.weight.row_scales, column),
            p.bias ? tile::load_float(p.bias, p.bias_type, column) : 0.0F};
  }

  __device__ void store(const LinearParams& p, int64_t token, int64_t column, float sum,
                        float token_scale) const {
    float value = tile::activate(p.epilogue, fmaf(sum * scale, token_scale, bias));
    if (p.residual) value += tile::load_float(p.residual, p.out_type, token * p.residual_stride + column);
    tile::store_float(p.out, p.out_type, token * p.out_stride + column, value);
  }
};

struct BlockTile {
  int split;
  RowRange rows;
  RowRange tokens;
};

// The epilogue's operands, in shared memory. They are loaded at the start, when the wait for them is free.
template <int Tokens, int Rows>
struct Finishing {
  OutputColumn columns[Rows];
  float token_scales[Tokens];

  __device__ void load(const LinearParams& p, const BlockTile& tile) {
    if (p.partials) return;
    if (threadIdx.x < tile.rows.count)
      columns[threadIdx.x] = OutputColumn::of(p, tile.rows.first + threadIdx.x);
    if (threadIdx.x < tile.tokens.count)
      token_scales[threadIdx.x] = row_scale(p.input.row_scales, tile.tokens.first + threadIdx.x);
  }

  __device__ void store(const LinearParams& p, const BlockTile& tile, int token, int row, float sum) const {
    if (p.partials) {
      p.partials[(tile.split * p.input.rows + tile.tokens.first + token) * p.weight.rows + tile.rows.first +
                 row] = sum;
    } else {
      columns[row].store(p, tile.tokens.first + token, tile.rows.first + row, sum, token_scales[token]);
    }
  }
};

// Writes a warp's sums[16 rows][8 tokens][fragment] to shared memory, as a row of `pitch` for each token.
template <int Tiles, int Groups>
__device__ inline void stage_sums(float* to, int pitch, const float (&sums)[Tiles][Groups][4]) {
  to += threadIdx.x % 4 * 2 * pitch + threadIdx.x % 32 / 4;
#pragma unroll
  for (int group = 0; group < Groups; ++group) {
#pragma unroll
    for (int i = 0; i < 4 * Tiles; ++i)
      to[(8 * group + i % 2) * pitch + i / 2 * 8] = sums[i / 4][group][i % 4];
  }
}

}  // namespace nb::gpu::sm80
