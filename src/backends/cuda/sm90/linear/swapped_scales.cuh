// The weights' block scales in the product with swapped operands. The lanes of a quad share out the loads for
// their rows, a step ahead of their use. A step is `Runs` runs of 128 elements, of four parts each.
#pragma once

#include <cuda_bf16.h>

#include "backends/cuda/sm90/linear/swapped_rows.cuh"
#include "backends/cuda/tile/group_scales.cuh"

namespace nb::gpu::linear {

// What a scale holds for. The epilogue applies those of whole rows. A run's is f32, a part's is of any float
// type, and NVFP4 has one for each half of a part.
enum class ScaleSpan : uint8_t { row, mx, run, part, half };

// Calls `use.operator()<Code, ScaleSpan>()` for a format. f16 lacks the range to decode MXFP4.
template <class T, class Use>
__device__ __forceinline__ void with_format(const Format& format, Use use) {
  visit_format(format.id, [&]<CodeType Code, ScaleType Scale>() {
    if constexpr (Scale == ScaleType::e8m0) {
      if constexpr (Code != CodeType::e2m1 || std::is_same_v<T, __nv_bfloat16>)
        use.template operator()<Code, ScaleSpan::mx>();
    } else if constexpr (Scale == ScaleType::e4m3) {
      use.template operator()<Code, ScaleSpan::half>();
    } else {
      static_assert(Scale == ScaleType::f32);
      if (format.block_columns == Format::kWhole) return use.template operator()<Code, ScaleSpan::row>();
      if constexpr (Code == CodeType::int4) {
        if (format.block_columns == 128 && !format.is_for_weights())
          return use.template operator()<Code, ScaleSpan::run>();
      }
      // FP8's blocks are all of 128.
      use.template operator()<Code, Code == CodeType::e4m3 ? ScaleSpan::run : ScaleSpan::part>();
    }
  });
}

// The weights of a quad: `first` is the row of its warp's first.
template <int Rows>
struct QuadWeights {
  const Codes& codes;
  const void* scales;
  const void* offsets;
  int first;

  __device__ int row(int index) const { return min(first + lane_row<Rows>(index), codes.rows - 1); }
  __device__ uint32_t start(int index) const {
    return static_cast<uint32_t>(row(index) >> codes.row_shift) * codes.row_scales;
  }
};

template <int Count>
struct Words {
  uint32_t words[Count];
};

// `fetch` may be given a step past the end. `take` returns the lane's share of the step last fetched.
template <ScaleSpan Kind, int Runs, int Rows>
class StepScales {
 public:
  template <class... Unused>
  __device__ explicit StepScales(const Unused&... /*source*/) {}
  __device__ void fetch(int /*step*/) {}
  __device__ Words<Runs> take() const { return {}; }
};

// A word for each run, of the row that has the lane's place in the quad.
template <int Runs, int Rows>
class StepScales<ScaleSpan::run, Runs, Rows> {
 public:
  __device__ explicit StepScales(const QuadWeights<Rows>& weights)
      : codes_(weights.codes),
        from_(static_cast<const uint32_t*>(weights.scales)),
        start_(kept(weights.start(threadIdx.x % Rows))) {}

  __device__ void fetch(int step) {
#pragma unroll
    for (int run = 0; run < Runs; ++run)
      next_.words[run] = ptx::load_cached(from_ + (start_ + min(step * Runs + run, codes_.row_scales - 1)));
  }
  __device__ Words<Runs> take() const { return next_; }

 private:
  const Codes& codes_;
  const uint32_t* from_;
  uint32_t start_;
  Words<Runs> next_;
};

// Likewise, with a byte for each part. They are cut from aligned words, unless one would cross an end of the
// array.
template <int Runs, int Rows>
class StepScales<ScaleSpan::mx, Runs, Rows> {
 public:
  __device__ explicit StepScales(const QuadWeights<Rows>& weights)
      : StepScales(weights.codes, weights.scales, weights.row(threadIdx.x % Rows)) {}

  // For any row of any matrix.
  __device__ StepScales(const Codes& codes, const void* scales, int row)
      : from_(static_cast<const uint8_t*>(scales) + kept(static_cast<uint32_t>(row) * codes.row_scales)),
        count_(codes.row_scales),
        inside_(__all_sync(~0U, offset() == 0 || (row > 0 && row + 1 < codes.rows))) {}

  __device__ void fetch(int step) {
    const uint8_t* from = from_ + step * 4 * Runs;
    if (inside_ && (step + 1) * 4 * Runs <= count_) {
      const auto* aligned = reinterpret_cast<const uint32_t*>(from - offset());
#pragma unroll
      for (int word = 0; word <= Runs; ++word) {
        if (word < Runs || offset() != 0) next_[word] = ptx::load_cached(aligned + word);
      }
    } else if (step * 4 * Runs < count_) {
      uint64_t bytes = 0;
#pragma unroll 1
      for (int index = min(4 * Runs, count_ - step * 4 * Runs) - 1; index >= 0; --index)
        bytes = bytes << 8 | from[index];
#pragma unroll
      for (int word = 0; word <= Runs; ++word)
        next_[word] = __funnelshift_l(word > 0 ? bytes >> 32 * (word - 1) : 0,
                                      word < Runs ? bytes >> 32 * word : 0, 8 * offset());
    }
  }

  __device__ Words<Runs> take() const {
    Words<Runs> taken;
#pragma unroll
    for (int run = 0; run < Runs; ++run)
      taken.words[run] = __funnelshift_r(next_[run], next_[run + 1], 8 * offset());
    return taken;
  }

 private:
  __device__ uint32_t offset() const { return reinterpret_cast<uintptr_t>(from_) % 4; }

  const uint8_t* from_;
  int count_;
  bool inside_;
  uint32_t next_[Runs + 1] = {};
};

// For each run and row, what the part that has the lane's place has in one of the weight's arrays, as stored.
template <ScaleSpan Kind, int Runs, int Rows>
  requires(Kind == ScaleSpan::part || Kind == ScaleSpan::half)
class StepScales<Kind, Runs, Rows> {
 public:
  __device__ explicit StepScales(const QuadWeights<Rows>& weights) : StepScales(weights, weights.scales) {}

  __device__ StepScales(const QuadWeights<Rows>& weights, const void* array)
      : codes_(weights.codes), from_(array) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) starts_[row] = weights.start(row);
  }

  __device__ void fetch(int step) {
    constexpr int kEach = Kind == ScaleSpan::half ? 2 : 1;
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const int column = (step * Runs + run) * 128 + threadIdx.x % 4 * 32;
      const uint32_t block = min(column >> codes_.column_shift, codes_.row_scales - kEach);
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        next_.words[Rows * run + row] =
            Kind == ScaleSpan::half ? tile::load_e4m3_pair(from_, starts_[row] + block)
                                    : tile::load_group(codes_.format.scale, from_, starts_[row] + block);
      }
    }
  }

  // A part's scale becomes f32.
  __device__ Words<Rows * Runs> take() const {
    Words<Rows * Runs> taken = next_;
    if constexpr (Kind == ScaleSpan::part) {
#pragma unroll
      for (uint32_t& word : taken.words) word = __float_as_uint(tile::group_value(codes_.format.scale, word));
    }
    return taken;
  }

 private:
  const Codes& codes_;
  const void* from_;
  uint32_t starts_[Rows];
  Words<Rows * Runs> next_ = {};
};

// Two of a word's MX scales, one in each half.
__device__ inline uint32_t scale_pair(uint32_t bytes, int pair) {
  return __byte_perm(bytes, 0, 0x4140 + 0x0202 * pair);
}

// Whether each byte is at most 128.
__device__ inline bool can_join(uint32_t bytes) {
  return (bytes & ((bytes & 0x7f7f7f7fU) + 0x7f7f7f7fU) & 0x80808080U) == 0;
}

}  // namespace nb::gpu::linear
