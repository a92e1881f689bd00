// Prepares tokens for the product with four-bit weights: their norm, their turn, and a power of two for each,
// under which it fits f16. Warps first share out a token's elements to measure it, and then its steps.
#pragma once

#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm90/linear/nibbles.hpp"
#include "backends/cuda/tile/group_scales.cuh"
#include "backends/cuda/tile/quad.cuh"
#include "backends/cuda/tile/turn.cuh"

namespace nb::gpu::linear {

constexpr int kHeadroom = 14;             // a token's largest magnitude gets at most this exponent
constexpr float kIntegerUnit = 0x1p-24F;  // what a nibble of 1 is worth as f16

// A warp's share of the work on a few tokens. Named barrier 1 joins all the `warps`.
class Preparation {
  using FloatChunk = tile::FloatChunk;

 public:
  __device__ Preparation(const RawInput& input, const Format& weight, int first_token, int tokens, int warps)
      : input_(input),
        weight_(weight),
        tokens_(tokens),
        warps_(warps),
        token_(warp() % tokens),
        rank_(warp() / tokens),
        team_((warps - token_ + tokens - 1) / tokens),
        row_(min(first_token + token_, input.rows - 1)) {}

  __device__ __forceinline__ void wait_for_input() const {
    prefetch(input_.weight);
    prefetch(input_.scale);
    ptx::wait_for_previous_grid();
  }

  // What `run` needs for steps `first` to `end`. With `whole_row` all blocks get the same.
  __device__ __forceinline__ float2 measure(int first, int end, bool whole_row,
                                            PreparedTokens& shared) const {
    whole_row |= input_.normalizes;
    return measure(whole_row ? 0 : first * kNibbleStep,
                   whole_row ? input_.columns : min(end * kNibbleStep, input_.columns), shared);
  }

  // Writes those steps from `to` on, with the tokens of a step together. Returns the factor of this warp's
  // token.
  __device__ __forceinline__ float run(int first, int end, float2 size, PreparedStep* to) const {
    const auto [squares, most] = size;
    const float to_unit = input_.normalizes ? rsqrtf(squares / input_.columns + input_.epsilon) : 1.0F;
    const uint32_t growth = weight_.hadamard == 0 ? 0 : 4;
    const uint32_t exponent =
        min(max((__float_as_uint(most * to_unit) >> 23) + growth, kHeadroom + 1U), 254U);
    const float multiplier = __uint_as_float((2 * 127 + kHeadroom - exponent) << 23);
#pragma unroll 1
    for (int step = first + rank_; step < end; step += team_) {
      const int column = step * kNibbleStep + lane() * FloatChunk::kSize;
      FloatChunk chunks[1] = {};
      if (column < input_.columns) {
        chunks[0] = load(column);
        if (input_.normalizes) normalize(chunks[0], column, to_unit);
      }
      chunks[0].apply([=](float value) { return value * multiplier; });
      if (weight_.hadamard != 0) tile::turn_across_lanes(chunks, weight_.hadamard);
      store(chunks[0], to[(step - first) * tokens_ + token_]);
    }
    return __uint_as_float(exponent << 23);
  }

  // Whether this thread is the one to store its token's factor.
  __device__ bool leads() const { return rank_ == 0 && lane() == 0; }
  __device__ int token() const { return token_; }

 private:
  __device__ static int warp() { return ptx::uniform(threadIdx.x / 32); }
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ const std::byte* row_of(const RawInput::Term& term) const {
    return term.data + (term.pitch == 0 ? 0 : row_ / term.run * term.pitch);
  }

  __device__ void prefetch(const RawInput::Term& term) const {
    if (!term.data) return;
#pragma unroll 1
    for (int byte = 128 * (32 * rank_ + lane()); byte < input_.columns * size_of(term.dtype);
         byte += 128 * 32 * team_)
      ptx::prefetch_to_l2(row_of(term) + byte);
  }

  __device__ const uint4& bits_at(int column) const {
    return *reinterpret_cast<const uint4*>(input_.data + row_ * input_.pitch + 2 * column);
  }
  __device__ FloatChunk load(int column) const { return FloatChunk::unpack(input_.dtype, bits_at(column)); }

  // The norm's first term: its weight, or else its scale.
  __device__ const RawInput::Term& gain() const { return input_.weight.data ? input_.weight : input_.scale; }
  __device__ FloatChunk::Fetched fetch_gain(int column) const {
    const RawInput::Term& term = gain();
    return {term.data ? row_of(term) + column * (term.dtype == DType::f32 ? 4 : 2) : nullptr, term.dtype};
  }

  __device__ void apply_terms(FloatChunk& chunk, int column, const FloatChunk::Fetched& gains) const {
    const float origin = input_.weight.data ? 0 : 1;
    chunk.apply(gains.floats(gain().dtype), [=](float x, float g) { return x * (origin + g); });
    if (const auto& term = input_.scale; term.data && input_.weight.data)
      chunk.apply(FloatChunk::load(row_of(term), term.dtype, column),
                  [](float x, float s) { return x * (1 + s); });
  }

  // A norm's result is rounded to the input's type.
  __device__ void normalize(FloatChunk& chunk, int column, float to_unit) const {
    chunk.apply([=](float value) { return value * to_unit; });
    apply_terms(chunk, column, fetch_gain(column));
    chunk = FloatChunk::unpack(input_.dtype, chunk.pack(input_.dtype));
  }

  // The token's sum of squares, if it has a norm, and its largest magnitude times the norm's terms.
  __device__ float2 measure(int first, int end, PreparedTokens& shared) const {
    const int stride = team_ * kNibbleStep;
    first += rank_ * kNibbleStep + lane() * FloatChunk::kSize;
    float squares = 0;
    float most = 0;
    if (input_.normalizes) {
      constexpr int kBatch = 3;  // columns whose loads are in flight
#pragma unroll 1
      for (int column = first; column < end; column += kBatch * stride) {
        uint4 batch[kBatch];
        FloatChunk::Fetched gains[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int own = column + i * stride < end ? column + i * stride : column;
          batch[i] = bits_at(own);
          gains[i] = fetch_gain(own);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (column + i * stride >= end) break;
          FloatChunk chunk = FloatChunk::unpack(input_.dtype, batch[i]);
          squares += chunk.squares();
          apply_terms(chunk, column + i * stride, gains[i]);
#pragma unroll
          for (const float value : chunk.values) most = fmaxf(most, fabsf(value));
        }
      }
      squares = tile::lanes_sum(squares);
    } else {
      constexpr int kBatch = 4;  // loads in flight
      uint32_t pair = 0;
#pragma unroll 1
      for (int column = first; column < end; column += kBatch * stride) {
        uint4 batch[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          batch[i] = column + i * stride < end ? bits_at(column + i * stride) : uint4{};
#pragma unroll
        for (const uint4 bits : batch) {
          constexpr uint32_t kMask = tile::detail::twice(0x7fff);
          pair = __vimax3_u16x2(pair, bits.x & kMask, bits.y & kMask);
          pair = __vimax3_u16x2(pair, bits.z & kMask, bits.w & kMask);
        }
      }
      most = tile::unpack2(input_.dtype, max(pair & 0xffffU, pair >> 16)).x;
    }
    shared.of_warps[warp()] = {squares, __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(most)))};
    ptx::barrier_sync(1, 32 * warps_);
    float2 total{};
#pragma unroll 4
    for (int other = token_; other < warps_; other += tokens_)
      total = {total.x + shared.of_warps[other].x, fmaxf(total.y, shared.of_warps[other].y)};
    return total;
  }

  __device__ void store(const FloatChunk& chunk, PreparedStep& to) const {
    using tile::f16;
    const auto& at = chunk.values;
    const bool integers = weight_.code == CodeType::int4;
    const float odd = integers ? 1.0F / 16 : 1.0F;
    // With NVFP4 a lane multiplies runs of 32, and a quad's places are together.
    to.halves[integers ? lane() : lane() / 16 * 16 + lane() % 4 * 4 + lane() / 4 % 4] = {
        tile::pack2<f16>(at[0], at[4]), tile::pack2<f16>(at[1] * odd, at[5] * odd),
        tile::pack2<f16>(at[2], at[6]), tile::pack2<f16>(at[3] * odd, at[7] * odd)};
    if (!integers) return;
    float sum = ((at[0] + at[1]) + (at[2] + at[3])) + ((at[4] + at[5]) + (at[6] + at[7]));
    sum *= weight_.has_offsets() ? kIntegerUnit : -kInt4Bias * kIntegerUnit;
    sum += __shfl_xor_sync(~0U, sum, 1);
    sum += __shfl_xor_sync(~0U, sum, 2);
    const float next = __shfl_down_sync(~0U, sum, 4);
    if (lane() % 8 == 0) to.sums[lane() / 8].pairs = tile::split_pair(sum, next);
  }

  const RawInput& input_;
  const Format& weight_;
  int tokens_;
  int warps_;
  int token_;
  int rank_;  // among the `team_` warps of that token
  int team_;
  int row_;
};

}  // namespace nb::gpu::linear
