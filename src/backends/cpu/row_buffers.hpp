// Rows of f32 in the workspace, a few for each thread, and the norms of one.
#pragma once

#include <array>
#include <cmath>
#include <numeric>

#include "backends/cpu/routines.hpp"
#include "core/threads.hpp"

namespace nb::cpu {

struct RowBuffers {
  Memory workspace;
  int per_thread;
  int64_t length;  // each is padded to whole vectors

  int64_t bytes() const { return start(processor_count(), 0) * int64_t{sizeof(float)}; }
  float* get(int thread, int index) const { return workspace.as<float>() + start(thread, index); }
  int64_t start(int thread, int index) const {
    return (int64_t{thread} * per_thread + index) * round_up(length, kWidestVector);
  }
};

// Separate partial sums let the compiler use vectors, and keep the error small.
template <class Term>
float mean_of(const float* values, int64_t count, const Term& term) {
  std::array<float, kWidestVector> sums{};
  int64_t first = 0;
  for (; first + kWidestVector <= count; first += kWidestVector) {
    for (int lane = 0; lane < kWidestVector; ++lane) sums[lane] += term(values[first + lane]);
  }
  for (; first < count; ++first) sums[0] += term(values[first]);
  return std::reduce(sums.begin(), sums.end()) / static_cast<float>(count);
}

inline void normalize(Norm norm, float epsilon, float* values, int64_t count) {
  const float mean = norm == Norm::layer ? mean_of(values, count, [](float value) { return value; }) : 0;
  const float variance = mean_of(values, count, [=](float value) { return (value - mean) * (value - mean); });
  const float factor = 1 / std::sqrt(variance + epsilon);
  for (int64_t index = 0; index < count; ++index) values[index] = (values[index] - mean) * factor;
}

}  // namespace nb::cpu
