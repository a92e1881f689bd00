#include "backends/vulkan/runtime/gpu.hpp"

#include <algorithm>
#include <utility>

#include "backends/vulkan/runtime/traits.hpp"

namespace nb::vulkan {
namespace {

// Drivers reset a device whose submission takes a few seconds. These take a fraction of a second on
// the slowest devices of each kind.
double submission_budget(vk::PhysicalDeviceType type) {
  if (type == vk::PhysicalDeviceType::eDiscreteGpu) return 5e11;
  return type == vk::PhysicalDeviceType::eCpu ? 5e8 : 2e10;
}

constexpr size_t kHeaderWords = 5;                // of a SPIR-V module
constexpr uint32_t kHalfSubnormalsConstant = 31;  // as in shaders/elements.glsl

// A SPIR-V execution mode for floats of one width, and the capability that allows it.
struct FloatMode {
  uint32_t mode;
  uint32_t capability;
};
constexpr FloatMode kDenormPreserve{4459, 4464};
constexpr FloatMode kSignedZeroInfNanPreserve{4461, 4466};

void ask_for(std::vector<uint32_t>& code, FloatMode wanted, uint32_t bits) {
  constexpr uint32_t kOpEntryPoint = 15;
  constexpr uint32_t kOpExecutionMode = 16;
  constexpr uint32_t kOpCapability = 17;
  auto entry = code.begin() + kHeaderWords;
  while ((*entry & 0xffff) != kOpEntryPoint) entry += *entry >> 16;
  code.insert(entry + (*entry >> 16), {4 << 16 | kOpExecutionMode, entry[2], wanted.mode, bits});
  code.insert(code.begin() + kHeaderWords, {2 << 16 | kOpCapability, wanted.capability});
}

// Takes the requests to unroll out of a module. A software device needs minutes to compile unrolled
// products of cooperative matrices.
void keep_loops(std::span<uint32_t> code) {
  constexpr uint32_t kOpLoopMerge = 246;
  constexpr uint32_t kUnroll = 1;
  constexpr uint32_t kDontUnroll = 2;
  for (size_t at = kHeaderWords; at < code.size(); at += code[at] >> 16) {
    if ((code[at] & 0xffff) == kOpLoopMerge && code[at + 3] == kUnroll) code[at + 3] = kDontUnroll;
  }
}

}  // namespace

Allocation::Allocation(Gpu& gpu, int64_t bytes, Place place) : gpu_(gpu), bytes_(bytes) {
  if (bytes > gpu.max_allocation) {
    fail(NB_OUT_OF_MEMORY, "vulkan: a buffer of {} bytes is more than the {} that {} allows", bytes,
         gpu.max_allocation, gpu.description.name);
  }
  using Usage = vk::BufferUsageFlagBits;
  const vk::BufferCreateInfo buffer{.size = static_cast<vk::DeviceSize>(std::max<int64_t>(bytes, 1)),
                                    .usage = Usage::eShaderDeviceAddress | Usage::eStorageBuffer |
                                             Usage::eUniformTexelBuffer | Usage::eTransferSrc |
                                             Usage::eTransferDst};
  VmaAllocationCreateInfo memory{.usage = VMA_MEMORY_USAGE_AUTO};
  if (place == Place::host) {
    memory.usage = VMA_MEMORY_USAGE_AUTO_PREFER_HOST;
    memory.flags = VMA_ALLOCATION_CREATE_HOST_ACCESS_RANDOM_BIT | VMA_ALLOCATION_CREATE_MAPPED_BIT;
  } else {
    memory.requiredFlags = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;  // rather fail than crawl over the bus
  }
  VkBuffer handle = nullptr;
  check(vmaCreateBufferWithAlignment(gpu.allocator.get(), buffer, &memory, Workspace::kAlignment, &handle,
                                     &memory_, nullptr),
        text("allocating {} bytes", bytes).c_str());
  buffer_ = handle;
  address_ = gpu.device.getBufferAddress({.buffer = buffer_}, gpu.functions);
}

Allocation::Allocation(Gpu& gpu, vk::Buffer borrowed, int64_t bytes)
    : gpu_(gpu),
      bytes_(bytes),
      buffer_(borrowed),
      address_(gpu.device.getBufferAddress({.buffer = borrowed}, gpu.functions)) {
  if (address_ % 16 != 0) {
    fail(NB_INVALID_VALUE, "vulkan: the buffer's address is {:#x}, expected a multiple of 16", address_);
  }
  // Vulkan tells a buffer's size only as that of the memory under it, which may be a little more.
  const vk::DeviceSize size = gpu.device.getBufferMemoryRequirements(borrowed, gpu.functions).size;
  if (std::cmp_greater(bytes, size)) {
    fail(NB_INVALID_VALUE, "vulkan: bytes is {}; expected at most the buffer's {}", bytes, size);
  }
}

Allocation::~Allocation() {
  views_.clear();
  if (memory_ != nullptr) vmaDestroyBuffer(gpu_.allocator.get(), buffer_, memory_);
}

vk::DescriptorSet Allocation::texels(int64_t offset, int64_t bytes, int texel_bytes) {
  const std::scoped_lock lock(views_mutex_);
  TexelView& entry = views_[{offset, bytes, texel_bytes}];
  if (entry.set) return entry.set;

  constexpr auto kType = vk::DescriptorType::eUniformTexelBuffer;
  entry.view = gpu_.device.createBufferViewUnique(
      {.buffer = buffer_,
       .format = texel_bytes == 16 ? vk::Format::eR32G32B32A32Uint : vk::Format::eR32G32Uint,
       .offset = static_cast<vk::DeviceSize>(offset),
       .range = static_cast<vk::DeviceSize>(bytes)},
      nullptr, gpu_.functions);
  const vk::DescriptorPoolSize size{kType, 1};
  entry.pool = gpu_.device.createDescriptorPoolUnique({.maxSets = 1, .poolSizeCount = 1, .pPoolSizes = &size},
                                                      nullptr, gpu_.functions);
  entry.set = gpu_.device.allocateDescriptorSets(
      {.descriptorPool = *entry.pool, .descriptorSetCount = 1, .pSetLayouts = &*gpu_.texel_layout},
      gpu_.functions)[0];
  const vk::WriteDescriptorSet write{
      .dstSet = entry.set, .descriptorCount = 1, .descriptorType = kType, .pTexelBufferView = &*entry.view};
  gpu_.device.updateDescriptorSets(write, {}, gpu_.functions);
  return entry.set;
}

void Allocation::write(std::span<const std::byte> from) {
  check(vmaCopyMemoryToAllocation(gpu_.allocator.get(), from.data(), memory_, 0, from.size()), "upload");
}

void Allocation::read(std::span<std::byte> to) {
  check(vmaCopyAllocationToMemory(gpu_.allocator.get(), memory_, 0, to.data(), to.size()), "download");
}

Gpu::Gpu(const Adapter& adapter, const Device& description)
    : description(description),
      functions(adapter.functions),
      device(adapter.adopted_device ? adapter.adopted_device : create_device(adapter)),
      queue_family(adapter.queue_family),
      int64_(adapter.abilities.int64),
      floats_(float_controls(adapter)) {
  functions.init(device);
  if (!adapter.adopted_device) owned_device = Unique<vk::Device>(device, {nullptr, functions});
  queue_ = adapter.adopted_queue ? adapter.adopted_queue : device.getQueue(queue_family, 0, functions);

  vk::PhysicalDeviceVulkan11Properties v11;
  vk::PhysicalDeviceProperties2 head{.pNext = &v11};
  adapter.physical.getProperties2(&head, functions);
  max_groups = head.properties.limits.maxComputeWorkGroupCount[0];
  max_allocation = std::min<uint64_t>(v11.maxMemoryAllocationSize, description.memory_bytes);
  submission_operations = submission_budget(head.properties.deviceType);
  tick_seconds = head.properties.limits.timestampPeriod * 1e-9;
  timestamp_bits = adapter.physical.getQueueFamilyProperties(functions)[queue_family].timestampValidBits;

  const VmaVulkanFunctions entry_points{.vkGetInstanceProcAddr = functions.vkGetInstanceProcAddr,
                                        .vkGetDeviceProcAddr = functions.vkGetDeviceProcAddr};
  const VmaAllocatorCreateInfo allocator_info{.flags = VMA_ALLOCATOR_CREATE_BUFFER_DEVICE_ADDRESS_BIT,
                                              .physicalDevice = adapter.physical,
                                              .device = device,
                                              .pVulkanFunctions = &entry_points,
                                              .instance = adapter.instance,
                                              .vulkanApiVersion = vk::ApiVersion12};
  VmaAllocator created = nullptr;
  check(vmaCreateAllocator(&allocator_info, &created), "creating the allocator");
  allocator.reset(created);

  const vk::DescriptorSetLayoutBinding binding{.descriptorType = vk::DescriptorType::eUniformTexelBuffer,
                                               .descriptorCount = 1,
                                               .stageFlags = vk::ShaderStageFlagBits::eCompute};
  texel_layout =
      device.createDescriptorSetLayoutUnique({.bindingCount = 1, .pBindings = &binding}, nullptr, functions);
  const vk::PushConstantRange range{vk::ShaderStageFlagBits::eCompute, 0, kPushConstantBytes};
  layout = device.createPipelineLayoutUnique({.setLayoutCount = 1,
                                              .pSetLayouts = &*texel_layout,
                                              .pushConstantRangeCount = 1,
                                              .pPushConstantRanges = &range},
                                             nullptr, functions);
  cache_ = device.createPipelineCacheUnique({}, nullptr, functions);
  placeholder_ = std::make_unique<Allocation>(*this, 16, Allocation::Place::device);
  no_texels = placeholder_->texels(0, 16, 16);
}

const Pipeline& Gpu::compile(const Program& program) {
  std::unique_lock lock(pipelines_mutex_);
  const std::span<const uint32_t> words = int64_ ? program.code.int64 : program.code.int32;
  Pipeline& pipeline = pipelines_[{words.data(), program.constants}];
  lock.unlock();
  const std::scoped_lock compiling(pipeline.compiling);
  if (pipeline.handle) return pipeline;

  std::vector code(words.begin(), words.end());
  if (program.full_subgroups && traits_of(description).software) keep_loops(code);
  for (const uint32_t bits : floats_.ask_subnormals) ask_for(code, kDenormPreserve, bits);
  if (floats_.ask_half_infinities) ask_for(code, kSignedZeroInfNanPreserve, 16);
  if (floats_.ask_infinities) ask_for(code, kSignedZeroInfNanPreserve, 32);
  const auto module = device.createShaderModuleUnique({.codeSize = 4 * code.size(), .pCode = code.data()},
                                                      nullptr, functions);
  std::vector<uint32_t> values = program.constants;
  values.push_back(floats_.keeps_half_subnormals);
  std::vector<vk::SpecializationMapEntry> entries(values.size());
  for (uint32_t id = 0; id < entries.size(); ++id) entries[id] = vk::SpecializationMapEntry{id, 4 * id, 4};
  entries.back().constantID = kHalfSubnormalsConstant;
  const vk::SpecializationInfo constants{static_cast<uint32_t>(entries.size()), entries.data(),
                                         4 * entries.size(), values.data()};
  vk::PipelineShaderStageCreateInfo stage{.stage = vk::ShaderStageFlagBits::eCompute,
                                          .module = *module,
                                          .pName = "main",
                                          .pSpecializationInfo = &constants};
  if (program.full_subgroups) stage.flags = vk::PipelineShaderStageCreateFlagBits::eRequireFullSubgroups;
  pipeline.handle =
      device.createComputePipelineUnique(*cache_, {.stage = stage, .layout = *layout}, nullptr, functions)
          .value;
  return pipeline;
}

void Gpu::submit(vk::CommandBuffer commands, vk::Fence done) {
  const std::scoped_lock lock(queue_mutex_);
  queue_.submit(vk::SubmitInfo{.commandBufferCount = 1, .pCommandBuffers = &commands}, done, functions);
}

void Gpu::wait_idle() {
  const std::scoped_lock lock(queue_mutex_);
  functions.vkQueueWaitIdle(queue_);  // a lost device is idle too
}

}  // namespace nb::vulkan
