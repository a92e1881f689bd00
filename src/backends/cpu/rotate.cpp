// RMSNorm and RoPE of queries or keys: all heads of a token are read into a thread's buffer of f32,
// changed there and written once. Threads share tokens.
#include <algorithm>

#include "backends/cpu/addresses.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/cpu/row_buffers.hpp"
#include "core/threads.hpp"

namespace nb::cpu {
namespace {

enum Row : uint8_t { kValues, kWeights, kCos, kSin, kBuffers };

void turn(Pairing pairing, const float* cos, const float* sin, float* head, int64_t dim) {
  const int64_t reach = pairing == Pairing::halves ? dim / 2 : 1;
  const int64_t step = pairing == Pairing::halves ? 1 : 2;
  for (int64_t pair = 0; pair < dim / 2; ++pair) {
    const int64_t first = pair * step;
    const int64_t second = first + reach;
    const float a = head[first];
    const float b = head[second];
    head[first] = a * cos[first] - b * sin[first];
    head[second] = b * cos[second] + a * sin[second];
  }
}

void rotate_token(const RowRoutines& routines, const RotateArgs& args, int64_t batch, int64_t token,
                  const RowBuffers& buffers, int thread) {
  const Rotation& rotation = args.rotation;
  const int64_t heads = args.input.sizes[1];
  const int64_t dim = args.input.sizes[3];
  float* values = buffers.get(thread, kValues);
  for (int64_t head = 0; head < heads; ++head)
    routines.read(args.input.dtype, row_of(args.input, batch, head, token), dim, values + head * dim);
  if (const auto& weight = rotation.norm_weight) {
    const int64_t span = weight->sizes[0];
    float* weights = buffers.get(thread, kWeights);
    routines.read(weight->dtype, weight->data(), span, weights);
    for (float* part = values; part < values + heads * dim; part += span) {
      normalize(Norm::rms, rotation.epsilon, part, span);
      std::transform(part, part + span, weights, part, std::multiplies<>());
    }
  }
  float* cos = buffers.get(thread, kCos);
  float* sin = buffers.get(thread, kSin);
  if (rotation.cos) {
    routines.read(rotation.cos->dtype, row_of(*rotation.cos, batch, token), dim, cos);
    routines.read(rotation.sin->dtype, row_of(*rotation.sin, batch, token), dim, sin);
  }
  for (int64_t head = 0; head < heads; ++head) {
    if (rotation.cos) turn(rotation.pairing, cos, sin, values + head * dim, dim);
    routines.write(values + head * dim, dim, args.out.dtype, row_of(args.out, batch, head, token));
  }
}

class RotatePlan final : public Plan<Rotate> {
 public:
  explicit RotatePlan(const RowRoutines& routines) : routines_(routines) {}

  int64_t workspace_bytes(const RotateArgs& args) const override { return buffers(args).bytes(); }

  void launch(const RotateArgs& args, const Context& context) const override {
    const RowBuffers rows = buffers(args, context.workspace);
    const int64_t tokens = args.input.sizes[2];
    parallel_for(team_size(context.threads, kElementCost * args.input.elements()),
                 args.input.sizes[0] * tokens, [&](int64_t task, int thread) {
                   rotate_token(routines_, args, task / tokens, task % tokens, rows, thread);
                 });
  }

 private:
  static RowBuffers buffers(const RotateArgs& args, Memory workspace = {}) {
    return {workspace, kBuffers, args.input.sizes[1] * args.input.sizes[3]};
  }

  const RowRoutines& routines_;
};

std::vector<Config> configs(const RotateProblem& problem, const InstructionSet& set) {
  const double elements = static_cast<double>(problem.batch) * problem.heads * problem.tokens * problem.dim;
  return {{.name = "tokens", .seconds = 4 * kElementCost * elements / set.flops}};
}

std::unique_ptr<Plan<Rotate>> plan(const RotateProblem& /*problem*/, const InstructionSet& set,
                                   std::string_view /*config*/) {
  return std::make_unique<RotatePlan>(set.rows);
}

}  // namespace

const Operation<Rotate> kRotate{nullptr, configs, plan, {{Option::norm, Option::rope}}};

}  // namespace nb::cpu
