// The linear kernels for Hopper: which formats each takes, and the stages that it runs.
#include "backends/cuda/linear/int8_rows.hpp"
#include "backends/cuda/linear/widen.hpp"
#include "backends/cuda/sm90/linear/product.hpp"
#include "backends/cuda/sm90/linear/rates.hpp"

namespace nb::gpu::linear {
namespace {

bool is_fp8(const Operand& operand) {
  return operand.is(FormatId::fp8_row) || operand.is(FormatId::fp8_tensor);
}
bool is_mx(const Operand& operand) { return operand.format && operand.format->scale == ScaleType::e8m0; }

bool both_fp8(const LinearProblem& problem) { return is_fp8(problem.input) && is_fp8(problem.weight); }
bool both_int8(const LinearProblem& problem) {
  return problem.input.is(FormatId::int8_row) && problem.weight.is(FormatId::int8_row);
}
bool has_mx_pair(const LinearProblem& problem) {
  return is_mx(problem.weight) && (is_mx(problem.input) || is_fp8(problem.input));
}
bool is_weight_only(const LinearProblem& problem) {
  if (problem.input.format || !problem.weight.format) return false;
  const Format& weight = *problem.weight.format;
  return problem.input.dtype == DType::bf16 ||
         (problem.input.dtype == DType::f16 &&
          (weight.block_columns == Format::kWhole || weight.is_for_weights()));
}
// f16 lacks the range for block scales, unless each row has a factor.
bool has_blocks_for_f16(const LinearProblem& problem) {
  return !problem.input.format && problem.input.dtype == DType::f16 && problem.weight.format &&
         problem.weight.format->block_columns != Format::kWhole;
}

Refusal refuses_pass(const LinearProblem& problem) {
  return problem.k % kPassColumns == 0 ? Refusal() : "needs K to be a multiple of 32";
}

// A pass that reads `rows` of an operand and writes `bytes` for each element.
double pass_seconds(const Operand& operand, int64_t rows, int64_t columns, int bytes) {
  return 1.0 * rows * (operand.format->row_bytes(columns) + columns * bytes) / kMemoryBytesPerSecond;
}

double weight_pass_seconds(const LinearProblem& problem, int bytes) {
  return pass_seconds(problem.weight, problem.n * (problem.gated ? 2 : 1), problem.k, bytes);
}

// The narrow accumulator's error grows with its run, so longer sums are split.
constexpr int kLongestFastRun = 224;

Engine fp8_engine(Accumulate accumulate) {
  if (accumulate == Accumulate::precise) return {kPreciseFp8Gemms, 1, {.promotes = true}};
  return {kFastFp8Gemms, 1, {.longest_run = kLongestFastRun}};
}

// 8-bit operands go to the tensor cores as they are stored.
class Direct final : public GroupablePlan {
 public:
  static Refusal refuses(const LinearProblem& problem) {
    if (const auto own = engine(problem))
      return problem.branch.rank > 0 ? refuses_branch(*own, problem) : Refusal();
    return "takes fp8_row or fp8_tensor on both sides, fp8_group by fp8_block, or int8_row on both sides";
  }
  static std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
    return product_configs(*engine(problem), problem, device, 0);
  }

  Direct(const LinearProblem& problem, const Device& device, std::string_view config)
      : GroupablePlan(device), product_(*engine(problem), problem, device, config) {}
  Direct(const Device& device, const Product& product) : GroupablePlan(device), product_(product) {}

  static std::vector<GroupedWay> ways(const GroupedWork& work, const Device& device) {
    std::vector<GroupedWay> found;
    const Engine own = *engine(work.product);
    for (const Estimate& estimate : rank_grouped(own, work, device)) {
      const Product product(own, estimate.tiling);
      found.push_back({estimate.name, estimate.tiling.rows, kWarpRows, estimate.seconds,
                       [=](const Device& on) { return std::make_unique<Direct>(on, product); }});
    }
    return found;
  }

  int64_t workspace_bytes(const LinearArgs& args) const override { return product_.workspace_bytes(args); }

 private:
  static std::optional<Engine> engine(const LinearProblem& problem) {
    if (both_fp8(problem)) return fp8_engine(problem.accumulate);
    // Products of -128 overflow an int32 after 2^17 elements.
    if (const bool branches = problem.branch.rank > 0; both_int8(problem)) {
      return Engine{branches ? kInt8BranchGemms : kInt8Gemms,
                    1,
                    {.branches = branches, .longest_run = (1 << 17) / kStepBytes - 1}};
    }
    if (problem.input.is(FormatId::fp8_group) && problem.weight.is(FormatId::fp8_block)) {
      return Engine{kBlockScaledGemms, 1, {.promotes = true}};
    }
    return {};
  }

  void run_groups(const LinearArgs& args, const Groups& groups, const Queue& queue,
                  Memory workspace) const override {
    product_.run(queue, codes_of(args.input), weights_of(args), output_of(args), workspace, groups,
                 args.branch);
  }

  Product product_;
};

// With many tokens, four-bit weights are best rewritten as INT8 once, into the workspace.
class Rewritten final : public DevicePlan<Linear> {
 public:
  static Refusal refuses(const LinearProblem& problem) {
    if (!has_nibbles_for_int8(problem)) return "takes an int8_row input with four-bit integer weights";
    const Refusal refusal = refuses_pass(problem);
    return refusal ? refusal : Direct::refuses(with_int8_rows(problem));
  }
  static std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
    std::vector<Config> configs = Direct::configs(with_int8_rows(problem), device);
    for (Config& config : configs) config.seconds += 0.9 * weight_pass_seconds(problem, 1);
    return configs;
  }

  Rewritten(const LinearProblem& problem, const Device& device, std::string_view config)
      : DevicePlan(device), direct_(with_int8_rows(problem), device, config) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    Workspace pieces;
    const LinearArgs rest = with_int8_rows(args, pieces, nullptr);
    return pieces.used() + direct_.workspace_bytes(rest);
  }

 private:
  void run(const LinearArgs& args, const Queue& queue, Memory workspace) const override {
    Workspace pieces(workspace);
    const LinearArgs rest = with_int8_rows(args, pieces, &queue);
    static_cast<const GroupablePlan&>(direct_).run_groups(rest, {}, queue, pieces.take(0));
  }

  Direct direct_;
};

// Block-scaled operands are folded to row-scaled FP8 or f16 in the workspace; rows that do not fit are
// computed apart. With `SparesInput`, the input is only surveyed, and the product folds it.
template <bool SparesInput>
class Folded final : public DevicePlan<Linear> {
  using Method = Fold::Method;

 public:
  static Refusal refuses(const LinearProblem& problem) {
    if constexpr (SparesInput) {
      if (is_mx(problem.input) && is_mx(problem.weight) && problem.accumulate == Accumulate::fast)
        return refuses_pass(problem);
      return "takes MX formats on both sides, with fast accumulation";
    }
    if (has_mx_pair(problem) || has_blocks_for_f16(problem)) return refuses_pass(problem);
    return "takes an MX weight with an MX or FP8 input, or a block-scaled weight with an f16 input";
  }
  static std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
    const double input =
        is_mx(problem.input) ? pass_seconds(problem.input, problem.m, problem.k, SparesInput ? 0 : 1) : 0;
    // As a rule, MXFP4's survey reads only the scales.
    return product_configs(engine(problem), problem, device,
                           2 * kLaunchSeconds + input / (folds_nibbles(problem) ? 4 : 1) +
                               weight_pass_seconds(problem, engine(problem).input_bytes));
  }

  Folded(const LinearProblem& problem, const Device& device, std::string_view config)
      : DevicePlan(device),
        type_(problem.input.format ? DType::e4m3 : DType::f16),
        weight_method_(folds_nibbles(problem) ? Method::interleave : Method::rewrite),
        product_(engine(problem), problem, device, config) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    Workspace pieces;
    place(args, pieces);
    return pieces.used() + product_.workspace_bytes(args);
  }

 private:
  static bool folds_nibbles(const LinearProblem& problem) {
    return SparesInput && problem.input.is(FormatId::mxfp4);
  }
  static Engine engine(const LinearProblem& problem) {
    if (SparesInput)
      return {folds_nibbles(problem) ? kMxfp4InputGemms : kMxfp8InputGemms,
              1,
              {.folds = true, .longest_run = kLongestFastRun}};
    return problem.input.format ? fp8_engine(problem.accumulate) : Engine{kF16Gemms, 2, {}};
  }

  Fold place(const MatrixView& matrix, Method method, Workspace& pieces) const {
    if (!matrix.format || matrix.format->block_columns == Format::kWhole) return {};
    const int64_t pitch =
        method == Method::survey ? drop_pitch(matrix.columns) : matrix.columns * size_of(type_);
    return {codes_of(matrix), pieces.take(matrix.rows * pitch).as<uint8_t>(),
            pieces.take(matrix.rows * size_of(DType::f32)).as<float>(), method};
  }
  Folds place(const LinearArgs& args, Workspace& pieces) const {
    return {{place(args.weight, weight_method_, pieces),
             args.up ? place(*args.up, weight_method_, pieces) : Fold(),
             place(args.input, SparesInput ? Method::survey : Method::rewrite, pieces)},
            pieces.take(sizeof(uint32_t)).as<uint32_t>()};
  }
  Codes result(const Fold& job) const {
    if (job.method != Method::survey)
      return {job.data, int64_t{job.from.columns} * size_of(type_), job.from.rows, job.from.columns};
    Codes surveyed = job.from;
    surveyed.scales = job.data;
    return surveyed;
  }

  void run(const LinearArgs& args, const Queue& queue, Memory workspace) const override {
    Workspace pieces(workspace);
    const Folds folds = place(args, pieces);
    const auto& [weight, up, input] = folds.jobs;
    Output output = output_of(args);
    output.defers = true;
    output.column_factors = {weight.factors, 1};
    output.up_factors = {up.factors, 1};
    if (input.factors) output.row_factors = {input.factors, 1};

    fold(queue, folds, type_, args.accumulate);
    product_.run(queue, input.data ? result(input) : codes_of(args.input), {result(weight), result(up)},
                 output, pieces.take(0));
    compute_deferred(queue, codes_of(args.input), weights_of(args), output, folds.alarm);
  }

  DType type_;
  Method weight_method_;
  Product product_;
};

// With many tokens, weights are best widened once, into the workspace.
class Widened final : public DevicePlan<Linear> {
 public:
  static Refusal refuses(const LinearProblem& problem) {
    if (is_weight_only(problem)) return refuses_pass(problem);
    return "takes a bf16 input with any quantized weight, or an f16 input with any but f32 and MX block "
           "scales";
  }
  static std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
    return product_configs(engine(problem), problem, device,
                           kLaunchSeconds + weight_pass_seconds(problem, 2));
  }

  Widened(const LinearProblem& problem, const Device& device, std::string_view config)
      : DevicePlan(device), product_(engine(problem), problem, device, config) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    const int64_t factors = round_up(args.weight.rows * size_of(DType::f32), Workspace::kAlignment);
    return (widened_bytes(args.weight) + factors) * (args.up ? 2 : 1) + product_.workspace_bytes(args);
  }

 private:
  static Engine engine(const LinearProblem& problem) {
    return {problem.input.dtype == DType::bf16 ? kBf16Gemms : kF16Gemms, 2, {}};
  }

  void run(const LinearArgs& args, const Queue& queue, Memory workspace) const override {
    Workspace pieces(workspace);
    const DType type = args.input.data.dtype;
    Output output = output_of(args);
    const auto widened = [&](const MatrixView& weight, Factors& factors) {
      if (!weight.format->is_for_weights())
        return widen(queue, codes_of(weight), type, pieces.take(widened_bytes(weight)));
      const FactoredRows rows = gpu::widen(weight, type, Scales::factored, pieces, &queue);
      factors = {rows.factors.data, rows.factors.stride};
      return codes_of({.rows = weight.rows, .columns = weight.columns, .data = rows.data});
    };
    const Weights weights{widened(args.weight, output.column_factors),
                          args.up ? widened(*args.up, output.up_factors) : Codes()};
    product_.run(queue, codes_of(args.input), weights, output, pieces.take(0));
  }

  Product product_;
};

template <class Stages>
constexpr Kernel<Linear> kernel(std::string_view name, Options fusions = {Option::gate},
                                Formats formats = kScaledFormats) {
  return {name,
          [](const LinearProblem& problem, const Device& device) {
            const Refusal refusal = refuses_product(problem, device);
            return refusal ? refusal : Stages::refuses(problem);
          },
          Stages::configs,
          [](const LinearProblem& problem, const Device& device, std::string_view config)
              -> std::unique_ptr<Plan<Linear>> { return std::make_unique<Stages>(problem, device, config); },
          {kEpilogues | fusions, formats}};
}

}  // namespace
}  // namespace nb::gpu::linear

namespace nb::gpu {

std::vector<GroupedWay> wgmma_ways(const GroupedWork& work, const Device& device) {
  return linear::Direct::ways(work, device);
}

extern constexpr Kernel<Linear> kLinearWgmma =
    linear::kernel<linear::Direct>("linear_wgmma", {Option::gate, Option::branch});
extern constexpr Kernel<Linear> kLinearWgmmaInt4 = linear::kernel<linear::Rewritten>(
    "linear_wgmma_int4", {Option::gate, Option::branch, Option::short_scales}, kInt8RowsFormats);
extern constexpr Kernel<Linear> kLinearWgmmaFolded =
    linear::kernel<linear::Folded<false>>("linear_wgmma_folded");
extern constexpr Kernel<Linear> kLinearWgmmaMxInput =
    linear::kernel<linear::Folded<true>>("linear_wgmma_mx_input", {});
extern constexpr Kernel<Linear> kLinearWgmmaWidened = linear::kernel<linear::Widened>(
    "linear_wgmma_widened", {Option::gate, Option::short_scales}, kWidenedFormats);

}  // namespace nb::gpu
