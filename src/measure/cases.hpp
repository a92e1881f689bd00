// The conformance check's cases. They are found by offering problems to each kernel, so a new kernel
// needs nothing here.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "measure/case.hpp"

namespace nb::measure {

// A problem that one configuration takes, changed in steps that it also takes.
template <class Op>
class Draft {
 public:
  using Problem = typename Op::Problem;

  Draft(const Problem& seed, const Kernel<Op>& kernel, const Config& config, const Device& target)
      : tile(config.tile), device(target), test{seed}, kernel_(kernel), config_(config.name) {}

  // Keeps the change, and returns true, if the configuration takes the result.
  bool change(const std::function<void(Problem&)>& edit);

  // The same for one size, which is rounded up for kernels that need multiples.
  bool resize(int64_t Problem::* size, int64_t value);

  template <class T, class U>
  bool set(T Problem::* field, const U& value) {
    return change([&](Problem& problem) { problem.*field = value; });
  }
  const Problem* operator->() const { return &test.problem; }

  const std::array<int, 3> tile;
  const Device& device;
  Case<Op> test;

 private:
  const Kernel<Op>& kernel_;
  const std::string& config_;
};

template <class Op>
using Edit = std::function<void(Draft<Op>&)>;

// All that the check knows of an operation.
template <class Op>
struct Space {
  // Types and formats. A configuration's cases start from the first probe of each that it takes.
  std::vector<typename Op::Problem> variants;
  std::vector<std::function<void(typename Op::Problem&)>> probes;
  // Small sizes, with their data. The quick check takes the first few.
  std::vector<Edit<Op>> shapes;
  std::vector<Edit<Op>> large_shapes;
  // A case takes one value of each option, after its shape.
  std::vector<std::vector<Edit<Op>>> options;
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a type
#define NB_DECLARE(Op) Space<Op> space_of(Op, const Backend& backend);
NB_FOR_EACH_OP(NB_DECLARE)
#undef NB_DECLARE

// The rotations that are tried on a tensor of this type.
std::vector<RotationKind> rotation_kinds(DType dtype);

// Every format, with every group size and type of scales.
std::vector<Format> sized_formats();

// Every format with one size of turn, and those of the default layers with each.
std::vector<Format> turned_formats();

// Both lists.
std::vector<Format> checked_formats();

// Enough tiles that every block of a persistent kernel takes more than one.
int64_t tiles_to_wrap(const Device& device, const std::array<int, 3>& tile);

// An option's values: `field` set to each of `values`.
template <class Op, class T>
std::vector<Edit<Op>> each(T Op::Problem::* field, const std::type_identity_t<std::vector<T>>& values) {
  std::vector<Edit<Op>> edits;
  edits.reserve(values.size());
  for (const T value : values) edits.push_back([=](Draft<Op>& draft) { draft.set(field, value); });
  return edits;
}

template <class Op>
std::vector<Edit<Op>> each(std::initializer_list<Strides> values) {
  std::vector<Edit<Op>> edits;
  for (const Strides value : values) edits.push_back([=](Draft<Op>& draft) { draft.test.strides = value; });
  return edits;
}

template <class Op>
struct Seeds {
  Config config;
  std::vector<typename Op::Problem> problems;  // one per variant that the configuration takes
  size_t last_variant;
};

// One entry per configuration; none if the kernel takes nothing on this device.
template <class Op>
std::vector<Seeds<Op>> find_seeds(const Space<Op>& space, const Kernel<Op>& kernel, const Device& device);

// For a kernel with no seeds: its reason, if the device is the cause, else nothing. A kernel tells so by
// refusing every problem with one reason that starts with "needs".
template <class Op>
std::string hardware_refusal(const Space<Op>& space, const Kernel<Op>& kernel, const Device& device);

template <class Op>
struct ConfigCases {
  std::string config;
  std::vector<Case<Op>> cases;
};

template <class Op>
std::vector<ConfigCases<Op>> cases_for(const Space<Op>& space, const Kernel<Op>& kernel, const Device& device,
                                       bool quick);

}  // namespace nb::measure
