// Launching kernels on the caller's stream.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <type_traits>

#include "backends/cuda/runtime/status.hpp"
#include "core/device.hpp"
#include "core/kernel.hpp"

namespace nb::gpu {

struct Launch {
  dim3 grid{1};
  dim3 block{1};
  size_t shared_bytes = 0;  // dynamic
  dim3 cluster{1};
  // Programmatic dependent launch, where the device has it: the kernel may start before the previous
  // one ends, and must call ptx::wait_for_previous_grid() before it touches global memory.
  bool overlap = false;
  // How much of an SM's memory should be shared and not L1, in percent of the most. An SM cannot change that
  // while it has a block, so blocks that are to run beside a kernel with much shared memory ask for all. By
  // default, an overlapping launch gets the share that the kernel before it had, however little L1 is left.
  int shared_percent = cudaSharedmemCarveoutDefault;
};

// A stream of the current device.
class Queue {
 public:
  Queue(const Device& device, void* stream) : device_(device), stream_(static_cast<cudaStream_t>(stream)) {}

  const Device& device() const { return device_; }
  cudaStream_t stream() const { return stream_; }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), const Launch& shape,
              const std::type_identity_t<Parameters>&... parameters) const {
    const void* addresses[] = {&parameters...};
    submit(reinterpret_cast<const void*>(kernel), shape, addresses);
  }

  // How many of the kernel's clusters the device runs at once.
  template <class... Parameters>
  int resident_clusters(void (*kernel)(Parameters...), const Launch& shape) const {
    return count_clusters(reinterpret_cast<const void*>(kernel), shape);
  }

 private:
  void submit(const void* kernel, const Launch& shape, const void** parameters) const;
  int count_clusters(const void* kernel, const Launch& shape) const;

  const Device& device_;
  cudaStream_t stream_;
};

// A plan whose `run` is called with its device current.
template <class Op>
class DevicePlan : public Plan<Op> {
 public:
  explicit DevicePlan(Device device) : device_(std::move(device)) {}

  void launch(const typename Op::Args& args, const Context& context) const final {
    const DeviceScope scope(device_.index);
    run(args, Queue(device_, context.stream), context.workspace);
  }

 protected:
  const Device& device() const { return device_; }
  virtual void run(const typename Op::Args& args, const Queue& queue, Memory workspace) const = 0;

 private:
  Device device_;
};

}  // namespace nb::gpu
