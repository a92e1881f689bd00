#include "dispatch/dispatcher.hpp"

#include "core/error.hpp"
#include "dispatch/backends.hpp"
#include "dispatch/selector.hpp"

namespace nb {
namespace {

std::string reasons_text(const std::vector<Refused>& refusals) {
  std::string reasons;
  for (const auto& [backend, kernel, reason] : refusals) {
    reasons += text("\n  {}{}{}: {}", backend->name, kernel.empty() ? "" : " ", kernel, reason);
  }
  return reasons;
}

}  // namespace

template <class Op>
Survey<Op> Dispatcher::survey(const typename Op::Problem& problem, const Device& device,
                              const Backend* only) {
  Survey<Op> survey = Selector(backends_, tuning_, device, only).survey<Op>(key_of(problem));
  tuning_.give_warnings();
  return survey;
}

template <class Op>
std::optional<Choice<Op>> Dispatcher::choose(const typename Op::Problem& problem, const Device& device,
                                             const Backend* only) {
  auto choice = Selector(backends_, tuning_, device, only).choose<Op>(key_of(problem));
  tuning_.give_warnings();
  return choice;
}

template <class Op>
std::shared_ptr<const Prepared<Op>> Dispatcher::try_prepare(const typename Op::Problem& problem,
                                                            const Device& device, const Backend* only) {
  const Key<Op> key{key_of(problem), device.kind, device.index, only, tuning_.generation()};
  bool built = false;
  auto prepared = std::get<Cache<Op>>(caches_).get(key, [&]() -> Prepared<Op> {
    built = true;
    const Selector selector(backends_, tuning_, device, only);
    const auto choice = selector.choose<Op>(key.problem);
    if (!choice) return {.refusal = reasons_text(selector.survey<Op>(key.problem).refusals)};
    return {*choice, make_plan(choice->candidate, key.problem, device)};
  });
  if (built) tuning_.give_warnings();
  return prepared;
}

template <class Op>
std::shared_ptr<const Prepared<Op>> Dispatcher::prepare(const typename Op::Problem& problem,
                                                        const Device& device, const Backend* only) {
  auto prepared = try_prepare<Op>(problem, device, only);
  if (!prepared->plan) {
    fail(NB_UNSUPPORTED, "no kernel takes `{}` on {}{}", to_text(problem), device.name, prepared->refusal);
  }
  return prepared;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
#define NB_INSTANTIATE(Op)                                                                                 \
  template Survey<Op> Dispatcher::survey<Op>(const Op::Problem&, const Device&, const Backend*);           \
  template std::optional<Choice<Op>> Dispatcher::choose<Op>(const Op::Problem&, const Device&,             \
                                                            const Backend*);                               \
  template std::shared_ptr<const Prepared<Op>> Dispatcher::try_prepare<Op>(const Op::Problem&,             \
                                                                           const Device&, const Backend*); \
  template std::shared_ptr<const Prepared<Op>> Dispatcher::prepare<Op>(const Op::Problem&, const Device&,  \
                                                                       const Backend*);
// NOLINTEND(bugprone-macro-parentheses)
NB_FOR_EACH_OP(NB_INSTANTIATE)

Dispatcher& dispatcher() {
  const ForkDelay delay;
  // Never destroyed: at exit, the drivers that plans refer to may be gone already.
  static auto* const instance = new Dispatcher(all_backends(), shipped_files());
  return *instance;
}

}  // namespace nb
