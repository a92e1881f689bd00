// The list of operations. Whatever is kept once per operation is derived from it.
#pragma once

#include <array>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <variant>

#include "core/append.hpp"
#include "core/attention.hpp"
#include "core/experts.hpp"
#include "core/linear.hpp"
#include "core/merge.hpp"
#include "core/quantize.hpp"

// A macro, because explicit instantiations cannot be made from a pack.
#define NB_FOR_EACH_OP(MACRO) \
  MACRO(Quantize)             \
  MACRO(Linear) MACRO(Attention) MACRO(Merge) MACRO(Transform) MACRO(Rotate) MACRO(Experts) MACRO(Append)

namespace nb {

template <class... Ops>
struct OpList {
  template <class Op>
  using Add = OpList<Ops..., Op>;

  // One `Each` for every operation.
  template <template <class> class Each>
  using Tuple = std::tuple<Each<Ops>...>;

  using AnyOp = std::variant<Ops...>;
  using AnyProblem = std::variant<typename Ops::Problem...>;

  static constexpr std::array<std::string_view, sizeof...(Ops)> kNames{Ops::kName...};

  // Calls `use` with a value of each operation's type.
  template <class Use>
  static void for_each(Use&& use) {
    (use(Ops()), ...);
  }

  // The place of the operation that has this kind of problem.
  template <class Problem>
  static constexpr size_t index_of() {
    size_t index = 0;
    static_cast<void>(((std::is_same_v<Problem, typename Ops::Problem> || (++index, false)) || ...));
    return index;
  }
};

#define NB_ADD_OP(Op) ::Add<Op>  // NOLINT(bugprone-macro-parentheses): the argument is a type
using Operations = OpList<> NB_FOR_EACH_OP(NB_ADD_OP);
#undef NB_ADD_OP

using AnyProblem = Operations::AnyProblem;

template <class Problem>
concept OneProblem = (Operations::index_of<Problem>() < Operations::kNames.size());

// OpOf<LinearProblem> is Linear, and so on.
template <OneProblem Problem>
using OpOf = std::variant_alternative_t<Operations::index_of<Problem>(), Operations::AnyOp>;

}  // namespace nb
