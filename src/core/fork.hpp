// Keeping fork() from copying a lock, or a static's initialization, that another thread is in the midst of.
// The child has no such thread, and would wait for it for ever.
#pragma once

#include <mutex>

namespace nb {

// A fork waits until no thread holds one of these. They may nest. Never call a user's code under one.
class ForkDelay {
 public:
  ForkDelay();
  ~ForkDelay();
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;
};

// Holds a mutex that a forked child may use too.
class Lock {
 public:
  explicit Lock(std::mutex& mutex) : lock_(mutex) {}

 private:
  ForkDelay delay_;
  std::scoped_lock<std::mutex> lock_;
};

// Whether this process was forked since the library was loaded.
bool is_forked_child();

}  // namespace nb
