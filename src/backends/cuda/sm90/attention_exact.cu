// Exact attention on Hopper: the tile shapes of attention_exact.cuh, and the choice among them.
#include "backends/cuda/sm90/attention_exact.cuh"
#include "backends/cuda/sm90/attention_exact.hpp"
#include "backends/cuda/sm90/attention_launch.cuh"
#include "backends/cuda/sm90/sparse/sparse.cuh"

namespace nb::gpu {
namespace {

using sm90::AttentionShape;

template <AttentionShape Shape, bool Shaped>
void launch(const AttentionArgs& args, const Queue& queue, const sm90::LoopSetup& setup) {
  const auto map = [&](const TensorView& tensor) {
    if (args.paging) return sm90::panel_map(tensor, Paging::kLeastPage);
    return args.packed_keys ? sm90::packed_map(tensor, Shape.keys) : sm90::panel_map(tensor, Shape.keys);
  };
  sm90::ExactParams params{.key = map(args.key),
                           .value = map(args.value),
                           .pages = PageTable::of(args),
                           .lengths = args.kv_lengths ? args.kv_lengths->data<int32_t>() : nullptr,
                           .key_room = static_cast<int>(args.key_room()),
                           .scale = args.scale,
                           .softcap = args.softcap};
  if (args.paging) {
    params.other_key = sm90::panel_map(args.key, 1);
    params.other_value = sm90::panel_map(args.value, 1);
  }
  if (setup.padded.order != nullptr && !setup.applies_mask) {
    params.other_key = sm90::panel_map(setup.padded.keys, Shape.keys);
    params.other_value = sm90::panel_map(setup.padded.values, Shape.keys);
    params.closed = setup.padded.paddings;
  }
  if (args.mask && setup.applies_mask) {
    params.mask = args.mask->data();
    params.mask_dtype = args.mask->dtype;
    std::ranges::copy(args.mask->strides, params.mask_strides);
  }
  const auto start = args.query.dtype == DType::bf16
                         ? sm90::launch_loop<sm90::ExactMath<Shape, tile::bf16, Shaped>>
                         : sm90::launch_loop<sm90::ExactMath<Shape, tile::f16, Shaped>>;
  sm90::merge_parts<Shape>(args, queue, start(args, queue, params, setup), setup);
}

struct Variant {
  AttentionShape shape;
  bool shaped;
  double flops;  // per SM
  void (*launch)(const AttentionArgs&, const Queue&, const sm90::LoopSetup&);
};

template <AttentionShape Shape, bool Shaped = false>
constexpr Variant variant(double teraflops) {
  return {Shape, Shaped, teraflops * 1e12, launch<Shape, Shaped>};
}

// Each dim has one shaped variant.
constexpr Variant kVariants[] = {
    variant<AttentionShape{.dim = 64, .consumers = 3, .keys = 128, .stages = 4}>(4.7),
    variant<AttentionShape{.dim = 64, .consumers = 2, .keys = 112, .stages = 5, .take_turns = false}>(3.6),
    variant<AttentionShape{.dim = 64, .consumers = 2, .keys = 128, .stages = 4, .take_turns = false}>(3.7),
    variant<AttentionShape{.dim = 64, .consumers = 2, .keys = 96, .stages = 4}, true>(2.8),
    variant<AttentionShape{.dim = 128, .consumers = 2, .keys = 128, .stages = 2}>(5.7),
    variant<AttentionShape{.dim = 128, .consumers = 2, .keys = 96, .stages = 3}, true>(4.6),
    variant<AttentionShape{.dim = 256, .consumers = 2, .keys = 48, .stages = 2}, true>(5.7),
};

constexpr const Variant& first_variant(int dim, bool shaped) {
  return *std::ranges::find_if(kVariants, [&](const Variant& variant) {
    return variant.shape.dim == dim && variant.shaped == shaped;
  });
}

Refusal refuses(const AttentionProblem& problem, const Device& device) {
  return sm90::loop_refuses(problem, device, 256);
}

// A mask may turn out to be padding, which the plain variants take.
bool fits(const Variant& variant, const AttentionProblem& problem) {
  return sm90::suits(variant.shape, problem) &&
         (variant.shaped || !(problem.softcap || (problem.mask && !sm90::may_only_pad(problem))));
}

std::vector<Config> configs(const AttentionProblem& problem, const Device& device) {
  return sm90::loop_configs(kVariants, fits, problem, device);
}

class ExactPlan final : public DevicePlan<Attention> {
 public:
  ExactPlan(const Variant& chosen, const Device& device)
      : DevicePlan(device), chosen_(chosen), shaped_(first_variant(chosen.shape.dim, true)) {}

  int64_t workspace_bytes(const AttentionArgs& args) const override {
    Workspace workspace;
    if (!sm90::Sparse::lay_out(args, workspace)) lay_out(args, workspace);
    return workspace.used();
  }

 private:
  sm90::LoopSetup lay_out(const AttentionArgs& args, Workspace& workspace) const {
    return sm90::set_up_loop(unmasked(args).shape, args, device().processors, !unmasked(args).shaped,
                             workspace);
  }

  const Variant& unmasked(const AttentionArgs& args) const {
    return sm90::needs_shaping(args.scale) ? shaped_ : chosen_;
  }

  void run(const AttentionArgs& args, const Queue& queue, Memory base) const override {
    Workspace workspace(base);
    if (const auto sparse = sm90::Sparse::lay_out(args, workspace)) return run_sparse(sparse, queue);
    const sm90::LoopSetup setup = lay_out(args, workspace);
    const bool may_only_pad = setup.padded.paddings != nullptr;
    setup.deal.prepare(args, queue, setup.workers);
    if (may_only_pad) setup.padded.prepare(args, queue, unmasked(args).shape.keys);
    setup.padded.gather(args, queue, false);
    if (may_only_pad || !args.mask) unmasked(args).launch(args, queue, setup);
    if (args.mask) sm90::launch_exact_shaped(args, queue, setup.padded);
  }

  void run_sparse(const sm90::Sparse& sparse, const Queue& queue) const {
    const Variant& listed = *std::ranges::find_if(kVariants, [&](const Variant& variant) {
      return variant.shape.dim == chosen_.shape.dim && variant.shape.takes_block_masks();
    });
    sparse.choose(queue);
    listed.launch(sparse.listed(), queue, {.workers = device().processors, .deal = sparse.deal()});
    sparse.add_stand_ins(queue, nullptr);
    sm90::launch_exact_tiles(sparse.grouped(), queue,
                             {.workers = device().processors, .chosen = sparse.dense_heads()});
    sparse.restore_order(queue);
  }

  const Variant& chosen_;
  const Variant& shaped_;
};

std::unique_ptr<Plan<Attention>> plan(const AttentionProblem& problem, const Device& device,
                                      std::string_view config) {
  return std::make_unique<ExactPlan>(sm90::named_variant(kVariants, fits, problem, config), device);
}

// One consumer cannot keep the tensor cores busy, but has the least to do. So two blocks share an SM.
template <int Dim>
constexpr AttentionShape kBeside{.dim = Dim,
                                 .consumers = 1,
                                 .keys = tile::kAuditedBlockKeys * 64 / Dim,
                                 .stages = 2,
                                 .take_turns = false,
                                 .beside = true,
                                 .blocks_per_sm = sm90::kAuditsPerSm};
static_assert(tile::kAuditedBlockKeys % kBeside<128>.keys == 0);  // as closed padding needs
static_assert(kBeside<64>.tile_queries() == sm90::kAuditedRows);
static_assert(std::ranges::all_of(std::array{64, 128}, [](int dim) {
  const AttentionShape& shape = first_variant(dim, false).shape;
  return shape.keys == tile::kAuditedBlockKeys && shape.tile_queries() == sm90::audited_tile_queries(dim);
}));

}  // namespace

void sm90::launch_exact_beside(const AttentionArgs& args, const Queue& queue, const LoopSetup& setup) {
  const auto start = padded_dim(args) == 64 ? launch<kBeside<64>, false> : launch<kBeside<128>, false>;
  start(args, queue, setup);
}

void sm90::launch_exact_tiles(const AttentionArgs& args, const Queue& queue, const LoopSetup& setup) {
  first_variant(padded_dim(args), false).launch(args, queue, setup);
}

void sm90::launch_exact_shaped(const AttentionArgs& args, const Queue& queue, const Padded& padded) {
  first_variant(padded_dim(args), true)
      .launch(args, queue, {.workers = queue.device().processors, .padded = padded, .applies_mask = true});
  padded.clear_blind_rows(args, queue);
}

extern const Kernel<Attention> sm90_attention_exact{
    "sm90_attention_exact",
    refuses,
    configs,
    plan,
    {kShapedScores |
     Options{Option::exact_recipe, Option::packed, Option::paged, Option::block_mask, Option::sparse}}};

}  // namespace nb::gpu
