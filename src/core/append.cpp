#include "core/append.hpp"

#include "core/bucket.hpp"
#include "core/error.hpp"

namespace nb {
namespace {

constexpr Label label(std::string_view argument) { return {Append::kName, argument}; }

void expect_cache(const AppendArgs::Part& part, std::string_view cache, std::string_view scales,
                  const TensorView& key_cache) {
  const int64_t pages = key_cache.sizes[0];
  const int64_t size = key_cache.sizes[2];
  const int64_t heads = part.input.sizes[1];
  const bool e4m3 = key_cache.dtype == DType::e4m3;
  Expect(label(cache), part.out)
      .dtype(e4m3 ? DType::e4m3 : part.input.dtype, "key's, unless both caches are e4m3")
      .shape({pages, heads, size, part.input.sizes[3]}, "[pages, kv_heads, page size, dim]")
      .unit_last_stride();
  if (part.scales.has_value() != e4m3)
    fail(NB_INVALID_VALUE, "append: {} is needed for an e4m3 cache, and only for that", scales);
  if (e4m3)
    Expect(label(scales), *part.scales)
        .dtype(DType::f32)
        .shape({pages, heads, size}, "[pages, kv_heads, page size]");
}

}  // namespace

AppendArgs append_of(const AttentionArgs& args) {
  return {.key = {args.new_tokens->key, args.key, args.key_rotation, args.paging->key_scales},
          .value = {args.new_tokens->value, args.value, {}, args.paging->value_scales},
          .slots = args.paging->table,
          .lengths = args.kv_lengths};
}

Slots::Slots(const AppendArgs& args)
    : table_{args.slots.data<int32_t>(), args.slots.strides[0], static_cast<uint32_t>(args.key.out.sizes[2]),
             static_cast<uint32_t>(args.key.out.sizes[0])},
      lengths_(args.lengths ? args.lengths->data<int32_t>() : nullptr),
      room_((args.lengths ? args.slots.sizes[1] : table_.pages) * table_.page_size),
      tokens_(args.key.input.sizes[2]),
      token_stride_(args.slots.strides[1]),
      wide_(args.slots.dtype == DType::i64) {}

void validate(const AppendProblem& problem) {
  expect_size(label("batch"), problem.batch);
  expect_size(label("heads"), problem.heads);
  expect_size(label("kv_heads"), problem.kv_heads, 1);
  expect_size(label("tokens"), problem.tokens);
  expect_size(label("dim"), problem.dim, 1);
  expect_size(label("value_dim"), problem.value_dim, 1);
  expect_float(label("key"), problem.dtype);
  if (problem.heads == 0 && !problem.query_rotation.empty())
    fail(NB_INVALID_VALUE, "append: query_rotation needs queries");
  validate(label("query_rotation"), problem.query_rotation, problem.dim);
  validate(label("key_rotation"), problem.key_rotation, problem.dim);
}

AppendProblem describe(const AppendArgs& args) {
  const TensorView& key = args.key.input;
  Expect(label("key"), key).rank(4, "[batch, heads, tokens, dim]").floats().unit_last_stride();
  const auto [batch, kv_heads, tokens, dim] = key.sizes;
  AppendProblem problem{.batch = batch,
                        .heads = args.query ? args.query->input.sizes[1] : 0,
                        .kv_heads = kv_heads,
                        .tokens = tokens,
                        .dim = dim,
                        .value_dim = args.value.input.sizes[3],
                        .dtype = key.dtype,
                        .e4m3_cache = args.key.out.dtype == DType::e4m3,
                        .key_rotation = describe(label("key_rotation"), args.key.rotation, key)};
  const auto expect = [&](std::string_view argument, const TensorView& tensor, int64_t heads, int64_t width) {
    Expect(label(argument), tensor)
        .dtype(key.dtype, "key's")
        .shape({problem.batch, heads, problem.tokens, width}, "key's batch and tokens")
        .unit_last_stride();
  };
  expect("value", args.value.input, kv_heads, problem.value_dim);
  expect_cache(args.key, "key_cache", "key_scales", args.key.out);
  expect_cache(args.value, "value_cache", "value_scales", args.key.out);
  Expect(label("slots"), args.slots).shape({batch, tokens}, "key's batch and tokens");
  if (args.slots.dtype != DType::i64) Expect(label("slots"), args.slots).dtype(DType::i32, "or i64");
  if (args.query) {
    expect("query", args.query->input, problem.heads, dim);
    expect("query_out", args.query->out, problem.heads, dim);
    problem.query_rotation = describe(label("query_rotation"), args.query->rotation, args.query->input);
  }
  validate(problem);
  return problem;
}

AppendProblem key_of(AppendProblem problem) {
  problem.tokens = bucket(problem.tokens);
  return problem;
}

}  // namespace nb
