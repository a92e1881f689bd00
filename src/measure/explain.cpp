#include "measure/explain.hpp"

#include <algorithm>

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

std::string operand_text(const Operand& operand) {
  return std::string(operand.format ? name(*operand.format) : name(operand.dtype));
}

std::string variant_text(const QuantizeProblem& p) { return std::string(name(p.format)); }
std::string variant_text(const MergeProblem& p) { return std::string(name(p.dtype)); }
std::string variant_text(const AttentionProblem& p) { return text("{} {}", name(p.recipe), name(p.dtype)); }
std::string variant_text(const LinearProblem& p) {
  const std::string input =
      p.input_format ? text("float as {}", name(*p.input_format)) : operand_text(p.input);
  return text("{} x {}", input, operand_text(p.weight));
}

void add_once(std::vector<std::string>& list, const std::string& item) {
  if (std::ranges::count(list, item) == 0) list.push_back(item);
}

template <class Op>
void describe_kernels(const Backend& backend, const KernelList<Op>& kernels, const Device* device,
                      BackendInfo& result) {
  const Space<Op> space = space_of(Op(), backend);
  for (const Kernel<Op>* kernel : kernels) {
    KernelInfo& about =
        result.kernels.emplace_back(KernelInfo{std::string(Op::kName), std::string(kernel->name)});
    if (device == nullptr) continue;
    for (const Seeds<Op>& seeds : find_seeds(space, *kernel, *device)) {
      add_once(about.configs, seeds.config.name);
      for (const auto& problem : seeds.problems) add_once(about.takes, variant_text(problem));
    }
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
    const Device* device =
        request.device < std::ssize(result.devices) ? &result.devices[request.device] : nullptr;
    std::apply([&](const auto&... lists) { (describe_kernels(*backend, lists, device, result), ...); },
               backend->lists);
    report(result);
  }
}

}  // namespace nb::measure
