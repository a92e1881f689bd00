// Selection and the plan cache.
//
// Each method takes an exact problem or its key, and `only`, the back end that the caller named, or
// null. A tuning table chooses if it can; else the lowest estimate among our own kernels; else a
// vendor's kernel, whose library is loaded only then. On a card where ours were never measured, the vendors'
// estimates are ranked with ours (dispatch/unmeasured.hpp).
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "core/lru_cache.hpp"
#include "core/problem.hpp"
#include "dispatch/candidate.hpp"
#include "dispatch/tuning.hpp"

namespace nb {

template <class Op>
struct Prepared {
  Choice<Op> choice;
  std::unique_ptr<Plan<Op>> plan;  // null if no kernel takes the problem
  std::string refusal;             // then each kernel's reason
};

class Dispatcher {
 public:
  static constexpr size_t kPlansPerOp = 2048;

  Dispatcher(std::span<const Backend* const> backends, std::span<const ShippedFile> shipped)
      : backends_(backends.begin(), backends.end()), tuning_(shipped) {}

  // Asks every back end for the device's kind, vendors too.
  template <class Op>
  Survey<Op> survey(const typename Op::Problem& problem, const Device& device, const Backend* only = nullptr);

  // Empty if no kernel takes the problem.
  template <class Op>
  std::optional<Choice<Op>> choose(const typename Op::Problem& problem, const Device& device,
                                   const Backend* only = nullptr);

  // The choice and its plan, from the cache. A hit allocates nothing.
  template <class Op>
  std::shared_ptr<const Prepared<Op>> try_prepare(const typename Op::Problem& problem, const Device& device,
                                                  const Backend* only = nullptr);

  // As above, but throws NB_UNSUPPORTED where there is no plan.
  template <class Op>
  std::shared_ptr<const Prepared<Op>> prepare(const typename Op::Problem& problem, const Device& device,
                                              const Backend* only = nullptr);

  template <class Op>
  size_t cached_plans() const {
    return std::get<Cache<Op>>(caches_).size();
  }

  Tuning& tuning() { return tuning_; }

 private:
  template <class Op>
  struct Key {
    typename Op::Problem problem;
    DeviceKind kind;
    int index;
    const Backend* only;
    uint64_t generation;

    bool operator==(const Key&) const = default;
  };
  struct KeyHash {
    template <class Op>
    size_t operator()(const Key<Op>& key) const {
      return ProblemHash()(key.problem) + key.generation;
    }
  };
  template <class Op>
  struct Cache : LruCache<Key<Op>, Prepared<Op>, KeyHash> {
    Cache() : LruCache<Key<Op>, Prepared<Op>, KeyHash>(kPlansPerOp) {}
  };

  std::vector<const Backend*> backends_;
  Tuning tuning_;
  Operations::Tuple<Cache> caches_;
};

// The one that the C interface uses, over all_backends() and shipped_files().
Dispatcher& dispatcher();

}  // namespace nb
