// A prologue with a float output: each row is read into a thread's buffer of f32, changed there and
// written once. Threads share rows. Dispatch adds the quantizer for an output with a format.
#include <algorithm>

#include "backends/cpu/addresses.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/cpu/row_buffers.hpp"
#include "core/threads.hpp"

namespace nb::cpu {
namespace {

// `other` is as large as `values`: both hold a row of the input.
void transform_row(const RowRoutines& routines, const TransformArgs& args, int64_t row, float* values,
                   float* other) {
  const Prologue& prologue = args.prologue;
  const int64_t columns = args.out.columns;
  const auto combine = [&](const std::optional<TensorView>& tensor, auto operation) {
    if (!tensor) return;
    const int64_t entry = tensor->rank == 1 ? 0 : row / (args.out.rows / tensor->sizes[0]);
    routines.read(tensor->dtype, row_of(*tensor, entry), columns, other);
    std::transform(values, values + columns, other, values, operation);
  };

  routines.read(args.input.dtype, row_of(args.input, row), columns, values);
  routines.activate(prologue.activation, values, columns);
  combine(prologue.multiplier, std::multiplies<>());
  if (prologue.norm != Norm::none) normalize(prologue.norm, prologue.epsilon, values, columns);
  combine(prologue.weight, std::multiplies<>());
  combine(prologue.bias, std::plus<>());
  combine(prologue.scale, [](float value, float scale) { return value * (1 + scale); });
  combine(prologue.shift, std::plus<>());
  routines.turn(prologue.hadamard, values, columns);
  routines.write(values, columns, args.out.data.dtype, row_of(args.out.data, row));
}

class TransformPlan final : public Plan<Transform> {
 public:
  explicit TransformPlan(const RowRoutines& routines) : routines_(routines) {}

  int64_t workspace_bytes(const TransformArgs& args) const override { return buffers(args).bytes(); }

  void launch(const TransformArgs& args, const Context& context) const override {
    const RowBuffers rows = buffers(args, context.workspace);
    parallel_for(team_size(context.threads, kElementCost * args.input.elements()), args.out.rows,
                 [&](int64_t row, int thread) {
                   transform_row(routines_, args, row, rows.get(thread, 0), rows.get(thread, 1));
                 });
  }

 private:
  static RowBuffers buffers(const TransformArgs& args, Memory workspace = {}) {
    return {workspace, 2, args.input.sizes[1]};
  }

  const RowRoutines& routines_;
};

std::vector<Config> configs(const TransformProblem& problem, const InstructionSet& set) {
  const double elements = static_cast<double>(problem.rows) * problem.columns;
  return {{.name = "rows", .seconds = 4 * kElementCost * elements / set.flops}};
}

std::unique_ptr<Plan<Transform>> plan(const TransformProblem& /*problem*/, const InstructionSet& set,
                                      std::string_view /*config*/) {
  return std::make_unique<TransformPlan>(set.rows);
}

}  // namespace

const Operation<Transform> kTransform{nullptr, configs, plan, {kPrologues | Options{Option::turn}}};

}  // namespace nb::cpu
