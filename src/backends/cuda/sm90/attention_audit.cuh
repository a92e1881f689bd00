// The audit that lets `auto` take 8 bits: it finds the heads whose error may pass kPromisedError.
//
// While the 8-bit loop runs, a few SMs compute 64 evenly spaced rows of each head exactly. These measure
// every kind of error at once, but only in rows like themselves. So the loop also notes each row's energy
// (its output's squared norm) and the scale of its query, which together give the error to expect of it. A
// row that could weigh more than any in the sample counts with that error. The judge below adds the two up,
// and lists the heads in doubt, which a last launch computes again in `exact`.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "backends/cuda/sm90/attention_exact.hpp"
#include "backends/cuda/sm90/attention_loop.cuh"
#include "backends/cuda/sm90/attention_pack.cuh"

namespace nb::gpu::sm90 {

// The rows of each head that are computed both ways.
struct AuditedRows {
  int count;
  int step;  // odd, so that it follows no column of an image
  int first;

  explicit AuditedRows(int queries)
      : count(std::min(queries, kAuditedRows)),
        step((queries / count - 1) | 1),
        first((queries - 1 - (count - 1) * step) / 2) {}
};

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
  int* doubted;  // their count, then the heads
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
  constexpr int kRowLanes = kJudgeThreads / kAuditedRows;
  struct Row {
    float error;
    float energy;
    float query_scale;
  };
  __shared__ Row sample[kAuditedRows];
  __shared__ float2 warp_scales[kJudgeThreads / 32];

  const tile::AttentionSchedule& schedule = params.schedule;
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % 32;
  const int batch = tile::divide(blockIdx.x, schedule.heads);
  const int head = tile::remainder(blockIdx.x, schedule.heads);
  const int64_t first_row = int64_t{blockIdx.x} * schedule.queries;
  ptx::wait_for_previous_grid();
  ptx::release_next_grid();
  if (!gate_is_open(params.gate, schedule)) return;

  Row own{};
  float lse_error = 0;
  if (const int row = thread / kRowLanes; row < params.rows.count) {
    const int query = params.rows.first + row * params.rows.step;
    const int channel = thread % kRowLanes * 8;
    const auto found = tile::FloatChunk::unpack(params.dtype, params.out.load(batch, head, query, channel));
    auto exact = tile::FloatChunk::unpack(params.dtype, params.exact.load(batch, head, row, channel));
    own.query_scale = params.query_scales[first_row + query];
    if (params.lse != nullptr)
      lse_error =
          params.lse[first_row + query] - params.exact_lse[int64_t{blockIdx.x} * params.rows.count + row];
    own.energy = exact.squares();
    exact.apply(found, [](float a, float b) { return a - b; });
    own.error = exact.squares();
  }
  float2 largest{};  // scale of K, and factor of V
  const BlockScales* scales =
      params.packed.scales +
      4 * params.packed.block_index(batch, head / (schedule.heads / params.packed.heads), 0);
  for (int i = thread; i < 4 * ceil_div(schedule.closed_length(batch), kPackedKeys); i += kJudgeThreads) {
    const BlockScales block = scales[i];
    largest = {fmaxf(largest.x, fmaxf(block.keys[0], block.keys[1])), fmaxf(largest.y, block.values)};
  }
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
  const float measured = warp_sum(a.error + b.error) / sample_energy;
  const float heaviest =
      warp_amax(fmaxf(a.energy * expected(a.query_scale), b.energy * expected(b.query_scale)));

  struct Totals {
    float energy;
    float unseen;  // the error that the sample cannot have shown
    float query_scale;
  };
  const auto join = [](const Totals& x, const Totals& y) {
    return Totals{x.energy + y.energy, x.unseen + y.unseen, fmaxf(x.query_scale, y.query_scale)};
  };
  Totals totals{};
#pragma unroll 8
  for (int query = thread; query < schedule.queries; query += kJudgeThreads) {
    const float energy = params.energies[first_row + query];
    const float query_scale = params.query_scales[first_row + query];
    const float error = expected(query_scale);
    const float unseen = fmaxf(energy - __fdividef(heaviest, error), 0) * fmaxf(error - measured, 0);
    totals = join(totals, {energy, unseen, query_scale});
  }
  const auto residual = [&](const Row& row) {
    const float share = (row.error - measured * row.energy) / sample_energy;
    return share * share;
  };
  const float deviation = sqrtf(warp_sum(residual(a) + residual(b)));
  const float value_factor = warp_amax(warp_scales[lane].y);
  totals = cub::BlockReduce<Totals, kJudgeThreads>().Reduce(totals, join);
  if (thread != 0) return;

  // A sample that drew a rare, heavy row must not let it outweigh the errors of the others.
  const float mean_energy = totals.energy / static_cast<float>(schedule.queries);
  const float overdrawn = fmaxf(sample_energy / static_cast<float>(params.rows.count) / mean_energy, 1);
  const float error = (measured + 2 * deviation) * overdrawn + totals.unseen / totals.energy;
  const bool trusted = error <= kLimit * kLimit && mean_energy >= kLeastEnergy && isfinite(mean_energy) &&
                       totals.query_scale * logit_error <= kMostLogitError &&
                       value_factor <= kMostValueFactor;
  if (!trusted) params.doubted[1 + atomicAdd(params.doubted, 1)] = static_cast<int>(blockIdx.x);
}

}  // namespace nb::gpu::sm90
