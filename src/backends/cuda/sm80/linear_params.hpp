// What the mma.sync linear kernels are given, and how they lay out shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/linear/groups.hpp"
#include "core/linear.hpp"

namespace nb::gpu::sm80 {

constexpr int kWarpRows = 32;    // weight rows of one warp
constexpr int kWarpDepth = 128;  // elements of K that one warp takes from a stage
constexpr int kMaxTileRows = 256;
constexpr int kMaxLinearStages = 4;
constexpr int kLongestIntegerRun = (1 << 17) - kWarpDepth;  // products of -128 that an int32 holds
constexpr int kStreamStepBytes = 64;                        // of a weight row
// By their registers, of which cards before Hopper need a few more.
constexpr int max_stream_warps(int tokens, int architecture) {
  return tokens == 8 && architecture >= 90 ? 16 : 8;
}

// The compile-time shape of a stage: rows of codes, padded so that fragment loads meet no bank twice.
struct StageShape {
  int tokens;
  int weight_bits;
  int input_bits;

  constexpr bool few_tokens() const { return tokens <= 32; }
  constexpr bool sums_integers(bool int8) const { return int8 && !few_tokens(); }
  constexpr int depth_warps() const { return few_tokens() ? 2 : 1; }
  constexpr int max_threads() const { return (few_tokens() ? 192 : kMaxTileRows) * depth_warps(); }
  constexpr int depth() const { return kWarpDepth * depth_warps(); }
  constexpr int weight_bytes() const { return depth() * weight_bits / 8; }
  constexpr int input_bytes() const { return depth() * input_bits / 8; }
  constexpr int weight_pitch() const {
    return weight_bytes() + (weight_bits == 8 && input_bits == 16 ? 32 : 16);
  }
  constexpr int input_pitch() const { return input_bytes() + (input_bits == 16 ? 64 : 16); }
  // In floats, of the sums that replace the stages at the end.
  static constexpr int sum_pitch(int rows) { return rows + 4; }
};

// Scales that change along K, which travel with each stage.
struct BlockScales {
  const std::byte* data = nullptr;
  int64_t pitch = 0;
  int row_shift = 0;     // log2 of the rows that share a scale
  int column_shift = 0;  // and of the columns
  int step_bytes = 0;    // of a row, from one stage to the next
  int stage_pitch = 0;   // 0 if the operand has no such scales
  int stage_offset = 0;
  bool e8m0 = false;
};

// The block scales of a format that is for weights, which the product loads for itself.
struct WeightGroups {
  const void* scales = nullptr;
  const void* offsets = nullptr;  // null for none
  ScaleType type = ScaleType::f32;
  int row_scales = 0;
  int column_shift = 0;
};

// Scales that hold for all of K, which the epilogue applies.
struct RowScales {
  const float* data = nullptr;  // null for none
  int stride = 0;
};

struct LinearOperand {
  const std::byte* data;
  int64_t rows;
  int64_t pitch;
  int64_t row_bytes;
  bool aligned;  // to 16 bytes
  BlockScales block_scales;
  RowScales row_scales;
};

// A block's rows of one operand.
struct RowRange {
  int64_t first;
  int count;  // that exist
};

struct LinearParams {
  LinearOperand input;
  LinearOperand weight;
  WeightGroups weight_groups;

  void* out;
  int64_t out_stride;
  DType out_type;
  const void* bias;  // null for none, as is the residual
  DType bias_type;
  const void* residual;
  int64_t residual_stride;
  Epilogue epilogue;
  bool quads;  // whether four columns can be stored at once: 16-bit, aligned, and not split

  int tile_rows;
  int row_tiles;
  int token_tiles;
  int stages;
  int stage_bytes;
  int inputs_offset;  // in a stage
  int steps;          // stages' worth of K
  int whole_steps;    // the first of them, which can be fetched without checks
  int splits;         // of the steps, between blocks
  float* partials;    // [splits, M, N]; null if there is only one
  Groups groups;
};

using LinearFunction = void (*)(LinearParams);

// The kernel for tiles of 32, 64 or 128 tokens: of a 16-bit input, or of one with the weight's codes.
LinearFunction widening_linear(DType input, CodeType weight, bool block_scaled, int tokens);
LinearFunction byte_linear(CodeType code, int tokens);
// The same for the formats that are for weights, which have no larger tiles than these.
LinearFunction grouped_linear(DType input, int code_bits, int tokens);
constexpr int most_grouped_tokens(int code_bits) { return code_bits == 4 ? 64 : 32; }
// The kernel for 8 or 16 tokens by 16, 32 or 64 rows.
LinearFunction streaming_linear(DType input, CodeType weight, int tokens, int rows);
LinearFunction grouped_streaming_linear(DType input, CodeType weight, int tokens);

}  // namespace nb::gpu::sm80
