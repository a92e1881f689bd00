// Which calls may be sparse on Hopper, and their workspace.
#include <bit>

#include "backends/cuda/sm90/attention_exact.hpp"
#include "backends/cuda/sm90/sparse/sparse.cuh"

namespace nb::gpu::sm90 {
namespace {

constexpr int64_t kMostTokens = 1 << 20;
constexpr int64_t kMostHeads = 1 << 14;  // with the KV heads, one axis of a grid

template <class T>
T* take(Workspace& workspace, int64_t count) {
  return workspace.take(count * int64_t{sizeof(T)}).template as<T>();
}

Tokens lay_out_tokens(const TensorView& given, const TensorView& grouped, int dim, Workspace& workspace) {
  const auto count = static_cast<int>(given.sizes[2]);
  const int blocks = ceil_div(count, kSparseBlock);
  Tokens tokens{
      HeadSource::of(given), HeadSource::of(grouped), static_cast<int>(given.sizes[1]), count, blocks,
      // So that there are about as many as a tree has leaves.
      std::max(static_cast<int>(std::bit_floor<unsigned>(ceil_div(4 * blocks, 3 * kTreeLeaves))), 4)};
  const int64_t heads = given.sizes[0] * tokens.heads;
  const int64_t nodes = heads * tokens.segments() * kTreeLeaves;
  tokens.flat = take<int>(workspace, heads);
  tokens.weights = take<float>(workspace, heads * dim);
  for (int*& order : tokens.orders) order = take<int>(workspace, heads * count);
  tokens.leaves = take<uint8_t>(workspace, heads * count);
  tokens.tallies = take<int>(workspace, heads * blocks * kTreeLeaves);
  tokens.directions = take<uint32_t>(workspace, nodes * dim / 2);
  tokens.thresholds = take<float>(workspace, nodes);
  return tokens;
}

}  // namespace

Sparse Sparse::lay_out(const AttentionArgs& args, Workspace& workspace) {
  const auto [batch, heads, queries, dim] = args.query.sizes;
  const auto [same_batch, kv_heads, keys, value_dim] = args.value.sizes;
  if (!may_be_sparse(args, DeviceKind::cuda) || args.kv_lengths || needs_shaping(args.scale) ||
      std::max(dim, value_dim) > 128 || std::max(queries, keys) > kMostTokens || batch * heads > kMostHeads ||
      (args.recipe != Recipe::exact && args.recipe != Recipe::int8))
    return {};

  Sparse sparse;
  const int padded = sparse.dim_ = std::max(dim, value_dim) > 64 ? 128 : 64;
  AttentionArgs& grouped = sparse.grouped_ = args;
  grouped.sparse_error = 0;
  for (TensorView* tensor : {&grouped.query, &grouped.key, &grouped.value})
    *tensor = take_like(workspace, *tensor);
  SparseParams& p = sparse.params_;
  p.queries = lay_out_tokens(args.query, grouped.query, padded, workspace);
  p.keys = lay_out_tokens(args.key, grouped.key, padded, workspace);
  const DType dtype = args.query.dtype;
  const int64_t all_heads = batch * heads;
  const int64_t all_kv_heads = batch * kv_heads;
  const int64_t pools = p.keys.blocks;

  // The samples' parts have been read before the main loop writes its rows.
  TensorView parts = TensorView::dense({}, dtype, {all_heads, kSparseSamples, pools, value_dim});
  grouped.out = TensorView::dense({}, dtype, {batch, heads, queries, value_dim});
  parts.memory = grouped.out.memory =
      workspace.take(std::max(parts.extent_bytes(), grouped.out.extent_bytes()));
  p.parts = HeadSource::of(parts);
  p.values = HeadSource::of(args.value);
  p.grouped_values = HeadSource::of(grouped.value);
  p.out = HeadSource::of(args.out);
  p.grouped_out = HeadSource::of(grouped.out);
  p.mean_keys = HeadSource::of(take_dense(workspace, dtype, {batch, kv_heads, pools, dim}));
  p.mean_values = HeadSource::of(take_dense(workspace, dtype, {batch, kv_heads, pools, value_dim}));
  const AuditedRows even(p.queries.count);
  p.first_audited = even.first;
  p.audited_step = even.step;
  p.batch = static_cast<int>(batch);
  p.scale = args.scale;
  p.budget = args.sparse_error;
  p.value_moments = take<float>(workspace, all_kv_heads * 2 * padded);
  p.key_places = take<int>(workspace, all_kv_heads * keys);
  p.pools = take<Pool>(workspace, all_kv_heads * pools);
  p.distances = take<float>(workspace, all_heads * queries);
  p.samples = take<Sample>(workspace, all_heads * kSparseSamples);
  p.part_weights = take<float2>(workspace, all_heads * kSparseSamples * pools);
  p.excesses = take<float>(workspace, all_heads * kSparseLevels * kSparseSamples);
  p.exact = {nullptr, p.batch, p.queries.heads, p.queries.blocks, kSparseBlock, p.keys.blocks};
  p.exact.words = workspace.take(p.exact.bytes()).as<uint32_t>();
  p.levels = take<uint8_t>(workspace, 8 * p.exact.bytes());
  sparse.lse_ = take_dense(workspace, DType::f32, {batch, heads, queries});
  p.lse = sparse.lse_.data<float>();
  p.sparse_heads = take<int>(workspace, 1 + all_heads);
  p.dense_heads = take<int>(workspace, 1 + all_heads);
  sparse.deal_ = Deal::of_bits(grouped, p.exact, p.sparse_heads, workspace);
  return sparse;
}

AttentionArgs Sparse::listed() const {
  AttentionArgs args = grouped_;
  args.lse = lse_;
  return args;
}

}  // namespace nb::gpu::sm90
