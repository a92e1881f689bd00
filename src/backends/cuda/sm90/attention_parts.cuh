// The pass that merges the parts into which a shared round cuts its tiles' keys, by their LSEs and in
// the order of their slots. Sinks join here, once.
#pragma once

#include "backends/cuda/sm90/attention_loop.cuh"

namespace nb::gpu::sm90 {

struct MergeParams {
  LoopParams loop;
  const std::byte* parts;
  std::byte* out;
  int64_t out_pitches[3];
  int dim;
  DType dtype;
};

constexpr int kMergeThreads = 256;

// blockIdx.x is the tile, and each thread has eight channels of a row.
template <int Queries, int Dim>
__global__ void __launch_bounds__(kMergeThreads)
    merge_parts_kernel(const __grid_constant__ MergeParams params) {
  const LoopParams& loop = params.loop;
  const tile::AttentionSchedule& schedule = loop.schedule;
  const int number = static_cast<int>(blockIdx.x);
  const int first = schedule.shared.first_slot(number);
  const int last = schedule.shared.last_slot(number);
  const tile::QueryTile tile = schedule.place<Queries>(schedule.whole_tiles() + number);
  const unsigned element = 8 * (blockIdx.y * kMergeThreads + threadIdx.x);
  const int row = static_cast<int>(element / Dim);
  const int channel = static_cast<int>(element % Dim);
  const int query = tile.first_query + row;
  ptx::follow_previous_grid();
  if (!gate_is_open(loop.gate, schedule) || query >= schedule.queries) return;
  const bool inside = channel < params.dim;

  float top = -FLT_MAX;
  float sum = 0;
  float sums[8]{};
#pragma unroll 4
  for (int slot = first; slot <= last; ++slot) {
    const int part = slot * Queries + row;
    const tile::SplitLse lse = loop.part_lse[part];
    const uint4 bits =
        inside ? *reinterpret_cast<const uint4*>(params.parts + 2 * (part * params.dim + channel)) : uint4{};
    const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
    const float raised = fmaxf(top, lse.reference);
    const float kept = __expf(top - raised);
    const float weight = __expf(lse.reference - raised + lse.log_sum);
    top = raised;
    sum = fmaf(sum, kept, weight);
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float2 pair = tile::unpack2(params.dtype, words[i / 2]);
      sums[i] = fmaf(sums[i], kept, pair.x * weight);
      sums[i + 1] = fmaf(sums[i + 1], kept, pair.y * weight);
    }
  }

  const auto total = tile::RowTotal::of(top, sum, loop.sinks == nullptr ? nullptr : loop.sinks + tile.head);
  float energy = 0;
#pragma unroll
  for (float& value : sums) {
    value *= total.multiplier;
    energy = fmaf(value, value, energy);
  }
  const auto pair = [&](int i) { return tile::pack2(params.dtype, sums[i], sums[i + 1]); };
  const int64_t* pitches = params.out_pitches;
  if (inside) {
    *reinterpret_cast<uint4*>(params.out + tile.batch * pitches[0] + tile.head * pitches[1] +
                              query * pitches[2] + 2 * channel) = {pair(0), pair(2), pair(4), pair(6)};
  }
  if (loop.lse != nullptr && channel == 0) loop.lse[loop.row_index(tile, query)] = total.lse.joined();
  if (loop.energies == nullptr) return;
  constexpr unsigned kLanes = Dim / 8;  // of a row
  const unsigned lanes = ~0U >> (32 - kLanes) << (threadIdx.x % 32 / kLanes * kLanes);
  for (int step = kLanes / 2; step > 0; step /= 2) energy += __shfl_xor_sync(lanes, energy, step);
  if (channel == 0) loop.energies[loop.row_index(tile, query)] = energy;
}

}  // namespace nb::gpu::sm90
