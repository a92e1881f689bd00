// An operand as kernels see it, and the passes that rewrite one into scratch memory.
#pragma once

#include <cuda.h>

#include <array>

#include "backends/cuda/runtime/launch.hpp"
#include "backends/cuda/sm90/linear/output.hpp"

namespace nb::gpu::linear {

struct Codes {
  const uint8_t* data = nullptr;
  int64_t pitch = 0;
  int rows = 0;
  int columns = 0;
  const void* scales = nullptr;
  int row_scales = 0;  // in one row of `scales`
  int row_shift = 0;   // from an element's place to its block's
  int column_shift = 0;
  Format format;
  const void* offsets = nullptr;  // like the scales

  NB_HOST_DEVICE int scale_pitch() const { return row_scales * scale_bytes(format.scale); }
};

struct Weights {
  Codes main;
  Codes up;  // no rows unless the product is gated
};

Codes codes_of(const MatrixView& matrix);
Weights weights_of(const LinearArgs& args);
// Scales that belong to a whole row or tensor become its factors.
Output output_of(const LinearArgs& args);

// Boxes are swizzled by their width.
CUtensorMap map_rows(const Codes& codes, int64_t row_bytes, int box_bytes, int box_rows);

// The passes take whole blocks of this many columns.
constexpr int kPassColumns = 32;

// Dense rows of `type`, scaled but for whole rows' scales. f16 takes no other scales.
constexpr int64_t widened_bytes(const MatrixView& matrix) {
  return round_up(matrix.rows * matrix.columns * 2, Workspace::kAlignment);
}
// If `interleaved`, element 8t + 4h + p of each 32 goes to place 8p + 2t + h, which suits 4-bit weights. That
// takes bf16, and at most 65535 rows.
Codes widen(const Queue& queue, const Codes& codes, DType type, Memory scratch, bool interleaved = false);

// A block-scaled matrix as dense rows, each with a power of two for a factor.
struct Fold {
  enum class Method : uint8_t {
    rewrite,
    interleave,  // word 2t + h of each 32 bytes goes to place 4h + t, which suits MXFP4 in the product's
                 // registers
    survey,      // leaves an MX matrix for the product to fold, and gives it a byte for each block
  };

  Codes from;  // no rows where there is nothing to fold
  uint8_t* data = nullptr;
  float* factors = nullptr;  // NaN for a row that does not fit
  Method method = Method::rewrite;
};

// A survey's bytes for one row: a word for each step of the product.
constexpr int drop_pitch(int64_t columns) {
  return static_cast<int>(ceil_div(columns, 4 * kPassColumns) * 4);
}

// A row that does not fit sets `alarm` to kAlarm. It needs no clearing first: a false one costs only a
// search.
struct Folds {
  static constexpr uint32_t kAlarm = 0x6e62a1a2;

  std::array<Fold, 3> jobs;
  uint32_t* alarm = nullptr;
};

// `type` is f16, or e4m3 for MX matrices.
void fold(const Queue& queue, const Folds& folds, DType type, Accumulate accumulate);

// Computes, from the operands as they are stored, each element of `output` that has a NaN factor. An input
// without scales is f16.
void compute_deferred(const Queue& queue, const Codes& input, const Weights& weights, const Output& output,
                      uint32_t* alarm);

}  // namespace nb::gpu::linear
