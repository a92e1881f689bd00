// The products that cuBLASLt takes, what each needs, and what it costs.
#pragma once

#include <array>
#include <optional>

#include "backends/vendor/requirement.hpp"
#include "core/linear.hpp"

namespace nb::cublaslt {

enum class Mode : uint8_t { floats, fp8_tensor, fp8_row, fp8_block, mxfp8, int8, nvfp4 };

inline constexpr vendor::Version kOldest = 130000;

// One row per Mode, in its order. Sizes are N and K.
inline constexpr std::array<vendor::Requirement, 7> kRequirements{{
    {"bf16 or f16", 80, vendor::Requirement::kAny, kOldest, 1, vendor::Requirement::kAny},
    {"fp8_tensor", 89, vendor::Requirement::kAny, kOldest, 16, vendor::Requirement::kAny},
    {"fp8_row", 89, vendor::Requirement::kAny, kOldest, 16, vendor::Requirement::kAny},
    {"fp8_group x fp8_block", 90, 90, kOldest, 16, vendor::Requirement::kAny},
    {"mxfp8", 100, vendor::Requirement::kAny, kOldest, 32, vendor::Requirement::kAny},
    {"int8_row", 80, vendor::Requirement::kAny, kOldest, 16, 131056},  // longer sums can overflow an int32
    {"nvfp4", 100, vendor::Requirement::kAny, kOldest, 32, vendor::Requirement::kAny},
}};

// fp8_row also serves a row-scaled operand with a tensor-scaled one, and int8 serves four-bit integer
// weights, which are rewritten first.
std::optional<Mode> mode_of(const LinearProblem& problem);

// Of the operands as they are stored, and after widening them for Mode::floats.
Refusal refusal(const LinearProblem& problem, const Device& device, vendor::Version version);
Refusal widened_refusal(const LinearProblem& problem, const Device& device, vendor::Version version);

inline bool widens(const LinearProblem& problem, Mode mode) {
  return mode == Mode::floats && problem.weight.format;
}

// Whether the library leaves scales or a part of the epilogue to a pass of ours.
bool needs_finishing(const LinearProblem& problem, const Device& device, Mode mode);

double estimate(const LinearProblem& problem, const Device& device, Mode mode);

}  // namespace nb::cublaslt
