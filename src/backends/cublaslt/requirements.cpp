#include "backends/cublaslt/requirements.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace nb::cublaslt {
namespace {

std::string_view type_name(const Operand& operand) {
  return operand.format ? name(*operand.format) : name(operand.dtype);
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
  if (both(int8_row)) return Mode::int8;
  return std::nullopt;
}

Refusal refusal(const LinearProblem& problem, const Device& device, vendor::Version version) {
  const std::optional<Mode> mode = mode_of(problem);
  if (!mode) return text("has no product of {} with {}", type_name(problem.input), type_name(problem.weight));
  const vendor::Requirement& requirement = kRequirements[static_cast<size_t>(*mode)];
  if (Refusal reason = requirement.refuses(device, version)) return reason;
  if (Refusal reason = requirement.refuses_size("N", problem.n)) return reason;
  if (Refusal reason = requirement.refuses_size("K", problem.k)) return reason;
  if (*mode != Mode::floats && std::min(problem.input.alignment, problem.weight.alignment) < 16) {
    return "needs 8-bit rows aligned to 16 bytes";
  }
  return {};
}

}  // namespace nb::cublaslt
