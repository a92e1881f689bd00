// The part of quantization that the linear kernel runs on its own input.
#pragma once

#include "backends/cpu/routines.hpp"
#include "core/quantize.hpp"

namespace nb::cpu {

// Quantizes the blocks that start at `first_row`, in any format that an input may have, but fp8_tensor.
void quantize_block_row(const RowRoutines& routines, const QuantizeArgs& args, int64_t first_row);

}  // namespace nb::cpu
