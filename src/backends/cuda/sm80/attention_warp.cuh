// One warp's attention: 16 or 32 rows against its keys of each tile.
//
// Scores stay in the product's own units until the exponential, unless a cap, a mask's values or a scale
// that is not positive make them `logits` first. A row's reference maximum moves only when a score passes
// it by a large factor, so most tiles need neither shuffles nor a rescaling of the sums.
//
// e4m3 keys and values are widened in registers, where it is cheapest to pair the even bytes of a word and
// the odd ones. So in each run of 16 channels the queries, and the sums, have the even ones first.
#pragma once

#include <cfloat>

#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/sm80/attention_rows.cuh"
#include "backends/cuda/tile/decode.cuh"
#include "backends/cuda/tile/softmax.cuh"

namespace nb::gpu::sm80 {

// What a block keeps in shared memory about each of its rows.
struct RowInfo {
  KeyRange keys;
  const std::byte* mask;
  QueryScale scale;
};

// The even bytes and the odd bytes of four e4m3 codes, as T. In f16 they come out 256 times too small. The
// code for NaN reads as 480.
template <class T>
__device__ inline uint2 widen_by_parity(uint32_t codes) {
  const auto high_bytes = [](uint32_t word) {
    constexpr bool kBf16 = std::is_same_v<T, tile::bf16>;
    const uint32_t pair =
        tile::detail::mask_or(word >> (kBf16 ? 4 : 1), kBf16 ? 0x07f007f0 : 0x3f803f80, word & 0x80008000U);
    return kBf16 ? tile::multiply2<T>(pair, 0x7b807b80) : pair;
  };
  return {high_bytes(codes << 8), high_bytes(codes)};
}

template <class T, AttentionShape kShape>
class WarpAttention {
  static constexpr int kDim = kShape.dim;
  static constexpr bool kInt8 = kShape.int8;
  static constexpr bool kE4m3 = kShape.e4m3;
  // Weights carry their values' scales, for which f16 lacks the range.
  using Weight = std::conditional_t<kE4m3, tile::bf16, T>;
  static constexpr int kQueryPitch = kShape.query_pitch();
  static constexpr int kTiles = kShape.warp_rows() / 16;
  static constexpr int kRows = 2 * kTiles;  // of one lane, 8 apart
  static constexpr int kGroups = kShape.warp_keys() / 8;
  static constexpr int kKeyBytes = kShape.key_bytes();
  static constexpr int kKeyPitch = kShape.key_pitch();
  static constexpr int kSumPitch = kShape.sum_pitch();
  static constexpr int kValuePitch = kShape.value_pitch();
  // Of a lane's weights for one row and tile: within f16, or each about 2^8 times the reference's.
  static constexpr float kMostSum = std::is_same_v<Weight, tile::f16> ? 60000 : 256 * 2 * kGroups;

 public:
  // `rows` and `queries` are at the warp's first row.
  __device__ WarpAttention(const RowInfo* rows, uint32_t queries, bool logits)
      : rows_(rows + lane() / 4), queries_(queries + lane() % 16 * kQueryPitch + lane() / 16 * 16) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      max_[row] = -FLT_MAX;
      factors_[kInt8 ? row : 0] = (logits ? 1.0F : rows_[8 * row].scale.unit) * tile::kLog2e;
    }
  }

  // `first` is the warp's first key in the stage.
  __device__ void score(uint32_t stage, int first, int key_bytes) {
    using Sum = std::conditional_t<kInt8, int32_t, float>;
    Sum sums[kTiles][kGroups][4];
    for_each_score([&](int row, int group, int i) {
      sums[row / 2][group][row % 2 * 2 + i] = kInt8 ? ptx::kIntegerOriginBits : 0;
    });
    const float2* scales = scales_of(stage, first);
    const uint32_t keys = stage + (first + lane() % 8 + lane() / 16 * 8) * kKeyPitch + lane() / 8 % 2 * 16;
#pragma unroll
    for (int at = 0; at < kKeyBytes; at += 32) {
      if constexpr (kE4m3) {
        const uint4 codes = ptx::load_matrices(keys + at);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint4 queries = ptx::load_matrices(queries_ + 2 * at + 32 * half);
          multiply(sums[0][0], queries, widen_by_parity<T>(half == 0 ? codes.x : codes.y));
          multiply(sums[0][1], queries, widen_by_parity<T>(half == 0 ? codes.z : codes.w));
        }
        continue;
      }
      if (kDim > 64 && !kInt8 && at == kKeyBytes * 3 / 4 && at >= key_bytes) break;
      uint4 queries[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        queries[tile] = ptx::load_matrices(queries_ + 16 * tile * kQueryPitch + at);
#pragma unroll
      for (int group = 0; group < kGroups; group += 2) {
        const uint4 pair = ptx::load_matrices(keys + 8 * group * kKeyPitch + at);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          multiply(sums[tile][group], queries[tile], {pair.x, pair.y});
          multiply(sums[tile][group + 1], queries[tile], {pair.z, pair.w});
        }
      }
    }
    for_each_score([&](int row, int group, int i) {
      const Sum sum = sums[row / 2][group][row % 2 * 2 + i];
      if constexpr (kInt8) {
        const float scale = i == 0 ? scales[4 * group].x : scales[4 * group].y;
        scores_[row][group][i] = fmaf(__int_as_float(sum), scale, -ptx::kIntegerOrigin * scale);
      } else if constexpr (kE4m3) {
        const float scale = i == 0 ? scales[4 * group].x : scales[4 * group].y;
        scores_[row][group][i] = sum * (std::is_same_v<T, tile::f16> ? 256 * scale : scale);
      } else {
        scores_[row][group][i] = sum;
      }
    });
  }

  __device__ void make_logits(float softcap) {
    for_each_score(
        [&](int row, int group, int i) { scores_[row][group][i] *= rows_[kInt8 ? 8 * row : 0].scale.unit; });
    if (kInt8 || softcap == 0) return;
    const float inverse = 1.0F / softcap;
    for_each_score([&](int row, int group, int i) {
      scores_[row][group][i] = softcap * tile::tanh(scores_[row][group][i] * inverse);
    });
  }

  // Keys from `end` on are not read.
  template <class Element>
  __device__ void add_mask(int first_key, int end, int64_t stride) {
    for_each_score([&](int row, int group, int i) {
      const float bias =
          mask_bias<Element>(rows_[8 * row].mask, min(first_key + key_of(group, i), end - 1) * stride);
      scores_[row][group][i] = bias == -INFINITY ? bias : scores_[row][group][i] + bias;
    });
  }

  __device__ void hide_unseen(int first_key) {
    for_each_score([&](int row, int group, int i) {
      const KeyRange seen = rows_[8 * row].keys;
      const int key = first_key + key_of(group, i);
      if (key < seen.begin || key >= seen.end) scores_[row][group][i] = -INFINITY;
    });
  }

  // Turns the scores into weights.
  __device__ void weigh(uint32_t stage, int first) {
    raise_maxima();
    const float2* scales = scales_of(stage, kShape.tile_keys() + first);
    for_each_score([&](int row, int group, int i) {
      float& score = scores_[row][group][i];
      score = ptx::exp2(fmaf(score - max_[row], factor(row), tile::kReferenceBinade<Weight>));
      sum_[row] += score;
      if constexpr (kE4m3) score *= i == 0 ? scales[4 * group].x : scales[4 * group].y;
    });
    pack_weights();
  }

  // The same without a search for the maxima, on the guess that none has to move. If the weights' sums show
  // that one does, it gives false, and the tile must be scored again.
  __device__ bool try_weighing() {
    constexpr auto kBinade = static_cast<float>(tile::kReferenceBinade<Weight>);
    float sums[kRows] = {};
    for_each_score([&](int row, int group, int i) {
      float& score = scores_[row][group][i];
      // INT8's own error dwarfs that of rounding the reference.
      static_assert(kInt8);
      score = ptx::exp2(fmaf(score, factor(row), fmaf(-max_[row], factor(row), kBinade)));
      sums[row] = group == 0 && i == 0 ? score : sums[row] + score;
    });
    pack_weights();
    bool fit = true;
#pragma unroll
    for (const float sum : sums) fit &= sum <= kMostSum;
    if (!__all_sync(kAllLanes, fit)) return false;
#pragma unroll
    for (int row = 0; row < kRows; ++row) sum_[row] += sums[row];
    return true;
  }

  // Adds the stage's values by their weights.
  __device__ void add(uint32_t stage, int first, int value_dim) {
    const uint32_t values =
        stage + kShape.values_offset() + (first + lane() % 16) * kValuePitch + lane() / 16 * 16;
    constexpr int kAlways = kDim > 64 && !kE4m3 ? kDim * 3 / 4 : kDim;
    add_values<0, kAlways>(weights_, values);
    if (kAlways < value_dim) add_values<kAlways, kDim>(weights_, values);
  }

  // Ends the rows, and writes each one's mass.
  __device__ void write_masses(Mass* masses, bool logits) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sum_[row] = tile::quad_sum(sum_[row]);
      const QueryScale scale = rows_[8 * row].scale;
      if (lane() % 4 == 0)
        masses[8 * row + lane() / 4] = {fmaf(max_[row], logits ? 1.0F : scale.unit, scale.offset),
                                        sum_[row] / (1 << tile::kReferenceBinade<Weight>)};
    }
  }

  // Then each row's weighted values over its mass, for sum_channels() from `first` on.
  __device__ void write_sums(float* sums, int first) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int own = 8 * row + lane() / 4;
      const float inverse = sum_[row] == 0 ? 0.0F : ptx::reciprocal(sum_[row]);
#pragma unroll
      for (int group = 0; group < kShape.sum_channels() / 8; ++group) {
        const float* pair = out_[row / 2][first / 8 + group] + row % 2 * 2;
        float* to = sums + own * kSumPitch;
        if constexpr (kE4m3) {
          to += group / 2 * 16 + lane() % 4 * 4 + group % 2;
          to[0] = pair[0] * inverse;
          to[2] = pair[1] * inverse;
        } else {
          *reinterpret_cast<float2*>(to + key_of(group, 0)) = {pair[0] * inverse, pair[1] * inverse};
        }
      }
    }
  }

 private:
  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }
  __device__ static int key_of(int group, int i) { return 8 * group + lane() % 4 * 2 + i; }
  __device__ static const float2* scales_of(uint32_t stage, int first) {
    return static_cast<const float2*>(__cvta_shared_to_generic(stage + kShape.scales_offset() + 4 * first)) +
           lane() % 4;
  }
  __device__ static void multiply(float (&sum)[4], uint4 a, uint2 b) { ptx::mma<T>(sum, a, b); }
  __device__ static void multiply(int32_t (&sum)[4], uint4 a, uint2 b) { ptx::mma_int8(sum, a, b); }

  template <class Visit>
  __device__ static void for_each_score(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kRows * kGroups; ++i) visit(i / 2 % kRows, i / 2 / kRows, i % 2);
  }

  __device__ float factor(int row) const { return factors_[kInt8 ? row : 0]; }
  __device__ uint32_t packed(int row, int group) const {
    return tile::pack2<Weight>(scores_[row][group][0], scores_[row][group][1]);
  }

  __device__ void pack_weights() {
#pragma unroll
    for (int i = 0; i < kTiles * kGroups / 2; ++i) {
      const int row = i % kTiles * 2;
      const int group = i / kTiles * 2;
      weights_[row / 2][group / 2] = {packed(row, group), packed(row + 1, group), packed(row, group + 1),
                                      packed(row + 1, group + 1)};
    }
  }

  __device__ void raise_maxima() {
    float most[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) most[row] = max_[row];
    for_each_score([&](int row, int group, int i) { most[row] = fmaxf(most[row], scores_[row][group][i]); });
    const auto passes = [&](int row) {
      return (most[row] - max_[row]) * factor(row) > tile::kHeadroom<Weight>;
    };
    bool passed = false;
#pragma unroll
    for (int row = 0; row < kRows; ++row) passed |= passes(row);
    if (!__any_sync(kAllLanes, passed)) return;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      // The other rows stay as they are, so that no query's rounding depends on another's.
      most[row] = tile::quad_max(passes(row) ? most[row] : max_[row]);
      const float shrink = ptx::exp2((max_[row] - most[row]) * factor(row));
      max_[row] = most[row];
      sum_[row] *= shrink;
#pragma unroll
      for (int i = 0; i < kDim / 4; ++i) out_[row / 2][i / 2][row % 2 * 2 + i % 2] *= shrink;
    }
  }

  template <int Begin, int End>
  __device__ void add_values(const uint4 (&weights)[kTiles][kGroups / 2], uint32_t values) {
#pragma unroll
    for (int slice = 0; slice < kGroups / 2; ++slice) {
#pragma unroll
      for (int group = Begin / 8; group < End / 8; group += kE4m3 ? 4 : 2) {
        if constexpr (kE4m3) {
          const uint4 codes = ptx::load_matrices_transposed(values + 8 * group);
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const uint2 front = widen_by_parity<Weight>(half == 0 ? codes.x : codes.z);
            const uint2 back = widen_by_parity<Weight>(half == 0 ? codes.y : codes.w);
            ptx::mma<Weight>(out_[0][group + 2 * half], weights[0][0], {front.x, back.x});
            ptx::mma<Weight>(out_[0][group + 2 * half + 1], weights[0][0], {front.y, back.y});
          }
          continue;
        }
        const uint4 pair = ptx::load_matrices_transposed(values + 16 * slice * kValuePitch + 16 * group);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::mma<T>(out_[tile][group], weights[tile][slice], {pair.x, pair.y});
          ptx::mma<T>(out_[tile][group + 1], weights[tile][slice], {pair.z, pair.w});
        }
      }
    }
  }

  const RowInfo* rows_;  // at the lane's first
  uint32_t queries_;
  float factors_[kInt8 ? kRows : 1];  // from a score to a base-2 exponent
  float max_[kRows];
  float sum_[kRows] = {};  // the lane's part
  float scores_[kRows][kGroups][2];
  uint4 weights_[kTiles][kGroups / 2];
  float out_[kTiles][kDim / 8][4] = {};
};

}  // namespace nb::gpu::sm80
