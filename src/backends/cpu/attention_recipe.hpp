// Q, K and V as a recipe sees them: quantized, then returned to f32.
//
// The CPU computes each 8-bit recipe's numerics, so that its quality can be judged without a GPU.
//   int8   K loses its mean per channel and is divided by a spread (core/balance.hpp), by which Q is
//          multiplied. Q is then INT8 per row, K INT8 per block of keys, V e4m3 per channel.
//   fp8    Q is e4m3 per row, K e4m3 per block of keys, V e4m3 per channel.
//   mxfp8  e4m3 with power-of-two scales, per 32 channels of Q and K and per 32 tokens of V.
// Weights are e4m3, scaled by the largest in their block of keys.
// Padding, which is keys past the length and keys that a mask hides from every query,
// counts in no statistic.
#pragma once

#include "backends/cpu/addresses.hpp"
#include "backends/cpu/routines.hpp"
#include "core/attention_views.hpp"
#include "core/kernel.hpp"

namespace nb::cpu {

inline constexpr int kKeyBlock = 96;  // a multiple of 32, for mxfp8, and of the wide steps' 6 rows
inline constexpr int kMaxRecipeDim = 256;

using Channels = std::array<float, kMaxRecipeDim>;

// A token in an order that is not its tensor's, with the number that it was last sorted by.
struct Ranked {
  float rank;
  int32_t token;
};

// One KV head of one text.
struct Head {
  Text text;
  int64_t kv_head;
  int64_t index;                      // among the call's
  const Ranked* key_order = nullptr;  // in which its keys are numbered, if not as they lie

  // A row of the queries, the output or the LSE.
  std::byte* row(const TensorView& tensor, int64_t head, int64_t token) const {
    return row_of(tensor, tensor.sizes[0] == 1 ? 0 : text.entry, head, text.first_query + token);
  }
};

// Rows of floats, each padded with zeros to a multiple of kWidestVector.
struct FloatRows {
  float* data;
  int64_t pitch;

  float* operator[](int64_t row) const { return data + row * pitch; }
};

class RecipeOperands {
 public:
  RecipeOperands(const AttentionArgs& args, const RowRoutines& routines, const BlockBits& blocks,
                 Workspace& workspace);

  // Gathers a head's statistics, which the other methods need first unless the recipe is exact.
  void measure(const Head& head) const;

  // Writes one padded query times the softmax scale. Returns what its scores lack for K's mean.
  float read_query(const Head& head, const std::byte* query, float* to) const;

  // Starts loading a row, for reads in an order that the hardware cannot follow.
  void prefetch(const std::byte* row, int64_t dim) const {
    const int64_t bytes = dim * size_of(args_.query.dtype);
    for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(row + byte);
    asm volatile("");  // or GCC finds that the function has no effect, and drops its calls
  }

  // Up to kKeyBlock keys, which share their scales.
  void read_keys(const Head& head, int64_t first, int count, FloatRows to) const;
  void read_values(const Head& head, int64_t first, int count, FloatRows to) const;

 private:
  struct Statistics {
    Channels key_mean;
    Channels key_spread;
    Channels value_scale;
  };

  Statistics& statistics(const Head& head) const { return statistics_.as<Statistics>()[head.index]; }
  bool has_padding() const { return args_.recipe != Recipe::exact && (args_.mask || args_.block_mask); }
  bool* padding(const Head& head) const { return padding_.as<bool>() + head.index * args_.key.sizes[2]; }
  bool is_padding(const Head& head, int64_t key) const { return has_padding() && padding(head)[key]; }

  std::array<double, kMaxRecipeDim> query_squares(const Head& head) const;
  bool hidden_from_all(const Head& head, int64_t key) const;
  void read_row(const std::byte* from, int64_t dim, float* to) const;
  void read_token(const TensorView& tensor, const Head& head, int64_t key, float* to) const;
  void read_tokens(const TensorView& tensor, const Head& head, int64_t first, int count, FloatRows to) const;
  void snap_together(FloatRows rows, int count, int64_t dim) const;
  void snap_along_channels(float* row, int64_t dim) const;

  const AttentionArgs& args_;
  const RowRoutines& routines_;
  const BlockBits& blocks_;
  Memory statistics_;
  Memory padding_;
};

}  // namespace nb::cpu
