// What a problem asks of a device, whatever kernel runs it.
#pragma once

#include "core/device.hpp"
#include "core/problem.hpp"

namespace nb::measure {

struct Workload {
  double flops = 0;
  double bytes = 0;  // each input read once, and each output written once
  bool writes = true;
  bool narrow = false;  // the products are of 8 bits or fewer
};

Workload workload_of(const AnyProblem& problem);

// Throws if the problem has nothing to write, or its tensors cannot fit the device.
void expect_runnable(const AnyProblem& problem, const Device& device);

}  // namespace nb::measure
