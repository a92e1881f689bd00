// A stream: commands gathered into submissions of bounded work, or into an application's buffer.
#pragma once

#include <chrono>
#include <deque>
#include <exception>
#include <memory>
#include <set>

#include "backends/vulkan/runtime/gpu.hpp"
#include "core/runtime.hpp"

namespace nb::vulkan {

class CommandStream final : public Commands, public std::enable_shared_from_this<CommandStream> {
 public:
  explicit CommandStream(Gpu& gpu, vk::CommandBuffer borrowed = {});
  CommandStream(const CommandStream&) = delete;
  ~CommandStream() override;

  const Gpu& gpu() const { return gpu_; }

  using Commands::address;
  Address address(Memory memory, int64_t bytes) override;
  uint32_t bind_texels(Memory memory, int64_t bytes, int texel_bytes) override;
  void write(Memory to, std::span<const std::byte> from) override;
  void copy(Memory to, Memory from, int64_t bytes);

  // In an application's command buffer, makes a call's results visible to what it records next.
  void end_call();

  void wait();
  Replay record(const std::function<void()>& work);

 private:
  struct Batch {
    Unique<vk::CommandBuffer> commands;
    Unique<vk::Fence> done;
    std::set<std::shared_ptr<Allocation>> uses;
  };
  struct Recording;

  void dispatch_bytes(const Pipeline& pipeline, std::span<const std::byte> parameters, int64_t groups,
                      double operations) override;
  Allocation& use(Memory memory, int64_t bytes);
  vk::CommandBuffer open();
  void barrier(vk::PipelineStageFlags next);
  void close();
  void retire_oldest();
  double replay_awake(const Recording& recording);
  double replay(const Recording& recording);

  Gpu& gpu_;
  vk::CommandBuffer borrowed_;
  Unique<vk::CommandPool> pool_;
  Batch open_;
  std::set<std::shared_ptr<Allocation>> call_uses_;  // carried into each batch that the call spans
  std::deque<Batch> submitted_;
  std::vector<Batch> spare_;
  std::vector<Batch>* held_ = nullptr;  // while recording, takes batches in place of the queue
  double operations_ = 0;               // in the open batch
  std::exception_ptr loss_;  // why a batch was dropped; later calls would build on what it never wrote
  vk::PipelineStageFlags last_stage_;
  vk::DescriptorSet texels_;
  std::chrono::steady_clock::time_point woken_;
  std::chrono::duration<double> busy_{};  // in replays since then
};

}  // namespace nb::vulkan
