// Checks that a call's memory exists, and that what it writes is apart from all else.
#pragma once

#include <array>
#include <string_view>

#include "api/descriptors.hpp"
#include "api/uses.hpp"

namespace nb::api {

// Give it every output first, then every tensor. It may refuse an exotic interleaving that does not
// in fact overlap, but accepts slices of one buffer.
class MemoryCheck {
 public:
  MemoryCheck(std::string_view op, const Descriptors& descriptors) : op_(op), descriptors_(descriptors) {}

  void add_output(std::string_view name, const TensorView& view);
  void check(std::string_view name, const TensorView& view, Access access) const;

 private:
  struct Output {
    std::string_view name;
    const TensorView* view = nullptr;
    int64_t bytes = 0;
  };

  std::string_view op_;
  const Descriptors& descriptors_;
  std::array<Output, 7> outputs_;  // the most results that an operation has, and the workspace
  size_t count_ = 0;
};

// `for_each(use)` must call `use(name, view, access)` for every tensor.
template <class ForEach>
void expect_sound_memory(std::string_view op, const Descriptors& descriptors, const ForEach& for_each) {
  MemoryCheck memory(op, descriptors);
  for_each([&](std::string_view name, const TensorView& view, Access access) {
    if (access == Access::write) memory.add_output(name, view);
  });
  for_each([&](std::string_view name, const TensorView& view, Access access) {
    memory.check(name, view, access);
  });
}

}  // namespace nb::api
