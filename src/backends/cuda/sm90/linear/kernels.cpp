// The linear kernels for Hopper: which formats each takes, and the stages that it runs.
#include "backends/cuda/sm90/linear/product.hpp"
#include "backends/cuda/sm90/linear/swapped_product.hpp"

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
  return problem.input.dtype == DType::bf16 ||
         (problem.input.dtype == DType::f16 && problem.weight.format->block_columns == Format::kWhole);
}

Refusal refuses_pass(const LinearProblem& problem) {
  return problem.k % kPassColumns == 0 ? Refusal() : "needs K to be a multiple of 32";
}

// A pass that reads `rows` of an operand and writes `bytes` for each element.
double pass_seconds(const Operand& operand, int64_t rows, int64_t columns, int bytes) {
  return 1.0 * rows * (operand.format->row_bytes(columns) + columns * bytes) / 2.9e12;
}
constexpr double kPassLaunchSeconds = 2e-6;

Engine fp8_engine(Accumulate accumulate) {
  if (accumulate == Accumulate::precise) return {kPreciseFp8Gemm, 1, {.promotes = true}};
  // The narrow accumulator's error grows with its run, so longer sums are split.
  return {kFastFp8Gemm, 1, {.longest_run = 224}};
}

// 8-bit operands go to the tensor cores as they are stored.
class Direct final : public DevicePlan<Linear> {
 public:
  static Refusal refuses(const LinearProblem& problem) {
    if (engine(problem)) return {};
    return "takes fp8_row or fp8_tensor on both sides, fp8_group by fp8_block, or int8_row on both sides";
  }
  static std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
    return product_configs(*engine(problem), problem, device, 0);
  }

  Direct(const LinearProblem& problem, const Device& device, std::string_view config)
      : DevicePlan(device), product_(*engine(problem), problem, device, config) {}

  int64_t workspace_bytes(const LinearArgs& args) const override { return product_.workspace_bytes(args); }

 private:
  static std::optional<Engine> engine(const LinearProblem& problem) {
    if (both_fp8(problem)) return fp8_engine(problem.accumulate);
    // Products of -128 overflow an int32 after 2^17 elements.
    if (both_int8(problem)) return Engine{kInt8Gemm, 1, {.longest_run = (1 << 17) / kStepBytes - 1}};
    if (problem.input.is(FormatId::fp8_group) && problem.weight.is(FormatId::fp8_block)) {
      return Engine{kBlockScaledGemm, 1, {.promotes = true}};
    }
    return {};
  }

  void run(const LinearArgs& args, const Queue& queue, Memory workspace) const override {
    product_.run(queue, codes_of(args.input), codes_of(args.weight), output_of(args), workspace);
  }

  Product product_;
};

// MX operands are folded to row-scaled FP8 in the workspace; rows that do not fit are computed apart.
class Folded final : public DevicePlan<Linear> {
 public:
  static Refusal refuses(const LinearProblem& problem) {
    return has_mx_pair(problem) ? refuses_pass(problem) : "takes an MX weight with an MX or FP8 input";
  }
  static std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
    const double input = is_mx(problem.input) ? pass_seconds(problem.input, problem.m, problem.k, 1) : 0;
    return product_configs(
        fp8_engine(problem.accumulate), problem, device,
        2 * kPassLaunchSeconds + input + pass_seconds(problem.weight, problem.n, problem.k, 1));
  }

  Folded(const LinearProblem& problem, const Device& device, std::string_view config)
      : DevicePlan(device), product_(fp8_engine(problem.accumulate), problem, device, config) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    Workspace pieces;
    place(args.input, pieces);
    place(args.weight, pieces);
    return pieces.used() + product_.workspace_bytes(args);
  }

 private:
  static Fold place(const MatrixView& matrix, Workspace& pieces) {
    if (matrix.format->scale != ScaleType::e8m0) return {};
    return {codes_of(matrix), pieces.take(matrix.rows * matrix.columns).as<uint8_t>(),
            pieces.take(matrix.rows * size_of(DType::f32)).as<float>()};
  }
  static Codes result(const Fold& job) {
    return {job.data, job.from.columns, job.from.rows, job.from.columns};
  }

  void run(const LinearArgs& args, const Queue& queue, Memory workspace) const override {
    Workspace pieces(workspace);
    const Fold input = place(args.input, pieces);
    const Fold weight = place(args.weight, pieces);
    Output output = output_of(args);
    output.defers = true;
    output.column_factors = {weight.factors, 1};
    if (input.data) output.row_factors = {input.factors, 1};

    fold(queue, input, weight, args.accumulate);
    product_.run(queue, input.data ? result(input) : codes_of(args.input), result(weight), output,
                 pieces.take(0));
    compute_deferred(queue, codes_of(args.input), weight.from, output);
  }

  Product product_;
};

// With many tokens, weights are best widened once, into the workspace.
class Widened final : public DevicePlan<Linear> {
 public:
  static Refusal refuses(const LinearProblem& problem) {
    if (is_weight_only(problem)) return refuses_pass(problem);
    return "takes a bf16 input with any quantized weight, or an f16 input with one scale per row or tensor";
  }
  static std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
    return product_configs(engine(problem), problem, device,
                           kPassLaunchSeconds + pass_seconds(problem.weight, problem.n, problem.k, 2));
  }

  Widened(const LinearProblem& problem, const Device& device, std::string_view config)
      : DevicePlan(device), product_(engine(problem), problem, device, config) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    return round_up(widened_bytes(args.weight), Workspace::kAlignment) + product_.workspace_bytes(args);
  }

 private:
  static Engine engine(const LinearProblem& problem) {
    return {problem.input.dtype == DType::bf16 ? kBf16Gemm : kF16Gemm, 2, {}};
  }

  void run(const LinearArgs& args, const Queue& queue, Memory workspace) const override {
    Workspace pieces(workspace);
    const Codes weight =
        widen(queue, codes_of(args.weight), args.input.data.dtype, pieces.take(widened_bytes(args.weight)));
    product_.run(queue, codes_of(args.input), weight, output_of(args), pieces.take(0));
  }

  Product product_;
};

// With fewer tokens, weights are read once, as stored. The input of an MX pair is widened to bf16.
class Swapped final : public DevicePlan<Linear> {
 public:
  static Refusal refuses(const LinearProblem& problem) {
    if (problem.m > kMostTokens) return "takes up to 4096 rows of input";
    if (has_mx_pair(problem)) return refuses_pass(problem);
    if (is_weight_only(problem) || both_fp8(problem) || both_int8(problem)) return {};
    return "takes FP8, INT8 and MX pairs, a bf16 input, or an f16 input with one scale per row or tensor";
  }
  static std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
    const double pass =
        has_mx_pair(problem) ? kPassLaunchSeconds + pass_seconds(problem.input, problem.m, problem.k, 2) : 0;
    return swapped_configs(type(problem), problem, device, pass);
  }

  Swapped(const LinearProblem& problem, const Device& device, std::string_view config)
      : DevicePlan(device), product_(type(problem), problem, device, config), widens_(has_mx_pair(problem)) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    return widens_ ? widened_bytes(args.input) : 0;
  }

 private:
  static constexpr int kMostTokens = 4096;

  static DType type(const LinearProblem& problem) {
    return has_mx_pair(problem) ? DType::bf16 : problem.input.dtype;
  }

  void run(const LinearArgs& args, const Queue& queue, Memory workspace) const override {
    const Codes input = codes_of(args.input);
    product_.run(queue, widens_ ? widen(queue, input, DType::bf16, workspace) : input, codes_of(args.weight),
                 output_of(args));
  }

  SwappedProduct product_;
  bool widens_;
};

template <class Stages>
constexpr Kernel<Linear> kernel(std::string_view name) {
  return {name,
          [](const LinearProblem& problem, const Device& device) {
            const Refusal refusal = refuses_product(problem, device);
            return refusal ? refusal : Stages::refuses(problem);
          },
          Stages::configs,
          [](const LinearProblem& problem, const Device& device, std::string_view config)
              -> std::unique_ptr<Plan<Linear>> { return std::make_unique<Stages>(problem, device, config); }};
}

}  // namespace
}  // namespace nb::gpu::linear

namespace nb::gpu {

extern const Kernel<Linear> kLinearWgmma = linear::kernel<linear::Direct>("linear_wgmma");
extern const Kernel<Linear> kLinearWgmmaFolded = linear::kernel<linear::Folded>("linear_wgmma_folded");
extern const Kernel<Linear> kLinearWgmmaWidened = linear::kernel<linear::Widened>("linear_wgmma_widened");
extern const Kernel<Linear> kLinearWgmmaSwapped = linear::kernel<linear::Swapped>("linear_wgmma_swapped");

}  // namespace nb::gpu
