// Exact attention on Hopper: the tile shapes of attention_exact.cuh, and the choice among them.
#include "backends/cuda/sm90/attention_exact.cuh"
#include "backends/cuda/sm90/attention_launch.cuh"

namespace nb::gpu {
namespace {

using sm90::AttentionShape;
using Launcher = void (*)(const AttentionArgs&, const Queue&);

template <AttentionShape Shape, bool Shaped>
void launch(const AttentionArgs& args, const Queue& queue) {
  sm90::ExactParams params{.key = sm90::panel_map(args.key, Shape.keys / Shape.cluster),
                           .value = sm90::panel_map(args.value, Shape.keys / Shape.cluster),
                           .scale = args.scale,
                           .softcap = args.softcap,
                           .sinks = args.sinks ? args.sinks->data<const float>() : nullptr};
  if (args.mask) {
    params.mask = args.mask->data();
    params.mask_dtype = args.mask->dtype;
    std::ranges::copy(args.mask->strides, params.mask_strides);
  }
  if (args.query.dtype == DType::bf16) {
    sm90::launch_loop<sm90::ExactMath<Shape, tile::bf16, Shaped>>(args, queue, params);
  } else {
#ifndef NB_LAB
    sm90::launch_loop<sm90::ExactMath<Shape, tile::f16, Shaped>>(args, queue, params);
#endif
  }
}

struct Variant {
  AttentionShape shape;
  bool shaped;
  double flops;  // per SM
  Launcher launcher;
};

template <AttentionShape Shape, bool Shaped = false>
constexpr Variant variant(double teraflops) {
  return {Shape, Shaped, teraflops * 1e12, launch<Shape, Shaped>};
}

constexpr Variant kVariants[] = {
#ifdef NB_LAB
#include NB_LAB
#else
    variant<AttentionShape{.dim = 64, .consumers = 3, .keys = 128, .stages = 4, .early_quarters = 0}>(4.6),
    variant<AttentionShape{
        .dim = 64, .consumers = 2, .keys = 112, .stages = 5, .early_quarters = 2, .take_turns = false}>(3.1),
    variant<AttentionShape{.dim = 64, .consumers = 2, .keys = 96, .stages = 4}, true>(2.5),
    variant<AttentionShape{.dim = 128, .consumers = 2, .keys = 128, .stages = 2}>(5.6),
    variant<AttentionShape{.dim = 128, .consumers = 2, .keys = 96, .stages = 3}, true>(3.5),
#endif
};

Refusal refuses(const AttentionProblem& problem, const Device& device) {
  if (problem.recipe != Recipe::exact) return "computes the exact recipe only";
  return sm90::loop_refuses(problem, device, 128);
}

bool fits(const Variant& variant, const AttentionProblem& problem, bool shaped) {
  return variant.shape.dim == sm90::padded_dim(problem) && variant.shaped == shaped;
}

bool fits(const Variant& variant, const AttentionProblem& problem) {
  return fits(variant, problem, problem.mask || problem.softcap);
}

std::vector<Config> configs(const AttentionProblem& problem, const Device& device) {
  std::vector<Config> found;
  for (const Variant& variant : kVariants) {
    if (fits(variant, problem))
      found.push_back(sm90::loop_config(variant.shape, variant.flops, problem, device));
  }
  return found;
}

class ExactPlan final : public DevicePlan<Attention> {
 public:
  ExactPlan(const AttentionProblem& problem, const Device& device, std::string_view config)
      : DevicePlan(device) {
    for (const Variant& variant : kVariants) {
      if (fits(variant, problem, true)) shaped_ = variant.launcher;
      if (fits(variant, problem) &&
          sm90::loop_config(variant.shape, variant.flops, problem, device).name == config) {
        chosen_ = variant.launcher;
      }
    }
    if (chosen_ == nullptr) fail(NB_INVALID_VALUE, "attention: there is no configuration '{}'", config);
  }

 private:
  void run(const AttentionArgs& args, const Queue& queue, Memory /*workspace*/) const override {
    // The plain loop finds the largest score before scaling it.
    (args.scale >= FLT_MIN ? chosen_ : shaped_)(args, queue);
  }

  Launcher chosen_ = nullptr;
  Launcher shaped_ = nullptr;
};

std::unique_ptr<Plan<Attention>> plan(const AttentionProblem& problem, const Device& device,
                                      std::string_view config) {
  return std::make_unique<ExactPlan>(problem, device, config);
}

}  // namespace

extern const Kernel<Attention> sm90_attention_exact{"sm90_attention_exact", refuses, configs, plan};

}  // namespace nb::gpu
