// Where measurements run: one device, its runtime and a stream.
#pragma once

#include "core/error.hpp"
#include "core/runtime.hpp"

namespace nb::measure {

struct Site {
  Site(Runtime& owner, const Device& target)
      : runtime(owner), device(target), stream(owner.make_stream(target)) {}

  void wait() const { runtime.wait(device, stream.get()); }

  // False once a fault has left the device unusable.
  bool works() const {
    try {
      wait();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  Runtime& runtime;
  const Device& device;
  Stream stream;
};

}  // namespace nb::measure
