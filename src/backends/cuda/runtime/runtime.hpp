// The Runtime of every back end that runs on CUDA devices.
#pragma once

#include "core/backend.hpp"

namespace nb::gpu {

Runtime& runtime();

// Whether there is a driver and a device, and if not, why.
Availability availability();

}  // namespace nb::gpu
