// Rough speeds of a card, for ranking configurations.
#pragma once

#include "core/device.hpp"

namespace nb::gpu::sm80 {

struct Rates {
  double memory;         // bytes per second, of the whole card
  double cache;          // bytes per second, from L2 into one SM
  double half_products;  // 16-bit mma.sync operations per second, of one SM
  double instructions;   // warp instructions per second, of one SM
  double launch;         // seconds that a kernel with next to no work takes
  int shared_per_processor;
};

inline Rates rates_of(const Device& device) {
  // Cards for graphics have under 128 KiB of shared memory per SM, and slower tensor cores and memory.
  const bool graphics = device.shared_memory < 128 * 1024;
  const bool overlaps = device.architecture >= 90;
  const double memory_per_processor = graphics ? 9e9 : (overlaps ? 23e9 : 16e9);
  return {.memory = memory_per_processor * device.processors,
          .cache = overlaps ? 42e9 : 32e9,
          .half_products = graphics ? 1.2e12 : (overlaps ? 4.6e12 : 2.8e12),
          .instructions = overlaps ? 7e9 : 5.6e9,
          .launch = overlaps ? 1.5e-6 : 2.5e-6,
          .shared_per_processor = static_cast<int>(device.shared_memory) + 1024};
}

inline bool runs_on(const Device& device) { return device.architecture >= 80; }
constexpr const char* kTooOld = "needs compute capability 8.0 or later";

}  // namespace nb::gpu::sm80
