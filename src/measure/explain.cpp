#include "measure/explain.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "core/text.hpp"
#include "dispatch/backends.hpp"
#include "dispatch/dispatcher.hpp"
#include "measure/cases.hpp"
#include "measure/targets.hpp"

namespace nb::measure {
namespace {

template <class Problem>
void fill(const Problem& problem, const Device& device, const Backend* only, Explanation& explanation) {
  using Op = OpOf<Problem>;
  if (const auto choice = dispatcher().choose<Op>(problem, device, only)) {
    explanation.backend = choice->candidate.backend->name;
    explanation.kernel = choice->candidate.name();
    explanation.config = choice->candidate.config.name;
    explanation.source = choice->source;
  }
  const Survey<Op> survey = dispatcher().survey<Op>(problem, device, only);
  for (const Candidate<Op>& candidate : survey.candidates) {
    explanation.candidates.push_back({std::string(candidate.backend->name), candidate.name(),
                                      candidate.config.name, candidate.config.seconds});
  }
  for (const auto& [backend, kernel, reason] : survey.refusals) {
    explanation.refusals.push_back({std::string(backend->name), kernel, reason});
  }
}

using Names = std::vector<std::string>;

void add_once(Names& list, const std::string& item) {
  if (std::ranges::count(list, item) == 0) list.push_back(item);
}

// A variant in words, such as "fp8_row", "by" and "mxfp4".
struct Phrase {
  std::string_view left;
  std::string_view link;
  std::string_view right;
};

std::string_view name_of(const Operand& operand) {
  return operand.format ? name(*operand.format) : name(operand.dtype);
}

Phrase phrase_of(const QuantizeProblem& p) { return {name(p.dtype), "to", name(p.format)}; }
Phrase phrase_of(const TransformProblem& p) {
  if (p.prologue.hadamard != 0) return {name(p.dtype), "turned to", "floats"};
  return {name(p.dtype), "to", p.format ? name(*p.format) : "floats"};
}
Phrase phrase_of(const AppendProblem& p) { return {name(p.dtype), "to", p.e4m3_cache ? "e4m3" : "the same"}; }
Phrase phrase_of(const RotateProblem& p) { return {"heads", "in", name(p.dtype)}; }
Phrase phrase_of(const MergeProblem& p) { return {"parts", "in", name(p.dtype)}; }
Phrase phrase_of(const AttentionProblem& p) { return {name(p.recipe), "in", name(p.dtype)}; }
Phrase phrase_of(const ExpertsProblem& p) {
  return {p.input_format ? name(*p.input_format) : name(p.dtype), "by", name_of(p.gate_up)};
}
Phrase phrase_of(const LinearProblem& p) {
  if (p.input_format) return {name(*p.input_format), "(quantized inside) by", name_of(p.weight)};
  return {name_of(p.input), "by", name_of(p.weight)};
}

std::string listed(std::set<std::string_view> names) {
  const auto has = [&](const Format& format) { return names.contains(name(format)); };
  const bool every_format = std::ranges::all_of(all_formats(), has);
  for (const Format& format : all_formats()) {
    if (every_format) names.erase(name(format));
  }
  std::string list;
  for (const std::string_view item : names) list += text("{}, ", item);
  return every_format ? list + "any format" : list.substr(0, list.size() - 2);
}

// Left sides that go with the same right sides are listed together.
Names summary_of(const std::vector<Phrase>& phrases) {
  using Set = std::set<std::string_view>;
  std::map<std::pair<std::string_view, std::string_view>, Set> rights;
  for (const auto& [left, link, right] : phrases) rights[{link, left}].insert(right);
  std::map<std::pair<std::string_view, Set>, Set> lefts;
  for (const auto& [key, set] : rights) lefts[{key.first, set}].insert(key.second);
  Names summary;
  for (const auto& [key, set] : lefts)
    summary.push_back(text("{} {} {}", listed(set), key.first, listed(key.second)));
  std::ranges::sort(summary);
  return summary;
}

template <class Op>
void describe_kernels(const Backend& backend, const KernelList<Op>& kernels, const Device* device,
                      BackendInfo& result) {
  const Space<Op> space = space_of(Op(), backend);
  for (const Kernel<Op>* kernel : kernels) {
    KernelInfo& about =
        result.kernels.emplace_back(KernelInfo{std::string(Op::kName), std::string(kernel->name)});
    if (device == nullptr) continue;
    std::vector<Phrase> phrases;
    for (const Seeds<Op>& seeds : find_seeds(space, *kernel, *device)) {
      add_once(about.configs, seeds.config.name);
      for (const auto& problem : seeds.problems) phrases.push_back(phrase_of(problem));
    }
    about.takes = summary_of(phrases);
    if (about.configs.empty()) about.refusal = hardware_refusal(space, *kernel, *device);
  }
}

}  // namespace

bool explain(const Request& request, const Report<Explanation>& report) {
  const Backend& backend = backend_of(request);
  const Device& device = find_device(backend, static_cast<int>(request.device));
  bool all_taken = true;
  for (const Target& target : targets_of(request, backend, device)) {
    Explanation explanation{target.label, to_text(target.problem), to_text(key_of(target.problem)),
                            device.name};
    std::visit([&](const auto& exact) { fill(exact, device, named_backend(request), explanation); },
               target.problem);
    all_taken = all_taken && !explanation.kernel.empty();
    report(explanation);
  }
  return all_taken;
}

void info(const Request& request, const Report<BackendInfo>& report) {
  for (const Backend* backend : all_backends()) {
    if (!request.backend.empty() && request.backend != backend->name) continue;
    const auto [usable, detail] = backend->availability();
    BackendInfo result{std::string(backend->name), backend->vendor, usable, detail};
    if (usable) std::ranges::copy(backend->runtime->devices(), std::back_inserter(result.devices));
    const auto found = std::ranges::find(result.devices, request.device, &Device::index);
    const Device* device = found == result.devices.end() ? nullptr : &*found;
    std::apply([&](const auto&... lists) { (describe_kernels(*backend, lists, device, result), ...); },
               backend->lists);
    report(result);
  }
}

}  // namespace nb::measure
