// From a warp's sums to global memory, two chunks of 16 rows by 64 columns at a time: factors, bias,
// activation, gate or residual, then swizzled buffers and TMA stores. Warps never wait for each other.
#pragma once

#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/sm90/linear/main_loop.cuh"
#include "backends/cuda/tile/activation.cuh"
#include "backends/cuda/tile/element.cuh"
#include "backends/cuda/tile/swizzle.hpp"

namespace nb::gpu::linear {

// Values are in the order of wgmma's sums. One warp per scheduler runs this, beside the other team's
// products, so every instruction counts. It loops over halves, so that the activations are compiled once.
class Storer {
 public:
  __device__ explicit Storer(const Reader& reader) : reader_(reader), output_(reader.block.params.output) {}

  // With `holds`, a plain output's results stay in registers, until the next main loop has started.
  __device__ void store(float (&sums)[kSums], bool tall, bool holds) {
    const Terms& terms = reader_.block.header().terms;
    if (!reader_.block.params.plain) {
      const Tile tile{.row = ptx::uniform(terms.tile.row),
                      .column = ptx::uniform(terms.tile.column),
                      .width = ptx::uniform(terms.tile.width),
                      .split = terms.tile.split};
      store_any(sums, {tile, terms, tall});
      held_ = {};
      return;
    }
    held_.row = terms.tile.row + reader_.first_row + reader_.warp % 4 * kWarpRows;
    held_.column = terms.tile.column;
    held_.width = terms.tile.width;
    held_.tall = tall;
    find_lane();
    output_.dtype == DType::bf16 ? hold<tile::bf16>(sums, terms) : hold<tile::f16>(sums, terms);
    release_terms();
    if (holds) return;
    send_held<0>();
    send_held<1>();
    held_.width = 0;
  }

  template <int Index>
  __device__ void send_held() {
    const int across = held_.tall ? 0 : Index * 2 * kChunk;
    if (across >= held_.width) return;
    find_lane();
    write_matrices(held_.halves[Index]);
    send(held_.row + (held_.tall ? Index * kGroupRows : 0), held_.column + across, kChunk,
         across + kChunk < held_.width);
  }

  // Shared memory must outlive the stores that read it.
  __device__ static void drain() { ptx::wait_for_store_reads(); }

 private:
  static constexpr int kValues = kChunk / 2;  // of a chunk, per thread
  static constexpr int kHalf = 2 * kValues;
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
  using Places = Place[2];
  using Half = float[kHalf];
  using Residual = uint4[2][4];
  using Packed = uint32_t[kValues];

  struct Held {
    Packed halves[2];
    int row;  // the warp's first
    int column;
    int width;  // 0 where nothing is held
    bool tall;
  };

  // Tensor cores may be waiting for this, so it is one run of instructions.
  template <class T>
  __device__ void hold(const float (&sums)[kSums], const Terms& terms) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* columns =
          reinterpret_cast<const float4*>(terms.columns + (held_.tall ? 0 : half * 2 * kChunk)) + lane_ % 4;
#pragma unroll
      for (int pair = 0; pair < kValues; ++pair) {
        const float4 two = columns[pair / 2 * 4];
        const float* from = sums + half * kHalf + 2 * pair;
        held_.halves[half][pair] = tile::pack2<T>(from[0] * two.x + two.y, from[1] * two.z + two.w);
      }
      ptx::pin(held_.halves[half]);
    }
  }

  __device__ void store_any(float (&sums)[kSums], const Work& work) {
    find_lane();
    if (reader_.block.params.partials.data) {
      store_partials(sums, work);
      return release_terms();
    }
    // Terms mark the elements to leave, and are otherwise needed only for scaling.
    const bool defers = output_.residual && output_.defers;
    const bool narrow = output_.dtype != DType::f32;
    bool holds_terms = true;
    Half& values = part<kHalf>(sums, 0);
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const Places places = {place_of(work, 2 * half), place_of(work, 2 * half + 1)};
      if (!places[0].present) break;
      find_lane();
      Residual residual = {};
      if (narrow && output_.residual) fetch_residual(residual, places);
      if (half == 0) {
        scale(values, values, work, places);
      } else {
        scale(values, part<kHalf>(sums, kHalf), work, places);
        holds_terms = defers;
        if (!defers) release_terms();
      }
      if (output_.activation != Epilogue::none) activate(values);
      if (output_.gated) apply_gate(values);
      if (defers) clear_deferred(values, work, places);
      if (!narrow) {
        store_f32(values, places);
      } else if (output_.dtype == DType::bf16) {
        store_narrow<tile::bf16>(values, residual, places);
      } else {
        store_narrow<tile::f16>(values, residual, places);
      }
    }
    if (holds_terms) release_terms();
  }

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
    const int column = (work.tile.column + across) >> output_.gated;
    const bool up = output_.gated && chunk % 2 != 0;
    return {down, across, row, column,
            !up && across < work.tile.width && row < output_.rows && column < output_.columns};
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

  // The barrier to the compiler keeps the two halves' branches apart, since registers cannot be indexed.
  __device__ void scale(Half& values, const Half& sums, const Work& work, const Places& places) const {
#pragma unroll
    for (int index = 0; index < kHalf; index += 2) {
      const float4 terms = column_terms(work, places[index / kValues], index % kValues / 4);
      values[index] = sums[index] * terms.x + terms.y;
      values[index + 1] = sums[index + 1] * terms.z + terms.w;
    }
    ptx::pin(values);
  }

  // In a gated half, the second chunk is the first's multiplier.
  template <Epilogue Kind>
  __device__ void activate_if(Half& values) const {
    if (output_.activation != Kind) return;
#pragma unroll
    for (int index = 0; index < kValues; ++index) values[index] = tile::activate(Kind, values[index]);
    if (output_.gated) return;
#pragma unroll
    for (int index = kValues; index < kHalf; ++index) values[index] = tile::activate(Kind, values[index]);
  }
  __device__ static void apply_gate(Half& values) {
#pragma unroll
    for (int index = 0; index < kValues; ++index) values[index] *= values[kValues + index];
    ptx::pin(values);
  }
  __device__ void activate(Half& values) const {
    activate_if<Epilogue::gelu>(values);
    activate_if<Epilogue::gelu_tanh>(values);
    activate_if<Epilogue::silu>(values);
    activate_if<Epilogue::relu>(values);
  }

  __device__ void clear_deferred(Half& values, const Work& work, const Places& places) const {
    const float* rows = work.terms.rows + places[0].down + reader_.thread_row();
    const float row_factors[2] = {rows[0], rows[8]};
#pragma unroll
    for (int index = 0; index < kHalf; ++index) {
      const float4 terms = column_terms(work, places[index / kValues], index % kValues / 4);
      values[index] =
          isnan(row_factors[index / 2 % 2]) | isnan(index % 2 ? terms.z : terms.x) ? 0 : values[index];
    }
  }

  // A 16-bit residual is loaded in whole rows, and reordered through the store buffers. Past the
  // output's edges any value will do.
  __device__ void fetch_residual(Residual& residual, const Places& places) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int row = min(places[0].row + 4 * index + lane_ / 8, output_.rows - 1);
      const auto* from = static_cast<const uint16_t*>(output_.residual) + row * output_.residual_stride;
#pragma unroll
      for (int chunk = 0; chunk < 2; ++chunk) {
        const int column = min(places[chunk].column + lane_ % 8 * 8, output_.columns - 8);
        residual[chunk][index] = __ldcg(reinterpret_cast<const uint4*>(from + column));
      }
    }
  }
  template <class T>
  __device__ void add_residual(Half& values, const Residual& residual) const {
    acquire();
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      *reinterpret_cast<uint4*>(buffer(index / 4) +
                                tile::swizzled<128>(index % 2 * 4 + lane_ / 8, lane_ % 8 * 16) +
                                (index & 2) * 4 * 128) = residual[index / 4][index % 4];
    }
    __syncwarp();
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const uint4 matrices = ptx::load_matrices(matrix_address(index));
      const uint32_t pairs[4] = {matrices.x, matrices.y, matrices.z, matrices.w};
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float2 addends = tile::unpack2<T>(pairs[pair]);
        values[8 * index + 2 * pair] += addends.x;
        values[8 * index + 2 * pair + 1] += addends.y;
      }
    }
  }

  template <class T>
  __device__ void store_narrow(Half& values, const Residual& residual, const Places& places) const {
    if (output_.residual) add_residual<T>(values, residual);
    Packed packed;
#pragma unroll
    for (int index = 0; index < kValues; ++index) {
      packed[index] = tile::pack2<T>(values[2 * index], values[2 * index + 1]);
    }
    write_matrices(packed);
    send(places[0].row, places[0].column, kChunk, places[1].present);
  }

  __device__ void write_matrices(const Packed& packed) const {
    acquire();
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      ptx::store_matrices(matrix_address(index), {packed[4 * index], packed[4 * index + 1],
                                                  packed[4 * index + 2], packed[4 * index + 3]});
    }
  }

  __device__ void add_f32_residual(Half& values, const Places& places) const {
#pragma unroll
    for (int index = 0; index < kHalf; index += 2) {
      const int row = min(places[0].row + lane_ / 4 + index % 4 * 4, output_.rows - 1);
      const int column = min(places[0].column + index / 4 * 8 + lane_ % 4 * 2, output_.columns - 2);
      const float2 addends = *reinterpret_cast<const float2*>(static_cast<const float*>(output_.residual) +
                                                              row * output_.residual_stride + column);
      values[index] += addends.x;
      values[index + 1] += addends.y;
    }
  }

  // One chunk fills both buffers.
  __device__ void store_f32(Half& values, const Places& places) const {
    if (output_.residual) add_f32_residual(values, places);
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      if (!places[chunk].present) return;
      acquire();
#pragma unroll
      for (int index = 0; index < kValues; index += 2) {
        const uint32_t offset =
            tile::swizzled<128>(lane_ / 4, index / 4 % 4 * 32 + lane_ % 4 * 8) + index % 4 * 4 * 128;
        const float* pair = values + chunk * kValues + index;
        *reinterpret_cast<float2*>(buffer(index / (kValues / 2)) + offset) = {pair[0], pair[1]};
      }
      send(places[chunk].row, places[chunk].column, kChunk / 2, true);
    }
  }

  __device__ uint8_t* buffer(int index) const {
    return reader_.block.store_buffers(reader_.warp) + index * kStoreBytes;
  }

  // Of 16 columns; a buffer holds four such.
  __device__ uint32_t matrix_address(int index) const {
    return ptx::shared_address(buffer(index / 4)) +
           (tile::swizzled<128>(lane_ % 16, lane_ / 16 * 16) ^ index % 4 * 32);
  }

  __device__ static void acquire() {
    ptx::wait_for_store_reads();
    __syncwarp();
  }

  // The first buffer, which holds `width` columns, and the second beside it if `both`.
  __device__ void send(int row, int column, int width, bool both) const {
    ptx::fence_async_shared();
    __syncwarp();
    if (!ptx::elect_one()) return;
    const CUtensorMap& map = reader_.block.params.output_map;
    ptx::tma_store(map, {column, row}, buffer(0));
    if (both) ptx::tma_store(map, {column + width, row}, buffer(1));
    ptx::commit_stores();
  }

  const Reader& reader_;
  const Output& output_;
  int lane_ = 0;
  Held held_{};
};

}  // namespace nb::gpu::linear
