// CUDA errors as exceptions, and the current device as a scope.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

namespace nb::gpu {

void check(cudaError_t status, std::string_view what);

// Makes a device current on this thread, and puts the previous one back.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

}  // namespace nb::gpu
