// The exact path of a folded product, for the rows and columns that did not fit e4m3. Every block
// looks through the factors, and as a rule finds no NaN and ends. Otherwise each warp takes elements in
// turn, without tensor cores, and adds their blocks in f64, whose range holds any two scales.
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm90/linear/codes.hpp"
#include "backends/cuda/tile/activation.cuh"
#include "backends/cuda/tile/decode.cuh"

namespace nb::gpu::linear {
namespace {

constexpr int kThreads = 1024;

struct Piece {
  uint4 halves;  // eight codes as f16
  double scale;
};

__device__ Piece load_piece(const Codes& codes, int row, int column) {
  const uint8_t* from = codes.data + row * codes.pitch;
  Piece piece{{}, 1.0};
  if (codes.format.code == CodeType::e2m1) {
    piece.halves =
        tile::decode8<tile::f16, CodeType::e2m1>({reinterpret_cast<const uint32_t*>(from)[column / 8], 0});
  } else {
    piece.halves = tile::decode8<tile::f16, CodeType::e4m3>(reinterpret_cast<const uint2*>(from)[column / 8]);
  }
  if (codes.format.scale == ScaleType::e8m0) {
    piece.scale = decode_e8m0(static_cast<const uint8_t*>(
        codes.scales)[int64_t{row} * codes.row_scales + (column >> codes.column_shift)]);
  }
  return piece;
}

// By a whole warp.
__device__ void compute_element(const Codes& input, const Codes& weight, const Output& output, int row,
                                int column) {
  double sum = 0;
#pragma unroll 2
  for (int first = threadIdx.x % 32 * 8; first < input.columns; first += 32 * 8) {
    const Piece x = load_piece(input, row, first);
    const Piece w = load_piece(weight, column, first);
    const auto dot = [](uint32_t left, uint32_t right) {
      const float2 a = tile::unpack2<tile::f16>(left);
      const float2 b = tile::unpack2<tile::f16>(right);
      return a.x * b.x + a.y * b.y;
    };
    const float codes = dot(x.halves.x, w.halves.x) + dot(x.halves.y, w.halves.y) +
                        dot(x.halves.z, w.halves.z) + dot(x.halves.w, w.halves.w);
    sum += codes * (x.scale * w.scale);
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(~0U, sum, lanes);
  if (threadIdx.x % 32 != 0) return;

  if (input.format.scale == ScaleType::f32) sum *= output.row_factors[row];
  if (output.bias) sum += tile::load_float(output.bias, output.bias_dtype, column);
  float value = tile::activate(output.activation, static_cast<float>(sum));
  if (output.residual)
    value += tile::load_float(output.residual, output.dtype, row * output.residual_stride + column);
  tile::store_float(output.data, output.dtype, row * output.stride + column, value);
}

__global__ void __launch_bounds__(kThreads)
    compute_nan_lines(const __grid_constant__ Codes input, const __grid_constant__ Codes weight,
                      const __grid_constant__ Output output) {
  // Lines are the rows, then the columns. The product let this grid start only after the fold had ended.
  const int lines = output.rows + output.columns;
  const auto deferred = [&](int line) {
    return isnan(line < output.rows ? output.row_factors[line] : output.column_factors[line - output.rows]);
  };
  ptx::release_next_grid();
  bool any = false;
#pragma unroll 8
  for (int line = threadIdx.x; line < lines; line += kThreads) any |= deferred(line);
  any = __syncthreads_or(any);
  ptx::wait_for_previous_grid();
  if (!any) return;

  const int warps = gridDim.x * kThreads / 32;
  int turn = (blockIdx.x * kThreads + threadIdx.x) / 32;  // carries over, so that short lines spread too
  for (int first = 0; first < lines; first += 32) {
    const int own = first + threadIdx.x % 32;
    for (uint32_t found = __ballot_sync(~0U, own < lines && deferred(own)); found != 0; found &= found - 1) {
      const int line = first + __ffs(found) - 1;
      const bool is_row = line < output.rows;
      const int length = is_row ? output.columns : output.rows;
      for (; turn < length; turn += warps) {
        if (!is_row && deferred(turn)) continue;
        compute_element(input, weight, output, is_row ? line : turn, is_row ? turn : line - output.rows);
      }
      turn -= length;
    }
  }
}

}  // namespace

void compute_deferred(const Queue& queue, const Codes& input, const Codes& weight, const Output& output) {
  queue.launch(compute_nan_lines, {.grid = queue.device().processors, .block = kThreads, .overlap = true},
               input, weight, output);
}

}  // namespace nb::gpu::linear
