#include "dispatch/sequence.hpp"

#include <algorithm>
#include <utility>

namespace nb {
namespace {

constexpr int kRowAlignment = 16;

template <class Op, class Helper>
struct Calls {
  typename Helper::Args helper;
  typename Op::Args rest;
  std::optional<typename Op::Args> again;  // a second call of the rest, with the same key
};

// Takes the intermediate tensors from the workspace, and gives both calls.
template <class Op, class Helper>
using LayOut = Calls<Op, Helper> (*)(const typename Op::Args&, Workspace&);

enum class Order : uint8_t { helper_first, helper_last };

// The calls share no scratch memory, since a GPU may start one before the last has ended.
template <class Op, class Helper>
class Sequence final : public Plan<Op> {
 public:
  Sequence(std::unique_ptr<Plan<Helper>> helper, std::unique_ptr<Plan<Op>> rest, LayOut<Op, Helper> lay_out,
           Order order)
      : helper_(std::move(helper)), rest_(std::move(rest)), lay_out_(lay_out), order_(order) {}

  int64_t workspace_bytes(const typename Op::Args& args) const override {
    Workspace workspace;
    const auto [helper, rest, again] = lay_out_(args, workspace);
    workspace.take(bytes_for(*helper_, helper));
    if (again) workspace.take(bytes_for(*rest_, *again));
    return workspace.used() + bytes_for(*rest_, rest);
  }

  void launch(const typename Op::Args& args, const Context& context) const override {
    Workspace workspace(context.workspace);
    const auto [helper, rest, again] = lay_out_(args, workspace);
    const Memory helpers = workspace.take(bytes_for(*helper_, helper));
    if (order_ == Order::helper_first) run(*helper_, helper, context, helpers);
    if (again) run(*rest_, *again, context, workspace.take(bytes_for(*rest_, *again)));
    run(*rest_, rest, context, workspace.take(0));
    if (order_ == Order::helper_last) run(*helper_, helper, context, helpers);
  }

 private:
  template <class Any>
  static int64_t bytes_for(const Plan<Any>& plan, const typename Any::Args& args) {
    return has_output(args) ? plan.workspace_bytes(args) : 0;
  }

  template <class Any>
  static void run(const Plan<Any>& plan, const typename Any::Args& args, const Context& context,
                  Memory workspace) {
    if (has_output(args)) plan.launch(args, {context.stream, workspace, context.threads});
  }

  std::unique_ptr<Plan<Helper>> helper_;
  std::unique_ptr<Plan<Op>> rest_;
  LayOut<Op, Helper> lay_out_;
  Order order_;
};

template <class Op, class Helper, LayOut<Op, Helper> kLayOut, Order kOrder = Order::helper_first>
std::unique_ptr<Plan<Op>> join(HelperPlan helper, std::unique_ptr<Plan<Op>> rest) {
  return std::make_unique<Sequence<Op, Helper>>(std::get<std::unique_ptr<Plan<Helper>>>(std::move(helper)),
                                                std::move(rest), kLayOut, kOrder);
}

// A tensor of `view`'s type and shape, dense but for the ends of its rows.
TensorView take_like(TensorView view, Workspace& workspace) {
  const int element = size_of(view.dtype);
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.sizes[axis];
    if (axis == view.rank - 1) stride = round_up(stride, kRowAlignment / element);
  }
  view.memory = workspace.take(stride * element);
  return view;
}

Calls<Linear, Quantize> quantize_input(const LinearArgs& args, Workspace& workspace) {
  const Format format = quantized_input(args);
  MatrixView codes = MatrixView::dense(format, args.input.rows, args.input.columns);
  codes.data = take_like(codes.data, workspace);
  codes.scales.memory = workspace.take(codes.scales.extent_bytes());
  LinearArgs rest = args;
  rest.input = codes;
  rest.input_format.reset();
  return {{.input = args.input.data, .out = codes, .scale_rule = default_scale_rule(format)}, rest};
}

Calls<Linear, Transform> turn_input(const LinearArgs& args, Workspace& workspace) {
  LinearArgs rest = args;
  TensorView& turned = rest.input.data;
  turned.dtype = turned_type(turned.dtype);
  turned = take_like(turned, workspace);
  rest.weight.format->hadamard = 0;
  if (rest.up) rest.up->format->hadamard = 0;
  return {{args.input.data, rest.input, {.hadamard = input_turn(args)}}, rest};
}

Calls<Linear, Transform> gate_output(const LinearArgs& args, Workspace& workspace) {
  const auto product = [&](const MatrixView& weight, const std::optional<TensorView>& bias) {
    return LinearArgs{.input = args.input,
                      .weight = weight,
                      .out = take_like(args.out, workspace),
                      .bias = bias,
                      .accumulate = args.accumulate};
  };
  const LinearArgs gate = product(args.weight, args.bias);
  const LinearArgs up = product(*args.up, args.up_bias);
  const MatrixView out{.rows = args.out.sizes[0], .columns = args.out.sizes[1], .data = args.out};
  return {{gate.out, out, {args.epilogue, up.out}}, gate, up};
}

Calls<Transform, Quantize> quantize_output(const TransformArgs& args, Workspace& workspace) {
  TransformArgs rest = args;
  rest.out = {.rows = args.out.rows, .columns = args.out.columns, .data = take_like(args.input, workspace)};
  return {{.input = rest.out.data, .out = args.out, .scale_rule = default_scale_rule(*args.out.format)},
          rest};
}

template <TensorView AttentionArgs::*kTensor, Rotation AttentionArgs::*kRotation>
Calls<Attention, Rotate> rotate(const AttentionArgs& args, Workspace& workspace) {
  AttentionArgs rest = args;
  rest.*kTensor = take_like(args.*kTensor, workspace);
  rest.*kRotation = {};
  return {{args.*kTensor, rest.*kTensor, args.*kRotation}, rest};
}

QuantizeProblem quantizing(int64_t rows, int64_t columns, DType dtype, const Format& format, int alignment) {
  return {rows, columns, dtype, format, default_scale_rule(format), false, alignment};
}

}  // namespace

std::optional<Split<Linear>> split(const LinearProblem& problem) {
  const auto& p = problem;
  LinearProblem rest = unturned(p);
  if (p.input_format) {
    rest.input = {p.input_format->data_dtype(), rest.input_format, Layout::plain, kRowAlignment};
    rest.input_format.reset();
    return {{quantizing(p.m, p.k, p.input.dtype, quantized_input(p), p.input.alignment), rest, "quantize+",
             "", join<Linear, Quantize, quantize_input>}};
  }
  if (const int hadamard = input_turn(p)) {
    rest.input = {turned_type(p.input.dtype), {}, Layout::plain, kRowAlignment};
    return {{TransformProblem{p.m, p.k, p.input.dtype, {}, {.hadamard = hadamard}, p.input.alignment}, rest,
             "turn+", "", join<Linear, Transform, turn_input>}};
  }
  if (!p.gated) return {};
  rest.epilogue = Epilogue::none;
  rest.gated = false;
  rest.out_alignment = kRowAlignment;
  return {{TransformProblem{p.m, p.n, p.out, {}, {p.epilogue, true}, p.out_alignment}, rest, "", "+gate",
           join<Linear, Transform, gate_output, Order::helper_last>, 2}};
}

std::optional<Split<Attention>> split(const AttentionProblem& problem) {
  using A = AttentionArgs;
  const auto& p = problem;
  AttentionProblem rest = p;
  if (!p.query_rotation.empty()) {
    rest.query_rotation = {};
    return {{RotateProblem{p.batch, p.heads, p.queries, p.dim, p.dtype, p.query_rotation, p.alignment}, rest,
             "rotate+", "", join<Attention, Rotate, rotate<&A::query, &A::query_rotation>>}};
  }
  if (p.key_rotation.empty()) return {};
  rest.key_rotation = {};
  return {{RotateProblem{p.batch, p.kv_heads, p.keys, p.dim, p.dtype, p.key_rotation, p.alignment}, rest,
           "rotate+", "", join<Attention, Rotate, rotate<&A::key, &A::key_rotation>>}};
}

std::optional<Split<Transform>> split(const TransformProblem& problem) {
  const auto& p = problem;
  if (!p.format) return {};
  TransformProblem rest = p;
  rest.format.reset();
  return {{quantizing(p.rows, p.columns, p.dtype, *p.format, std::max(p.alignment, size_of(p.dtype))), rest,
           "", "+quantize", join<Transform, Quantize, quantize_output, Order::helper_last>}};
}

}  // namespace nb
