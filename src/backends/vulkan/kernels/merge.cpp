// Joining attention over disjoint keys: shaders/merge.comp.
#include "backends/vulkan/kernels/kernels.hpp"
#include "backends/vulkan/kernels/merger.hpp"
#include "backends/vulkan/kernels/shader.hpp"

namespace nb::vulkan {
namespace {

struct Variant {
  Config config;
};

class MergePlan final : public Plan<Merge> {
 public:
  MergePlan(const MergeProblem& /*problem*/, const Device& device, const Variant& /*variant*/)
      : device_(device.index), merger_(device) {}

  int64_t workspace_bytes(const MergeArgs& args) const override {
    return args.outputs.size() * sizeof(Merger::Part);
  }

  void launch(const MergeArgs& args, const Context& context) const override {
    enqueue(device_, context, [&](Commands& commands) {
      std::vector<Merger::Part> parts(args.outputs.size());
      for (size_t i = 0; i < parts.size(); ++i) {
        parts[i] = {heads_of(commands, args.outputs[i]), commands.address(args.lses[i])};
      }
      merger_.record(commands, context.workspace, parts, args.out.dtype, args.out,
                     commands.address(args.lse));
    });
  }

 private:
  int device_;
  Merger merger_;
};

int64_t rows_of(const MergeProblem& problem) { return problem.batch * problem.heads * problem.queries; }

Refusal refuses(const MergeProblem& problem, const Device& /*device*/) {
  if (std::max(rows_of(problem), problem.dim) > kMaxSize) return "takes at most 2^28 rows or columns";
  return {};
}

std::vector<Variant> variants(const MergeProblem& problem, const Device& device) {
  const double bytes = (problem.parts + 1.0) * rows_of(problem) * problem.dim * size_of(problem.dtype);
  return {{{"teams", Cost::kDispatch + Cost::of_reading(device, bytes), {Merger::kRows, Merger::kTeam, 1}}}};
}

}  // namespace

constinit const Kernel<Merge> kMerge = kernel_of<MergePlan, variants>("merge_teams", refuses, Merge{});

}  // namespace nb::vulkan
