#include "measure/bench.hpp"

#include <algorithm>
#include <cmath>
#include <list>
#include <numeric>
#include <optional>

#include "dispatch/backends.hpp"
#include "dispatch/unmeasured.hpp"
#include "measure/rig.hpp"
#include "measure/targets.hpp"

namespace nb::measure {
namespace {

constexpr std::string_view kChosen = "chosen";
constexpr std::string_view kOther = "other";
constexpr std::string_view kReference = "reference";

// What a user would run without us, in order of preference: the first list that a vendor takes any of.
template <class Problem>
using References = std::vector<std::vector<Problem>>;

References<LinearProblem> references_for(const LinearProblem& problem) {
  LinearProblem floats = problem;
  if (problem.gated) {  // as one product with both weights
    floats.gated = false;
    floats.n *= 2;
    floats.epilogue = Epilogue::none;
    return references_for(floats);
  }
  floats.input = floats.weight = {problem.input.format ? DType::bf16 : problem.input.dtype};
  floats.input_format.reset();
  floats.prologue = {};
  floats.branch = {};
  floats.accumulate = Accumulate::precise;
  LinearProblem bare = floats;
  bare.epilogue = Epilogue::none;
  bare.residual = false;
  const auto is_fp8 = [](const std::optional<Format>& format) {
    return format && format->code == CodeType::e4m3 && format->scale == ScaleType::f32;
  };
  if (!is_fp8(problem.input.format) || !is_fp8(problem.weight.format)) return {{floats}, {bare}};
  LinearProblem one_scale = problem;
  one_scale.input.format = one_scale.weight.format = format_of(FormatId::fp8_tensor);
  const bool any_mode = problem.accumulate == Accumulate::fast && problem.input.is(FormatId::fp8_row) &&
                        problem.weight.is(FormatId::fp8_row);
  return {any_mode ? std::vector{problem, one_scale} : std::vector{problem}, {floats}, {bare}};
}

References<AttentionProblem> references_for(AttentionProblem problem) {
  problem.recipe = Recipe::exact;
  problem.audited = false;
  // Pages and block masks are set against dense keys.
  if (problem.appends) problem.query_rotation = problem.key_rotation = {};
  if (problem.page > 0)
    problem.appends = problem.unaligned_tokens = problem.kv_lengths = problem.e4m3_cache = false;
  problem.page = problem.query_block = problem.key_block = 0;
  return {{problem}};
}

template <class Problem>
References<Problem> references_for(const Problem& /*problem*/) {
  return {};
}

template <class Op>
struct Entrant {
  std::string_view role;
  typename Op::Problem problem;
  Candidate<Op> candidate;

  bool runs(const typename Op::Problem& other, const Candidate<Op>& by) const {
    return problem == other && candidate.kernel == by.kernel && candidate.name() == by.name() &&
           candidate.config.name == by.config.name;
  }
};

class Bench {
 public:
  Bench(const Request& request, Dispatcher& dispatcher, const Backend& backend, const Site& site)
      : request_(request), dispatcher_(dispatcher), backend_(backend), site_(site) {}

  template <class Problem>
  void run(const Problem& problem, const std::function<void()>& poll, BenchResult& result) {
    using Op = OpOf<Problem>;
    const std::vector<Entrant<Op>> entrants = entrants_for<Op>(problem, result);
    std::list<std::pair<Problem, std::optional<Rig<Op>>>> rigs;
    std::vector<std::pair<size_t, Timer>> timers;
    const double round_seconds = request_.round_ms / 1000;
    for (const auto& [role, entry, candidate] : entrants) {
      poll();
      auto rig = std::ranges::find_if(
          rigs, [&, wanted = entry](const auto& known) { return known.first == wanted; });
      if (rig == rigs.end()) {
        rig = rigs.emplace(rig, entry, std::nullopt);
        rig->second.emplace(site_, Case<Op>{entry, Data::normal, strides_of(request_)});
      }
      Timing& timing =
          result.timings.emplace_back(Timing{std::string(role), std::string(candidate.backend->name),
                                             candidate.name(), candidate.config.name, to_text(entry)});
      try {
        const Work work = rig->second->prepare(candidate);
        if (request_.check) {
          const Verdict verdict = rig->second->verdict();
          timing.error = verdict.error;
          timing.failure = verdict.failure;
        }
        // A vendor's fastest mode is the reference even where it misses our error bound.
        if (timing.failure.empty() || role == kReference)
          timers.emplace_back(result.timings.size() - 1, Timer(site_, work, round_seconds));
      } catch (const Error& error) {
        timing.failure = error.what();
        if (!site_.works())
          fail(NB_DEVICE_ERROR, "{} {} on {}: {}", timing.kernel, timing.config, timing.problem,
               error.what());
      }
    }
    if (const Workload work = workload_of(problem);
        work.flops == 0 && request_.references && !timers.empty()) {
      timers.emplace_back(result.timings.size(),
                          Timer(site_, copy_work(site_, static_cast<int64_t>(work.bytes)), round_seconds));
      result.timings.push_back(
          {std::string(kReference), std::string(backend_.name), "copy", "", result.problem});
    }

    for (int64_t round = 0; round < request_.rounds; ++round) {
      poll();
      for (size_t turn = 0; turn < timers.size(); ++turn) {
        timers[contender_at(round, turn, timers.size())].second.run_round();
      }
    }
    for (const auto& [index, timer] : timers) {
      rate(result.timings[index], timer,
           workload_of(index < entrants.size() ? entrants[index].problem : problem));
    }
  }

  const Limits& limits() const { return limits_; }

 private:
  template <class Op>
  std::vector<Candidate<Op>> vendors_choices(const typename Op::Problem& problem) const {
    std::vector<Candidate<Op>> choices;
    for (const Candidate<Op>& candidate : dispatcher_.survey<Op>(problem, site_.device).candidates) {
      const Backend* vendor = candidate.backend;
      if (!vendor->vendor || std::ranges::count(choices, vendor, &Candidate<Op>::backend) > 0) continue;
      choices.push_back(dispatcher_.choose<Op>(problem, site_.device, vendor)->candidate);
    }
    return choices;
  }

  template <class Op>
  std::vector<Entrant<Op>> entrants_for(const typename Op::Problem& problem, BenchResult& result) const {
    std::vector<Entrant<Op>> entrants;
    const auto enter = [&](std::string_view role, const typename Op::Problem& entry,
                           const Candidate<Op>& candidate) {
      const auto same = [&](const Entrant<Op>& entrant) { return entrant.runs(entry, candidate); };
      if (std::ranges::none_of(entrants, same)) entrants.push_back({role, entry, candidate});
    };
    const Survey<Op> survey = dispatcher_.survey<Op>(problem, site_.device, &backend_);
    const auto choice = dispatcher_.choose<Op>(problem, site_.device, &backend_);
    if (choice && wanted(request_, choice->candidate)) enter(kChosen, problem, choice->candidate);
    for (const Candidate<Op>& candidate : survey.candidates) {
      const bool listed = request_.all_configs || !request_.configs.empty();
      if (wanted(request_, candidate) && (listed || entrants.empty()))
        enter(entrants.empty() ? kChosen : kOther, problem, candidate);
    }
    if (entrants.empty()) {
      result.refusal = survey.candidates.empty() ? text("no {} kernel takes it", backend_.name)
                                                 : "no kernel that takes it has the name asked for";
      for (const Refused& refused : survey.refusals) {
        if (matches(request_.kernels, refused.kernel))
          result.refusal += text("\n{}: {}", refused.kernel, refused.reason);
      }
    }
    if (!request_.references) return entrants;

    bool found = false;
    for (const auto& alike : references_for(problem)) {
      if (found) break;
      for (const auto& reference : alike) {
        for (const Candidate<Op>& candidate : vendors_choices<Op>(reference)) {
          enter(kReference, reference, candidate);
          found = true;
        }
      }
    }
    for (const Candidate<Op>& candidate : vendors_choices<Op>(problem)) enter(kOther, problem, candidate);
    return entrants;
  }

  void rate(Timing& timing, const Timer& timer, const Workload& work) {
    timing.seconds = timer.median();
    timing.spread = (timer.quantile(1) - timer.quantile(0)) / timing.seconds;
    if (work.flops > 0) timing.tflops = work.flops / timing.seconds / 1e12;
    timing.gbps = work.bytes / timing.seconds / 1e9;
    if (!request_.references) return;
    // The limits are the best seen in this run, so a right result that passes one raises it.
    const auto share = [&](double rate, double limit, double& kept) {
      if (rate > limit && timing.failure.empty()) limit = kept = rate;
      return rate / limit;
    };
    const double by_flops =
        work.flops > 0 ? share(timing.tflops, peak_tflops(work.narrow), peak_of(work.narrow)) : 0;
    timing.roofline = std::fmax(share(timing.gbps, copy_gbps(), limits_.copy_gbps), by_flops);
  }

  double& peak_of(bool narrow) { return narrow ? limits_.narrow_tflops : limits_.wide_tflops; }

  double seconds_of(const Work& work) const {
    constexpr int kRounds = 3;
    Timer timer(site_, work, request_.round_ms / 1000);
    for (int round = 0; round < kRounds; ++round) timer.run_round();
    return timer.median();
  }

  double copy_gbps() {
    constexpr int64_t kBytes = 400'000'000;
    if (std::isnan(limits_.copy_gbps))
      limits_.copy_gbps = kBytes / seconds_of(copy_work(site_, kBytes)) / 1e9;
    return limits_.copy_gbps;
  }

  // The best rate of a large product in any of these types. On Hopper the first is known to be the fastest.
  double peak_tflops(bool narrow) {
    double& peak = peak_of(narrow);
    if (!std::isnan(peak) || site_.device.has("software")) return peak;
    const bool cpu = site_.device.kind == DeviceKind::cpu;
    const std::string sizes = cpu ? "linear m=256 n=1024 k=1024 " : "linear m=4096 n=8192 k=4096 ";
    const std::array<std::string, 3> wide{cpu ? "input=f32" : "input=bf16",
                                          cpu ? "input=f32 weight=int8_row" : "input=f16 weight=int8_row",
                                          "weight=fp8_row"};
    const std::array<std::string, 3> eight{"input=fp8_tensor weight=fp8_tensor accumulate=fast",
                                           "input=int8_row weight=int8_row",
                                           "input=int8_group weight=int8_row"};
    for (const std::string& types : narrow ? eight : wide) {
      auto problem = std::get<LinearProblem>(parse_problem(sizes + types));
      if (cpu && problem.weight.is(FormatId::fp8_tensor)) continue;  // no CPU multiplies in FP8
      if (problem.weight.format && backend_.packer != nullptr)
        problem.weight.layout = backend_.packer->layout;
      std::vector<Candidate<Linear>> candidates = vendors_choices<Linear>(problem);
      if (const auto ours = dispatcher_.choose<Linear>(problem, site_.device, &backend_))
        candidates.push_back(ours->candidate);
      if (candidates.empty()) continue;
      Rig<Linear> rig(site_, {problem});
      const bool known = site_.device.kind == DeviceKind::cuda && !is_unmeasured(site_.device);
      for (const Candidate<Linear>& candidate : std::span(candidates).first(known ? 1 : candidates.size()))
        peak = std::fmax(peak, workload_of(problem).flops / seconds_of(rig.prepare(candidate)) / 1e12);
      if (known) return peak;
    }
    // Codes can always be multiplied as floats.
    if (narrow) peak = std::fmax(peak, peak_tflops(false));
    return peak;
  }

  const Request& request_;
  Dispatcher& dispatcher_;
  const Backend& backend_;
  const Site& site_;
  Limits limits_;
};

void set_ratios(std::vector<Timing>& timings) {
  double fastest = kUnknown;
  for (const Timing& timing : timings) {
    if (timing.role == kReference) fastest = std::fmin(fastest, timing.seconds);
  }
  for (Timing& timing : timings) timing.ratio = fastest / timing.seconds;
}

std::vector<GroupSummary> summarize(const std::vector<BenchResult>& results) {
  std::vector<GroupSummary> groups;
  std::vector<double> logs;
  for (const BenchResult& result : results) {
    if (result.group.empty()) continue;
    if (groups.empty() || groups.back().group != result.group) {
      groups.push_back({result.group});
      logs.clear();
    }
    GroupSummary& group = groups.back();
    ++group.problems;
    const auto chosen = std::ranges::find(result.timings, kChosen, &Timing::role);
    if (chosen == result.timings.end() || !chosen->failure.empty()) continue;
    ++group.timed;
    group.seconds += chosen->seconds * result.calls;
    if (std::isnan(chosen->ratio)) continue;
    logs.push_back(std::log(chosen->ratio));
    group.ratio = std::exp(std::accumulate(logs.begin(), logs.end(), 0.0) / logs.size());
    group.least_ratio = std::fmin(group.least_ratio, chosen->ratio);
  }
  return groups;
}

}  // namespace

BenchSummary bench(const Request& request, Dispatcher& dispatcher, const Backend& backend,
                   const Progress& progress, const Report<BenchResult>& report) {
  const Device& device = find_device(backend, static_cast<int>(request.device));
  const std::vector<Target> targets = targets_of(request, backend, device);
  for (const Target& target : targets) expect_runnable(target.problem, device);
  const Site site(*backend.runtime, device);
  Bench bench(request, dispatcher, backend, site);
  BenchSummary summary;
  std::vector<BenchResult> results;
  for (const auto& [problem, label, group, calls] : targets) {
    BenchResult result{device.name, group, label, to_text(problem), calls};
    const auto poll = [&] { progress(1.0 * results.size() / targets.size(), result.problem); };
    std::visit([&](const auto& exact) { bench.run(exact, poll, result); }, problem);
    set_ratios(result.timings);
    const auto failed = [](const Timing& timing) {
      return timing.role != kReference && !timing.failure.empty();
    };
    if (!result.refusal.empty() || std::ranges::any_of(result.timings, failed)) summary.passed = false;
    report(result);
    results.push_back(std::move(result));
  }
  summary.limits = bench.limits();
  summary.groups = summarize(results);
  return summary;
}

}  // namespace nb::measure
