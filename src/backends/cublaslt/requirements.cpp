#include "backends/cublaslt/requirements.hpp"

#include <algorithm>

#include "backends/cuda/linear/int8_rows.hpp"
#include "backends/cuda/linear/widen.hpp"
#include "backends/cuda/runtime/rates.hpp"
#include "core/text.hpp"

namespace nb::cublaslt {
namespace {

std::string_view type_name(const Operand& operand) {
  return operand.format ? name(*operand.format) : name(operand.dtype);
}

double peak_of(const gpu::ProductRates& peak, Mode mode) {
  if (mode == Mode::floats) return peak.halves;
  if (mode == Mode::nvfp4) return 2 * peak.fp8;
  return mode == Mode::int8 ? peak.int8 : peak.fp8;
}

}  // namespace

std::optional<Mode> mode_of(const LinearProblem& problem) {
  using enum FormatId;
  const Operand& input = problem.input;
  const Operand& weight = problem.weight;
  const auto both = [&](FormatId id) { return input.is(id) && weight.is(id); };
  const auto unblocked_fp8 = [](const Operand& side) { return side.is(fp8_row) || side.is(fp8_tensor); };
  if (!input.format && !weight.format && input.dtype == weight.dtype && input.dtype != DType::f32) {
    return Mode::floats;
  }
  if (both(fp8_tensor)) return Mode::fp8_tensor;
  if (unblocked_fp8(input) && unblocked_fp8(weight)) return Mode::fp8_row;
  if (input.is(fp8_group) && weight.is(fp8_block)) return Mode::fp8_block;
  if (both(mxfp8)) return Mode::mxfp8;
  if (both(int8_row) || gpu::has_nibbles_for_int8(problem)) return Mode::int8;
  if (both(nvfp4)) return Mode::nvfp4;
  return std::nullopt;
}

Refusal refusal(const LinearProblem& problem, const Device& device, vendor::Version version) {
  const std::optional<Mode> mode = mode_of(problem);
  if (!mode) return text("has no product of {} with {}", type_name(problem.input), type_name(problem.weight));
  const vendor::Requirement& requirement = kRequirements[static_cast<size_t>(*mode)];
  if (Refusal reason = requirement.refuses(device, version)) return reason;
  if (Refusal reason = requirement.refuses_size("N", problem.n)) return reason;
  if (Refusal reason = requirement.refuses_size("K", problem.k)) return reason;
  if (gpu::has_nibbles_for_int8(problem) && problem.k % 32 != 0) return "needs K to be a multiple of 32";
  if (*mode != Mode::floats && std::min(problem.input.alignment, problem.weight.alignment) < 16) {
    return "needs rows of codes aligned to 16 bytes";
  }
  return {};
}

Refusal widened_refusal(const LinearProblem& problem, const Device& device, vendor::Version version) {
  if (Refusal reason = kRequirements[static_cast<size_t>(Mode::floats)].refuses(device, version))
    return reason;
  return gpu::refuses_widening(problem);
}

bool needs_finishing(const LinearProblem& problem, const Device& device, Mode mode) {
  if (mode == Mode::int8 || (mode == Mode::fp8_row && device.architecture != 90)) return true;
  // Only beside a bf16 input are a widened weight's scales folded into it.
  if (widens(problem, mode) && (problem.input.format || problem.input.dtype != DType::bf16)) return true;
  const bool wide = problem.out == DType::f32;
  if (mode == Mode::floats && !wide && problem.out != problem.input.dtype) return true;
  if (problem.bias && (*problem.bias != problem.out || wide)) return true;
  // Its kernels for unaligned rows round the sum before they add the bias.
  const int alignment = std::min({problem.input.alignment, problem.out_alignment,
                                  problem.weight.format ? 16 : problem.weight.alignment});
  const bool aligned = alignment == 16 && problem.n % 8 == 0 && problem.k % 8 == 0;
  if (!aligned && (problem.bias || problem.epilogue != Epilogue::none)) return true;
  // The library adds the residual before the activation, and its GELU is too coarse for an f32 output.
  const bool has_gelu = problem.epilogue == Epilogue::gelu_tanh && !problem.residual && !wide;
  return problem.epilogue != Epilogue::none && !has_gelu;
}

double estimate(const LinearProblem& problem, const Device& device, Mode mode) {
  constexpr double kStartSeconds = 5e-6;  // with the host's time, which is more than for a kernel of ours
  const gpu::Rates rates = gpu::rates_of(device);
  const auto m = static_cast<double>(problem.m);
  const auto n = static_cast<double>(problem.n);
  const auto k = static_cast<double>(problem.k);
  const double products = 2 * static_cast<double>(round_up(problem.m, 64)) * n * k /
                          (gpu::kVendorShare * peak_of(rates.peak, mode) * device.processors);
  const double written = m * n * size_of(problem.out) * (problem.residual ? 2 : 1);
  const double traffic =
      ((m + n) * k * (mode == Mode::floats ? 2 : 1) + written) / (gpu::kVendorShare * rates.memory);
  double seconds =
      rates.launch + kStartSeconds + std::max(products, traffic) + 0.1 * std::min(products, traffic);
  if (needs_finishing(problem, device, mode)) seconds += rates.launch + (4 * m * n + written) / rates.memory;
  if (mode == Mode::fp8_block || mode == Mode::mxfp8 || mode == Mode::nvfp4)
    seconds += rates.launch;  // to arrange the scales
  if (mode == Mode::int8) seconds += gpu::int8_rows_seconds(problem, device);
  return seconds + (widens(problem, mode) ? gpu::widening_seconds(problem, device) : 0);
}

}  // namespace nb::cublaslt
