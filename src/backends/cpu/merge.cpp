// Joins parts of attention: each row is its parts' mean, weighted by e^LSE. Threads share rows.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/addresses.hpp"
#include "backends/cpu/kernels.hpp"
#include "core/threads.hpp"

namespace nb::cpu {
namespace {

constexpr int kPiece = 256;
constexpr float kEmpty = -std::numeric_limits<float>::infinity();

void merge_row(const RowRoutines& routines, const MergeArgs& args, int64_t row) {
  const int64_t heads = args.out.sizes[1];
  const int64_t queries = args.out.sizes[2];
  const int64_t dim = args.out.sizes[3];
  const auto start = [&](const TensorView& tensor) {
    return row_of(tensor, row / (heads * queries), row / queries % heads, row % queries);
  };
  const size_t parts = args.outputs.size();
  const auto lse = [&](size_t part) { return args.lses[part].data<float>()[row]; };

  float largest = kEmpty;
  for (size_t part = 0; part < parts; ++part) largest = std::max(largest, lse(part));
  std::array<float, MergeArgs::kMaxParts> weights;
  float sum = 0;
  for (size_t part = 0; part < parts; ++part) {
    weights[part] = lse(part) == kEmpty ? 0 : std::exp(lse(part) - largest);
    sum += weights[part];
  }

  const int size = size_of(args.out.dtype);
  for (int64_t first = 0; first < dim; first += kPiece) {
    const int64_t count = std::min<int64_t>(kPiece, dim - first);
    std::array<float, kPiece> mean{};
    for (size_t part = 0; part < parts; ++part) {
      if (lse(part) == kEmpty) continue;  // its output may hold anything
      routines.add(args.out.dtype, start(args.outputs[part]) + first * size, count, weights[part] / sum,
                   mean.data());
    }
    routines.write(mean.data(), count, args.out.dtype, start(args.out) + first * size);
  }
  args.lse.data<float>()[row] = largest + std::log(sum);
}

class MergePlan final : public Plan<Merge> {
 public:
  explicit MergePlan(const RowRoutines& routines) : routines_(routines) {}

  void launch(const MergeArgs& args, const Context& context) const override {
    parallel_for(team_size(context.threads, kElementCost * args.out.elements()), args.lse.elements(),
                 [&](int64_t row, int /*thread*/) { merge_row(routines_, args, row); });
  }

 private:
  const RowRoutines& routines_;
};

std::vector<Config> configs(const MergeProblem& problem, const InstructionSet& set) {
  const double elements =
      static_cast<double>(problem.parts) * problem.batch * problem.heads * problem.queries * problem.dim;
  return {{.name = "rows", .seconds = 2 * kElementCost * elements / set.flops, .tile = {1, kPiece, 1}}};
}

std::unique_ptr<Plan<Merge>> plan(const MergeProblem& /*problem*/, const InstructionSet& set,
                                  std::string_view /*config*/) {
  return std::make_unique<MergePlan>(set.rows);
}

}  // namespace

const Operation<Merge> kMerge{nullptr, configs, plan};

}  // namespace nb::cpu
