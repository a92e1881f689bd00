// Which cards the kernels of this folder run on, and how fast those are.
#pragma once

#include "backends/cuda/runtime/rates.hpp"

namespace nb::gpu::sm80 {

inline bool runs_on(const Device& device) { return device.architecture >= 80; }
constexpr const char* kTooOld = "needs compute capability 8.0 or later";

}  // namespace nb::gpu::sm80
