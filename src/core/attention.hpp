// Scaled dot-product attention: the call, and its description.
//
// Query i sits at position p = i (top_left) or i + length - queries (bottom_right), where length is
// its batch entry's kv_length, or all keys. It sees key j if j < length, j <= p when causal,
// p - left <= j <= p + right, and a boolean mask allows it. A score is scaled, then capped, then
// added to its mask. Keys and values past `length` may hold anything, NaN included. A row that sees
// no key gives 0 and an LSE of -inf, or the sink if there is one.
//
// Tokens may also be packed or paged, and a block mask may hide keys too. attention_views.hpp reads those.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/device.hpp"
#include "core/rotate.hpp"
#include "core/tensor.hpp"

namespace nb {

enum class Recipe : uint8_t { exact, int8, fp8, mxfp8 };
enum class CausalAlign : uint8_t { top_left, bottom_right };

// The relative L2 error that no head passes under `auto`.
inline constexpr float kPromisedError = 0.06F;

std::string_view name(Recipe recipe);
std::string_view name(CausalAlign align);

// Which keys a query sees, by position.
struct Visibility {
  static constexpr int64_t kOpen = -1;

  bool causal = false;
  CausalAlign align = CausalAlign::top_left;
  int64_t left = kOpen;
  int64_t right = kOpen;

  bool operator==(const Visibility&) const = default;
  bool windowed() const { return left != kOpen || right != kOpen; }
  bool by_position() const { return causal || windowed(); }
};

// The batch's entries lie end to end on the token axis of a tensor whose own batch is 1.
struct Packing {
  TensorView bounds;  // i32 [batch + 1]
  int64_t longest;    // only guides the choice of a kernel
};

// Keys and values are caches of [pages, kv_heads, page size, dim], in the query's type or in e4m3.
struct Paging {
  static constexpr int kLeastPage = 16;  // which divides every page size

  TensorView table;  // i32 [batch, most pages]
  // For e4m3: f32 [pages, kv_heads, page size], stride 0 where broadcast. Without them the scale is 1.
  std::optional<TensorView> key_scales;
  std::optional<TensorView> value_scales;
};

// Each block of queries sees the blocks of keys that either of two lists names.
struct BlockMask {
  struct List {
    TensorView counts;   // i32 [batch, heads, query blocks], stride 0 where broadcast
    TensorView indices;  // i32 [batch, heads, query blocks, most], likewise
  };

  std::array<std::optional<List>, 2> lists;
  int64_t query_block;
  int64_t key_block;
};

// One token for each query, which the call first writes into its pages as its entries' last keys. A token
// whose place lies outside the table or the cache is skipped. No other key that is read may lie in that
// place.
struct NewTokens {
  TensorView key;  // [batch, kv_heads, queries, dim]
  TensorView value;
};

struct AttentionArgs {
  TensorView query;                      // [batch, heads, queries, dim]
  TensorView key;                        // [batch, kv_heads, keys, dim]
  TensorView value;                      // [batch, kv_heads, keys, value_dim]
  TensorView out;                        // [batch, heads, queries, value_dim]
  std::optional<TensorView> lse;         // f32 [batch, heads, queries], natural log
  std::optional<TensorView> mask;        // [batch, heads, queries, keys], stride 0 where broadcast
  std::optional<TensorView> kv_lengths;  // i32 [batch]; kernels clamp each to 0..keys
  std::optional<TensorView> sinks;       // f32 [heads]
  float scale = 1;                       // any finite value, zero and negative ones too
  float softcap = 0;                     // 0 for none
  Visibility visibility;
  Recipe recipe = Recipe::exact;
  // Measures each head's error on the device, and computes those again in `exact` that may pass
  // kPromisedError. Under causality or a window, no result then depends on later tokens. `auto` takes an
  // 8-bit recipe only with this.
  bool audited = false;
  // Applied first, as by `rotate`. A kernel that quantizes may skip the rounding in between. Of paged keys,
  // only the new ones are rotated.
  Rotation query_rotation;
  Rotation key_rotation;
  // Packed queries have keys that are packed or paged. Their output and LSE are packed as they are.
  std::optional<Packing> packed_queries;
  std::optional<Packing> packed_keys;
  std::optional<Paging> paging;         // needs kv_lengths
  std::optional<NewTokens> new_tokens;  // needs paging
  std::optional<BlockMask> block_mask;
  // The relative L2 error that approximating keys may add to each head. 0 allows none.
  float sparse_error = 0;

  int64_t batch() const { return packed_queries ? packed_queries->bounds.sizes[0] - 1 : query.sizes[0]; }
  // The most keys that a batch entry can have.
  int64_t key_room() const { return paging ? paging->table.sizes[1] * key.sizes[2] : key.sizes[2]; }
};

struct AttentionProblem {
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t dim = 0;
  int64_t value_dim = 0;
  DType dtype = DType::bf16;
  Recipe recipe = Recipe::exact;
  bool audited = false;
  Visibility visibility;
  std::optional<DType> mask;    // boolean, f32, or the query's type
  bool mask_per_query = false;  // false where the mask broadcasts over queries
  bool kv_lengths = false;
  bool sinks = false;
  bool softcap = false;
  bool lse = false;
  // The least of the four tensors'. One that broadcasts an axis (stride 0) counts as at most 8,
  // since tensor maps cannot describe it.
  int alignment = 16;
  RotationKind query_rotation;
  RotationKind key_rotation;
  bool packed = false;  // `queries` is then the longest text's, as is `keys` unless they are paged
  int64_t page = 0;     // its size, if the keys are paged
  bool e4m3_cache = false;
  bool appends = false;           // it has new tokens
  bool unaligned_tokens = false;  // those, or a rotation's tensors, are not aligned to 16 bytes
  int64_t query_block = 0;        // both are 0 without a block mask
  int64_t key_block = 0;
  bool sparse = false;

  bool operator==(const AttentionProblem&) const = default;
};

struct Attention {
  using Args = AttentionArgs;
  using Problem = AttentionProblem;
  static constexpr std::string_view kName = "attention";
};

// Throws if the problem contradicts itself.
void validate(const AttentionProblem& problem);

// Validates a call and describes it.
AttentionProblem describe(const AttentionArgs& args);

// With fewer queries or keys, choosing what to leave out costs too much of what it can save.
constexpr int64_t least_sparse_tokens(DeviceKind kind) { return kind == DeviceKind::cuda ? 16384 : 4096; }

// Whether a call has a `sparse_error`, and no option that makes it run dense.
bool may_be_sparse(const AttentionArgs& args, DeviceKind kind);

// False where a valid call has nothing to write.
inline bool has_output(const AttentionArgs& args) {
  return args.out.elements() > 0 || (args.lse && args.lse->elements() > 0);
}

// A head's pairs of a query and a key that it sees, masks aside.
double visible_pairs(const AttentionProblem& problem);

// The same for the average query.
inline double seen_keys(const AttentionProblem& problem) {
  return visible_pairs(problem) / static_cast<double>(std::max<int64_t>(problem.queries, 1));
}

// The problem with its queries and keys bucketed.
AttentionProblem key_of(AttentionProblem problem);

}  // namespace nb
