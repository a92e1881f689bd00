// The problems that a request names: written out, in suites, or as a model's layers.
#pragma once

#include <string>
#include <vector>

#include "core/problem.hpp"
#include "measure/request.hpp"

namespace nb::measure {

struct Target {
  AnyProblem problem;
  std::string label;  // a layer's or a shape's name, if it has one
  std::string group;  // the targets of one group are summed up together
  int64_t calls = 1;  // per pass through a model
};

// Throws if there are none. Suites and models get `backend`'s layout for their weights.
std::vector<Target> targets_of(const Request& request, const Backend& backend, const Device& device);

// One problem, or each combination where values are lists: "linear m=1,16 n=64 k=64".
std::vector<AnyProblem> expand_problem(const std::string& line);

std::vector<std::string> suite_names();
std::vector<Target> suite_targets(const std::string& glob);

std::vector<std::string> model_names();
std::vector<Target> model_targets(const Request& request, const Device& device);

}  // namespace nb::measure
