// What would run and why, and what this machine can run at all. Nothing here launches a kernel.
#pragma once

#include <string>
#include <vector>

#include "measure/request.hpp"

namespace nb::measure {

struct Option {
  std::string backend;
  std::string kernel;
  std::string config;
  double estimate = 0;  // seconds
};

struct Declined {
  std::string backend;
  std::string kernel;  // empty where the whole back end is unusable
  std::string reason;
};

struct Explanation {
  std::string label;
  std::string problem;
  std::string key;
  std::string device;
  // The choice; all empty if no kernel takes the problem.
  std::string backend;
  std::string kernel;
  std::string config;
  std::string source;
  std::vector<Option> candidates;
  std::vector<Declined> refusals;
};

// False if some problem has no kernel.
bool explain(const Request& request, const Report<Explanation>& report);

struct KernelInfo {
  std::string op;
  std::string name;
  std::vector<std::string> configs;
  std::vector<std::string> takes;  // types and formats
  std::string refusal;             // why it does not run on this device
};

struct BackendInfo {
  std::string name;
  bool vendor = false;
  bool usable = false;
  std::string detail;  // a version, or why it is not usable
  std::vector<Device> devices;
  std::vector<KernelInfo> kernels;  // described for the request's device, or only named without one
};

void info(const Request& request, const Report<BackendInfo>& report);

}  // namespace nb::measure
