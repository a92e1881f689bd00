#include "core/attention.hpp"

#include <algorithm>
#include <cmath>

#include "core/bucket.hpp"
#include "core/error.hpp"
#include "core/expect.hpp"

namespace nb {
namespace {

constexpr Label label(std::string_view argument) { return {Attention::kName, argument}; }

int alignment_of(const TensorView& tensor) {
  for (int axis = 0; axis + 1 < tensor.rank; ++axis) {
    const bool broadcasts = tensor.sizes[axis] > 1 && tensor.strides[axis] == 0;
    if (broadcasts) return std::min(tensor.alignment(), 8);
  }
  return tensor.alignment();
}

void expect_tensors(const AttentionArgs& args, const AttentionProblem& p) {
  const auto expect = [&](std::string_view argument, const TensorView& tensor,
                          std::initializer_list<int64_t> shape, std::string_view axes) {
    Expect(label(argument), tensor).dtype(p.dtype, "query's").shape(shape, axes).unit_last_stride();
  };
  expect("key", args.key, {p.batch, p.kv_heads, p.keys, p.dim}, "query's batch and dim");
  expect("value", args.value, {p.batch, p.kv_heads, p.keys, p.value_dim}, "key's batch, heads and tokens");
  expect("out", args.out, {p.batch, p.heads, p.queries, p.value_dim}, "[batch, heads, queries, value dim]");
  if (args.lse) {
    Expect(label("lse"), *args.lse)
        .dtype(DType::f32)
        .shape({p.batch, p.heads, p.queries}, "[batch, heads, queries]")
        .contiguous();
  }
  if (args.mask) {
    Expect(label("attn_mask"), *args.mask)
        .shape({p.batch, p.heads, p.queries, p.keys}, "[batch, heads, queries, keys]");
  }
  if (args.kv_lengths) {
    Expect(label("kv_lengths"), *args.kv_lengths).dtype(DType::i32).shape({p.batch}, "[batch]").contiguous();
  }
  if (args.sinks)
    Expect(label("sinks"), *args.sinks).dtype(DType::f32).shape({p.heads}, "[heads]").contiguous();
}

}  // namespace

void validate(const AttentionProblem& problem) {
  expect_size(label("batch"), problem.batch);
  expect_size(label("heads"), problem.heads);
  expect_size(label("kv_heads"), problem.kv_heads);
  expect_size(label("queries"), problem.queries);
  expect_size(label("keys"), problem.keys);
  expect_size(label("dim"), problem.dim);
  expect_size(label("value_dim"), problem.value_dim);
  expect_size(label("window's left side"), problem.visibility.left, Visibility::kOpen);
  expect_size(label("window's right side"), problem.visibility.right, Visibility::kOpen);
  expect_float(label("query"), problem.dtype);
  expect_alignment(label("alignment"), problem.alignment, problem.dtype);
  if (problem.heads > 0 && (problem.kv_heads == 0 || problem.heads % problem.kv_heads != 0)) {
    fail(NB_INVALID_VALUE, "attention: key has {} heads; expected a divisor of query's {}", problem.kv_heads,
         problem.heads);
  }
  if (problem.mask && problem.mask != DType::boolean && problem.mask != DType::f32 &&
      problem.mask != problem.dtype) {
    fail(NB_INVALID_TYPE, "attention: attn_mask has type {}; expected bool, f32 or query's {}",
         name(*problem.mask), name(problem.dtype));
  }
  if (problem.audited && problem.recipe != Recipe::int8)
    fail(NB_INVALID_VALUE, "attention: audited needs the int8 recipe");
  if (problem.mask_per_query && !problem.mask)
    fail(NB_INVALID_VALUE, "attention: mask_per_query needs a mask");
  validate(label("query_rotation"), problem.query_rotation, problem.dim);
  validate(label("key_rotation"), problem.key_rotation, problem.dim);
}

AttentionProblem describe(const AttentionArgs& args) {
  constexpr std::string_view kAxes = "[batch, heads, tokens, dim]";
  Expect(label("query"), args.query).rank(4, kAxes).floats().unit_last_stride();
  Expect(label("key"), args.key).rank(4, kAxes);
  Expect(label("value"), args.value).rank(4, kAxes);
  if (!std::isfinite(args.scale))
    fail(NB_INVALID_VALUE, "attention: scale is {}; expected a finite number", args.scale);
  if (!std::isfinite(args.softcap) || args.softcap < 0) {
    fail(NB_INVALID_VALUE, "attention: softcap is {}; expected a finite, positive number", args.softcap);
  }
  AttentionProblem problem{.batch = args.query.sizes[0],
                           .heads = args.query.sizes[1],
                           .kv_heads = args.key.sizes[1],
                           .queries = args.query.sizes[2],
                           .keys = args.key.sizes[2],
                           .dim = args.query.sizes[3],
                           .value_dim = args.value.sizes[3],
                           .dtype = args.query.dtype,
                           .recipe = args.recipe,
                           .audited = args.audited,
                           .visibility = args.visibility,
                           .kv_lengths = args.kv_lengths.has_value(),
                           .sinks = args.sinks.has_value(),
                           .softcap = args.softcap != 0,
                           .lse = args.lse.has_value(),
                           .alignment = std::min({alignment_of(args.query), alignment_of(args.key),
                                                  alignment_of(args.value), alignment_of(args.out)})};
  expect_tensors(args, problem);
  problem.query_rotation = describe(label("query_rotation"), args.query_rotation, args.query);
  problem.key_rotation = describe(label("key_rotation"), args.key_rotation, args.key);
  if (args.mask) {
    problem.mask = args.mask->dtype;
    problem.mask_per_query = problem.queries > 1 && args.mask->strides[2] != 0;
  }
  validate(problem);
  return problem;
}

AttentionProblem key_of(AttentionProblem problem) {
  problem.queries = bucket(problem.queries);
  problem.keys = bucket(problem.keys);
  return problem;
}

}  // namespace nb
