#include "measure/cases.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <utility>

#include "core/error.hpp"
#include "core/problem.hpp"
#include "dispatch/unmeasured.hpp"
#include "measure/pool.hpp"

namespace nb::measure {
namespace {

// Without those that only a tuning table chooses, which the tuner has checked.
template <class Op>
std::vector<Config> offered(const Kernel<Op>& kernel, const typename Op::Problem& key, const Device& device) {
  std::vector<Config> configs = kernel.configs(key, device);
  std::erase_if(configs, [](const Config& config) { return std::isinf(config.seconds); });
  return configs;
}

constexpr size_t kQuickCases = 4;
constexpr size_t kVariantsPerConfig = 48;

// Deals each of its cards once, in a random order, before any again.
class Deck {
 public:
  explicit Deck(size_t size) : cards_(size), next_(size) { std::iota(cards_.begin(), cards_.end(), 0); }

  size_t deal(Random& random) {
    if (next_ == cards_.size()) {
      std::ranges::shuffle(cards_, random);
      next_ = 0;
    }
    return cards_[next_++];
  }

 private:
  std::vector<size_t> cards_;
  size_t next_;
};

Device as_hopper(Device card) {
  card.architecture = 90;
  card.shared_memory = 227 << 10;
  return card;
}

struct Step {
  size_t shape;  // counts on into the large shapes
  bool options;
};

// Every shape by itself, then with options until the variants have had their turn. Configurations
// of one tile get the same steps, so that they share the reference's work.
template <class Op>
std::vector<Step> steps_for(const Space<Op>& space, size_t variants, size_t configs, bool quick,
                            Random& random) {
  std::vector<Step> steps;
  const size_t small = space.shapes.size();
  if (quick) {
    for (size_t shape = 0; shape < std::min(kQuickCases, small); ++shape)
      steps.push_back({shape, shape % 2 == 1});
    return steps;
  }
  for (size_t shape = 0; shape < small + space.large_shapes.size(); ++shape) steps.push_back({shape, false});
  if (!space.large_shapes.empty()) steps.push_back({small, true});
  Deck shapes(small);
  const size_t count =
      std::max({small, std::min(2 * variants, kVariantsPerConfig), ceil_div(variants, configs)});
  for (size_t step = 0; step < count; ++step) steps.push_back({shapes.deal(random), true});
  return steps;
}

}  // namespace

template <class Op>
bool Draft<Op>::change(const std::function<void(Problem&)>& edit) {
  Problem problem = test.problem;
  edit(problem);
  if (problem == test.problem) return true;
  try {
    validate(problem);
  } catch (const Error&) {
    return false;
  }
  const Problem key = key_of(problem);
  if (kernel_.refusal(key, device)) return false;
  if (std::ranges::count(offered(kernel_, key, device), config_, &Config::name) == 0) return false;
  test.problem = problem;
  return true;
}

template <class Op>
bool Draft<Op>::resize(int64_t Problem::* size, int64_t value) {
  // A configuration that is only for long axes still gets a ragged one.
  for (const int64_t wanted : {value, test.problem.*size + value % 128}) {
    for (const int multiple : {1, 8, 16, 32, 128, 256}) {
      if (set(size, round_up(wanted, multiple))) return true;
    }
  }
  return false;
}

std::vector<Format> sized_formats() {
  std::vector<Format> formats(all_formats().begin(), all_formats().end());
  for (const Format& format : all_formats()) {
    if (!format.has_group_size()) continue;
    for (const int size : {32, 64}) formats.push_back(format_of(format.id, size));
    formats.push_back(format_of(format.id, 32).with_scales(ScaleType::f16));
    formats.push_back(format_of(format.id, 64).with_scales(ScaleType::bf16));
    formats.push_back(format.with_scales(format.has_offsets() ? ScaleType::f16 : ScaleType::bf16));
  }
  return formats;
}

std::vector<Format> turned_formats() {
  std::vector<Format> formats;
  size_t turn = 0;
  for (const Format& format : sized_formats()) {
    const bool usual = format == format_of(FormatId::int8_row) ||
                       format == format_of(FormatId::uint4_group, 64).with_scales(ScaleType::bf16);
    for (size_t count = usual ? kHadamardSizes.size() : 1; count > 0; --count)
      formats.push_back(format.turned_by(kHadamardSizes[turn++ % kHadamardSizes.size()]));
  }
  return formats;
}

std::vector<Format> checked_formats() {
  std::vector<Format> formats = sized_formats();
  std::ranges::copy(turned_formats(), std::back_inserter(formats));
  return formats;
}

int64_t tiles_to_wrap(const Device& device, const std::array<int, 3>& tile) {
  const bool several_per_processor = tile[0] * tile[1] < 64 * 128;
  return device.processors * (several_per_processor ? 6 : 2) + device.processors / 4 + 1;
}

template <class Op>
std::vector<Seeds<Op>> find_seeds(const Space<Op>& space, const Kernel<Op>& kernel, const Device& device) {
  std::vector<Seeds<Op>> found;
  for (size_t variant = 0; variant < space.variants.size(); ++variant) {
    for (const auto& probe : space.probes) {
      auto problem = space.variants[variant];
      probe(problem);
      if (kernel.refusal(key_of(problem), device)) continue;
      for (Config& config : offered(kernel, key_of(problem), device)) {
        // A configuration whose tile changes with the problem is tried at each.
        const auto seeds = std::ranges::find_if(found, [&](const Seeds<Op>& known) {
          return known.config.name == config.name && known.config.tile == config.tile;
        });
        if (seeds == found.end()) {
          found.push_back({std::move(config), {problem}, variant});
        } else if (std::exchange(seeds->last_variant, variant) != variant) {
          seeds->problems.push_back(problem);
        }
      }
    }
  }
  return found;
}

template <class Op>
std::string hardware_refusal(const Space<Op>& space, const Kernel<Op>& kernel, const Device& device) {
  std::set<std::string> reasons;
  for (auto problem : space.variants) {
    space.probes.front()(problem);
    if (lacking(kernel.takes, key_of(problem))) continue;  // on any device
    const std::string reason = kernel.refuses(key_of(problem), device).value_or("");
    // A kernel that is built on another passes on that one's reasons for some formats.
    if (is_unmeasured(device) && reason.starts_with("needs ") &&
        kernel.refuses(key_of(problem), as_hopper(device)) != reason)
      return reason;
    reasons.insert(reason);
  }
  return reasons.size() == 1 && reasons.begin()->starts_with("needs ") ? *reasons.begin() : "";
}

template <class Op>
std::vector<ConfigCases<Op>> cases_for(const Space<Op>& space, const Kernel<Op>& kernel, const Device& device,
                                       bool quick) {
  const std::vector<Seeds<Op>> found = find_seeds(space, kernel, device);
  std::vector<ConfigCases<Op>> all;
  for (const auto& [config, problems, last_variant] : found) {
    Random random(config.tile[0] * 1009 + config.tile[1] * 31 + config.tile[2]);
    const std::vector<Step> steps = steps_for(space, problems.size(), found.size(), quick, random);
    // Where there are more variants than cases, each configuration takes other ones.
    size_t turn = problems.size() > steps.size() ? all.size() * steps.size() : 0;
    std::vector<size_t> order(problems.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, Random(order.size()));
    std::vector<Deck> decks;
    decks.reserve(space.options.size());
    for (const auto& option : space.options) decks.emplace_back(option.size());

    std::vector<Case<Op>> cases;
    for (const auto& [shape, with_options] : steps) {
      Draft<Op> draft(problems[order[turn++ % order.size()]], kernel, config, device);
      (shape < space.shapes.size() ? space.shapes[shape]
                                   : space.large_shapes[shape - space.shapes.size()])(draft);
      for (size_t option = 0; with_options && option < decks.size(); ++option) {
        space.options[option][decks[option].deal(random)](draft);
      }
      if (std::ranges::count(cases, draft.test) == 0) cases.push_back(draft.test);
    }
    all.push_back({config.name, std::move(cases)});
  }
  return all;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
#define NB_INSTANTIATE(Op)                                                                        \
  template class Draft<Op>;                                                                       \
  template std::vector<Seeds<Op>> find_seeds(const Space<Op>&, const Kernel<Op>&, const Device&); \
  template std::string hardware_refusal(const Space<Op>&, const Kernel<Op>&, const Device&);      \
  template std::vector<ConfigCases<Op>> cases_for(const Space<Op>&, const Kernel<Op>&, const Device&, bool);
// NOLINTEND(bugprone-macro-parentheses)
NB_FOR_EACH_OP(NB_INSTANTIATE)

}  // namespace nb::measure
