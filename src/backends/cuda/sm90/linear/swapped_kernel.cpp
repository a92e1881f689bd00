// The kernel with swapped operands: what it takes, and its launch.
#include "backends/cuda/runtime/in_flight.hpp"
#include "backends/cuda/runtime/tensor_map.hpp"
#include "backends/cuda/sm90/linear/product.hpp"
#include "backends/cuda/sm90/linear/swapped_tiling.hpp"
#include "core/error.hpp"

namespace nb::gpu::linear {
namespace {

constexpr int kMostTokens = 1024;
constexpr int kMostInt8Tokens = 512;  // beyond them, rewriting the weights once is faster
constexpr int kMostMmaTokens = 128;
constexpr int kLongestInt8Sum = (1 << 17) - 1;  // that an int32 holds

SwappedWork work_of(const LinearProblem& problem) {
  return {problem.input,
          *problem.weight.format,
          problem.m,
          problem.n,
          problem.k,
          problem.gated ? 2 : 1,
          input_turn(problem) != 0 || !problem.prologue.empty(),
          !problem.prologue.empty()};
}

bool takes_operands(const Operand& input, const Format& weight) {
  const auto whole = [](const Format& format) { return format.block_columns == Format::kWhole; };
  if (!input.format)
    return input.dtype == DType::bf16 || (input.dtype == DType::f16 && weight.code != CodeType::e2m1);
  if (weight.scale == ScaleType::e8m0)
    return input.format->scale == ScaleType::e8m0 ||
           (whole(*input.format) && input.format->code == CodeType::e4m3);
  if (input.is(FormatId::int8_row) && weight.code == CodeType::int4) return true;
  return whole(weight) && whole(*input.format) && weight.code_bits() == 8 &&
         input.format->code == weight.code;
}

Refusal refuses(const LinearProblem& problem, const Device& device) {
  if (Refusal refusal = refuses_product(problem, device)) return refusal;
  if (!problem.weight.format || !takes_operands(problem.input, *problem.weight.format)) {
    return "takes MX pairs, like 8-bit codes scaled by row or tensor, int8_row by four-bit integers, "
           "a bf16 input with any weight, or an f16 input with any but mxfp4";
  }
  const SwappedWork work = work_of(problem);
  if (Refusal refusal = refuses_preparing(problem)) return refusal;
  if (work.is_int8_pair() && (problem.k % kPassColumns != 0 || problem.k > kLongestInt8Sum))
    return "needs K to be a multiple of 32, and under 2^17";
  if (problem.k % kPassColumns != 0 && (work.is_mx_pair() || !work.suits_wgmma()))
    return "needs K to be a multiple of 32";
  if (problem.k % kPassColumns != 0 && work.weight.has_tensor_scale())
    return "needs K to be a multiple of 32";
  if (!work.suits_mma() && !work.suits_wgmma())
    return "takes uint4_group and nvfp4 only with a bf16 input that is ready";
  const int most_by_wgmma = work.is_int8_pair() ? kMostInt8Tokens : kMostTokens;
  const int most = work.suits_wgmma() ? most_by_wgmma : kMostMmaTokens;
  if (problem.m > most || problem.n > 1 << 19) return text("takes M up to {} and N up to 2^19", most);
  if (work.prepares && !fits_somehow(work, device)) return "has no room to prepare so long an input";
  return {};
}

std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
  std::vector<Config> configs;
  for (const auto& [name, tiling, seconds] : rank_swapped(work_of(problem), device)) {
    configs.push_back(
        {name,
         seconds,
         {tiling.tokens, tiling.rows / (problem.gated ? 2 : 1), tiling.step(*problem.weight.format)}});
  }
  return configs;
}

class SwappedPlan final : public GroupablePlan {
 public:
  SwappedPlan(const LinearProblem& problem, const Device& device, const SwappedTiling& tiling)
      : GroupablePlan(device), work_(work_of(problem)), tiling_(tiling) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    return tiling_.widens(work_) ? widened_bytes(args.input) : 0;
  }

 private:
  SwappedKernel kernel() const {
    if (work_.is_int8_pair()) return swapped_int8_kernel(tiling_.tokens);
    if (tiling_.wgmma) return swapped_wgmma_kernel(tiling_.input_type(work_), tiling_.tokens);
    return swapped_mma_kernel(work_.prepares ? DType::bf16 : tiling_.input_type(work_), tiling_.tokens);
  }

  // A box is at most 256 elements wide, so a wider one counts in words.
  CUtensorMap input_map(const Codes& input, const SwappedLayout& layout) const {
    const int64_t bytes = tiling_.input_bytes(work_, work_.k);
    if (tiling_.wgmma) return map_rows(input, bytes, kSlabPitch, layout.tokens);
    return make_tensor_map(
        input.data, 4, 0,
        {{bytes / 4, 0, mma_input_pitch(layout.map_step)}, {input.rows, input.pitch, layout.tokens}});
  }

  void run_groups(const LinearArgs& args, const Groups& groups, const Queue& queue,
                  Memory workspace) const override {
    const bool interleaves = tiling_.interleaves(work_);
    const Codes input = tiling_.widens(work_)
                            ? widen(queue, codes_of(args.input), DType::bf16, workspace, interleaves)
                            : codes_of(args.input);
    const auto [weight, up] = weights_of(args);
    SwappedWork work = work_;
    work.m = groups ? groups.tile_rows : input.rows;
    work.grouped = static_cast<bool>(groups);
    const InFlight earlier(queue);
    SwappedLayout layout = lay_out(tiling_, work, device());
    settle(layout, tiling_, work, earlier, args, device());
    const auto weight_map = [&](const Codes& codes) {
      return map_rows(codes, work.weight.row_bytes(work.k), layout.weight_step, layout.columns);
    };
    Output output = output_of(args);
    // That kernel applies every scale itself.
    if (work.is_int8_pair()) output.row_factors = output.column_factors = output.up_factors = {};
    const SwappedParams params{.input_map = work.prepares ? CUtensorMap() : input_map(input, layout),
                               .weight_maps = {weight_map(weight), args.up ? weight_map(up) : CUtensorMap()},
                               .input = input,
                               .weight = weight,
                               .up_scales = up.scales,
                               .up_offsets = up.offsets,
                               .output = output,
                               .layout = layout,
                               .groups = groups.across(work.n, layout.columns),
                               .input_type = tiling_.input_type(work),
                               .interleaved = interleaves,
                               .norm = norm_of(args)};
    queue.launch(kernel(), launch_of(tiling_, layout, work, groups, device()), params);
    earlier.note(Release::after_waiting, {Bytes::of(args.out)});
  }

  SwappedWork work_;
  SwappedTiling tiling_;
};

std::unique_ptr<Plan<Linear>> plan(const LinearProblem& problem, const Device& device,
                                   std::string_view config) {
  for (const SwappedEstimate& estimate : rank_swapped(work_of(problem), device)) {
    if (estimate.name == config) return std::make_unique<SwappedPlan>(problem, device, estimate.tiling);
  }
  fail(NB_INVALID_VALUE, "linear: this kernel has no configuration {} for this problem", config);
}

}  // namespace
}  // namespace nb::gpu::linear

namespace nb::gpu {

std::vector<GroupedWay> swapped_ways(const GroupedWork& grouped, const Device& device) {
  const linear::SwappedWork work = linear::work_of(grouped.product);
  const int most = work.suits_wgmma() ? linear::wgmma_tokens(work.weight.code_bits()) : 8;
  std::vector<GroupedWay> found;
  for (const int tokens : {Groups::kUnsorted, 8, 16, 32, 64, 96, 128, 192, 256}) {
    if (!grouped.suits(tokens, work.suits_mma() ? 8 : 32, most)) continue;
    linear::SwappedWork tiles = linear::work_of(grouped.side_by_side(tokens));
    tiles.grouped = true;
    for (const auto& estimate : linear::rank_swapped(tiles, device)) {
      if (!estimate.tiling.has_tile_of(tokens)) continue;
      found.push_back({estimate.name, tokens, 1,
                       estimate.seconds * linear::group_factor(estimate.tiling, grouped, tokens, device),
                       [product = grouped.product, tiling = estimate.tiling](const Device& on) {
                         return std::make_unique<linear::SwappedPlan>(product, on, tiling);
                       }});
    }
  }
  return found;
}

extern constexpr Kernel<Linear> kLinearSwapped{
    "linear_swapped",
    linear::refuses,
    linear::configs,
    linear::plan,
    {kEpilogues | Options{Option::gate, Option::turn, Option::norm, Option::modulation, Option::short_scales},
     kWeightFormats}};

}  // namespace nb::gpu
