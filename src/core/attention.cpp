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

void expect_bounds(std::string_view argument, const Packing& packing, int64_t batch) {
  Expect(label(argument), packing.bounds).dtype(DType::i32).shape({batch + 1}, "[texts + 1]").contiguous();
  expect_size(label(argument).with("longest text"), packing.longest);
}

void expect_packing(const AttentionArgs& args) {
  constexpr int64_t kMostRows = int64_t{1} << 28;
  if (args.packed_keys.has_value() != (args.packed_queries && !args.paging))
    fail(NB_INVALID_VALUE, "attention: cu_seqlens_k is for packed queries, which need either it or pages");
  if (!args.packed_queries) return;
  Expect(label("cu_seqlens_q"), args.packed_queries->bounds).rank(1, "[texts + 1]");
  expect_bounds("cu_seqlens_q", *args.packed_queries, std::max<int64_t>(args.batch(), 0));
  if (args.packed_keys) expect_bounds("cu_seqlens_k", *args.packed_keys, args.batch());
  const double rows = (static_cast<double>(args.query.sizes[2]) + 2 * static_cast<double>(args.batch())) *
                      static_cast<double>(args.query.sizes[1]);
  if (rows > kMostRows || (args.packed_keys && args.key.sizes[2] > kMostRows))
    fail(NB_INVALID_VALUE, "attention: packed texts have over 2^28 keys, or queries of all heads");
}

void expect_paging(const AttentionArgs& args) {
  if (!args.paging) return;
  const Paging& paging = *args.paging;
  constexpr std::string_view kAxes = "[batch, most pages]";
  Expect(label("block_table"), paging.table)
      .rank(2, kAxes)
      .dtype(DType::i32)
      .shape({args.batch(), paging.table.sizes[1]}, kAxes)
      .unit_last_stride();
  const auto [pages, heads, size, dim] = args.key.sizes;
  expect_size(label("block_table").with("width"), paging.table.sizes[1]);
  expect_size(label("key").with("pages"), pages, 1);
  expect_size(label("key").with("page size"), size, Paging::kLeastPage);
  for (const auto& [name, scales] :
       {std::pair{"key_scales", &paging.key_scales}, {"value_scales", &paging.value_scales}}) {
    if (!*scales) continue;
    if (args.key.dtype != DType::e4m3) fail(NB_INVALID_VALUE, "attention: {} needs an e4m3 cache", name);
    Expect(label(name), **scales)
        .dtype(DType::f32)
        .shape({pages, heads, size}, "[pages, kv_heads, page size]");
  }
}

void expect_block_mask(const AttentionArgs& args, const AttentionProblem& p) {
  if (!args.block_mask) return;
  expect_size(label("block_mask").with("block of queries"), p.query_block, 1);
  expect_size(label("block_mask").with("block of keys"), p.key_block, 1);
  if (!std::isnormal(args.scale) || args.scale < 0)
    fail(NB_INVALID_VALUE, "attention: scale is {}; expected a positive one with block_mask", args.scale);
  const int64_t rows = ceil_div(p.queries, p.query_block);
  for (const auto& list : args.block_mask->lists) {
    if (!list) continue;
    Expect(label("block_mask").with("counts"), list->counts)
        .dtype(DType::i32)
        .shape({p.batch, p.heads, rows}, "[batch, heads, blocks of queries]");
    Expect(label("block_mask").with("indices"), list->indices)
        .dtype(DType::i32)
        .shape({p.batch, p.heads, rows, list->indices.sizes[3]}, "[batch, heads, blocks of queries, most]")
        .unit_last_stride();
  }
}

void expect_tensors(const AttentionArgs& args, const AttentionProblem& p) {
  const int64_t entries = p.packed ? 1 : p.batch;
  const int64_t queries = args.query.sizes[2];
  const int64_t outer = args.paging ? args.key.sizes[0] : entries;
  const int64_t keys = args.key.sizes[2];
  const DType stored = p.e4m3_cache ? DType::e4m3 : p.dtype;
  Expect(label("query"), args.query)
      .shape({entries, p.heads, queries, p.dim}, "a batch of 1, as it is packed");
  Expect(label("key"), args.key)
      .dtype(stored, "query's")
      .shape({outer, p.kv_heads, keys, p.dim}, "query's batch and dim")
      .unit_last_stride();
  Expect(label("value"), args.value)
      .dtype(stored, "key's")
      .shape({outer, p.kv_heads, keys, p.value_dim}, "key's batch, heads and tokens")
      .unit_last_stride();
  Expect(label("out"), args.out)
      .dtype(p.dtype, "query's")
      .shape({entries, p.heads, queries, p.value_dim}, "[batch, heads, queries, value dim]")
      .unit_last_stride();
  if (args.lse) {
    Expect(label("lse"), *args.lse)
        .dtype(DType::f32)
        .shape({entries, p.heads, queries}, "[batch, heads, queries]")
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

void describe_new_tokens(const AttentionArgs& args, AttentionProblem& p) {
  const auto& [key, value] = *args.new_tokens;
  const auto expect = [&](std::string_view argument, const TensorView& tensor, int64_t dim) {
    Expect(label(argument), tensor)
        .dtype(p.dtype, "query's")
        .shape({p.batch, p.kv_heads, p.queries, dim}, "[batch, kv_heads, queries, dim]")
        .unit_last_stride();
  };
  expect("new_key", key, p.dim);
  expect("new_value", value, p.value_dim);
  if (p.e4m3_cache && !(args.paging->key_scales && args.paging->value_scales))
    fail(NB_INVALID_VALUE, "attention: new_key needs key_scales and value_scales for an e4m3 cache");
  p.key_rotation = describe(label("key_rotation"), args.key_rotation, key);
  validate(label("key_rotation"), p.key_rotation, p.dim);
  p.unaligned_tokens = std::min({key.alignment(), value.alignment(), args.query_rotation.alignment(),
                                 args.key_rotation.alignment()}) < 16;
}

void validate_views(const AttentionProblem& p) {
  expect_size(label("page"), p.page);
  expect_size(label("query_block"), p.query_block);
  expect_size(label("key_block"), p.key_block);
  const auto refuse = [](bool wrong, std::string_view reason) {
    if (wrong) fail(NB_INVALID_VALUE, "attention: {}", reason);
  };
  if (p.page % Paging::kLeastPage != 0)
    fail(NB_INVALID_VALUE, "attention: a page has {} tokens; expected a multiple of 16", p.page);
  refuse(p.page > 0 && !p.kv_lengths, "pages need kv_lengths");
  refuse(p.packed && p.page == 0 && p.kv_lengths, "packed keys take no kv_lengths");
  refuse(p.e4m3_cache && p.page == 0, "e4m3_cache needs pages");
  refuse((p.query_block == 0) != (p.key_block == 0), "a block mask needs both query_block and key_block");
  const bool rotates = !p.query_rotation.empty() || !p.key_rotation.empty();
  refuse((p.packed || p.page > 0) && (p.mask || p.query_block > 0 || (rotates && !p.appends)),
         "a packed or paged call takes no attn_mask or block_mask, and a rotation only with new_key");
  refuse(p.unaligned_tokens && !p.appends, "unaligned_tokens needs appends");
  refuse(p.appends && (p.page == 0 || p.packed || std::min({p.heads, p.dim, p.value_dim}) == 0),
         "new_key needs pages, queries that are not packed, and heads that are not empty");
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
  expect_alignment(label("alignment"), problem.alignment, problem.e4m3_cache ? DType::e4m3 : problem.dtype);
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
  validate_views(problem);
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
  expect_packing(args);
  expect_paging(args);
  const auto longest = [](const std::optional<Packing>& packing, int64_t tokens) {
    return packing ? std::min(packing->longest, tokens) : tokens;
  };
  AttentionProblem problem{.batch = args.batch(),
                           .heads = args.query.sizes[1],
                           .kv_heads = args.key.sizes[1],
                           .queries = longest(args.packed_queries, args.query.sizes[2]),
                           .keys = longest(args.packed_keys, args.key_room()),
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
                                                  alignment_of(args.value), alignment_of(args.out)}),
                           .packed = args.packed_queries.has_value(),
                           .page = args.paging ? args.key.sizes[2] : 0,
                           .e4m3_cache = args.paging && args.key.dtype == DType::e4m3,
                           .appends = args.new_tokens.has_value(),
                           .query_block = args.block_mask ? args.block_mask->query_block : 0,
                           .key_block = args.block_mask ? args.block_mask->key_block : 0,
                           .sparse = args.sparse_error > 0};
  expect_tensors(args, problem);
  expect_block_mask(args, problem);
  problem.query_rotation = describe(label("query_rotation"), args.query_rotation, args.query);
  if (!problem.appends) problem.key_rotation = describe(label("key_rotation"), args.key_rotation, args.key);
  if (args.mask) {
    problem.mask = args.mask->dtype;
    problem.mask_per_query = problem.queries > 1 && args.mask->strides[2] != 0;
  }
  validate(problem);
  if (problem.appends) describe_new_tokens(args, problem);
  return problem;
}

bool may_be_sparse(const AttentionArgs& args, DeviceKind kind) {
  const bool plain = args.visibility == Visibility() && !args.mask && !args.block_mask && !args.sinks &&
                     args.softcap == 0 && !args.lse && !args.packed_queries && !args.paging;
  return args.sparse_error > 0 && plain &&
         std::min(args.query.sizes[2], args.key.sizes[2]) >= least_sparse_tokens(kind);
}

double visible_pairs(const AttentionProblem& problem) {
  const Visibility& seen = problem.visibility;
  const int64_t right = seen.causal ? 0 : seen.right;
  if (right == Visibility::kOpen && seen.left == Visibility::kOpen)
    return 1.0 * problem.queries * problem.keys;
  const int64_t first = seen.align == CausalAlign::bottom_right ? problem.keys - problem.queries : 0;
  // Pairs whose key is at most `reach` past the query's position.
  const auto up_to = [&](int64_t reach) {
    const auto triangle = [](double side) { return side > 0 ? side * (side + 1) / 2 : 0; };
    const auto sum_to = [&](int64_t count) { return triangle(count) - triangle(count - problem.keys); };
    return sum_to(first + reach + problem.queries) - sum_to(first + reach);
  };
  return (right == Visibility::kOpen ? 1.0 * problem.queries * problem.keys : up_to(right)) -
         (seen.left == Visibility::kOpen ? 0 : up_to(-seen.left - 1));
}

AttentionProblem key_of(AttentionProblem problem) {
  problem.queries = bucket(problem.queries);
  problem.keys = bucket(problem.keys);
  return problem;
}

}  // namespace nb
