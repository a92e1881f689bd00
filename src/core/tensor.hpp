// Element types and borrowed views of memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "core/arithmetic.hpp"

namespace nb {

enum class DType : uint8_t { f32, f16, bf16, e4m3, u8, i8, i32, boolean, i64 };

std::string_view name(DType dtype);

NB_HOST_DEVICE constexpr int size_of(DType dtype) {
  if (dtype == DType::i64) return 8;
  if (dtype == DType::f32 || dtype == DType::i32) return 4;
  return dtype == DType::f16 || dtype == DType::bf16 ? 2 : 1;
}

constexpr bool is_float(DType dtype) {
  return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}

// A place in a device's memory: an address on the CPU and CUDA, a buffer on Vulkan.
struct Memory {
  void* handle = nullptr;
  int64_t offset = 0;  // bytes

  Memory operator+(int64_t bytes) const { return {handle, offset + bytes}; }

  // Only where the handle is an address.
  template <class T = std::byte>
  T* as() const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(handle) + offset);
  }
};

struct TensorView {
  static constexpr int kMaxRank = 4;
  static constexpr int64_t kMaxSize = int64_t{1} << 30;  // of one axis, so a size and its bucket fit an int

  Memory memory;
  DType dtype = DType::f32;
  int rank = 0;
  std::array<int64_t, kMaxRank> sizes{};
  std::array<int64_t, kMaxRank> strides{};  // elements, never negative; 0 broadcasts

  static TensorView dense(Memory memory, DType dtype, std::initializer_list<int64_t> sizes);

  template <class T = std::byte>
  T* data() const {
    return memory.as<T>();
  }
  int64_t pitch(int axis) const { return strides[axis] * size_of(dtype); }
  int64_t elements() const;
  std::span<const int64_t> shape() const { return {sizes.data(), static_cast<size_t>(rank)}; }
  bool contiguous() const;

  // From the first byte to just past the last; 0 if there are no elements.
  int64_t extent_bytes() const;

  // The largest power of two, up to 16, that divides the address and the pitch of every outer axis
  // longer than 1. The stride of an axis of length 1 may be anything.
  int alignment() const;
};

}  // namespace nb
