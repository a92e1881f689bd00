// What a tool is asked to do, and how it reports while it works.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dispatch/candidate.hpp"
#include "measure/case.hpp"

namespace nb::measure {

// docs/command-line.md describes each field, as the option of the same name.
struct Request {
  std::string backend;
  int64_t device = 0;
  std::vector<std::string> kernels;  // globs; none takes all
  std::vector<std::string> configs;

  std::vector<std::string> problems;
  std::vector<std::string> suites;
  std::string data = "normal";
  std::string strides = "dense";

  std::string model;
  std::vector<int64_t> tokens;
  int64_t batch = 1;
  int64_t tp = 1;
  int64_t context = 0;
  bool fused = false;
  std::string dtype = "auto";
  std::string weight_format = "auto";
  std::string input_format = "auto";
  std::string accumulate = "auto";
  std::string recipe = "auto";

  std::string op;
  bool quick = false;
  bool guards = true;

  bool all_configs = false;
  bool references = true;
  bool check = true;
  int64_t rounds = 7;
  double round_ms = 8;

  double budget = 120;  // seconds
  std::string output;
};

// Throws on a value out of range or an unknown name.
void validate(const Request& request);

bool matches(const std::vector<std::string>& globs, std::string_view name);

template <class Op>
bool wanted(const Request& request, const Candidate<Op>& candidate) {
  return matches(request.kernels, candidate.name()) && matches(request.configs, candidate.config.name);
}

Data data_of(const Request& request);
Strides strides_of(const Request& request);

// The named back end, else that of the GPU if there is one, else the CPU's.
const Backend& backend_of(const Request& request);
// Null unless one is named.
const Backend* named_backend(const Request& request);

// Called before each step, never from two threads at once. It stops the tool by throwing Interrupted.
using Progress = std::function<void(double share_done, const std::string& step)>;
struct Interrupted {};

template <class Result>
using Report = std::function<void(const Result&)>;

}  // namespace nb::measure
