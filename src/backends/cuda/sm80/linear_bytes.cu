// Products of INT8 with INT8 and of FP8 with FP8, on the instructions for those types.
//
// Each 128 elements of K are summed apart and then added in f32, with their block scales if any. So INT8
// sums cannot overflow, and FP8 sums never stay long in a narrow accumulator. Only INT8 tiles of more than 32
// tokens keep integer sums, and are given a K that these hold. Cards before sm_89 widen FP8 to f16.
#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/sm80/linear_loop.cuh"
#include "backends/cuda/tile/decode.cuh"

namespace nb::gpu::sm80 {
namespace {

constexpr int kSlices = kWarpDepth / 32;

__device__ inline void multiply_e4m3(float (&sum)[4], uint4 a, uint2 b) {
#if __CUDA_ARCH__ >= 890
  ptx::mma_e4m3(sum, a, b);
#else
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    const auto widen = [&](uint32_t word) {
      return tile::decode_pair<tile::f16, CodeType::e4m3>(word, pair);
    };
    ptx::mma<tile::f16>(sum, {widen(a.x), widen(a.y), widen(a.z), widen(a.w)}, {widen(b.x), widen(b.y)});
  }
#endif
}

template <CodeType Code, int Tokens>
struct Bytes {
  static constexpr StageShape kShape{Tokens, 8, 8};
  using Sum = std::conditional_t<kShape.sums_integers(Code == CodeType::int8), int32_t, float>;
  static constexpr int kPitch = kShape.weight_pitch();
  static constexpr int kGroupsAtOnce = (Code == CodeType::e4m3 ? 2 : 4) / kShape.depth_warps();
  static_assert(kPitch == kShape.input_pitch());

  int weights_at;  // the lane's first in a stage, as are the inputs
  int inputs_at;
  int tokens;
  ScaleReader weight_scales;  // only FP8 has any: one for 128 rows, so a warp's rows all share it
  ScaleReader input_scales;

  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  __device__ Bytes(const LinearParams& p, const BlockTile& tile, WarpPlace place)
      : weights_at(settled((place.row + lane() % 16) * kPitch + place.column + lane() / 16 * 16)),
        inputs_at(settled(p.inputs_offset + lane() % 8 * kPitch + place.column + lane() / 8 * 16)),
        tokens(tile.tokens.count),
        weight_scales(p.weight.block_scales, tile.rows, place.row, place.column),
        input_scales(p.input.block_scales, tile.tokens, lane() % 4 * 2, place.column) {}

  __device__ static void multiply(float (&part)[4], const uint4 (&weights)[kSlices],
                                  const uint2 (&inputs)[kSlices]) {
    if constexpr (Code == CodeType::int8) {
      constexpr int32_t kOrigin = ptx::kIntegerOriginBits;
      int32_t sum[4] = {kOrigin, kOrigin, kOrigin, kOrigin};
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) ptx::mma_int8(sum, weights[slice], inputs[slice]);
#pragma unroll
      for (int i = 0; i < 4; ++i) part[i] = __int_as_float(sum[i]) - ptx::kIntegerOrigin;
    } else {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) multiply_e4m3(part, weights[slice], inputs[slice]);
    }
  }

  // `Count` halves of the warp's rows, from `First` on.
  template <int First, int Count>
  __device__ void accumulate_halves(Sum (&sums)[2][Tokens / 8][4], const std::byte* stage) const {
    const uint32_t base = ptx::shared_address(stage);
    uint4 weights[Count][kSlices];
#pragma unroll
    for (int i = 0; i < Count * kSlices; ++i) {
      weights[i % Count][i / Count] =
          ptx::load_matrices(base + weights_at + (First + i % Count) * 16 * kPitch + i / Count * 32);
    }
    float weight_scale = 1;
    if constexpr (Code == CodeType::e4m3) weight_scale = weight_scales.f32_at(stage, 0);
#pragma unroll
    for (int group = 0; group < Tokens / 8; ++group) {
      if (is_past_last<kGroupsAtOnce>(group, tokens)) break;
      const uint4 front = ptx::load_matrices(base + inputs_at + 8 * group * kPitch);
      const uint4 back = ptx::load_matrices(base + inputs_at + 8 * group * kPitch + 64);
      const uint2 inputs[] = {{front.x, front.y}, {front.z, front.w}, {back.x, back.y}, {back.z, back.w}};
      float scales[2] = {1, 1};
      if constexpr (Code == CodeType::e4m3) {
        scales[0] = weight_scale * input_scales.f32_at(stage, 8 * group);
        scales[1] = weight_scale * input_scales.f32_at(stage, 8 * group + 1);
      }
#pragma unroll
      for (int half = 0; half < Count; ++half) {
        Sum(&sum)[4] = sums[First + half][group];
        if constexpr (std::is_integral_v<Sum>) {
#pragma unroll
          for (int slice = 0; slice < kSlices; ++slice)
            ptx::mma_int8(sum, weights[half][slice], inputs[slice]);
        } else {
          float part[4] = {};
          multiply(part, weights[half], inputs);
#pragma unroll
          for (int i = 0; i < 4; ++i) sum[i] += part[i] * scales[i % 2];
        }
      }
    }
  }

  __device__ void accumulate(Sum (&sums)[2][Tokens / 8][4], const std::byte* stage) const {
    if constexpr (Code == CodeType::int8 || Tokens == 64) {
      accumulate_halves<0, 2>(sums, stage);
    } else {  // cards that widen FP8 first have no registers for both halves at once
      accumulate_halves<0, 1>(sums, stage);
      accumulate_halves<1, 1>(sums, stage);
    }
  }
};

template <int Tokens>
using Int8 = Bytes<CodeType::int8, Tokens>;
template <int Tokens>
using Fp8 = Bytes<CodeType::e4m3, Tokens>;

}  // namespace

LinearFunction byte_linear(CodeType code, int tokens) {
  return code == CodeType::int8 ? linear_for_tokens<Int8>(tokens) : linear_for_tokens<Fp8>(tokens);
}

}  // namespace nb::gpu::sm80
