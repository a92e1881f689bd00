// What to make of a driver's claims. Only plain properties go in, so any driver can be described.
#pragma once

#include <vector>

#include "backends/vulkan/runtime/api.hpp"

namespace nb::vulkan {

struct DriverProperties {
  uint32_t vendor = 0;  // its PCI id
  vk::PhysicalDeviceVulkan11Properties v11;
  vk::PhysicalDeviceVulkan12Properties v12;
  vk::PhysicalDeviceVulkan13Properties v13;
};

// Whether the cooperative matrices that the driver offers are right, and faster than plain arithmetic.
bool trusts_matrices(const DriverProperties& driver);

// Unless asked not to, a driver may flush f16 subnormals, through which shaders decode 4-bit and 8-bit
// codes, and may assume that there is no infinity, with which they mask scores.
struct FloatControls {
  bool keeps_half_subnormals = false;    // unasked, or as asked below
  std::vector<uint32_t> ask_subnormals;  // the widths of floats
  bool ask_half_infinities = false;      // and NaNs
  bool ask_infinities = false;
};

FloatControls float_controls(const vk::PhysicalDeviceVulkan12Properties& v12);

}  // namespace nb::vulkan
