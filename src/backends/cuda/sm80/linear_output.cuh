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
  int first_weight = 0;  // the weight's row for column 0 of the output

  __device__ int64_t first_column() const { return rows.first - first_weight; }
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
      columns[row].store(p, tile.tokens.first + token, tile.first_column() + row, sum, token_scales[token]);
    }
  }

  // The whole tile, from a row of `pitch` sums for each token. A thread takes four columns of every fourth
  // token.
  __device__ void store_quads(const LinearParams& p, const BlockTile& tile, const float* sums,
                              int pitch) const {
    const auto row = static_cast<int>(threadIdx.x % (p.tile_rows / 4) * 4);
    if (row >= tile.rows.count) return;
    const OutputColumn own[] = {columns[row], columns[row + 1], columns[row + 2], columns[row + 3]};
    const auto quad = [&](int token, int64_t stride) {
      return ((tile.tokens.first + token) * stride + tile.first_column() + row) / 4;
    };
#pragma unroll 2
    for (auto token = static_cast<int>(threadIdx.x / (p.tile_rows / 4)); token < tile.tokens.count;
         token += 4) {
      const uint2 residual =
          p.residual ? static_cast<const uint2*>(p.residual)[quad(token, p.residual_stride)] : uint2{};
      const float4 four = *reinterpret_cast<const float4*>(sums + token * pitch + row);
      float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = fmaf(values[i] * own[i].scale, token_scales[token], own[i].bias);
      if (p.epilogue != Epilogue::none) {
#pragma unroll
        for (float& value : values) value = tile::activate(p.epilogue, value);
      }
      const auto pair = [&](int first, uint32_t terms) {
        const float2 added = tile::unpack2(p.out_type, terms);
        return tile::pack2(p.out_type, values[first] + added.x, values[first + 1] + added.y);
      };
      static_cast<uint2*>(p.out)[quad(token, p.out_stride)] = {pair(0, residual.x), pair(2, residual.y)};
    }
  }
};

// Writes a warp's sums[16 rows][8 tokens][fragment] to shared memory, as a row of `pitch` for each token.
template <class Sum, int Tiles, int Groups>
__device__ inline void stage_sums(float* to, int pitch, const Sum (&sums)[Tiles][Groups][4]) {
  to += threadIdx.x % 4 * 2 * pitch + threadIdx.x % 32 / 4;
#pragma unroll
  for (int group = 0; group < Groups; ++group) {
#pragma unroll
    for (int i = 0; i < 4 * Tiles; ++i) {
      const Sum sum = sums[i / 4][group][i % 4];
      to[(8 * group + i % 2) * pitch + i / 2 * 8] = static_cast<float>(sum);
    }
  }
}

}  // namespace nb::gpu::sm80
