// A linear call with `input_format` as two public operations: quantize, then the product.
#pragma once

#include <memory>

#include "core/kernel.hpp"
#include "core/linear.hpp"
#include "core/quantize.hpp"

namespace nb {

QuantizeProblem quantize_stage(const LinearProblem& problem);
LinearProblem product_stage(LinearProblem problem);

// The quantized input lives in the workspace, in rows aligned to 16 bytes.
std::unique_ptr<Plan<Linear>> make_sequence(std::unique_ptr<Plan<Quantize>> quantize,
                                            std::unique_ptr<Plan<Linear>> product);

}  // namespace nb
