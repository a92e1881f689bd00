// Finding physical devices, describing them, and opening them.
#pragma once

#include <narrowbit/vulkan.h>

#include <vector>

#include "backends/vulkan/runtime/gates.hpp"
#include "core/device.hpp"

namespace nb::vulkan {

// The groups of Vulkan features that kernels use.
struct Abilities {
  bool required = false;  // buffer addresses, and 8-bit and 16-bit storage
  bool int64 = false;
  bool integer_dot = false;
  bool matrices = false;
  bool bf16_matrices = false;
};

struct Adapter {
  Functions functions;  // the instance's
  vk::Instance instance;
  vk::PhysicalDevice physical;
  Abilities abilities;
  uint32_t queue_family = 0;
  vk::Device adopted_device;  // both null unless the device is an application's
  vk::Queue adopted_queue;
};

// The system's usable devices, best first. Throws with the reason if there is none.
std::vector<Adapter> find_adapters();

Adapter adopt_adapter(const nb_vulkan_device_info& info);

FloatControls float_controls(const Adapter& adapter);

Device describe(const Adapter& adapter, int index);

// A logical device with the adapter's abilities and one queue.
vk::Device create_device(const Adapter& adapter);

}  // namespace nb::vulkan
