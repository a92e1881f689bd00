// Online softmax over tensor-core fragments, where a quad of threads shares two rows.
#pragma once

#include <cfloat>

#include "backends/cuda/ptx/math.cuh"
#include "backends/cuda/tile/attention_schedule.hpp"
#include "backends/cuda/tile/element.cuh"
#include "backends/cuda/tile/quad.cuh"

namespace nb::gpu::tile {

constexpr float kLog2e = 1.44269504F;
constexpr float kLn2 = 0.69314718F;

// For soft caps, which multiply its error: tanh.approx is off by 2^-11, or 2% of a weight under a cap of 50.
// The form with exp2 cancels near 0, where a large cap puts every score, so there the series takes over.
__device__ inline float tanh(float x) {
  const float series = x * fmaf(x * x, fmaf(x * x, 2.0F / 15, -1.0F / 3), 1.0F);
  return fabsf(x) < 0.1F ? series : fmaf(-2.0F, ptx::reciprocal(1.0F + ptx::exp2(2 * kLog2e * x)), 1.0F);
}

// The row, 0 or 1, of a fragment's i-th element, and its distance from the thread's first column.
__device__ constexpr int fragment_row(int i) { return i >> 1 & 1; }
__device__ constexpr int fragment_column(int i) { return i / 4 * 8 + (i & 1); }

// Replaces the scores of keys that a thread's rows, `query` and `query + 8`, do not see. The block starts
// at `key`, the thread at `column` in it, and the whole warp sees the keys of `clear`.
template <class Score, int Count>
__device__ inline void hide_scores(Score (&scores)[Count], Score hidden, const AttentionSchedule& schedule,
                                   const QueryTile& tile, int query, int key, int column, KeySpan clear) {
  int begin[2];
  uint32_t width[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const KeySpan span = schedule.visible(tile, query + 8 * row);
    begin[row] = span.begin - key - column;
    width[row] = max(span.end - span.begin, 0);
  }
  constexpr int kRun = 16;  // scores, of 32 keys
#pragma unroll
  for (int first = 0; first < Count; first += kRun) {
    if (key + 2 * first >= clear.begin && key + 2 * min(first + kRun, Count) <= clear.end) continue;
#pragma unroll
    for (int i = first; i < min(first + kRun, Count); ++i) {
      const int row = fragment_row(i);
      if (static_cast<uint32_t>(fragment_column(i) - begin[row]) >= width[row]) scores[i] = hidden;
    }
  }
}

// The largest of a row's elements in [Begin, End), in two independent chains.
template <int Begin, int End, int Count>
__device__ inline float row_max(const float (&scores)[Count], int row) {
  float even = scores[Begin + 2 * row];
  float odd = scores[Begin + 2 * row + 1];
#pragma unroll
  for (int i = Begin + 4 + 2 * row; i < End; i += 4) {
    even = fmaxf(even, scores[i]);
    odd = fmaxf(odd, scores[i + 1]);
  }
  return fmaxf(even, odd);
}

// Weights are taken against a reference that follows each row's maximum only once that has risen by
// more than the weights' type can absorb. Most blocks then need no shuffle and no rescaling.
struct OnlineSoftmax {
  float reference[2];
  float sum[2];  // this thread's share

  // `top` is the thread's largest score in each row. The reference stays finite, so that a row with
  // no visible key gets weights of 0 and not NaN.
  __device__ void start(const float (&top)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      reference[row] = fmaxf(quad_max(top[row]), -FLT_MAX);
      sum[row] = 0;
    }
  }

  __device__ bool outgrown(const float (&top)[2], float headroom, bool anyway = false) const {
    return __any_sync(0xffffffffU,
                      anyway | (fmaxf(top[0] - reference[0], top[1] - reference[1]) > headroom)) != 0;
  }

  // By the whole warp. A `top` of -infinity moves nothing. Gives what earlier sums must be multiplied by;
  // `log2_unit` is log2(e) for natural scores and 1 for scores in base 2.
  __device__ void follow(const float (&top)[2], float log2_unit, float (&factor)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float raised = fmaxf(quad_max(top[row]), reference[row]);
      factor[row] = ptx::exp2((reference[row] - raised) * log2_unit);
      reference[row] = raised;
      sum[row] *= factor[row];
    }
  }
};

// The base-2 logarithm of the weight that a row's reference gets. It is high in f16, whose range would else
// lose the many keys behind a sink.
template <class T>
constexpr int kReferenceBinade = std::is_same_v<T, f16> ? 10 : 0;
// How many binades a weight may lie above that.
template <class T>
constexpr float kHeadroom = std::is_same_v<T, f16> ? 5.9F : 8;

// A natural log-sum-exp in two terms, since their sum would lose the second beside a huge first.
struct alignas(8) SplitLse {
  float reference;
  float log_sum;

  __device__ float joined() const { return reference + log_sum; }
};

// What turns a finished row's accumulators into its output, and its log-sum-exp.
struct RowTotal {
  float multiplier;
  SplitLse lse;

  // The row's weights were exp(score - reference).
  __device__ static RowTotal of(float reference, float sum, const float* sink) {
    float kept = 1;
    if (sink != nullptr) {
      const float raised = fmaxf(reference, *sink);
      kept = __expf(reference - raised);
      sum = sum * kept + __expf(*sink - raised);
      reference = raised;
    }
    return {sum == 0 ? 0 : kept * ptx::reciprocal(sum), {reference, __logf(sum)}};
  }
};

}  // namespace nb::gpu::tile
