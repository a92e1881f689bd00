// A case's tensors on a device, in enough copies to time any candidate on them.
#pragma once

#include <memory>

#include "core/error.hpp"
#include "dispatch/candidate.hpp"
#include "measure/fixture.hpp"
#include "measure/timer.hpp"
#include "measure/workload.hpp"

namespace nb::measure {

template <class Op>
class Rig {
 public:
  Rig(const Site& site, const Case<Op>& test)
      : site_(site), problem_(test.problem), tensors_(site, Backing::tiled, test.strides) {
    expect_runnable(problem_, site.device);
    fixture_ = make_fixture(tensors_, test);
    copies_ = copies_for(tensors_.bytes());
    tensors_.upload(copies_);
  }

  // Plans the candidate and runs it once, over poison. The rig must outlive the result.
  Work prepare(const Candidate<Op>& candidate) {
    const std::shared_ptr<const Plan<Op>> plan = make_plan(candidate, problem_, site_.device);
    if (const int64_t bytes = plan->workspace_bytes(fixture_.args(0)); bytes > workspace_bytes_) {
      workspace_ = site_.runtime.allocate(site_.device, bytes);
      workspace_bytes_ = bytes;
    }
    const Work work{[this, plan, workspace = workspace_](int copy) {
                      plan->launch(fixture_.args(copy), {site_.stream.get(), {workspace.get()}});
                    },
                    copies_};
    tensors_.reset_outputs();
    work.launch(0);
    site_.wait();
    return work;
  }

  // Judges the run that `prepare` made.
  Verdict verdict() {
    constexpr double kEffort = 2e7;
    if (expectations_.empty()) expectations_ = fixture_.expect(kEffort);
    return spot_check(expectations_);
  }

 private:
  const Site& site_;
  typename Op::Problem problem_;
  Tensors tensors_;
  Fixture<Op> fixture_;
  std::vector<Expectation> expectations_;
  int copies_ = 1;
  Buffer workspace_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace nb::measure
