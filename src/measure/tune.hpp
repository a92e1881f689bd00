// The tuner: finds each problem's fastest correct candidate, and stores those that beat the default.
#pragma once

#include <string>
#include <vector>

#include "measure/bench.hpp"

namespace nb::measure {

struct Pick {
  std::string backend;
  std::string kernel;
  std::string config;
  double seconds = kUnknown;
};

struct TuneResult {
  std::string label;
  std::string problem;
  // "improved", "kept" (nothing beat the default beyond noise), "out of time", "refused" or "failed"
  std::string outcome;
  Pick before;
  Pick after;
  int64_t candidates = 0;
  int64_t tried = 0;
  std::vector<std::string> rejected;  // candidates that were wrong, each with the reason
  std::string table;                  // the file that `after` was written to, if any
};

// Each winner is on disk before the next problem starts. False if a problem had no correct candidate.
bool tune(const Request& request, Dispatcher& dispatcher, const Backend& backend, const Progress& progress,
          const Report<TuneResult>& report);

// Whether `race` would time anything on this device: it is unmeasured, and NARROWBIT_RACE is not 0.
bool races_on(const Device& device);

// A brief tuning of each problem's stand-in that no table holds yet, among the few best estimates. It stores
// every winner, so that no process repeats it, and leaves out a problem for which the device has no memory.
void race(const Request& request, Dispatcher& dispatcher, const Backend& backend, const Progress& progress,
          const Report<TuneResult>& report);

}  // namespace nb::measure
