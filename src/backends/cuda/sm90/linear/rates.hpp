// The cost models' constants, fitted to timings on an H100 SXM.
#pragma once

#include <cmath>
#include <initializer_list>

namespace nb::gpu::linear {

constexpr double kCyclesPerSecond = 1.755e9;
constexpr double kCacheBytesPerSecond = 13e12;
constexpr double kMemoryBytesPerSecond = 2.8e12;
constexpr double kLaunchSeconds = 2e-6;

// Limits that act at once cost a little more than the greatest of them.
inline double overlapped(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double seconds : limits) sum += seconds * seconds * seconds * seconds;
  return std::sqrt(std::sqrt(sum));
}

// Writing this many partial sums, and the stage that adds them.
inline double finish_seconds(double sums) { return 0.5e-6 + sums * 4 / 1.76e12; }

}  // namespace nb::gpu::linear
