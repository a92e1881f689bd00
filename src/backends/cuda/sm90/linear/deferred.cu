// The exact path of a folded product, for the rows and columns that did not fit. As a rule there is no alarm,
// and every block ends at once. Otherwise each warp takes elements in turn, without tensor cores, and adds
// their blocks in f64, whose range holds any two scales.
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm90/linear/codes.hpp"
#include "backends/cuda/sm90/linear/output.cuh"
#include "backends/cuda/tile/decode.cuh"

namespace nb::gpu::linear {
namespace {

constexpr int kThreads = 512;

struct Piece {
  uint4 halves;  // eight elements as f16
  double scale;
};

__device__ uint4 load_halves(const Codes& codes, int row, int column) {
  const uint8_t* from = codes.data + row * codes.pitch;
  if (!codes.scales) return reinterpret_cast<const uint4*>(from)[column / 8];
  return visit_code(codes.format.code, [&]<CodeType Code>() {
    return tile::decode8<tile::f16, Code>(code_bits(Code) == 4
                                              ? uint2{reinterpret_cast<const uint32_t*>(from)[column / 8], 0}
                                              : reinterpret_cast<const uint2*>(from)[column / 8]);
  });
}

__device__ Piece load_piece(const Codes& codes, int row, int column) {
  const uint4 halves = load_halves(codes, row, column);
  if (!codes.scales) return {halves, 1.0};
  const int64_t block = int64_t{row >> codes.row_shift} * codes.row_scales + (column >> codes.column_shift);
  return {halves, codes.format.scale == ScaleType::e8m0
                      ? decode_e8m0(static_cast<const uint8_t*>(codes.scales)[block])
                      : static_cast<const float*>(codes.scales)[block]};
}

// By a whole warp: an element before its activation.
__device__ float biased_sum(const Codes& input, const Codes& weight, int row, int column, float bias) {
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
  return static_cast<float>(sum + bias);
}

__device__ void compute_element(const Codes& input, const Weights& weights, const Output& output, int row,
                                int column) {
  float value = 1;
#pragma unroll 1
  for (int up = 0; up <= output.gated; ++up) {
    const float sum =
        biased_sum(input, up ? weights.up : weights.main, row, column, column_terms(output, column, up).y);
    value *= up ? sum : tile::activate(output.activation, sum);
  }
  if (threadIdx.x % 32 != 0) return;
  if (output.residual)
    value += tile::load_float(output.residual, output.dtype, row * output.residual_stride + column);
  tile::store_float(output.data, output.dtype, row * output.stride + column, value);
}

__global__ void __launch_bounds__(kThreads)
    compute_nan_lines(const __grid_constant__ Codes input, const __grid_constant__ Weights weights,
                      const __grid_constant__ Output output, uint32_t* alarm) {
  // Lines are the rows, then the columns. The product let this grid start only after the fold had ended.
  const int lines = output.rows + output.columns;
  const auto deferred = [&](int line) {
    if (line < output.rows) return isnan(output.row_factors[line]);
    return isnan(output.column_factors[line - output.rows] + output.up_factors[line - output.rows]);
  };
  ptx::release_next_grid();
  bool raised = threadIdx.x == 0 && __ldcg(alarm) == Folds::kAlarm;
  // An input with f32 scales is not folded, so its NaN rows have raised no alarm.
  if (input.scales && input.format.scale == ScaleType::f32) {
    for (int row = threadIdx.x; row < output.rows; row += kThreads) raised |= isnan(output.row_factors[row]);
  }
  const bool alarmed = __syncthreads_or(raised);
  ptx::wait_for_previous_grid();
  if (!alarmed) return;

  bool any = false;
  for (int line = threadIdx.x; line < lines; line += kThreads) any |= deferred(line);
  if (!__syncthreads_or(any)) {
    *alarm = 0;
    return;
  }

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
        compute_element(input, weights, output, is_row ? line : turn, is_row ? turn : line - output.rows);
      }
      turn -= length;
    }
  }
}

}  // namespace

void compute_deferred(const Queue& queue, const Codes& input, const Weights& weights, const Output& output,
                      uint32_t* alarm) {
  queue.launch(compute_nan_lines, {.grid = queue.device().processors, .block = kThreads, .overlap = true},
               input, weights, output, alarm);
}

}  // namespace nb::gpu::linear
