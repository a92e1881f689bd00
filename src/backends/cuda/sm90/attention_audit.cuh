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
  const float* lse;  // null for none, as is the next
  const float* exact_lse;
  const float* energies;  // [batch, heads, queries], as is the next
  const float* query_scales;
  // A logit's rounding error, over the product of its query's and its key's scales.
  float logit_error;
  float sparse_error;  // that the heads may have beyond the promise
  int* doubted;        // their count, then the heads
};

constexpr int kJudgeThreads = 1024;

// One block per head. Errors are squared throughout, and NaN anywhere puts the head in doubt.
template <int Dim>
__global__ void __launch_bounds__(kJudgeThreads)
    judge_kernel(const __grid_constant__ JudgeParams<Dim> params) {
  // What is left of the promise once the estimate's own uncertainty is allowed for.
  constexpr float kLimit = 0.92F * kPromisedError;
  constexpr float kRoundingError = 0.037F;  // of P and V together
  // Past these, a row's 8-bit output says too little of its true size: its logits are mostly noise, or a
  // block of V has lost its ordinary values beside a huge one.
  constexpr float kMostLogitError = 0.5F;
  constexpr float kMostValueFactor = 16;
  constexpr float kLeastEnergy = 0x1p-90F;  // whose error still has a square
  constexpr float kMostEnergy = 0x1p110F;   // which still has a reciprocal
  constexpr int kNotesAtOnce = 5;
  constexpr int kRowLanes = kJudgeThreads / kAuditedRows;
  struct Row {
    float error;
    float energy;
    float query_scale;
  };
  __shared__ Row sample[kAuditedRows];
  __shared__ float2 warp_scales[kJudgeThreads / 32];
  __shared__ Row warp_totals[kJudgeThreads / 32];

  const tile::AttentionSchedule& schedule = params.schedule;
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % 32;
  const int batch = tile::divide(blockIdx.x, schedule.heads);
  const int head = tile::remainder(blockIdx.x, schedule.heads);
  const int64_t first_row = int64_t{blockIdx.x} * schedule.queries;
  const int row = thread / kRowLanes;
  const bool sampled = row < params.rows.count;
  const int query = sampled ? params.rows.first + row * params.rows.step : -1;
  const int channel = thread % kRowLanes * 8;
  const BlockScales* scales =
      params.packed.scales +
      4 * params.packed.block_index(batch, tile::divide(head * params.packed.heads, schedule.heads), 0);
  const auto noted = [&](int at) {
    return at < schedule.queries
               ? float2{params.energies[first_row + at], params.query_scales[first_row + at]}
               : float2{};
  };
  ptx::follow_previous_grid();

  // The call waits for this kernel, so its loads go out together.
  const uint4 found_bits = params.out.load(batch, head, query, channel);
  const uint4 exact_bits = params.exact.load(batch, head, sampled ? row : -1, channel);
  Row own{.query_scale = sampled ? params.query_scales[first_row + query] : 0};
  float lse_error = 0;
  if (sampled && params.lse != nullptr)
    lse_error =
        params.lse[first_row + query] - params.exact_lse[int64_t{blockIdx.x} * params.rows.count + row];
  float2 notes[kNotesAtOnce];
#pragma unroll
  for (int i = 0; i < kNotesAtOnce; ++i) notes[i] = noted(thread + i * kJudgeThreads);
  float2 largest{};  // scale of K, and factor of V
#pragma unroll 1
  for (int i = thread; i < 4 * ceil_div(schedule.closed_length(batch), kPackedKeys); i += kJudgeThreads) {
    const BlockScales block = scales[i];
    largest = {fmaxf(largest.x, fmaxf(block.keys[0], block.keys[1])), fmaxf(largest.y, block.values)};
  }
  if (!gate_is_open(params.gate, schedule)) return;

  auto exact = tile::FloatChunk::unpack(params.dtype, exact_bits);
  own.energy = exact.squares();
  exact.apply(tile::FloatChunk::unpack(params.dtype, found_bits), [](float a, float b) { return a - b; });
  own.error = exact.squares();
  own.energy = warp_sum(own.energy, kRowLanes);
  // Whoever merges results by their LSEs gets its error too.
  own.error = warp_sum(own.error, kRowLanes) + lse_error * lse_error * own.energy;
  if (thread % kRowLanes == 0) sample[thread / kRowLanes] = own;
  largest = {warp_amax(largest.x), warp_amax(largest.y)};
  if (lane == 0) warp_scales[thread / 32] = largest;
  __syncthreads();

  // Every warp sums the sample up for itself.
  const float logit_error = params.logit_error * warp_amax(warp_scales[lane].x);
  const auto expected = [&](float query_scale) {
    return kRoundingError * kRoundingError + query_scale * logit_error * query_scale * logit_error;
  };
  const Row a = sample[lane];
  const Row b = sample[lane + 32];
  const float sample_energy = warp_sum(a.energy + b.energy);
  const float per_energy = ptx::reciprocal(sample_energy);
  const float measured = warp_sum(a.error + b.error) * per_energy;
  const float heaviest =
      warp_amax(fmaxf(a.energy * expected(a.query_scale), b.energy * expected(b.query_scale)));

  // Over all rows. The error is that which the sample cannot have shown.
  Row totals{};
  const auto over_warp = [](const Row& each) {
    return Row{warp_sum(each.error), warp_sum(each.energy), warp_amax(each.query_scale)};
  };
#pragma unroll 1
  for (int first = thread; first - thread < schedule.queries;) {
    first += kNotesAtOnce * kJudgeThreads;
#pragma unroll
    for (int i = 0; i < kNotesAtOnce; ++i) {
      const auto [energy, query_scale] = std::exchange(notes[i], noted(first + i * kJudgeThreads));
      const float error = expected(query_scale);
      totals.error += fmaxf(energy - __fdividef(heaviest, error), 0) * fmaxf(error - measured, 0);
      totals.energy += energy;
      totals.query_scale = fmaxf(totals.query_scale, query_scale);
    }
  }
  totals = over_warp(totals);
  if (lane == 0) warp_totals[thread / 32] = totals;
  __syncthreads();
  if (thread >= 32) return;
  totals = over_warp(warp_totals[lane]);
  const auto residual = [&](const Row& each) {
    const float share = (each.error - measured * each.energy) * per_energy;
    return share * share;
  };
  const float deviation = sqrtf(warp_sum(residual(a) + residual(b)));
  const float value_factor = warp_amax(warp_scales[lane].y);
  if (thread != 0) return;

  // A sample that drew a rare, heavy row must not let it outweigh the errors of the others.
  const float mean_energy = __fdividef(totals.energy, static_cast<float>(schedule.queries));
  const float overdrawn =
      fmaxf(__fdividef(sample_energy, static_cast<float>(params.rows.count) * mean_energy), 1);
  const float error = (measured + 2 * deviation) * overdrawn + __fdividef(totals.error, totals.energy);
  const bool trusted = error <= kLimit * kLimit + params.sparse_error * params.sparse_error &&
                       mean_energy >= kLeastEnergy && fmaxf(totals.energy, sample_energy) <= kMostEnergy &&
                       totals.query_scale * logit_error <= kMostLogitError &&
                       value_factor <= kMostValueFactor;
  if (!trusted) params.doubted[1 + atomicAdd(params.doubted, 1)] = static_cast<int>(blockIdx.x);
}

}  // namespace nb::gpu::sm90
