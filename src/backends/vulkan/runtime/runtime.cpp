// The process's Vulkan devices, each opened when it is first used.
#include <pthread.h>

#include <algorithm>
#include <cstdlib>

#include "backends/vulkan/runtime/interop.hpp"
#include "backends/vulkan/runtime/shared.hpp"
#include "backends/vulkan/runtime/stream.hpp"

namespace nb::vulkan {
namespace {

constexpr size_t kMaxDevices = 1024;  // counts released ones too
constexpr size_t kStagingBytes = size_t{16} << 20;

// A driver's threads and queues do not survive a fork, and a child that uses them hangs. Any lock may be
// held there too, so this is tested before one is taken.
bool forked = false;
constexpr const char* kForked =
    "this process was forked after Vulkan was started; use spawn, or fork earlier";

void expect_unforked() {
  if (forked) fail(NB_UNSUPPORTED, "vulkan: {}", kForked);
}

// A device, with what serves copies and the calls that name no stream.
struct OpenDevice {
  OpenDevice(const Adapter& adapter, const Device& description) : gpu(adapter, description) {}

  // Runs `work` on the device's own stream and waits. One that fails leaves nothing behind.
  void run(const std::function<void(CommandStream&)>& work) {
    const std::scoped_lock lock(mutex);
    auto taken = stream ? std::move(stream) : std::make_unique<CommandStream>(gpu);
    work(*taken);
    taken->wait();
    stream = std::move(taken);
  }

  // Calls `move` with each piece of a copy that fits in host-visible memory.
  void stage(size_t bytes, const std::function<void(CommandStream&, size_t offset, size_t bytes)>& move) {
    run([&](CommandStream& commands) {
      if (!staging) staging = Shared<Allocation>::make(gpu, kStagingBytes, Allocation::Place::host);
      for (size_t done = 0; done < bytes; done += kStagingBytes) {
        move(commands, done, std::min(kStagingBytes, bytes - done));
      }
    });
  }

  Gpu gpu;
  std::mutex mutex;
  std::shared_ptr<Allocation> staging;
  std::unique_ptr<CommandStream> stream;
};

class VulkanRuntime final : public InteropRuntime {
 public:
  VulkanRuntime() { descriptions_.reserve(kMaxDevices); }

  std::span<const Device> devices() override {
    if (forked) return {};
    const std::scoped_lock lock(mutex_);
    search();
    return descriptions_;
  }

  std::string absence() override {
    if (forked) return kForked;
    const std::scoped_lock lock(mutex_);
    search();
    return absence_;
  }

  OpenDevice& open(int index) {
    expect_unforked();
    const std::scoped_lock lock(mutex_);
    Slot& slot = slots_.at(index);
    if (slot.released) fail(NB_INVALID_VALUE, "vulkan: device {} has been released", index);
    if (!slot.open) {
      slot.open = guarded([&] { return std::make_unique<OpenDevice>(slot.adapter, descriptions_[index]); });
      std::atexit([] { instance().quiesce(); });  // now, so that it runs before the driver's own
    }
    return *slot.open;
  }

  Buffer allocate(const Device& device, int64_t bytes) override {
    return guarded(
        [&] { return Shared<Allocation>::make(open(device.index).gpu, bytes, Allocation::Place::device); });
  }

  void upload(const Device& device, Memory to, std::span<const std::byte> from) override {
    OpenDevice& owner = open(device.index);
    guarded([&] {
      owner.stage(from.size(), [&](CommandStream& commands, size_t offset, size_t bytes) {
        commands.address(to, from.size());  // refuses an overrun before any piece is written
        owner.staging->write(from.subspan(offset, bytes));
        commands.copy(to + offset, {owner.staging.get()}, bytes);
        commands.wait();
      });
    });
  }

  void download(const Device& device, std::span<std::byte> to, Memory from) override {
    OpenDevice& owner = open(device.index);
    guarded([&] {
      owner.stage(to.size(), [&](CommandStream& commands, size_t offset, size_t bytes) {
        commands.copy({owner.staging.get()}, from + offset, bytes);
        commands.wait();
        owner.staging->read(to.subspan(offset, bytes));
      });
    });
  }

  Stream make_stream(const Device& device) override { return wrap_commands(device, nullptr); }

  void copy(const Device& device, void* stream, Memory to, Memory from, int64_t bytes) override {
    put(device.index, stream, [&](CommandStream& commands) { commands.copy(to, from, bytes); });
  }

  void wait(const Device& device, void* stream) override {
    if (stream != nullptr) guarded([&] { stream_on(device.index, stream).wait(); });
  }

  Replay record(const Device& device, void* stream, std::function<void()> work) override {
    return guarded([&] { return stream_on(device.index, stream).record(work); });
  }

  const Device& adopt(const nb_vulkan_device_info& info) override {
    expect_unforked();
    const std::scoped_lock lock(mutex_);
    search();
    return guarded([&]() -> const Device& { return add(adopt_adapter(info)); });
  }

  void release(const Device& device) override {
    const std::scoped_lock lock(mutex_);
    Slot& slot = slots_.at(device.index);
    if (!slot.adapter.adopted_device || slot.released) {
      fail(NB_INVALID_VALUE, "vulkan: device {} is not an adopted device", device.index);
    }
    slot.released = true;
    if (!driver_gone) slot.open.reset();
  }

  Buffer wrap_buffer(const Device& device, VkBuffer buffer, int64_t bytes) override {
    return guarded(
        [&] { return Shared<Allocation>::make(open(device.index).gpu, vk::Buffer{buffer}, bytes); });
  }

  Stream wrap_commands(const Device& device, VkCommandBuffer commands) override {
    return guarded(
        [&] { return Shared<CommandStream>::make(open(device.index).gpu, vk::CommandBuffer{commands}); });
  }

  void put(int device, void* stream, const std::function<void(CommandStream&)>& call) {
    guarded([&] {
      if (stream == nullptr) return open(device).run(call);
      CommandStream& commands = stream_on(device, stream);
      call(commands);
      commands.end_call();
    });
  }

  // Never destroyed: buffers may outlive every static object.
  static VulkanRuntime& instance() {
    static auto* const runtime = new VulkanRuntime;
    return *runtime;
  }

 private:
  struct Slot {
    Adapter adapter;
    std::unique_ptr<OpenDevice> open;
    bool released = false;
  };

  static CommandStream& stream_on(int device, void* stream) {
    expect_unforked();
    const auto commands = Shared<CommandStream>::find(stream);
    if (!commands) fail(NB_INVALID_VALUE, "vulkan: stream is {}; expected a live nb_vulkan_stream", stream);
    const int index = commands->gpu().description.index;
    if (index != device) {
      fail(NB_INVALID_VALUE, "vulkan: stream is on device {}, expected the tensors' device {}", index,
           device);
    }
    return *commands;
  }

  void search() {
    if (std::exchange(searched_, true)) return;
    try {
      guarded([&] {
        for (const Adapter& adapter : find_adapters()) add(adapter);
      });
    } catch (const Error& error) {
      absence_ = error.what();
    }
  }

  const Device& add(const Adapter& adapter) {
    if (slots_.size() == kMaxDevices) {
      fail(NB_UNSUPPORTED, "vulkan: a process can use at most {} devices in its life", kMaxDevices);
    }
    if (slots_.empty()) pthread_atfork(nullptr, nullptr, [] { driver_gone = forked = true; });
    descriptions_.push_back(describe(adapter, static_cast<int>(slots_.size())));
    slots_.push_back({adapter});
    return descriptions_.back();
  }

  // Work that is still running would outlive its driver. An adopted queue is the application's.
  void quiesce() {
    if (driver_gone.exchange(true)) return;
    const std::scoped_lock lock(mutex_);
    for (const Slot& slot : slots_) {
      if (slot.open && !slot.adapter.adopted_device) slot.open->gpu.wait_idle();
    }
  }

  std::mutex mutex_;
  bool searched_ = false;
  std::string absence_;
  std::vector<Device> descriptions_;  // never reallocated: callers keep references
  std::deque<Slot> slots_;
};

}  // namespace

InteropRuntime& runtime() { return VulkanRuntime::instance(); }

const Pipeline& compile(const Device& device, const Program& program) {
  Gpu& gpu = VulkanRuntime::instance().open(device.index).gpu;
  return guarded([&]() -> const Pipeline& { return gpu.compile(program); });
}

void enqueue(int device, const Context& context, const std::function<void(Commands&)>& call) {
  VulkanRuntime::instance().put(device, context.stream, call);
}

}  // namespace nb::vulkan
