// How the mma.sync linear kernels fill a stage: [weight codes][input][weight scales][input scales].
//
// The main loop has about one instruction to spare per byte that it reads, so whole stages of aligned
// operands go by pointers that only step forward. Everything else takes a path that checks each bound.
#pragma once

#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm80/linear_params.hpp"
#include "backends/cuda/tile/row_copy.cuh"

namespace nb::gpu::sm80 {

// Keeps the compiler from working a value out again in every turn of a loop.
template <class T>
__device__ inline T settled(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// Nothing that follows from the result is worked out ahead of a loop, and held in registers through it.
__device__ inline RowRange opaque(RowRange range) { return {settled(range.first), settled(range.count)}; }

// Each row of block scales is copied by `DepthWarps` threads. A row of MX scales may start at any byte,
// so the aligned words around it are copied, and the reader skips what came before.
template <int DepthWarps>
struct ScaleRows {
  const BlockScales& scales;
  RowRange range;

  __device__ static int own_row() { return static_cast<int>(threadIdx.x / DepthWarps); }
  __device__ static int own_byte() { return static_cast<int>(threadIdx.x % DepthWarps * 4); }

  __device__ uintptr_t start(int row) const {
    return reinterpret_cast<uintptr_t>(scales.data +
                                       ((range.first + row) >> scales.row_shift) * scales.pitch);
  }
  __device__ int skipped(int row) const { return static_cast<int>(start(row) & 3); }

  // This thread's first word of a step, its place in a stage, and how far the stage's row goes on from there.
  __device__ const std::byte* from(int step) const {
    return reinterpret_cast<const std::byte*>(start(own_row()) & ~uintptr_t{3}) + step * scales.step_bytes +
           own_byte();
  }
  __device__ int to() const { return scales.stage_offset + own_row() * scales.stage_pitch + own_byte(); }
  __device__ int bytes() const { return own_row() < range.count ? scales.stage_pitch - own_byte() : 0; }

  // Scales past the end of a row become zeros, which are finite in either type.
  __device__ void fetch_checked(uint32_t stage, int step) const {
    const int left =
        static_cast<int>(scales.pitch) + skipped(own_row()) - step * scales.step_bytes - own_byte();
#pragma unroll 1
    for (int at = 0; at < bytes(); at += 4 * DepthWarps) {
      if (left - at >= 4) {
        ptx::copy_4_async(stage + to() + at, from(step) + at, 4);
      } else {
        *static_cast<uint32_t*>(__cvta_shared_to_generic(stage + to() + at)) =
            tile::load_word_bytewise(from(step) + at, left - at);
      }
    }
  }
};

template <int DepthWarps>
class ScaleStream {
 public:
  __device__ ScaleStream(const ScaleRows<DepthWarps>& rows, int step)
      : from_(settled(rows.from(step))), to_(settled(rows.to())), bytes_(settled(rows.bytes())) {}

  __device__ void prefetch() const {
    if (bytes_ > 0) ptx::prefetch_to_l2(from_);
  }

  __device__ void fetch(uint32_t stage, const BlockScales& scales) {
    if (bytes_ > 0) ptx::copy_4_async(stage + to_, from_, 4);
#pragma unroll 1
    for (int at = 4 * DepthWarps; at < bytes_; at += 4 * DepthWarps)
      ptx::copy_4_async(stage + to_ + at, from_ + at, 4);
    from_ += scales.step_bytes;
  }

 private:
  const std::byte* from_;
  int to_;
  int bytes_;
};

// Fetches one step after another. Rows that do not exist are left as they are: they meet no other row.
template <int Tokens, int WeightBits, int InputBits>
class StageLoader {
  static constexpr StageShape kShape{Tokens, WeightBits, InputBits};
  static constexpr int kDepthWarps = kShape.depth_warps();
  static constexpr int kWeightBytes = kShape.weight_bytes();
  static constexpr int kInputBytes = kShape.input_bytes();
  static constexpr int kWeightPitch = kShape.weight_pitch();
  static constexpr int kInputPitch = kShape.input_pitch();
  static constexpr int kRowStep = 32 * kDepthWarps / (kWeightBytes / 16);
  using WeightCopy = tile::RowCopy<kWeightBytes, kWeightPitch>;
  using InputCopy = tile::RowCopy<kInputBytes, kInputPitch>;
  using Scales = ScaleRows<kDepthWarps>;

 public:
  __device__ StageLoader(const LinearParams& p, RowRange rows, RowRange tokens, int step)
      : p_(p),
        rows_(rows),
        tokens_(tokens),
        weight_scales_({p.weight.block_scales, rows}, step),
        input_scales_({p.input.block_scales, tokens}, step) {
    // Each 32 rows are copied by the warps that multiply them, so their steps are known at compile time.
    constexpr int kThreads = 32 * kDepthWarps;
    const auto row =
        static_cast<int>(threadIdx.x / kThreads * kWarpRows + threadIdx.x % kThreads / WeightCopy::kChunks);
    weights_ = settled(p.weight.data + (rows.first + row) * p.weight.pitch + step * kWeightBytes +
                       WeightCopy::column());
    weights_to_ = settled(row * kWeightPitch + WeightCopy::column());
    rows_left_ = settled(rows.count - row);
    const auto token = static_cast<int>(threadIdx.x / InputCopy::kChunks);
    inputs_ = settled(p.input.data + (tokens.first + token) * p.input.pitch + step * kInputBytes +
                      InputCopy::column());
    inputs_to_ = settled(p.inputs_offset + token * kInputPitch + InputCopy::column());
    tokens_left_ = settled(tokens.count - token);
  }

  // Sends the weights of the next `steps` whole steps on their way to L2.
  __device__ void prefetch(int steps) const {
    // The threads of a row take turns, each with its own line of 128 bytes.
    const int row_lane = WeightCopy::column() / 16;
#pragma unroll 1
    for (int at = 128 * row_lane; at < steps * kWeightBytes; at += 128 * WeightCopy::kChunks) {
#pragma unroll
      for (int row = 0; row < kWarpRows; row += kRowStep) {
        if (row < rows_left_) ptx::prefetch_to_l2(weights_ + row * p_.weight.pitch + (at - 16 * row_lane));
      }
    }
    if (steps > 0) weight_scales_.prefetch();
  }

  __device__ void fetch(uint32_t stage, int step) {
    if (step >= p_.whole_steps)
      return fetch_checked(p_, opaque(rows_), opaque(tokens_), stage, settled(step));
    const std::byte* from = weights_;
#pragma unroll
    for (int row = 0; row < kWarpRows; row += kRowStep, from += kRowStep * p_.weight.pitch) {
      if (row < rows_left_) ptx::copy_16_async(stage + weights_to_ + row * kWeightPitch, from, 16);
    }
    weights_ += kWeightBytes;

    const auto token_step = static_cast<int>(blockDim.x / InputCopy::kChunks);
    from = inputs_;
#pragma unroll 1
    for (int token = 0; token < tokens_left_; token += token_step, from += token_step * p_.input.pitch) {
      ptx::copy_16_async(stage + inputs_to_ + token * kInputPitch, from, 16);
    }
    inputs_ += kInputBytes;

    weight_scales_.fetch(stage, p_.weight.block_scales);
    if constexpr (InputBits == 8) input_scales_.fetch(stage, p_.input.block_scales);
  }

 private:
  __device__ static tile::Rows part_of(const LinearOperand& operand, RowRange range, int first_byte) {
    return {operand.data + range.first * operand.pitch + first_byte, operand.pitch, range.count,
            static_cast<int>(operand.row_bytes) - first_byte, operand.aligned};
  }

  __device__ static void fetch_checked(const LinearParams& p, RowRange rows, RowRange tokens, uint32_t stage,
                                       int step) {
    WeightCopy::fill(stage, part_of(p.weight, rows, step * kWeightBytes), rows.count);
    InputCopy::fill(stage + p.inputs_offset, part_of(p.input, tokens, step * kInputBytes), tokens.count);
    Scales{p.weight.block_scales, rows}.fetch_checked(stage, step);
    if constexpr (InputBits == 8) Scales{p.input.block_scales, tokens}.fetch_checked(stage, step);
  }

  const LinearParams& p_;
  RowRange rows_;
  RowRange tokens_;
  ScaleStream<kDepthWarps> weight_scales_;
  ScaleStream<kDepthWarps> input_scales_;
  const std::byte* weights_;
  const std::byte* inputs_;
  int weights_to_;
  int inputs_to_;
  int rows_left_;
  int tokens_left_;
};

// Reads block scales from a stage, at one column and from one row on. Absent scales read as ones.
class ScaleReader {
 public:
  __device__ ScaleReader(const BlockScales& scales, RowRange range, int row, int column)
      : scales_(scales),
        offset_(settled(scales.stage_offset + row * scales.stage_pitch +
                        ScaleRows<1>{scales, range}.skipped(row) +
                        (column >> scales.column_shift) * (scales.e8m0 ? 1 : 4))) {}

  __device__ float f32_at(const std::byte* stage, int row) const {
    return scales_.stage_pitch != 0 ? *reinterpret_cast<const float*>(address(stage, row)) : 1.0F;
  }

  // Of either type, for four rows 8 apart. Those all start equally far off a word.
  __device__ void read_four(float (&values)[4], const std::byte* stage) const {
    if (scales_.e8m0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = decode_e8m0(static_cast<uint8_t>(*address(stage, 8 * i)));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = f32_at(stage, 8 * i);
    }
  }

 private:
  __device__ const std::byte* address(const std::byte* stage, int row) const {
    return stage + offset_ + row * scales_.stage_pitch;
  }

  const BlockScales& scales_;
  int offset_;
};

}  // namespace nb::gpu::sm80
