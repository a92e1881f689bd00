// From a warp's sums to global memory, 16 rows by 64 columns at a time: factors, bias, activation,
// residual, then a swizzled buffer and a TMA store. Warps never wait for each other.
#pragma once

#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/sm90/linear/main_loop.cuh"
#include "backends/cuda/tile/activation.cuh"
#include "backends/cuda/tile/element.cuh"
#include "backends/cuda/tile/swizzle.hpp"

namespace nb::gpu::linear {

// By `Threads` producer threads: stages the terms of this turn's tile, and draws its residual into L2.
template <int Threads>
__device__ inline void stage_terms(const Block& block, int turn, int thread) {
  constexpr int kColumns = ceil_div(kMaxWidth, Threads);
  constexpr int kRows = ceil_div(kMaxRows, Threads);
  const Output& output = block.params.output;
  const Tile tile = block.tile(turn);
  float2 columns[kColumns];
  float rows[kRows];
#pragma unroll
  for (int index = 0; index < kColumns; ++index) {
    const int column = min(tile.column + thread + index * Threads, output.columns - 1);
    columns[index] = {output.column_factors[column],
                      output.bias ? tile::load_float(output.bias, output.bias_dtype, column) : 0.0F};
  }
#pragma unroll
  for (int index = 0; index < kRows; ++index) {
    rows[index] = output.row_factors[min(tile.row + thread + index * Threads, output.rows - 1)];
  }

  block.header().terms_used.wait((turn + 1) % 2);
  Terms& terms = block.header().terms;
#pragma unroll
  for (int index = 0; index < kColumns; ++index) {
    if (thread + index * Threads < kMaxWidth) terms.columns[thread + index * Threads] = columns[index];
  }
#pragma unroll
  for (int index = 0; index < kRows; ++index) {
    if (thread + index * Threads < kMaxRows) terms.rows[thread + index * Threads] = rows[index];
  }
  block.header().terms_staged[turn % 2].arrive();

  const int size = size_of(output.dtype);
  const int bytes = min(tile.width, output.columns - tile.column) * size;
  if (!output.residual || bytes <= 0) return;
  for (int row = tile.row + thread; row < min(tile.row + block.params.schedule.rows, output.rows);
       row += Threads) {
    ptx::bulk_prefetch(
        static_cast<const uint8_t*>(output.residual) + (row * output.residual_stride + tile.column) * size,
        bytes);
  }
}

// A chunk's values are in the order of wgmma's sums. Plain outputs take straight-line code, since the
// tensor cores may be waiting. The rest loop over chunks, so that the activations are compiled once.
class Storer {
 public:
  __device__ explicit Storer(const Reader& reader) : reader_(reader), output_(reader.block.params.output) {}

  __device__ void store(float (&sums)[kSums], const Tile& tile, bool tall) {
    find_lane();
    const Work work{tile, reader_.block.header().terms, tall};
    const bool partial = reader_.block.params.partials.data != nullptr;
    if (!partial &&
        (output_.activation != Epilogue::none || output_.residual || output_.dtype == DType::f32)) {
      return store_any(sums, work);
    }
    if (partial) {
      store_partials(sums, work);
    } else if (output_.dtype == DType::bf16) {
      store_plain<tile::bf16>(sums, work);
    } else {
      store_plain<tile::f16>(sums, work);
    }
    release_terms();
  }

  // Shared memory must outlive the stores that read it.
  __device__ static void drain() { ptx::wait_for_store_reads(); }

 private:
  static constexpr int kValues = kChunk / 2;  // per thread
  static constexpr int kChunks = kSums / kValues;

  struct Work {
    const Tile& tile;
    const Terms& terms;
    bool tall;
  };
  struct Place {
    int down;  // from the tile's corner
    int across;
    int row;  // the warp's first
    int column;
    bool present;
  };

  // Read afresh, or the addresses that follow from it would be hoisted out of loops, into registers.
  __device__ void find_lane() {
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane_));
    lane_ &= 31;
  }

  __device__ void release_terms() const {
    __syncwarp();
    if (lane_ == 0) reader_.block.header().terms_used.arrive();
  }

  __device__ Place place_of(const Work& work, int chunk) const {
    const int down = work.tall ? chunk / 2 * kGroupRows : 0;
    const int across = (work.tall ? chunk % 2 : chunk) * kChunk;
    const int row = work.tile.row + down + reader_.first_row + reader_.warp % 4 * kWarpRows;
    const int column = work.tile.column + across;
    return {down, across, row, column,
            across < work.tile.width && row < output_.rows && column < output_.columns};
  }

  // The factor and bias of both columns of this thread's pair `index`.
  __device__ float4 column_terms(const Work& work, const Place& place, int index) const {
    return reinterpret_cast<const float4*>(work.terms.columns + place.across)[4 * index + lane_ % 4];
  }

  // Sums go out as they lie in registers, which needs no staging.
  __device__ void store_partials(const float (&sums)[kSums], const Work& work) const {
    const Partials& partials = reader_.block.params.partials;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Place place = place_of(work, chunk);
      if (!place.present) continue;
      float4* to = partials.patch(work.tile.split, place.row / kWarpRows, place.column / kChunk) + lane_;
#pragma unroll
      for (int index = 0; index < kValues / 4; ++index) {
        const float* from = sums + chunk * kValues + 4 * index;
        to[32 * index] = {from[0], from[1], from[2], from[3]};
      }
    }
  }

  template <class T>
  __device__ void store_plain(const float (&sums)[kSums], const Work& work) {
#pragma unroll
    for (int first = 0; first < kChunks; first += 2) {
      const Place places[2] = {place_of(work, first), place_of(work, first + 1)};
      if (!places[0].present) continue;
      uint32_t packed[2][kValues / 2];
#pragma unroll
      for (int index = 0; index < kValues; ++index) {
        const int chunk = index / (kValues / 2);
        const float4 terms = column_terms(work, places[chunk], index % (kValues / 2) / 2);
        const float* pair = sums + first * kValues + 2 * index;
        packed[chunk][index % (kValues / 2)] =
            tile::pack2<T>(pair[0] * terms.x + terms.y, pair[1] * terms.z + terms.w);
      }
      ptx::pin(packed[0]);
      ptx::pin(packed[1]);
      ptx::wait_for_store_reads();
      __syncwarp();
      write_matrices(buffer(0), packed[0]);
      write_matrices(buffer(1), packed[1]);
      if (publish()) {
        send(0, places[0].row, places[0].column);
        if (places[1].present) send(1, places[1].row, places[1].column);
        ptx::commit_stores();
      }
    }
  }

  __device__ void store_any(float (&sums)[kSums], const Work& work) {
#pragma unroll
    for (int index = 0; index < kSums; index += 2) {
      const float4 terms = column_terms(work, place_of(work, index / kValues), index % kValues / 4);
      sums[index] = sums[index] * terms.x + terms.y;
      sums[index + 1] = sums[index + 1] * terms.z + terms.w;
    }
    // The other team's terms can now be staged, unless this one's still mark elements to leave.
    const bool defers = output_.residual && output_.defers;
    if (!defers) release_terms();
    const bool halves = output_.dtype != DType::f32;
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Place place = place_of(work, chunk);
      if (!place.present) continue;
      find_lane();
      float values[kValues];
      take<0>(values, sums, chunk);
      if (output_.activation != Epilogue::none) activate(values);
      if (defers) clear_deferred(values, work, place);
      if (!halves) {
        store_f32(part<kValues / 2>(values, 0), place.row, place.column);
        store_f32(part<kValues / 2>(values, kValues / 2), place.row, place.column + kChunk / 2);
        continue;
      }
      uint4 residual[4] = {};
      if (output_.residual) fetch_residual(residual, place);
      acquire_next();
      uint32_t packed[kValues / 2] = {};
      if (output_.residual) rearrange_residual(residual, packed);
      if (output_.dtype == DType::bf16) {
        add_and_pack<tile::bf16>(values, packed);
      } else {
        add_and_pack<tile::f16>(values, packed);
      }
      write_matrices(buffer(current_), packed);
      send_current(place.row, place.column);
    }
    if (defers) release_terms();
  }

  // Registers cannot be indexed, so each chunk has a branch. The barrier to the compiler keeps it one.
  template <int Chunk>
  __device__ static void take(float (&values)[kValues], const float (&sums)[kSums], int chunk) {
    if constexpr (Chunk + 1 < kChunks) {
      if (chunk != Chunk) return take<Chunk + 1>(values, sums, chunk);
    }
#pragma unroll
    for (int index = 0; index < kValues; ++index) values[index] = sums[Chunk * kValues + index];
    ptx::pin(values);
  }

  template <Epilogue Kind>
  __device__ void activate_if(float (&values)[kValues]) const {
    if (output_.activation != Kind) return;
#pragma unroll
    for (float& value : values) value = tile::activate(Kind, value);
  }
  __device__ void activate(float (&values)[kValues]) const {
    activate_if<Epilogue::gelu>(values);
    activate_if<Epilogue::gelu_tanh>(values);
    activate_if<Epilogue::silu>(values);
    activate_if<Epilogue::relu>(values);
  }

  __device__ void clear_deferred(float (&values)[kValues], const Work& work, const Place& place) const {
    const float* rows = work.terms.rows + place.down + reader_.thread_row();
#pragma unroll
    for (int index = 0; index < kValues; ++index) {
      const float4 terms = column_terms(work, place, index / 4);
      if (isnan(rows[index / 2 % 2 * 8]) || isnan(index % 2 ? terms.z : terms.x)) values[index] = 0;
    }
  }

  // A 16-bit residual is loaded in whole rows, and reordered through the store buffer.
  __device__ void fetch_residual(uint4 (&rows)[4], const Place& place) const {
    const int column = place.column + lane_ % 8 * 8;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int row = place.row + 4 * index + lane_ / 8;
      const auto* from =
          static_cast<const uint16_t*>(output_.residual) + row * output_.residual_stride + column;
      rows[index] = row < output_.rows && column < output_.columns
                        ? __ldcg(reinterpret_cast<const uint4*>(from))
                        : uint4{};
    }
  }
  __device__ void rearrange_residual(const uint4 (&rows)[4], uint32_t (&packed)[kValues / 2]) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      *reinterpret_cast<uint4*>(buffer(current_) +
                                tile::swizzled<128>(4 * index + lane_ / 8, lane_ % 8 * 16)) = rows[index];
    }
    __syncwarp();
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      reinterpret_cast<uint4&>(packed[4 * index]) =
          ptx::load_matrices(matrix_address(buffer(current_), index));
    }
    __syncwarp();
  }

  template <class T>
  __device__ static void add_and_pack(const float (&values)[kValues], uint32_t (&packed)[kValues / 2]) {
#pragma unroll
    for (int index = 0; index < kValues / 2; ++index) {
      const float2 residual = tile::unpack2<T>(packed[index]);
      packed[index] = tile::pack2<T>(values[2 * index] + residual.x, values[2 * index + 1] + residual.y);
    }
  }

  // Half a chunk fills a buffer.
  __device__ void store_f32(const float (&values)[kValues / 2], int first_row, int first_column) {
    acquire_next();
#pragma unroll
    for (int index = 0; index < kValues / 2; index += 2) {
      const int down = lane_ / 4 + index % 4 * 4;
      const int across = index / 4 * 8 + lane_ % 4 * 2;
      float2 residual{};
      if (output_.residual && first_row + down < output_.rows && first_column + across < output_.columns) {
        residual = static_cast<const float2*>(
            output_.residual)[((first_row + down) * output_.residual_stride + first_column + across) / 2];
      }
      *reinterpret_cast<float2*>(buffer(current_) + tile::swizzled<128>(down, 4 * across)) = {
          values[index] + residual.x, values[index + 1] + residual.y};
    }
    send_current(first_row, first_column);
  }

  __device__ uint8_t* buffer(int index) const {
    return reader_.block.store_buffers(reader_.warp) + index * kStoreBytes;
  }

  __device__ uint32_t matrix_address(const uint8_t* buffer, int index) const {
    return ptx::shared_address(buffer) + (tile::swizzled<128>(lane_ % 16, lane_ / 16 * 16) ^ 32 * index);
  }
  __device__ void write_matrices(const uint8_t* buffer, const uint32_t (&packed)[kValues / 2]) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      ptx::store_matrices(matrix_address(buffer, index), {packed[4 * index], packed[4 * index + 1],
                                                          packed[4 * index + 2], packed[4 * index + 3]});
    }
  }

  // Shows the warp's writes to the TMA unit, and picks the lane that sends them.
  __device__ static bool publish() {
    ptx::fence_async_shared();
    __syncwarp();
    return ptx::elect_one();
  }
  __device__ void send(int index, int row, int column) const {
    ptx::tma_store(reader_.block.params.output_map, {column, row}, buffer(index));
  }

  // The loop over chunks takes the two buffers in turn.
  __device__ void acquire_next() {
    current_ ^= 1;
    ptx::wait_for_store_reads<1>();
    __syncwarp();
  }
  __device__ void send_current(int row, int column) const {
    if (!publish()) return;
    send(current_, row, column);
    ptx::commit_stores();
  }

  const Reader& reader_;
  const Output& output_;
  int current_ = 0;
  int lane_ = 0;
};

}  // namespace nb::gpu::linear
