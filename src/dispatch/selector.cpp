#include "dispatch/selector.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <type_traits>

#include "core/text.hpp"
#include "dispatch/unmeasured.hpp"

namespace nb {
namespace {

template <class Op>
constexpr bool kIsLinear = std::is_same_v<Op, Linear>;

// Our own kernels judge a Device by its data alone, so they can be asked with no driver.
Refusal unusable(const Backend& backend) {
  if (!backend.vendor && backend.runtime) return {};
  Availability state = backend.availability();
  return state.usable ? Refusal() : std::move(state.detail);
}

// `shape` lends its back end and stages to each candidate.
template <class Op>
void ask_kernels(Candidate<Op> shape, const typename Op::Problem& key, const Device& device,
                 Survey<Op>& survey) {
  for (const Kernel<Op>* kernel : shape.backend->template kernels<Op>()) {
    shape.kernel = kernel;
    if (Refusal reason = kernel->refusal(key, device)) {
      survey.refusals.push_back({shape.backend, shape.name(), std::move(*reason)});
      continue;
    }
    for (Config& config : kernel->configs(key, device)) {
      shape.config = std::move(config);
      for (const auto& stage : std::views::reverse(shape.stages))
        shape.config.seconds = shape.config.seconds * stage->split.runs + stage->seconds;
      survey.candidates.push_back(shape);
    }
  }
}

}  // namespace

bool Selector::eligible(const Backend& backend) const {
  return backend.device_kind == device_.kind && (!only_ || only_ == &backend);
}

std::vector<Selector::Group> Selector::groups() const {
  if (is_unmeasured(device_)) return {Group::all};
  return {Group::own, Group::vendors};
}

template <class Op>
void Selector::ask(const Backend& backend, const typename Op::Problem& key, Survey<Op>& survey) const {
  const auto refuse = [&](std::string reason) {
    survey.refusals.push_back({&backend, "", std::move(reason)});
  };
  if (backend.runtime && backend.kernels<Op>().empty()) {
    if (only_) refuse(text("has no {} kernels", Op::kName));
    return;
  }
  if (Refusal reason = unusable(backend)) return refuse(std::move(*reason));
  if constexpr (kIsLinear<Op>) {
    const Layout layout = key.weight.layout;
    if (layout != Layout::plain && !(backend.packer && backend.packer->layout == layout)) {
      return refuse(text("does not read weights packed as {}", name(layout)));
    }
  }
  ask_staged<Op>({&backend}, key, survey);
}

// Asks the kernels for the whole problem, and for what is left of it after each stage.
template <class Op>
void Selector::ask_staged(Candidate<Op> shape, const typename Op::Problem& key, Survey<Op>& survey) const {
  ask_kernels<Op>(shape, key, device_, survey);
  for (auto part = split(key, device_.kind); part; part = split(part->rest, device_.kind)) {
    auto stage = stage_for(*part);
    if (!stage) {
      const std::string helper =
          std::visit([](const auto& problem) { return to_text(problem); }, part->helper);
      survey.refusals.push_back(
          {shape.backend, text("{}{}", part->prefix, part->suffix), text("no kernel takes `{}`", helper)});
      return;
    }
    shape.stages.push_back(std::move(stage));
    ask_kernels<Op>(shape, part->rest, device_, survey);
  }
}

// Null if no kernel takes the helper, which any back end may run.
template <class Op>
std::shared_ptr<const Stage<Op>> Selector::stage_for(const Split<Op>& part) const {
  const auto find = [&]<class Problem>(const Problem& helper) -> std::shared_ptr<const Stage<Op>> {
    const Selector any(backends_, tuning_, device_, nullptr);
    const auto choice = any.choose<OpOf<Problem>>(helper);
    if (!choice) return nullptr;
    // A table's winner that has no estimate is at least as fast as the best that has one.
    double seconds = choice->candidate.config.seconds;
    if (std::isinf(seconds)) seconds = any.survey<OpOf<Problem>>(helper).candidates.at(0).config.seconds;
    const auto plan = [candidate = choice->candidate, helper](const Device& device) {
      return HelperPlan(make_plan(candidate, helper, device));
    };
    return std::make_shared<const Stage<Op>>(Stage<Op>{part, seconds, plan});
  };
  return std::visit(find, part.helper);
}

template <class Op>
void Selector::ask_group(Group group, const typename Op::Problem& key, Survey<Op>& survey) const {
  const auto first = std::ssize(survey.candidates);
  for (const Backend* backend : backends_) {
    const bool member = group == Group::all || backend->vendor == (group == Group::vendors);
    if (member && eligible(*backend)) ask(*backend, key, survey);
  }
  // A configuration with an infinite estimate runs only where a table names it.
  std::erase_if(survey.candidates, [](const auto& each) { return std::isinf(each.config.seconds); });
  std::stable_sort(survey.candidates.begin() + first, survey.candidates.end(),
                   [](const auto& a, const auto& b) { return a.config.seconds < b.config.seconds; });
}

template <class Op>
Survey<Op> Selector::survey(const typename Op::Problem& key) const {
  Survey<Op> survey;
  for (const Group group : groups()) ask_group(group, key, survey);
  return survey;
}

template <class Op>
std::optional<Choice<Op>> Selector::tuned(const typename Op::Problem& key) const {
  std::vector<Tuning::Found> entries = tuning_.find(device_, key);
  // A turned product with no entry of its own follows the unturned one's, if that kernel can turn.
  const size_t first_borrowed = entries.size();
  if constexpr (kIsLinear<Op>) {
    if (input_turn(key) != 0) std::ranges::move(tuning_.find(device_, unturned(key)), back_inserter(entries));
  }
  const size_t end_borrowed = entries.size();
  // A sequence with no entry of its own follows that of what is left after its stages.
  std::string prefix;
  std::string suffix;
  for (auto part = split(key, device_.kind); part && part->follows; part = split(part->rest, device_.kind)) {
    prefix += part->prefix;
    suffix.insert(0, part->suffix);
    for (auto& entry : tuning_.find(device_, part->rest)) {
      entry.winner.kernel.insert(0, prefix).append(suffix);
      entries.push_back(std::move(entry));
    }
  }
  for (size_t index = 0; index < entries.size(); ++index) {
    const Tuning::Found& entry = entries[index];
    const Winner& winner = entry.winner;
    if (only_ && only_->name != winner.backend) continue;
    Survey<Op> offered;
    const auto backend = std::ranges::find(backends_, winner.backend, &Backend::name);
    if (backend != backends_.end() && eligible(**backend)) {
      if (unusable(**backend)) continue;  // the table is sound; this machine lacks the library
      ask(**backend, key, offered);
    }
    for (const Candidate<Op>& candidate : offered.candidates) {
      if (candidate.name() == winner.kernel && candidate.config.name == winner.config)
        return Choice<Op>{candidate, entry.source};
    }
    if (index < first_borrowed || index >= end_borrowed) tuning_.note_stale(entry, to_text(key));
  }
  return {};
}

// The kernel that won the stand-in's race, and its configuration too unless that suits these sizes much less.
template <class Op>
std::optional<Choice<Op>> Selector::like_stand_in(const typename Op::Problem& key) const {
  constexpr double kBenefitOfTiming = 1.1;
  const auto raced = is_unmeasured(device_) ? stand_in(key) : std::nullopt;
  std::optional<Choice<Op>> choice = raced && *raced != key ? tuned<Op>(*raced) : std::nullopt;
  if (!choice) return {};
  const Candidate<Op>& winner = choice->candidate;
  Survey<Op> offered;
  ask(*winner.backend, key, offered);
  std::erase_if(offered.candidates,
                [&](const Candidate<Op>& other) { return other.name() != winner.name(); });
  if (offered.candidates.empty()) return {};
  choice->candidate = *std::ranges::min_element(offered.candidates, {}, [&](const Candidate<Op>& other) {
    return other.config.seconds / (other.config.name == winner.config.name ? kBenefitOfTiming : 1);
  });
  return choice;
}

template <class Op>
std::optional<Choice<Op>> Selector::choose(const typename Op::Problem& key) const {
  if (auto choice = tuned<Op>(key)) return choice;
  if (auto choice = like_stand_in<Op>(key)) return choice;
  Survey<Op> survey;
  for (const Group group : groups()) {
    ask_group(group, key, survey);
    if (!survey.candidates.empty()) return Choice<Op>{survey.candidates.front(), std::string(kCostModel)};
  }
  return {};
}

template <class Op>
std::unique_ptr<Plan<Op>> make_plan(const Candidate<Op>& candidate, const typename Op::Problem& problem,
                                    const Device& device) {
  const auto& stages = candidate.stages;
  auto plan = candidate.kernel->plan(key_of(stages.empty() ? problem : stages.back()->split.rest), device,
                                     candidate.config.name);
  for (size_t index = stages.size(); index-- > 0;)
    plan = stages[index]->split.join(stages[index]->plan(device), std::move(plan));
  return plan;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
#define NB_INSTANTIATE(Op)                                                           \
  template Survey<Op> Selector::survey<Op>(const Op::Problem&) const;                \
  template std::optional<Choice<Op>> Selector::choose<Op>(const Op::Problem&) const; \
  template std::unique_ptr<Plan<Op>> make_plan(const Candidate<Op>&, const Op::Problem&, const Device&);
// NOLINTEND(bugprone-macro-parentheses)
NB_FOR_EACH_OP(NB_INSTANTIATE)

}  // namespace nb
