// From a warp's sums to its results: factors, bias, activation, then gate or residual.
#pragma once

#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/sm90/linear/main_loop.cuh"
#include "backends/cuda/tile/activation.cuh"

namespace nb::gpu::linear {

// Either the tensor cores wait for this, or their operands take most of shared memory's bandwidth. So each
// stage covers all chunks in one run of instructions, and reads as few terms as it can.
class Finisher {
 public:
  __device__ Finisher(const Reader& reader, bool tall, bool gated)
      : reader_(reader),
        params_(reader.block.params),
        output_(params_.output),
        terms_(reader.block.header().terms),
        tall_(tall),
        gated_(gated),
        lane_(fresh_lane()) {}

  // With `later`, a 16-bit output stays in the storer until the next main loop. `scaled` may add to the sums
  // before their activation.
  template <class Scaled>
  __device__ void run(Sums& sums, Storer& storer, int width, bool later, Scaled scaled) const {
    const Places places = find_places(width);
    storer.aim(places);
    if (params_.partials.data) {
      store_partials(sums, places);
      release_terms();
      return storer.hold_nothing();
    }
    const bool narrow = output_.dtype != DType::f32;
    if (narrow && output_.residual) prefetch_residual(places);
    if (terms_.has_huge_rows()) {
      scale_huge(sums, places);
    } else if (output_.bias) {
      tall_ ? scale<true, true>(sums) : scale<true, false>(sums);
    } else {
      tall_ ? scale<false, true>(sums) : scale<false, false>(sums);
    }
    if (output_.residual && output_.defers) clear_deferred(sums);
    release_terms();
    scaled();
    if (output_.activation != Epilogue::none) activate(sums);
    if (gated_) apply_gate(sums);

    if (!narrow) {
      if (output_.residual) add_f32_residual(sums, places);
      storer.send_f32(sums);
      return storer.hold_nothing();
    }
    if (output_.residual) add_residual(sums, places, storer);
    output_.dtype == DType::bf16 ? storer.hold<tile::bf16>(sums) : storer.hold<tile::f16>(sums);
    later ? storer.send_later() : storer.send_now();
  }

 private:
  using Residual = uint4[kChunks][4];

  // A gated product leaves its results in the first chunk of each pair.
  __device__ Places find_places(int width) const {
    const uint32_t across = (1U << width / kChunk) - 1;
    const int gated = gated_;
    const int row = terms_.tile.row + reader_.first_row + reader_.warp % 4 * kWarpRows;
    // The next group's rows start at a multiple of kWarpRows.
    const int left = terms_.tile.end_row - row;
    const uint32_t present = left <= 0 ? 0 : (tall_ && left > kGroupRows ? across * 0b101 : across);
    return {row, terms_.tile.column >> gated, tall_ ? kGroupRows : 0, tall_ ? 0 : 2 * kChunk >> gated,
            present & (gated ? 0b101 : 0b1111)};
  }

  __device__ void release_terms() const {
    __syncwarp();
    if (lane_ == 0) reader_.block.header().terms_used.arrive();
  }

  // Sums go out as they lie in registers, which needs no staging.
  __device__ void store_partials(const Sums& sums, const Places& places) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int row = places.row(chunk);
      const int column = places.column(chunk);
      if (!places.has(chunk) || row >= output_.rows || column >= output_.columns) continue;
      float4* to = params_.partials.patch(terms_.tile.split, row / kWarpRows, column / kChunk) + lane_;
#pragma unroll
      for (int index = 0; index < kValues / 4; ++index) {
        const float* from = sums[chunk] + 4 * index;
        to[32 * index] = {from[0], from[1], from[2], from[3]};
      }
    }
  }

  // The terms of this thread's four columns among 16.
  __device__ float4 own_terms(const float* terms, int chunk, int part) const {
    return reinterpret_cast<const float4*>(terms + chunk * kChunk + part * 16)[lane_ % 4];
  }
  __device__ static float term_of(float4 terms, int index) {
    return index & 4 ? (index & 1 ? terms.w : terms.z) : (index & 1 ? terms.y : terms.x);
  }

  template <bool Biased, bool Tall>
  __device__ void scale(Sums& sums) const {
    constexpr int kAcross = Tall ? 2 : kChunks;
#pragma unroll
    for (int part = 0; part < 4 * kAcross; ++part) {
      const float4 factors = own_terms(terms_.factors, part / 4, part % 4);
      const float4 bias = Biased ? own_terms(terms_.bias, part / 4, part % 4) : float4{};
#pragma unroll
      for (int chunk = part / 4; chunk < kChunks; chunk += kAcross) {
#pragma unroll
        for (int index = 0; index < 8; ++index) {
          float& sum = sums[chunk][part % 4 * 8 + index];
          sum = sum * term_of(factors, index) + term_of(bias, index);
        }
      }
    }
  }

  // The factor of the first or second of this thread's rows in a chunk.
  __device__ float row_factor(int chunk, int row) const {
    return terms_.rows[(tall_ ? chunk / 2 * kGroupRows : 0) + reader_.thread_row() + 8 * row];
  }
  __device__ float column_term(const float* terms, int chunk, int index) const {
    return term_of(own_terms(terms, tall_ ? chunk % 2 : chunk, index / 8), index);
  }

  __device__ void scale_huge(Sums& sums, const Places& places) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const auto rest = [&](int row) {
        const float factor = output_.row_factors[min(places.row(chunk) + lane_ / 4 + row, output_.rows - 1)];
        return is_huge(factor) ? factor / kHugeFactor : 1.0F;
      };
      const float rests[2] = {rest(0), rest(8)};
#pragma unroll
      for (int index = 0; index < kValues; ++index) {
        float& sum = sums[chunk][index];
        sum = sum * column_term(terms_.factors, chunk, index) * rests[index / 2 % 2] +
              column_term(terms_.bias, chunk, index);
      }
      ptx::pin(sums[chunk]);  // one chunk's terms at a time, for want of registers
    }
  }

  // Every activation keeps a zero.
  __device__ void clear_deferred(Sums& sums) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const float row_factors[2] = {row_factor(chunk, 0), row_factor(chunk, 1)};
#pragma unroll
      for (int index = 0; index < kValues; ++index) {
        const float factor = column_term(terms_.factors, chunk, index);
        sums[chunk][index] = isnan(row_factors[index / 2 % 2]) | isnan(factor) ? 0 : sums[chunk][index];
      }
    }
  }

  template <Epilogue Kind>
  __device__ void activate_if(Sums& sums) const {
    if (output_.activation != Kind) return;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (side == 1 && gated_) return;
#pragma unroll
      for (int index = 0; index < 2 * kValues; ++index) {
        float& value = sums[index / kValues * 2 + side][index % kValues];
        value = tile::activate(Kind, value);
      }
    }
  }
  __device__ void activate(Sums& sums) const {
    activate_if<Epilogue::gelu>(sums);
    activate_if<Epilogue::gelu_tanh>(sums);
    activate_if<Epilogue::silu>(sums);
    activate_if<Epilogue::relu>(sums);
  }

  __device__ static void apply_gate(Sums& sums) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
#pragma unroll
      for (int index = 0; index < kValues; ++index) sums[chunk][index] *= sums[chunk + 1][index];
      ptx::pin(sums[chunk]);
    }
  }

  // Of a 16-bit residual. Past the output's edges any value will do.
  __device__ const uint4* residual_at(int row, int column) const {
    const uint32_t down = min(row, output_.rows - 1);
    const uint32_t across = min(column, output_.columns - 8);
    return reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(output_.residual) + across +
                                          down * output_.residual_stride);
  }
  // Registers are too few to load it this early.
  __device__ void prefetch_residual(const Places& places) const {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const int chunk = 2 * pair + lane_ / 16;
      if (places.has(chunk))
        ptx::prefetch_to_l2(residual_at(places.row(chunk) + lane_ % 16, places.column(chunk)));
    }
  }
  __device__ void add_residual(Sums& sums, const Places& places, const Storer& storer) const {
    Residual residual;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int load = 0; load < 4; ++load) {
        const uint4* from =
            residual_at(places.row(chunk) + 4 * load + lane_ / 8, places.column(chunk) + lane_ % 8 * 8);
        residual[chunk][load] = places.has(chunk) ? __ldcg(from) : uint4{};
      }
    }
    Storer::acquire();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (places.has(chunk)) storer.reorder(residual[chunk], chunk % 2, lane_);
    }
    output_.dtype == DType::bf16 ? add<tile::bf16>(sums, residual) : add<tile::f16>(sums, residual);
  }
  template <class T>
  __device__ static void add(Sums& sums, const Residual& residual) {
#pragma unroll
    for (int part = 0; part < 4 * kChunks; ++part) {
      const uint4 matrices = residual[part / 4][part % 4];
      const uint32_t pairs[4] = {matrices.x, matrices.y, matrices.z, matrices.w};
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float2 addends = tile::unpack2<T>(pairs[pair]);
        sums[part / 4][part % 4 * 8 + 2 * pair] += addends.x;
        sums[part / 4][part % 4 * 8 + 2 * pair + 1] += addends.y;
      }
    }
  }

  __device__ void add_f32_residual(Sums& sums, const Places& places) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (!places.has(chunk)) continue;
      const int column = places.column(chunk) + lane_ % 4 * 2;
#pragma unroll
      for (int index = 0; index < kValues; index += 2) {
        const int row = min(places.row(chunk) + lane_ / 4 + index % 4 * 4, output_.rows - 1);
        const float* from =
            static_cast<const float*>(output_.residual) + row * output_.residual_stride + column;
        const float2 addends = column + index / 4 * 8 < output_.columns
                                   ? *reinterpret_cast<const float2*>(from + index / 4 * 8)
                                   : float2{};
        sums[chunk][index] += addends.x;
        sums[chunk][index + 1] += addends.y;
      }
    }
  }

  const Reader& reader_;
  const GemmParams& params_;
  const Output& output_;
  const Terms& terms_;
  const bool tall_;
  const bool gated_;
  const int lane_;
};

}  // namespace nb::gpu::linear
