// Host memory, and the one device with the instruction sets that it may use.
#pragma once

#include "core/runtime.hpp"

namespace nb::cpu {

Runtime& host_runtime();

}  // namespace nb::cpu
