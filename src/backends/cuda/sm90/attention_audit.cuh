// The audit that lets `auto` take 8 bits: it finds the heads whose error may pass kPromisedError.
//
// While the 8-bit loop runs, a few SMs compute 64 evenly spaced rows of each head exactly. These measure
// every kind of error at once, but only in rows like themselves. So the loop also notes each row's energy
// (its output's squared norm) and the scale of its query, which together give the error to expect of it. A
// row that could weigh more than any in the sample counts with that error. The judge below adds the two up,
// and lists the heads in doubt, which a last launch computes again in `exact`.
#pragma once

#include <utility>

#include "backends/cuda/sm90/attention_exact.hpp"
#include "backends/cuda/sm90/attention_loop.cuh"
#include "backends/cuda/sm90/attention_pack.cuh"

namespace nb::gpu::sm90 {

template <int Dim>
struct JudgeParams {
  tile::AttentionSchedule schedule;
  Gate gate;
  PackedKv<Dim> packed;
  AuditedRows rows;
  DType dtype;
  HeadSource out;
  HeadSource exact;  // the audited rows
  const float* lse;
  const float* exact_lse;  // null unless the caller takes the LSE
  const float* energies;   // [batch, heads, queries], as is the next
  const float* query_scales;
  // A logit's rounding error, over the product of its query's and its key's scales.
  float logit_error;
  float sparse_error;  // that the heads may have beyond the promise
  int* doubted;        // their count, then the heads

  __device__ const BlockScales* scales_of(int batch, int head) const {
    return packed.scales +
           4 * packed.block_index(batch, tile::divide(head * packed.heads, schedule.heads), 0);
  }
};

constexpr int kJudgeThreads = 1024;

// Errors are squared throughout, and NaN anywhere means doubt.

// What is left of the promise once the estimate's own uncertainty is allowed for.
constexpr float kJudgedError = 0.92F * kPromisedError * 0.92F * kPromisedError;

// The relative error to expect of a row whose logits each have this one.
__device__ inline float expected_error(float logit_error) {
  constexpr float kRoundingError = 0.037F;  // of P and V together
  return kRoundingError * kRoundingError + logit_error * logit_error;
}

// The largest scale of K and factor of V in some blocks.
struct LargestScales {
  float key = 0;
  float value = 0;

  __device__ void add(const BlockScales& block) {
    key = fmaxf(key, fmaxf(block.keys[0], block.keys[1]));
    value = fmaxf(value, block.values);
  }
};

// Whether the 8-bit outputs of some rows say enough of their true size, and their errors can be summed.
__device__ inline bool can_judge(float logit_error, float value_factor, float mean_energy, float energy) {
  constexpr float kMostLogitError = 0.5F;  // past which the logits are mostly noise
  constexpr float kMostValueFactor = 16;  // past which a block has lost its ordinary values beside a huge one
  constexpr float kLeastEnergy = 0x1p-90F;  // whose error still has a square
  constexpr float kMostEnergy = 0x1p110F;   // which still has a reciprocal
  return logit_error <= kMostLogitError && value_factor <= kMostValueFactor && mean_energy >= kLeastEnergy &&
         energy <= kMostEnergy;
}

// One of the rows that were computed both ways; zeros for none.
struct SampledRow {
  float error;
  float energy;
  float expected;  // its error by expected_error, which is not relative here
};

// A thread's part of an audited row. A judge's call waits for it, so loading is apart from comparing.
class Comparison {
 public:
  static constexpr int kLanes = kJudgeThreads / kAuditedRows;

  const int row = static_cast<int>(threadIdx.x) / kLanes;
  const int query;  // -1 for none

  template <int Dim>
  __device__ Comparison(const JudgeParams<Dim>& params, int batch, int head)
      : query(row < params.rows.count ? params.rows.first + row * params.rows.step : -1),
        found_(params.out.load(batch, head, query, channel())),
        exact_(params.exact.load(batch, head, query < 0 ? -1 : row, channel())) {
    if (query < 0 || params.exact_lse == nullptr) return;
    lse_error_ = params.lse[int64_t{blockIdx.x} * params.schedule.queries + query] -
                 params.exact_lse[int64_t{blockIdx.x} * params.rows.count + row];
  }

  // By whole warps.
  __device__ SampledRow result(DType dtype, float expected) const {
    auto exact = tile::FloatChunk::unpack(dtype, exact_);
    const float energy = tile::lanes_sum(exact.squares(), kLanes);
    exact.apply(tile::FloatChunk::unpack(dtype, found_), [](float a, float b) { return a - b; });
    // Whoever merges results by their LSEs gets its error too.
    return {tile::lanes_sum(exact.squares(), kLanes) + lse_error_ * lse_error_ * energy, energy, expected};
  }

 private:
  __device__ static int channel() { return static_cast<int>(threadIdx.x % kLanes * 8); }

  uint4 found_;
  uint4 exact_;
  float lse_error_ = 0;
};

// What some sampled rows say of the others.
struct Evidence {
  float rows;
  float energy;
  float measured;   // their relative error
  float deviation;  // of that
  float heaviest;   // the largest error that was expected of one

  // By a whole warp, in which each lane has two rows.
  __device__ static Evidence of(const SampledRow& a, const SampledRow& b, int rows) {
    const float energy = tile::lanes_sum(a.energy + b.energy);
    const float per_energy = ptx::reciprocal(energy);
    const float measured = tile::lanes_sum(a.error + b.error) * per_energy;
    const auto residual = [&](const SampledRow& each) {
      const float share = (each.error - measured * each.energy) * per_energy;
      return share * share;
    };
    return {static_cast<float>(rows), energy, measured, sqrtf(tile::lanes_sum(residual(a) + residual(b))),
            warp_amax(fmaxf(a.expected, b.expected))};
  }

  // The error of a row that the sample cannot have shown.
  __device__ float unseen_error(float row_energy, float expected) const {
    return fmaxf(row_energy - __fdividef(heaviest, expected), 0) * fmaxf(expected - measured, 0);
  }

  // The most relative error of rows like the sample's. One that drew a rare, heavy row must not let it
  // outweigh the errors of the others.
  __device__ float most_error(float mean_energy) const {
    return (measured + 2 * deviation) * fmaxf(__fdividef(energy, rows * mean_energy), 1);
  }
};

// One block per head.
template <int Dim>
__global__ void __launch_bounds__(kJudgeThreads)
    judge_kernel(const __grid_constant__ JudgeParams<Dim> params) {
  constexpr int kNotesAtOnce = 5;
  struct Totals {
    float unseen_error;
    float energy;
    float query_scale;
  };
  __shared__ SampledRow sample[kAuditedRows];
  __shared__ float2 warp_scales[kJudgeThreads / 32];
  __shared__ Totals warp_totals[kJudgeThreads / 32];

  const tile::AttentionSchedule& schedule = params.schedule;
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % 32;
  const int batch = tile::divide(blockIdx.x, schedule.heads);
  const int head = tile::remainder(blockIdx.x, schedule.heads);
  const int64_t first_row = int64_t{blockIdx.x} * schedule.queries;
  const BlockScales* scales = params.scales_of(batch, head);
  const auto noted = [&](int at) {
    return at < schedule.queries
               ? float2{params.energies[first_row + at], params.query_scales[first_row + at]}
               : float2{};
  };
  ptx::follow_previous_grid();

  // The call waits for this kernel, so its loads go out together.
  const Comparison own(params, batch, head);
  const float own_scale = own.query < 0 ? 0 : params.query_scales[first_row + own.query];
  float2 notes[kNotesAtOnce];
#pragma unroll
  for (int i = 0; i < kNotesAtOnce; ++i) notes[i] = noted(thread + i * kJudgeThreads);
  LargestScales largest;
#pragma unroll 1
  for (int i = thread; i < 4 * ceil_div(schedule.closed_length(batch), kPackedKeys); i += kJudgeThreads)
    largest.add(scales[i]);
  if (!gate_is_open(params.gate, schedule)) return;

  // Until the keys' scale is known, a row holds its query's in place of what is expected of it.
  const SampledRow compared = own.result(params.dtype, own_scale);
  if (thread % Comparison::kLanes == 0) sample[own.row] = compared;
  largest = {warp_amax(largest.key), warp_amax(largest.value)};
  if (lane == 0) warp_scales[thread / 32] = {largest.key, largest.value};
  __syncthreads();

  // Every warp sums the sample up for itself.
  const float logit_error = params.logit_error * warp_amax(warp_scales[lane].x);
  const auto completed = [&](SampledRow row) {
    return SampledRow{row.error, row.energy, row.energy * expected_error(row.expected * logit_error)};
  };
  const auto evidence =
      Evidence::of(completed(sample[lane]), completed(sample[lane + 32]), params.rows.count);

  Totals totals{};
  const auto over_warp = [](const Totals& each) {
    return Totals{tile::lanes_sum(each.unseen_error), tile::lanes_sum(each.energy),
                  warp_amax(each.query_scale)};
  };
#pragma unroll 1
  for (int first = thread; first - thread < schedule.queries;) {
    first += kNotesAtOnce * kJudgeThreads;
#pragma unroll
    for (int i = 0; i < kNotesAtOnce; ++i) {
      const auto [energy, query_scale] = std::exchange(notes[i], noted(first + i * kJudgeThreads));
      totals.unseen_error += evidence.unseen_error(energy, expected_error(query_scale * logit_error));
      totals.energy += energy;
      totals.query_scale = fmaxf(totals.query_scale, query_scale);
    }
  }
  totals = over_warp(totals);
  if (lane == 0) warp_totals[thread / 32] = totals;
  __syncthreads();
  if (thread >= 32) return;
  totals = over_warp(warp_totals[lane]);
  const float value_factor = warp_amax(warp_scales[lane].y);
  if (thread != 0) return;

  const float mean_energy = __fdividef(totals.energy, static_cast<float>(schedule.queries));
  const float error = evidence.most_error(mean_energy) + __fdividef(totals.unseen_error, totals.energy);
  const bool trusted = error <= kJudgedError + params.sparse_error * params.sparse_error &&
                       can_judge(totals.query_scale * logit_error, value_factor, mean_energy,
                                 fmaxf(totals.energy, evidence.energy));
  if (!trusted) params.doubted[1 + atomicAdd(params.doubted, 1)] = static_cast<int>(blockIdx.x);
}

}  // namespace nb::gpu::sm90
