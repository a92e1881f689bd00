// Exact attention on Hopper: the tile shapes of attention_exact.cuh, and the choice among them.
#include "backends/cuda/sm90/attention_exact.cuh"
#include "backends/cuda/sm90/attention_launch.cuh"
#include "backends/cuda/sm90/attention_padding.cuh"

namespace nb::gpu {
namespace {

using sm90::AttentionShape;
using sm90::Gate;

template <AttentionShape Shape, bool Shaped>
void launch(const AttentionArgs& args, const Queue& queue, const sm90::LoopMemory& memory, Gate gate) {
  sm90::ExactParams params{.key = sm90::panel_map(args.key, Shape.keys),
                           .value = sm90::panel_map(args.value, Shape.keys),
                           .scale = args.scale,
                           .softcap = args.softcap};
  if (args.mask && gate != Gate::unless_holes) {
    params.mask = args.mask->data();
    params.mask_dtype = args.mask->dtype;
    std::ranges::copy(args.mask->strides, params.mask_strides);
  }
  if (args.query.dtype == DType::bf16) {
    sm90::launch_loop<sm90::ExactMath<Shape, tile::bf16, Shaped>>(args, queue, params, memory, gate);
  } else {
    sm90::launch_loop<sm90::ExactMath<Shape, tile::f16, Shaped>>(args, queue, params, memory, gate);
  }
}

struct Variant {
  AttentionShape shape;
  bool shaped;
  double flops;  // per SM
  void (*launch)(const AttentionArgs&, const Queue&, const sm90::LoopMemory&, Gate);
};

template <AttentionShape Shape, bool Shaped = false>
constexpr Variant variant(double teraflops) {
  return {Shape, Shaped, teraflops * 1e12, launch<Shape, Shaped>};
}

// Each dim has one shaped variant.
constexpr Variant kVariants[] = {
    variant<AttentionShape{.dim = 64, .consumers = 3, .keys = 128, .stages = 4}>(4.7),
    variant<AttentionShape{.dim = 64, .consumers = 2, .keys = 112, .stages = 5, .take_turns = false}>(3.6),
    variant<AttentionShape{.dim = 64, .consumers = 2, .keys = 96, .stages = 4}, true>(2.8),
    variant<AttentionShape{.dim = 128, .consumers = 2, .keys = 128, .stages = 2}>(5.7),
    variant<AttentionShape{.dim = 128, .consumers = 2, .keys = 96, .stages = 3}, true>(4.6),
    variant<AttentionShape{.dim = 256, .consumers = 2, .keys = 48, .stages = 2}, true>(5.7),
};

Refusal refuses(const AttentionProblem& problem, const Device& device) {
  return sm90::loop_refuses(problem, device, 256);
}

// A mask of keys may turn out to be padding, which the plain variants take.
bool fits(const Variant& variant, const AttentionProblem& problem) {
  return variant.shape.dim == sm90::padded_dim(problem) &&
         (variant.shaped || !(problem.softcap || (problem.mask && problem.mask_per_query)));
}

std::vector<Config> configs(const AttentionProblem& problem, const Device& device) {
  return sm90::loop_configs(kVariants, fits, problem, device);
}

class ExactPlan final : public DevicePlan<Attention> {
 public:
  ExactPlan(const Variant& chosen, const Device& device)
      : DevicePlan(device),
        chosen_(chosen),
        shaped_(*std::ranges::find_if(kVariants, [&](const Variant& variant) {
          return variant.shaped && variant.shape.dim == chosen.shape.dim;
        })) {}

  int64_t workspace_bytes(const AttentionArgs& args) const override {
    Workspace workspace;
    lay_out(args, workspace);
    return workspace.used();
  }

 private:
  static bool masks_keys(const AttentionArgs& args) {
    const auto broadcasts = [&](int axis) {
      return args.mask->sizes[axis] == 1 || args.mask->strides[axis] == 0;
    };
    return args.mask && broadcasts(1) && broadcasts(2);
  }

  sm90::LoopMemory lay_out(const AttentionArgs& args, Workspace& workspace) const {
    sm90::LoopMemory memory;
    if (!chosen_.shaped) memory = sm90::share_last_round(chosen_.shape, args, device(), workspace);
    if (masks_keys(args))
      memory.paddings = workspace.take(args.query.sizes[0] * sizeof(tile::Padding)).as<tile::Padding>();
    return memory;
  }

  void run(const AttentionArgs& args, const Queue& queue, Memory base) const override {
    Workspace workspace(base);
    const sm90::LoopMemory memory = lay_out(args, workspace);
    const auto launch = [&](const Variant& variant, Gate gate) {
      // Shaped scores may be too large for an LSE to weigh parts of a row.
      variant.launch(args, queue, variant.shaped ? sm90::LoopMemory{.paddings = memory.paddings} : memory,
                     gate);
    };
    // The plain loop finds the largest score before it scales it.
    const Variant& unmasked = args.scale >= FLT_MIN ? chosen_ : shaped_;
    if (!masks_keys(args)) return launch(args.mask ? shaped_ : unmasked, Gate::open);
    const TensorView& mask = *args.mask;
    queue.launch(
        sm90::padding_kernel<sm90::kPaddingThreads>,
        {.grid = static_cast<unsigned>(args.query.sizes[0]), .block = sm90::kPaddingThreads, .overlap = true},
        {mask.data(), mask.dtype, static_cast<int>(args.key.sizes[2]), mask.strides[0], mask.strides[3]},
        memory.paddings);
    launch(unmasked, Gate::unless_holes);
    launch(shaped_, Gate::if_holes);
  }

  const Variant& chosen_;
  const Variant& shaped_;
};

std::unique_ptr<Plan<Attention>> plan(const AttentionProblem& problem, const Device& device,
                                      std::string_view config) {
  return std::make_unique<ExactPlan>(sm90::named_variant(kVariants, fits, problem, config), device);
}

}  // namespace

extern const Kernel<Attention> sm90_attention_exact{
    "sm90_attention_exact", refuses, configs, plan, {kShapedScores | Options{Option::exact_recipe}}};

}  // namespace nb::gpu
