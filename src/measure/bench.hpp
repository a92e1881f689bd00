// Times problems beside their references, and against the device's measured limits.
#pragma once

#include <limits>
#include <string>
#include <vector>

#include "dispatch/dispatcher.hpp"
#include "measure/request.hpp"

namespace nb::measure {

inline constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

struct Timing {
  std::string role;  // "chosen" by dispatch, "other", or "reference"
  std::string backend;
  std::string kernel;
  std::string config;
  std::string problem;  // a reference may run another one, such as the same sizes in 16 bits
  std::string failure;  // then it was not timed, unless it is a reference
  double error = kUnknown;
  double seconds = kUnknown;
  double spread = kUnknown;  // from the fastest round to the slowest, over the median
  double tflops = kUnknown;
  double gbps = kUnknown;
  double roofline = kUnknown;  // the least time that the device's limits allow, over this one
  double ratio = kUnknown;     // the fastest reference's time over this one
};

struct BenchResult {
  std::string device;
  std::string group;
  std::string label;
  std::string problem;
  int64_t calls = 1;
  std::string refusal;  // why nothing that was asked for ran
  std::vector<Timing> timings;
};

// Over the chosen kernels of one suite, or of one model at one size.
struct GroupSummary {
  std::string group;
  int64_t problems = 0;
  int64_t timed = 0;
  double seconds = 0;       // each problem's time by its calls
  double ratio = kUnknown;  // the geometric mean
  double least_ratio = kUnknown;
};

// Unknown where no result needed them.
struct Limits {
  double copy_gbps = kUnknown;
  double wide_tflops = kUnknown;
  double narrow_tflops = kUnknown;
};

struct BenchSummary {
  bool passed = true;
  Limits limits;
  std::vector<GroupSummary> groups;
};

BenchSummary bench(const Request& request, Dispatcher& dispatcher, const Backend& backend,
                   const Progress& progress, const Report<BenchResult>& report);

}  // namespace nb::measure
