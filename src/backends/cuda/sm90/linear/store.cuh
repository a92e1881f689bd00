// A warp's way to the output: chunks of 16 rows by 64 columns go through its own swizzled buffers and the TMA
// unit. Warps never wait for each other.
#pragma once

#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/sm90/linear/block.cuh"
#include "backends/cuda/tile/element.cuh"
#include "backends/cuda/tile/swizzle.hpp"

namespace nb::gpu::linear {

constexpr int kChunks = kMaxWidth / kChunk;
constexpr int kValues = kChunk / 2;  // of a chunk, per thread, in the order of wgmma's sums

using Sums = float[kChunks][kValues];
using Packed = uint32_t[kChunks][kValues / 2];

// Read afresh, or the addresses that follow from it would be hoisted out of loops, into registers.
__device__ inline int fresh_lane() {
  int lane = 0;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane & 31;
}

// Where a warp's chunks go. They come in two pairs: side by side, or in a tall tile one over the other.
struct Places {
  int first_row;
  int first_column;
  int pair_rows;  // from one pair to the other
  int pair_columns;
  uint32_t present;  // a bit for each chunk; it may still lie past the output's edges

  __device__ int row(int chunk) const { return first_row + chunk / 2 * pair_rows; }
  __device__ int column(int chunk) const {
    return first_column + chunk / 2 * pair_columns + chunk % 2 * kChunk;
  }
  __device__ bool has(int chunk) const { return (present >> chunk & 1) != 0; }
};

class Storer {
 public:
  __device__ Storer(const Block& block, int warp)
      : params_(block.params), buffers_(block.store_buffers(warp)) {}

  // Starts a tile. All of the last one has been sent.
  __device__ void aim(const Places& places) {
    places_ = places;
    due_ = 0;
    next_ = 0;
  }

  template <class T>
  __device__ void hold(const Sums& values) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int pair = 0; pair < kValues / 2; ++pair) {
        held_[chunk][pair] = tile::pack2<T>(values[chunk][2 * pair], values[chunk][2 * pair + 1]);
      }
    }
  }

  // Ends the life of the registers, which the compiler cannot tell from `due_`.
  __device__ void hold_nothing() {
#pragma unroll
    for (auto& chunk : held_) {
#pragma unroll
      for (uint32_t& pair : chunk) pair = 0;
    }
  }

  __device__ void send_now() const {
    send_pair<0>();
    if (places_.has(2)) send_pair<2>();
  }

  // The chunks leave one by one between the next tile's steps. All at once, they would keep the TMA unit from
  // its loads.
  __device__ void send_later() { due_ = 1; }
  __device__ void after_step(int step) {
    if (step != due_) return;
    const int lane = fresh_lane();
    acquire<1>();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (next_ == chunk) write(held_[chunk], chunk % 2, lane);
    }
    if (publish()) {
      if (places_.has(next_)) store(next_ % 2, places_.row(next_), places_.column(next_));
      ptx::commit_stores();
    }
    due_ = ++next_ < kChunks ? due_ + params_.store_steps : 0;
  }

  // One chunk fills two buffers.
  __device__ void send_f32(const Sums& values) const {
    const int lane = fresh_lane();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (!places_.has(chunk)) continue;
      acquire();
#pragma unroll
      for (int index = 0; index < kValues; index += 2) {
        const uint32_t offset =
            tile::swizzled<128>(lane / 4, index / 4 % 4 * 32 + lane % 4 * 8) + index % 4 * 4 * 128;
        *reinterpret_cast<float2*>(buffer(index / (kValues / 2)) + offset) = {values[chunk][index],
                                                                              values[chunk][index + 1]};
      }
      if (!publish()) continue;
      store(0, places_.row(chunk), places_.column(chunk));
      store(1, places_.row(chunk), places_.column(chunk) + kChunk / 2);
      ptx::commit_stores();
    }
  }

  // Reorders a 16-bit chunk from whole rows, four to a load, into the order of the sums.
  __device__ void reorder(uint4 (&chunk)[4], int index, int lane) const {
    __syncwarp();
#pragma unroll
    for (int load = 0; load < 4; ++load) {
      *reinterpret_cast<uint4*>(buffer(index) + tile::swizzled<128>(load % 2 * 4 + lane / 8, lane % 8 * 16) +
                                load / 2 * 8 * 128) = chunk[load];
    }
    __syncwarp();
#pragma unroll
    for (int part = 0; part < 4; ++part) chunk[part] = ptx::load_matrices(matrix_address(index, part, lane));
  }

  // Waits until all but the latest `Pending` sends have left their buffers. Shared memory must outlive them.
  template <int Pending = 0>
  __device__ static void acquire() {
    ptx::wait_for_store_reads<Pending>();
    __syncwarp();
  }

 private:
  template <int First>
  __device__ void send_pair() const {
    const int lane = fresh_lane();
    acquire();
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      if (places_.has(First + index)) write(held_[First + index], index, lane);
    }
    if (!publish()) return;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      if (places_.has(First + index)) store(index, places_.row(First + index), places_.column(First + index));
    }
    ptx::commit_stores();
  }

  __device__ void write(const uint32_t (&pairs)[kValues / 2], int index, int lane) const {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const uint32_t* four = pairs + 4 * part;
      ptx::store_matrices(matrix_address(index, part, lane), {four[0], four[1], four[2], four[3]});
    }
  }

  // True in the one lane that may then store the buffers.
  __device__ static bool publish() {
    ptx::fence_async_shared();
    __syncwarp();
    return ptx::elect_one();
  }

  __device__ void store(int index, int row, int column) const {
    ptx::tma_store(params_.output_map, {column, row}, buffer(index));
  }

  __device__ uint8_t* buffer(int index) const { return buffers_ + index * kStoreBytes; }

  // Of 16 columns; a buffer has four such parts.
  __device__ uint32_t matrix_address(int index, int part, int lane) const {
    return ptx::shared_address(buffer(index)) + (tile::swizzled<128>(lane % 16, lane / 16 * 16) ^ part * 32);
  }

  const GemmParams& params_;
  uint8_t* buffers_;
  Packed held_{};
  Places places_{};
  int due_ = 0;  // the step after which chunk `next_` leaves, or 0
  int next_ = 0;
};

}  // namespace nb::gpu::linear
