// The host side of the audits in attention_audit.cuh and attention_order.cuh: their memory and their
// launches.
#pragma once

#include "backends/cuda/sm90/attention_launch.cuh"
#include "backends/cuda/sm90/attention_order.cuh"

namespace nb::gpu::sm90 {

inline bool is_ordered(const AttentionArgs& args) { return args.audited && args.visibility.by_position(); }

// An audit's SMs, calls and memory. The default is no audit.
struct Audit {
  int workers = 0;
  AuditedRows rows{1};
  AttentionArgs sample;  // the call for those
  float* energies = nullptr;
  float* query_scales = nullptr;
  int* doubted = nullptr;  // a count, then the heads; if ordered, the counts of `tiles`
  // If ordered:
  float* exposures = nullptr;
  TensorView lse;  // the caller's, if there is one
  Deal tiles;
};

// The fewest SMs on which the audited rows take no longer than the main loop does on the others.
inline int audit_workers(const AttentionShape& shape, const AttentionProblem& problem, int processors) {
  // The time of a head's audited rows on its share of an SM, in the main loop's tiles over all keys. Ordered
  // ones hide some keys in most blocks.
  const double cost = (shape.dim == 64 ? 1.15 : 1.75) * (problem.visibility.by_position() ? 1.35 : 1);
  const int64_t heads = problem.batch * problem.heads;
  const double tiles = static_cast<double>(heads * ceil_div(problem.queries, shape.tile_queries())) *
                       seen_keys(problem) / static_cast<double>(problem.keys);
  int workers = 1;
  while (workers < std::min<int64_t>(heads, processors / 2) &&
         cost * static_cast<double>(ceil_div(heads, workers * kAuditsPerSm)) > tiles / (processors - workers))
    ++workers;
  return workers;
}

inline Audit lay_out_audit(const AttentionShape& shape, const AttentionArgs& args, const Device& device,
                           Workspace& workspace) {
  if (!args.audited) return {};
  const auto [batch, heads, queries, dim] = args.query.sizes;
  const DType dtype = args.query.dtype;
  const auto per_row = [&] { return take_dense(workspace, DType::f32, {batch, heads, queries}); };
  const auto rows = is_ordered(args) ? AuditedRows::after_lead(static_cast<int>(queries))
                                     : AuditedRows(static_cast<int>(queries));
  Audit audit{.workers = audit_workers(shape, describe(args), device.processors),
              .rows = rows,
              .sample = args,
              .energies = per_row().data<float>(),
              .query_scales = per_row().data<float>(),
              .doubted = take_dense(workspace, DType::i32, {1 + batch * heads}).data<int>()};
  if (is_ordered(args)) {
    audit.exposures = per_row().data<float>();
    audit.lse = args.lse ? *args.lse : per_row();
    const int64_t tiles = batch * heads * ceil_div(queries, shape.tile_queries());
    audit.tiles = {.dealt = {workspace.take(tiles * int64_t{sizeof(tile::QueryTile)}).as<tile::QueryTile>(),
                             reinterpret_cast<tile::Dealt::Counts*>(audit.doubted)},
                   .most_tiles = static_cast<int>(tiles)};
  }
  AttentionArgs& sample = audit.sample;
  sample.query.memory = args.query.memory + rows.first * args.query.pitch(2);
  sample.query.sizes[2] = rows.count;
  sample.query.strides[2] *= rows.step;
  sample.out = take_dense(workspace, dtype, {batch, heads, rows.count, args.out.sizes[3]});
  if (args.lse) sample.lse = take_dense(workspace, DType::f32, {batch, heads, rows.count});
  return audit;
}

// Beside the main loop, which must be the previous launch.
inline void compute_sample(const Audit& audit, const Queue& queue, const LoopParams& loop,
                           const Padded& padded, const int* key_limits) {
  const int left_out = loop.schedule.bottom_right != 0 ? loop.schedule.queries - audit.rows.count : 0;
  launch_exact_beside(audit.sample, queue,
                      {.workers = audit.workers,
                       .padded = padded,
                       .query_step = audit.rows.step,
                       .query_offset = audit.rows.first - left_out,
                       .key_limits = key_limits});
}

template <int Dim>
JudgeParams<Dim> judge_params(const AttentionArgs& args, const LoopParams& loop, const PackedKv<Dim>& packed,
                              const Audit& audit, float sparse_error) {
  // For codes that are spread as normal data's are, a sum's error is this many steps for each root of a
  // channel.
  constexpr float kStepsOfError = 17;
  return {.schedule = loop.schedule,
          .gate = loop.gate,
          .packed = packed,
          .rows = audit.rows,
          .dtype = args.out.dtype,
          .out = HeadSource::of(args.out),
          .exact = HeadSource::of(audit.sample.out),
          .lse = loop.lse,
          .exact_lse = args.lse ? audit.sample.lse->data<float>() : nullptr,
          .energies = audit.energies,
          .query_scales = audit.query_scales,
          .logit_error = kStepsOfError * std::sqrt(static_cast<float>(args.query.sizes[3])) * tile::kLn2 /
                         tile::kExp2Unit,
          .sparse_error = sparse_error,
          .doubted = audit.doubted};
}

inline Launch block_per_head(const AttentionArgs& args) {
  return {.grid = static_cast<unsigned>(args.query.sizes[0] * args.query.sizes[1]),
          .block = kJudgeThreads,
          .overlap = true};
}

// Computes the heads in doubt again.
template <int Dim>
void judge(const AttentionArgs& args, const Queue& queue, const LoopParams& loop, const PackedKv<Dim>& packed,
           const Audit& audit, const Padded& padded, float sparse_error = 0) {
  queue.launch(judge_kernel<Dim>, block_per_head(args),
               judge_params(args, loop, packed, audit, sparse_error));
  launch_exact_tiles(args, queue,
                     {.workers = queue.device().processors, .padded = padded, .chosen = audit.doubted});
}

// The same for the rest of each head from its first row in doubt.
template <int Dim>
void judge_in_order(const AttentionArgs& args, const Queue& queue, const LoopParams& loop,
                    const PackedKv<Dim>& packed, const Audit& audit) {
  const int workers = queue.device().processors;
  queue.launch(ordered_judge_kernel<Dim>, block_per_head(args),
               {judge_params(args, loop, packed, audit, 0), audit.exposures, audit.tiles.dealt,
                std::min(workers, audit.tiles.most_tiles)});
  launch_exact_tiles(args, queue, {.workers = workers, .deal = audit.tiles});
}

}  // namespace nb::gpu::sm90
