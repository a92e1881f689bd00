// Copies rows from global to shared memory, 16 bytes per thread at a time.
#pragma once

#include <cstddef>

#include "backends/cuda/ptx/async_copy.cuh"

namespace nb::gpu::tile {

// Reads up to `bytes` from any address, and fills the rest of the word with zeros.
__device__ inline uint32_t load_word_bytewise(const std::byte* from, int bytes) {
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < bytes) word |= static_cast<uint32_t>(from[i]) << 8 * i;
  }
  return word;
}

__device__ inline uint4 load_16(const std::byte* from, int bytes, bool aligned) {
  if (aligned && bytes >= 16) return *reinterpret_cast<const uint4*>(from);
  return {load_word_bytewise(from, bytes), load_word_bytewise(from + 4, bytes - 4),
          load_word_bytewise(from + 8, bytes - 8), load_word_bytewise(from + 12, bytes - 12)};
}

// The slow way, for addresses that cp.async cannot take. Rolled up, so that it costs a main loop no
// registers.
__device__ inline void copy_16_bytewise(uint32_t to, const std::byte* from, int bytes) {
#pragma unroll 1
  for (int at = 0; at < 16; at += 4) {
    *static_cast<uint32_t*>(__cvta_shared_to_generic(to + at)) = load_word_bytewise(from + at, bytes - at);
  }
}

// Reads `bytes` (0 to 16) and fills the rest with zeros. Asynchronous if `aligned`, unless it is
// a row's partial end: memcheck counts a shortened cp.async as reading all 16 bytes.
__device__ inline void copy_16(uint32_t to, const std::byte* from, int bytes, bool aligned) {
  if (aligned && bytes % 16 == 0) {
    ptx::copy_16_async(to, from, bytes);
  } else {
    copy_16_bytewise(to, from, bytes);
  }
}

// Rows in global memory.
struct Rows {
  const std::byte* data;
  int64_t pitch;
  int count;
  int bytes;        // of each
  bool aligned;     // to 16 bytes
  int skipped = 0;  // the first so many become zeros too
};

// Fills rows of `RowBytes` that lie `Pitch` apart in shared memory, with zeros past the end of a short
// one. Each thread keeps to one column.
template <int RowBytes, int Pitch>
struct RowCopy {
  static constexpr int kChunks = RowBytes / 16;
  static_assert(32 % kChunks == 0);

  __device__ static int column() { return 16 * static_cast<int>(threadIdx.x % kChunks); }

  // How much of this thread's 16 bytes lies within a row of `row_bytes`.
  __device__ static int bytes_within(int row_bytes) { return min(max(row_bytes - column(), 0), 16); }

  // Each `Threads` of the block fill their own `Count` rows, with zeros if `from` ends sooner.
  template <int Threads, int Count>
  __device__ static void fill(uint32_t to, const Rows& from) {
    constexpr int kStep = Threads / kChunks;
    const auto first = static_cast<int>(threadIdx.x / Threads * Count + threadIdx.x % Threads / kChunks);
    const int bytes = bytes_within(from.bytes);
    const int left = from.count - first;
    const std::byte* at = from.data + first * from.pitch + column();
    to += first * Pitch + column();
    if (from.aligned && bytes == 16 && left > Count - kStep && from.skipped <= 0) {
#pragma unroll
      for (int row = 0; row < Count; row += kStep, at += kStep * from.pitch)
        ptx::copy_16_async(to + row * Pitch, at, 16);
    } else {
#pragma unroll 1
      for (int row = 0; row < Count; row += kStep, at += kStep * from.pitch) {
        copy_16(to + row * Pitch, at,
                row < left && (from.skipped <= 0 || first + row >= from.skipped) ? bytes : 0, from.aligned);
      }
    }
  }

  // For a block that copies one run of whole, aligned rows after another: where this thread starts, and
  // the copy of `Count` rows, which moves `at` on.
  __device__ static const std::byte* source(const std::byte* data, int64_t pitch) {
    return data + threadIdx.x / kChunks * pitch + column();
  }
  template <int Threads, int Count>
  __device__ static void stream(uint32_t to, const std::byte*& at, int64_t pitch) {
    constexpr int kStep = Threads / kChunks;
    to += threadIdx.x / kChunks * Pitch + column();
#pragma unroll
    for (int row = 0; row < Count; row += kStep, at += kStep * pitch)
      ptx::copy_16_async(to + row * Pitch, at, 16);
  }

  // The whole block fills `count` rows, with zeros if `from` ends sooner.
  __device__ static void fill(uint32_t to, const Rows& from, int count) {
    const auto step = static_cast<int>(blockDim.x / kChunks);
    const auto first = static_cast<int>(threadIdx.x / kChunks);
    const int bytes = bytes_within(from.bytes);
    const std::byte* at = from.data + first * from.pitch + column();
#pragma unroll 1
    for (int row = first; row < count; row += step, at += step * from.pitch) {
      copy_16(to + row * Pitch + column(), at, row < from.count ? bytes : 0, from.aligned);
    }
  }
};

}  // namespace nb::gpu::tile
