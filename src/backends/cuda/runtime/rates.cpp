#include "backends/cuda/runtime/rates.hpp"

namespace nb::gpu {
namespace {

// Of one SM.
struct Sheet {
  double memory;
  double half_products;
  double int8_products;
  ProductRates peak;
};

Sheet sheet_of(const Device& device) {
  const int architecture = device.architecture;
  if (architecture == 90) return {23e9, 4.6e12, 9.2e12, {6.8e12, 13.6e12, 13.6e12}};
  // On data-centre Blackwell mma.sync is no faster than on Hopper. The B300 has next to no INT8 units.
  if (architecture == 103) return {44e9, 4e12, 1e12, {13e12, 1e12, 26e12}};
  if (architecture / 10 == 10) return {44e9, 4e12, 8e12, {13e12, 26e12, 26e12}};
  if (architecture == 80) return {16e9, 2.8e12, 5.6e12, {2.8e12, 5.6e12, 0}};
  // Cards for graphics. A GeForce halves the rate of floats that it sums in f32.
  const double int8 = architecture < 89 ? 3.5e12 : 5e12;
  const bool halved = device.name.find("GeForce") != std::string::npos;
  const double halves = halved ? int8 / 4 : int8 / 2;
  return {halved ? 9e9 : 6.5e9, halves, int8, {halves, int8, architecture < 89 ? 0 : 2 * halves}};
}

}  // namespace

Rates rates_of(const Device& device) {
  const Sheet sheet = sheet_of(device);
  const bool overlaps = device.architecture >= 90;
  return {.memory = sheet.memory * device.processors,
          .cache = overlaps ? 42e9 : 32e9,
          .half_products = sheet.half_products,
          .int8_products = sheet.int8_products,
          .peak = sheet.peak,
          .instructions = overlaps ? 7e9 : 5.6e9,
          .launch = overlaps ? 1.5e-6 : 2.5e-6,
          .shared_per_processor = static_cast<int>(device.shared_memory) + kBlockReserve,
          .measured = device.architecture == 90};
}

}  // namespace nb::gpu
