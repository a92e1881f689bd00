#include "backends/cuda/runtime/status.hpp"

#include "core/error.hpp"

namespace nb::gpu {

void check(cudaError_t status, std::string_view what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // a recoverable error must not be reported again by the next call
  fail(status == cudaErrorMemoryAllocation ? NB_OUT_OF_MEMORY : NB_DEVICE_ERROR, "cuda: {}: {}", what,
       cudaGetErrorString(status));
}

DeviceScope::DeviceScope(int device) : device_(device) {
  check(cudaGetDevice(&previous_), "reading the current device");
  // Even when it is the same device: a new thread has no context yet, and driver calls need one.
  check(cudaSetDevice(device), "selecting the device");
}

DeviceScope::~DeviceScope() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

}  // namespace nb::gpu
