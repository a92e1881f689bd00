#include "backends/vulkan/runtime/stream.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "backends/vulkan/runtime/shared.hpp"
#include "backends/vulkan/runtime/traits.hpp"

namespace nb::vulkan {
namespace {

using Stage = vk::PipelineStageFlagBits;
using Access = vk::AccessFlagBits;

constexpr vk::PipelineStageFlags kAnyStage = Stage::eComputeShader | Stage::eTransfer;
constexpr uint64_t kForever = std::numeric_limits<uint64_t>::max();
constexpr size_t kMaxInFlight = 16;
constexpr double kMaxDispatches = 4096;  // per submission

vk::AccessFlags writes(vk::PipelineStageFlags stages) {
  vk::AccessFlags access;
  if (stages & Stage::eComputeShader) access |= Access::eShaderWrite;
  if (stages & Stage::eTransfer) access |= Access::eTransferWrite;
  return access;
}

vk::AccessFlags reads(vk::PipelineStageFlags stages) {
  vk::AccessFlags access;
  if (stages & Stage::eComputeShader) access |= Access::eShaderRead;
  if (stages & Stage::eTransfer) access |= Access::eTransferRead;
  if (stages & Stage::eHost) access |= Access::eHostRead;
  return access;
}

}  // namespace

struct CommandStream::Recording {
  std::shared_ptr<CommandStream> stream;  // owns the batches' pool
  Unique<vk::QueryPool> timestamps;
  std::vector<Batch> batches;
};

CommandStream::CommandStream(Gpu& gpu, vk::CommandBuffer borrowed)
    : gpu_(gpu), borrowed_(borrowed), last_stage_(kAnyStage), texels_(gpu.no_texels) {
  if (borrowed) return;
  pool_ = gpu.device.createCommandPoolUnique(
      {.flags = vk::CommandPoolCreateFlagBits::eResetCommandBuffer, .queueFamilyIndex = gpu.queue_family},
      nullptr, gpu.functions);
}

CommandStream::~CommandStream() {
  // Only a lost device fails here, and then nothing is running.
  for (const Batch& batch : submitted_)
    std::ignore = gpu_.device.waitForFences(1, &*batch.done, true, kForever, gpu_.functions);
}

Allocation& CommandStream::use(Memory memory, int64_t bytes) {
  const auto allocation = Shared<Allocation>::find(memory.handle);
  if (!allocation) {
    fail(NB_INVALID_VALUE, "vulkan: a tensor's data or the workspace is {}; expected a live nb_vulkan_buffer",
         memory.handle);
  }
  if (&allocation->gpu() != &gpu_) {
    fail(NB_INVALID_VALUE, "vulkan: a buffer is on device {}, expected device {}",
         allocation->gpu().description.index, gpu_.description.index);
  }
  if (memory.offset < 0 || bytes > allocation->bytes() - memory.offset) {
    fail(NB_INVALID_VALUE, "vulkan: {} bytes at offset {} do not fit in a buffer of {}", bytes, memory.offset,
         allocation->bytes());
  }
  call_uses_.insert(allocation);
  return *allocation;
}

Address CommandStream::address(Memory memory, int64_t bytes) {
  return bytes == 0 ? 0 : use(memory, bytes).address() + memory.offset;
}

uint32_t CommandStream::bind_texels(Memory memory, int64_t bytes, int texel_bytes) {
  const int64_t lead = memory.offset % kTexelViewAlignment;
  texels_ = use(memory, bytes).texels(memory.offset - lead, lead + bytes, texel_bytes);
  return lead / texel_bytes;
}

vk::CommandBuffer CommandStream::open() {
  if (loss_) std::rethrow_exception(loss_);
  if (borrowed_) return borrowed_;
  if (open_.commands) return *open_.commands;
  Batch batch;
  if (spare_.empty()) {
    batch.commands = std::move(gpu_.device.allocateCommandBuffersUnique(
        {.commandPool = *pool_, .commandBufferCount = 1}, gpu_.functions)[0]);
    batch.done = gpu_.device.createFenceUnique({}, nullptr, gpu_.functions);
  } else {
    batch = std::move(spare_.back());
    spare_.pop_back();
  }
  batch.commands->begin(vk::CommandBufferBeginInfo{}, gpu_.functions);
  open_ = std::move(batch);
  return *open_.commands;
}

void CommandStream::barrier(vk::PipelineStageFlags next) {
  const vk::MemoryBarrier memory{.srcAccessMask = writes(last_stage_),
                                 .dstAccessMask = reads(next) | writes(next)};
  open().pipelineBarrier(last_stage_, next, {}, memory, {}, {}, gpu_.functions);
  last_stage_ = next;
}

void CommandStream::write(Memory to, std::span<const std::byte> from) {
  const vk::Buffer buffer = use(to, from.size()).buffer();
  barrier(Stage::eTransfer);
  open().updateBuffer(buffer, to.offset, from.size(), from.data(), gpu_.functions);
}

void CommandStream::copy(Memory to, Memory from, int64_t bytes) {
  if (bytes == 0) return;
  const vk::Buffer source = use(from, bytes).buffer();
  const vk::Buffer target = use(to, bytes).buffer();
  barrier(Stage::eTransfer);
  const vk::BufferCopy region{static_cast<vk::DeviceSize>(from.offset),
                              static_cast<vk::DeviceSize>(to.offset), static_cast<vk::DeviceSize>(bytes)};
  open().copyBuffer(source, target, region, gpu_.functions);
}

void CommandStream::dispatch_bytes(const Pipeline& pipeline, std::span<const std::byte> parameters,
                                   int64_t groups, double operations) {
  if (groups > std::numeric_limits<uint32_t>::max()) {
    fail(NB_UNSUPPORTED, "vulkan: the call needs {} workgroups, expected under 2^32", groups);
  }
  const vk::DescriptorSet texels = std::exchange(texels_, gpu_.no_texels);
  if (groups == 0) return;
  std::array<uint32_t, kPushConstantBytes / 4> words{};
  std::memcpy(words.data(), parameters.data(), parameters.size());
  const double budget = gpu_.submission_operations;
  const double per_group = std::max(operations / groups, 1.0);
  const auto slices =
      ceil_div(groups, static_cast<int64_t>(std::clamp<double>(budget / per_group, 1, gpu_.max_groups)));
  const int64_t slice = ceil_div(groups, slices);

  for (int64_t first = 0; first < groups; first += slice) {
    const int64_t count = std::min(slice, groups - first);
    const double cost = std::max(count * per_group, budget / kMaxDispatches);
    if (!borrowed_ && operations_ > 0 && operations_ + cost > budget) close();
    if (first == 0 || !(borrowed_ || open_.commands)) barrier(Stage::eComputeShader);
    words[0] = first;
    const vk::CommandBuffer commands = open();
    commands.bindPipeline(vk::PipelineBindPoint::eCompute, *pipeline.handle, gpu_.functions);
    commands.bindDescriptorSets(vk::PipelineBindPoint::eCompute, *gpu_.layout, 0, texels, {}, gpu_.functions);
    commands.pushConstants(*gpu_.layout, vk::ShaderStageFlagBits::eCompute, 0, sizeof words, words.data(),
                           gpu_.functions);
    commands.dispatch(count, 1, 1, gpu_.functions);
    operations_ += cost;
  }
}

void CommandStream::end_call() {
  if (borrowed_) barrier(kAnyStage);
  open_.uses.merge(call_uses_);
  call_uses_.clear();
}

void CommandStream::close() {
  if (!open_.commands) return;
  barrier(Stage::eHost);
  last_stage_ = kAnyStage;
  operations_ = 0;
  Batch batch = std::exchange(open_, {});
  batch.uses.insert(call_uses_.begin(), call_uses_.end());
  try {
    batch.commands->end(gpu_.functions);
    if (held_ != nullptr) return held_->push_back(std::move(batch));
    gpu_.submit(*batch.commands, *batch.done);
  } catch (...) {
    loss_ = std::current_exception();
    throw;
  }
  submitted_.push_back(std::move(batch));
  if (submitted_.size() > kMaxInFlight) retire_oldest();
}

void CommandStream::retire_oldest() {
  std::ignore = gpu_.device.waitForFences(*submitted_.front().done, true, kForever, gpu_.functions);
  Batch batch = std::move(submitted_.front());
  submitted_.pop_front();
  gpu_.device.resetFences(*batch.done, gpu_.functions);
  batch.uses.clear();
  spare_.push_back(std::move(batch));
}

void CommandStream::wait() {
  if (borrowed_) fail(NB_INVALID_VALUE, "vulkan: a stream that wraps a command buffer cannot be waited for");
  if (loss_) std::rethrow_exception(loss_);
  end_call();
  close();
  while (!submitted_.empty()) retire_oldest();
}

Replay CommandStream::record(const std::function<void()>& work) {
  if (gpu_.timestamp_bits == 0) fail(NB_UNSUPPORTED, "vulkan: {} has no timestamps", gpu_.description.name);
  wait();
  auto recording = std::make_shared<Recording>(
      Recording{shared_from_this(),
                gpu_.device.createQueryPoolUnique({.queryType = vk::QueryType::eTimestamp, .queryCount = 2},
                                                  nullptr, gpu_.functions)});
  const vk::QueryPool timestamps = *recording->timestamps;
  held_ = &recording->batches;
  try {
    open().resetQueryPool(timestamps, 0, 2, gpu_.functions);
    open().writeTimestamp(Stage::eBottomOfPipe, timestamps, 0, gpu_.functions);
    work();
    open().writeTimestamp(Stage::eBottomOfPipe, timestamps, 1, gpu_.functions);
    close();
  } catch (...) {
    held_ = nullptr;
    open_ = Batch{};
    throw;
  }
  held_ = nullptr;
  return [recording] { return guarded([&] { return recording->stream->replay_awake(*recording); }); };
}

// Graphics drivers lower the clocks of a device that has been idle, as it is while pipelines compile, and
// raise them after up to 0.1 s of load. So once idle time has added up, a recording first runs unmeasured.
double CommandStream::replay_awake(const Recording& recording) {
  using namespace std::chrono_literals;
  using Seconds = std::chrono::duration<double>;
  const auto now = std::chrono::steady_clock::now;
  Seconds taken{replay(recording)};
  busy_ += taken;
  if (taken < 500us || now() - woken_ - busy_ < 500ms || traits_of(gpu_.description).software)
    return taken.count();  // a short recording is no load
  for (woken_ = now(), busy_ = {}; busy_ < 150ms; busy_ += taken) taken = Seconds{replay(recording)};
  return taken.count();
}

double CommandStream::replay(const Recording& recording) {
  wait();
  const Batch& last = recording.batches.back();
  for (const Batch& batch : recording.batches)
    gpu_.submit(*batch.commands, &batch == &last ? *last.done : vk::Fence{});
  std::ignore = gpu_.device.waitForFences(*last.done, true, kForever, gpu_.functions);
  gpu_.device.resetFences(*last.done, gpu_.functions);
  const auto ticks = gpu_.device
                         .getQueryPoolResult<std::array<uint64_t, 2>>(
                             *recording.timestamps, 0, 2, sizeof(uint64_t),
                             vk::QueryResultFlagBits::e64 | vk::QueryResultFlagBits::eWait, gpu_.functions)
                         .value;
  const uint64_t valid = ~uint64_t{0} >> (64 - gpu_.timestamp_bits);
  return static_cast<double>((ticks[1] - ticks[0]) & valid) * gpu_.tick_seconds;
}

}  // namespace nb::vulkan
