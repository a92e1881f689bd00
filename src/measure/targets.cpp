#include "measure/targets.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace nb::measure {
namespace {

constexpr size_t kMaxCombinations = 4096;
constexpr size_t kMaxListBytes = 4096;

void expand_into(const std::string& line, std::vector<AnyProblem>& problems) {
  const size_t comma = line.find(',');
  const size_t equals = line.rfind('=', comma);
  if (comma == std::string::npos || equals == std::string::npos || line.size() > kMaxListBytes) {
    if (problems.size() == kMaxCombinations) {
      fail(NB_INVALID_VALUE, "a problem's lists make more than {} combinations", kMaxCombinations);
    }
    problems.push_back(parse_problem(line));
    return;
  }
  const size_t end = std::min(line.find(' ', comma), line.size());
  expand_into(line.substr(0, comma) + line.substr(end), problems);
  expand_into(line.substr(0, equals + 1) + line.substr(comma + 1), problems);
}

}  // namespace

std::vector<AnyProblem> expand_problem(const std::string& line) {
  std::vector<AnyProblem> problems;
  expand_into(line, problems);
  return problems;
}

std::vector<Target> targets_of(const Request& request, const Backend& backend, const Device& device) {
  std::vector<Target> targets;
  if (!request.model.empty()) targets = model_targets(request, device);
  for (const std::string& suite : request.suites)
    std::ranges::move(suite_targets(suite), std::back_inserter(targets));
  for (Target& target : targets) {
    auto* linear = std::get_if<LinearProblem>(&target.problem);
    if (linear != nullptr && linear->weight.format && backend.packer != nullptr)
      linear->weight.layout = backend.packer->layout;
  }
  for (const std::string& line : request.problems) {
    for (const AnyProblem& problem : expand_problem(line)) targets.push_back({problem});
  }
  if (targets.empty()) fail(NB_INVALID_VALUE, "nothing to work on; name a problem, a suite or a model");
  return targets;
}

}  // namespace nb::measure
