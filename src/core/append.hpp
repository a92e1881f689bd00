// Writing new keys and values into paged caches: the call, and its description.
//
// Token t of batch entry b goes to slot slots[b, t], which is page * page size + its place in the page. A
// slot outside the cache is skipped. The same pass can rotate the keys first, and the queries that come with
// them. An e4m3 cache gets a scale for each token and head, as the fp8_row format has for each row.
#pragma once

#include "core/attention_views.hpp"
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
  // Only as a part of attention: its kv_lengths. `slots` is then its block table.
  std::optional<TensorView> lengths;
};

// The writing of a paged call's new tokens, without its queries.
AppendArgs append_of(const AttentionArgs& args);

// Where the tokens go.
class Slots {
 public:
  Slots() = default;
  explicit Slots(const AppendArgs& args);

  // Its page is negative if the token is skipped.
  NB_HOST_DEVICE TokenPlace of(int64_t entry, int64_t token) const {
    const auto within = [](int64_t index, int64_t size) { return index >= 0 && index < size; };
    if (lengths_ != nullptr) {
      const int64_t key = lengths_[entry] - tokens_ + token;
      return within(key, room_) ? table_.locate(static_cast<int>(entry), key) : TokenPlace{-1, 0};
    }
    const int64_t index = entry * table_.stride + token * token_stride_;
    const int64_t slot =
        wide_ ? reinterpret_cast<const int64_t*>(table_.numbers)[index] : table_.numbers[index];
    if (!within(slot, room_)) return {-1, 0};
    return {static_cast<int>(slot / table_.page_size), static_cast<int>(slot % table_.page_size)};
  }

 private:
  PageTable table_;  // without lengths, its numbers are the slots
  const int32_t* lengths_ = nullptr;
  int64_t room_ = 0;  // of a row of the table, or of the whole cache
  int64_t tokens_ = 0;
  int64_t token_stride_ = 0;
  bool wide_ = false;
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
