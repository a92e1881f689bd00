// The product of up to 16 tokens with four-bit weights in groups, by mma.sync, with swapped operands. Its
// time should be that of reading the weights, which leaves few instructions for each. So all the work that
// can be is moved to the input, which is small and is prepared once (nibbles_input.cuh): by a kernel before
// this one, or, with very few tokens, by each block for itself.
//
// The input becomes f16, under a power of two for each token. A nibble that is masked out of its word
// is then already an operand: the subnormal f16 code * 2^-24, or 16 times that in the upper half of a byte,
// where the input is divided by 16. Scales are applied to the sums of their groups. Offsets meet the sums of
// the input's groups, in one more product for each step.
//
// An NVFP4 code times its scale is exact in f16, so that format needs no sums of groups.
//
// A single token may meet turned integers in INT8 instead: see nibbles_digits.cuh.
//
// Limits: K a multiple of 32.
#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/sm90/linear/nibbles_digits.cuh"
#include "backends/cuda/sm90/linear/nibbles_input.cuh"
#include "backends/cuda/sm90/linear/nibbles_scales.cuh"
#include "backends/cuda/sm90/linear/swapped_block.cuh"
#include "backends/cuda/tile/group_scales.cuh"
#include "backends/cuda/tile/swizzle.hpp"

namespace nb::gpu::linear {
namespace {

using tile::f16;
using tile::detail::twice;

constexpr int kRows = kMmaWarpRows / 8;
constexpr int kPrepareWarps = 16;
template <int Tokens>
using Block = SwappedBlock<Tokens, kRows>;
using Table = QuadTable<kRows>;

// The grid's rows are the tokens, and a warp has one step.
__global__ void __launch_bounds__(32 * kPrepareWarps, 2)
    prepare_steps(const __grid_constant__ RawInput input, const __grid_constant__ Format weight,
                  PreparedStep* to, float* factors) {
  __shared__ PreparedTokens shared;
  const int steps = ceil_div(input.columns, kNibbleStep);
  const int first = blockIdx.x * kPrepareWarps;
  const Preparation work(input, weight, blockIdx.y, 1, kPrepareWarps);
  ptx::release_next_grid();
  work.wait_for_input();
  const int end = min(first + kPrepareWarps, steps);
  const float factor =
      work.run(first, end, work.measure(first, end, true, shared), to + int64_t{blockIdx.y} * steps + first);
  if (blockIdx.x == 0 && work.leads()) factors[blockIdx.y] = factor;
}

// A lane's view of a stage's prepared steps.
template <int Tokens>
class Inputs {
 public:
  static constexpr int kGroups = Tokens / 8;  // of tokens

  __device__ explicit Inputs(const SwappedLayout& layout) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      offsets_[group] = kept(threadIdx.x % 4 * sizeof(uint4) +
                             min(8 * group + threadIdx.x % 32 / 4, layout.tokens - 1) * sizeof(PreparedStep));
  }

  __device__ void enter(const uint8_t* stage) { stage_ = stage; }

  // The operands for the `index`-th word of the step that the lane multiplies.
  __device__ void load(uint4 (&operands)[kGroups], int index) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) operands[group] = at(offsets_[group]).halves[4 * index];
  }
  __device__ uint2 sums(int group) const { return at(offsets_[group]).sums[0].pairs; }

 private:
  // Moved on by 16 bytes for each place in the quad.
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

// Adds the products of the lane's two sums of 32 inputs with a pair of bf16 for each of its rows.
template <int Tokens>
__device__ __forceinline__ void add_offsets(LaneSums<Tokens, kRows>& sums, const Inputs<Tokens>& inputs,
                                            const uint32_t (&pairs)[kRows]) {
#pragma unroll
  for (int group = 0; group < Tokens / 8; ++group) {
#pragma unroll
    for (int row = 0; row < kRows; row += 2) {
      ptx::mma<tile::bf16>(reinterpret_cast<float (&)[4]>(sums.slices[row / 2][4 * group]),
                           {pairs[row], pairs[row + 1], pairs[row], pairs[row + 1]}, inputs.sums(group));
    }
  }
}

// Lane t of a quad holds its rows' scales and offsets for the step's columns 64t to 64t + 63, which are
// `Held` groups. An int4 code is its nibble with an offset of -8 steps, so there its scale stands for the
// offset.
//
// This is for any type, at any place.
template <int Held>
struct AnyTerms {
  static constexpr int kHeld = Held;

  // Adds the offsets' share of a step, and gives its scales.
  template <int Tokens>
  __device__ static void take(const Table& table, int step, float (&scales)[Held][kRows],
                              LaneSums<Tokens, kRows>& sums, const Inputs<Tokens>& inputs) {
    uint32_t high[kRows], low[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float offsets[Held];
#pragma unroll
      for (int held = 0; held < Held; ++held) {
        const int byte = table.byte_of(step * kNibbleStep + threadIdx.x % 4 * 64 + held * 32);
        const auto value = [&](Table::Array array) {
          return tile::group_value(table.type(), table.type() == ScaleType::f32
                                                     ? table.at<uint32_t>(array, row, byte)
                                                     : table.at<uint16_t>(array, row, byte));
        };
        scales[held][row] = value(Table::kScales);
        offsets[held] = table.has_offsets() ? value(Table::kOffsets) : scales[held][row];
      }
      const uint2 split = tile::split_pair(offsets[0], offsets[Held - 1]);
      high[row] = split.x;
      low[row] = split.y;
    }
    add_offsets(sums, inputs, high);
    add_offsets(sums, inputs, low);
  }
};

// The same in a third of the instructions, for bf16, which is an operand as it is stored. Two groups are read
// as one word, which must be aligned, and have no offsets.
template <int Held>
struct Bf16Terms {
  using Stored = std::conditional_t<Held == 2, uint32_t, uint16_t>;
  static constexpr int kHeld = Held;

  template <int Tokens>
  __device__ static void take(const Table& table, int step, float (&scales)[Held][kRows],
                              LaneSums<Tokens, kRows>& sums, const Inputs<Tokens>& inputs) {
    const int byte = table.byte_of(step * kNibbleStep + threadIdx.x % 4 * 64);
    uint32_t pairs[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      uint32_t stored = table.at<Stored>(Table::kScales, row, byte);
      const float2 both = tile::unpack2<tile::bf16>(stored);
      scales[Held - 1][row] = both.y;
      scales[0][row] = both.x;
      if (Held == 1 && table.has_offsets()) stored = table.at<Stored>(Table::kOffsets, row, byte);
      pairs[row] = Held == 2 ? stored : __byte_perm(stored, 0, 0x1010);
    }
    add_offsets(sums, inputs, pairs);
  }
};

// int4_group and uint4_group. Sums are scaled every 32 or 64 columns.
template <class Terms>
class IntegerWeights {
  static constexpr int kHeld = Terms::kHeld;
  static constexpr int kChunks = 2 / kHeld;  // of 16 bytes, in a group

 public:
  static constexpr float kUnit = kIntegerUnit;

  __device__ explicit IntegerWeights(int warp_row) : address_(matrix_offset<kRows>(warp_row)) {}

  template <int Tokens, int Resident>
  __device__ void multiply(LaneSums<Tokens, kRows>& sums, uint32_t stage, const Inputs<Tokens>& inputs,
                           const Table& table, int step) const {
    float scales[kHeld][kRows];
    Terms::take(table, step, scales, sums, inputs);
#pragma unroll
    for (int held = 0; held < kHeld; ++held) {
#pragma unroll(Tokens == 8 || Resident == 1 ? 4 : 1)  // as registers allow
      for (int place = 0; place < 4; ++place) {
        LaneSums<Tokens, kRows> unscaled;
#pragma unroll
        for (int index = 0; index < kChunks; ++index) {
          const int chunk = 2 * place + held + index;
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
  __device__ static uint4 subnormals(uint32_t word) {
    const uint32_t next = word >> 8;
    return {word & twice(0x000f), word & twice(0x00f0), next & twice(0x000f), next & twice(0x00f0)};
  }

  uint32_t address_;  // the lane's for ldmatrix, in a stage's first chunk
};

// NVFP4. Lane t of a quad multiplies the step's runs t and t + 4 of 32 elements, each with two scales.
class Fp4Weights {
  static constexpr int kRuns = kNibbleStep / 32 / 4;

 public:
  static constexpr float kUnit = tile::kE2m1InF16;

  __device__ explicit Fp4Weights(int warp_row)
      : address_(kept(tile::swizzled<kMmaStepBytes>(warp_row + lane_row<kRows>(0), threadIdx.x % 4 * 16))) {}

  template <int Tokens, int Resident>
  __device__ void multiply(LaneSums<Tokens, kRows>& sums, uint32_t stage, const Inputs<Tokens>& inputs,
                           const Table& table, int step) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int byte = 2 * static_cast<int>(4 * (kRuns * step + run) + threadIdx.x % 4);
      uint32_t scales[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        scales[row] =
            tile::decode_pair<f16, CodeType::e4m3>(table.at<uint16_t>(Table::kScales, row, byte), 0);
      uint32_t words[kRows][4];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const uint32_t place = (stage + address_) ^ tile::swizzled<kMmaStepBytes>(row, 64 * run);
        *reinterpret_cast<uint4*>(words[row]) = *static_cast<const uint4*>(__cvta_shared_to_generic(place));
      }
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        add_word(sums, inputs, 4 * run + word, [&](int row) {
          return tile::multiply8<f16>(tile::spread_e2m1_to_f16(words[row][word]),
                                      tile::both_halves(scales[row], word / 2));
        });
      }
    }
  }

 private:
  uint32_t address_;  // of the lane's first run of its first row, in a stage
};

// Where a block keeps the tokens that it prepares for itself.
template <int Tokens>
struct OwnTokens {
  const Block<Tokens>& block;

  __device__ explicit operator bool() const { return Tokens == 8 && block.layout.map_step == 0; }
  __device__ PreparedTokens& shared() const { return *reinterpret_cast<PreparedTokens*>(block.input(0)); }
  __device__ PreparedStep* step(int index) const {
    return reinterpret_cast<PreparedStep*>(&shared() + 1) + index * block.layout.tokens;
  }

  // By all consumers. `measured` is called once the input has arrived.
  template <class Measured>
  __device__ __forceinline__ void prepare(const RawInput& input, Measured measured) const {
    const Preparation work(input, block.params.weight.format, block.first_token(), block.layout.tokens,
                           block.consumer_warps());
    const int first = block.first_step(blockIdx.x);
    const int end = block.first_step(blockIdx.x + 1);
    work.wait_for_input();
    const float2 size = work.measure(first, end, false, shared());
    measured();
    const float factor = work.run(first, end, size, step(0));
    if (work.leads()) shared().factors[work.token()] = factor;
  }
};

// By all consumers: brings the table, and the input if the block prepares it. `prepare` waits for the
// previous grid, and calls what it is given once it has asked for the input.
template <int Tokens, class Prepare>
__device__ __forceinline__ Table start(const Block<Tokens>& block, const typename Block<Tokens>::Walk& walk,
                                       const ScaleTable& scales, Prepare prepare) {
  const int first_step = block.first_step(blockIdx.x);
  const Table table(block.quad_weights(walk), scales, block.weights(0), walk.row, first_step * kNibbleStep);
  const auto fetch_table = [&](bool copies) {
    table.fetch(walk.step - first_step, block.layout.teams, copies);
    if (copies) block.admit_weights();
  };
  // Unless it can be copied at once, the table comes after the input, which is needed first.
  fetch_table(block.layout.settled);
  prepare([&] {
    if (!block.layout.settled) fetch_table(true);
  });
  ptx::wait_for_copies<0>();
  block.sync_consumers();
  return table;
}

template <class Decoder, int Tokens, int Resident>
__device__ __forceinline__ void multiply(const Block<Tokens>& block, typename Block<Tokens>::Walk walk,
                                         typename Block<Tokens>::Sums& sums, const RawInput& input,
                                         const ScaleTable& scales) {
  using Sums = typename Block<Tokens>::Sums;
  const OwnTokens<Tokens> own{block};
  const int first_step = block.first_step(blockIdx.x);
  const Decoder weights(walk.row);
  Inputs<Tokens> inputs(block.layout);
  const Table table = start(block, walk, scales, [&](auto copy_table) {
    if (own) return own.prepare(input, copy_table);
    ptx::wait_for_previous_grid();
    copy_table();
  });
#pragma unroll 1
  for (; walk.step < walk.end; block.advance(walk)) {
    block.ring().wait(walk.at);
    inputs.enter(own ? reinterpret_cast<const uint8_t*>(own.step(walk.step - first_step))
                     : block.input(walk.stage));
    weights.template multiply<Tokens, Resident>(sums, ptx::shared_address(block.weights(walk.stage)), inputs,
                                                table, walk.step);
    block.release_read(walk);
  }
  // The factors of another kernel's tokens are the output's.
#pragma unroll
  for (int turn = 0; turn < Sums::kTurns; ++turn) {
    const float factor =
        own ? own.shared().factors[min(Sums::first_token() + turn, block.layout.tokens - 1)] : 1.0F;
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      sums.at(row, turn) = sums.at(row, turn) * (1 / (Decoder::kUnit * (1 << kHeadroom))) * factor;
  }
}

// A block that needs only half an SM lets the next layer's start meanwhile.
template <class Decoder, int Tokens, int Resident = 2>
__global__ void __launch_bounds__(32 * (Resident == 2 ? kWarpsOfTwoBlocks : kMmaWarps + 1), 1)
    nibbles(const __grid_constant__ SwappedParams params, const __grid_constant__ RawInput input,
            const __grid_constant__ ScaleTable table) {
  const Block<Tokens> block(params);
  block.template run_mma<true>(
      [&](auto walk, auto& sums) { multiply<Decoder, Tokens, Resident>(block, walk, sums, input, table); });
}

__global__ void __launch_bounds__(32 * kWarpsOfTwoBlocks, 1)
    nibbles_by_digits(const __grid_constant__ SwappedParams params,
                      const __grid_constant__ RawInput /*input*/, const __grid_constant__ ScaleTable scales) {
  const Block<8> block(params);
  block.run_mma<true>([&](auto walk, auto& sums) {
    const DigitToken token(block);
    token.multiply(walk, start(block, walk, scales, [&](auto copy_table) { token.prepare(copy_table); }),
                   sums);
  });
}

template <class Decoder>
NibblesKernel kernel_for(int tokens) {
  return tokens == 8 ? nibbles<Decoder, 8> : nibbles<Decoder, 16>;
}

bool is_in_words(const Codes& codes) {
  return (reinterpret_cast<uintptr_t>(codes.scales) | codes.scale_pitch()) % 4 == 0;
}

}  // namespace

void prepare_input(const Queue& queue, const RawInput& input, const Format& weight, PreparedStep* to,
                   float* factors) {
  queue.launch(prepare_steps,
               {.grid = dim3(ceil_div(input.columns, kPrepareWarps * kNibbleStep), input.rows),
                .block = 32 * kPrepareWarps,
                .overlap = true},
               input, weight, to, factors);
}

NibblesKernel nibbles_kernel(const Weights& weights, int tokens, int resident, bool digits) {
  if (digits) return nibbles_by_digits;
  const Format& format = weights.main.format;
  const bool bf16 = format.scale == ScaleType::bf16;
  if (format.code == CodeType::e2m1) return kernel_for<Fp4Weights>(tokens);
  // The commonest format has a kernel that uses the registers of a whole SM.
  if (format.block_columns > 32 && bf16 && tokens == 16 && resident == 1)
    return nibbles<IntegerWeights<Bf16Terms<1>>, 16, 1>;
  if (format.block_columns > 32)
    return bf16 ? kernel_for<IntegerWeights<Bf16Terms<1>>>(tokens)
                : kernel_for<IntegerWeights<AnyTerms<1>>>(tokens);
  return bf16 && !format.has_offsets() && is_in_words(weights.main) && is_in_words(weights.up)
             ? kernel_for<IntegerWeights<Bf16Terms<2>>>(tokens)
             : kernel_for<IntegerWeights<AnyTerms<2>>>(tokens);
}

}  // namespace nb::gpu::linear
