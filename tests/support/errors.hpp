// Checks on the errors and warnings that the library gives.
#pragma once

#include <gmock/gmock.h>

#include <mutex>
#include <string>
#include <vector>

#include "core/error.hpp"

namespace nb::test {

// The message of the Error that `body` throws; empty if it throws none.
template <class Body>
std::string error_of(const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

// Collects warnings while it lives.
class Warnings {
 public:
  Warnings() {
    set_warning_handler([](const char* message, void* self) { static_cast<Warnings*>(self)->add(message); },
                        this);
  }
  Warnings(const Warnings&) = delete;
  Warnings& operator=(const Warnings&) = delete;
  ~Warnings() { set_warning_handler(nullptr, nullptr); }

  std::vector<std::string> all() const {
    const std::lock_guard lock(mutex_);
    return messages_;
  }

 private:
  void add(const char* message) {
    const std::lock_guard lock(mutex_);
    messages_.emplace_back(message);
  }

  mutable std::mutex mutex_;
  std::vector<std::string> messages_;
};

}  // namespace nb::test
