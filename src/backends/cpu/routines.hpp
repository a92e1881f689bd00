// The inner loops that vector/ compiles once per instruction set. Everything else in this back end
// is compiled once, and reaches them through these tables.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "backends/cpu/panels.hpp"
#include "core/linear.hpp"

namespace nb::cpu {

// Buffers of floats that a routine may work on in whole vectors are padded to a multiple of this.
inline constexpr int kWidestVector = 16;

// Loops over one run of elements. Those marked "padded" touch whole vectors of their float buffers.
struct RowRoutines {
  void (*read)(DType dtype, const std::byte* from, int64_t count, float* to);
  void (*write)(const float* from, int64_t count, DType dtype, std::byte* to);
  // to += factor * from; padded.
  void (*add)(DType dtype, const std::byte* from, int64_t count, float factor, float* to);
  void (*activate)(Epilogue epilogue, float* values, int64_t count);  // padded
  void (*cap)(float softcap, float* values, int64_t count);           // padded
  // As core/turn.hpp defines it. `count` is a multiple of `hadamard`, or that is 0.
  void (*turn)(int hadamard, float* values, int64_t count);
  // The bits of the largest magnitude, which order like integers with NaNs last; padded.
  int32_t (*magnitude)(const float* values, int64_t count);
  // Writes the codes of values / scale. `count` is a multiple of 32.
  void (*encode)(CodeType code, const float* values, int64_t count, float scale, std::byte* to);
  // The same for uint4_group's codes.
  void (*encode_unsigned)(const float* values, int64_t count, float scale, std::byte* to);
  // Replaces each value by code * scale, for int8 or e4m3 and a scale per value; padded.
  void (*snap)(CodeType code, const float* scales, float* values, int64_t count);
};

// A product walks K in blocks, and a block in spans over which no scale changes.
inline constexpr int kBlockDepth = 256;
inline constexpr int kLeastSpan = 16;
inline constexpr int kMaxSpans = kBlockDepth / kLeastSpan;
inline constexpr int kMaxTilePanels = 4;
inline constexpr int kMaxTileRows = 8;

// What one row of an integer input brings to one span.
struct SpanTerms {
  float scale;
  int32_t start;  // the accumulator's first value: cancels the offset that makes weights unsigned
};

// The integers that the sixteen codes of a 4-bit format stand for.
using NibbleTable = std::array<int8_t, 16>;

// sums += one block of a few input rows times a few panels.
struct Tile {
  const std::byte* input;  // [row][kBlockDepth], as Product::prepare wrote it, or floats
  const SpanTerms* terms;  // [row][kMaxSpans]
  std::array<const std::byte*, kMaxTilePanels> weights;
  std::array<const float*, kMaxTilePanels> scales;    // [group][kPanelRows]
  std::array<const std::byte*, kMaxTilePanels> next;  // fetched into the cache meanwhile
  const NibbleTable* table;
  int depth;
  int span;
  int group_shift;  // log2 of the weights' group size
  float* sums;
  int64_t sums_pitch;  // floats
};

struct TileRoutine {
  void (*run)(const Tile& tile) = nullptr;
  int panels = 0;
};

// One pairing of an arithmetic with a weight's code type.
struct Product {
  int operand_bytes;  // of one prepared input element, and of one decoded weight
  int longest_span;
  int direct_rows;
  int decoded_rows;
  std::array<TileRoutine, kMaxTileRows> direct;   // by rows - 1; reads packed codes
  std::array<TileRoutine, kMaxTileRows> decoded;  // by rows - 1; reads what `decode` wrote
  void (*decode)(const std::byte* codes, int depth, const NibbleTable& table, std::byte* to);
  // Integer arithmetics only: reorders one block of a row's codes, and sets each span's `start`.
  void (*prepare)(const int8_t* codes, int depth, int span, std::byte* to, SpanTerms* terms);
};

struct ProductRoutines {
  Product (*choose)(CodeType weight, bool integer_input);
  // Writes `factor` times each scale, which is e8m0 or e4m3. `count` is a multiple of kPanelRows.
  void (*widen_scales)(ScaleType type, const std::byte* from, int count, float factor, float* to);
  // Adds a block's offsets to one row of one panel's sums. Scales and offsets are [group][kPanelRows], and
  // `inputs` has the sum of the row's values over each group.
  void (*add_offsets)(const float* scales, const float* offsets, const float* inputs, int groups,
                      float* sums);
};

// The three steps of attention for `lanes` queries, which are the last axis of `queries` [dim],
// `scores` [key], `out` [value dim] and the statistics. Rows of keys and values are padded.
struct AttentionSteps {
  int lanes;
  void (*score)(const float* queries, int64_t dim, const float* keys, int64_t pitch, int count,
                float* scores);
  // Turns scores into weights under a new running maximum, and gives the factor for older sums.
  void (*soften)(float* scores, int count, bool round_to_e4m3, float* maximum, float* sum, float* rescale);
  void (*gather)(const float* weights, const float* values, int64_t pitch, int count, int64_t dim,
                 const float* rescale, float* out);
};

struct AttentionRoutines {
  AttentionSteps wide;    // a query per lane; reads an even number of keys
  AttentionSteps single;  // one query, with its dimensions in the lanes
};

struct InstructionSet {
  std::string_view name;  // also the Device feature that it needs, unless it is "portable"
  double flops;           // rough, per thread, for ranking
  const RowRoutines& rows;
  const ProductRoutines& products;
  const AttentionRoutines& attention;
};

}  // namespace nb::cpu
