// The product of up to 16 tokens with four-bit weights in groups, by mma.sync, with swapped operands. Its
// time should be that of reading the weights, which leaves few instructions for each. So all the work that
// can be is moved to the input, which is small and is prepared once.
//
// The input becomes f16, under a power of two for each token. A nibble that is masked out of its word
// is then already an operand: the subnormal f16 code * 2^-24, or 16 times that in the upper half of a byte,
// where the input is divided by 16. Scales are applied to the sums of their groups. Offsets meet the sums of
// the input's groups, in one more product for each step.
//
// An NVFP4 code times its scale is exact in f16, so that format needs no sums of groups.
//
// Limits: K a multiple of 32.
#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/sm90/linear/nibbles.hpp"
#include "backends/cuda/sm90/linear/swapped_block.cuh"
#include "backends/cuda/tile/group_scales.cuh"
#include "backends/cuda/tile/swizzle.hpp"
#include "backends/cuda/tile/turn.cuh"

namespace nb::gpu::linear {
namespace {

using tile::f16;
using tile::FloatChunk;
using tile::detail::twice;

constexpr int kRows = kMmaWarpRows / 8;
constexpr int kPrepareThreads = 512;
constexpr int kHeadroom = 14;  // a token's largest magnitude gets at most this exponent
constexpr float kIntegerUnit = 0x1p-24F;
constexpr float kFp4Unit = 0x1p-14F;
template <int Tokens>
using Block = SwappedBlock<Tokens, kRows>;

// By a whole warp, whose lanes hold a step's elements in order. `exponent` is that of the token's factor,
// with its bias.
__device__ void prepare_step(FloatChunk chunk, uint32_t exponent, const Format& weight, PreparedStep& to) {
  const int lane = threadIdx.x % 32;
  const float multiplier = __uint_as_float((2 * 127 + kHeadroom - exponent) << 23);
  chunk.apply([=](float value) { return value * multiplier; });

  const auto& at = chunk.values;
  const bool integers = weight.code == CodeType::int4;
  const float odd = integers ? 1.0F / 16 : 1.0F;
  // With NVFP4 a lane multiplies runs of 32, and a quad's places are together.
  to.halves[integers ? lane : lane / 16 * 16 + lane % 4 * 4 + lane / 4 % 4] = {
      tile::pack2<f16>(at[0], at[4]), tile::pack2<f16>(at[1] * odd, at[5] * odd),
      tile::pack2<f16>(at[2], at[6]), tile::pack2<f16>(at[3] * odd, at[7] * odd)};
  if (!integers) return;
  float sum = ((at[0] + at[1]) + (at[2] + at[3])) + ((at[4] + at[5]) + (at[6] + at[7]));
  const int lanes = summed_columns(weight) / FloatChunk::kSize;
  sum += __shfl_xor_sync(~0U, sum, 1);
  sum += __shfl_xor_sync(~0U, sum, 2);
  if (lanes == 8) sum += __shfl_xor_sync(~0U, sum, 4);
  to.sums[lanes == 8 ? lane / 8 : lane / 4] = tile::split_scale(__float_as_uint(sum * kIntegerUnit));
}

// By a whole block: a biased exponent that no element of the row exceeds after its turn.
__device__ uint32_t bounding_exponent(const uint4* row, int vectors, DType type, int hadamard) {
  __shared__ uint32_t of_warps[kPrepareThreads / 32];
  uint32_t most = 0;
#pragma unroll 4
  for (int index = threadIdx.x; index < vectors; index += kPrepareThreads) {
    const uint4 bits = row[index];
    for (const uint32_t pair : {bits.x, bits.y, bits.z, bits.w}) most = __vmaxu2(most, pair & twice(0x7fff));
  }
  of_warps[threadIdx.x / 32] = __reduce_max_sync(~0U, max(most & 0xffffU, most >> 16));
  __syncthreads();
  most = __reduce_max_sync(~0U, of_warps[threadIdx.x % (kPrepareThreads / 32)]);
  const uint32_t growth = hadamard == 0 ? 0 : 4;
  return min(max((__float_as_uint(tile::unpack2(type, most).x) >> 23) + growth, kHeadroom + 1U), 254U);
}

// A warp takes one step. The grid's rows are the tokens.
__global__ void __launch_bounds__(kPrepareThreads)
    prepare_steps(const __grid_constant__ Codes input, DType type, const __grid_constant__ Format weight,
                  PreparedStep* to, float* factors) {
  const int vector = blockIdx.x * kPrepareThreads + threadIdx.x;
  const int vectors = input.columns / FloatChunk::kSize;
  const int steps = ceil_div(input.columns, kNibbleStep);
  const auto* row = reinterpret_cast<const uint4*>(input.data + blockIdx.y * input.pitch);
  ptx::release_next_grid();
  ptx::wait_for_previous_grid();
  const uint4 own = vector < vectors ? row[vector] : uint4{};
  const uint32_t exponent = bounding_exponent(row, vectors, type, weight.hadamard);
  if (vector == 0) factors[blockIdx.y] = __uint_as_float(exponent << 23);
  if (vector / 32 >= steps) return;
  FloatChunk chunks[] = {FloatChunk::unpack(type, own)};
  if (weight.hadamard != 0) tile::turn_across_lanes(chunks, weight.hadamard);
  prepare_step(chunks[0], exponent, weight, to[int64_t{blockIdx.y} * steps + vector / 32]);
}

// A lane's view of a stage's prepared steps.
template <int Tokens>
class Inputs {
 public:
  static constexpr int kGroups = Tokens / 8;  // of tokens

  __device__ explicit Inputs(const SwappedLayout& layout) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      offsets_[group] = kept(min(8 * group + threadIdx.x % 32 / 4, layout.tokens - 1) * sizeof(PreparedStep));
  }

  __device__ void enter(const uint8_t* stage) { stage_ = stage; }

  // The operands for the `index`-th word of the step that the lane multiplies.
  __device__ void load(uint4 (&operands)[kGroups], int index) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      operands[group] = at(offsets_[group]).halves[4 * index + threadIdx.x % 4];
  }
  __device__ uint32_t sum(int group, int index) const { return at(offsets_[group]).sums[index]; }

 private:
  __device__ const PreparedStep& at(uint32_t offset) const {
    return *reinterpret_cast<const PreparedStep*>(stage_ + offset);
  }

  uint32_t offsets_[kGroups];
  const uint8_t* stage_ = nullptr;
};

// `decode` takes the index of one of the lane's rows, and gives its eight operands.
template <int Tokens, class Decode>
__device__ __forceinline__ void add_word(LaneSums<Tokens, kRows>& sums, const Inputs<Tokens>& inputs,
                                         int index, Decode decode) {
  uint4 operands[Tokens / 8];
  inputs.load(operands, index);
#pragma unroll
  for (int slice = 0; slice < kRows / 2; ++slice) {
    const uint4 upper = decode(2 * slice), lower = decode(2 * slice + 1);
#pragma unroll
    for (int group = 0; group < Tokens / 8; ++group) {
      auto& fragment = reinterpret_cast<float (&)[4]>(sums.slices[slice][4 * group]);
      ptx::mma<f16>(fragment, {upper.x, lower.x, upper.y, lower.y}, {operands[group].x, operands[group].y});
      ptx::mma<f16>(fragment, {upper.z, lower.z, upper.w, lower.w}, {operands[group].z, operands[group].w});
    }
  }
}

// Both kinds of weights have `fetch(step)`, which may be given a step past the end, and `multiply`, which
// adds the step that was fetched last and calls `fetched` once it has no more need of that.

// int4_group and uint4_group, whose sums are scaled every `Columns`. Lane t of a quad holds the scales and
// offsets of its rows for the step's groups t, t + 4 and so on. An int4 code is its nibble with an offset of
// -8 steps.
template <int Columns>
class IntegerWeights {
  static constexpr int kHeld = kNibbleStep / Columns / 4;
  static constexpr int kChunks = Columns / 32;  // of 16 bytes, in a group

 public:
  static constexpr float kUnit = kIntegerUnit;

  __device__ IntegerWeights(const QuadWeights<kRows>& weights, int warp_row)
      : codes_(weights.codes),
        scales_(weights.scales),
        offsets_(weights.offsets),
        address_(kept(tile::swizzled<kMmaStepBytes>(
            warp_row + quad_row<kRows>(threadIdx.x % 8, threadIdx.x % 32 / 8), 0))) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) starts_[row] = kept(weights.start(row));
  }

  __device__ void fetch(int step) {
    if (codes_.format.scale == ScaleType::f32) return fetch_as(ScaleType::f32, step);
    fetch_as(ScaleType::bf16, step);
  }

  template <int Tokens, class Fetched>
  __device__ void multiply(LaneSums<Tokens, kRows>& sums, uint32_t stage, const Inputs<Tokens>& inputs,
                           Fetched fetched) const {
    float scales[kHeld][kRows];
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      float offsets[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const ScaleType type = codes_.format.scale;
        scales[held][row] = tile::group_value(type, next_[held][row].x);
        offsets[row] =
            codes_.offsets ? tile::group_value(type, next_[held][row].y) : -kInt4Bias * scales[held][row];
      }
      add_offsets(sums, offsets, inputs, 4 * held + threadIdx.x % 4);
    }
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      if (held + 1 == kHeld) fetched();
#pragma unroll(Tokens == 8 ? 4 : 1)  // as registers allow
      for (int place = 0; place < 4; ++place) {
        LaneSums<Tokens, kRows> unscaled;
#pragma unroll
        for (int index = 0; index < kChunks; ++index) {
          const int chunk = (4 * held + place) * kChunks + index;
          const uint4 loaded = ptx::load_matrices((stage + address_) ^ 16 * chunk);
          const uint32_t words[kRows] = {loaded.x, loaded.y, loaded.z, loaded.w};
          add_word(unscaled, inputs, chunk, [&](int row) { return subnormals(words[row]); });
        }
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const float scale = __shfl_sync(~0U, scales[held][row], place, 4);
#pragma unroll
          for (int turn = 0; turn < Tokens / 4; ++turn) sums.at(row, turn) += unscaled.at(row, turn) * scale;
        }
      }
    }
  }

 private:
  // Only the type's size counts.
  __device__ __forceinline__ void fetch_as(ScaleType type, int step) {
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
      const int column = step * kNibbleStep + (4 * held + threadIdx.x % 4) * Columns;
      const uint32_t group = min(column >> codes_.column_shift, codes_.row_scales - 1);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        next_[held][row].x = tile::load_group(type, scales_, starts_[row] + group);
        if (codes_.offsets) next_[held][row].y = tile::load_group(type, offsets_, starts_[row] + group);
      }
    }
  }

  __device__ static uint4 subnormals(uint32_t word) {
    const uint32_t next = word >> 8;
    return {word & twice(0x000f), word & twice(0x00f0), next & twice(0x000f), next & twice(0x00f0)};
  }

  // An offset and a sum are each two bf16, and the lane's four places along K take the four products.
  template <int Tokens>
  __device__ static void add_offsets(LaneSums<Tokens, kRows>& sums, const float (&offsets)[kRows],
                                     const Inputs<Tokens>& inputs, int index) {
    uint32_t high[kRows], low[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      high[row] = __byte_perm(__float_as_uint(offsets[row]), 0, 0x3232);
      const float rest = offsets[row] - __uint_as_float(high[row] & 0xffff0000U);
      low[row] = tile::pack2<tile::bf16>(rest, rest);
    }
#pragma unroll
    for (int group = 0; group < Tokens / 8; ++group) {
      const uint32_t sum = inputs.sum(group, index);
#pragma unroll
      for (int row = 0; row < kRows; row += 2) {
        ptx::mma<tile::bf16>(reinterpret_cast<float (&)[4]>(sums.slices[row / 2][4 * group]),
                             {high[row], high[row + 1], low[row], low[row + 1]}, {sum, sum});
      }
    }
  }

  const Codes& codes_;
  const void* scales_;
  const void* offsets_;
  uint32_t address_;  // the lane's for ldmatrix, in a stage's first chunk
  uint32_t starts_[kRows];
  uint2 next_[kHeld][kRows] = {};  // scales and offsets, as stored
};

// NVFP4. Lane t of a quad multiplies the step's runs t and t + 4 of 32 elements, each with two scales.
class Fp4Weights {
  static constexpr int kRuns = kNibbleStep / 32 / 4;

 public:
  static constexpr float kUnit = kFp4Unit;

  __device__ Fp4Weights(const QuadWeights<kRows>& weights, int warp_row)
      : codes_(weights.codes),
        scales_(weights.scales),
        address_(kept(tile::swizzled<kMmaStepBytes>(warp_row + lane_row<kRows>(0), threadIdx.x % 4 * 16))) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) starts_[row] = kept(weights.start(row));
  }

  __device__ void fetch(int step) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t block =
          min(2 * static_cast<int>(4 * (kRuns * step + run) + threadIdx.x % 4), codes_.row_scales - 2);
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        next_[run][row] = tile::load_e4m3_pair(scales_, starts_[row] + block);
    }
  }

  template <int Tokens, class Fetched>
  __device__ void multiply(LaneSums<Tokens, kRows>& sums, uint32_t stage, const Inputs<Tokens>& inputs,
                           Fetched fetched) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint32_t scales[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        scales[row] = tile::decode_pair<f16, CodeType::e4m3>(next_[run][row], 0);
      if (run + 1 == kRuns) fetched();
      uint32_t words[kRows][4];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const uint32_t place = (stage + address_) ^ tile::swizzled<kMmaStepBytes>(row, 64 * run);
        *reinterpret_cast<uint4*>(words[row]) = *static_cast<const uint4*>(__cvta_shared_to_generic(place));
      }
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        add_word(sums, inputs, 4 * run + word, [&](int row) {
          return tile::multiply8<f16>(spread(words[row][word]), tile::both_halves(scales[row], word / 2));
        });
      }
    }
  }

 private:
  // A code's magnitude moves to the foot of f16's exponent, where subnormals line up.
  __device__ static uint4 spread(uint32_t word) {
    using tile::detail::select_bits;
    const uint32_t even = select_bits(0x80808080U, word << 4, word << 1);
    const uint32_t odd = select_bits(0x80808080U, word, word >> 3);
    constexpr uint32_t kUsed = twice(0x8e00);
    return {even << 8 & kUsed, odd << 8 & kUsed, even & kUsed, odd & kUsed};
  }

  const Codes& codes_;
  const void* scales_;
  uint32_t address_;  // of the lane's first run of its first row, in a stage
  uint32_t starts_[kRows];
  uint32_t next_[kRuns][kRows] = {};
};

template <class Weights, int Tokens>
__device__ __forceinline__ void multiply(const Block<Tokens>& block, typename Block<Tokens>::Walk walk,
                                         typename Block<Tokens>::Sums& sums) {
  using Sums = typename Block<Tokens>::Sums;
  Weights weights(block.quad_weights(walk), walk.row);
  Inputs<Tokens> inputs(block.layout);
  ptx::wait_for_previous_grid();
  weights.fetch(walk.step);
#pragma unroll 1
  for (; walk.step < walk.end; block.advance(walk)) {
    block.ring().wait(walk.at);
    inputs.enter(block.input(walk.stage));
    weights.multiply(sums, ptx::shared_address(block.weights(walk.stage)), inputs,
                     [&] { weights.fetch(walk.step + block.layout.teams); });
    __syncwarp();
    if (threadIdx.x % 32 == 0) block.ring().release(walk.at);
  }
#pragma unroll
  for (int index = 0; index < kRows * Sums::kTurns; ++index)
    sums.at(index % kRows, index / kRows) *= 1 / (Weights::kUnit * (1 << kHeadroom));
}

// A block needs only half an SM, so that the next layer's can start meanwhile.
template <class Weights, int Tokens>
__global__ void __launch_bounds__(32 * (kMmaWarps + 1), 2)
    nibbles(const __grid_constant__ SwappedParams params) {
  const Block<Tokens> block(params);
  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp < block.consumer_warps()) {
    block.consume([&](auto walk, auto& sums) { multiply<Weights, Tokens>(block, walk, sums); });
  } else if (ptx::elect_one()) {
    block.produce();
  }
}

template <class Weights>
SwappedKernel kernel_for(int tokens) {
  return tokens == 8 ? nibbles<Weights, 8> : nibbles<Weights, 16>;
}

}  // namespace

void prepare_input(const Queue& queue, const Codes& input, DType type, const Format& weight, PreparedStep* to,
                   float* factors) {
  queue.launch(prepare_steps,
               {.grid = dim3(ceil_div(input.columns, kPrepareThreads * FloatChunk::kSize), input.rows),
                .block = kPrepareThreads,
                .overlap = true},
               input, type, weight, to, factors);
}

SwappedKernel nibbles_kernel(const Format& weight, int tokens) {
  if (weight.code == CodeType::e2m1) return kernel_for<Fp4Weights>(tokens);
  return summed_columns(weight) == 32 ? kernel_for<IntegerWeights<32>>(tokens)
                                      : kernel_for<IntegerWeights<64>>(tokens);
}

}  // namespace nb::gpu::linear
