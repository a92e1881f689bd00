// What kernels know of a Vulkan device. It travels in Device::features, which keeps it plain data.
#pragma once

#include <cstdint>
#include <map>

#include "core/device.hpp"
#include "core/tensor.hpp"

namespace nb::vulkan {

struct MatrixShape {
  int m = 0;
  int n = 0;
  int k = 0;
};

struct Traits {
  bool software = false;
  bool integer_dot = false;
  int subgroup_size = 1;
  int max_threads = 128;
  int64_t max_texels = 65536;
  // Cooperative matrices by operand: f16 and bf16 add up in f32, i8 in i32.
  std::map<DType, MatrixShape> matrices;
};

void store(const Traits& traits, Device& device);
Traits traits_of(const Device& device);

}  // namespace nb::vulkan
