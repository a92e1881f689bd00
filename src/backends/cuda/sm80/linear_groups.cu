// Products of a 16-bit input with the formats that are for weights, whose scales do not travel with the
// stages: each lane of a quad loads those of another 32 columns for itself, a step ahead.
//
// Codes are widened in registers as in linear_widening.cu, and become code * slope + shift in the input's
// type. NVFP4's slope is its scale, which is exact. In the other formats the scale meets the sums of its 32
// columns in f32, so the slope is 1 and the shift is the offset in units of that scale.
#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/sm80/linear_loop.cuh"
#include "backends/cuda/tile/group_scales.cuh"

namespace nb::gpu::sm80 {
namespace {

// A group whose offset is more steps than this is scaled by its offset instead, so that the shift fits f16.
constexpr float kLargestShift = 64;

template <class T, int Bits, int Tokens>
class GroupWidening {
 public:
  using Sum = float;
  static constexpr StageShape kShape{Tokens, Bits, 16};

  __device__ GroupWidening(const LinearParams& p, const BlockTile& tile, WarpPlace place)
      : groups_(p.weight_groups),
        weights_at_(Bits == 4 ? (place.row + lane()) * kWeightPitch + place.column / 2
                              : (place.row + lane() / 4) * kWeightPitch + place.column + lane() % 4 * 8),
        inputs_at_(p.inputs_offset + lane() / 4 * kInputPitch + 2 * place.column + lane() % 4 * 16),
        tokens_(tile.tokens.count),
        row_(static_cast<int>(tile.rows.first) + place.row + lane() / 4),
        last_row_(static_cast<int>(p.weight.rows) - 1),
        column_(place.column + lane() % 4 * 32) {}

  // Before the first step.
  __device__ void start(int step) {
    column_ += step * kShape.depth();
    if (groups_.row_scales > 0) fetch();
  }

  __device__ void accumulate(float (&sums)[2][Tokens / 8][4], const std::byte* stage) {
    uint32_t held_lines[4];
    float held_scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) take(i, held_lines[i], held_scales[i]);
    column_ += kShape.depth();
    fetch();
    const uint32_t slope_bytes = is_nvfp4() && lane() % 4 >= 2 ? 0x3232 : 0x1010;
    const uint32_t shift_bytes = is_nvfp4() ? 0x4444 : 0x3232;
#pragma unroll 1
    for (int block = 0; block < kWarpDepth / 32; ++block) {
      uint4 rows[4];
      float scales[4];
      widen(rows, stage + weights_at_, block);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scales[i] = __shfl_sync(0xffffffffU, held_scales[i], block, 4);
        const uint32_t line = __shfl_sync(0xffffffffU, held_lines[i], block, 4);
        rows[i] =
            tile::fma8<T>(rows[i], __byte_perm(line, 0, slope_bytes), __byte_perm(line, 0, shift_bytes));
      }
#pragma unroll
      for (int group = 0; group < Tokens / 8; ++group) {
        if (is_past_last<2>(group, tokens_)) break;
        const uint4 input =
            *reinterpret_cast<const uint4*>(stage + inputs_at_ + 8 * group * kInputPitch + 64 * block);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint4 upper = rows[2 * half], lower = rows[2 * half + 1];
          float part[4] = {};
          ptx::mma<T>(part, {upper.x, lower.x, upper.y, lower.y}, {input.x, input.y});
          ptx::mma<T>(part, {upper.z, lower.z, upper.w, lower.w}, {input.z, input.w});
#pragma unroll
          for (int i = 0; i < 4; ++i)
            sums[half][group][i] = fmaf(part[i], scales[2 * half + i / 2], sums[half][group][i]);
        }
      }
    }
  }

 private:
  static constexpr int kWeightPitch = kShape.weight_pitch();
  static constexpr int kInputPitch = kShape.input_pitch();

  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }
  __device__ bool is_nvfp4() const { return Bits == 4 && groups_.type == ScaleType::e4m3; }

  // Places past the matrix's edges repeat its last scales, which meet zeros.
  __device__ void fetch() {
    const int last = groups_.row_scales - 1;
    const int block = column_ >> groups_.column_shift;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t start = int64_t{min(row_ + 8 * i, last_row_)} * groups_.row_scales;
      if (is_nvfp4()) {
        const uint8_t* from = static_cast<const uint8_t*>(groups_.scales) + start;
        next_[i] = {ptx::load_cached(from + min(block, last)), ptx::load_cached(from + min(block + 1, last))};
        continue;
      }
      next_[i].x = tile::load_group(groups_.type, groups_.scales, start + min(block, last));
      if (groups_.offsets)
        next_[i].y = tile::load_group(groups_.type, groups_.offsets, start + min(block, last));
    }
  }

  // `line` has a slope and a shift, or NVFP4's two slopes.
  __device__ void take(int i, uint32_t& line, float& scale) const {
    if (is_nvfp4()) {
      line = tile::decode_pair<T, CodeType::e4m3>(next_[i].x | next_[i].y << 8, 0);
      scale = 1;
      return;
    }
    const float step = tile::group_value(groups_.type, next_[i].x);
    const float offset =
        groups_.offsets ? tile::centred_offset(step, tile::group_value(groups_.type, next_[i].y)) : 0.0F;
    const bool near = fabsf(offset) <= kLargestShift * fabsf(step);
    scale = near ? step : offset;
    const float ratio = __fdividef(near ? offset : step, scale);
    line = near ? tile::pack2<T>(1, offset == 0 ? 0.0F : ratio) : tile::pack2<T>(ratio, 1);
  }

  // The lane's 8 codes of each of its four rows, from the 32 columns at `block`.
  __device__ void widen(uint4 (&rows)[4], const std::byte* weights, int block) const {
    if constexpr (Bits == 4) {
      const uint4 loaded = ptx::load_matrices(ptx::shared_address(weights) + 16 * block);
      const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
      if (is_nvfp4()) {
#pragma unroll
        for (int i = 0; i < 4; ++i) rows[i] = tile::decode8<T, CodeType::e2m1>({words[i], 0});
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) rows[i] = tile::decode8<T, CodeType::int4>({words[i], 0});
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        rows[i] = tile::decode8<T, CodeType::int8>(
            *reinterpret_cast<const uint2*>(weights + 8 * i * kWeightPitch + 32 * block));
      }
    }
  }

  const WeightGroups& groups_;
  int weights_at_;  // the lane's first in a stage, as are the inputs
  int inputs_at_;
  int tokens_;
  int row_;  // the lane's first; its others are 8 apart
  int last_row_;
  int column_;          // where the scales in `next_` start
  uint2 next_[4] = {};  // for each row, as stored: a scale and an offset, or two scales
};

template <class T>
LinearFunction select(int bits, int tokens) {
  if (bits == 8) return linear_kernel<GroupWidening<T, 8, 32>>;
  return tokens == 32 ? linear_kernel<GroupWidening<T, 4, 32>> : linear_kernel<GroupWidening<T, 4, 64>>;
}

}  // namespace

LinearFunction grouped_linear(DType input, int code_bits, int tokens) {
  return input == DType::bf16 ? select<tile::bf16>(code_bits, tokens) : select<tile::f16>(code_bits, tokens);
}

}  // namespace nb::gpu::sm80
