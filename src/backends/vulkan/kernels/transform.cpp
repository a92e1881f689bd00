// A norm and modulation, or an activation, on rows of floats: shaders/transform.comp.
#include "backends/vulkan/kernels/kernels.hpp"
#include "backends/vulkan/kernels/shader.hpp"
#include "backends/vulkan/kernels/spirv.hpp"

namespace nb::vulkan {
namespace {

constexpr int kThreads = 64;

struct Parameters {
  uint32_t first_group, rows, columns;
  float epsilon;
  Address input, out, multiplier, weight, bias, scale, shift;
  int64_t input_pitch, out_pitch, multiplier_pitch, scale_pitch, shift_pitch;
  uint32_t scale_run, shift_run;
};

struct Variant {
  Config config;
};

std::vector<uint32_t> constants_of(const TransformProblem& problem) {
  const PrologueKind& kind = problem.prologue;
  const auto term = [](const std::optional<DType>& dtype) { return element_of(dtype.value_or(DType::f32)); };
  return words(kThreads, element_of(problem.dtype), kind.activation, kind.norm, term(kind.weight),
               term(kind.bias), term(kind.scale), term(kind.shift));
}

class TransformPlan final : public Plan<Transform> {
 public:
  TransformPlan(const TransformProblem& problem, const Device& device, const Variant& /*variant*/)
      : device_(device.index), pipeline_(compile(device, {spirv::kTransform, constants_of(problem)})) {}

  void launch(const TransformArgs& args, const Context& context) const override {
    const Prologue& prologue = args.prologue;
    const auto pitch = [](const std::optional<TensorView>& term) { return term ? term->pitch(0) : 0; };
    const auto run = [&](const std::optional<TensorView>& term) {
      return term ? args.out.rows / term->sizes[0] : 1;
    };
    Parameters call{};
    call.rows = args.out.rows;
    call.columns = args.out.columns;
    call.epsilon = prologue.epsilon;
    call.input_pitch = args.input.pitch(0);
    call.out_pitch = args.out.data.pitch(0);
    call.multiplier_pitch = pitch(prologue.multiplier);
    call.scale_pitch = pitch(prologue.scale);
    call.shift_pitch = pitch(prologue.shift);
    call.scale_run = run(prologue.scale);
    call.shift_run = run(prologue.shift);
    enqueue(device_, context, [&](Commands& commands) {
      call.input = commands.address(args.input);
      call.out = commands.address(args.out.data);
      call.multiplier = commands.address(prologue.multiplier);
      call.weight = commands.address(prologue.weight);
      call.bias = commands.address(prologue.bias);
      call.scale = commands.address(prologue.scale);
      call.shift = commands.address(prologue.shift);
      commands.dispatch(pipeline_, call, args.out.rows, 30.0 * args.input.elements());
    });
  }

 private:
  int device_;
  const Pipeline& pipeline_;
};

Refusal refuses(const TransformProblem& problem, const Device& /*device*/) {
  return exceeds_limits(problem.rows, problem.columns);
}

std::vector<Variant> variants(const TransformProblem& problem, const Device& device) {
  const double bytes = 2.0 * problem.rows * problem.columns * size_of(problem.dtype);
  return {{{"rows", Cost::kDispatch + 2 * Cost::of_reading(device, bytes)}}};
}

}  // namespace

constinit const Kernel<Transform> kTransform =
    kernel_of<TransformPlan, variants>("transform_rows", refuses, Transform{}, {kPrologues});

}  // namespace nb::vulkan
