// What the Vulkan runtime offers beyond every runtime: the use of an application's own objects.
#pragma once

#include <narrowbit/vulkan.h>

#include <cstdint>
#include <string>

#include "core/runtime.hpp"

namespace nb::vulkan {

// narrowbit/vulkan.h has each function's contract.
class InteropRuntime : public Runtime {
 public:
  // Why the system offers no device of its own; empty if it does.
  virtual std::string absence() = 0;

  virtual const Device& adopt(const nb_vulkan_device_info& info) = 0;
  virtual void release(const Device& device) = 0;
  virtual Buffer wrap_buffer(const Device& device, VkBuffer_T* buffer, int64_t bytes) = 0;
  virtual Stream wrap_commands(const Device& device, VkCommandBuffer_T* commands) = 0;
};

InteropRuntime& runtime();

}  // namespace nb::vulkan
