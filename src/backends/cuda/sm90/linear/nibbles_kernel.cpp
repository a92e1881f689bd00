// The kernel for a few tokens and four-bit weights in groups: what it takes, and its launch. Its blocks are
// those of the product with swapped operands, and are chosen as that one's are.
#include <algorithm>

#include "backends/cuda/runtime/in_flight.hpp"
#include "backends/cuda/runtime/tensor_map.hpp"
#include "backends/cuda/sm90/linear/nibbles.hpp"
#include "backends/cuda/sm90/linear/product.hpp"
#include "backends/cuda/sm90/linear/swapped_tiling.hpp"
#include "core/error.hpp"

namespace nb::gpu::linear {
namespace {

constexpr int kMostTokens = 128;
constexpr double kLaunchSeconds = 1.2e-6;  // of the kernel that prepares the input
constexpr double kStepSeconds = 0.25e-6;   // for a warp to prepare a step

// As the tiling sees it: a weight of 4.5 bits, and an input that needs nothing more. With f16 it offers no
// wgmma.
SwappedWork work_of(const LinearProblem& problem) {
  return {.input = {DType::f16},
          .weight = format_of(FormatId::int4_group, 64),
          .m = problem.m,
          .n = problem.n,
          .k = problem.k,
          .halves = problem.gated ? 2 : 1,
          .tabled = problem.weight.format};
}

Refusal refuses(const LinearProblem& problem, const Device& device) {
  if (Refusal refusal = refuses_product(problem, device)) return refusal;
  if (!problem.weight.format || problem.input.format || problem.input.dtype == DType::f32)
    return "takes a bf16 or f16 input with a quantized weight";
  if (problem.k % kPassColumns != 0) return "needs K to be a multiple of 32";
  if (problem.m > kMostTokens || problem.n > 1 << 19 || problem.k > 1 << 16)
    return text("takes M up to {}, N up to 2^19 and K up to 2^16", kMostTokens);
  const PrologueKind& prologue = problem.prologue;
  if (!prologue.empty() && (prologue.norm != Norm::rms || prologue.bias || prologue.shift))
    return "takes only an RMS norm, with a weight and a scale";
  return {};
}

// Whether a block that prepares a single token can do so as nibbles_digits.cuh describes.
bool suits_digits(const LinearProblem& problem) {
  const Format& format = *problem.weight.format;
  return format.code == CodeType::int4 && format.scale == ScaleType::bf16 && format.block_columns > 32 &&
         format.hadamard != 0 && problem.input.dtype == DType::bf16 && !refuses_preparing(problem);
}

struct Way {
  std::string name;
  SwappedTiling tiling;
  bool own_tokens;  // whether each block prepares the input for itself
  double seconds;
};

int own_steps(const SwappedTiling& tiling, const SwappedLayout& layout) {
  return ceil_div(layout.steps, tiling.splits) * layout.tokens;
}

SwappedLayout lay_out(const SwappedTiling& tiling, bool own_tokens, const SwappedWork& work,
                      const Device& device) {
  SwappedLayout layout = lay_out(tiling, work, device);
  layout.map_step =
      own_tokens ? 0 : sizeof(PreparedStep) / 4;  // in words, since a box is at most 256 elements wide
  if (!own_tokens) return layout;
  const int64_t taken = kSwappedHeader + tiling.table_bytes(work) + sizeof(PreparedTokens) +
                        own_steps(tiling, layout) * int64_t{sizeof(PreparedStep)};
  layout.slabs = 0;
  layout.input_stage = 0;
  layout.step_bytes = layout.weight_stage;
  layout.stages = static_cast<int>(
      std::clamp<int64_t>((tiling.shared_bytes(device) - taken) / layout.weight_stage, 0, kSwappedStages));
  return layout;
}

bool ends_within_piece(const Codes& codes) {
  const auto ends_within = [&](const void* array) {
    return array != nullptr &&
           (reinterpret_cast<uintptr_t>(array) + int64_t{codes.rows} * codes.scale_pitch()) % 16 != 0;
  };
  return ends_within(codes.scales) || ends_within(codes.offsets);
}

std::vector<Way> ways(const LinearProblem& problem, const Device& device, bool grouped = false) {
  SwappedWork work = work_of(problem);
  work.grouped = grouped;
  std::vector<Way> found;
  for (const auto& [name, tiling, seconds] : rank_swapped(work, device)) {
    found.push_back({name, tiling, false, seconds + kLaunchSeconds});
    if (work.m > kMostOwnTokens) continue;
    const SwappedLayout layout = lay_out(tiling, true, work, device);
    if (layout.stages > tiling.teams)
      found.push_back({name + "_own", tiling, true,
                       seconds + kStepSeconds * ceil_div(own_steps(tiling, layout), tiling.warps())});
  }
  return found;
}

RawInput raw_input(const LinearArgs& args) {
  const TensorView& data = args.input.data;
  const auto term = [&](const std::optional<TensorView>& tensor) -> RawInput::Term {
    if (!tensor) return {};
    if (tensor->rank == 1 || tensor->sizes[0] == 1) return {tensor->data(), tensor->dtype};
    return {tensor->data(), tensor->dtype, tensor->pitch(0),
            static_cast<int>(data.sizes[0] / tensor->sizes[0])};
  };
  return {data.data<const uint8_t>(),
          data.pitch(0),
          static_cast<int>(data.sizes[0]),
          static_cast<int>(data.sizes[1]),
          data.dtype,
          args.prologue.norm == Norm::rms,
          args.prologue.epsilon,
          term(args.prologue.weight),
          term(args.prologue.scale)};
}

std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
  std::vector<Config> configs;
  for (const auto& [name, tiling, own_tokens, seconds] : ways(problem, device))
    configs.push_back({name,
                       seconds,
                       {own_tokens ? kMostOwnTokens - 1 : tiling.tokens,
                        tiling.rows / (problem.gated ? 2 : 1), kNibbleStep}});
  return configs;
}

class NibblesPlan final : public GroupablePlan {
 public:
  NibblesPlan(const LinearProblem& problem, const Device& device, const Way& way)
      : GroupablePlan(device),
        work_(work_of(problem)),
        tiling_(way.tiling),
        own_tokens_(way.own_tokens),
        suits_digits_(suits_digits(problem)) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    return own_tokens_ ? 0 : args.input.rows * (prepared_pitch() + size_of(DType::f32));
  }

 private:
  int64_t prepared_pitch() const { return ceil_div(work_.k, kNibbleStep) * int64_t{sizeof(PreparedStep)}; }

  void run_groups(const LinearArgs& args, const Groups& groups, const Queue& queue,
                  Memory workspace) const override {
    const RawInput input = raw_input(args);
    const Weights weights = weights_of(args);
    const auto& [weight, up] = weights;
    SwappedWork work = work_;
    work.m = groups ? groups.tile_rows : input.rows;
    work.grouped = static_cast<bool>(groups);
    auto* factors = own_tokens_ ? nullptr : (workspace + input.rows * prepared_pitch()).as<float>();
    if (!own_tokens_) {
      const InFlight earlier(queue);
      prepare_input(queue, input, weight.format, workspace.as<PreparedStep>(), factors);
      earlier.note(Release::at_once, {{workspace.as(), workspace_bytes(args)}});
    }
    const InFlight earlier(queue);
    SwappedLayout layout = lay_out(tiling_, own_tokens_, work, device());
    layout.digits = own_tokens_ && suits_digits_ && layout.tokens == 1;
    settle(layout, tiling_, work, earlier, args, device());
    const auto weight_map = [&](const Codes& codes) {
      return map_rows(codes, work.weight.row_bytes(work.k), layout.weight_step, layout.columns);
    };
    SwappedParams params{.weight_maps = {weight_map(weight), args.up ? weight_map(up) : CUtensorMap()},
                         .input = codes_of(args.input),
                         .weight = weight,
                         .up_scales = up.scales,
                         .up_offsets = up.offsets,
                         .output = output_of(args),
                         .layout = layout,
                         .groups = groups.across(work.n, layout.columns),
                         .norm = norm_of(args)};
    if (!own_tokens_) {
      params.output.row_factors = {factors, 1};
      params.input_map = make_tensor_map(
          workspace.as(), 4, 0,
          {{prepared_pitch() / 4, 0, layout.map_step}, {input.rows, prepared_pitch(), layout.tokens}});
    }
    const ScaleTable table{tiling_.shared_bytes(device()) - kSwappedHeader - tiling_.table_bytes(work),
                           tiling_.table_pitch(work), tiling_.rows * tiling_.table_pitch(work),
                           scale_bytes(weight.format.scale),
                           ends_within_piece(weight) || ends_within_piece(up)};
    queue.launch(nibbles_kernel(weights, tiling_.tokens, tiling_.resident, layout.digits),
                 launch_of(tiling_, layout, work, groups, device()), params, input, table);
    earlier.note(Release::after_waiting, {Bytes::of(args.out)});
  }

  SwappedWork work_;
  SwappedTiling tiling_;
  bool own_tokens_;
  bool suits_digits_;
};

std::unique_ptr<Plan<Linear>> plan(const LinearProblem& problem, const Device& device,
                                   std::string_view config) {
  for (const Way& way : ways(problem, device)) {
    if (way.name == config) return std::make_unique<NibblesPlan>(problem, device, way);
  }
  fail(NB_INVALID_VALUE, "linear: this kernel has no configuration {} for this problem", config);
}

}  // namespace
}  // namespace nb::gpu::linear

namespace nb::gpu {

std::vector<GroupedWay> nibbles_ways(const GroupedWork& work, const Device& device) {
  constexpr int64_t kMostRows = 65000;  // one axis of the grid that prepares them
  std::vector<GroupedWay> found;
  for (const int tokens : {Groups::kUnsorted, 8, 16}) {
    if (!work.suits(tokens, 8, 8) || work.product.m > kMostRows) continue;
    for (const linear::Way& way : linear::ways(work.side_by_side(tokens), device, true)) {
      // Unsorted, the rows of the output are not those of the input, and cannot share their factors.
      if (!way.tiling.has_tile_of(tokens) || way.own_tokens != (tokens == Groups::kUnsorted)) continue;
      found.push_back({way.name, tokens, 1,
                       way.seconds * linear::group_factor(way.tiling, work, tokens, device),
                       [product = work.product, way](const Device& on) {
                         return std::make_unique<linear::NibblesPlan>(product, on, way);
                       }});
    }
  }
  return found;
}

extern constexpr Kernel<Linear> kLinearNibbles{
    "linear_nibbles",
    linear::refuses,
    linear::configs,
    linear::plan,
    {kEpilogues | Options{Option::gate, Option::turn, Option::short_scales, Option::norm, Option::modulation},
     {FormatId::int4_group, FormatId::uint4_group, FormatId::nvfp4}}};

}  // namespace nb::gpu
