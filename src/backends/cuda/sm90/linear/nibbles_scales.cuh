// A block's scales and offsets, which it copies into shared memory at its start. A step needs only a few
// bytes from each row, and the main loop is spared all loads from global memory.
#pragma once

#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm90/linear/nibbles.hpp"
#include "backends/cuda/sm90/linear/swapped_scales.cuh"
#include "backends/cuda/tile/row_copy.cuh"

namespace nb::gpu::linear {

// A quad's rows of the table. Each is copied in aligned pieces, so it starts as far into its place as it does
// into its first piece. What lies past the end of a row becomes zero.
template <int Rows>
class QuadTable {
 public:
  enum Array : uint8_t { kScales, kOffsets };

  // `memory` is what `table` counts from, and `first_column` the block's.
  __device__ QuadTable(const QuadWeights<Rows>& weights, const ScaleTable& table, uint8_t* memory,
                       int warp_row, int first_column)
      : weights_(weights),
        table_(table),
        memory_(memory),
        first_place_(table.start + (warp_row + threadIdx.x % 32 / 4) * table.pitch),
        first_byte_(byte_of(first_column)) {
#pragma unroll
    for (const Array array : {kScales, kOffsets}) {
#pragma unroll
      for (int row = 0; row < Rows; ++row)
        origins_[array][row] = kept(place(array, row) + lead(array, row) - first_byte_);
    }
  }

  // Starts to copy the share of one of the teams whose warps have these rows, or only draws it into L2.
  __device__ __forceinline__ void fetch(int team, int teams, bool copies) const {
    for_each_piece(team, teams, [&](int to, const uint8_t* from, int bytes) {
      const uint32_t address = ptx::shared_address(memory_) + to;
      if (!copies) {
        ptx::prefetch_to_l2(from);
      } else if (table_.ends_within_piece && bytes % 16 != 0) {
        tile::copy_16_bytewise(address, reinterpret_cast<const std::byte*>(from), bytes);
      } else {
        ptx::copy_16_async(address, from, bytes);
      }
    });
    ptx::commit_copies();
  }

  __device__ bool has_offsets() const { return weights_.codes.offsets; }
  __device__ ScaleType type() const { return weights_.codes.format.scale; }
  // In a row of scales.
  __device__ int byte_of(int column) const { return (column >> weights_.codes.column_shift) * table_.size; }

  template <class Stored>
  __device__ uint32_t at(Array array, int row, int byte) const {
    return *reinterpret_cast<const Stored*>(memory_ + (origins_[array][row] + byte));
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_piece(int team, int teams, Visit visit) const {
#pragma unroll 1
    for (int piece = 16 * (4 * team + threadIdx.x % 4); piece < table_.pitch; piece += 64 * teams) {
#pragma unroll
      for (const Array array : {kScales, kOffsets}) {
        if (array == kOffsets && !has_offsets()) continue;
#pragma unroll
        for (int row = 0; row < Rows; ++row) {
          const int byte = first_byte_ - lead(array, row) + piece;
          const int bytes = min(max(weights_.codes.scale_pitch() - byte, 0), 16);
          visit(place(array, row) + piece, source(array, row) + (bytes > 0 ? byte : byte - piece), bytes);
        }
      }
    }
  }

  __device__ const uint8_t* source(Array array, int row) const {
    return static_cast<const uint8_t*>(array == kScales ? weights_.scales : weights_.offsets) +
           int64_t{weights_.start(row)} * table_.size;
  }
  __device__ int lead(Array array, int row) const {
    return static_cast<int>(reinterpret_cast<uintptr_t>(source(array, row) + first_byte_) % 16);
  }
  __device__ int place(Array array, int row) const {
    return first_place_ + 8 * row * table_.pitch + array * table_.array_bytes;
  }

  QuadWeights<Rows> weights_;
  const ScaleTable& table_;
  uint8_t* memory_;
  int first_place_;
  int first_byte_;
  int origins_[2][Rows];  // where each row would start if the table had all of it
};

}  // namespace nb::gpu::linear
