// The ways to run a problem, and the kernels that refuse it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/backend.hpp"
#include "dispatch/sequence.hpp"

namespace nb {

// A part of a problem that another operation's kernel runs.
template <class Op>
struct Stage {
  Split<Op> split;
  double seconds = 0;
  std::function<HelperPlan(const Device&)> plan;
};

template <class Op>
struct Candidate {
  const Backend* backend = nullptr;
  const Kernel<Op>* kernel = nullptr;
  Config config;
  // Of a sequence, in the order that they were split off. `kernel` gets the rest of the last, and the
  // estimate in `config` covers all.
  std::vector<std::shared_ptr<const Stage<Op>>> stages;

  // The kernel's, between those of the stages.
  std::string name() const {
    std::string whole(kernel->name);
    for (size_t index = stages.size(); index-- > 0;)
      whole.insert(0, stages[index]->split.prefix).append(stages[index]->split.suffix);
    return whole;
  }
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
  std::vector<Candidate<Op>> candidates;  // by estimate; on a measured device, vendors' after all of ours
  std::vector<Refused> refusals;
};

// A plan for the problem's key, outside the cache.
template <class Op>
std::unique_ptr<Plan<Op>> make_plan(const Candidate<Op>& candidate, const typename Op::Problem& problem,
                                    const Device& device);

}  // namespace nb
