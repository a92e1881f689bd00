// What the mma.sync attention kernels are given, and how they lay out shared memory.
//
// A row is one query of one head. The heads that share a KV head are interleaved, so that row r is query
// r / group of the group's head r % group, and a tile of rows reads its keys and values once. Under a block
// mask, which may differ between heads, each head is a group of its own.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/attention/views.hpp"
#include "core/append.hpp"

namespace nb::gpu::sm80 {

constexpr int kMaxAttentionRows = 128;
constexpr int kMaxAttentionStages = 4;
constexpr int kManyRowsStages = 2;
constexpr int kMaxTokens = 1 << 30;  // keys, and queries of all heads and batch entries together

// The keys that a split has at least.
constexpr int kLeastSplit = 128;

struct AttentionShape {
  int dim;    // 64, 128 or 256; narrower heads are padded with zeros
  bool int8;  // of the queries and keys
  // Few rows: the warps share them and divide each tile's keys. Otherwise they divide the rows.
  bool decode;
  bool e4m3 = false;  // of the keys and values; only with `decode`

  constexpr int key_warps() const { return decode ? (dim == 256 ? 2 : 4) : 1; }
  constexpr int warp_keys() const { return decode ? 16 : 4096 / dim; }
  constexpr int warp_rows() const { return decode || dim == 256 ? 16 : 32; }
  constexpr int tile_keys() const { return key_warps() * warp_keys(); }
  constexpr int min_threads() const { return decode ? 32 * key_warps() : 128; }
  constexpr int max_threads() const { return decode ? 2 * min_threads() : 128; }
  constexpr int threads(int rows) const { return rows / warp_rows() * key_warps() * 32; }

  constexpr int query_bytes() const { return int8 ? dim : 2 * dim; }
  constexpr int key_bytes() const { return e4m3 ? dim : query_bytes(); }
  constexpr int value_bytes() const { return e4m3 ? dim : 2 * dim; }
  constexpr int query_pitch() const { return query_bytes() + 16; }
  constexpr int key_pitch() const { return key_bytes() + 16; }
  constexpr int value_pitch() const { return value_bytes() + 16; }
  // A stage has keys, values and then, if they have any, the keys' scales and the values'.
  constexpr int values_offset() const { return tile_keys() * key_pitch(); }
  constexpr int scales_offset() const { return values_offset() + tile_keys() * value_pitch(); }
  constexpr int stage_bytes() const { return scales_offset() + (e4m3 ? 8 : (int8 ? 4 : 0)) * tile_keys(); }
  // At the end the sums, and then their masses, replace the queries and stages. INT8's sums pass 64 channels
  // at a time, which leaves room for two blocks in a graphics card's 99 KiB.
  constexpr int sum_channels() const { return int8 ? 64 : dim; }
  constexpr int sum_pitch() const { return sum_channels() + 8; }  // in floats
  constexpr int masses_offset(int rows) const { return key_warps() * rows * sum_pitch() * 4; }
  constexpr int shared_bytes(int rows, int stages) const {
    return std::max(rows * query_pitch() + stages * stage_bytes(),
                    masses_offset(rows) + key_warps() * rows * 8);
  }
};

// The kernel for one query over pages, in attention_stream.cu.
struct Streaming {
  static constexpr int kTileKeys = 16;
  static constexpr int kMostRows = 8;
  static constexpr int kLeastWarps = 4;
  static constexpr int kMostClustered = 8;      // splits that join their results in a cluster
  static constexpr int kStaticBytes = 6 << 10;  // of shared memory, at most
  static constexpr int kWarpBytes = 8192;       // of keys and values on their way, unless one tile has more

  // As many as an SM has registers for.
  static constexpr int most_warps(int dim) { return dim == 256 ? 8 : 12; }
  static constexpr int sum_pitch(int dim) { return dim + 4; }  // in floats, with room for a mass
};

// [batch, heads, tokens, ...], with pitches in bytes.
struct HeadTensor {
  std::byte* data = nullptr;
  int64_t batch_pitch = 0;
  int64_t head_pitch = 0;
  int64_t token_pitch = 0;
  bool aligned = false;  // to 16 bytes

  static HeadTensor of(const TensorView& view) {
    return {view.data(), view.sizes[0] == 1 ? 0 : view.pitch(0), view.pitch(1), view.pitch(2),
            view.alignment() == 16};
  }
  template <class T = std::byte>
  NB_HOST_DEVICE T* at(int64_t batch, int64_t head, int64_t token) const {
    return reinterpret_cast<T*>(data + batch * batch_pitch + head * head_pitch + token * token_pitch);
  }
};

// The keys from the first that a mask's row allows to its last.
struct MaskSpan {
  int begin;
  int end;
  int plain;  // it allows all of them, and adds nothing to any
};

struct AttentionMask {
  HeadTensor values;  // null for none
  int64_t key_stride = 0;
  DType dtype = DType::boolean;
  HeadTensor spans;
};

// A softmax's denominator, sum * e^max, kept in two parts: one float would lose the sum beside a huge max.
struct alignas(8) Mass {
  float max;
  float sum;
};

// Attention over each split of the keys: [splits, rows] masses, and as many f32 rows of `pitch`. The first
// KV heads of the batch may run whole. Their rows are then left out.
struct SplitResults {
  Mass* masses = nullptr;
  float* rows = nullptr;
  int splits = 1;
  int pitch = 0;
  int whole_heads = 0;
  int whole_rows = 0;
};

// What turns a query's integer scores into logits.
struct alignas(8) QueryScale {
  float unit;
  float offset;
};

// What the streaming kernel reads of its queries, its new keys or its new values. Pitches are in bytes.
struct StepRows {
  struct Table {
    const std::byte* data = nullptr;  // null for none
    int64_t batch_pitch = 0;
    DType dtype = DType::f32;

    static Table of(const std::optional<TensorView>& view) {
      if (!view) return {};
      return {view->data(), view->rank > 1 ? view->pitch(0) : 0, view->dtype};
    }
  };

  HeadTensor input;
  Table norm_weight;
  Table cos;
  Table sin;
  float epsilon = 0;
  bool halves = false;

  static StepRows of(const TensorView& input, const Rotation& rotation) {
    return {HeadTensor::of(input),   Table::of(rotation.norm_weight),
            Table::of(rotation.cos), Table::of(rotation.sin),
            rotation.epsilon,        rotation.pairing == Pairing::halves};
  }
};

// What only the streaming kernel is given.
struct StepParams {
  StepRows rows[3];  // the queries, then the new keys and values if it appends
  bool appends = false;
  Slots slots;
  // Whether these may be read before the previous kernel has ended: the table with the lengths, and then the
  // caches too.
  bool pages_are_settled = false;
  bool caches_are_settled = false;
  bool releases_early =
      false;               // the next kernel may start, and fetch its weights, before the previous has ended
  bool clustered = false;  // the splits of a head are a cluster, and need no merge
};

struct AttentionParams {
  HeadTensor query;
  HeadTensor key;
  HeadTensor value;
  HeadTensor out;
  float* lse;  // null for none, as are the next two
  const int32_t* kv_lengths;
  const float* sinks;
  AttentionMask mask;
  HeadTensor query_scales;  // int8: a QueryScale and a float per token
  HeadTensor key_scales;    // or those of an e4m3 cache, as are the next; null for 1
  HeadTensor value_scales;
  TextTable texts;  // if the queries are packed
  PageTable pages;
  BlockBits blocks;  // a bit for each tile of keys

  DType dtype;
  int batch;  // and the queries: as the query tensor has them
  int kv_heads;
  int group;
  int sharing;  // how many of these KV heads are one of the call's
  int queries;
  int keys;
  int key_bytes;  // of a query's row, and of a key's unless that is e4m3
  int value_dim;
  float scale;
  float softcap;
  int64_t left;  // how far a query sees from its position
  int64_t right;
  bool bottom_right;

  int tile_rows;
  int row_tiles;
  int stages;  // when streaming, how many tiles before its loads a warp draws one into L2
  SplitResults split;

  NB_HOST_DEVICE int heads() const { return kv_heads * group; }
  NB_HOST_DEVICE int64_t all_rows() const { return int64_t{batch} * heads() * queries; }
  NB_HOST_DEVICE int length(int entry) const {
    return kv_lengths ? std::min(std::max(kv_lengths[entry], 0), keys) : keys;
  }
};

using AttentionFunction = void (*)(AttentionParams);
AttentionFunction attention_function(DType dtype, AttentionShape shape);
using StreamingFunction = void (*)(AttentionParams, StepParams);
StreamingFunction streaming_function(DType dtype, AttentionShape shape);

// The passes around that kernel. Given no queue, the first two only take their part of the workspace.
AttentionMask summarize_mask(const TensorView& mask, Workspace& workspace, const Queue* queue);
// Points `params` at INT8 copies of its queries and keys, `dim` wide.
void quantize_queries_and_keys(AttentionParams& params, int dim, Workspace& workspace, const Queue* queue);
void merge_splits(const AttentionParams& params, const Queue& queue);

}  // namespace nb::gpu::sm80
