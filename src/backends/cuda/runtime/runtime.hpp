// The Runtime of every back end that runs on CUDA devices.
#pragma once

#include "core/backend.hpp"

namespace nb::gpu {

Runtime& runtime();

// Whether there is a driver and a device that can load our code, and if not, why.
Availability availability();

// The card's own, even while NARROWBIT_AS_CARD gives its Device an older one.
int hardware_architecture(int index);

}  // namespace nb::gpu
