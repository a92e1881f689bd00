// Vulkan-Hpp and VMA as this back end uses them: no function is linked, each goes through a table.
#pragma once

#define VK_NO_PROTOTYPES
#define VULKAN_HPP_NO_DEFAULT_DISPATCHER
#define VULKAN_HPP_NO_CONSTRUCTORS
#define VULKAN_HPP_NO_SETTERS
#define VULKAN_HPP_NO_SPACESHIP_OPERATOR
#include <vma/vk_mem_alloc.h>

#include <vulkan/vulkan.hpp>

#include "core/error.hpp"

namespace nb::vulkan {

using Functions = vk::detail::DispatchLoaderDynamic;

template <class Handle>
using Unique = vk::UniqueHandle<Handle, Functions>;

inline void check(VkResult result, const char* what) { vk::detail::resultCheck(vk::Result{result}, what); }

// Runs `work`, and turns Vulkan's exceptions into the library's.
template <class Work>
decltype(auto) guarded(const Work& work) {
  try {
    return work();
  } catch (const vk::SystemError& error) {
    const auto result = static_cast<vk::Result>(error.code().value());
    const bool memory =
        result == vk::Result::eErrorOutOfDeviceMemory || result == vk::Result::eErrorOutOfHostMemory;
    fail(memory ? NB_OUT_OF_MEMORY : NB_DEVICE_ERROR, "vulkan: {}", error.what());
  }
}

}  // namespace nb::vulkan
