// The int8, fp8 and mxfp8 recipes on Hopper: sample K and V, pack them, then run the main loop. An
// audited call goes on as attention_audit.cuh describes, or under causality or a window attention_order.cuh.
//
// mxfp8 is fp8 with every scale a power of two. Its blocks' own scales fold into the e4m3 exponent,
// which changes no code unless a block lies about 2^15 below the others that share a scale with it.
#include "backends/cuda/sm90/attention_8bit.cuh"
#include "backends/cuda/sm90/attention_audit_launch.cuh"
#include "backends/cuda/sm90/attention_sample.cuh"
#include "backends/cuda/sm90/sparse/sparse.cuh"

namespace nb::gpu {
namespace {

using sm90::AttentionShape;
using sm90::Audit;
using sm90::is_ordered;

template <int Dim>
sm90::PackedKv<Dim> lay_out(const AttentionArgs& args, Workspace& workspace) {
  using Packed = sm90::PackedKv<Dim>;
  const int64_t heads = args.key.sizes[0] * args.key.sizes[1];
  const int64_t blocks = ceil_div(args.key.sizes[2], sm90::kPackedKeys);
  return {
      .statistics =
          workspace.take(heads * sizeof(sm90::HeadStatistics<Dim>)).template as<sm90::HeadStatistics<Dim>>(),
      .keys = workspace.take(heads * blocks * Packed::kBlockBytes).as(),
      .values = workspace.take(heads * blocks * Packed::kBlockBytes).as(),
      .scales =
          workspace.take(heads * blocks * 4 * sizeof(sm90::BlockScales)).template as<sm90::BlockScales>(),
      .heads = static_cast<int>(args.key.sizes[1]),
      .blocks = static_cast<int>(blocks),
      .power_of_two = args.recipe == Recipe::mxfp8,
      .finite_keys =
          is_ordered(args) ? sm90::take_dense(workspace, DType::i32, {heads}).data<int>() : nullptr};
}

template <int Dim, class T, bool Integer>
void pack_as(const AttentionArgs& args, const Queue& queue, const sm90::PackedKv<Dim>& packed,
             const tile::AttentionSchedule& schedule, const BlockBits& used, int* doubted,
             const sm90::Padded& padded) {
  const sm90::PackParams<Dim> params{sm90::HeadSource::of(args.query),
                                     static_cast<int>(args.query.sizes[1] / args.key.sizes[1]),
                                     sm90::HeadSource::of(args.key),
                                     sm90::HeadSource::of(args.value),
                                     {args.key_rotation, args.key.sizes[3]},
                                     packed,
                                     schedule,
                                     used,
                                     doubted,
                                     padded.blind != nullptr};
  const auto heads = static_cast<unsigned>(args.key.sizes[0] * packed.heads);
  queue.launch(sm90::sample_kernel_for<Dim, T>(params),
               {.grid = {heads, 2}, .block = sm90::kSampleThreads, .overlap = true}, params);
  padded.gather(args, queue, true);
  queue.launch(params.rotation.empty() ? sm90::pack_kernel<Dim, T, Integer, false>
                                       : sm90::pack_kernel<Dim, T, Integer, true>,
               {.grid = 2 * heads * packed.blocks, .block = sm90::kPackThreads, .overlap = true}, params);
}

constexpr AttentionShape kNarrow{.dim = 64, .consumers = 3, .keys = 128, .stages = 4, .take_turns = false};
constexpr AttentionShape kNarrowMasked{
    .dim = 64, .consumers = 2, .keys = 128, .stages = 4, .take_turns = false};
constexpr AttentionShape kWide{.dim = 128, .consumers = 2, .keys = 128, .stages = 3, .take_turns = false};

template <AttentionShape Shape, bool Integer>
class EightBitPlan final : public DevicePlan<Attention> {
 public:
  using DevicePlan::DevicePlan;

  int64_t workspace_bytes(const AttentionArgs& args) const override {
    Workspace workspace;
    if (!is_all_exact(args)) arrange(args, workspace);
    return workspace.used();
  }

 private:
  using Math = sm90::EightBitMath<Shape, Integer>;

  struct Arrangement {
    sm90::Sparse sparse;
    sm90::PackedKv<Shape.dim> packed;
    Audit audit;
    sm90::LoopSetup loop;
  };

  static bool is_all_exact(const AttentionArgs& args) {
    return (args.audited && sm90::needs_shaping(args.scale)) ||
           (is_ordered(args) && args.query.sizes[2] <= tile::kLeadQueries);
  }

  Arrangement arrange(const AttentionArgs& args, Workspace& workspace) const {
    Arrangement parts{sm90::Sparse::lay_out(args, workspace), lay_out<Shape.dim>(args, workspace),
                      lay_out_audit(Shape, args, device(), workspace)};
    if (parts.sparse && args.audited) parts.sparse.audit(parts.audit.sample.out);
    if (parts.sparse) return parts;
    parts.loop = sm90::set_up_loop(Shape, args, device().processors - parts.audit.workers, !is_ordered(args),
                                   workspace);
    parts.loop.energies = parts.audit.energies;
    return parts;
  }

  static void pack(const AttentionArgs& args, const Queue& queue, const Arrangement& parts) {
    const auto of_type = args.query.dtype == DType::bf16 ? pack_as<Shape.dim, tile::bf16, Integer>
                                                         : pack_as<Shape.dim, tile::f16, Integer>;
    of_type(args, queue, parts.packed, parts.loop.schedule(args, 1, 0), parts.loop.deal.used,
            parts.audit.doubted, parts.loop.padded);
  }

  // The audit's exact rows are among those that the choice of blocks has measured.
  static void run_sparse(const Arrangement& parts, const Queue& queue, float sparse_error) {
    using Listed = sm90::EightBitMath<Shape.dim == 64 ? kNarrowMasked : kWide, true>;
    const auto& [sparse, packed, audit, unused] = parts;
    const AttentionArgs& args = sparse.grouped();
    const int workers = queue.device().processors;
    sparse.choose(queue);
    pack(args, queue, parts);
    sm90::launch_loop<Listed>(sparse.listed(), queue,
                              {packed, args.scale, args.query.dtype, audit.query_scales},
                              {.workers = workers, .deal = sparse.deal()});
    sparse.add_stand_ins(queue, audit.energies);
    const sm90::LoopParams loop = sm90::launch_loop<Math>(
        args, queue, {packed, args.scale, args.query.dtype, audit.query_scales},
        {.workers = workers, .chosen = sparse.dense_heads(), .energies = audit.energies});
    if (args.audited) judge(args, queue, loop, packed, audit, {}, sparse_error);
    sparse.restore_order(queue);
  }

  static void run_in_order(const AttentionArgs& args, const Queue& queue, const Arrangement& parts) {
    const auto& packed = parts.packed;
    const Audit& audit = parts.audit;
    AttentionArgs merged = args;
    merged.lse = audit.lse;
    sm90::launch_exact_tiles(merged, queue,
                             {.workers = queue.device().processors, .share = tile::KeyShare::near});
    pack(args, queue, parts);
    sm90::LoopSetup far = parts.loop;
    far.share = tile::KeyShare::far;
    const sm90::LoopParams loop = sm90::launch_loop<sm90::EightBitMath<Shape, true, true>>(
        merged, queue,
        {packed, args.scale, args.query.dtype, audit.query_scales, sm90::HeadSource::of(args.out),
         audit.exposures},
        far);
    compute_sample(audit, queue, loop, {}, packed.finite_keys);
    judge_in_order(args, queue, loop, packed, audit);
  }

  void run(const AttentionArgs& args, const Queue& queue, Memory memory) const override {
    if (is_all_exact(args)) return sm90::launch_exact_shaped(args, queue, {});
    Workspace workspace(memory);
    const Arrangement parts = arrange(args, workspace);
    const auto& [sparse, packed, audit, setup] = parts;
    if (sparse) return run_sparse(parts, queue, args.sparse_error);
    if constexpr (Integer && Shape.tile_queries() == sm90::audited_tile_queries(Shape.dim)) {
      if (is_ordered(args)) return run_in_order(args, queue, parts);
    }
    const sm90::Padded& padded = setup.padded;
    if (args.mask && padded.order == nullptr) return sm90::launch_exact_shaped(args, queue, {});
    if (args.mask) padded.prepare(args, queue, tile::kAuditedBlockKeys);
    setup.deal.prepare(args, queue, setup.workers);
    pack(args, queue, parts);
    const sm90::LoopParams loop = sm90::launch_loop<Math>(
        args, queue, {packed, args.scale, args.query.dtype, audit.query_scales}, setup);
    if (args.audited) compute_sample(audit, queue, loop, padded, nullptr);
    sm90::merge_parts<Shape>(args, queue, loop, setup);
    if (!args.audited) return;
    judge(args, queue, loop, packed, audit, padded);
    if (args.mask) sm90::launch_exact_shaped(args, queue, padded);
  }
};

struct Variant {
  AttentionShape shape;
  bool integer;
  double flops;  // per SM
  std::unique_ptr<Plan<Attention>> (*plan)(const Device&);
};

template <AttentionShape Shape, bool Integer>
constexpr Variant variant(double teraflops) {
  return {Shape, Integer, teraflops * 1e12, [](const Device& device) -> std::unique_ptr<Plan<Attention>> {
            return std::make_unique<EightBitPlan<Shape, Integer>>(device);
          }};
}

constexpr Variant kVariants[] = {
    variant<kNarrow, true>(6.2), variant<kNarrow, false>(5.5), variant<kNarrowMasked, true>(5.2),
    variant<kWide, true>(8.4),   variant<kWide, false>(7.5),
};

Refusal refuses(const AttentionProblem& problem, const Device& device) {
  if (problem.mask && !(problem.audited && sm90::may_only_pad(problem)))
    return "takes a mask only under auto, and if it may only pad";
  if (problem.mask && problem.visibility.by_position()) return "takes no mask beside causality or a window";
  if (problem.audited && (problem.query_block > 0 || !problem.key_rotation.empty()))
    return "audits no call with a block mask, or with keys that are yet to be rotated";
  if (problem.sparse && !problem.key_rotation.empty()) return "groups no keys that are yet to be rotated";
  if (!sm90::KeyRotation::takes(problem.key_rotation, problem.dim, sm90::padded_dim(problem)))
    return "takes no norm across heads, and RoPE in halves only of an unpadded head";
  if (problem.query_block > 0 && problem.recipe != Recipe::int8) return "takes a block mask only in int8";
  return sm90::loop_refuses(problem, device, 128);
}

bool fits(const Variant& variant, const AttentionProblem& problem) {
  return sm90::suits(variant.shape, problem) && variant.integer == (problem.recipe == Recipe::int8);
}

std::vector<Config> configs(const AttentionProblem& problem, const Device& device) {
  return sm90::loop_configs(kVariants, fits, problem, device);
}

std::unique_ptr<Plan<Attention>> plan(const AttentionProblem& problem, const Device& device,
                                      std::string_view config) {
  return sm90::named_variant(kVariants, fits, problem, config).plan(device);
}

}  // namespace

extern const Kernel<Attention> sm90_attention_8bit{
    "sm90_attention_8bit",
    refuses,
    configs,
    plan,
    {kPlainScores | Options{Option::int8_recipe, Option::fp8_recipe, Option::mxfp8_recipe, Option::audit,
                            Option::mask, Option::key_rotation, Option::block_mask, Option::sparse}}};

}  // namespace nb::gpu
