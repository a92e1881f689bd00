/* narrowbit on Vulkan: buffers that stay on the device, streams, and an application's own objects.
 *
 * A DLTensor is on a Vulkan device when its `device` is {kDLVulkan, index}, its `data` is an
 * nb_vulkan_buffer and its `byte_offset` is its place in that buffer. nb_context's `workspace` is
 * then an nb_vulkan_buffer too, and its `stream` an nb_vulkan_stream. With no stream, a call returns
 * when its work is done. This header needs no Vulkan header, and its functions exist in every build. */
#ifndef NARROWBIT_VULKAN_H
#define NARROWBIT_VULKAN_H

#include <narrowbit/narrowbit.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct nb_vulkan_buffer_t* nb_vulkan_buffer;
typedef struct nb_vulkan_stream_t* nb_vulkan_stream;

/* Devices are numbered from 0: discrete GPUs, integrated ones, software ones, then adopted ones.
 * Without a loader or a device this returns NB_UNSUPPORTED, and the message says why. */
NB_API nb_status nb_vulkan_device_count(int32_t* count);

NB_API nb_status nb_vulkan_buffer_create(int32_t device, size_t bytes, nb_vulkan_buffer* buffer);

/* The memory is freed once the calls that streams have recorded on it are done. Takes NULL. */
NB_API void nb_vulkan_buffer_destroy(nb_vulkan_buffer buffer);

/* Both return when the copy is done. Wait for streams that use the buffer first. */
NB_API nb_status nb_vulkan_upload(nb_vulkan_buffer to, size_t offset, const void* from, size_t bytes);
NB_API nb_status nb_vulkan_download(void* to, nb_vulkan_buffer from, size_t offset, size_t bytes);

/* A stream gathers calls into one submission, and starts another only to bound the work in each.
 * Calls run in order. Use a stream from one thread at a time. */
NB_API nb_status nb_vulkan_stream_create(int32_t device, nb_vulkan_stream* stream);

/* Submits what has been gathered, and waits for it. */
NB_API nb_status nb_vulkan_stream_wait(nb_vulkan_stream stream);

/* Waits for what was submitted, and drops what was not. Takes NULL. */
NB_API void nb_vulkan_stream_destroy(nb_vulkan_stream stream);

/* An application's own device. The fields are Vulkan's handles and PFN_vkGetInstanceProcAddr. */
typedef struct nb_vulkan_device_info {
  size_t size;
  void (*(*get_instance_proc_addr)(struct VkInstance_T* instance, const char* name))(void);
  struct VkInstance_T* instance;
  uint32_t api_version; /* the instance's: VK_API_VERSION_1_2 or later */
  struct VkPhysicalDevice_T* physical_device;
  struct VkDevice_T* device;
  /* What `device` was created with. Kernels use only the features that it enables, in
   * VkPhysicalDeviceFeatures, VkPhysicalDeviceVulkan1xFeatures and extensions' structs. */
  const struct VkDeviceCreateInfo* create_info;
  /* For copies and for streams that narrowbit submits: leave it alone during those calls. */
  struct VkQueue_T* queue;
  uint32_t queue_family;
} nb_vulkan_device_info;

NB_API nb_status nb_vulkan_device_adopt(const nb_vulkan_device_info* info, int32_t* device);

/* Destroys what narrowbit made on an adopted device, whose buffers and streams must be gone.
 * Call it before vkDestroyDevice. The device's number is not used again. */
NB_API nb_status nb_vulkan_device_release(int32_t device);

/* Borrows the first `bytes` of a VkBuffer. Its usage must include SHADER_DEVICE_ADDRESS,
 * TRANSFER_SRC, TRANSFER_DST and UNIFORM_TEXEL_BUFFER, and its address be a multiple of 16. */
NB_API nb_status nb_vulkan_buffer_wrap(int32_t device, struct VkBuffer_T* handle, size_t bytes,
                                       nb_vulkan_buffer* buffer);

/* A stream that records into a begun command buffer, outside a render pass, and submits nothing.
 * Each call waits for earlier compute and transfer writes, makes its own visible to later compute
 * and transfer commands, and replaces the compute pipeline, its set 0 and the push constants.
 * Keep the stream until the command buffer has run for the last time. */
NB_API nb_status nb_vulkan_stream_wrap(int32_t device, struct VkCommandBuffer_T* commands,
                                       nb_vulkan_stream* stream);

#ifdef __cplusplus
}
#endif
#endif /* NARROWBIT_VULKAN_H */
