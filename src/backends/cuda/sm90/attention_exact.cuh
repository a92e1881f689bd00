// The `exact` recipe's numerics for attention_loop.cuh: 16-bit Q, K, P and V, with f32 sums.
//
// K and V come straight from the caller's tensors. Blocks are counted back from the last visible key,
// so whatever lies past kv_lengths is never read, and the first block starts with the TMA unit's zeros.
// `Shaped` adds what changes scores one by one: a mask tensor, a soft cap, a scale that is not positive.
#pragma once

#include "backends/cuda/sm90/attention_loop.cuh"

namespace nb::gpu::sm90 {

struct ExactParams {
  CUtensorMap key;
  CUtensorMap value;
  // The gathered copies if hidden keys are left out, as attention_padding.hpp describes. If the keys are
  // paged, these load a row at a time, and the first two the least page.
  CUtensorMap other_key;
  CUtensorMap other_value;
  const tile::Padding* closed;
  PageTable pages;
  const int32_t* lengths;
  int key_room;
  float scale;
  float softcap;
  const void* mask;
  DType mask_dtype;
  int64_t mask_strides[4];
};

template <AttentionShape Shape, class T, bool Shaped>
class ExactMath {
  static constexpr bool kBf16 = std::is_same_v<T, tile::bf16>;
  static constexpr ptx::Mma kScoreMma = kBf16 ? ptx::Mma::bf16 : ptx::Mma::f16;
  static constexpr ptx::Mma kValueMma = kBf16 ? ptx::Mma::bf16_transposed : ptx::Mma::f16_transposed;
  static constexpr int kPanelBytes = Shape.keys * 128;
  static constexpr int kScores = Shape.keys / 2;
  // With a third consumer to fill the wait for P V, the exponentials do better after it, mixed with
  // the rounding of P.
  static constexpr bool kWeighEarly = Shape.consumers <= 2;
  // Shaped scores stay natural: a mask of the lowest float would overflow in base 2.
  static constexpr float kLog2Unit = Shaped ? tile::kLog2e : 1.0F;
  static constexpr float kHeadroom = tile::kHeadroom<T> / kLog2Unit;
  static constexpr int kTop = tile::kReferenceBinade<T>;
  // A reference is a rounded product. From this size on, its rounding would show in the weights.
  static constexpr float kHugeReference = 0x1p12F;

 public:
  static constexpr AttentionShape kShape = Shape;
  static constexpr tile::BlockOrigin kOrigin = tile::BlockOrigin::end;
  static constexpr bool kOneRing = false;
  static constexpr int kKeyBytes = Shape.keys * Shape.dim * 2;
  static constexpr int kValueBytes = kKeyBytes;
  using Params = ExactParams;
  using Totals = tile::OnlineSoftmax;

  struct Shared {
    alignas(128) std::byte keys[Shape.stages][kKeyBytes];
    std::byte values[Shape.stages][kValueBytes];
  };

  __device__ static void load_keys(const Params& params, Shared& shared, int stage, int3 block,
                                   ptx::Barrier& done) {
    load(shared.keys[stage], params.key, params.other_key, params, block, done);
  }
  __device__ static void load_values(const Params& params, Shared& shared, int stage, int3 block,
                                     ptx::Barrier& done) {
    load(shared.values[stage], params.value, params.other_value, params, block, done);
  }

  __device__ ExactMath(const LoopParams& loop, const Params& params, Shared& shared, const Seat& seat)
      : loop_(loop),
        params_(params),
        shared_(shared),
        seat_(seat),
        query_address_(ptx::shared_address(&shared)) {}

  __device__ void take_queries(const tile::QueryTile& /*tile*/, uint32_t address) {
    query_address_ = address;
  }

  __device__ void issue_scores(int stage) {
    const auto keys = ptx::Descriptor::of<128>(ptx::shared_address(shared_.keys)) + stage * kKeyBytes;
    const auto queries = ptx::Descriptor::of<128>(query_address_);
#pragma unroll
    for (int chunk = 0; chunk < Shape.dim / 16; ++chunk) {
      ptx::wgmma<kScoreMma>(scores_, queries + (chunk / 4 * kQueryPanelBytes + chunk % 4 * 32),
                            keys + (chunk / 4 * kPanelBytes + chunk % 4 * 32), chunk > 0);
    }
  }

  __device__ void issue_values(int stage) {
    const auto values =
        ptx::Descriptor::of<128>(ptx::shared_address(shared_.values), kPanelBytes) + stage * kValueBytes;
#pragma unroll
    for (int chunk = 0; chunk < Shape.keys / 16; ++chunk) {
      ptx::wgmma<kValueMma>(sums_, weights_[chunk], values + chunk * 16 * 128, chunk > 0 || summing_);
    }
  }

  __device__ void read_scales(int /*stage*/) {}
  __device__ void hold_scores() { ptx::pin(scores_); }
  __device__ void hold_sums() { ptx::pin(sums_); }

  template <bool First>
  __device__ void weigh(const KeyBlock& block) {
    if constexpr (Shaped) shape_scores(block.tile, block.first);
    hide_scores(scores_, -INFINITY, loop_, seat_, block);
    const float top[2] = {tile::row_max<0, kScores>(scores_, 0) * multiplier(),
                          tile::row_max<0, kScores>(scores_, 1) * multiplier()};
    if constexpr (First) {
      softmax_.start(top);
      subtract_huge_references();
    } else {
      rescale_ = softmax_.outgrown(top, kHeadroom, subtracted_);
      if (rescale_) [[unlikely]] {
        // The other rows stay as they are, so that no query's rounding depends on another's.
        const auto risen = [&](int row) {
          return top[row] - softmax_.reference[row] > kHeadroom ? top[row] : -INFINITY;
        };
        softmax_.follow({risen(0), risen(1)}, kLog2Unit, factor_);
        subtract_huge_references();
      }
    }
    if constexpr (kWeighEarly) exponentiate();
    hold_scores();
  }

  __device__ void exponentiate() {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const int row = tile::fragment_row(i);
      const float reference = softmax_.reference[row];
      if constexpr (Shaped) {
        scores_[i] = ptx::exp2(fmaf(scores_[i] - reference, kLog2Unit, kTop));
      } else {
        scores_[i] =
            ptx::exp2(fmaf(scores_[i], subtracted_ ? 1 : multiplier(), subtracted_ ? 0 : kTop - reference));
      }
      softmax_.sum[row] += scores_[i];
    }
  }

  __device__ void settle_weights() {
    if constexpr (!kWeighEarly) exponentiate();
    const auto pair = [&](int i) { return tile::pack2<T>(scores_[i], scores_[i + 1]); };
#pragma unroll
    for (int i = 0; i < kScores; i += 8) weights_[i / 8] = {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)};
  }

  __device__ void start_sums() { summing_ = false; }
  __device__ void settle_weights_and_sums() {
    settle_weights();
    summing_ = true;
    if (!rescale_) [[likely]]
      return;
#pragma unroll
    for (int i = 0; i < Shape.dim / 2; ++i) sums_[i] *= factor_[tile::fragment_row(i)];
  }

  __device__ Totals totals() const { return softmax_; }

  __device__ void finish(const Totals& totals, const tile::QueryTile& tile, tile::RowTotal (&rows)[2],
                         uint32_t address) {
    const float* sink = loop_.sinks == nullptr || tile.slot >= 0 ? nullptr : loop_.sinks + tile.head;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      rows[row] = tile::RowTotal::of(totals.reference[row] * (Shaped ? 1.0F : tile::kLn2),
                                     tile::quad_sum(totals.sum[row]) / (1 << kTop), sink);
      rows[row].multiplier /= 1 << kTop;
    }
    store_rows<T>(sums_, rows, address);
  }

 private:
  __device__ static void load(std::byte* to, const CUtensorMap& in_place, const CUtensorMap& other,
                              const Params& params, int3 block, ptx::Barrier& done) {
    if (!Shape.beside && params.pages.numbers != nullptr)
      return load_pages(to, in_place, other, params, block, done);
    const CUtensorMap* map = &in_place;
    if (params.closed != nullptr) {
      const tile::Padding& padding = params.closed[block.z];
      if (std::max(block.x, 0) < padding.gathered) {
        map = &other;
      } else {
        block.x += padding.shift;
      }
    }
#pragma unroll
    for (int panel = 0; panel < Shape.dim / kPanelChannels; ++panel) {
      ptx::tma_load(to + panel * kPanelBytes, *map, {panel * kPanelChannels, block.x, block.y, block.z},
                    done);
    }
  }

  // In runs of the least page. What lies past the length, or in a page that the cache lacks, becomes zeros.
  __device__ static void load_pages(std::byte* to, const CUtensorMap& runs, const CUtensorMap& rows,
                                    const Params& params, int3 block, ptx::Barrier& done) {
    constexpr int kRun = Paging::kLeastPage;
    const int length = block.x < 0 ? block.x : std::clamp(params.lengths[block.z], 0, params.key_room);
    const auto load_at = [&](int at, const CUtensorMap& map, TokenPlace place) {
#pragma unroll
      for (int panel = 0; panel < Shape.dim / kPanelChannels; ++panel) {
        ptx::tma_load(to + panel * kPanelBytes + at * 128, map,
                      {panel * kPanelChannels, place.token, block.y, place.outer}, done);
      }
    };
    // One thread issues all of a block's copies, and has no time to wait for each page's number in turn.
    if (block.x >= 0 && block.x + Shape.keys <= length) {
      TokenPlace places[Shape.keys / kRun];
      params.pages.locate_runs(block.z, block.x, places);
#pragma unroll
      for (int run = 0; run < Shape.keys / kRun; ++run) load_at(run * kRun, runs, places[run]);
      return;
    }
#pragma unroll 1
    for (int at = 0; at < Shape.keys;) {
      const int key = block.x + at;
      const bool by_rows =
          length % kRun != 0 && (key ^ length) >= 0 && (key ^ length) < kRun;  // it ends in this run
      load_at(at, by_rows ? rows : runs,
              key < length ? params.pages.locate(block.z, key) : TokenPlace{-1, 0});
      at += by_rows ? 1 : kRun;
    }
  }

  __device__ float multiplier() const { return Shaped ? 1.0F : params_.scale * tile::kLog2e; }

  // Where a row's reference is huge, scores are scaled and rounded as it was before it is taken from them.
  // The warp's other rows get the exponents that they would have got anyway.
  __device__ void subtract_huge_references() {
    if constexpr (!Shaped) {
      const auto huge = [&](int row) {  // the least float stands for a row that has seen no key yet
        return fabsf(softmax_.reference[row]) > kHugeReference && softmax_.reference[row] != -FLT_MAX;
      };
      subtracted_ = __any_sync(0xffffffffU, huge(0) || huge(1));
      if (!subtracted_) [[likely]]
        return;
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        const bool rounded = huge(tile::fragment_row(i));
        scores_[i] = fmaf(__fmul_rn(scores_[i], rounded ? multiplier() : 1), rounded ? 1 : multiplier(),
                          (rounded ? 0 : kTop) - softmax_.reference[tile::fragment_row(i)]);
        if constexpr (kTop != 0) scores_[i] += rounded ? kTop : 0;
      }
    }
  }

  __device__ void shape_scores(const tile::QueryTile& tile, int key) {
    if (params_.softcap != 0) {
      const float factor = params_.scale / params_.softcap;
#pragma unroll
      for (float& score : scores_) score = params_.softcap * tile::tanh(score * factor);
    } else {
#pragma unroll
      for (float& score : scores_) score *= params_.scale;
    }
    if (params_.mask == nullptr) return;
    if (params_.mask_dtype == DType::boolean) {
      apply_mask<uint8_t>(tile, key, [](float score, uint8_t seen) { return seen != 0 ? score : -INFINITY; });
    } else if (params_.mask_dtype == DType::f32) {
      apply_mask<float>(tile, key, [](float score, float bias) { return score + bias; });
    } else {
      apply_mask<uint16_t>(tile, key,
                           [](float score, uint16_t bias) { return score + tile::unpack2<T>(bias).x; });
    }
  }

  // Rows and keys outside the tensor read their nearest neighbour; the loop drops those scores.
  template <class Element, class Apply>
  __device__ void apply_mask(const tile::QueryTile& tile, int key, Apply apply) {
    const int64_t* strides = params_.mask_strides;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = min(tile.first_query + seat_.row + 8 * row, loop_.schedule.queries - 1);
      const Element* line = static_cast<const Element*>(params_.mask) + tile.batch * strides[0] +
                            tile.head * strides[1] + query * strides[2];
      if (key >= 0 && strides[3] == 1) {
        line += key + seat_.column;
#pragma unroll
        for (int i = 0; i < kScores; ++i) {
          if (tile::fragment_row(i) == row) scores_[i] = apply(scores_[i], line[tile::fragment_column(i)]);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kScores; ++i) {
          if (tile::fragment_row(i) != row) continue;
          scores_[i] =
              apply(scores_[i], line[max(key + seat_.column + tile::fragment_column(i), 0) * strides[3]]);
        }
      }
    }
  }

  const LoopParams& loop_;
  const Params& params_;
  Shared& shared_;
  const Seat& seat_;
  uint32_t query_address_;
  float scores_[kScores]{};
  uint4 weights_[Shape.keys / 16]{};
  float sums_[Shape.dim / 2]{};
  tile::OnlineSoftmax softmax_{};
  float factor_[2]{};
  bool rescale_ = false;
  bool summing_ = false;
  int subtracted_ = 0;  // a bool would be packed with those above, and unpacked at every step
};

}  // namespace nb::gpu::sm90
