// Which tiles the streaming linear kernel has.
#pragma once

#include "core/format.hpp"

namespace nb::gpu::sm80 {

// Kernels for 8 tokens have 128 registers, and two of the decoders leave too few of them for 64 rows.
constexpr int max_stream_rows(DType input, CodeType weight, int tokens) {
  const bool cramped = weight == CodeType::e2m1 || (weight == CodeType::e4m3 && input == DType::f16);
  return tokens == 8 && cramped ? 32 : 64;
}

// The formats that are for weights have only this tile, and registers for this many warps.
constexpr int kGroupedStreamRows = 32;
constexpr int kGroupedStreamWarps = 8;

}  // namespace nb::gpu::sm80
