// Products of a 16-bit input with any weights, whose codes are widened to the input's type in registers.
//
// A lane takes 8 neighbouring elements from each 32 of K, of weights and inputs alike: a sum does not care
// that this is not the instruction's own order. Each 32 are summed unscaled and then scaled in f32, so
// nothing is rounded to 16 bits and MX scales may lie any distance apart.
#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/sm80/linear_loop.cuh"
#include "backends/cuda/tile/decode.cuh"

namespace nb::gpu::sm80 {
namespace {

template <class T, CodeType Code, bool BlockScaled, int Tokens>
struct Widening {
  using Sum = float;
  static constexpr StageShape kShape{Tokens, code_bits(Code), 16};
  static constexpr int kWeightPitch = kShape.weight_pitch();
  static constexpr int kInputPitch = kShape.input_pitch();
  static constexpr bool kNibbles = code_bits(Code) == 4;

  int weights_at;  // the lane's first in a stage, as are the inputs
  int inputs_at;
  int tokens;
  ScaleReader scales_of_block;  // each lane of a quad reads those of another 32 columns

  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  __device__ Widening(const LinearParams& p, const BlockTile& tile, WarpPlace place)
      : weights_at(settled(kNibbles
                               ? (place.row + lane()) * kWeightPitch + place.column / 2
                               : (place.row + lane() / 4) * kWeightPitch + place.column + lane() % 4 * 8)),
        inputs_at(settled(p.inputs_offset + lane() / 4 * kInputPitch + 2 * place.column + lane() % 4 * 16)),
        tokens(tile.tokens.count),
        scales_of_block(p.weight.block_scales, tile.rows, place.row + lane() / 4,
                        place.column + lane() % 4 * 32) {}

  // The lane's 8 weights of each of its four rows, from the 32 columns at `block`.
  __device__ static void widen(uint4 (&rows)[4], const std::byte* weights, int block) {
    if constexpr (kNibbles) {
      const uint4 loaded = ptx::load_matrices(ptx::shared_address(weights) + 16 * block);
      const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) rows[i] = tile::decode8<T, Code>({words[i], 0});
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        rows[i] = tile::decode8<T, Code>(
            *reinterpret_cast<const uint2*>(weights + 8 * i * kWeightPitch + 32 * block));
      }
    }
  }

  __device__ static void multiply(float (&sum)[4], uint4 upper, uint4 lower, uint4 input) {
    ptx::mma<T>(sum, {upper.x, lower.x, upper.y, lower.y}, {input.x, input.y});
    ptx::mma<T>(sum, {upper.z, lower.z, upper.w, lower.w}, {input.z, input.w});
  }

  __device__ void accumulate(float (&sums)[2][Tokens / 8][4], const std::byte* stage) const {
    const std::byte* inputs = stage + inputs_at;
    float held[4] = {};
    if constexpr (BlockScaled) scales_of_block.read_four(held, stage);
#pragma unroll 1
    for (int block = 0; block < kWarpDepth / 32; ++block) {
      uint4 rows[4];
      widen(rows, stage + weights_at, block);
      float scales[4] = {};
      if constexpr (BlockScaled) {
#pragma unroll
        for (int i = 0; i < 4; ++i) scales[i] = __shfl_sync(0xffffffffU, held[i], block, 4);
      }
#pragma unroll
      for (int group = 0; group < Tokens / 8; ++group) {
        if (is_past_last<(Tokens == 32 ? 2 : 4)>(group, tokens)) break;
        const uint4 input = *reinterpret_cast<const uint4*>(inputs + 8 * group * kInputPitch + 64 * block);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float (&sum)[4] = sums[half][group];
          if constexpr (BlockScaled) {
            float part[4] = {};
            multiply(part, rows[2 * half], rows[2 * half + 1], input);
#pragma unroll
            for (int i = 0; i < 4; ++i) sum[i] = fmaf(part[i], scales[2 * half + i / 2], sum[i]);
          } else {
            multiply(sum, rows[2 * half], rows[2 * half + 1], input);
          }
        }
      }
    }
  }
};

template <class T, CodeType Code>
struct Scaled {
  template <int Tokens>
  using Product = Widening<T, Code, true, Tokens>;
};

// Scaling by one costs nothing while memory is the limit, so only wide tiles have kernels that skip it.
template <class T, CodeType Code>
LinearFunction select(bool block_scaled, int tokens) {
  if constexpr (code_bits(Code) == 8) {
    if (!block_scaled && tokens == 128) return linear_kernel<Widening<T, Code, false, 128>>;
  }
  return linear_for_tokens<Scaled<T, Code>::template Product>(tokens);
}

template <class T>
LinearFunction select(CodeType code, bool block_scaled, int tokens) {
  return visit_code(code, [&]<CodeType Code>() { return select<T, Code>(block_scaled, tokens); });
}

}  // namespace

LinearFunction widening_linear(DType input, CodeType weight, bool block_scaled, int tokens) {
  return input == DType::bf16 ? select<tile::bf16>(weight, block_scaled, tokens)
                              : select<tile::f16>(weight, block_scaled, tokens);
}

}  // namespace nb::gpu::sm80
