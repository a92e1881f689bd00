#include "core/error.hpp"

#include <cstdio>
#include <mutex>

#include "core/fork.hpp"

namespace nb {
namespace {

struct Listener {
  WarningHandler handler = nullptr;
  void* user = nullptr;
};

std::mutex listener_mutex;
Listener listener;

Listener current_listener() {
  const Lock lock(listener_mutex);
  return listener;
}

}  // namespace

void set_warning_handler(WarningHandler handler, void* user) {
  const Lock lock(listener_mutex);
  listener = {handler, user};
}

void warn(const std::string& message) {
  const auto [handler, user] = current_listener();
  if (handler) {
    handler(message.c_str(), user);
  } else {
    std::fprintf(stderr, "narrowbit: warning: %s\n", message.c_str());
  }
}

}  // namespace nb
