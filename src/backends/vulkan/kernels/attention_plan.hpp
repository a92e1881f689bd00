// What the attention kernels share: their limits, their variants, and the plan that launches one.
#pragma once

#include "backends/vulkan/kernels/merger.hpp"
#include "backends/vulkan/kernels/shader.hpp"
#include "core/attention.hpp"

namespace nb::vulkan {

struct AttentionVariant {
  Config config;  // its tile is one workgroup's rows and keys
  SpirV code;
  int threads = 0;
  int dim_step = 0;                 // both dims are padded to a multiple
  std::vector<uint32_t> constants;  // those after shaders/attention.glsl's
  bool full_subgroups = false;
  bool split = false;  // the keys, among workgroups
};

// A dim as shaders see it: never 0.
inline int padded_dim(int64_t dim, int step) { return round_up(std::max<int64_t>(dim, 1), step); }

inline constexpr Takes kAttentionTakes{kShapedScores |
                                       Options{Option::exact_recipe, Option::packed, Option::paged}};
Refusal refuses_attention(const AttentionProblem& problem);

// Adds the variant, whole and, where that is useful, split. `clocks` is a workgroup's time per tile.
void add_splits(std::vector<AttentionVariant>& list, AttentionVariant variant,
                const AttentionProblem& problem, const Device& device, double clocks);

class AttentionPlan final : public Plan<Attention> {
 public:
  AttentionPlan(const AttentionProblem& problem, const Device& device, const AttentionVariant& variant);

  int64_t workspace_bytes(const AttentionArgs& args) const override;
  void launch(const AttentionArgs& args, const Context& context) const override;

 private:
  struct Scratch;
  Scratch scratch_for(const AttentionArgs& args, Memory workspace) const;

  int device_;
  int tile_rows_;
  int64_t splits_;
  const Pipeline& pipeline_;
  const Pipeline* lister_;  // of packed texts, or null
  std::optional<Merger> merger_;
};

}  // namespace nb::vulkan
