// The 8-bit recipes' numerics for attention_loop.cuh, over the K and V of attention_pack.cuh.
//
// Q is quantized per row into registers, to INT8 (`Integer`) or e4m3. P is e4m3, with a row's
// reference at 64 and room up to 448. The tensor cores add FP8 products in about 14 bits, so every
// few blocks the sums move on into f32 totals in shared memory.
//
// Behind a sink, thousands of keys can hold much of a row's weight and each be too light for e4m3. So a
// reference also falls, to a block that lies far below it, and the sums then move on at once.
//
// Every instruction of the softmax adds to the time, so the tensor cores take over what they can. V has one
// more channel, of ones, which sums the weights as they were rounded. Integer scores start from an offset
// that keeps them positive, and so are subnormal floats as they stand.
//
// `Ordered` is the far pass of attention_order.cuh. There a row's reference moves by its own scores alone,
// and never falls, and the row ends merged with what the near pass left in the output and the LSE.
#pragma once

#include <bit>
#include <limits>
#include <utility>

#include "backends/cuda/sm90/attention_loop.cuh"
#include "backends/cuda/sm90/attention_pack.cuh"
#include "backends/cuda/tile/exp2_e4m3.cuh"

namespace nb::gpu::sm90 {

template <AttentionShape Shape, bool Integer, bool Ordered = false>
class EightBitMath {
  static_assert(Shape.keys == kPackedKeys);
  static constexpr int kDim = Shape.dim;
  static constexpr int kScores = Shape.keys / 2;
  static constexpr int kHalf = kScores / 2;  // scores per scale of K
  static constexpr ptx::Mma kScoreMma = Integer ? ptx::Mma::s8 : ptx::Mma::e4m3;
  static constexpr int kBlockBytes = PackedKv<kDim>::kBlockBytes;
  static constexpr int kSums = kDim / 2;  // of V's own channels
  // The channel of ones begins a swizzle pattern of eight after each block. The other seven hold anything.
  static constexpr int kValuePitch = kBlockBytes + 8 * kPackedKeys;
  // One of those holds the offset's operand. memcheck takes that for a whole tile, so it must not come last.
  static constexpr int kOffsetCodes = kBlockBytes + kPackedKeys;
  // Scores and references are in units of 1 / kExp2Unit of a binade.
  static constexpr float kTop = 6 * tile::kExp2Unit;
  static constexpr float kHeadroom = 2.8F * tile::kExp2Unit;
  // A reference stays while the block's largest weight is at most this far below its own.
  static constexpr float kDepth = 8 * tile::kExp2Unit;
  static constexpr float kMiddle = (kHeadroom - kDepth) / 2;
  static constexpr float kReach = (kHeadroom + kDepth) / 2;
  static constexpr int kBlocksPerFlush = 8;
  static constexpr int kOffset = 255 * 255 * 32;
  static_assert(kOffset >= 127 * 127 * kDim);
  using Score = ptx::Accumulator<kScoreMma>;
  static constexpr auto kHidden = std::bit_cast<Score>(-std::numeric_limits<float>::infinity());
  // To bound the time that it takes, references fall only once between flushes, or after a steep rise.
  enum class Fall { allowed, made, spent };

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
    float* query_scales;  // for an audit, or null: laid out as the LSE is
    // If ordered: the output, and each row's exposure, as attention_order.cuh defines it.
    HeadSource near;
    float* exposures;
  };

  struct Shared {
    std::byte keys[Shape.stages][kBlockBytes];
    float4 flushed[Shape.consumers][kDim / 8][128];
    std::byte values[(Shape.stages - 1) * kValuePitch + kBlockBytes + kPackedKeys];
    BlockScales scales[Shape.stages][4];
  };

  struct Totals {
    tile::OnlineSoftmax softmax;
    float mean_score[2];
  };

  // By the whole block, before its first barrier.
  __device__ static void prepare(Shared& shared) {
    if (threadIdx.x >= kPackedKeys) return;
    for (int stage = 0; stage < Shape.stages; ++stage)
      shared.values[stage * kValuePitch + kBlockBytes + threadIdx.x] = std::byte{encode_e4m3(1)};
    shared.values[kOffsetCodes + threadIdx.x] = std::byte{255};
    ptx::fence_async_shared();
  }

  __device__ static void load_keys(const Params& params, Shared& shared, int stage, int3 block,
                                   ptx::Barrier& done) {
    const int64_t index = block_index(params, block);
    ptx::bulk_load(shared.keys[stage], params.packed.keys + index * kBlockBytes, kBlockBytes, done);
    ptx::bulk_load(shared.scales[stage], params.packed.scales + 4 * index, sizeof(shared.scales[0]), done);
  }
  __device__ static void load_values(const Params& params, Shared& shared, int stage, int3 block,
                                     ptx::Barrier& done) {
    ptx::bulk_load(shared.values + stage * kValuePitch,
                   params.packed.values + block_index(params, block) * kBlockBytes, kBlockBytes, done);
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
    if constexpr (Ordered) fetch_near_rows(tile, address);
  }

  __device__ void read_scales(int stage) {
    scales_ = *static_cast<const BlockScales*>(
        __cvta_shared_to_generic(own_scales_ + stage * sizeof(shared_.scales[0])));
  }

  __device__ void issue_scores(int stage) {
    const auto keys = ptx::Descriptor::of<kDim>(ptx::shared_address(shared_.keys)) + stage * kBlockBytes;
    if constexpr (Integer) {
      const auto offset = ptx::Descriptor::repeating(ptx::shared_address(shared_.values + kOffsetCodes));
      ptx::wgmma<ptx::Mma::u8>(scores_, offset, offset, false);
    }
#pragma unroll
    for (int chunk = 0; chunk < kDim / 32; ++chunk) {
      ptx::wgmma<kScoreMma>(scores_, queries_[chunk], keys + chunk * 32, Integer || chunk > 0);
    }
  }

  __device__ void issue_values(int stage) {
    const auto values =
        ptx::Descriptor::of<kPackedKeys>(ptx::shared_address(shared_.values)) + stage * kValuePitch;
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
    hide_scores(scores_, kHidden, loop_, seat_, block);
    const Score largest[2][2] = {{half_max<0>(0), half_max<kHalf>(0)}, {half_max<0>(1), half_max<kHalf>(1)}};
    if constexpr (First) {
      softmax_.start({top_of(largest[0], 0), top_of(largest[1], 1)});
      aim();
    } else {
      constexpr float kUsual = (tile::kExp2Bias + kTop + kMiddle) * tile::kIntegerStep;
      aim();
      const auto away = [&](int row) {
        const float above =
            fmaxf(exponent(largest[row][0], row, 0), exponent(largest[row][1], row, 1)) - kUsual;
        return Ordered ? above : fabsf(above);
      };
      if (any((fmaxf(away(0), away(1)) > kReach * tile::kIntegerStep) | (scales_.values != value_factor_)))
          [[unlikely]] {
        const auto top = [&](int row) {
          return !Ordered || away(row) > kReach * tile::kIntegerStep ? top_of(largest[row], row) : -INFINITY;
        };
        move_references({top(0), top(1)});
        aim();
      }
    }
  }

  __device__ void settle_weights() {
    const auto of = [&](int i) { return exponent(scores_[i], tile::fragment_row(i), i / kHalf); };
    const auto word = [&](int i) { return tile::exp2_e4m3({of(i), of(i + 1), of(i + 4), of(i + 5)}); };
#pragma unroll
    for (int i = 0; i < kScores; i += 16)
      weights_[i / 16] = {word(i), word(i + 2), word(i + 8), word(i + 10)};
  }

  __device__ void start_sums() {
    summed_blocks_ = 0;
    flushed_ = false;
    fall_ = Fall::allowed;
    value_factor_ = scales_.values;
    // Only now, so that the previous tile's end has not waited for this one's near rows.
    if constexpr (Ordered) ptx::commit_copies();
  }

  __device__ void settle_weights_and_sums() {
    // At every block, since a sum of one sign loses most in the narrow accumulator.
#pragma unroll
    for (int row = 0; row < 2; ++row) softmax_.sum[row] += std::exchange(weight_sum(row), 0);
    settle_weights();
    if ((++summed_blocks_ < kBlocksPerFlush) & (Ordered || fall_ != Fall::made)) [[likely]]
      return;
    add_flushed();
#pragma unroll
    for (int i = 0; i < kSums; i += 4) flushed(i) = {sums_[i], sums_[i + 1], sums_[i + 2], sums_[i + 3]};
    flushed_ = true;
    flushed_factor_[0] = flushed_factor_[1] = 1;
    if (summed_blocks_ == kBlocksPerFlush) {
      summed_blocks_ = 0;
      fall_ = Fall::allowed;
      return;
    }
    // Only this warp starts afresh, which the flag of its warpgroup's next product cannot say.
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums_[i] = 0;
    fall_ = Fall::spent;
  }

  __device__ Totals totals() const { return {softmax_, {mean_score_[0], mean_score_[1]}}; }

  __device__ void finish(const Totals& totals, const tile::QueryTile& tile, tile::RowTotal (&rows)[2],
                         uint32_t address) {
    float near_lse[2];
    if constexpr (Ordered) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        near_lse[row] =
            loop_.lse[loop_.row_index(tile, min(tile.first_query + seat_.row + 8 * row, tile.end_query - 1))];
    }
    add_flushed();
    // A tile with no far keys has weighed a block that may hold anything.
    const bool idle = Ordered && tile.kept.end == 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = __shfl_sync(~0U, totals.softmax.sum[row] + weight_sum(row), 0, 4);
      const float reference =
          totals.softmax.reference[row] * (tile::kLn2 / tile::kExp2Unit) + totals.mean_score[row];
      // The near keys weigh as a sink does.
      rows[row] =
          tile::RowTotal::of(idle ? -FLT_MAX : reference, idle ? 0 : sum, Ordered ? near_lse + row : nullptr);
      rows[row].multiplier *= value_factor_;
    }
    const float* scales = statistics(tile).value_scale + seat_.column;
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums_[i] *= scales[tile::fragment_column(i)];
    if constexpr (Ordered) {
      add_near_rows(tile, rows, near_lse, idle, address);
    } else if (loop_.energies != nullptr && tile.slot < 0) {
      note_rows(loop_.energies, tile,
                [&](int row) { return squares(row) * rows[row].multiplier * rows[row].multiplier; });
    }
    if (params_.dtype == DType::bf16) {
      store_rows<tile::bf16>(sums_, rows, address);
    } else {
      // The rounding of V and P can take a mean past the largest of its terms.
      store_rows<tile::f16, true>(sums_, rows, address);
    }
  }

 private:
  __device__ static int64_t block_index(const Params& params, int3 block) {
    return params.packed.block_index(block.z, block.y, block.x);
  }

  __device__ const HeadStatistics<kDim>& statistics(const tile::QueryTile& tile) const {
    return params_.packed.statistics[params_.packed.head_index(tile.batch, tile.head / loop_.group)];
  }

  // Right only in a quad's first lane.
  __device__ float& weight_sum(int row) { return sums_[kSums + 2 * row]; }

  // Sets what `exponent` adds, for this block's scales and the present references.
  __device__ void aim() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float shift = tile::kExp2Bias - softmax_.reference[i / 2];
      shifts_[i / 2][i % 2] =
          Integer ? fmaf(-kOffset, multiplier(i / 2, i % 2), shift) * tile::kIntegerStep : shift;
    }
  }

  // Of a score's weight, as exp2_e4m3 takes it.
  __device__ float exponent(Score score, int row, int half) const {
    const float sum = fmaf(std::bit_cast<float>(score), multiplier(row, half), shifts_[row][half]);
    return Integer ? sum : sum * tile::kIntegerStep;
  }

  template <int Begin>
  __device__ Score half_max(int row) const {
    if constexpr (Integer) {
      int32_t top = max(scores_[Begin + 2 * row], scores_[Begin + 2 * row + 1]);
#pragma unroll
      for (int i = Begin + 4 + 2 * row; i < Begin + kHalf; i += 4)
        top = __vimax3_s32(top, scores_[i], scores_[i + 1]);
      return top;
    } else {
      return tile::row_max<Begin, Begin + kHalf>(scores_, row);
    }
  }

  // The reference that suits the largest scores of a row's halves.
  __device__ float top_of(const Score (&largest)[2], int row) const {
    const auto of = [&](int half) {
      float score = std::bit_cast<float>(largest[half]);
      if constexpr (Integer) score = fmaf(score * 0x1p100F, 0x1p49F, -kOffset);  // over kIntegerStep
      return fmaf(score, multiplier(row, half), -kTop);
    };
    return fmaxf(of(0), of(1));
  }

  __device__ float multiplier(int row, int half) const { return query_scale_[row] * scales_.keys[half]; }

  __device__ static bool any(bool wanted) { return __any_sync(0xffffffffU, wanted) != 0; }

  // By the whole warp, for a block whose weights leave their range or whose V has another factor.
  __device__ void move_references(const float (&top)[2]) {
    float factor[2];
    if (Ordered || softmax_.outgrown(top, kHeadroom, scales_.values != value_factor_)) {
      softmax_.follow(top, 1 / tile::kExp2Unit, factor);
      if (!Ordered && any(fminf(factor[0], factor[1]) < 0x1p-6F)) fall_ = Fall::allowed;
    } else {
      if (fall_ == Fall::spent) return;
      fall_ = lower_references(top, factor) ? Fall::made : Fall::spent;
      if (fall_ == Fall::spent) return;
    }
    ptx::wgmma_wait<0>();
    hold_sums();
    rescale(factor);
  }

  // As OnlineSoftmax::follow, for rows that are far above their block. False if there is none.
  __device__ bool lower_references(const float (&top)[2], float (&factor)[2]) {
    constexpr float kSpare = 2 * tile::kExp2Unit;  // room for the blocks to come
    constexpr float kLargestSum = 36;              // in binades, far inside f32's range
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float depth = softmax_.reference[row] - tile::quad_max(top[row]);
      const float room = kLargestSum - __log2f(fmaxf(__shfl_sync(~0U, softmax_.sum[row], 0, 4), 448));
      const float drop =
          depth > kDepth && depth < INFINITY && room > 1 ? fminf(depth - kSpare, room * tile::kExp2Unit) : 0;
      const float lowered = softmax_.reference[row] - drop;
      factor[row] = ptx::exp2((softmax_.reference[row] - lowered) * (1 / tile::kExp2Unit));
      softmax_.reference[row] = lowered;
      softmax_.sum[row] *= factor[row];
    }
    return any(fmaxf(factor[0], factor[1]) > 1);
  }

  // By the whole warp: stores `value(row)` for each of its rows that exists.
  template <class Value>
  __device__ void note_rows(float* notes, const tile::QueryTile& tile, Value value) const {
    const float first = value(0);
    const float second = value(1);
    const int query = tile.first_query + seat_.row + 4 * seat_.column;
    if (seat_.column < 4 && query < loop_.schedule.queries)
      notes[loop_.row_index(tile, query)] = seat_.column == 0 ? first : second;
  }

  // By the whole warp: the squared norm of a row's sums.
  __device__ float squares(int row) const {
    float total = 0;
#pragma unroll
    for (int i = 2 * row; i < kSums; i += 4)
      total = fmaf(sums_[i], sums_[i], fmaf(sums_[i + 1], sums_[i + 1], total));
    return tile::quad_sum(total);
  }

  // The warp's rows of the near pass take the place of its queries, which are now in registers.
  __device__ void fetch_near_rows(const tile::QueryTile& tile, uint32_t address) const {
    const int query = tile.first_query + (seat_.row & ~15) + static_cast<int>(threadIdx.x % 16);
    __syncwarp();
#pragma unroll
    for (int chunk = 0; chunk < kDim / 16; ++chunk) {
      params_.near.copy(tile.batch, tile.head, query < tile.end_query ? query : -1,
                        16 * chunk + static_cast<int>(threadIdx.x & 16) / 2,
                        static_cast<uint4*>(__cvta_shared_to_generic(fragment_address(address, chunk))));
    }
  }

  // Leaves the whole output in the sums, and notes what the judge needs.
  __device__ void add_near_rows(const tile::QueryTile& tile, tile::RowTotal (&rows)[2],
                                const float (&near_lse)[2], bool idle, uint32_t address) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums_[i] = idle ? 0 : sums_[i] * rows[tile::fragment_row(i)].multiplier;
    const float far_energy[2] = {squares(0), squares(1)};
    float share[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const tile::SplitLse& lse = rows[row].lse;
      share[row] = near_lse[row] == -INFINITY ? 0 : __expf(near_lse[row] - lse.reference - lse.log_sum);
      rows[row].multiplier = 1;
    }
    ptx::wait_for_copies<0>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSums; i += 8) {
      const auto near =
          tile::FloatChunk::unpack(params_.dtype, ptx::load_matrices(fragment_address(address, i / 8)));
#pragma unroll
      for (int j = 0; j < 8; ++j)
        sums_[i + j] = fmaf(near.values[j], share[tile::fragment_row(j)], sums_[i + j]);
    }
    const float energy[2] = {squares(0), squares(1)};
    note_rows(loop_.energies, tile, [&](int row) { return energy[row]; });
    note_rows(params_.exposures, tile, [&](int row) {
      return fmaxf(far_energy[row], (1 - share[row]) * (1 - share[row]) * energy[row]);
    });
  }

  __device__ void rescale(float (&factor)[2]) {
    const float change = value_factor_ * ptx::reciprocal(scales_.values);
    value_factor_ = scales_.values;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      weight_sum(row) *= factor[row];
      factor[row] *= change;
      flushed_factor_[row] *= factor[row];
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums_[i] *= factor[tile::fragment_row(i)];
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
      query_scale_[row] =
          ptx::max_or_nan(scale * fabsf(params_.scale) * (tile::kLog2e * tile::kExp2Unit), kLeastScale);
    }
    if (params_.query_scales != nullptr)
      note_rows(params_.query_scales, tile, [&](int row) { return query_scale_[row]; });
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
    for (int i = 0; i < kSums; i += 4) {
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
  float query_scale_[2]{};  // with the softmax scale
  float mean_score_[2]{};
  BlockScales scales_{};
  Score scores_[kScores]{};
  float shifts_[2][2]{};
  uint4 weights_[Shape.keys / 32]{};
  float sums_[kSums + 4]{};  // V's in units of value_factor_
  float value_factor_ = 1;
  float flushed_factor_[2]{};  // the rescaling that the flushed totals have yet to get
  tile::OnlineSoftmax softmax_{};
  int summed_blocks_ = 0;
  bool flushed_ = false;
  Fall fall_ = Fall::spent;
};

}  // namespace nb::gpu::sm90
