// Worker threads make each case's data and judge its results side by side, and take turns at the
// device, so that a hang or a fault belongs to the case that was announced last.
#include "measure/check.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "core/error.hpp"
#include "dispatch/backends.hpp"
#include "dispatch/dispatcher.hpp"
#include "measure/cases.hpp"
#include "measure/fixture.hpp"
#include "measure/targets.hpp"
#include "measure/workload.hpp"

namespace nb::measure {
namespace {

constexpr double kEffort = 6e7;
constexpr double kQuickEffort = 1.5e7;
constexpr int kFailuresPerConfig = 8;  // a configuration's later cases are left out

// Nothing more can run on the device.
struct DeviceLost {};

std::string shell_word(std::string_view word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_+-=:./,").find(c) != std::string_view::npos;
  };
  return std::ranges::all_of(word, plain) ? std::string(word) : text("'{}'", word);
}

template <class Op>
struct Job {
  Case<Op> test;
  std::vector<Candidate<Op>> candidates;
};

// Checks one kernel.
template <class Op>
class Run {
 public:
  Run(const Request& request, const Site& site, const CheckObserver& observer, KernelResult& result)
      : request_(request), site_(site), observer_(observer), result_(result) {}

  void all(const std::vector<Job<Op>>& jobs) {
    const int threads = omp_get_max_threads();
    const auto work = [&] {
      omp_set_num_threads(1);
      try {
        for (size_t index = next_++; index < jobs.size(); index = next_++)
          one(jobs[index], threads, 1.0 * index / jobs.size());
      } catch (...) {
        const std::lock_guard lock(turn_);
        if (!stop_) stop_ = std::current_exception();
        next_ = jobs.size();
      }
    };
    {
      std::vector<std::jthread> workers(std::min<size_t>(threads, jobs.size()));
      for (std::jthread& worker : workers) worker = std::jthread(work);
    }
    if (stop_) std::rethrow_exception(stop_);
  }

 private:
  struct Outcome {
    Snapshot first;
    Snapshot second;
    bool workspace_overrun = false;
  };

  void one(const Job<Op>& job, int threads, double share) {
    const Backing backing = request_.guards ? Backing::guarded : Backing::exact;
    Tensors tensors(site_, backing, job.test.strides);
    const Fixture<Op> fixture = make_fixture(tensors, job.test);
    std::vector<Expectation> expectations;
    bool uploaded = false;
    for (const Candidate<Op>& candidate : job.candidates) {
      if (given_up(candidate)) continue;
      if (expectations.empty()) expectations = fixture.expect(request_.quick ? kQuickEffort : kEffort);
      const std::string command = command_for(job.test, candidate);
      std::unique_lock lock(turn_, std::defer_lock);
      try {
        if (!uploaded) {
          const std::lock_guard uploading(turn_);
          if (stop_) return;
          tensors.upload(1);
          uploaded = true;
        }
        const auto plan = make_plan(candidate, job.test.problem, site_.device);
        const typename Op::Args args = fixture.args(0);
        Array workspace(site_, "workspace", TensorView::dense({}, DType::u8, {plan->workspace_bytes(args)}),
                        backing);
        lock.lock();
        if (stop_) return;
        announce(share, command);
        const Outcome outcome = run_twice(tensors, workspace, [&](Memory memory) {
          plan->launch(args, {site_.stream.get(), memory, threads});
        });
        lock.unlock();
        const Verdict verdict = judge(tensors, expectations, outcome);
        lock.lock();
        record(candidate, command, verdict);
      } catch (const Error& error) {
        if (!lock) lock.lock();
        if (stop_) return;
        record(candidate, command, {.failure = error.what()});
        if (!site_.works()) stop_ = std::make_exception_ptr(DeviceLost());
      }
    }
  }

  // The workspace holds poison for the first launch and zeros for the second.
  Outcome run_twice(Tensors& tensors, Array& workspace, const std::function<void(Memory)>& launch) const {
    const bool used = workspace.bytes() > 0;
    if (used) workspace.allocate(1);
    Outcome outcome;
    for (Snapshot* snapshot : {&outcome.first, &outcome.second}) {
      tensors.reset_outputs();
      if (used) workspace.upload(workspace, 1);
      launch(used ? workspace.device(0).memory : Memory());
      site_.wait();
      *snapshot = tensors.snapshot();
      std::fill_n(workspace.host().data(), workspace.bytes(), std::byte{0});
    }
    outcome.workspace_overrun = used && !workspace.guards_intact();
    return outcome;
  }

  static Verdict judge(const Tensors& tensors, const std::vector<Expectation>& expectations,
                       const Outcome& outcome) {
    Verdict verdict = tensors.judge(expectations, outcome.first);
    if (outcome.workspace_overrun) verdict.join({.failure = "bytes outside the workspace were written"});
    if (outcome.first != outcome.second) {
      const Verdict again = tensors.judge(expectations, outcome.second);
      verdict.join(
          {.failure =
               text("a second launch, with zeros for poison in the workspace, gave other bits ({})",
                    again.passed() ? "within bounds" : again.failure.substr(0, again.failure.find('\n')))});
    }
    return verdict;
  }

  std::string command_for(const Case<Op>& test, const Candidate<Op>& candidate) const {
    std::string command =
        text("narrowbit check {} --backend {} --kernel {} --config {}", to_text(test.problem),
             candidate.backend->name, shell_word(candidate.name()), shell_word(candidate.config.name));
    if (test.data != Data::normal) command += text(" --data {}", kDataNames[static_cast<size_t>(test.data)]);
    if (test.strides != Strides::dense)
      command += text(" --strides {}", kStridesNames[static_cast<size_t>(test.strides)]);
    if (site_.device.index != 0) command += text(" --device {}", site_.device.index);
    return command;
  }

  // An interruption is noted while the turn is still held, so that no other case starts.
  void announce(double share, const std::string& command) {
    try {
      observer_.progress(share, command);
    } catch (const Interrupted&) {
      stop_ = std::current_exception();
      throw;
    }
  }

  void record(const Candidate<Op>& candidate, const std::string& command, const Verdict& verdict) {
    ++result_.cases;
    if (verdict.share() > Verdict{result_.error, result_.bound}.share()) {
      result_.error = verdict.error;
      result_.bound = verdict.bound;
    }
    if (verdict.passed()) return;
    ++result_.failures;
    ++failures_[candidate.config.name];
    observer_.failure({result_.backend, result_.kernel, candidate.config.name, command, verdict.failure});
  }

  bool given_up(const Candidate<Op>& candidate) {
    const std::lock_guard lock(turn_);
    return stop_ || failures_[candidate.config.name] >= kFailuresPerConfig;
  }

  const Request& request_;
  const Site& site_;
  const CheckObserver& observer_;
  std::atomic<size_t> next_ = 0;
  std::mutex turn_;  // guards the device, the observer and all below
  KernelResult& result_;
  std::map<std::string, int> failures_;
  std::exception_ptr stop_;
};

class Checker {
 public:
  Checker(const Request& request, std::span<const Backend* const> backends, const CheckObserver& observer)
      : request_(request), observer_(observer), dispatcher_(backends, {}) {}

  void backend(const Backend& backend) {
    const Availability availability = backend.availability();
    if (!availability.usable) {
      if (!request_.backend.empty())
        fail(NB_UNSUPPORTED, "the {} back end is unavailable: {}", backend.name, availability.detail);
      observer_.kernel({.backend = std::string(backend.name), .skipped = availability.detail});
      return;
    }
    const Device& device = find_device(backend, static_cast<int>(request_.device));
    const Site site(*backend.runtime, device);
    if (request_.problems.empty()) {
      std::apply([&](const auto&... lists) { (walk(backend, site, lists), ...); }, backend.lists);
    }
    for (const std::string& line : request_.problems) {
      for (const AnyProblem& problem : expand_problem(line)) {
        std::visit([&](const auto& exact) { one_problem(backend, site, exact); }, problem);
      }
    }
  }

  int64_t cases() const { return cases_; }
  int64_t failures() const { return failures_; }

 private:
  template <class Op>
  void walk(const Backend& backend, const Site& site, const KernelList<Op>& kernels) {
    if (kernels.empty() || (!request_.op.empty() && request_.op != Op::kName)) return;
    const Space<Op> space = space_of(Op(), backend);
    for (const Kernel<Op>* kernel : kernels) {
      if (!matches(request_.kernels, kernel->name)) continue;
      KernelResult result = result_for<Op>(backend, site, std::string(kernel->name));
      const std::vector<ConfigCases<Op>> configs = cases_for(space, *kernel, site.device, request_.quick);
      if (configs.empty()) {
        idle(space, *kernel, site.device, result);
        continue;
      }
      std::vector<Job<Op>> jobs;
      std::set<std::string> names;
      for (const auto& [config, cases] : configs) {
        if (!matches(request_.configs, config)) continue;
        names.insert(config);
        for (const Case<Op>& test : cases) {
          auto job = std::ranges::find(jobs, test, &Job<Op>::test);
          if (job == jobs.end()) job = jobs.insert(job, {test});
          job->candidates.push_back({&backend, kernel, {config}});
        }
      }
      result.configs = std::ssize(names);
      if (!jobs.empty()) run(site, jobs, result);
    }
  }

  // A kernel that took no case fails, unless it is for other hardware.
  template <class Op>
  void idle(const Space<Op>& space, const Kernel<Op>& kernel, const Device& device, KernelResult& result) {
    result.skipped = hardware_refusal(space, kernel, device);
    if (result.skipped.empty()) {
      failures_ += ++result.failures;
      observer_.failure(
          {result.backend, result.kernel, "",
           text("narrowbit check --backend {} --kernel {}", result.backend, shell_word(result.kernel)),
           "the kernel ran no case: it refused every problem that it was offered"});
    }
    observer_.kernel(result);
  }

  template <class Problem>
  void one_problem(const Backend& backend, const Site& site, const Problem& problem) {
    using Op = OpOf<Problem>;
    expect_runnable(problem, site.device);
    const Survey<Op> survey = dispatcher_.survey<Op>(problem, site.device, &backend);
    std::map<std::string, Job<Op>> jobs;
    for (const Candidate<Op>& candidate : survey.candidates) {
      if (!wanted(request_, candidate)) continue;
      Job<Op>& job = jobs[candidate.name()];
      job.test = {problem, data_of(request_), strides_of(request_)};
      job.candidates.push_back(candidate);
    }
    for (const auto& [kernel, job] : jobs) {
      KernelResult result = result_for<Op>(backend, site, kernel);
      result.configs = std::ssize(job.candidates);
      run<Op>(site, {job}, result);
    }
    for (const Refused& refused : survey.refusals) {
      if (!jobs.empty() || !matches(request_.kernels, refused.kernel)) continue;
      KernelResult result = result_for<Op>(backend, site, refused.kernel);
      result.skipped = refused.reason;
      observer_.kernel(result);
    }
  }

  template <class Op>
  static KernelResult result_for(const Backend& backend, const Site& site, std::string kernel) {
    return {std::string(backend.name), site.device.name, std::string(Op::kName), std::move(kernel)};
  }

  template <class Op>
  void run(const Site& site, const std::vector<Job<Op>>& jobs, KernelResult& result) {
    const auto start = std::chrono::steady_clock::now();
    Run<Op>(request_, site, observer_, result).all(jobs);
    result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    cases_ += result.cases;
    failures_ += result.failures;
    observer_.kernel(result);
  }

  const Request& request_;
  const CheckObserver& observer_;
  Dispatcher dispatcher_;
  int64_t cases_ = 0;
  int64_t failures_ = 0;
};

}  // namespace

bool check(const Request& request, std::span<const Backend* const> backends, const CheckObserver& observer) {
  Checker checker(request, backends, observer);
  try {
    for (const Backend* backend : backends) {
      if (request.backend.empty() || request.backend == backend->name) checker.backend(*backend);
    }
  } catch (const DeviceLost&) {
    fail(NB_DEVICE_ERROR, "the last failure left the device unusable, so the check cannot go on");
  }
  if (checker.cases() == 0 && checker.failures() == 0) {
    fail(NB_UNSUPPORTED, "no case ran: no kernel that this machine can run fits the request");
  }
  return checker.failures() == 0;
}

}  // namespace nb::measure
