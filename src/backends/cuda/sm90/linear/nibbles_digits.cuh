// The product of one token with turned four-bit integers, in INT8. It has about half the instructions of the
// product in f16, and a block prepares its token in one pass.
//
// A byte of weights is 16 * high + low. It meets `odd`, the element of its high nibble, as it is stored. Its
// low nibble alone then meets 16 * even - odd, which leaves 16 * (high * odd + low * even). Both factors are
// integers under a unit for each run of 128, in which odd elements have 12 bits and even ones 16.
//
// Each factor's two digits take two columns of mma.sync, and each 64 elements of a step have their own pair
// of columns. So a lane's sums are those of one group, and it applies that group's scale and offset itself.
#pragma once

#include "backends/cuda/sm90/linear/nibbles_scales.cuh"
#include "backends/cuda/sm90/linear/swapped_input.cuh"
#include "backends/cuda/tile/quad.cuh"

namespace nb::gpu::linear {

// It takes the place of a PreparedStep.
struct DigitStep {
  static constexpr int kGroup = 64;

  // By group, digit (the high one first) and place in a quad: the odd elements of the group's two words of
  // weights, then their second factors.
  uint4 digits[kNibbleStep / kGroup][2][4];
  struct alignas(16) {
    float unit;
    float sum;  // of the elements, in that unit, times -8 if the weights have no offsets
  } groups[kNibbleStep / kGroup];
};
static_assert(sizeof(DigitStep) == sizeof(PreparedStep));

// A bf16 token, with the RMS norm that `params.norm` may have. The norm's factor is left for the sums.
class DigitToken {
  using Block = Digits::Block;
  using Bits = uint4[4];
  static constexpr int kRows = Digits::kRows;
  static constexpr int kRun = InputRuns<Block>::kRun;

 public:
  __device__ explicit DigitToken(const Block& block)
      : block_(block),
        params_(block.params),
        first_step_(block.first_step(blockIdx.x)),
        shared_(*reinterpret_cast<PreparedTokens*>(block.input(0))) {}

  // By all consumers, which wait for the previous grid in it. `asked` is called once the input is on its way.
  // A barrier must follow.
  template <class Asked>
  __device__ __forceinline__ void prepare(Asked asked) const {
    const uint8_t* input = params_.input.data + block_.first_token() * params_.input.pitch;
    const uint8_t* gains = params_.norm.gain.row(block_.first_token());
    const int quads = 8 * block_.consumer_warps();
    const int end = 2 * block_.first_step(blockIdx.x + 1);
    int run = 2 * first_step_ + static_cast<int>(threadIdx.x / 4);
    const int gain_column = run * kRun + tile::member() * tile::kStretch;
    if (gains != nullptr && gain_column < params_.input.columns) ptx::prefetch_to_l2(gains + 2 * gain_column);
    ptx::wait_for_previous_grid();
    Bits bits;
    Bits gain_bits;
    const auto fetch = [&] {
      load(run < end ? input : nullptr, run, bits);
      load(run < end ? gains : nullptr, run, gain_bits);
    };
    fetch();
    asked();
#pragma unroll 1
    for (; __any_sync(~0U, run < end); run += quads, fetch()) {
      if (gains != nullptr) apply_gains<tile::bf16>(bits, gain_bits, params_.norm);
      Digits::TurnedRun turned;
      Digits::turn<tile::bf16>(bits, params_.weight.format.hadamard, turned);
      encode(turned, run, run < end);
    }
    if (params_.norm.kind != Norm::none) measure(input);
  }

  // After that barrier.
  __device__ __forceinline__ void multiply(Block::Walk walk, const QuadTable<kRows>& table,
                                           Block::Sums& sums) const {
    using Table = QuadTable<kRows>;
    // For ldmatrix, which gives an operand as it is: a group's 32 bytes of two rows.
    const uint32_t matrix = threadIdx.x % 32 / 8;
    const uint32_t weights = kept(tile::swizzled<kMmaStepBytes>(
        walk.row + quad_row<kRows>(threadIdx.x % 8, matrix % 2), matrix / 2 * 16));
    const float factor = norm_factor();
    float totals[kRows] = {};  // of the lane's group in each step
#pragma unroll 1
    for (; walk.step < walk.end; block_.advance(walk)) {
      const DigitStep& input = step(walk.step);
      const uint4 own = input.digits[tile::quad() / 2][tile::quad() % 2][tile::member()];
      const auto [unit, sum] = input.groups[tile::member()];
      const int byte = table.byte_of(walk.step * kNibbleStep + tile::member() * DigitStep::kGroup);
      const uint32_t stage = ptx::shared_address(block_.weights(walk.stage)) + weights;
      int32_t parts[2][4] = {};
      block_.ring().wait(walk.at);
#pragma unroll
      for (int group = 0; group < kNibbleStep / DigitStep::kGroup; ++group) {
        const uint4 factors = tile::quad() / 2 == group ? own : uint4{};
#pragma unroll
        for (int slice = 0; slice < 2; ++slice) {
          constexpr uint32_t kLow = 0x0f0f0f0f;
          const uint4 bytes =
              ptx::load_matrices(stage ^ tile::swizzled<kMmaStepBytes>(2 * slice, 32 * group));
          ptx::mma_uint8(parts[slice], bytes, {factors.x, factors.y});
          ptx::mma_uint8(parts[slice], {bytes.x & kLow, bytes.y & kLow, bytes.z & kLow, bytes.w & kLow},
                         {factors.z, factors.w});
        }
      }
      block_.release_read(walk);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const auto term = [&](Table::Array array) {
          return __uint_as_float(table.at<uint16_t>(array, row, byte) << 16);
        };
        const float scale = term(Table::kScales);
        const float offset = table.has_offsets() ? term(Table::kOffsets) : scale;
        totals[row] = fmaf(fmaf(Digits::joined(parts, row), scale, sum * offset), unit, totals[row]);
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) sums.at(row, 0) = tile::quad_sum(totals[row]) * factor;
  }

 private:
  __device__ DigitStep& step(int index) const {
    return reinterpret_cast<DigitStep*>(&shared_ + 1)[index - first_step_];
  }

  // The lane's chunks of a run. Past the row's end, and of no row, they are zeros.
  __device__ void load(const uint8_t* row, int run, Bits& bits) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = run * kRun + i * tile::kStretch + tile::member() * tile::FloatChunk::kSize;
      bits[i] = row != nullptr && column < params_.input.columns
                    ? *reinterpret_cast<const uint4*>(row + 2 * column)
                    : uint4{};
    }
  }

  // Leaves each warp's share of the whole row's squares. The last warps, the least busy, come first.
  __device__ void measure(const uint8_t* input) const {
    const int quads = 8 * block_.consumer_warps();
    float squares = 0;
#pragma unroll 1
    for (int run = quads - 1 - static_cast<int>(threadIdx.x / 4); run * kRun < params_.input.columns;
         run += quads) {
      Bits bits;
      load(input, run, bits);
#pragma unroll
      for (const uint4 pairs : bits) squares += tile::FloatChunk::unpack(DType::bf16, pairs).squares();
    }
    shared_.of_warps[threadIdx.x / 32].x = tile::lanes_sum(squares);
  }

  __device__ float norm_factor() const {
    const SwappedNorm& norm = params_.norm;
    if (norm.kind == Norm::none) return 1;
    float squares = 0;
#pragma unroll
    for (int warp = 0; warp < kMmaWarps; ++warp)
      squares += warp < block_.consumer_warps() ? shared_.of_warps[warp].x : 0;
    return rsqrtf(fmaf(squares, norm.per_column, norm.epsilon));
  }

  // By whole warps. A run's unit is NaN unless all of it is finite.
  __device__ void encode(const Digits::TurnedRun& turned, int run, bool is_present) const {
    constexpr float kLargestOdd = 1900;       // 17 times that has two digits
    constexpr float kLeastBound = 0x1p-112F;  // for a run of zeros
    const float largest = ptx::max_or_nan(turned.largest, kLeastBound);
    const float inverse = ptx::reciprocal(largest * (1 / kLargestOdd));
    const float unit = fmaf(largest, 0, largest) * (turned.factor * (1 / (16 * kLargestOdd)));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint2 odds[2];
      uint2 rests[2];
      float sum = 0;  // of integers, and exact
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        const auto& values = turned.values[2 * half + word].values;
        float odd[4];
        float rest[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          odd[i] = fmaf(values[2 * i + 1], inverse, Digits::kShift);
          const float whole = odd[i] - Digits::kShift;
          rest[i] = fmaf(values[2 * i], 16 * inverse, Digits::kShift - whole);
          sum += fmaf(whole, 17, rest[i] - Digits::kShift);
        }
        odds[word] = Digits::split(odd);
        rests[word] = Digits::split(rest);
      }
      sum = tile::quad_sum(sum) * (params_.weight.format.has_offsets() ? 1 : -kInt4Bias);
      if (!is_present) continue;
      DigitStep& to = step(run / 2);
      const int group = run % 2 * 2 + half;
      to.digits[group][0][tile::member()] = {odds[0].x, odds[1].x, rests[0].x, rests[1].x};
      to.digits[group][1][tile::member()] = {odds[0].y, odds[1].y, rests[0].y, rests[1].y};
      to.groups[group] = {unit, sum};
    }
  }

  const Block& block_;
  const SwappedParams& params_;
  int first_step_;
  PreparedTokens& shared_;
};

}  // namespace nb::gpu::linear
