// A layer of experts, slot by slot: shaders/linear_vector.comp multiplies each of a token's choices by its
// expert's weights, and shaders/experts.comp does the rest. Only the chosen weights are read, but once for
// each token, which suits generation and not long inputs.
#include "backends/vulkan/kernels/kernels.hpp"
#include "backends/vulkan/kernels/linear_plan.hpp"
#include "backends/vulkan/kernels/spirv.hpp"
#include "core/projection.hpp"

namespace nb::vulkan {
namespace {

constexpr int kThreads = 64;

// These two are as in shaders/experts.comp.
enum class Pass : uint32_t { route, activate, add };
struct Parameters {
  uint32_t first_group, columns, top, unused;
  Address from, to, routes, weights;
  int64_t from_pitch, to_pitch, weights_pitch;
  uint32_t experts, index_words, weight_element, out_element;
  uint32_t curve, gated, squared;
  float slope, offset, limit;
};

struct Variant {
  Config config;
};

std::array<Projection, 2> projections(const ExpertsProblem& p) {
  return {Projection::first(p, DType::f32, false), Projection::second(p, DType::f32, false)};
}

template <class Op>
std::unique_ptr<Plan<Op>> plan_if(const Kernel<Op>& kernel,
                                  const std::optional<typename Op::Problem>& problem, const Device& device) {
  return problem ? kernel.plan(*problem, device, kernel.configs(*problem, device).front().name) : nullptr;
}

class ExpertsPlan final : public Plan<Experts> {
 public:
  ExpertsPlan(const ExpertsProblem& problem, const Device& device, const Variant& /*variant*/)
      : device_(device.index) {
    for (const Projection& projection : projections(problem)) {
      inputs_.emplace_back(projection, plan_if(kQuantize, projection.quantize, device),
                           plan_if(kTurn, projection.turn, device));
      products_.emplace_back(projection.product, device, routed_variant(projection.product, device));
    }
    for (const Pass pass : {Pass::route, Pass::activate, Pass::add})
      passes_.push_back(&compile(device, {spirv::kExperts, words(kThreads, pass)}));
  }

  int64_t workspace_bytes(const ExpertsArgs& args) const override {
    Workspace workspace;
    lay_out(args, workspace);
    return workspace.used();
  }

  void launch(const ExpertsArgs& args, const Context& context) const override {
    Workspace workspace(context.workspace);
    const auto [routes, first, activated, second] = lay_out(args, workspace);
    const auto run = [&, routes = routes](Pass pass, const TensorView& from, const TensorView& to) {
      run_pass(pass, args, routes, from, to, context);
    };
    if (args.top() > 0) {
      run(Pass::route, args.indices, routes);
      inputs_[0].prepare(args.input, first.input, context);
      products_[0].launch_routed(first, routes, context);
      run(Pass::activate, first.out, activated);
      inputs_[1].prepare(activated, second.input, context);
      products_[1].launch_routed(second, routes, context);
    }
    run(Pass::add, second.out, args.out);
  }

 private:
  struct Buffers {
    TensorView routes;
    LinearArgs first;
    TensorView activated;
    LinearArgs second;
  };

  Buffers lay_out(const ExpertsArgs& args, Workspace& workspace) const {
    const int64_t slots = args.tokens() * args.top();
    const auto floats = [&](int64_t columns) { return take_rows(workspace, DType::f32, slots, columns); };
    Buffers buffers{
        .routes = TensorView::dense(workspace.take(4 * slots), DType::i32, {args.tokens(), args.top()}),
        .activated = floats(args.inner())};
    buffers.first = {inputs_[0].place(args.input, workspace), args.gate_up, floats(args.gate_up_rows()),
                     args.gate_up_bias};
    buffers.second = {inputs_[1].place(buffers.activated, workspace), args.down, floats(args.outer()),
                      args.down_bias};
    return buffers;
  }

  void run_pass(Pass pass, const ExpertsArgs& args, const TensorView& routes, const TensorView& from,
                const TensorView& to, const Context& context) const {
    const ActivationTerms terms = terms_of(args.activation, args.limit);
    Parameters call{};
    call.columns = to.sizes[1];
    call.top = args.top();
    call.from_pitch = args.top() == 0 ? 0 : from.pitch(0);
    call.to_pitch = to.pitch(0);
    call.weights_pitch = args.top() == 0 ? 0 : args.weights.pitch(0);
    call.experts = args.experts();
    call.index_words = size_of(args.indices.dtype) / 4;
    call.weight_element = static_cast<uint32_t>(element_of(args.weights.dtype));
    call.out_element = static_cast<uint32_t>(element_of(args.out.dtype));
    call.curve = static_cast<uint32_t>(terms.curve);
    std::tie(call.gated, call.squared) = std::pair(terms.gated, terms.squared);
    std::tie(call.slope, call.offset, call.limit) = std::tuple(terms.slope, terms.offset, terms.limit);
    enqueue(device_, context, [&](Commands& commands) {
      call.from = commands.address(from);
      call.to = commands.address(to);
      call.routes = commands.address(routes);
      call.weights = commands.address(args.weights);
      // A software device makes a loop's first loads even if it never runs, so these must not be null.
      if (args.top() == 0) call.from = call.routes = call.weights = call.to;
      commands.dispatch(*passes_[static_cast<size_t>(pass)], call,
                        to.sizes[0] * ceil_div(to.sizes[1], kThreads), 8.0 * from.elements());
    });
  }

  int device_;
  std::vector<ProjectionInput> inputs_;
  std::vector<LinearPlan> products_;
  std::vector<const Pipeline*> passes_;
};

Refusal refuses(const ExpertsProblem& problem, const Device& /*device*/) {
  for (const Projection& projection : projections(problem)) {
    const LinearProblem& product = projection.product;
    if (Refusal reason = refuses_linear(product)) return reason;
    if (Refusal reason = exceeds_limits(product.m, std::max(product.n, product.k))) return reason;
  }
  return {};
}

std::vector<Variant> variants(const ExpertsProblem& problem, const Device& device) {
  double seconds = 3 * Cost::kDispatch;
  for (const Projection& projection : projections(problem))
    seconds += routed_variant(projection.product, device).config.seconds;
  return {{{"slots", seconds, {2, 1, 1}}}};
}

}  // namespace

constinit const Kernel<Experts> kExperts = kernel_of<ExpertsPlan, variants>(
    "experts_slots", refuses, Experts{},
    {{Option::input_format, Option::turn, Option::bias, Option::short_scales}, kWeightFormats});

}  // namespace nb::vulkan
