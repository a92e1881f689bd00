// What the mma.sync kernel for many tokens is given, and the tiles that it has.
#pragma once

#include <array>

#include "backends/cuda/linear/destination.hpp"
#include "backends/cuda/linear/groups.hpp"

namespace nb::gpu::sm80 {

constexpr int kLargeWarpRows = 64;  // weight rows of one warp

// Two warps divide the tokens, and as many as it takes the weight rows.
struct LargeTile {
  int tokens;
  int rows;        // of a gated product, half are the gate's and half up's
  int step_bytes;  // of K, in one stage
  int stages;

  constexpr int threads() const { return 2 * rows / kLargeWarpRows * 32; }
  constexpr int stage_bytes() const { return (tokens + rows) * step_bytes; }
  constexpr int shared_bytes() const { return stages * stage_bytes(); }
  // The blocks that an SM has registers for.
  constexpr int resident() const { return tokens == 64 ? 3 : 256 / threads(); }
};

inline constexpr std::array<LargeTile, 4> kLargeTiles{
    {{128, 128, 64, 4}, {128, 128, 64, 3}, {128, 256, 128, 3}, {64, 128, 64, 4}}};

// Rows of INT8 codes or of 16-bit floats, aligned to 16 bytes.
struct LargeOperand {
  const std::byte* data;
  int64_t pitch;
  RowFactors factors;
  const void* bias;  // of a weight; null for none
};

struct LargeParams {
  LargeOperand input;
  LargeOperand weights[2];  // the weight and up, or the weight twice
  DType bias_type;
  bool gated;
  Destination out;
  int tokens;
  int columns;    // of the output; a multiple of 8
  int row_bytes;  // a multiple of 16
  int token_tiles;
  int column_tiles;
  Groups groups;
};

using LargeFunction = void (*)(LargeParams);

// For operands of i8, bf16 or f16, and kLargeTiles[tile].
LargeFunction large_linear(DType operands, size_t tile);

}  // namespace nb::gpu::sm80
