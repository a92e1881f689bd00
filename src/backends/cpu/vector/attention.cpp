// AttentionRoutines: scores, online softmax and weighted sums for one block of keys, in f32.
//
// The wide steps hold a query in each lane, so that keys and values are read as they are stored, one
// broadcast at a time, and the softmax never crosses lanes. The single steps serve decoding, where
// there are too few queries to fill a vector.
#include "backends/cpu/vector/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace nb::cpu::NB_ISA {
namespace {

constexpr int kWide = 2 * kLanes;

// e^(score - maximum). A row that has seen no key subtracts 0, as -inf would give NaN.
HWY_INLINE Floats finite_base(Floats maximum) {
  return hn::IfThenZeroElse(maximum == splat(-kInfinity), maximum);
}

// Replaces `count` vectors of scores, `pitch` floats apart, by weights, and returns their sum. `top` is the
// largest of these scores, whose weight a rounding to e4m3 puts near the top of that type's range.
HWY_INLINE Floats exponentiate(float* scores, int count, int pitch, Floats base, Floats top,
                               bool round_to_e4m3) {
  const Floats unit =
      round_to_e4m3 ? hn::Max(exp_nonpositive(top - base), splat(0x1p-100F)) / splat(256) : splat(1);
  Floats sum = splat(0);
  for (int i = 0; i < count; ++i) {
    Floats weight = exp_nonpositive(load(scores + i * pitch) - base);
    if (round_to_e4m3)
      weight = hn::IfThenElse(hn::IsNaN(weight), weight, E4m3::nearest(weight / unit) * unit);
    sum = sum + weight;
    store(weight, scores + i * pitch);
  }
  return sum;
}

HWY_INLINE Floats largest_of(const float* scores, int count, int pitch) {
  Floats largest = splat(-kInfinity);
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i) largest = hn::Max(load(scores + i * pitch), largest);
  return largest;
}

struct Strided {
  const float* data;
  int64_t row;
  int64_t step;
};

// out[row][lane] = the sum over steps of left[row][step] * right[step][lane], plus out * rescale if given.
template <int Rows>
HWY_INLINE void multiply_rows(Strided left, const float* right, int64_t steps, const float* rescale,
                              float* out) {
  Floats sums[Rows][2];
  NB_UNROLL for (auto& sum : sums) sum[0] = sum[1] = splat(0);
#pragma GCC unroll 2
  for (int64_t step = 0; step < steps; ++step, left.data += left.step, right += kWide) {
    const Floats low = load(right);
    const Floats high = load(right + kLanes);
    NB_UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats factor = splat(left.data[row * left.row]);
      sums[row][0] = hn::MulAdd(factor, low, sums[row][0]);
      sums[row][1] = hn::MulAdd(factor, high, sums[row][1]);
    }
  }
  NB_UNROLL for (int i = 0; i < 2 * Rows; ++i) {
    float* to = out + i * kLanes;
    const Floats sum = sums[i / 2][i % 2];
    store(rescale == nullptr ? sum : hn::MulAdd(load(to), load(rescale + i % 2 * kLanes), sum), to);
  }
}

// Rounds `rows` up to an even number.
HWY_INLINE void multiply(Strided left, int64_t rows, const float* right, int64_t steps, const float* rescale,
                         float* out) {
  for (; rows > 4; rows -= 6, left.data += 6 * left.row, out += 6 * kWide) {
    multiply_rows<6>(left, right, steps, rescale, out);
  }
  if (rows > 2) {
    multiply_rows<4>(left, right, steps, rescale, out);
  } else if (rows > 0) {
    multiply_rows<2>(left, right, steps, rescale, out);
  }
}

void score_wide(const float* queries, int64_t dim, const float* keys, int64_t pitch, int count,
                float* scores) {
  multiply({keys, pitch, 1}, count, queries, dim, nullptr, scores);
}

void soften_wide(float* scores, int count, bool round_to_e4m3, float* maximum, float* sum, float* rescale) {
  for (int lane = 0; lane < kWide; lane += kLanes) {
    const Floats before = load(maximum + lane);
    const Floats top = largest_of(scores + lane, count, kWide);
    const Floats after = hn::Max(top, before);
    const Floats base = finite_base(after);
    const Floats factor = exp_nonpositive(before - base);
    const Floats added = exponentiate(scores + lane, count, kWide, base, top, round_to_e4m3);
    store(after, maximum + lane);
    store(factor, rescale + lane);
    store(hn::MulAdd(load(sum + lane), factor, added), sum + lane);
  }
}

void gather_wide(const float* weights, const float* values, int64_t pitch, int count, int64_t dim,
                 const float* rescale, float* out) {
  multiply({values, 1, pitch}, dim, weights, count, rescale, out);
}

template <int Keys>
HWY_INLINE void score_keys(const float* query, int64_t dim, const float* keys, int64_t pitch, float* scores) {
  Floats sums[Keys];
  NB_UNROLL for (Floats& sum : sums) sum = splat(0);
  for (int64_t i = 0; i < dim; i += kLanes) {
    NB_UNROLL for (int key = 0; key < Keys; ++key) {
      sums[key] = hn::MulAdd(load(query + i), load(keys + key * pitch + i), sums[key]);
    }
  }
  NB_UNROLL for (int key = 0; key < Keys; ++key) scores[key] = hn::ReduceSum(kF32, sums[key]);
}

void score_single(const float* query, int64_t dim, const float* keys, int64_t pitch, int count,
                  float* scores) {
  int key = 0;
  for (; key + 8 <= count; key += 8) score_keys<8>(query, dim, keys + key * pitch, pitch, scores + key);
  for (; key < count; ++key) score_keys<1>(query, dim, keys + key * pitch, pitch, scores + key);
}

void soften_single(float* scores, int count, bool round_to_e4m3, float* maximum, float* sum, float* rescale) {
  const int vectors = ceil_div(count, kLanes);
  for (int i = count; i < vectors * kLanes; ++i) scores[i] = -kInfinity;
  const Floats before = splat(*maximum);
  const Floats top = hn::MaxOfLanes(kF32, largest_of(scores, vectors, kLanes));
  const Floats after = hn::Max(top, before);
  const Floats base = finite_base(after);
  *maximum = hn::GetLane(after);
  *rescale = hn::GetLane(exp_nonpositive(before - base));
  *sum =
      *sum * *rescale + hn::ReduceSum(kF32, exponentiate(scores, vectors, kLanes, base, top, round_to_e4m3));
}

template <int Vectors>
HWY_INLINE void gather_columns(const float* weights, const float* values, int64_t pitch, int count,
                               float rescale, float* out) {
  Floats sums[Vectors];
  NB_UNROLL for (Floats& sum : sums) sum = splat(0);
  for (int key = 0; key < count; ++key, values += pitch) {
    NB_UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[v] = hn::MulAdd(splat(weights[key]), load(values + v * kLanes), sums[v]);
    }
  }
  NB_UNROLL for (int v = 0; v < Vectors; ++v) {
    store(hn::MulAdd(load(out + v * kLanes), splat(rescale), sums[v]), out + v * kLanes);
  }
}

void gather_single(const float* weights, const float* values, int64_t pitch, int count, int64_t dim,
                   const float* rescale, float* out) {
  constexpr int kVectors = HWY_MIN(8, 64 / kLanes);
  int64_t i = 0;
  for (; i + kVectors * kLanes <= dim; i += kVectors * kLanes) {
    gather_columns<kVectors>(weights, values + i, pitch, count, *rescale, out + i);
  }
  for (; i < dim; i += kLanes) gather_columns<1>(weights, values + i, pitch, count, *rescale, out + i);
}

}  // namespace

extern const AttentionRoutines kSteps{.wide = {kWide, score_wide, soften_wide, gather_wide},
                                      .single = {1, score_single, soften_single, gather_single}};

}  // namespace nb::cpu::NB_ISA
HWY_AFTER_NAMESPACE();
