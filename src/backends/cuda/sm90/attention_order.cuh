// The ordered audit, which lets `auto` take 8 bits under causality or a window. No row's result depends on a
// later token, down to its last bit. Four things would break that, and each has its remedy:
//
// - Keys share scales within a block. So each tile's keys are split (AttentionSchedule::keep_share). The near
//   ones, around its own tokens, run first and in `exact`. The far ones, in blocks that lie wholly before
//   them, run in 8 bits, and that pass merges the two. The first block is near too: it holds the sinks of
//   language models, whose rounding would scale whole rows.
// - The statistics are a sample's. So they come from the first tokens alone, whose rows have no far keys.
// - A warp's rows share decisions about their references. Here they do not (attention_8bit.cuh).
// - The judge decides for a whole head. The one below goes along the rows, and holds the promise at each with
//   the samples up to there. From the first row in doubt, a last launch computes the rest in `exact`.
//
// Only the far keys can make a row wrong. So its exposure takes its energy's place in the error to expect:
// the energy of the far keys' term, or that share of the row's which their weights could move, if that is
// more.
#pragma once

#include <cub/block/block_scan.cuh>

#include "backends/cuda/sm90/attention_audit.cuh"

namespace nb::gpu::sm90 {

template <int Dim>
struct OrderedJudgeParams {
  JudgeParams<Dim> audit;
  const float* exposures;  // laid out as the energies are
  tile::Dealt doubted;     // the tiles to compute again, whose count starts at zero
  int workers;             // that will claim them
};

// For any number of a head's first blocks, their largest scales, less those that are never far.
class ScalesSoFar {
 public:
  using Scan = cub::BlockScan<LargestScales, kJudgeThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  struct Shared {
    Scan::TempStorage scan;
    float2 before[kJudgeThreads];  // each thread's run of blocks
  };

  // By the whole block. A barrier must follow.
  __device__ ScalesSoFar(Shared& shared, const BlockScales* scales, int first, int blocks)
      : shared_(shared), scales_(scales), first_(first), run_(blocks / kJudgeThreads + 1) {
    const int begin = static_cast<int>(threadIdx.x) * run_;
    LargestScales largest = joined({}, begin, min(begin + run_, blocks));
    Scan(shared.scan).ExclusiveScan(largest, largest, LargestScales{}, [](LargestScales a, LargestScales b) {
      return LargestScales{fmaxf(a.key, b.key), fmaxf(a.value, b.value)};
    });
    shared.before[threadIdx.x] = {largest.key, largest.value};
  }

  __device__ LargestScales before(int block) const {
    const int whole = run_ == 1 ? block : tile::divide(block, run_);
    return joined({shared_.before[whole].x, shared_.before[whole].y}, whole * run_, block);
  }

 private:
  __device__ LargestScales joined(LargestScales largest, int begin, int end) const {
#pragma unroll 1
    for (int block = max(begin, first_); block < end; ++block) {
#pragma unroll
      for (int part = 0; part < 4; ++part) largest.add(scales_[4 * block + part]);
    }
    return largest;
  }

  Shared& shared_;
  const BlockScales* scales_;
  int first_;
  int run_;
};

// This thread's part of the energy of the lead's rows.
template <int Dim>
__device__ inline float lead_energy_part(const JudgeParams<Dim>& params, int batch, int head) {
  constexpr int kLanes = Dim / 8;
  static_assert(tile::kLeadQueries * kLanes % kJudgeThreads == 0);
  float energy = 0;
#pragma unroll
  for (int first = 0; first < tile::kLeadQueries; first += kJudgeThreads / kLanes) {
    const int thread = static_cast<int>(threadIdx.x);
    const uint4 bits = params.out.load(batch, head, first + thread / kLanes, thread % kLanes * 8);
    energy += tile::FloatChunk::unpack(params.dtype, bits).squares();
  }
  return energy;
}

// Sums over a head's rows, from the lead's end up to some one.
struct RowsSoFar {
  float energy = 0;
  float unseen_error = 0;

  __device__ RowsSoFar operator+(const RowsSoFar& other) const {
    return {energy + other.energy, unseen_error + other.unseen_error};
  }

  // The lead has no error, which leaves room while the samples are few. But its rows are the largest, so
  // they count as no more than the others do.
  __device__ bool keep_promise(const Evidence& evidence, float mean_energy, float lead_energy) const {
    const float room = kJudgedError * (energy + fminf(lead_energy, tile::kLeadQueries * mean_energy));
    return evidence.most_error(mean_energy) * energy + unseen_error <= room;
  }
};

// By a whole block: lists the tiles of a head from `whole.first_query` on, the longest first.
template <int Dim>
__device__ inline void list_doubted_tiles(const OrderedJudgeParams<Dim>& params,
                                          const tile::QueryTile& whole) {
  constexpr int kQueries = audited_tile_queries(Dim);
  __shared__ int first;
  const int count = ceil_div(whole.end_query - whole.first_query, kQueries);
  if (threadIdx.x == 0) {
    first = atomicAdd(&params.doubted.counts->tiles, count);
    params.doubted.counts->claimed = tile::Dealt::kFixedRounds * params.workers;
  }
  __syncthreads();
  for (int index = static_cast<int>(threadIdx.x); index < count; index += kJudgeThreads) {
    tile::QueryTile tile = whole;
    tile.first_query += (count - 1 - index) * kQueries;
    params.doubted.tiles[first + index] =
        params.audit.schedule.with_keys(tile, kQueries, tile::kAuditedBlockKeys, tile::BlockOrigin::end);
  }
}

// One block per head.
template <int Dim>
__global__ void __launch_bounds__(kJudgeThreads)
    ordered_judge_kernel(const __grid_constant__ OrderedJudgeParams<Dim> params) {
  constexpr int kRowsEach = 4;
  // A row counts as one that the sample cannot have shown only well past the sample's heaviest. Among the
  // first few samples, that is often no heavier than the average row.
  constexpr float kUsualRange = 4;
  using Scan = cub::BlockScan<RowsSoFar, kJudgeThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ ScalesSoFar::Shared scales_memory;
  __shared__ Scan::TempStorage scan_memory;
  __shared__ SampledRow sample[kAuditedRows];
  __shared__ Evidence so_far[kAuditedRows];
  __shared__ float lead_parts[kJudgeThreads / 32];
  __shared__ int first_doubted;

  const JudgeParams<Dim>& audit = params.audit;
  const tile::AttentionSchedule& schedule = audit.schedule;
  const int thread = static_cast<int>(threadIdx.x);
  const int64_t first_row = int64_t{blockIdx.x} * schedule.queries;
  tile::QueryTile whole{.batch = tile::divide(blockIdx.x, schedule.heads),
                        .head = tile::remainder(blockIdx.x, schedule.heads),
                        .end_query = schedule.queries};
  ptx::follow_previous_grid();
  whole = schedule.with_keys(whole, schedule.queries, kPackedKeys, tile::BlockOrigin::zero);
  const Comparison own(audit, whole.batch, whole.head);
  const float lead_part = lead_energy_part(audit, whole.batch, whole.head);
  const ScalesSoFar scales(scales_memory, audit.scales_of(whole.batch, whole.head),
                           schedule.sees_first_keys() ? 1 : 0, whole.kept.end / kPackedKeys);
  if (const float part = tile::lanes_sum(lead_part); thread % 32 == 0) lead_parts[thread / 32] = part;
  if (thread == 0) first_doubted = schedule.queries;
  __syncthreads();
  const float lead_energy = tile::lanes_sum(lead_parts[thread % 32]);

  struct Notes {
    float exposure;
    float logit_error;
    float value_factor;
  };
  const auto notes_of = [&](int query) {
    const LargestScales largest = scales.before(max(schedule.visible(whole, query).end, 0) / kPackedKeys);
    return Notes{params.exposures[first_row + query],
                 audit.query_scales[first_row + query] * audit.logit_error * largest.key, largest.value};
  };
  const Notes sampled = own.query < 0 ? Notes{} : notes_of(own.query);
  const SampledRow compared =
      own.result(audit.dtype, kUsualRange * sampled.exposure * expected_error(sampled.logit_error));
  if (thread % Comparison::kLanes == 0) sample[own.row] = compared;
  __syncthreads();
  for (int last = thread / 32; last < kAuditedRows; last += kJudgeThreads / 32) {
    const auto up_to_last = [&](int row) { return row <= last ? sample[row] : SampledRow{}; };
    const auto evidence = Evidence::of(up_to_last(thread % 32), up_to_last(thread % 32 + 32), last + 1);
    if (thread % 32 == 0) so_far[last] = evidence;
  }

  RowsSoFar earlier;
#pragma unroll 1
  for (int first = tile::kLeadQueries + kRowsEach * thread; first - kRowsEach * thread < schedule.queries;
       first += kRowsEach * kJudgeThreads) {
    __syncthreads();
    const auto evidence_for = [&](int query) -> const Evidence& {
      return so_far[min(tile::divide(query - audit.rows.first, audit.rows.step), audit.rows.count - 1)];
    };
    Notes notes[kRowsEach];
    RowsSoFar sums[kRowsEach];
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const int query = min(first + i, schedule.queries - 1);
      const float energy = audit.energies[first_row + query];
      notes[i] = notes_of(query);
      const float unseen =
          evidence_for(query).unseen_error(notes[i].exposure, expected_error(notes[i].logit_error));
      sums[i] = {energy, unseen};
    }
    RowsSoFar all;
    Scan(scan_memory).InclusiveScan(sums, sums, cuda::std::plus<>(), all);
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const int query = first + i;
      const RowsSoFar rows = earlier + sums[i];
      const float mean_energy = __fdividef(rows.energy, static_cast<float>(query + 1 - tile::kLeadQueries));
      const Evidence& evidence = evidence_for(query);
      const bool trusted = rows.keep_promise(evidence, mean_energy, lead_energy) &&
                           can_judge(notes[i].logit_error, notes[i].value_factor, mean_energy,
                                     fmaxf(rows.energy, evidence.energy));
      if (!trusted) atomicMin(&first_doubted, query);
    }
    earlier = earlier + all;
  }
  __syncthreads();
  whole.first_query = first_doubted;
  list_doubted_tiles(params, whole);
}

}  // namespace nb::gpu::sm90
