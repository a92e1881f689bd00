// Folds block scales into e4m3 or f16 rows, for tensor cores that have no block scaling:
//
//   code * 2^scale = (code * 2^(scale - base + headroom)) * 2^(base - headroom)
//
// with the exponent of the row's largest scale as its base. In e4m3, MXFP4 stays exact while a row's scales
// span 14 binades, and MXFP8 keeps what row-scaled FP8 would. In f16 every format may span 20. A row that
// loses more gets a NaN factor, for compute_deferred. A survey finds the same for a matrix that the product
// folds.
//
// A team takes a row, and a thread 16 bytes of the result at a time. Blocks of zeros may have any scale,
// which only their codes can tell; so a row that did not fit is tried again with those left out of its base.
#include <algorithm>
#include <bit>

#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm90/linear/folders.cuh"

namespace nb::gpu::linear {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 4;  // loads in flight
constexpr int kPrefetchBytes = 64;
constexpr int kWidestExponent = 56;  // a sum times two such factors stays a normal f32

// The threads that share a row: part of a warp, or the whole block.
class Team {
 public:
  __device__ explicit Team(int size) : size(size), thread(threadIdx.x & (size - 1)) {}

  __device__ int max(int value) const {
    const uint32_t lanes = size >= 32 ? ~0U : ((1U << size) - 1) << (threadIdx.x % 32 - thread);
    value = __reduce_max_sync(lanes, value);
    if (size < kThreads) return value;
    __shared__ int maxima[kThreads / 32];
    __syncthreads();
    if (thread % 32 == 0) maxima[thread / 32] = value;
    __syncthreads();
    return __reduce_max_sync(~0U, maxima[thread % (kThreads / 32)]);
  }

  const int size;
  const int thread;
};

__device__ void store_unit(uint4* row, int unit, uint4 codes, bool interleaved) {
  if (!interleaved) {
    row[unit] = codes;
    return;
  }
  uint2* block = reinterpret_cast<uint2*>(row + (unit & ~1)) + unit % 2;
  block[0] = {codes.x, codes.z};
  block[2] = {codes.y, codes.w};
}

// The largest exponent among a row's scales, and how far the others lie below it if that is wanted.
template <bool WithSpan, class Scale>
__device__ int2 search_scales(const Scale* scales, int count, const Team& team) {
  int most = 0;
  int least = kE8m0Nan;
#pragma unroll 8
  for (int block = team.thread; block < count; block += team.size) {
    most = max(most, exponent_of(scales[block]));
    least = min(least, exponent_of(scales[block]));
  }
  most = team.max(most);
  return {most, WithSpan ? most + team.max(-least) : 0};
}

template <class Folder>
__device__ void store_drops(const Fold& job, int row, const uint8_t* scales, int base, const Team& team) {
  const int pitch = drop_pitch(job.from.columns);
#pragma unroll 8
  for (int block = team.thread; block < pitch; block += team.size) {
    const int drop = base - scales[min(block, job.from.row_scales - 1)];
    job.data[int64_t{row} * pitch + block] = Folder::drop_byte(min(max(drop, 0), Folder::kSpan));
  }
}

// False if the row does not fit.
template <class Folder>
__device__ bool fold_row(const Fold& job, int row, const Team& team, uint32_t least_code) {
  using Unit = typename Folder::Unit;
  using Scale = typename Folder::Scale;
  const int units = job.from.columns / Folder::kElements;
  const auto* from = reinterpret_cast<const Unit*>(job.from.data + row * job.from.pitch);
  const auto* scales =
      static_cast<const Scale*>(job.from.scales) + int64_t{row >> job.from.row_shift} * job.from.row_scales;
  auto* to = reinterpret_cast<uint4*>(job.data) + int64_t{row} * units;
  Unit batch[kBatch];
  Scale batch_scales[kBatch];
  const auto load = [&](int first) {
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      const int unit = first + team.size * index;
      if (unit >= units) break;
      batch[index] = __ldcs(from + unit);
      batch_scales[index] = scales[unit * Folder::kElements >> job.from.column_shift];
    }
  };

  // The row's first codes travel while its scales are searched, unless those are likely to settle it.
  constexpr bool kScalesSettle = std::is_same_v<Folder, Fp4Survey>;
  bool loaded = !kScalesSettle;
  if (loaded) load(team.thread);
  const int2 found = search_scales<kScalesSettle>(scales, job.from.row_scales, team);
  int base = found.x;
  const auto in_range = [&] { return abs(base - kScaleBias - Folder::kHeadroom) <= kWidestExponent; };

  bool fits = kScalesSettle && found.y <= Fp4Survey::kSpan && in_range();
  while (!fits && base != kE8m0Nan) {
    int needed = -1;  // the largest scale of a nonzero unit
    bool lossy = false;
    for (int first = team.thread; first < units; first += team.size * kBatch) {
      if (!loaded) load(first);
      loaded = false;
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        if (first + team.size * index >= units) break;
        const int exponent = exponent_of(batch_scales[index]);
        const Folded folded =
            Folder::fold(batch[index], batch_scales[index], max(base - exponent, 0), least_code);
        if constexpr (!Surveys<Folder>)
          store_unit(to, first + team.size * index, folded.codes, job.method == Fold::Method::interleave);
        lossy |= folded.lossy;
        if (folded.nonzero) needed = max(needed, exponent);
      }
    }
    fits = team.max(lossy) == 0 && in_range();
    if (fits) break;
    needed = team.max(needed);
    if (needed == base) break;
    fits = needed < 0;
    base = fits ? kScaleBias : needed;
  }
  if constexpr (Surveys<Folder>) store_drops<Folder>(job, row, scales, base, team);
  if (team.thread == 0)
    job.factors[row] = fits ? power_of_two(base - kScaleBias - Folder::kHeadroom) : __uint_as_float(kNanBits);
  return fits;
}

struct Share {
  Fold job;
  int team_shift = 0;  // from a thread to its team
  unsigned first_block = 0;
};
using Shares = std::array<Share, std::tuple_size_v<decltype(Folds::jobs)>>;

__device__ void prefetch_row(const Codes& codes, int row, const Team& team) {
  const auto prefetch = [&](const void* base, int64_t offset, int bytes) {
#pragma unroll 1
    for (int byte = team.thread * kPrefetchBytes; byte < bytes; byte += team.size * kPrefetchBytes)
      ptx::prefetch_to_l2(static_cast<const uint8_t*>(base) + offset + byte);
  };
  prefetch(codes.scales, int64_t{row >> codes.row_shift} * codes.scale_pitch(), codes.scale_pitch());
  prefetch(codes.data, row * codes.pitch, codes.columns / 8 * code_bits(codes.format.code));
}

// With `prefetches`, the operands are drawn into L2 while the previous kernel still runs.
template <DType Type>
__global__ void __launch_bounds__(kThreads, 8)
    fold_rows(const __grid_constant__ Shares shares, uint32_t least_code, uint32_t* alarm, bool prefetches) {
  const Share& share = shares[(blockIdx.x >= shares[1].first_block) + (blockIdx.x >= shares[2].first_block)];
  const int row =
      (blockIdx.x - share.first_block) * (kThreads >> share.team_shift) + (threadIdx.x >> share.team_shift);
  const Format& format = share.job.from.format;
  const Team team(1 << share.team_shift);
  ptx::release_next_grid();
  if (prefetches && row < share.job.from.rows) prefetch_row(share.job.from, row, team);
  ptx::wait_for_previous_grid();
  if (row >= share.job.from.rows) return;
  const auto run = [&](auto folder) {
    if (!fold_row<decltype(folder)>(share.job, row, team, least_code)) *alarm = Folds::kAlarm;
  };
  if constexpr (Type == DType::e4m3) {
    if (share.job.method == Fold::Method::survey)
      return format.code == CodeType::e2m1 ? run(Fp4Survey()) : run(Fp8Survey());
    format.code == CodeType::e2m1 ? run(Fp4Folder()) : run(Fp8Folder());
  } else {
    visit_format(format.id, [&]<CodeType Code, ScaleType Scale>() {
      if constexpr (Scale != ScaleType::e4m3) {  // the formats for weights are widened instead
        static_assert(Scale == ScaleType::e8m0 || Scale == ScaleType::f32);
        run(HalfFolder<Code, std::conditional_t<Scale == ScaleType::e8m0, uint8_t, float>>());
      }
    });
  }
}

// The smallest team that loads its row in one batch, unless that would leave the device idle. A pass that
// `surveys` has too little to do in a row to pay for a block's barriers.
unsigned team_size(const Fold& job, DType type, bool surveys, const Device& device) {
  const int64_t loads = int64_t{job.from.columns} * size_of(type) / sizeof(uint4);
  const bool few = job.from.rows <= 4 * device.processors;
  const auto size =
      std::bit_ceil(static_cast<unsigned>(std::max<int64_t>(few ? loads : ceil_div(loads, kBatch), 8)));
  return size <= 32 ? size : ((size < kThreads || surveys) && !few ? 32 : kThreads);
}

}  // namespace

void fold(const Queue& queue, const Folds& folds, DType type, Accumulate accumulate) {
  // Beside 0.5, the subnormals' step is under the rounding of a 16-bit output.
  const uint32_t least_code = encode_e4m3(accumulate == Accumulate::precise ? 0.5F : 0.0625F);
  const bool surveys = std::ranges::count(folds.jobs, Fold::Method::survey, &Fold::method) > 0;
  Shares shares;
  unsigned blocks = 0;
  int64_t bytes = 0;
  for (size_t index = 0; index < shares.size(); ++index) {
    const unsigned team = team_size(folds.jobs[index], type, surveys, queue.device());
    shares[index] = {folds.jobs[index], std::countr_zero(team), blocks};
    const Codes& from = folds.jobs[index].from;
    bytes += from.rows * from.format.row_bytes(from.columns);
    blocks += ceil_div(from.rows, static_cast<int>(kThreads / team));
  }
  queue.launch(type == DType::f16 ? fold_rows<DType::f16> : fold_rows<DType::e4m3>,
               {.grid = blocks, .block = kThreads, .overlap = true}, shares, least_code, folds.alarm,
               bytes <= queue.device().cache_bytes / 4);
}

}  // namespace nb::gpu::linear
