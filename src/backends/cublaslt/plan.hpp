// How a linear call runs through cuBLASLt.
#pragma once

#include <memory>

#include "backends/cublaslt/requirements.hpp"
#include "core/kernel.hpp"

namespace nb::cublaslt {

// `rank` counts the heuristic's choices from 0.
std::unique_ptr<Plan<Linear>> make_plan(const LinearProblem& problem, const Device& device, Mode mode,
                                        int rank);

// Whether the library has an algorithm for the bare product on this card, which must be present.
bool has_algorithm(const LinearProblem& problem, const Device& device, Mode mode);

}  // namespace nb::cublaslt
