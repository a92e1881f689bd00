// Folds block scales into e4m3 or f16 rows, for tensor cores that have no block scaling:
//
//   code * 2^scale = (code * 2^(scale - base + headroom)) * 2^(base - headroom)
//
// with the exponent of the row's largest scale as its base. In e4m3, MXFP4 stays exact while a row's scales
// span 14 binades, and MXFP8 keeps what row-scaled FP8 would. In f16 every format may span 20. A row that
// loses more gets a NaN factor, for compute_deferred.
//
// A team takes a row, and a thread 16 bytes of the result at a time. Blocks of zeros may have any scale,
// which only their codes can tell; so a row that did not fit is tried again with those left out of its base.
#include <cuda_fp8.h>

#include <algorithm>
#include <bit>

#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm90/linear/decoders.cuh"

namespace nb::gpu::linear {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 4;  // loads in flight
constexpr int kScaleBias = 127;
constexpr int kWidestExponent = 56;  // a sum times two such factors stays a normal f32
constexpr uint32_t kMagnitudes = 0x7f7f7f7f;

struct Folded {
  uint4 codes;
  bool nonzero;
  bool lossy;
};

// 2^exponent, or 0 if that is too small.
__device__ float power_of_two(int exponent) { return __int_as_float(max(exponent + kScaleBias, 0) << 23); }

// Of an MX scale or an f32 one, which have the same bias and mark NaN alike.
__device__ int exponent_of(uint8_t scale) { return scale; }
__device__ int exponent_of(float scale) { return __float_as_uint(scale) >> 23 & 0xff; }

__device__ float mantissa_of(uint8_t /*scale*/) { return 1; }
__device__ float mantissa_of(float scale) {
  return scale == 0 ? 0 : __uint_as_float((__float_as_uint(scale) & ~kInfinityBits) | kScaleBias << 23);
}

// A folder turns a `Unit` of codes, whose scale is `drop` binades under the base, into 16 bytes.
struct Fp4Folder {
  using Unit = uint2;
  using Scale = uint8_t;
  static constexpr int kElements = 16;
  static constexpr int kHeadroom = 6;
  static constexpr int kSpan = 14;

  __device__ static Folded fold(Unit unit, Scale /*scale*/, int drop, uint32_t /*least_code*/) {
    const uint2 table = Fp4AsFp8::table(power_of_two(kHeadroom - drop));
    const auto four = [&](uint32_t nibbles) { return Fp4AsFp8::four(nibbles, table); };
    const bool nonzero = ((unit.x | unit.y) & 0x77777777U) != 0;
    return {{four(unit.x), four(unit.x >> 16), four(unit.y), four(unit.y >> 16)},
            nonzero,
            nonzero && drop > kSpan};
  }
};

struct Fp8Folder {
  using Unit = uint4;
  using Scale = uint8_t;
  static constexpr int kElements = 16;
  static constexpr int kHeadroom = 0;

  __device__ static uint32_t scaled(uint32_t codes, __half2 factor) {
    const auto pair = [&](uint16_t two) -> uint32_t {
      return __nv_cvt_halfraw2_to_fp8x2(__hmul2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3), factor),
                                        __NV_SATFINITE, __NV_E4M3);
    };
    return pair(codes) | pair(codes >> 16) << 16;
  }

  // Rounding among the subnormals counts as a loss only in a unit with no code of `least_code` or more.
  __device__ static Folded fold(Unit unit, Scale /*scale*/, int drop, uint32_t least_code) {
    const auto apply = [](uint4 codes, int exponent) {
      const __half2 factor = __float2half2_rn(power_of_two(exponent));
      return uint4{scaled(codes.x, factor), scaled(codes.y, factor), scaled(codes.z, factor),
                   scaled(codes.w, factor)};
    };
    const uint4 codes = apply(unit, -drop);
    const auto large = [&](uint32_t word) {
      return (word & kMagnitudes) + (0x80 - least_code) * 0x01010101U;
    };
    const bool nonzero = ((unit.x | unit.y | unit.z | unit.w) & kMagnitudes) != 0;
    bool lossy =
        nonzero && ((large(codes.x) | large(codes.y) | large(codes.z) | large(codes.w)) & ~kMagnitudes) == 0;
    if (lossy) {
      const uint4 back = apply(codes, min(drop, 15));
      lossy = drop > 15 || back.x != unit.x || back.y != unit.y || back.z != unit.z || back.w != unit.w;
    }
    return {codes, nonzero, lossy};
  }
};

template <CodeType Code, class StoredScale>
struct HalfFolder {
  using Unit = std::conditional_t<tile::code_bits(Code) == 4, uint32_t, uint2>;
  using Scale = StoredScale;
  static constexpr int kElements = 8;
  static constexpr int kHeadroom = 6;
  static constexpr int kSpan = 20;

  __device__ static Folded fold(Unit unit, Scale scale, int drop, uint32_t /*least_code*/) {
    const uint4 codes = tile::decode8<tile::f16, Code>(uint2{unit});
    const float mantissa = mantissa_of(scale);
    const float factor = mantissa * power_of_two(kHeadroom - drop);
    const auto scaled = [&](uint32_t pair) {
      const float2 values = tile::unpack2<tile::f16>(pair);
      return tile::pack2<tile::f16>(values.x * factor, values.y * factor);
    };
    const bool nonzero = ((codes.x | codes.y | codes.z | codes.w) & 0x7fff7fffU) != 0 && mantissa != 0;
    return {{scaled(codes.x), scaled(codes.y), scaled(codes.z), scaled(codes.w)},
            nonzero,
            nonzero && drop > kSpan};
  }
};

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

  // The row's first codes travel while its scales are searched.
  load(team.thread);
  bool loaded = true;
  int base = 0;
#pragma unroll 4
  for (int block = team.thread; block < job.from.row_scales; block += team.size)
    base = max(base, exponent_of(scales[block]));
  base = team.max(base);
  const auto in_range = [&] { return abs(base - kScaleBias - Folder::kHeadroom) <= kWidestExponent; };

  bool fits = false;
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
        to[first + team.size * index] = folded.codes;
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

template <DType Type>
__global__ void __launch_bounds__(kThreads, 8)
    fold_rows(const __grid_constant__ Shares shares, uint32_t least_code, uint32_t* alarm) {
  const Share& share = shares[(blockIdx.x >= shares[1].first_block) + (blockIdx.x >= shares[2].first_block)];
  const int row =
      (blockIdx.x - share.first_block) * (kThreads >> share.team_shift) + (threadIdx.x >> share.team_shift);
  const Format& format = share.job.from.format;
  ptx::release_next_grid();
  ptx::wait_for_previous_grid();
  if (row >= share.job.from.rows) return;
  const auto run = [&](auto folder) {
    if (!fold_row<decltype(folder)>(share.job, row, Team(1 << share.team_shift), least_code))
      *alarm = Folds::kAlarm;
  };
  if constexpr (Type == DType::e4m3) {
    format.code == CodeType::e2m1 ? run(Fp4Folder()) : run(Fp8Folder());
  } else if (format.scale == ScaleType::e8m0) {
    format.code == CodeType::e2m1 ? run(HalfFolder<CodeType::e2m1, uint8_t>())
                                  : run(HalfFolder<CodeType::e4m3, uint8_t>());
  } else if (format.code == CodeType::e4m3) {
    run(HalfFolder<CodeType::e4m3, float>());
  } else {
    format.code == CodeType::int4 ? run(HalfFolder<CodeType::int4, float>())
                                  : run(HalfFolder<CodeType::int8, float>());
  }
}

// The smallest team that loads its row in one batch, unless that would leave the device idle.
unsigned team_size(const Fold& job, DType type, const Device& device) {
  const int64_t loads = int64_t{job.from.columns} * size_of(type) / sizeof(uint4);
  const bool few = job.from.rows <= 4 * device.processors;
  const auto size =
      std::bit_ceil(static_cast<unsigned>(std::max<int64_t>(few ? loads : ceil_div(loads, kBatch), 8)));
  return size <= 32 ? size : (size < kThreads && !few ? 32 : kThreads);
}

}  // namespace

void fold(const Queue& queue, const Folds& folds, DType type, Accumulate accumulate) {
  // Beside 0.5, the subnormals' step is under the rounding of a 16-bit output.
  const uint32_t least_code = encode_e4m3(accumulate == Accumulate::precise ? 0.5F : 0.0625F);
  Shares shares;
  unsigned blocks = 0;
  for (size_t index = 0; index < shares.size(); ++index) {
    const unsigned team = team_size(folds.jobs[index], type, queue.device());
    shares[index] = {folds.jobs[index], std::countr_zero(team), blocks};
    blocks += ceil_div(folds.jobs[index].from.rows, static_cast<int>(kThreads / team));
  }
  queue.launch(type == DType::f16 ? fold_rows<DType::f16> : fold_rows<DType::e4m3>,
               {.grid = blocks, .block = kThreads, .overlap = true}, shares, least_code, folds.alarm);
}

}  // namespace nb::gpu::linear
