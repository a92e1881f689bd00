// Candidates are screened briefly, in the order of their estimates, until the problem's share of the
// budget is spent. The fastest few then race the default in interleaved rounds.
#include "measure/tune.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <set>

#include "dispatch/backends.hpp"
#include "dispatch/unmeasured.hpp"
#include "measure/rig.hpp"
#include "measure/targets.hpp"

namespace nb::measure {
namespace {

constexpr size_t kFinalists = 3;
constexpr int kLeastRounds = 3;
constexpr double kScreeningShare = 0.25;  // of a round's length
constexpr double kLeastGain = 1.02;       // runs of one kernel differ by about this much
constexpr size_t kRaceRivals = 5;
constexpr double kRaceRoundMs = 1.5;
constexpr double kHopeless = 3;  // times the default's estimate

enum class Effort : uint8_t { race, search };

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <class Op>
Pick pick_of(const Candidate<Op>& candidate) {
  return {std::string(candidate.backend->name), candidate.name(), candidate.config.name};
}

bool same(const Pick& a, const Pick& b) {
  return std::tie(a.backend, a.kernel, a.config) == std::tie(b.backend, b.kernel, b.config);
}

// True if the challenger is faster by more than the two timers' rounds scatter.
bool beats(const Timer& challenger, const Timer& holder) {
  return challenger.median() * kLeastGain < holder.median() &&
         challenger.quantile(0.85) < holder.quantile(0.15);
}

struct Runner {
  Pick pick;
  Work work;
};

class Tuner {
 public:
  Tuner(const Request& request, Dispatcher& dispatcher, const Site& site, const Backend* only, Effort effort)
      : request_(request), dispatcher_(dispatcher), site_(site), only_(only), effort_(effort) {}

  template <class Problem>
  void run(const Problem& problem, double deadline, const std::function<void()>& poll, TuneResult& result) {
    using Op = OpOf<Problem>;
    const auto choice = dispatcher_.choose<Op>(problem, site_.device, only_);
    if (!choice) {
      result.outcome = "refused";
      return;
    }
    result.before = result.after = pick_of(choice->candidate);
    const std::vector<Candidate<Op>> rivals = rivals_of<Op>(problem, choice->candidate);
    result.candidates = std::ssize(rivals) + 1;
    if (effort_ == Effort::race && (rivals.empty() || choice->source != kCostModel)) return;
    if (now() >= deadline) {
      result.outcome = "out of time";
      return;
    }

    Rig<Op> rig(site_, {problem});
    const std::optional<Runner> holder = screen(rig, choice->candidate, result);
    std::vector<Runner> finalists;
    for (const Candidate<Op>& rival : rivals) {
      poll();
      if (now() >= deadline && (holder || !finalists.empty())) break;
      if (auto runner = screen(rig, rival, result)) finalists.push_back(std::move(*runner));
      std::ranges::sort(finalists, {}, [](const Runner& runner) { return runner.pick.seconds; });
      finalists.resize(std::min(finalists.size(), kFinalists));
    }
    decide(holder, finalists, poll, result);

    const auto& [backend, kernel, config, seconds] = result.after;
    const Winner winner{backend, kernel, config, seconds};
    if (effort_ == Effort::race) {
      if (result.outcome != "failed")
        result.table = dispatcher_.tuning().store_raced(site_.device, problem, winner);
      return;
    }
    // A table to ship must stand without the one that made this machine's default.
    const bool carried = result.outcome == "kept" && !request_.output.empty() && choice->source != kCostModel;
    if (result.outcome == "improved" || carried)
      result.table = dispatcher_.tuning().store(site_.device, problem, winner, request_.output);
  }

 private:
  // Each kernel's best guess comes before any kernel's second, so that a short budget reaches them all.
  template <class Op>
  std::vector<Candidate<Op>> rivals_of(const typename Op::Problem& problem,
                                       const Candidate<Op>& holder) const {
    std::vector<Candidate<Op>> rivals = dispatcher_.survey<Op>(problem, site_.device, only_).candidates;
    std::erase_if(rivals, [&](const Candidate<Op>& rival) {
      const bool hopeless =
          effort_ == Effort::race && rival.config.seconds > kHopeless * holder.config.seconds;
      return hopeless || !wanted(request_, rival) || same(pick_of(rival), pick_of(holder));
    });
    std::set<const Kernel<Op>*> seen;
    std::vector<Candidate<Op>> firsts;
    std::vector<Candidate<Op>> others;
    for (const Candidate<Op>& rival : rivals)
      (seen.insert(rival.kernel).second ? firsts : others).push_back(rival);
    firsts.insert(firsts.end(), others.begin(), others.end());
    if (effort_ == Effort::race && firsts.size() > kRaceRivals) firsts.resize(kRaceRivals);
    return firsts;
  }

  // Empty if the candidate is wrong.
  template <class Op>
  std::optional<Runner> screen(Rig<Op>& rig, const Candidate<Op>& candidate, TuneResult& result) const {
    ++result.tried;
    Runner runner{pick_of(candidate)};
    std::string failure;
    try {
      runner.work = rig.prepare(candidate);
      failure = rig.verdict().failure;
    } catch (const Error& error) {
      if (effort_ == Effort::race && error.status() == NB_OUT_OF_MEMORY) throw;
      if (!site_.works())
        fail(NB_DEVICE_ERROR, "{} {} on {}: {}", runner.pick.kernel, runner.pick.config, result.problem,
             error.what());
      failure = error.what();
    }
    if (!failure.empty()) {
      result.rejected.push_back(text("{} {} {}: {}", runner.pick.backend, runner.pick.kernel,
                                     runner.pick.config, failure.substr(0, failure.find('\n'))));
      return std::nullopt;
    }
    Timer timer(site_, runner.work, kScreeningShare * request_.round_ms / 1000);
    timer.run_round();
    timer.run_round();
    runner.pick.seconds = timer.quantile(0);
    return runner;
  }

  void decide(const std::optional<Runner>& holder, std::vector<Runner> runners,
              const std::function<void()>& poll, TuneResult& result) const {
    if (holder) runners.push_back(*holder);
    if (runners.empty()) {
      result.outcome = "failed";
      return;
    }
    std::vector<Timer> timers;
    timers.reserve(runners.size());
    for (const Runner& runner : runners) timers.emplace_back(site_, runner.work, request_.round_ms / 1000);
    for (int64_t round = 0; round < request_.rounds; ++round) {
      poll();
      for (size_t turn = 0; turn < timers.size(); ++turn) {
        timers[contender_at(round, turn, timers.size())].run_round();
      }
    }
    const auto fastest = std::ranges::min_element(timers, {}, &Timer::median);
    if (holder) result.before.seconds = result.after.seconds = timers.back().median();
    result.outcome = "kept";
    if (holder && !beats(*fastest, timers.back())) return;
    result.outcome = "improved";
    result.after = runners[fastest - timers.begin()].pick;
    result.after.seconds = fastest->median();
  }

  const Request& request_;
  Dispatcher& dispatcher_;
  const Site& site_;
  const Backend* only_;
  Effort effort_;
};

}  // namespace

bool tune(const Request& request, Dispatcher& dispatcher, const Backend& backend, const Progress& progress,
          const Report<TuneResult>& report) {
  if (request.rounds < kLeastRounds) {
    fail(NB_INVALID_VALUE, "rounds is {}; tuning needs at least {} to tell a gain from noise", request.rounds,
         kLeastRounds);
  }
  const double start = now();
  const Device& device = find_device(backend, static_cast<int>(request.device));
  std::vector<Target> targets;
  std::set<std::string> keys;
  for (Target& target : targets_of(request, backend, device)) {
    if (!workload_of(target.problem).writes || !keys.insert(to_text(key_of(target.problem))).second) continue;
    expect_runnable(target.problem, device);
    targets.push_back(std::move(target));
  }
  // A file that cannot be written should say so now, not after the search.
  if (!request.output.empty()) add_to_file(request.output, {});

  const Site site(*backend.runtime, device);
  Tuner tuner(request, dispatcher, site, request.backend.empty() ? nullptr : &backend, Effort::search);
  bool passed = true;
  for (size_t index = 0; index < targets.size(); ++index) {
    TuneResult result{targets[index].label, to_text(targets[index].problem)};
    const auto poll = [&] { progress(1.0 * index / targets.size(), result.problem); };
    poll();
    const double deadline = now() + (start + request.budget - now()) / (targets.size() - index);
    std::visit([&](const auto& exact) { tuner.run(exact, deadline, poll, result); }, targets[index].problem);
    if (result.outcome == "refused" || result.outcome == "failed") passed = false;
    report(result);
  }
  return passed;
}

bool races_on(const Device& device) {
  const char* setting = std::getenv("NARROWBIT_RACE");
  const std::string_view value = setting == nullptr ? "" : setting;
  if (!value.empty() && value != "0" && value != "1")
    fail(NB_INVALID_VALUE, "NARROWBIT_RACE is '{}'; expected 0 or 1", value);
  return is_unmeasured(device) && value != "0";
}

void race(const Request& request, Dispatcher& dispatcher, const Backend& backend, const Progress& progress,
          const Report<TuneResult>& report) {
  const double deadline = now() + request.budget;
  if (request.problems.empty()) return;
  const Device& device = find_device(backend, static_cast<int>(request.device));
  if (!races_on(device)) return;
  Request brief = request;
  brief.rounds = kLeastRounds;
  brief.round_ms = kRaceRoundMs;
  const std::vector<Target> targets = targets_of(request, backend, device);
  const Site site(*backend.runtime, device);
  Tuner tuner(brief, dispatcher, site, nullptr, Effort::race);
  for (size_t index = 0; index < targets.size() && now() < deadline; ++index) {
    TuneResult result;
    const auto poll = [&] { progress(1.0 * index / targets.size(), result.problem); };
    const auto run = [&](const auto& exact) {
      const auto raced = stand_in(key_of(exact));
      if (!raced || !workload_of(*raced).writes) return;
      result.problem = to_text(*raced);
      // One that has begun is finished, since its winner stays.
      tuner.run(*raced, INFINITY, poll, result);
    };
    try {
      std::visit(run, targets[index].problem);
    } catch (const Error& error) {
      if (error.status() != NB_OUT_OF_MEMORY) throw;
    }
    if (result.tried > 0 && !result.outcome.empty()) report(result);
  }
}

}  // namespace nb::measure
