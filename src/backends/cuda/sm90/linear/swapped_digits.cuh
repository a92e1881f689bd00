// The product of up to four tokens with turned INT8 weights, which then need no decoding. That lets a block
// that has waited for its input catch up with the weights that arrived meanwhile.
//
// Each turned run of 128 elements becomes integers of 15 bits under a power of two, which is finer than bf16.
// An integer's two bytes are signed digits, and take two of the eight columns of an INT8 mma.sync. Both sums
// then lie in one lane, which joins them.
#pragma once

#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/sm90/linear/swapped_block.cuh"
#include "backends/cuda/tile/decode.cuh"
#include "backends/cuda/tile/turn.cuh"

namespace nb::gpu::linear {

struct Digits {
  static constexpr int kRows = kMmaWarpRows / 8;
  using Block = SwappedBlock<8, kRows>;

  // Of a run's unit among a token's bytes in a step. It lies in the padding, behind the run's moments.
  static constexpr int kUnitOffset = 2 * kMmaStepBytes + 16;

  // Leaves an integer plus 128 in the mantissa. That rounds its high digit, and offsets the low one.
  static constexpr float kShift = ptx::kIntegerOrigin + 128;

  // The high digits and the low ones of four integers that have had kShift added.
  __device__ static uint2 split(const float (&shifted)[4]) {
    const auto pair = [&](int at) {
      return __byte_perm(__float_as_uint(shifted[at]), __float_as_uint(shifted[at + 1]), 0x4051);
    };
    return {__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(0), pair(2), 0x7632) ^ 0x80808080U};
  }

  // One of a lane's rows, from the sums of both digits.
  __device__ static float joined(const int32_t (&parts)[2][4], int row) {
    const int32_t* pair = parts[row / 2] + row % 2 * 2;
    return static_cast<float>(pair[0] * 256 + pair[1]);
  }

  // By whole warps: a run's largest magnitude, or NaN.
  __device__ static float largest(const tile::QuadRun& run) {
    float found = 0;
#pragma unroll
    for (const tile::FloatChunk& chunk : run) {
#pragma unroll
      for (const float value : chunk.values) found = ptx::max_or_nan(found, fabsf(value));
    }
#pragma unroll
    for (int lanes = 1; lanes < 4; lanes *= 2)
      found = ptx::max_or_nan(found, __shfl_xor_sync(~0U, found, lanes));
    return found;
  }

  struct TurnedRun {
    tile::QuadRun values;
    float largest;  // of those, or NaN
    float factor;   // that makes them the turned run
  };

  // By whole warps. A run near either end of bf16's range is moved inwards first, by a power of two, so that
  // its turn does not overflow and its largest value has a reciprocal.
  template <class T>
  __device__ __forceinline__ static void turn(uint4 (&bits)[4], int hadamard, TurnedRun& run) {
    const auto turn_at = [&](float scale) {
      tile::turn_by_products<T>(bits, hadamard, run.values);
      run.largest = largest(run.values);
      run.factor = turn_factor(hadamard) * scale;
    };
    turn_at(1);
    const bool is_tiny = run.largest > 0 && run.largest < 0x1p-100F;
    const bool is_huge = !isfinite(run.largest);
    if (!tile::detail::kIsBf16<T> || !__any_sync(~0U, is_tiny || is_huge)) [[likely]]
      return;
    const float scale = is_tiny ? 0x1p-32F : (is_huge ? 0x1p8F : 1);
    const uint32_t inverse = tile::pack2<T>(1 / scale, 1 / scale);
#pragma unroll
    for (uint4& pairs : bits) pairs = tile::multiply8<T>(pairs, inverse);
    turn_at(scale);
  }

  // Each 8 values become their high digits, then their low ones. Gives the run's unit, which is NaN unless
  // all are finite.
  __device__ static float encode(const TurnedRun& run, uint4 (&bits)[4]) {
    const int exponent = max(__float_as_int(run.largest) >> 23, 14);
    const float inverse = __int_as_float((127 + 127 + 13 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto four = [&](int first) {
        const auto shifted = [&](int at) { return fmaf(run.values[i].values[first + at], inverse, kShift); };
        return split({shifted(0), shifted(1), shifted(2), shifted(3)});
      };
      const uint2 front = four(0);
      const uint2 back = four(4);
      bits[i] = {front.x, back.x, front.y, back.y};
    }
    return isfinite(run.largest) ? __int_as_float((exponent - 13) << 23) * run.factor : NAN;
  }

  __device__ static void multiply(const Block& block, Block::Walk walk, Block::Sums& sums) {
    const int lane = threadIdx.x % 32;
    const uint32_t weights = matrix_offset<kRows>(walk.row);
    const auto token_bytes = [&](int token) {
      return block.input_base() + min(token, block.layout.tokens - 1) * mma_input_pitch(2 * kMmaStepBytes);
    };
    const uint32_t digits = kept(token_bytes(lane / 8) + lane / 4 % 2 * 8 + lane % 4 / 2 * 16 + lane % 2 * 4);
    const uint32_t unit = kept(token_bytes(lane % 4) + kUnitOffset);
    float totals[kRows] = {};  // of token `lane % 4`
#pragma unroll 1
    for (; walk.step < walk.end; block.advance(walk)) {
      const auto word = [&](uint32_t address) {
        return *static_cast<const uint32_t*>(__cvta_shared_to_generic(block.input_offset(walk) + address));
      };
      const uint32_t stage = ptx::shared_address(block.weights(walk.stage)) + weights;
      int32_t parts[2][4] = {};
      block.ring().wait(walk.at);
#pragma unroll
      for (int stretch = 0; stretch < 4; ++stretch) {
        const uint4 front = ptx::load_matrices(stage ^ 32 * stretch);
        const uint4 back = ptx::load_matrices(stage ^ (32 * stretch + 16));
        const uint2 input{word(digits + 64 * stretch), word(digits + 64 * stretch + 32)};
        ptx::mma_int8(parts[0], {front.x, front.y, back.x, back.y}, input);
        ptx::mma_int8(parts[1], {front.z, front.w, back.z, back.w}, input);
      }
      const float factor = __uint_as_float(word(unit));
      block.release_read(walk);
#pragma unroll
      for (int row = 0; row < kRows; ++row) totals[row] = fmaf(joined(parts, row), factor, totals[row]);
    }
#pragma unroll
    for (int index = 0; index < 2 * kRows; ++index)
      sums.at(index / 2, index % 2) = __shfl_sync(~0U, totals[index / 2], 2 * lane + index % 2, 4);
  }
};

}  // namespace nb::gpu::linear
