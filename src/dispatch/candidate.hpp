// The ways to run a problem, and the kernels that refuse it.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/backend.hpp"

namespace nb {

inline constexpr std::string_view kSequencePrefix = "quantize+";

template <class Op>
struct Candidate {
  const Backend* backend = nullptr;
  const Kernel<Op>* kernel = nullptr;
  Config config;
  // Set in a sequence: linear only, where this runs first and `kernel` gets the quantized input.
  // The estimate in `config` covers both.
  std::shared_ptr<const Candidate<Quantize>> quantizer;

  // The kernel's, after "quantize+" in a sequence.
  std::string name() const { return std::string(quantizer ? kSequencePrefix : "").append(kernel->name); }
};

inline constexpr std::string_view kCostModel = "cost model";

template <class Op>
struct Choice {
  Candidate<Op> candidate;
  std::string source;  // kCostModel, or a tuning table
};

struct Refused {
  const Backend* backend = nullptr;
  std::string kernel;  // empty where the whole back end is unusable
  std::string reason;
};

template <class Op>
struct Survey {
  std::vector<Candidate<Op>> candidates;  // our own by estimate, then vendors' by estimate
  std::vector<Refused> refusals;
};

// A plan for the problem's key, outside the cache.
template <class Op>
std::unique_ptr<Plan<Op>> make_plan(const Candidate<Op>& candidate, const typename Op::Problem& problem,
                                    const Device& device);

}  // namespace nb
