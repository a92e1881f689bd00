// The product with swapped operands by mma.sync, for up to 16 tokens, where its time is that of reading the
// weights. Both operands come from registers, so K is in whichever order is cheapest to decode, and f32
// scales are applied to the sums of their blocks.
//
// A step is 128 bytes of each row, in chunks of 16. A lane has a word of each chunk in each of its four rows,
// and the tokens' elements that meet it.
//
// Limits: K a multiple of 32.
#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/sm90/linear/swapped_input.cuh"
#include "backends/cuda/tile/decode.cuh"

namespace nb::gpu::linear {
namespace {

constexpr int kRows = kMmaWarpRows / 8;
template <int Tokens>
using Block = SwappedBlock<Tokens, kRows>;

// Inputs in the weights' own codes.
struct Bytes {};
struct Mxfp4 {};

// A run of 128 elements. `Input` is one of those, or a 16-bit float.
template <class Input, int Tokens, CodeType Code, ScaleSpan Kind>
class Run {
  static constexpr bool kMxInput = std::is_same_v<Input, Mxfp4>;
  static constexpr bool kCoded = kMxInput || std::is_same_v<Input, Bytes>;
  static constexpr bool kNibbles = code_bits(Code) == 4;
  static constexpr int kGroups = Tokens / 8;
  static constexpr int kChunks = kNibbles ? 4 : 8;
  static constexpr int kRuns = kMmaStepBytes / 16 / kChunks;  // in a step
  static constexpr int kScales = Kind == ScaleSpan::part ? kRows : 1;
  static constexpr bool kUnrolls =
      Kind != ScaleSpan::part && (Kind != ScaleSpan::run || Tokens == 8);  // as registers allow
  using T = std::conditional_t<kMxInput, tile::bf16, std::conditional_t<kCoded, tile::f16, Input>>;
  using Piece = std::conditional_t<kCoded, uint32_t, std::conditional_t<kNibbles, uint4, uint2>>;
  using Sums = Block<Tokens>::Sums;

 public:
  __device__ static void add_all(const Block<Tokens>& block, Block<Tokens>::Walk walk, Sums& sums) {
    const int lane = threadIdx.x % 32;
    const uint32_t weights = matrix_offset<kRows>(walk.row);
    uint32_t offsets[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int token = min(8 * group + lane / 4, block.layout.tokens - 1);
      offsets[group] =
          kept(block.input_base() + token * mma_input_pitch(kRuns * kChunks * 4 * sizeof(Piece)) +
               lane % 4 * sizeof(Piece));
    }
    StepScales<Kind, kRuns, kRows> ahead(block.quad_weights(walk));
    auto input_ahead = scales_of_input(block);
    ptx::wait_for_previous_grid();
    ahead.fetch(walk.step);
    input_ahead.fetch(walk.step);
#pragma unroll 1
    for (; walk.step < walk.end; block.advance(walk)) {
      const auto scales = ahead.take();
      const auto input_scales = input_ahead.take();
      ahead.fetch(walk.step + block.layout.teams);
      input_ahead.fetch(walk.step + block.layout.teams);
      block.ring().wait(walk.at);
#pragma unroll(kUnrolls ? kRuns : 1)
      for (int index = 0; index < kRuns; ++index) {
        Run run{(ptx::shared_address(block.weights(walk.stage)) + weights) ^ index * kChunks * 16};
#pragma unroll
        for (int group = 0; group < kGroups; ++group)
          run.inputs[group] =
              static_cast<const Piece*>(__cvta_shared_to_generic(block.input_offset(walk) + offsets[group])) +
              index * kChunks * 4;
#pragma unroll
        for (int word = 0; word < kScales; ++word)
          run.scales[word] = index == 0 ? scales.words[word] : scales.words[(kRuns - 1) * kScales + word];
        if constexpr (kMxInput) run.input_scales = input_scales.words[index];
        run.add(sums);
      }
      block.release_read(walk);
    }
  }

  uint32_t weights;  // the lane's address for ldmatrix, in the first chunk
  const Piece* inputs[kGroups];
  uint32_t scales[kScales];
  uint32_t input_scales;

 private:
  __device__ static auto scales_of_input(const Block<Tokens>& block) {
    const Codes& input = block.params.input;
    const int token = min(block.first_token() + static_cast<int>(threadIdx.x % 32 / 4), input.rows - 1);
    return StepScales<kMxInput ? ScaleSpan::mx : ScaleSpan::row, kRuns, kRows>(input, input.scales, token);
  }

  __device__ void add(Sums& sums) const {
    if constexpr (Code == CodeType::e2m1) {
      add_mxfp4(sums);
    } else if constexpr (Kind != ScaleSpan::row) {
      add_scaled(sums);
    } else {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) add_chunk(sums, chunk, decode);
    }
  }

  __device__ float scale(int row, int part) const {
    if constexpr (Kind == ScaleSpan::part) return __uint_as_float(from_quad(scales[row], part));
    const uint32_t word = from_quad(scales[0], row);
    return Kind == ScaleSpan::run ? __uint_as_float(word) : decode_e8m0(word >> 8 * part & 255);
  }

  __device__ void add_scaled(Sums& sums) const {
    constexpr int kParts = Kind == ScaleSpan::run ? 1 : 4;
#pragma unroll 1
    for (int part = 0; part < kParts; ++part) {
      Sums unscaled;
#pragma unroll
      for (int chunk = 0; chunk < kChunks / kParts; ++chunk)
        add_chunk(unscaled, kChunks / kParts * part + chunk, decode);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float factor = scale(row, part);
#pragma unroll
        for (int turn = 0; turn < Sums::kTurns; ++turn) sums.at(row, turn) += unscaled.at(row, turn) * factor;
      }
    }
  }

  // A scale joins the factor that decoding to bf16 needs anyway, if their product fits.
  __device__ void add_mxfp4(Sums& sums) const {
    if (__all_sync(~0U, can_join(scales[0]))) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const uint32_t own = tile::joined_factors(scale_pair(scales[0], pair));
        const uint32_t factors[kRows] = {from_quad(own, 0), from_quad(own, 1), from_quad(own, 2),
                                         from_quad(own, 3)};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          add_chunk(sums, 2 * pair + half, [&](uint32_t word, int row) {
            return tile::multiply8<T>(tile::spread_e2m1_interleaved(word),
                                      tile::both_halves(factors[row], half));
          });
        }
      }
      return;
    }
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      add_chunk(sums, chunk, [&](uint32_t word, int row) {
        return tile::decode_mxfp4_interleaved(word, scale(row, chunk));
      });
    }
  }

  // `pairs_of` takes a word of weights and its row.
  template <class Decode>
  __device__ void add_chunk(Sums& sums, int chunk, Decode pairs_of) const {
    const uint4 words = ptx::load_matrices(weights ^ 16 * chunk);
    uint4 input[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) input[group] = arrange(group, chunk);
    add_slice(sums.slices[0], pairs_of(words.x, 0), pairs_of(words.y, 1), input);
    add_slice(sums.slices[1], pairs_of(words.z, 2), pairs_of(words.w, 3), input);
  }

  __device__ static void add_slice(float (&sums)[Tokens / 2], uint4 upper, uint4 lower,
                                   const uint4 (&input)[kGroups]) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      auto& fragment = reinterpret_cast<float (&)[4]>(sums[4 * group]);
      ptx::mma<T>(fragment, {upper.x, lower.x, upper.y, lower.y}, {input[group].x, input[group].y});
      if constexpr (kNibbles)
        ptx::mma<T>(fragment, {upper.z, lower.z, upper.w, lower.w}, {input[group].z, input[group].w});
    }
  }

  __device__ static uint4 decode(uint32_t word, int /*row*/) {
    if constexpr (kNibbles) return tile::decode_int4_interleaved<T>(word);
    return {tile::decode_pair<T, Code>(word, 0), tile::decode_pair<T, Code>(word, 1)};
  }

  // The input as 16-bit floats, in the order that the weights are decoded in.
  __device__ uint4 arrange(int group, int chunk) const {
    const Piece piece = inputs[group][4 * chunk];
    if constexpr (kMxInput) {
      return tile::decode_mxfp4_interleaved(piece, decode_e8m0(input_scales >> 8 * chunk & 255));
    } else if constexpr (kCoded) {
      return decode(piece, 0);
    } else if constexpr (kNibbles) {
      return tile::interleave_halves(piece);
    } else {
      return {piece.x, piece.y};
    }
  }
};

template <class Input, int Tokens>
__device__ __forceinline__ void multiply(const Block<Tokens>& block, typename Block<Tokens>::Walk walk,
                                         typename Block<Tokens>::Sums& sums) {
  const auto use = [&]<CodeType Code, ScaleSpan Kind>() {
    if constexpr (Kind != ScaleSpan::half)
      Run<Input, Tokens, Code, Kind>::add_all(block, walk, sums);  // see nibbles.cu
  };
  if constexpr (std::is_same_v<Input, tile::bf16>) {
    if (block.layout.prepared > 0) {
      InputRuns(block).prepare();
      block.sync_consumers();
      if constexpr (Tokens == 8) {
        if (block.layout.digits) return Digits::multiply(block, walk, sums);
      }
    }
  }
  if constexpr (sizeof(Input) == 2) {
    with_format<Input>(block.params.weight.format, use);
  } else if constexpr (std::is_same_v<Input, Mxfp4>) {
    use.template operator()<CodeType::e2m1, ScaleSpan::mx>();
  } else if (block.params.weight.format.code == CodeType::int8) {
    use.template operator()<CodeType::int8, ScaleSpan::row>();
  } else {
    use.template operator()<CodeType::e4m3, ScaleSpan::row>();
  }
}

// A block needs only half an SM, so that the next layer's can start meanwhile.
template <class Input, int Tokens>
__global__ void __launch_bounds__(32 * kWarpsOfTwoBlocks, 1)
    swapped_mma(const __grid_constant__ SwappedParams params) {
  const Block<Tokens> block(params);
  block.template run_mma<false>([&](auto walk, auto& sums) { multiply<Input>(block, walk, sums); });
}

template <class Input>
SwappedKernel kernel_for(int tokens) {
  return tokens == 8 ? swapped_mma<Input, 8> : swapped_mma<Input, 16>;
}

}  // namespace

SwappedKernel swapped_mma_kernel(DType input, int tokens) {
  if (input == DType::u8) return swapped_mma<Mxfp4, 8>;
  if (input == DType::bf16) return kernel_for<tile::bf16>(tokens);
  return input == DType::f16 ? kernel_for<tile::f16>(tokens) : kernel_for<Bytes>(tokens);
}

}  // namespace nb::gpu::linear
