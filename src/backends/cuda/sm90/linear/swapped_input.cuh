// A block of the product with swapped operands may prepare its own input: normalize it, turn it, and keep all
// of its steps in shared memory as bf16, or as digits. That saves a launch for each, and the weights stream
// in meanwhile.
//
// A quad keeps to one token, and takes runs of 128 elements as tile/turn.cuh lays them out. It copies them to
// their place in the stages, and rewrites them there. A norm needs whole rows, so then the block copies the
// steps of the other splits too, and the runs' moments are exchanged through the padding behind each step.
#pragma once

#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/sm90/linear/swapped_digits.cuh"
#include "backends/cuda/tile/decode.cuh"
#include "backends/cuda/tile/moments.cuh"

namespace nb::gpu::linear {

// Changes four pairs of 16-bit floats, each by its pair of `terms`.
template <class Change>
__device__ inline void apply_pairs(uint4& pairs, uint4 terms, Change change) {
  pairs = {change(pairs.x, terms.x), change(pairs.y, terms.y), change(pairs.z, terms.z),
           change(pairs.w, terms.w)};
}

template <class T>
__device__ inline void apply_gains(uint4 (&bits)[4], const uint4 (&gains)[4], const SwappedNorm& norm) {
  const uint32_t kept = norm.adds_one ? ~0U : 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    apply_pairs(bits[i], gains[i],
                [=](uint32_t x, uint32_t gain) { return tile::detail::fma2<T>(x, gain, x & kept); });
}

template <class Block>
class InputRuns {
 public:
  static constexpr int kRun = 4 * tile::kStretch;
  static constexpr int kRunBytes = 2 * kRun;
  using Bits = uint4[4];

  __device__ explicit InputRuns(const Block& block)
      : block_(block),
        params_(block.params),
        shift_(block.layout.run_shift),
        first_(block.first_step(blockIdx.x) << shift_),
        end_(block.first_step(blockIdx.x + 1) << shift_),
        stride_(8 * block.consumer_warps() / block.tokens()),
        turn_(threadIdx.x / 4 / block.tokens()),
        token_(threadIdx.x / 4 - turn_ * block.tokens()),
        row_(block.prepared_input(0) + token_ * mma_input_pitch(kRunBytes << shift_)) {}

  // By all consumers, which wait for the previous grid in it. A barrier must follow.
  __device__ __forceinline__ void prepare() const {
    const SwappedNorm& norm = params_.norm;
    const bool norms = norm.kind != Norm::none;
    const int all = block_.layout.steps << shift_;
    const int token = block_.first_token() + token_;
    const uint8_t* gains = norm.gain.row(token);
    const uint8_t* from = params_.input.data + token * params_.input.pitch;
    // Whatever has left L2 would otherwise wait behind the weights.
#pragma unroll 1
    for (int run = first_ + turn_; turn_ < stride_ && run < end_; run += stride_) {
      const int byte = byte_of(run, threadIdx.x % 4, 0);
      if (blockIdx.z % 8 == 0) ptx::prefetch_to_l2(from + byte);
      if (gains != nullptr) ptx::prefetch_to_l2(gains + byte);
    }
    ptx::wait_for_previous_grid();
#pragma unroll 1
    for (int run = (norms ? 0 : first_) + turn_; turn_ < stride_ && run < (norms ? all : end_);
         run += stride_) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::copy_16_async(ptx::shared_address(place(run, i)), from + byte_of(run, i),
                           holds(run, i) ? 16 : 0);
    }
    ptx::commit_copies();
    if (params_.input_type == DType::bf16) return rewrite<tile::bf16>(gains, norm.offset.row(token));
    rewrite<tile::f16>(gains, norm.offset.row(token));
  }

  // By all consumers: calls `use` with a run, its bits and whether it is present, until none is in the warp.
  template <class Use>
  __device__ __forceinline__ void for_each(int first, int end, Use use) const {
#pragma unroll 1
    for (int run = first + turn_; __any_sync(~0U, turn_ < stride_ && run < end); run += stride_) {
      const bool present = turn_ < stride_ && run < end;
      Bits bits;
#pragma unroll
      for (int i = 0; i < 4; ++i) bits[i] = *place(present ? run : first, i);
      use(run, bits, present);
    }
  }

  // The start of the token's bytes for the step that has a run.
  __device__ uint8_t* step_of(int run) const { return row_ + (run >> shift_) * block_.layout.input_stage; }
  // Of the lane's chunk in a stretch of the run.
  __device__ uint4* place(int run, int stretch) const {
    return reinterpret_cast<uint4*>(step_of(run) + (run & shift_) * kRunBytes) + 4 * stretch +
           threadIdx.x % 4;
  }

 private:
  // A run's part of the padding: 32 bytes, of which these are the first 16.
  __device__ tile::Moments& moments(int run) const {
    return *reinterpret_cast<tile::Moments*>(step_of(run) + (kRunBytes << shift_) +
                                             (run & shift_) * kRunBytes / 8);
  }

  // K is a multiple of a stretch. Past its end, any address in the row will do.
  __device__ bool holds(int run, int stretch) const {
    return run * kRun + stretch * tile::kStretch < params_.input.columns;
  }
  __device__ int byte_of(int run, int stretch, int member = threadIdx.x % 4) const {
    return 2 * min(run * kRun + stretch * tile::kStretch, params_.input.columns - tile::kStretch) +
           16 * member;
  }
  __device__ void load_term(const uint8_t* row, int run, Bits& bits) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = *reinterpret_cast<const uint4*>(row + byte_of(run, i));
  }

  template <class T>
  __device__ __forceinline__ tile::Normalizer measure() const {
    const SwappedNorm& norm = params_.norm;
    const int all = block_.layout.steps << shift_;
    for_each(0, all, [&](int run, const Bits& bits, bool present) {
      tile::QuadRun unused;
      const int count = min(max(params_.input.columns - run * kRun, 0), kRun);
      const tile::Moments own = tile::measure_run<T>(bits, count, norm.kind == Norm::layer, unused);
      if (present && threadIdx.x % 4 == 0) moments(run) = own;
    });
    block_.sync_consumers();
    tile::MomentSum sum(moments(0));
#pragma unroll 4
    for (int run = threadIdx.x % 4; run < all; run += 4) sum.add(moments(run));
    return sum.over_quad(0, norm.per_column, norm.epsilon);
  }

  // The terms are applied in T, two at a time.
  template <class T>
  __device__ __forceinline__ void rewrite(const uint8_t* gains, const uint8_t* offsets) const {
    using namespace tile::detail;
    const SwappedNorm& norm = params_.norm;
    const int hadamard = params_.weight.format.hadamard;
    __builtin_assume(hadamard <= kRun);
    Bits next_gains = {};
    if (gains != nullptr) load_term(gains, first_ + turn_, next_gains);
    ptx::wait_for_copies<0>();
    tile::Normalizer normalizer{};
    if (norm.kind != Norm::none) normalizer = measure<T>();

    for_each(first_, end_, [&](int run, Bits& bits, bool present) {
      if (norm.kind != Norm::none) {
#pragma unroll
        for (uint4& pairs : bits) {
          tile::FloatChunk chunk = tile::FloatChunk::unpack(tile::kTypeOf<T>, pairs);
          chunk.apply(normalizer);
          pairs = chunk.pack(tile::kTypeOf<T>);
        }
        if (gains != nullptr) {
          apply_gains<T>(bits, next_gains, norm);
          load_term(gains, run + stride_, next_gains);
        }
        if (offsets != nullptr) {
          Bits terms;
          load_term(offsets, run, terms);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            apply_pairs(bits[i], terms[i], [](uint32_t x, uint32_t more) { return add2<T>(x, more); });
        }
        if (!holds(run, 3)) {
#pragma unroll
          for (int i = 0; i < 4; ++i) bits[i] = holds(run, i) ? bits[i] : uint4{};
        }
      }
      if (Block::Sums::kTurns == 2 && block_.layout.digits) {
        Digits::TurnedRun turned;
        Digits::turn<T>(bits, hadamard, turned);
        const float unit = Digits::encode(turned, bits);
        if (present) *reinterpret_cast<float*>(step_of(run) + Digits::kUnitOffset) = unit;
      } else if (hadamard != 0) {
        tile::QuadRun turned;
        tile::turn_by_products<T>(bits, hadamard, turned);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          turned[i].apply([factor = turn_factor(hadamard)](float value) { return value * factor; });
          bits[i] = turned[i].pack(DType::bf16);
        }
      } else if constexpr (!kIsBf16<T>) {
#pragma unroll
        for (uint4& pairs : bits) pairs = tile::FloatChunk::unpack(DType::f16, pairs).pack(DType::bf16);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (present) *place(run, i) = bits[i];
      }
    });
  }

  const Block& block_;
  const SwappedParams& params_;
  int shift_;  // from a run to its step: 0 or 1
  int first_;  // of the block's own runs
  int end_;
  int stride_;  // the quads that share a token
  int turn_;    // this one's place among them; the few quads past `stride_` are idle
  int token_;
  uint8_t* row_;
};

}  // namespace nb::gpu::linear
