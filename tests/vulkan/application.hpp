// An application's own Vulkan device, which counts its submissions and can pretend to be lost or full, or
// to have a driver that flushes f16 subnormals.
#pragma once

#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <narrowbit/vulkan.h>
#include <vulkan/vulkan_core.h>

#include <bit>
#include <string_view>
#include <vector>

// A Vulkan function, through the loader.
#define VULKAN(name) reinterpret_cast<PFN_##name>(loader()(instance, #name))

namespace nb::vulkan_test {

enum class Subnormals : uint8_t { as_they_are, kept_on_request, flushed };

struct Application {
  static inline Subnormals subnormals = Subnormals::as_they_are;
  static inline int submissions = 0;
  static inline bool lost = false;
  static inline bool full = false;
  static inline VkInstance instance = nullptr;

  static PFN_vkGetInstanceProcAddr loader() {
    static void* const library = dlopen("libvulkan.so.1", RTLD_NOW);
    return reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(library, "vkGetInstanceProcAddr"));
  }

  static VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* work, VkFence fence) {
    ++submissions;
    if (full) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    return lost ? VK_ERROR_DEVICE_LOST : VULKAN(vkQueueSubmit)(queue, count, work, fence);
  }

  static VkResult allocate(VkDevice device, const VkMemoryAllocateInfo* size,
                           const VkAllocationCallbacks* host, VkDeviceMemory* memory) {
    return full ? VK_ERROR_OUT_OF_DEVICE_MEMORY : VULKAN(vkAllocateMemory)(device, size, host, memory);
  }

  static void properties(VkPhysicalDevice physical, VkPhysicalDeviceProperties2* head) {
    VULKAN(vkGetPhysicalDeviceProperties2)(physical, head);
    auto* v12 = static_cast<VkPhysicalDeviceVulkan12Properties*>(head->pNext);
    if (subnormals == Subnormals::as_they_are || v12 == nullptr ||
        v12->sType != VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES)
      return;
    v12->driverID = VK_DRIVER_ID_MESA_TURNIP;
    v12->shaderDenormPreserveFloat16 = subnormals == Subnormals::kept_on_request;
  }

  // Unless the module asks to keep subnormals, follows each UnpackHalf2x16 with OpQuantizeToF16, which
  // flushes them. The request itself is taken out, since the real driver need not offer it.
  static VkResult create_module(VkDevice device, const VkShaderModuleCreateInfo* given,
                                const VkAllocationCallbacks* host, VkShaderModule* module) {
    if (full) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    constexpr uint32_t kExtInst = 12, kExecutionMode = 16, kCapability = 17, kQuantizeToF16 = 116;
    constexpr uint32_t kUnpackHalf2x16 = 62, kDenormPreserveMode = 4459, kDenormPreserveCapability = 4464;
    bool flushes = subnormals != Subnormals::as_they_are;
    std::vector<uint32_t> code(given->pCode, given->pCode + 5);
    for (const uint32_t* at = given->pCode + 5; at < given->pCode + given->codeSize / 4; at += *at >> 16) {
      const uint32_t opcode = *at & 0xffff;
      if (opcode == kExecutionMode && at[2] == kDenormPreserveMode && at[3] == 16) {
        EXPECT_NE(subnormals, Subnormals::flushed);
        flushes = false;
      } else if (flushes && opcode == kExtInst && at[4] == kUnpackHalf2x16) {
        const uint32_t unpacked = code[3]++;  // a new id
        code.insert(code.end(), {at[0], at[1], unpacked, at[3], at[4], at[5]});
        code.insert(code.end(), {4 << 16 | kQuantizeToF16, at[1], at[2], unpacked});
      } else if (opcode != kCapability || at[1] != kDenormPreserveCapability) {
        code.insert(code.end(), at, at + (*at >> 16));
      }
    }
    VkShaderModuleCreateInfo edited = *given;
    edited.codeSize = 4 * code.size();
    edited.pCode = code.data();
    return VULKAN(vkCreateShaderModule)(device, &edited, host, module);
  }

  static PFN_vkVoidFunction device_function(VkDevice device, const char* name) {
    if (std::string_view(name) == "vkCreateShaderModule")
      return reinterpret_cast<PFN_vkVoidFunction>(create_module);
    if (std::string_view(name) == "vkAllocateMemory") return reinterpret_cast<PFN_vkVoidFunction>(allocate);
    if (std::string_view(name) == "vkQueueSubmit") return reinterpret_cast<PFN_vkVoidFunction>(submit);
    if (std::string_view(name) == "vkGetDeviceProcAddr")
      return reinterpret_cast<PFN_vkVoidFunction>(device_function);
    return VULKAN(vkGetDeviceProcAddr)(device, name);
  }

  static PFN_vkVoidFunction instance_function(VkInstance of, const char* name) {
    if (std::string_view(name) == "vkGetDeviceProcAddr")
      return reinterpret_cast<PFN_vkVoidFunction>(device_function);
    if (std::string_view(name) == "vkGetPhysicalDeviceProperties2")
      return reinterpret_cast<PFN_vkVoidFunction>(properties);
    return loader()(of, name);
  }

  // Enables only the features that narrowbit requires.
  Application() {
    lost = full = false;
    const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                        .apiVersion = VK_API_VERSION_1_2};
    const VkInstanceCreateInfo instance_info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                             .pApplicationInfo = &application};
    EXPECT_EQ(VULKAN(vkCreateInstance)(&instance_info, nullptr, &instance), VK_SUCCESS);
    uint32_t count = 1;
    VULKAN(vkEnumeratePhysicalDevices)(instance, &count, &info.physical_device);
    EXPECT_EQ(VULKAN(vkCreateDevice)(info.physical_device, &device_info, nullptr, &info.device), VK_SUCCESS);
    VULKAN(vkGetDeviceQueue)(info.device, 0, 0, &info.queue);
    info.instance = instance;

    const VkCommandPoolCreateInfo pool_info{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO};
    VULKAN(vkCreateCommandPool)(info.device, &pool_info, nullptr, &pool);
    const VkCommandBufferAllocateInfo commands_info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
                                                    .commandPool = pool,
                                                    .commandBufferCount = 1};
    VULKAN(vkAllocateCommandBuffers)(info.device, &commands_info, &commands);
    const VkCommandBufferBeginInfo begin{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    VULKAN(vkBeginCommandBuffer)(commands, &begin);
  }

  Application(const Application&) = delete;

  ~Application() {
    VULKAN(vkDestroyBuffer)(info.device, buffer, nullptr);
    VULKAN(vkFreeMemory)(info.device, memory, nullptr);
    VULKAN(vkDestroyCommandPool)(info.device, pool, nullptr);
    VULKAN(vkDestroyDevice)(info.device, nullptr);
    VULKAN(vkDestroyInstance)(instance, nullptr);
    instance = nullptr;
    subnormals = Subnormals::as_they_are;
  }

  void make_buffer(size_t bytes) {
    const VkBufferCreateInfo buffer_info{
        .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
        .size = bytes,
        .usage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                 VK_BUFFER_USAGE_TRANSFER_DST_BIT | VK_BUFFER_USAGE_UNIFORM_TEXEL_BUFFER_BIT};
    VULKAN(vkCreateBuffer)(info.device, &buffer_info, nullptr, &buffer);
    VkMemoryRequirements needs{};
    VULKAN(vkGetBufferMemoryRequirements)(info.device, buffer, &needs);
    const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                          .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    const VkMemoryAllocateInfo memory_info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
                                           static_cast<uint32_t>(std::countr_zero(needs.memoryTypeBits))};
    VULKAN(vkAllocateMemory)(info.device, &memory_info, nullptr, &memory);
    VULKAN(vkBindBufferMemory)(info.device, buffer, memory, 0);
  }

  void run_commands() const {
    VULKAN(vkEndCommandBuffer)(commands);
    const VkSubmitInfo work{
        .sType = VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands};
    EXPECT_EQ(submit(info.queue, 1, &work, nullptr), VK_SUCCESS);
    VULKAN(vkQueueWaitIdle)(info.queue);
  }

  VkPhysicalDeviceVulkan11Features v11{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                       .storageBuffer16BitAccess = VK_TRUE};
  VkPhysicalDeviceVulkan12Features v12{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                       .pNext = &v11,
                                       .storageBuffer8BitAccess = VK_TRUE,
                                       .bufferDeviceAddress = VK_TRUE};
  float priority = 1;
  VkDeviceQueueCreateInfo queue_info{
      .sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueCount = 1, .pQueuePriorities = &priority};
  VkDeviceCreateInfo device_info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                 .pNext = &v12,
                                 .queueCreateInfoCount = 1,
                                 .pQueueCreateInfos = &queue_info};
  nb_vulkan_device_info info{.size = sizeof info,
                             .get_instance_proc_addr = instance_function,
                             .api_version = VK_API_VERSION_1_2,
                             .create_info = &device_info};
  VkCommandPool pool = nullptr;
  VkCommandBuffer commands = nullptr;
  VkBuffer buffer = nullptr;
  VkDeviceMemory memory = nullptr;
};

}  // namespace nb::vulkan_test
