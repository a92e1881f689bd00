// The C entry points of narrowbit/vulkan.h.
#include <narrowbit/vulkan.h>

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>

#include "api/guard.hpp"
#include "backends/vulkan/runtime/interop.hpp"
#include "core/backend.hpp"
#include "core/error.hpp"

namespace nb::api {
namespace {

constexpr Label label(std::string_view argument) { return {"vulkan", argument}; }

vulkan::InteropRuntime& runtime() {
  const Backend& backend = vulkan_backend();
  if (backend.runtime == nullptr)
    fail(NB_UNSUPPORTED, "the vulkan back end is unavailable: {}", backend.availability().detail);
  return static_cast<vulkan::InteropRuntime&>(*backend.runtime);
}

std::span<const Device> devices() {
  const auto found = runtime().devices();
  if (found.empty()) fail(NB_UNSUPPORTED, "the vulkan back end is unavailable: {}", runtime().absence());
  return found;
}

const Device& device_at(int32_t index) {
  const auto all = devices();
  if (index < 0 || static_cast<size_t>(index) >= all.size()) {
    fail(NB_INVALID_VALUE, "vulkan: device is {}; expected 0 to {}", index, all.size() - 1);
  }
  return all[index];
}

// No buffer reaches the limit, so a size that is cut to it is refused later all the same.
int64_t signed_size(size_t bytes) { return std::min<size_t>(bytes, std::numeric_limits<int64_t>::max() / 2); }

// Owns the objects behind the handles of one kind that callers hold.
template <class Handle>
class Handles {
 public:
  // Never destroyed, since a static object's destructor may give a handle back.
  static Handles& instance() {
    static auto* const handles = new Handles;
    return *handles;
  }

  Handle add(const Device& device, std::shared_ptr<void> object) {
    const auto handle = static_cast<Handle>(object.get());
    const std::scoped_lock lock(mutex_);
    entries_[handle] = {&device, std::move(object)};
    return handle;
  }

  const Device& device_of(std::string_view argument, Handle handle) {
    const std::scoped_lock lock(mutex_);
    const auto entry = entries_.find(handle);
    if (entry == entries_.end()) fail(NB_INVALID_VALUE, "vulkan: {} is null or has been destroyed", argument);
    return *entry->second.device;
  }

  void remove(Handle handle) {
    std::unique_lock lock(mutex_);
    const auto removed = entries_.extract(handle);
    lock.unlock();  // a stream's destructor waits
  }

  size_t count_on(const Device& device) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::count(entries_, &device, [](const auto& entry) { return entry.second.device; });
  }

 private:
  struct Entry {
    const Device* device = nullptr;
    std::shared_ptr<void> object;
  };

  std::mutex mutex_;
  std::map<Handle, Entry> entries_;
};

auto& buffers() { return Handles<nb_vulkan_buffer>::instance(); }
auto& streams() { return Handles<nb_vulkan_stream>::instance(); }

void expect_set(std::string_view argument, bool set) {
  if (!set) fail_null(label(argument));
}

// Gives the caller a handle to the object that `make` creates on a device.
template <class Handle, class Make>
nb_status hand_out(int32_t index, std::string_view argument, Handle* handle, const Make& make) {
  return guard([&] {
    required(label(argument), handle) = nullptr;
    const Device& device = device_at(index);
    *handle = Handles<Handle>::instance().add(device, make(device));
  });
}

}  // namespace
}  // namespace nb::api

using namespace nb;
using namespace nb::api;

nb_status nb_vulkan_device_count(int32_t* count) {
  return guard([&] {
    required(label("count"), count) = 0;
    *count = static_cast<int32_t>(devices().size());
  });
}

nb_status nb_vulkan_buffer_create(int32_t device, size_t bytes, nb_vulkan_buffer* buffer) {
  return hand_out(device, "buffer", buffer,
                  [&](const Device& on) { return runtime().allocate(on, signed_size(bytes)); });
}

nb_status nb_vulkan_buffer_wrap(int32_t device, VkBuffer_T* handle, size_t bytes, nb_vulkan_buffer* buffer) {
  return hand_out(device, "buffer", buffer, [&](const Device& on) {
    expect_set("handle", handle != nullptr);
    return runtime().wrap_buffer(on, handle, signed_size(bytes));
  });
}

void nb_vulkan_buffer_destroy(nb_vulkan_buffer buffer) { buffers().remove(buffer); }

nb_status nb_vulkan_upload(nb_vulkan_buffer to, size_t offset, const void* from, size_t bytes) {
  return guard([&] {
    const Device& device = buffers().device_of("to", to);
    expect_set("from", from != nullptr || bytes == 0);
    runtime().upload(device, {to, signed_size(offset)},
                     std::span(static_cast<const std::byte*>(from), signed_size(bytes)));
  });
}

nb_status nb_vulkan_download(void* to, nb_vulkan_buffer from, size_t offset, size_t bytes) {
  return guard([&] {
    const Device& device = buffers().device_of("from", from);
    expect_set("to", to != nullptr || bytes == 0);
    runtime().download(device, std::span(static_cast<std::byte*>(to), signed_size(bytes)),
                       {from, signed_size(offset)});
  });
}

nb_status nb_vulkan_stream_create(int32_t device, nb_vulkan_stream* stream) {
  return hand_out(device, "stream", stream, [](const Device& on) { return runtime().make_stream(on); });
}

nb_status nb_vulkan_stream_wrap(int32_t device, VkCommandBuffer_T* commands, nb_vulkan_stream* stream) {
  return hand_out(device, "stream", stream, [&](const Device& on) {
    expect_set("commands", commands != nullptr);
    return runtime().wrap_commands(on, commands);
  });
}

nb_status nb_vulkan_stream_wait(nb_vulkan_stream stream) {
  return guard([&] { runtime().wait(streams().device_of("stream", stream), stream); });
}

void nb_vulkan_stream_destroy(nb_vulkan_stream stream) { streams().remove(stream); }

nb_status nb_vulkan_device_adopt(const nb_vulkan_device_info* info, int32_t* device) {
  return guard([&] {
    const nb_vulkan_device_info given = read_struct(label("info"), info);
    expect_set("device", device != nullptr);
    expect_set("info.get_instance_proc_addr", given.get_instance_proc_addr != nullptr);
    expect_set("info.instance", given.instance != nullptr);
    expect_set("info.physical_device", given.physical_device != nullptr);
    expect_set("info.device", given.device != nullptr);
    expect_set("info.create_info", given.create_info != nullptr);
    expect_set("info.queue", given.queue != nullptr);
    *device = runtime().adopt(given).index;
  });
}

nb_status nb_vulkan_device_release(int32_t device) {
  return guard([&] {
    const Device& released = device_at(device);
    if (const size_t live = buffers().count_on(released) + streams().count_on(released)) {
      fail(NB_INVALID_VALUE, "vulkan: device {} still has {} buffers and streams; expected none", device,
           live);
    }
    runtime().release(released);
  });
}
