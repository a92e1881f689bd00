// RMSNorm and RoPE of queries or keys: all heads of a token are read into a thread's buffer of f32,
// changed there and written once, in place or in a cache. Threads share tokens.
#include <algorithm>
#include <limits>

#include "backends/cpu/addresses.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/cpu/row_buffers.hpp"
#include "core/codec.hpp"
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

// Indices on a tensor's batch axis and token axis.
struct Token {
  int64_t batch;
  int64_t token;
};

void write_head(const RowRoutines& routines, const AppendArgs::Part& args, Token to, int64_t head,
                float* values) {
  const int64_t dim = args.input.sizes[3];
  std::byte* row = row_of(args.out, to.batch, head, to.token);
  if (!args.scales) return routines.write(values, dim, args.out.dtype, row);
  uint32_t largest = 0;
  for (int64_t i = 0; i < dim; ++i) largest = std::max(largest, bits_of(values[i]) & kMagnitudeMask);
  const float scale =
      f32_scale(CodeType::e4m3, float_from_bits(largest), std::numeric_limits<float>::infinity());
  *reinterpret_cast<float*>(row_of(*args.scales, to.batch, head, to.token)) = scale;
  for (int64_t i = 0; i < dim; ++i) row[i] = std::byte{encode_e4m3(values[i] / scale)};
}

void rotate_token(const RowRoutines& routines, const AppendArgs::Part& args, Token from, Token to,
                  const RowBuffers& buffers, int thread) {
  const auto [batch, token] = from;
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
    write_head(routines, args, to, head, values + head * dim);
  }
}

class RotatePlan final : public Plan<Rotate> {
 public:
  explicit RotatePlan(const RowRoutines& routines) : routines_(routines) {}

  int64_t workspace_bytes(const RotateArgs& args) const override { return buffers(args).bytes(); }

  void launch(const RotateArgs& args, const Context& context) const override {
    const RowBuffers rows = buffers(args, context.workspace);
    const int64_t tokens = args.input.sizes[2];
    const AppendArgs::Part part{args.input, args.out, args.rotation};
    parallel_for(team_size(context.threads, kElementCost * args.input.elements()),
                 args.input.sizes[0] * tokens, [&](int64_t task, int thread) {
                   const Token token{task / tokens, task % tokens};
                   rotate_token(routines_, part, token, token, rows, thread);
                 });
  }

 private:
  static RowBuffers buffers(const RotateArgs& args, Memory workspace = {}) {
    return {workspace, kBuffers, args.input.sizes[1] * args.input.sizes[3]};
  }

  const RowRoutines& routines_;
};

class AppendPlan final : public Plan<Append> {
 public:
  explicit AppendPlan(const RowRoutines& routines) : routines_(routines) {}

  int64_t workspace_bytes(const AppendArgs& args) const override { return buffers(args).bytes(); }

  void launch(const AppendArgs& args, const Context& context) const override {
    const RowBuffers rows = buffers(args, context.workspace);
    const int64_t tokens = args.key.input.sizes[2];
    const int64_t tasks = args.key.input.sizes[0] * tokens;
    const Slots slots(args);
    parallel_for(team_size(context.threads, kElementCost * tasks * width(args)), tasks,
                 [&](int64_t task, int thread) {
                   const Token from{task / tokens, task % tokens};
                   if (args.query) rotate_token(routines_, *args.query, from, from, rows, thread);
                   const auto [page, place] = slots.of(from.batch, from.token);
                   if (page < 0) return;
                   for (const auto* part : {&args.key, &args.value})
                     rotate_token(routines_, *part, from, {page, place}, rows, thread);
                 });
  }

 private:
  static int64_t width(const AppendArgs& args) {
    const auto of = [](const AppendArgs::Part& part) { return part.input.sizes[1] * part.input.sizes[3]; };
    return std::max({of(args.key), of(args.value), args.query ? of(*args.query) : 0});
  }
  static RowBuffers buffers(const AppendArgs& args, Memory workspace = {}) {
    return {workspace, kBuffers, width(args)};
  }

  const RowRoutines& routines_;
};

std::vector<Config> configs(const AppendProblem& problem, const InstructionSet& set) {
  return {{.name = "tokens", .seconds = 4 * kElementCost * problem.elements() / set.flops}};
}

std::unique_ptr<Plan<Append>> plan(const AppendProblem& /*problem*/, const InstructionSet& set,
                                   std::string_view /*config*/) {
  return std::make_unique<AppendPlan>(set.rows);
}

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
const Operation<Append> kAppend{
    nullptr, configs, plan, {{Option::query_rotation, Option::key_rotation, Option::e4m3_cache}}};

}  // namespace nb::cpu
