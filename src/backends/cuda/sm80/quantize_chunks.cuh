// A thread's share of a quantizer: four chunks of 8 elements, held in registers between finding their
// largest magnitude and writing their codes.
#pragma once

#include <bit>
#include <cstddef>

#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/sm80/row_team.cuh"
#include "backends/cuda/tile/decode.cuh"
#include "backends/cuda/tile/encode.cuh"
#include "backends/cuda/tile/turn.cuh"
#include "core/device.hpp"
#include "core/quantize.hpp"

namespace nb::gpu::sm80 {

constexpr int kChunk = 8;
constexpr int kChunksPerThread = 4;

struct QuantizeParams {
  const std::byte* input;
  int64_t input_pitch;
  std::byte* codes;
  int64_t codes_pitch;
  bool input_vectors;  // every chunk is whole, and aligned to 16 bytes
  bool codes_aligned;  // to a chunk's codes
  int64_t rows;
  int64_t columns;
  DType dtype;
  int hadamard;
  CodeType code;
  ScaleType scale;
  ScaleRule rule;
  float amax_limit;
  void* scales;
  const void* given_scales;  // or null
  int64_t scale_columns;
  int block_shift;     // log2 of a block's chunks, where it has a fixed width
  int64_t row_chunks;  // rounded up to whole blocks
  uint32_t* maxima;    // of the parts of a tensor that has one scale
  int maxima_count;
};

// An output with no format gets only the pointers and sizes.
inline QuantizeParams quantize_params(const QuantizeArgs& args) {
  QuantizeParams p{.input = args.input.data(),
                   .input_pitch = args.input.pitch(0),
                   .codes = args.out.data.data(),
                   .codes_pitch = args.out.data.pitch(0),
                   .input_vectors = args.input.alignment() == 16 && args.out.columns % kChunk == 0,
                   .rows = args.out.rows,
                   .columns = args.out.columns,
                   .dtype = args.input.dtype,
                   .rule = args.scale_rule,
                   .amax_limit = args.amax_limit,
                   .given_scales = args.given_scales ? args.given_scales->data() : nullptr};
  if (const auto& format = args.out.format) {
    const int block_chunks = std::max(format->block_columns / kChunk, 1);
    p.codes_aligned = args.out.data.alignment() >= format->row_bytes(kChunk);
    p.code = format->code;
    p.scale = format->scale;
    p.hadamard = format->hadamard;
    p.scales = args.out.scales.data();
    p.scale_columns = format->scale_columns(args.out.columns);
    p.block_shift = std::countr_zero(static_cast<unsigned>(block_chunks));
    p.row_chunks = round_up(std::max<int64_t>(ceil_div(args.out.columns, kChunk), 1), block_chunks);
  }
  return p;
}

// The block of a kernel with a team to a row. Few rows get a thread per chunk, since then only latency
// counts, unless they are turned.
inline dim3 row_block(int64_t rows, int64_t columns, bool turned, const Device& device, int most_threads) {
  const int each = rows < device.processors && !turned ? kChunk : kChunk * kChunksPerThread;
  return team_block(std::min<int64_t>(ceil_div(columns, each), most_threads));
}

// Chunk i starts at (row + i * row_step, column + i * column_step).
struct Walk {
  int64_t row;
  int64_t column;
  int row_step;
  int column_step;
};

// A thread's chunks of its team's row. Those that are turned lie as tile/turn.cuh has them in quads.
template <bool Turned>
__device__ inline Walk row_walk() {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if constexpr (!Turned) return {row, threadIdx.x * kChunk, 0, static_cast<int>(blockDim.x) * kChunk};
  return {row, threadIdx.x / 4 * kChunksPerThread * tile::kStretch + threadIdx.x % 4 * kChunk, 0,
          tile::kStretch};
}

// Divides by a block's scale, correctly rounded.
struct Divisor {
  float scale;
  float reciprocal;  // 0 unless tame

  __device__ static Divisor of(float scale, float amax) {
    const bool tame = scale >= (amax == 0 ? 0x1p-127F : 0x1p-60F) && scale <= 0x1p60F && amax <= 0x1p60F;
    return {scale, tame ? __frcp_rn(scale) : 0.0F};
  }

  __device__ Divisor of_quad_lane(int lane) const {
    return {__shfl_sync(0xffffffffU, scale, lane, 4), __shfl_sync(0xffffffffU, reciprocal, lane, 4)};
  }

  // No step of `divide` can overflow, or underflow enough to change a code.
  __device__ bool tame() const { return reciprocal != 0; }

  // One correction is enough (Brisebarre, Muller and Raina, 2004). Its signs are arranged to keep -0.
  __device__ float divide(float value) const {
    const float estimate = value * reciprocal;
    return fmaf(-fmaf(estimate, scale, -value), reciprocal, estimate);
  }
};

// Settles the scale at `index` from the bits of its block's largest magnitude. One thread `writes` it.
__device__ inline Divisor settle_scale(const QuantizeParams& p, int64_t index, uint32_t amax_bits,
                                       bool writes) {
  const float amax = __uint_as_float(amax_bits);
  const bool given = p.given_scales && is_finite(amax);
  switch (p.scale) {
    case ScaleType::e8m0: {
      const uint8_t byte = given ? static_cast<const uint8_t*>(p.given_scales)[index]
                                 : e8m0_scale(p.code, p.rule, amax, p.amax_limit);
      if (writes) static_cast<uint8_t*>(p.scales)[index] = byte;
      return Divisor::of(decode_e8m0(byte), amax);
    }
    case ScaleType::f32: {
      const float scale =
          given ? static_cast<const float*>(p.given_scales)[index] : f32_scale(p.code, amax, p.amax_limit);
      if (writes) static_cast<float*>(p.scales)[index] = scale;
      return Divisor::of(scale, amax);
    }
    case ScaleType::e4m3:  // these are quantize_weights.cu's
    case ScaleType::bf16:
    case ScaleType::f16:
      break;
  }
  __builtin_unreachable();
}

// Unless they were `Computed`, the rare slow path reads its elements again, which frees their registers.
template <DType Type, bool Computed = false>
class Chunks {
 public:
  static constexpr bool kTurned = false;
  static constexpr int kMostThreads = kMaxThreads;  // in a block, for their registers

  Chunks() = default;

  __device__ explicit Chunks(const uint4 (&vectors)[kChunksPerThread]) {
    static_assert(Computed && kSize == 2);
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) set_words(words_[i], vectors[i]);
  }

  // What lies outside the matrix reads as zeros.
  __device__ void load(const QuantizeParams& p, const Walk& walk) {
    const Extent extent(p, walk);
    const std::byte* from = source(p, walk, 0);
    const int64_t step = source(p, walk, 1) - from;
    if (p.input_vectors) {
#pragma unroll
      for (int i = 0; i < kChunksPerThread; ++i) {
#pragma unroll
        for (int half = 0; half < kWords / 4; ++half) {
          set_words(words_[i] + 4 * half,
                    extent.count(i) > 0 ? reinterpret_cast<const uint4*>(from + i * step)[half] : uint4{});
        }
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      const auto bits = [&](int j) -> uint32_t {
        return j < extent.count(i) ? reinterpret_cast<const Bits*>(from + i * step)[j] : 0;
      };
#pragma unroll
      for (int j = 0; j < kWords; ++j)
        words_[i][j] = kSize == 4 ? bits(j) : bits(2 * j) | bits(2 * j + 1) << 16;
    }
  }

  __device__ void unpack(tile::FloatChunk (&floats)[kChunksPerThread]) const {
#pragma unroll
    for (int i = 0; i < kChunksPerThread * kChunk; ++i)
      floats[i / kChunk].values[i % kChunk] = element(i / kChunk, i % kChunk);
  }

  // As the bits of an f32, whose order as integers puts infinities and NaN above all else.
  __device__ uint32_t amax(int i) const {
    uint32_t most = 0;
#pragma unroll
    for (const uint32_t word : words_[i]) {
      most = kSize == 4
                 ? __float_as_uint(ptx::max_or_nan(__uint_as_float(most), fabsf(__uint_as_float(word))))
                 : __vmaxu2(most, word & 0x7fff7fffU);
    }
    return kSize == 4 ? most : __float_as_uint(tile::unpack2(Type, max(most & 0xffffU, most >> 16)).x);
  }

  __device__ uint32_t amax() const { return max(max(amax(0), amax(1)), max(amax(2), amax(3))); }

  __device__ void store(const QuantizeParams& p, const Walk& walk,
                        const Divisor (&divisors)[kChunksPerThread]) const {
    const Extent extent(p, walk);
    unsigned left =
        visit_code(p.code, [&]<CodeType Code>() { return store_vectors<Code>(p, walk, extent, divisors); });
    for (; left != 0; left &= left - 1) {
      const int i = __ffs(static_cast<int>(left)) - 1;
      const float scale = pick(i, divisors[0].scale, divisors[1].scale, divisors[2].scale, divisors[3].scale);
      store_by_definition(p, walk, i, min(extent.count(i), kChunk), scale);
    }
  }

  __device__ void store(const QuantizeParams& p, const Walk& walk, const Divisor& divisor) const {
    store(p, walk, {divisor, divisor, divisor, divisor});
  }

 protected:
  __device__ void hold(const tile::FloatChunk (&floats)[kChunksPerThread]) {
    static_assert(Computed && kSize == 4);
#pragma unroll
    for (int i = 0; i < kChunksPerThread * kChunk; ++i)
      words_[i / kChunk][i % kChunk] = __float_as_uint(floats[i / kChunk].values[i % kChunk]);
  }

 private:
  static constexpr int kSize = size_of(Type);
  static constexpr int kWords = kChunk * kSize / 4;
  using Bits = std::conditional_t<kSize == 4, uint32_t, uint16_t>;

  // How far the matrix goes on from a walk's start.
  struct Extent {
    const Walk& walk;
    int rows;
    int columns;

    __device__ Extent(const QuantizeParams& p, const Walk& walk)
        : walk(walk),
          rows(static_cast<int>(min(p.rows - walk.row, int64_t{1} << 30))),
          columns(static_cast<int>(min(p.columns - walk.column, int64_t{1} << 30))) {}

    // The elements from chunk i's start to the end of its row; none or fewer if it lies outside.
    __device__ int count(int i) const {
      return i * walk.row_step < rows ? columns - i * walk.column_step : 0;
    }
  };

  __device__ static void set_words(uint32_t* words, uint4 vector) {
    words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
  }

  // An index into registers would put them in memory.
  template <class T>
  __device__ static T pick(int i, T first, T second, T third, T fourth) {
    return i < 2 ? (i == 0 ? first : second) : (i == 2 ? third : fourth);
  }

  __device__ static const std::byte* source(const QuantizeParams& p, const Walk& walk, int i) {
    return p.input + (walk.row + i * walk.row_step) * p.input_pitch +
           (walk.column + i * walk.column_step) * kSize;
  }

  __device__ static std::byte* destination(const QuantizeParams& p, const Walk& walk, int i, int bits) {
    return p.codes + (walk.row + i * walk.row_step) * p.codes_pitch +
           (walk.column + i * walk.column_step >> (bits == 4 ? 1 : 0));
  }

  __device__ float element(int i, int j) const {
    if constexpr (kSize == 4) return __uint_as_float(words_[i][j]);
    const float2 pair = tile::unpack2(Type, words_[i][j / 2]);
    return j % 2 == 0 ? pair.x : pair.y;
  }

  // Returns a bit for each chunk that it leaves: a row's partial one, unaligned codes, a scale that is not
  // tame.
  template <CodeType Code>
  __device__ unsigned store_vectors(const QuantizeParams& p, const Walk& walk, const Extent& extent,
                                    const Divisor (&divisors)[kChunksPerThread]) const {
    constexpr int kBits = code_bits(Code);
    std::byte* to = destination(p, walk, 0, kBits);
    const int64_t step = walk.row_step * p.codes_pitch + walk.column_step / kChunk * kBits;
    unsigned left = 0;
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i, to += step) {
      if (extent.count(i) < kChunk || !p.codes_aligned || !divisors[i].tame()) {
        if (extent.count(i) > 0) left |= 1U << i;
        continue;
      }
      float values[kChunk];
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        // FP4 scales are powers of two, whose reciprocals are exact.
        values[j] = Code == CodeType::e2m1 ? element(i, j) * divisors[i].reciprocal
                                           : divisors[i].divide(element(i, j));
      }
      if constexpr (kBits == 8) {
        *reinterpret_cast<uint2*>(to) = {tile::encode_word<Code>(values),
                                         tile::encode_word<Code>(values + 4)};
      } else {
        *reinterpret_cast<uint32_t*>(to) = tile::encode_word<Code>(values);
      }
    }
    return left;
  }

  __device__ float any_element(const QuantizeParams& p, const Walk& walk, int i, int j) const {
    if constexpr (!Computed) return tile::load_float(source(p, walk, i), Type, j);
    const auto of_chunk = [&](const uint32_t* words) {
      const int index = j * kSize / 4;
      const auto of_four = [&](const uint32_t* four) {
        return pick(index % 4, four[0], four[1], four[2], four[3]);
      };
      return index < 4 ? of_four(words) : of_four(words + kWords - 4);
    };
    const uint32_t word =
        pick(i, of_chunk(words_[0]), of_chunk(words_[1]), of_chunk(words_[2]), of_chunk(words_[3]));
    return kSize == 4 ? __uint_as_float(word) : tile::unpack2(Type, word >> j % 2 * 16).x;
  }

  __device__ void store_by_definition(const QuantizeParams& p, const Walk& walk, int i, int count,
                                      float scale) const {
    const int bits = code_bits(p.code);
    std::byte* to = destination(p, walk, i, bits);
    uint32_t byte = 0;
#pragma unroll 1
    for (int j = 0; j < (bits == 4 ? count + count % 2 : count); ++j) {
      const float quotient = j < count ? __fdiv_rn(any_element(p, walk, i, j), scale) : 0.0F;
      byte = (byte | uint32_t{encode_code(p.code, quotient)} << 8) >> bits;
      if (bits == 8 || j % 2 == 1) *to++ = static_cast<std::byte>(byte);
    }
  }

  uint32_t words_[kChunksPerThread][kWords];
};

// Where a row's neighbouring chunks lie.
enum class Spread : uint8_t { warp, half_warp, quads };

// Chunks of any float type, held as f32 after their turn. A whole warp loads them together.
template <Spread Over>
class TurnedChunks : public Chunks<DType::f32, true> {
  using Floats = tile::FloatChunk[kChunksPerThread];

 public:
  static constexpr bool kTurned = true;
  static constexpr int kMostThreads = kMaxThreads / 2;

  __device__ void load(const QuantizeParams& p, const Walk& walk) {
    constexpr int kLanes = Over == Spread::half_warp ? 16 : 32;
    Floats floats;
    load_floats(p, walk, floats);
    if (Over == Spread::half_warp && p.hadamard > kLanes * kChunk) {
      Floats far;
      load_floats(p, {walk.row, walk.column ^ kLanes * kChunk, walk.row_step, walk.column_step}, far);
      const float sign = (walk.column & kLanes * kChunk) != 0 ? -1.0F : 1.0F;
#pragma unroll
      for (int i = 0; i < kChunksPerThread; ++i)
        floats[i].apply(far[i], [=](float own, float other) { return fmaf(own, sign, other); });
    }
    if constexpr (Over == Spread::quads) {
      tile::turn_in_quads(floats, p.hadamard);
    } else {
      tile::turn_across_lanes(floats, p.hadamard, kLanes);
    }
    hold(floats);
  }

 private:
  __device__ static void load_floats(const QuantizeParams& p, const Walk& walk, Floats& floats) {
    const auto load_as = [&](auto stored) {
      stored.load(p, walk);
      stored.unpack(floats);
    };
    if (p.dtype == DType::bf16) return load_as(Chunks<DType::bf16>());
    if (p.dtype == DType::f16) return load_as(Chunks<DType::f16>());
    load_as(Chunks<DType::f32>());
  }
};

}  // namespace nb::gpu::sm80
