// The candidates for problems on one device, and the choice among them.
#pragma once

#include <optional>
#include <span>

#include "dispatch/candidate.hpp"
#include "dispatch/tuning.hpp"

namespace nb {

// Both methods take a problem's key, and do as Dispatcher's of the same name.
class Selector {
 public:
  Selector(std::span<const Backend* const> backends, Tuning& tuning, const Device& device,
           const Backend* only)
      : backends_(backends), tuning_(tuning), device_(device), only_(only) {}

  template <class Op>
  Survey<Op> survey(const typename Op::Problem& key) const;

  template <class Op>
  std::optional<Choice<Op>> choose(const typename Op::Problem& key) const;

 private:
  enum class Group : uint8_t { own, vendors, all };

  bool eligible(const Backend& backend) const;
  // In the order of preference.
  std::vector<Group> groups() const;

  template <class Op>
  void ask_group(Group group, const typename Op::Problem& key, Survey<Op>& survey) const;
  template <class Op>
  void ask(const Backend& backend, const typename Op::Problem& key, Survey<Op>& survey) const;
  template <class Op>
  void ask_staged(Candidate<Op> shape, const typename Op::Problem& key, Survey<Op>& survey) const;
  template <class Op>
  std::shared_ptr<const Stage<Op>> stage_for(const Split<Op>& part) const;

  template <class Op>
  std::optional<Choice<Op>> tuned(const typename Op::Problem& key) const;
  template <class Op>
  std::optional<Choice<Op>> like_stand_in(const typename Op::Problem& key) const;

  std::span<const Backend* const> backends_;
  Tuning& tuning_;
  const Device& device_;
  const Backend* only_;
};

}  // namespace nb
