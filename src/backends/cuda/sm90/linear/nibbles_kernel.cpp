// The kernel for a few tokens and four-bit weights in groups: what it takes, and its launch. Its blocks are
// those of the product with swapped operands, and are chosen as that one's are.
#include "backends/cuda/runtime/tensor_map.hpp"
#include "backends/cuda/sm90/linear/nibbles.hpp"
#include "backends/cuda/sm90/linear/product.hpp"
#include "backends/cuda/sm90/linear/swapped_tiling.hpp"
#include "core/error.hpp"

namespace nb::gpu::linear {
namespace {

constexpr int kMostTokens = 128;
constexpr double kPrepareSeconds = 0.5e-6;

// As the tiling sees it: a weight of 4.5 bits, and an input that needs nothing more. With f16 it offers no
// wgmma.
SwappedWork work_of(const LinearProblem& problem) {
  return {{DType::f16},         format_of(FormatId::int4_group, 64), problem.m, problem.n, problem.k,
          problem.gated ? 2 : 1};
}

Refusal refuses(const LinearProblem& problem, const Device& device) {
  if (Refusal refusal = refuses_product(problem, device)) return refusal;
  if (!problem.weight.format || problem.input.format || problem.input.dtype == DType::f32)
    return "takes a bf16 or f16 input with a quantized weight";
  if (problem.k % kPassColumns != 0) return "needs K to be a multiple of 32";
  if (problem.m > kMostTokens || problem.n > 1 << 19)
    return text("takes M up to {} and N up to 2^19", kMostTokens);
  return {};
}

std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
  std::vector<Config> configs;
  for (const auto& [name, tiling, seconds] : rank_swapped(work_of(problem), device)) {
    configs.push_back({name,
                       seconds + kPrepareSeconds,
                       {tiling.tokens, tiling.rows / (problem.gated ? 2 : 1), kNibbleStep}});
  }
  return configs;
}

class NibblesPlan final : public DevicePlan<Linear> {
 public:
  NibblesPlan(const LinearProblem& problem, const Device& device, const SwappedTiling& tiling)
      : DevicePlan(device), work_(work_of(problem)), tiling_(tiling) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    return args.input.rows * (prepared_pitch() + size_of(DType::f32));
  }

 private:
  int64_t prepared_pitch() const { return ceil_div(work_.k, kNibbleStep) * int64_t{sizeof(PreparedStep)}; }

  void run(const LinearArgs& args, const Queue& queue, Memory workspace) const override {
    const Codes input = codes_of(args.input);
    const auto [weight, up] = weights_of(args);
    auto* factors = (workspace + input.rows * prepared_pitch()).as<float>();
    prepare_input(queue, input, args.input.data.dtype, weight.format, workspace.as<PreparedStep>(), factors);
    Output output = output_of(args);
    output.row_factors = {factors, 1};

    SwappedWork work = work_;
    work.m = input.rows;
    SwappedLayout layout = lay_out(tiling_, work, device());
    layout.map_step = sizeof(PreparedStep) / 4;  // in words, since a box is at most 256 elements wide
    const auto weight_map = [&](const Codes& codes) {
      return map_rows(codes, work.weight.row_bytes(work.k), layout.weight_step, layout.columns);
    };
    const SwappedParams params{.input_map = make_tensor_map(workspace.as(), 4, 0,
                                                            {{prepared_pitch() / 4, 0, layout.map_step},
                                                             {input.rows, prepared_pitch(), layout.tokens}}),
                               .weight_maps = {weight_map(weight), args.up ? weight_map(up) : CUtensorMap()},
                               .input = input,
                               .weight = weight,
                               .up_scales = up.scales,
                               .up_offsets = up.offsets,
                               .output = output,
                               .layout = layout};
    queue.launch(nibbles_kernel(weight.format, tiling_.tokens),
                 {.grid = dim3(tiling_.splits, ceil_div(input.rows, tiling_.tokens),
                               ceil_div(weight.rows, layout.columns)),
                  .block = 32 * tiling_.warps() + producer_threads(tiling_.tokens),
                  .shared_bytes = static_cast<size_t>(tiling_.shared_bytes(device())),
                  .cluster = tiling_.splits,
                  .overlap = true},
                 params);
  }

  SwappedWork work_;
  SwappedTiling tiling_;
};

std::unique_ptr<Plan<Linear>> plan(const LinearProblem& problem, const Device& device,
                                   std::string_view config) {
  for (const SwappedEstimate& estimate : rank_swapped(work_of(problem), device)) {
    if (estimate.name == config) return std::make_unique<NibblesPlan>(problem, device, estimate.tiling);
  }
  fail(NB_INVALID_VALUE, "linear: this kernel has no configuration {} for this problem", config);
}

}  // namespace
}  // namespace nb::gpu::linear

namespace nb::gpu {

extern constexpr Kernel<Linear> kLinearNibbles{
    "linear_nibbles",
    linear::refuses,
    linear::configs,
    linear::plan,
    {kEpilogues | Options{Option::gate, Option::turn, Option::short_scales},
     {FormatId::int4_group, FormatId::uint4_group, FormatId::nvfp4}}};

}  // namespace nb::gpu
