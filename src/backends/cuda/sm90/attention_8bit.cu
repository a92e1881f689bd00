// The int8, fp8 and mxfp8 recipes on Hopper: sample K and V, pack them, then run the main loop.
//
// mxfp8 is fp8 with every scale a power of two. Its blocks' own scales fold into the e4m3 exponent,
// which changes no code unless a block lies about 2^15 below the others that share a scale with it.
#include "backends/cuda/sm90/attention_8bit.cuh"
#include "backends/cuda/sm90/attention_launch.cuh"

namespace nb::gpu {
namespace {

using sm90::AttentionShape;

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
      .power_of_two = args.recipe == Recipe::mxfp8};
}

sm90::HeadSource source(const TensorView& tensor) {
  return {
      tensor.data(), {tensor.pitch(0), tensor.pitch(1), tensor.pitch(2)}, static_cast<int>(tensor.sizes[3])};
}

template <int Dim, class T, bool Integer>
void pack(const AttentionArgs& args, const Queue& queue, const sm90::PackedKv<Dim>& packed) {
  const sm90::PackParams<Dim> params{source(args.query),
                                     static_cast<int>(args.query.sizes[1] / args.key.sizes[1]),
                                     source(args.key),
                                     source(args.value),
                                     {args.key_rotation, args.key.sizes[3]},
                                     packed,
                                     tile::AttentionSchedule::of(args, 1, 0)};
  const auto heads = static_cast<unsigned>(args.key.sizes[0] * packed.heads);
  queue.launch(sm90::sample_kernel<Dim, T>,
               {.grid = {heads, 2}, .block = sm90::kSampleThreads, .overlap = true}, params);
  queue.launch(params.rotation.empty() ? sm90::pack_kernel<Dim, T, Integer, false>
                                       : sm90::pack_kernel<Dim, T, Integer, true>,
               {.grid = 2 * heads * packed.blocks, .block = sm90::kPackThreads, .overlap = true}, params);
}

template <AttentionShape Shape, bool Integer>
class EightBitPlan final : public DevicePlan<Attention> {
 public:
  using DevicePlan::DevicePlan;

  int64_t workspace_bytes(const AttentionArgs& args) const override {
    Workspace workspace;
    lay_out<Shape.dim>(args, workspace);
    sm90::share_last_round(Shape, args, device(), workspace);
    return workspace.used();
  }

 private:
  void run(const AttentionArgs& args, const Queue& queue, Memory memory) const override {
    Workspace workspace(memory);
    const auto packed = lay_out<Shape.dim>(args, workspace);
    const DType dtype = args.query.dtype;
    (dtype == DType::bf16 ? pack<Shape.dim, tile::bf16, Integer>
                          : pack<Shape.dim, tile::f16, Integer>)(args, queue, packed);
    sm90::launch_loop<sm90::EightBitMath<Shape, Integer>>(
        args, queue, {packed, args.scale, dtype}, sm90::share_last_round(Shape, args, device(), workspace));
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

constexpr AttentionShape kNarrow{.dim = 64, .consumers = 3, .keys = 128, .stages = 4, .take_turns = false};
constexpr AttentionShape kWide{.dim = 128, .consumers = 2, .keys = 128, .stages = 3, .take_turns = false};
constexpr Variant kVariants[] = {
    variant<kNarrow, true>(6.2),
    variant<kNarrow, false>(5.5),
    variant<kWide, true>(8.4),
    variant<kWide, false>(7.5),
};

Refusal refuses(const AttentionProblem& problem, const Device& device) {
  if (!sm90::KeyRotation::takes(problem.key_rotation, problem.dim, sm90::padded_dim(problem)))
    return "takes no norm across heads, and RoPE in halves only of an unpadded head";
  return sm90::loop_refuses(problem, device, 128);
}

bool fits(const Variant& variant, const AttentionProblem& problem) {
  return variant.shape.dim == sm90::padded_dim(problem) &&
         variant.integer == (problem.recipe == Recipe::int8);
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
    {kPlainScores |
     Options{Option::int8_recipe, Option::fp8_recipe, Option::mxfp8_recipe, Option::key_rotation}}};

}  // namespace nb::gpu
