// Turning a product's float input: shaders/turn.comp.
#include "backends/vulkan/kernels/kernels.hpp"
#include "backends/vulkan/kernels/shader.hpp"
#include "backends/vulkan/kernels/spirv.hpp"

namespace nb::vulkan {
namespace {

constexpr int kThreads = 64;

struct Parameters {
  uint32_t first_group, rows, columns;
  float factor;
  Address input, out;
  int64_t input_pitch, out_pitch;
};

struct Variant {
  Config config;
};

class TurnPlan final : public Plan<Transform> {
 public:
  TurnPlan(const TransformProblem& problem, const Device& device, const Variant& /*variant*/)
      : device_(device.index),
        pipeline_(compile(
            device, {spirv::kTurn, words(kThreads, element_of(problem.dtype),
                                         access_of(problem.alignment, 8, problem.columns),
                                         element_of(problem.out_dtype()), problem.prologue.hadamard)})) {}

  void launch(const TransformArgs& args, const Context& context) const override {
    Parameters call{};
    call.rows = args.out.rows;
    call.columns = args.out.columns;
    call.factor = turn_factor(args.prologue.hadamard);
    call.input_pitch = args.input.pitch(0);
    call.out_pitch = args.out.data.pitch(0);
    const int64_t elements = args.input.elements();
    enqueue(device_, context, [&](Commands& commands) {
      call.input = commands.address(args.input);
      call.out = commands.address(args.out.data);
      commands.dispatch(pipeline_, call, ceil_div(elements, kThreads * kPiece),
                        0.25 * args.prologue.hadamard * elements);
    });
  }

 private:
  int device_;
  const Pipeline& pipeline_;
};

Refusal refuses(const TransformProblem& problem, const Device& /*device*/) {
  if (problem.prologue.hadamard == 0) return "only turns";
  return exceeds_limits(problem.rows, problem.columns);
}

std::vector<Variant> variants(const TransformProblem& problem, const Device& device) {
  const double bytes = 2.0 * problem.rows * problem.columns * size_of(problem.dtype);
  return {{{"pieces", Cost::kDispatch + 2 * Cost::of_reading(device, bytes)}}};
}

}  // namespace

constinit const Kernel<Transform> kTurn =
    kernel_of<TurnPlan, variants>("turn_pieces", refuses, Transform{}, {{Option::turn}});

}  // namespace nb::vulkan
