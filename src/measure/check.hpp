// The conformance check: every kernel and configuration against the reference.
#pragma once

#include <span>
#include <string>

#include "core/backend.hpp"
#include "measure/request.hpp"

namespace nb::measure {

struct Failure {
  std::string backend;
  std::string kernel;
  std::string config;
  std::string command;  // runs this case alone
  std::string message;
};

struct KernelResult {
  std::string backend;
  std::string device;
  std::string op;
  std::string kernel;   // empty where a whole back end was skipped
  std::string skipped;  // why, if this machine cannot run it
  int64_t configs = 0;
  int64_t cases = 0;
  int64_t failures = 0;
  double error = 0;  // the one nearest its bound
  double bound = 0;
  double seconds = 0;
};

struct CheckObserver {
  Progress progress;  // the step is the command of the case that is about to run
  Report<Failure> failure;
  Report<KernelResult> kernel;
};

// True if some case ran and none failed.
bool check(const Request& request, std::span<const Backend* const> backends, const CheckObserver& observer);

}  // namespace nb::measure
