// An open device: its queue, its memory and its pipelines.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "backends/vulkan/runtime/adapter.hpp"
#include "backends/vulkan/runtime/commands.hpp"

namespace nb::vulkan {

class Gpu;

struct Pipeline {
  std::mutex compiling;  // not a once_flag, which some C libraries leave locked after an exception
  Unique<vk::Pipeline> handle;
};

// What a Memory's handle points to. Its alignment stands for the buffer's in checks on pointers.
class alignas(256) Allocation {
 public:
  enum class Place : uint8_t { device, host };

  Allocation(Gpu& gpu, int64_t bytes, Place place);
  Allocation(Gpu& gpu, vk::Buffer borrowed, int64_t bytes);
  Allocation(const Allocation&) = delete;
  ~Allocation();

  const Gpu& gpu() const { return gpu_; }
  vk::Buffer buffer() const { return buffer_; }
  int64_t bytes() const { return bytes_; }
  Address address() const { return address_; }

  // A descriptor set that shows a range as a texture. It is a view: no memory is added.
  vk::DescriptorSet texels(int64_t offset, int64_t bytes, int texel_bytes);

  // Only in Place::host.
  void write(std::span<const std::byte> from);
  void read(std::span<std::byte> to);

 private:
  struct TexelView {
    Unique<vk::BufferView> view;
    Unique<vk::DescriptorPool> pool;
    vk::DescriptorSet set;
  };

  Gpu& gpu_;
  int64_t bytes_;
  vk::Buffer buffer_;
  VmaAllocation memory_ = nullptr;  // null if borrowed
  Address address_ = 0;
  std::mutex views_mutex_;
  std::map<std::tuple<int64_t, int64_t, int>, TexelView> views_;
};

class Gpu {
 public:
  Gpu(const Adapter& adapter, const Device& description);

  const Pipeline& compile(const Program& program);
  void submit(vk::CommandBuffer commands, vk::Fence done);
  void wait_idle();

  const Device& description;
  Functions functions;
  vk::Device device;
  Unique<vk::Device> owned_device;  // null if it is adopted
  uint32_t queue_family;
  uint32_t max_groups;
  int64_t max_allocation;
  double submission_operations;  // the arithmetic after which a stream starts a new submission
  double tick_seconds;
  uint32_t timestamp_bits;
  std::unique_ptr<VmaAllocator_T, void (*)(VmaAllocator)> allocator{nullptr, vmaDestroyAllocator};
  Unique<vk::DescriptorSetLayout> texel_layout;
  Unique<vk::PipelineLayout> layout;  // every pipeline's
  vk::DescriptorSet no_texels;        // for shaders whose texture is switched off

 private:
  bool int64_;
  FloatControls floats_;
  vk::Queue queue_;
  std::mutex queue_mutex_;
  std::unique_ptr<Allocation> placeholder_;
  Unique<vk::PipelineCache> cache_;
  std::mutex pipelines_mutex_;
  std::map<std::pair<const uint32_t*, std::vector<uint32_t>>, Pipeline> pipelines_;
};

}  // namespace nb::vulkan
