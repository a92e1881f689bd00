// A back end: a runtime, a layout for weights, and a list of kernels per operation.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "core/kernel.hpp"
#include "core/operations.hpp"
#include "core/runtime.hpp"

namespace nb {

// Converts weights between `plain` and one other layout, exactly, in host memory.
struct Packer {
  // Packed data and scales are u8 tensors of these shapes. Offsets are like scales; a tensor scale is left
  // out.
  struct Shapes {
    std::array<int64_t, 2> data;
    std::array<int64_t, 2> scales;
  };

  Layout layout;
  Shapes (*shapes)(const Format& format, int64_t rows, int64_t columns);
  void (*pack)(const MatrixView& plain, const MatrixView& packed, int threads);
  void (*unpack)(const MatrixView& packed, const MatrixView& plain, int threads);
};

struct Availability {
  bool usable = false;
  std::string detail;  // a version if usable, else the reason
};

template <class Op>
using KernelList = std::vector<const Kernel<Op>*>;

using KernelLists = Operations::Tuple<KernelList>;

// Kernels of any operations. Those of one operation keep their order.
template <class... Ops>
KernelLists list_kernels(const Kernel<Ops>&... kernels) {
  KernelLists lists;
  (std::get<KernelList<Ops>>(lists).push_back(&kernels), ...);
  return lists;
}

struct Backend {
  std::string_view name;
  DeviceKind device_kind = DeviceKind::cpu;
  // A vendor's kernel runs when it is named, when it won a tuning, or when none of ours fits.
  bool vendor = false;
  Availability (*availability)() = nullptr;  // may load libraries, so ask only when needed
  Runtime* runtime = nullptr;                // null in a back end that was left out of the build
  const Packer* packer = nullptr;            // null where kernels read plain weights only
  KernelLists lists;

  template <class Op>
  const KernelList<Op>& kernels() const {
    return std::get<KernelList<Op>>(lists);
  }
};

// Each is defined by its folder's backend.cpp or, if left out of the build, by a generated stand-in.
const Backend& cuda_backend();
const Backend& cudnn_backend();
const Backend& cublaslt_backend();
const Backend& vulkan_backend();
const Backend& cpu_backend();

}  // namespace nb
