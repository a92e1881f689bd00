// Rough speeds of a card, for ranking configurations. Hopper's are measured. The others are from data sheets,
// by kind of card, so our kernels' and the vendors' estimates there share their errors.
#pragma once

#include "core/device.hpp"

namespace nb::gpu {

// Operations per second of one SM, with 32-bit sums.
struct ProductRates {
  double halves;  // bf16 or f16
  double int8;
  double fp8;
};

struct Rates {
  double memory;         // bytes per second, of the whole card
  double cache;          // bytes per second, from L2 into one SM
  double half_products;  // 16-bit mma.sync operations per second, of one SM
  double int8_products;  // likewise
  ProductRates peak;     // by the card's best instructions, which a vendor's kernels use
  double instructions;   // warp instructions per second, of one SM
  double launch;         // seconds that a kernel with next to no work takes
  int shared_per_processor;
  bool measured;  // whether our kernels have been timed on this kind of card
};

// The shared memory that the driver keeps for each block.
inline constexpr int kBlockReserve = 1024;

Rates rates_of(const Device& device);

// The share of a card's peak that a vendor's large product is taken to reach.
inline constexpr double kVendorShare = 0.8;

}  // namespace nb::gpu
