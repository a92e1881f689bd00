// Writing new keys and values into paged caches: the call, and its description.
//
// Token t of batch entry b goes to slot slots[b, t], which is page * page size + its place in the page. A
// slot outside the cache is skipped. The same pass can rotate the keys first, and the queries that come with
// them. An e4m3 cache gets a scale for each token and head, as the fp8_row format has for each row.
#pragma once

#include "core/rotate.hpp"

namespace nb {

struct AppendArgs {
  struct Part {
    TensorView input;  // [batch, heads, tokens, dim]
    TensorView out;    // a cache is [pages, heads, page size, dim], in the input's type or in e4m3
    Rotation rotation;
    std::optional<TensorView> scales;  // of an e4m3 cache: f32 [pages, heads, page size]
  };

  Part key;
  Part value;                 // has no rotation
  std::optional<Part> query;  // its `out` is like its input
  TensorView slots;           // i32 or i64 [batch, tokens]

  int64_t slot_count() const { return key.out.sizes[0] * key.out.sizes[2]; }
};

struct AppendProblem {
  int64_t batch = 1;
  int64_t heads = 0;  // of the queries; 0 without them
  int64_t kv_heads = 1;
  int64_t tokens = 0;
  int64_t dim = 0;
  int64_t value_dim = 0;
  DType dtype = DType::bf16;
  bool e4m3_cache = false;
  RotationKind query_rotation;
  RotationKind key_rotation;

  bool operator==(const AppendProblem&) const = default;
  // Of the inputs.
  double elements() const {
    return static_cast<double>(batch * tokens) *
           static_cast<double>(heads * dim + kv_heads * (dim + value_dim));
  }
};

struct Append {
  using Args = AppendArgs;
  using Problem = AppendProblem;
  static constexpr std::string_view kName = "append";
};

// Throws if the problem contradicts itself.
void validate(const AppendProblem& problem);

// Validates a call and describes it.
AppendProblem describe(const AppendArgs& args);

// False where a valid call has nothing to write.
inline bool has_output(const AppendArgs& args) { return args.key.input.elements() > 0; }

// The problem with its tokens bucketed.
AppendProblem key_of(AppendProblem problem);

}  // namespace nb
