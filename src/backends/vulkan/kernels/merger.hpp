// Runs shaders/merge.comp, for the merge kernel and for attention that splits its keys.
#pragma once

#include "backends/vulkan/kernels/heads.hpp"

namespace nb::vulkan {

class Merger {
 public:
  static constexpr int kTeam = 64;  // threads per row
  static constexpr int kRows = 2;   // per workgroup

  struct Part {
    Heads out;
    Address lse = 0;
  };

  explicit Merger(const Device& device);

  // `table` has room for the parts. `lse` may be null.
  void record(Commands& commands, Memory table, std::span<const Part> parts, DType parts_dtype,
              const TensorView& out, Address lse) const;

 private:
  const Pipeline& pipeline_;
};

}  // namespace nb::vulkan
