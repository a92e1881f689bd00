// The mean and variance of a row that is spread over quads, each with a run of 128 elements as tile/turn.cuh
// lays them out. Each quad measures its run about that run's own mean, so one exchange gives both moments
// without the cancellation of raw sums.
#pragma once

#include "backends/cuda/tile/quad.cuh"
#include "backends/cuda/tile/turn.cuh"

namespace nb::gpu::tile {

struct Moments {
  float count;
  float mean;
  float squares;  // of the differences from `mean`
};

// By a whole warp. The run has `count` elements, and then zeros. `run` gets them less their mean, which
// counts as 0 unless they are `centred`.
template <class T>
__device__ inline Moments measure_run(const uint4 (&bits)[4], int count, bool centred, QuadRun& run) {
  Moments moments{static_cast<float>(count), 0, 0};
  if (centred) {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::mma<T>(sums[i % 2], bits[i], {pack2<T>(1, 1), pack2<T>(1, 1)});
    const float sum = (sums[0][0] + sums[0][2]) + (sums[1][0] + sums[1][2]);
    // A true quotient, so that a constant row becomes zeros.
    const float per_count = ptx::reciprocal(fmaxf(moments.count, 1));
    moments.mean = fmaf(fmaf(-sum * per_count, moments.count, sum), per_count, sum * per_count);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) run[i] = FloatChunk::unpack(kTypeOf<T>, bits[i]);
  if (centred) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool inside = i * kStretch + static_cast<int>(threadIdx.x % 4) * FloatChunk::kSize < count;
      run[i].apply([less = inside ? moments.mean : 0.0F](float value) { return value - less; });
    }
  }
  moments.squares = quad_sum((run[0].squares() + run[1].squares()) + (run[2].squares() + run[3].squares()));
  return moments;
}

// From an element, less some mean, to its normalized value.
struct Normalizer {
  float factor;
  float shift;

  __device__ float operator()(float value) const { return fmaf(value, factor, shift); }
};

// Joins the runs' moments, about the mean of one of them. The lanes of a quad share out the runs.
class MomentSum {
 public:
  __device__ explicit MomentSum(const Moments& any) : origin_(any.mean) {}

  __device__ void add(const Moments& run) {
    const float distance = run.mean - origin_;
    first_ += run.count * distance;
    second_ += fmaf(run.count * distance, distance, run.squares);
  }

  // For elements from which `taken` was subtracted. `per_count` is 1 over the row's length.
  __device__ Normalizer over_quad(float taken, float per_count, float epsilon) const {
    const float distance = quad_sum(first_) * per_count;
    const float variance = ptx::max_or_nan(fmaf(-distance, distance, quad_sum(second_) * per_count), 0);
    const float factor = rsqrtf(variance + epsilon);
    return {factor, (taken - origin_ - distance) * factor};
  }

 private:
  float origin_;
  float first_ = 0;
  float second_ = 0;
};

}  // namespace nb::gpu::tile
