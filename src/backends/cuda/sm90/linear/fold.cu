// Folds the block scales of MX rows into e4m3 codes, for tensor cores that have no block scaling:
//
//   code * 2^scale = (code * 2^(scale - base + headroom)) * 2^(base - headroom)
//
// with the row's largest scale as its base. MXFP4 stays exact while a row's scales span 14 binades.
// MXFP8 keeps what row-scaled FP8 would. A row that loses more gets a NaN factor, for compute_deferred.
//
// A warp takes a row, and a lane 16 elements at a time. Blocks of zeros may have any scale, which only
// their codes can tell; so a row that did not fit is tried again with those left out of its base.
#include <cuda_fp8.h>

#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/sm90/linear/decoders.cuh"

namespace nb::gpu::linear {
namespace {

constexpr int kWarps = 4;
constexpr int kBatch = 4;  // loads in flight
constexpr int kUnit = 16;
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

struct Fp4Folder {
  using Unit = uint2;
  static constexpr int kHeadroom = 6;
  static constexpr int kSpan = 14;

  __device__ static Folded fold(uint2 unit, int drop, uint32_t /*least_code*/) {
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
  static constexpr int kHeadroom = 0;
  static constexpr int kSpan = 0;

  __device__ static uint32_t scaled(uint32_t codes, __half2 factor) {
    const auto pair = [&](uint16_t two) -> uint32_t {
      return __nv_cvt_halfraw2_to_fp8x2(__hmul2(__nv_cvt_fp8x2_to_halfraw2(two, __NV_E4M3), factor),
                                        __NV_SATFINITE, __NV_E4M3);
    };
    return pair(codes) | pair(codes >> 16) << 16;
  }

  // Rounding among the subnormals counts as a loss only in a unit with no code of `least_code` or more.
  __device__ static Folded fold(uint4 unit, int drop, uint32_t least_code) {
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

template <class Folder>
__device__ void fold_row(const Fold& job, int row, uint32_t least_code) {
  using Unit = typename Folder::Unit;
  const int lane = threadIdx.x % 32;
  const int units = job.from.columns / kUnit;
  const auto* from = reinterpret_cast<const Unit*>(job.from.data + row * job.from.pitch);
  const auto* scales = static_cast<const uint8_t*>(job.from.scales) + int64_t{row} * job.from.row_scales;
  auto* to = reinterpret_cast<uint4*>(job.data) + int64_t{row} * units;
  // The row's first codes travel while its scales are searched.
  if (lane == 0 && job.data) ptx::bulk_prefetch(from, min(units, 32 * kBatch) * sizeof(Unit));
  ptx::wait_for_previous_grid();

  int base = 0;
  int least = kE8m0Nan;
#pragma unroll 8
  for (int block = lane; block < job.from.row_scales; block += 32) {
    base = max(base, scales[block]);
    least = min(least, scales[block]);
  }
  base = __reduce_max_sync(~0U, base);
  least = __reduce_min_sync(~0U, least);
  const auto in_range = [&] { return abs(base - kScaleBias - Folder::kHeadroom) <= kWidestExponent; };

  bool fits = !job.data && base - least <= Folder::kSpan && in_range();
  while (!fits && base != kE8m0Nan) {
    int needed = -1;  // the largest scale of a nonzero unit
    bool lossy = false;
    for (int first = lane; first < units; first += 32 * kBatch) {
      Unit batch[kBatch];
      int batch_scales[kBatch];
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        const int unit = min(first + 32 * index, units - 1);
        batch[index] = __ldcs(from + unit);
        batch_scales[index] = scales[unit / 2];
      }
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        if (first + 32 * index >= units) break;
        const Folded folded = Folder::fold(batch[index], max(base - batch_scales[index], 0), least_code);
        if (job.data) to[first + 32 * index] = folded.codes;
        lossy |= folded.lossy;
        if (folded.nonzero) needed = max(needed, batch_scales[index]);
      }
    }
    needed = __reduce_max_sync(~0U, needed);
    if (needed < 0) base = kScaleBias;
    fits = !__any_sync(~0U, lossy) && in_range();
    if (fits || needed == base) break;
    base = needed;
  }
  if (lane == 0)
    job.factors[row] = fits ? power_of_two(base - kScaleBias - Folder::kHeadroom) : __uint_as_float(kNanBits);
}

__global__ void __launch_bounds__(kWarps * 32)
    fold_rows(const __grid_constant__ Fold input, const __grid_constant__ Fold weight, uint32_t least_code) {
  const int line = blockIdx.x * kWarps + threadIdx.x / 32;
  const bool in_weight = line < weight.from.rows;
  const Fold& job = in_weight ? weight : input;
  const int row = in_weight ? line : line - weight.from.rows;
  ptx::release_next_grid();
  if (row >= job.from.rows) return;
  if (job.from.format.code == CodeType::e2m1) {
    fold_row<Fp4Folder>(job, row, least_code);
  } else {
    fold_row<Fp8Folder>(job, row, least_code);
  }
}

}  // namespace

void fold(const Queue& queue, const Fold& input, const Fold& weight, Accumulate accumulate) {
  // Beside 0.5, the subnormals' step is under the rounding of a 16-bit output.
  const uint32_t least_code = encode_e4m3(accumulate == Accumulate::precise ? 0.5F : 0.0625F);
  const unsigned blocks = ceil_div(input.from.rows + weight.from.rows, kWarps);
  queue.launch(fold_rows, {.grid = blocks, .block = kWarps * 32, .overlap = true}, input, weight, least_code);
}

}  // namespace nb::gpu::linear
