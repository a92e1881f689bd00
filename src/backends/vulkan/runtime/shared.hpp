// Buffers and streams, which callers name by their addresses and may keep to the end of the process.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace nb::vulkan {

// Set at exit, before drivers and layers shut down, and in a forked child, whose driver is its parent's.
// Objects that die later must not call the driver.
inline std::atomic<bool> driver_gone = false;

template <class T>
class Shared {
 public:
  template <class... Arguments>
  static std::shared_ptr<T> make(Arguments&&... arguments) {
    std::shared_ptr<T> object(new T(std::forward<Arguments>(arguments)...), destroy);
    const std::scoped_lock lock(instance().mutex_);
    instance().alive_[object.get()] = object;
    return object;
  }

  // Null unless `make` gave this address, and the object is alive.
  static std::shared_ptr<T> find(const void* handle) {
    const std::scoped_lock lock(instance().mutex_);
    const auto entry = instance().alive_.find(handle);
    return entry == instance().alive_.end() ? nullptr : entry->second.lock();
  }

 private:
  static Shared& instance() {
    static auto* const shared = new Shared;  // never destroyed: objects may outlive every static one
    return *shared;
  }

  static void destroy(T* object) {
    if (driver_gone) return;
    const std::unique_ptr<T> owned(object);
    const std::scoped_lock lock(instance().mutex_);  // released first, since a stream's destructor waits
    instance().alive_.erase(object);
  }

  std::mutex mutex_;
  std::unordered_map<const void*, std::weak_ptr<T>> alive_;
};

}  // namespace nb::vulkan
