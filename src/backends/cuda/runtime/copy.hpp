// Copying within a device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/runtime/launch.hpp"

namespace nb::gpu {

// The two runs must not overlap.
void copy_bytes(const Queue& queue, std::byte* to, const std::byte* from, int64_t bytes);

}  // namespace nb::gpu
