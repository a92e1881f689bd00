// An H100 as plain data, for tests of selection.
#pragma once

#include "core/device.hpp"

namespace nb::test {

inline Device h100() {
  return {.kind = DeviceKind::cuda,
          .name = "NVIDIA H100 80GB HBM3",
          .architecture = 90,
          .processors = 132,
          .shared_memory = 227 << 10,
          .cache_bytes = 50 << 20,
          .memory_bytes = int64_t{80} << 30};
}

}  // namespace nb::test
