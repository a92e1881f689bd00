// One warp's attention: 16 or 32 rows against its keys of each tile.
//
// Scores stay in the product's own units until the exponential, unless a cap, a mask's values or a scale
// that is not positive make them `logits` first. A row's reference maximum moves only when a score passes
// it by a large factor, so most tiles need neither shuffles nor a rescaling of the sums.
#pragma once

#include <cfloat>

#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/sm80/attention_rows.cuh"
#include "backends/cuda/tile/softmax.cuh"

namespace nb::gpu::sm80 {

// What a block keeps in shared memory about each of its rows.
struct RowInfo {
  KeyRange keys;
  const std::byte* mask;
  QueryScale scale;
};

template <class T, int Dim, bool Int8, bool Decode>
class WarpAttention {
  static constexpr AttentionShape kShape{Dim, Int8, Decode};
  static constexpr int kTiles = kShape.warp_rows() / 16;
  static constexpr int kRows = 2 * kTiles;  // of one lane, 8 apart
  static constexpr int kGroups = kShape.warp_keys() / 8;
  static constexpr int kKeyBytes = kShape.key_bytes();
  static constexpr int kKeyPitch = kShape.key_pitch();
  static constexpr int kSumPitch = kShape.sum_pitch();
  static constexpr int kValuePitch = kShape.value_pitch();

 public:
  // `rows` and `queries` are at the warp's first row.
  __device__ WarpAttention(const RowInfo* rows, uint32_t queries, bool logits)
      : rows_(rows + lane() / 4), queries_(queries + lane() % 16 * kKeyPitch + lane() / 16 * 16) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      max_[row] = -FLT_MAX;
      factors_[Int8 ? row : 0] = (logits ? 1.0F : rows_[8 * row].scale.unit) * tile::kLog2e;
    }
  }

  // `keys` is the warp's first. INT8 has one warp to a tile of keys, so that is a stage's start.
  __device__ void score(uint32_t keys, int key_bytes) {
    using Sum = std::conditional_t<Int8, int32_t, float>;
    Sum sums[kTiles][kGroups][4];
    for_each_score([&](int row, int group, int i) {
      sums[row / 2][group][row % 2 * 2 + i] = Int8 ? ptx::kIntegerOriginBits : 0;
    });
    const auto* scales =
        static_cast<const float2*>(__cvta_shared_to_generic(keys + kShape.scales_offset())) + lane() % 4;
    keys += (lane() % 8 + lane() / 16 * 8) * kKeyPitch + lane() / 8 % 2 * 16;
#pragma unroll
    for (int at = 0; at < kKeyBytes; at += 32) {
      if (Dim > 64 && !Int8 && at == kKeyBytes * 3 / 4 && at >= key_bytes) break;
      uint4 queries[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        queries[tile] = ptx::load_matrices(queries_ + 16 * tile * kKeyPitch + at);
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
      if constexpr (Int8) {
        const float scale = i == 0 ? scales[4 * group].x : scales[4 * group].y;
        scores_[row][group][i] = fmaf(__int_as_float(sum), scale, -ptx::kIntegerOrigin * scale);
      } else {
        scores_[row][group][i] = sum;
      }
    });
  }

  __device__ void make_logits(float softcap) {
    for_each_score(
        [&](int row, int group, int i) { scores_[row][group][i] *= rows_[Int8 ? 8 * row : 0].scale.unit; });
    if (Int8 || softcap == 0) return;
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

  __device__ void accumulate(uint32_t values, int value_dim) {
    raise_maxima();
    for_each_score([&](int row, int group, int i) {
      float& score = scores_[row][group][i];
      score = ptx::exp2(fmaf(score - max_[row], factor(row), tile::kReferenceBinade<T>));
      sum_[row] += score;
    });
    uint4 weights[kTiles][kGroups / 2];
#pragma unroll
    for (int i = 0; i < kTiles * kGroups / 2; ++i) {
      const int row = i % kTiles * 2;
      const int group = i / kTiles * 2;
      weights[row / 2][group / 2] = {packed(row, group), packed(row + 1, group), packed(row, group + 1),
                                     packed(row + 1, group + 1)};
    }
    values += lane() % 16 * kValuePitch + lane() / 16 * 16;
    constexpr int kAlways = Dim > 64 ? Dim * 3 / 4 : Dim;
    add_values<0, kAlways>(weights, values);
    if (kAlways < value_dim) add_values<kAlways, Dim>(weights, values);
  }

  // Writes each row's mass, and its sum of weighted values divided by that.
  __device__ void finish(Mass* masses, float* sums, bool logits) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float sum = tile::quad_sum(sum_[row]);
      const QueryScale scale = rows_[8 * row].scale;
      const int own = 8 * row + lane() / 4;
      if (lane() % 4 == 0)
        masses[own] = {fmaf(max_[row], logits ? 1.0F : scale.unit, scale.offset),
                       sum / (1 << tile::kReferenceBinade<T>)};
      const float inverse = sum == 0 ? 0.0F : ptx::reciprocal(sum);
#pragma unroll
      for (int group = 0; group < Dim / 8; ++group) {
        const float* pair = out_[row / 2][group] + row % 2 * 2;
        *reinterpret_cast<float2*>(sums + own * kSumPitch + key_of(group, 0)) = {pair[0] * inverse,
                                                                                 pair[1] * inverse};
      }
    }
  }

 private:
  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }
  __device__ static int key_of(int group, int i) { return 8 * group + lane() % 4 * 2 + i; }
  __device__ static void multiply(float (&sum)[4], uint4 a, uint2 b) { ptx::mma<T>(sum, a, b); }
  __device__ static void multiply(int32_t (&sum)[4], uint4 a, uint2 b) { ptx::mma_int8(sum, a, b); }

  template <class Visit>
  __device__ static void for_each_score(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kRows * kGroups; ++i) visit(i / 2 % kRows, i / 2 / kRows, i % 2);
  }

  __device__ float factor(int row) const { return factors_[Int8 ? row : 0]; }
  __device__ uint32_t packed(int row, int group) const {
    return tile::pack2<T>(scores_[row][group][0], scores_[row][group][1]);
  }

  __device__ void raise_maxima() {
    float most[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) most[row] = max_[row];
    for_each_score([&](int row, int group, int i) { most[row] = fmaxf(most[row], scores_[row][group][i]); });
    bool passed = false;
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      passed |= (most[row] - max_[row]) * factor(row) > tile::kHeadroom<T>;
    if (!__any_sync(kAllLanes, passed)) return;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      most[row] = tile::quad_max(most[row]);
      const float shrink = ptx::exp2((max_[row] - most[row]) * factor(row));
      max_[row] = most[row];
      sum_[row] *= shrink;
#pragma unroll
      for (int i = 0; i < Dim / 4; ++i) out_[row / 2][i / 2][row % 2 * 2 + i % 2] *= shrink;
    }
  }

  template <int Begin, int End>
  __device__ void add_values(const uint4 (&weights)[kTiles][kGroups / 2], uint32_t values) {
#pragma unroll
    for (int slice = 0; slice < kGroups / 2; ++slice) {
#pragma unroll
      for (int group = Begin / 8; group < End / 8; group += 2) {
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
  float factors_[Int8 ? kRows : 1];  // from a score to a base-2 exponent
  float max_[kRows];
  float sum_[kRows] = {};  // the lane's part
  float scores_[kRows][kGroups][2];
  float out_[kTiles][Dim / 8][4] = {};
};

}  // namespace nb::gpu::sm80
