// The 8-bit recipes' numerics for attention_loop.cuh, over the K and V of attention_pack.cuh.
//
// Q is quantized per row into registers, to INT8 (`Integer`) or e4m3. P is e4m3, with a row's
// reference at 128 and room up to 448. The tensor cores add FP8 products in about 14 bits, so every
// few blocks the sums move on into f32 totals in shared memory.
#pragma once

#include "backends/cuda/sm90/attention_loop.cuh"
#include "backends/cuda/sm90/attention_pack.cuh"

namespace nb::gpu::sm90 {

template <AttentionShape Shape, bool Integer>
class EightBitMath {
  static_assert(Shape.keys == kPackedKeys);
  static constexpr int kDim = Shape.dim;
  static constexpr int kScores = Shape.keys / 2;
  static constexpr int kHalf = kScores / 2;  // scores per scale of K
  static constexpr ptx::Mma kScoreMma = Integer ? ptx::Mma::s8 : ptx::Mma::e4m3;
  static constexpr int kBlockBytes = PackedKv<kDim>::kBlockBytes;
  static constexpr float kLog2Top = 7;
  static constexpr float kHeadroom = 1.8F;
  static constexpr int kBlocksPerFlush = 8;
  // Integer scores become floats by adding kMagicBits, which turns this one into -infinity.
  static constexpr int32_t kHiddenInteger = static_cast<int32_t>(0xff800000U - kMagicBits);
  using Score = ptx::Accumulator<kScoreMma>;

 public:
  static constexpr AttentionShape kShape = Shape;
  static constexpr tile::BlockOrigin kOrigin = tile::BlockOrigin::zero;
  static constexpr bool kOneRing = true;
  static constexpr int kKeyBytes = kBlockBytes + 4 * sizeof(BlockScales);
  static constexpr int kValueBytes = kBlockBytes;

  struct Params {
    PackedKv<kDim> packed;
    float scale;
    DType dtype;
  };

  struct Shared {
    std::byte keys[Shape.stages][kBlockBytes];
    std::byte values[Shape.stages][kBlockBytes];
    float4 flushed[Shape.consumers][kDim / 8][128];
    BlockScales scales[Shape.stages][4];
  };

  struct Totals {
    tile::OnlineSoftmax softmax;
    float mean_score[2];
  };

  __device__ static void load_keys(const Params& params, Shared& shared, int stage, int3 block,
                                   ptx::Barrier& done) {
    const int64_t index = block_index(params, block);
    ptx::bulk_load(shared.keys[stage], params.packed.keys + index * kBlockBytes, kBlockBytes, done);
    ptx::bulk_load(shared.scales[stage], params.packed.scales + 4 * index, sizeof(shared.scales[0]), done);
  }
  __device__ static void load_values(const Params& params, Shared& shared, int stage, int3 block,
                                     ptx::Barrier& done) {
    ptx::bulk_load(shared.values[stage], params.packed.values + block_index(params, block) * kBlockBytes,
                   kBlockBytes, done);
  }

  __device__ EightBitMath(const LoopParams& loop, const Params& params, Shared& shared, const Seat& seat)
      : loop_(loop), params_(params), shared_(shared), seat_(seat) {
    // Behind a shuffle, or ptxas derives it again at every step.
    own_scales_ = __shfl_sync(~0U, ptx::shared_address(&shared.scales[0][seat.column / 2]), threadIdx.x % 4);
  }

  __device__ void take_queries(const tile::QueryTile& tile, uint32_t address) {
    if (params_.dtype == DType::bf16) {
      quantize_queries<tile::bf16>(tile, address);
    } else {
      quantize_queries<tile::f16>(tile, address);
    }
  }

  __device__ void read_scales(int stage) {
    scales_ = *static_cast<const BlockScales*>(
        __cvta_shared_to_generic(own_scales_ + stage * sizeof(shared_.scales[0])));
  }

  __device__ void issue_scores(int stage) {
    const auto keys = ptx::Descriptor::of<kDim>(ptx::shared_address(shared_.keys)) + stage * kBlockBytes;
#pragma unroll
    for (int chunk = 0; chunk < kDim / 32; ++chunk) {
      ptx::wgmma<kScoreMma>(scores_, queries_[chunk], keys + chunk * 32, chunk > 0);
    }
  }

  __device__ void issue_values(int stage) {
    const auto values =
        ptx::Descriptor::of<kPackedKeys>(ptx::shared_address(shared_.values)) + stage * kBlockBytes;
#pragma unroll
    for (int chunk = 0; chunk < Shape.keys / 32; ++chunk) {
      ptx::wgmma<ptx::Mma::e4m3>(sums_, weights_[chunk], values + chunk * 32,
                                 chunk > 0 || summed_blocks_ > 0);
    }
  }

  __device__ void hold_scores() { ptx::pin(scores_); }
  __device__ void hold_sums() { ptx::pin(sums_); }

  // Runs under P V.
  template <bool First>
  __device__ void weigh(const KeyBlock& block) {
    hide_scores(scores_, hidden(), loop_, seat_, block);
    float top[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      top[row] = fmaxf(fmaf(half_max<0>(row), multiplier(row, 0), -kLog2Top),
                       fmaf(half_max<kHalf>(row), multiplier(row, 1), -kLog2Top));
    }
    if constexpr (First) {
      softmax_.start(top);
    } else if (softmax_.outgrown(top, kHeadroom, scales_.values != value_factor_)) [[unlikely]] {
      float factor[2];
      softmax_.follow(top, 1, factor);
      ptx::wgmma_wait<0>();
      hold_sums();
      rescale(factor);
    }
  }

  // Left alone, ptxas runs all the arithmetic first and all the exponentials after it, and each unit
  // idles while the other works. So every eight weights are made to depend on their rows' sums of
  // two such runs before, in a way that changes no value.
  __device__ void settle_weights() {
    float earlier[2]{};
    uint32_t words[kScores / 4];
#pragma unroll
    for (int word = 0; word < kScores / 4; ++word) {
      const int row = word % 2;
      const auto weight = [&](int i) { return weight_of(word / 2 * 8 + 2 * row + i, earlier[row]); };
      const float4 four{weight(0), weight(1), weight(4), weight(5)};
      if (word >= 2) earlier[row] = softmax_.sum[row];
      softmax_.sum[row] += four.x + four.y + four.z + four.w;
      words[word] = tile::pack4_e4m3(four.x, four.y, four.z, four.w);
    }
#pragma unroll
    for (int i = 0; i < kScores / 4; i += 4)
      weights_[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
  }

  __device__ void start_sums() {
    summed_blocks_ = 0;
    flushed_ = false;
    value_factor_ = scales_.values;
  }

  __device__ void settle_weights_and_sums() {
    settle_weights();
    if (++summed_blocks_ < kBlocksPerFlush) [[likely]]
      return;
    add_flushed();
#pragma unroll
    for (int i = 0; i < kDim / 2; i += 4) flushed(i) = {sums_[i], sums_[i + 1], sums_[i + 2], sums_[i + 3]};
    summed_blocks_ = 0;
    flushed_ = true;
    flushed_factor_[0] = flushed_factor_[1] = 1;
  }

  __device__ Totals totals() const { return {softmax_, {mean_score_[0], mean_score_[1]}}; }

  __device__ void finish(const Totals& totals, const tile::QueryTile& tile, tile::RowTotal (&rows)[2],
                         uint32_t address) {
    add_flushed();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      rows[row] = tile::RowTotal::of(totals.softmax.reference[row] * tile::kLn2,
                                     tile::quad_sum(totals.softmax.sum[row]), nullptr);
      rows[row].multiplier *= value_factor_;
      rows[row].lse += totals.mean_score[row];
    }
    const float* scales = statistics(tile).value_scale + seat_.column;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums_[i] *= scales[tile::fragment_column(i)];
    if (params_.dtype == DType::bf16) {
      store_rows<tile::bf16>(sums_, rows, address);
    } else {
      store_rows<tile::f16>(sums_, rows, address);
    }
  }

 private:
  __device__ static int64_t block_index(const Params& params, int3 block) {
    return params.packed.block_index(block.z, block.y, block.x);
  }

  __device__ const HeadStatistics<kDim>& statistics(const tile::QueryTile& tile) const {
    return params_.packed.statistics[params_.packed.head_index(tile.batch, tile.head / loop_.group)];
  }

  __device__ static Score hidden() {
    if constexpr (Integer) {
      return kHiddenInteger;
    } else {
      return -INFINITY;
    }
  }

  // `earlier` is any sum of weights, whose sign bit is clear.
  __device__ float weight_of(int i, float earlier) const {
    const float scale = multiplier(tile::fragment_row(i), i / kHalf);
    const float reference = softmax_.reference[tile::fragment_row(i)];
    const int32_t zero = __float_as_int(earlier) >> 31;
    if constexpr (Integer) {
      return ptx::exp2(
          fmaf(__int_as_float(scores_[i] + (kMagicBits + zero)), scale, fmaf(-kMagic, scale, -reference)));
    } else {
      return ptx::exp2(fmaf(scores_[i], scale, -__int_as_float(__float_as_int(reference) + zero)));
    }
  }

  template <int Begin>
  __device__ float half_max(int row) const {
    if constexpr (Integer) {
      int32_t top = max(scores_[Begin + 2 * row], scores_[Begin + 2 * row + 1]);
#pragma unroll
      for (int i = Begin + 4 + 2 * row; i < Begin + kHalf; i += 4)
        top = __vimax3_s32(top, scores_[i], scores_[i + 1]);
      return __int_as_float(top + kMagicBits) - kMagic;
    } else {
      return tile::row_max<Begin, Begin + kHalf>(scores_, row);
    }
  }

  __device__ float multiplier(int row, int half) const { return query_scale_[row] * scales_.keys[half]; }

  __device__ void rescale(float (&factor)[2]) {
    const float change = value_factor_ * ptx::reciprocal(scales_.values);
    value_factor_ = scales_.values;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      factor[row] *= change;
      flushed_factor_[row] *= factor[row];
    }
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) sums_[i] *= factor[tile::fragment_row(i)];
  }

  template <class T>
  __device__ void quantize_queries(const tile::QueryTile& tile, uint32_t address) {
    const HeadStatistics<kDim>& head = statistics(tile);
    float values[kDim / 2];
#pragma unroll
    for (int chunk = 0; chunk < kDim / 16; ++chunk) {
      unpack8<T>(ptx::load_matrices(fragment_address(address, chunk)), values + 8 * chunk);
    }
    // What K's mean took out of every score of a row; only the LSE needs it back.
    if (loop_.lse != nullptr) {
      float dot[2]{};
#pragma unroll
      for (int i = 0; i < kDim / 2; ++i) {
        dot[tile::fragment_row(i)] += values[i] * head.mean[seat_.column + tile::fragment_column(i)];
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) mean_score_[row] = tile::quad_sum(dot[row]) * params_.scale;
    }
    float amax[2]{};
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) {
      values[i] *= head.spread[seat_.column + tile::fragment_column(i)];
      amax[tile::fragment_row(i)] = ptx::max_or_nan(amax[tile::fragment_row(i)], fabsf(values[i]));
    }
    float inverse[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      for (const int step : {1, 2})
        amax[row] = ptx::max_or_nan(amax[row], __shfl_xor_sync(0xffffffffU, amax[row], step));
      const float scale = params_.packed.scale(amax[row], kLargestCode<Integer>);
      // The codes take the softmax scale's sign, so that the largest product is the largest score.
      inverse[row] = copysignf(ptx::reciprocal(scale), params_.scale);
      query_scale_[row] = ptx::max_or_nan(scale * fabsf(params_.scale) * tile::kLog2e, kLeastScale);
    }
    const auto word = [&](int i) {
      return encode4<Integer>(values[i], values[i + 1], values[i + kDim / 4], values[i + kDim / 4 + 1],
                              inverse[tile::fragment_row(i)]);
    };
#pragma unroll
    for (int i = 0; i < kDim / 4; i += 8) queries_[i / 8] = {word(i), word(i + 2), word(i + 4), word(i + 6)};
  }

  __device__ float4& flushed(int i) { return shared_.flushed[seat_.consumer][i / 4][threadIdx.x % 128]; }

  __device__ void add_flushed() {
    if (!flushed_) return;
#pragma unroll
    for (int i = 0; i < kDim / 2; i += 4) {
      const float4 earlier = flushed(i);
      sums_[i] = fmaf(earlier.x, flushed_factor_[0], sums_[i]);
      sums_[i + 1] = fmaf(earlier.y, flushed_factor_[0], sums_[i + 1]);
      sums_[i + 2] = fmaf(earlier.z, flushed_factor_[1], sums_[i + 2]);
      sums_[i + 3] = fmaf(earlier.w, flushed_factor_[1], sums_[i + 3]);
    }
  }

  const LoopParams& loop_;
  const Params& params_;
  Shared& shared_;
  const Seat& seat_;
  uint32_t own_scales_;
  uint4 queries_[kDim / 32]{};
  float query_scale_[2]{};  // with the softmax scale, in base 2
  float mean_score_[2]{};
  BlockScales scales_{};
  Score scores_[kScores]{};
  uint4 weights_[Shape.keys / 32]{};
  float sums_[kDim / 2]{};  // in units of value_factor_
  float value_factor_ = 1;
  float flushed_factor_[2]{};  // the rescaling that the flushed totals have yet to get
  tile::OnlineSoftmax softmax_{};
  int summed_blocks_ = 0;
  bool flushed_ = false;
};

}  // namespace nb::gpu::sm90
