// What each kind of device offers besides kernels: memory, streams and a clock.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "core/device.hpp"
#include "core/tensor.hpp"

namespace nb {

// Owning handles: `Memory{buffer.get()}` addresses a buffer, and `stream.get()` goes in a Context.
using Buffer = std::shared_ptr<void>;
using Stream = std::shared_ptr<void>;

// Runs recorded work once, waits for it, and returns the seconds that it took.
using Replay = std::function<double()>;

class Runtime {
 public:
  virtual ~Runtime() = default;

  // Found on first use and kept for the life of the process; empty without a driver.
  virtual std::span<const Device> devices() = 0;

  // Aligned to 256 bytes.
  virtual Buffer allocate(const Device& device, int64_t bytes) = 0;

  // Both return when the copy is done. Wait for streams that use the memory first.
  virtual void upload(const Device& device, Memory to, std::span<const std::byte> from) = 0;
  virtual void download(const Device& device, std::span<std::byte> to, Memory from) = 0;

  virtual Stream make_stream(const Device& device) = 0;
  virtual void copy(const Device& device, void* stream, Memory to, Memory from, int64_t bytes) = 0;
  virtual void wait(const Device& device, void* stream) = 0;

  // Records what `work` puts on the stream, so that replays leave host time out. `stream` and
  // everything that `work` refers to must outlive the result.
  virtual Replay record(const Device& device, void* stream, std::function<void()> work) = 0;
};

}  // namespace nb
