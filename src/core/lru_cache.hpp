// A bounded, thread-safe cache that drops the value used least recently.
#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "core/fork.hpp"

namespace nb {

template <class Key, class Value, class Hash = std::hash<Key>>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // The value for `key`, from `build()` if it is not here. Threads that want the same key wait for
  // one build; other keys are served meanwhile. If `build` throws, the next caller tries again. The
  // result stays valid after eviction, and a hit allocates nothing.
  template <class Build>
  std::shared_ptr<const Value> get(const Key& key, const Build& build) {
    const std::shared_ptr<Slot> slot = slot_for(key);
    const Lock lock(slot->mutex);
    if (!slot->value) slot->value.emplace(build());
    return {slot, &*slot->value};
  }

  size_t size() const {
    const Lock lock(mutex_);
    return index_.size();
  }

 private:
  struct Slot {
    std::mutex mutex;
    std::optional<Value> value;
  };
  using Entries = std::list<std::pair<Key, std::shared_ptr<Slot>>>;

  std::shared_ptr<Slot> slot_for(const Key& key) {
    Entries retired;  // destroyed after the lock is released
    const Lock lock(mutex_);
    if (const auto found = index_.find(key); found != index_.end()) {
      recent_.splice(recent_.begin(), recent_, found->second);
      return found->second->second;
    }
    Entries added{{key, std::make_shared<Slot>()}};
    index_.emplace(key, added.begin());
    recent_.splice(recent_.begin(), added);
    std::shared_ptr<Slot> slot = recent_.front().second;
    if (index_.size() > capacity_) {
      index_.erase(recent_.back().first);
      retired.splice(retired.begin(), recent_, std::prev(recent_.end()));
    }
    return slot;
  }

  const size_t capacity_;
  mutable std::mutex mutex_;
  Entries recent_;  // the latest first
  std::unordered_map<Key, typename Entries::iterator, Hash> index_;
};

}  // namespace nb
