#include "dispatch/selector.hpp"

#include <algorithm>
#include <type_traits>

#include "core/text.hpp"
#include "dispatch/sequence.hpp"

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

// `shape` lends its back end and quantizer to each candidate.
template <class Op>
void ask_kernels(Candidate<Op> shape, const typename Op::Problem& key, const Device& device,
                 Survey<Op>& survey) {
  for (const Kernel<Op>* kernel : shape.backend->template kernels<Op>()) {
    shape.kernel = kernel;
    if (Refusal reason = kernel->refuses(key, device)) {
      survey.refusals.push_back({shape.backend, shape.name(), std::move(*reason)});
      continue;
    }
    for (Config& config : kernel->configs(key, device)) {
      shape.config = std::move(config);
      if (shape.quantizer) shape.config.seconds += shape.quantizer->config.seconds;
      survey.candidates.push_back(shape);
    }
  }
}

}  // namespace

bool Selector::eligible(const Backend& backend) const {
  return backend.device_kind == device_.kind && (!only_ || only_ == &backend);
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
  ask_kernels<Op>({&backend}, key, device_, survey);
  if constexpr (kIsLinear<Op>) {
    if (key.input_format) ask_sequences(backend, key, survey);
  }
}

void Selector::ask_sequences(const Backend& backend, const LinearProblem& key, Survey<Linear>& survey) const {
  const Selector any_backend(backends_, tuning_, device_, nullptr);
  const QuantizeProblem first = quantize_stage(key);
  if (auto choice = any_backend.choose<Quantize>(first)) {
    auto quantizer = std::make_shared<const Candidate<Quantize>>(std::move(choice->candidate));
    ask_kernels<Linear>({.backend = &backend, .quantizer = std::move(quantizer)}, product_stage(key), device_,
                        survey);
  } else {
    survey.refusals.push_back(
        {&backend, std::string(kSequencePrefix), text("no kernel takes `{}`", to_text(first))});
  }
}

template <class Op>
void Selector::ask_group(bool vendors, const typename Op::Problem& key, Survey<Op>& survey) const {
  const auto first = std::ssize(survey.candidates);
  for (const Backend* backend : backends_) {
    if (backend->vendor == vendors && eligible(*backend)) ask(*backend, key, survey);
  }
  std::stable_sort(survey.candidates.begin() + first, survey.candidates.end(),
                   [](const auto& a, const auto& b) { return a.config.seconds < b.config.seconds; });
}

template <class Op>
Survey<Op> Selector::survey(const typename Op::Problem& key) const {
  Survey<Op> survey;
  for (const bool vendors : {false, true}) ask_group(vendors, key, survey);
  return survey;
}

template <class Op>
std::optional<Choice<Op>> Selector::tuned(const typename Op::Problem& key) const {
  std::vector<Tuning::Found> entries = tuning_.find(device_, key);
  if constexpr (kIsLinear<Op>) {
    // A sequence with no entry of its own follows its product's.
    for (auto& entry :
         key.input_format ? tuning_.find(device_, product_stage(key)) : std::vector<Tuning::Found>()) {
      entry.winner.kernel.insert(0, kSequencePrefix);
      entries.push_back(std::move(entry));
    }
  }
  for (const Tuning::Found& entry : entries) {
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
    tuning_.note_stale(entry, to_text(key));
  }
  return {};
}

template <class Op>
std::optional<Choice<Op>> Selector::choose(const typename Op::Problem& key) const {
  if (auto choice = tuned<Op>(key)) return choice;
  Survey<Op> survey;
  for (const bool vendors : {false, true}) {
    ask_group(vendors, key, survey);
    if (!survey.candidates.empty()) return Choice<Op>{survey.candidates.front(), std::string(kCostModel)};
  }
  return {};
}

template <class Op>
std::unique_ptr<Plan<Op>> make_plan(const Candidate<Op>& candidate, const typename Op::Problem& problem,
                                    const Device& device) {
  if constexpr (kIsLinear<Op>) {
    if (candidate.quantizer) {
      return make_sequence(
          make_plan(*candidate.quantizer, quantize_stage(problem), device),
          candidate.kernel->plan(key_of(product_stage(problem)), device, candidate.config.name));
    }
  }
  return candidate.kernel->plan(key_of(problem), device, candidate.config.name);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
#define NB_INSTANTIATE(Op)                                                           \
  template Survey<Op> Selector::survey<Op>(const Op::Problem&) const;                \
  template std::optional<Choice<Op>> Selector::choose<Op>(const Op::Problem&) const; \
  template std::unique_ptr<Plan<Op>> make_plan(const Candidate<Op>&, const Op::Problem&, const Device&);
// NOLINTEND(bugprone-macro-parentheses)
NB_FOR_EACH_OP(NB_INSTANTIATE)

}  // namespace nb
