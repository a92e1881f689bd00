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

MatrixView take_codes(const Format& format, const MatrixView& like, Workspace& workspace) {
  MatrixView codes = MatrixView::dense(format, like.rows, like.columns);
  codes.data = take_like(codes.data, workspace);
  for_each_part(codes, [&](std::string_view, TensorView& part) {
    if (&part != &codes.data) part.memory = workspace.take(part.extent_bytes());
  });
  return codes;
}

// Replaces a float matrix by codes in the workspace, and gives the call that writes them.
QuantizeArgs replace_by_codes(MatrixView& matrix, const Format& format, Workspace& workspace) {
  const TensorView floats = matrix.data;
  matrix = take_codes(format, matrix, workspace);
  return {.input = floats, .out = matrix, .scale_rule = default_scale_rule(format)};
}

Calls<Linear, Transform> transform_input(const LinearArgs& args, Workspace& workspace) {
  LinearArgs rest = args;
  if (args.input_format) {
    rest.input = take_codes(quantized_input(args), args.input, workspace);
  } else {
    rest.input.data = take_like(args.input.data, workspace);
  }
  rest.input_format.reset();
  rest.prologue = {};
  return {{args.input.data, rest.input, args.prologue}, rest};
}

Calls<Linear, Quantize> quantize_input(const LinearArgs& args, Workspace& workspace) {
  LinearArgs rest = args;
  rest.input_format.reset();
  const QuantizeArgs helper = replace_by_codes(rest.input, quantized_input(args), workspace);
  return {helper, rest};
}

// The most accurate weights that kernels multiply by an input of floats, or of this format.
Format branch_format(const std::optional<Format>& input) {
  FormatId id = FormatId::int8_row;
  if (input && input->scale == ScaleType::e8m0) {
    id = FormatId::mxfp8;
  } else if (input && input->code == CodeType::e4m3) {
    id = input->block_columns == Format::kWhole ? FormatId::fp8_row : FormatId::fp8_block;
  }
  return format_of(id).turned_by(hadamard_of(input));
}

// The type of a branch's first product.
DType low_type(DType input, bool quantized, DType out) {
  if (!quantized) return input;
  return out == DType::f32 ? DType::bf16 : out;
}

// Of `call`, which is arguments or a problem.
template <class Call>
Format down_format(const Call& call) {
  return branch_format(call.input_format ? quantized_input(call) : call.input.format);
}

Calls<Linear, Quantize> round_down(const LinearArgs& args, Workspace& workspace) {
  LinearArgs rest = args;
  const QuantizeArgs helper = replace_by_codes(rest.branch->down, down_format(args), workspace);
  return {helper, rest};
}

Calls<Linear, Transform> transform_down(const LinearArgs& args, Workspace& workspace) {
  const auto [helper, rest, again] = round_down(args, workspace);
  return {{helper.input, helper.out}, rest};
}

Calls<Linear, Linear> multiply_down(const LinearArgs& args, Workspace& workspace) {
  const MatrixView& down = args.branch->down;
  const DType type = low_type(args.input.data.dtype, args.input.format.has_value(), args.out.dtype);
  LinearArgs rest = args;
  rest.branch->low = take_like(TensorView::dense({}, type, {args.input.rows, down.rows}), workspace);
  return {{args.input, down, *rest.branch->low}, rest};
}

Calls<Linear, Quantize> round_up_matrix(const LinearArgs& args, Workspace& workspace) {
  LinearArgs rest = args;
  const QuantizeArgs helper = replace_by_codes(rest.branch->up, branch_format({}), workspace);
  return {helper, rest};
}

Calls<Linear, Linear> multiply_up(const LinearArgs& args, Workspace& /*workspace*/) {
  const TensorView& low = *args.branch->low;
  LinearArgs rest = args;
  rest.branch.reset();
  return {{.input = {.rows = low.sizes[0], .columns = low.sizes[1], .data = low},
           .weight = args.branch->up,
           .out = args.out,
           .residual = args.out},
          rest};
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

// The branch of the first or second weight of a gated call.
std::optional<Branch> half_of_branch(const LinearArgs& args, int half) {
  std::optional<Branch> branch = args.branch;
  if (!branch) return {};
  MatrixView& up = branch->up;
  up.rows = up.data.sizes[0] = args.weight.rows;
  up.data.memory = up.data.memory + half * up.rows * up.data.pitch(0);
  return branch;
}

Calls<Linear, Transform> activate_output(const LinearArgs& args, Workspace& workspace) {
  const auto product = [&](const MatrixView& weight, const std::optional<TensorView>& bias, int half) {
    return LinearArgs{.input = args.input,
                      .weight = weight,
                      .out = take_like(args.out, workspace),
                      .bias = bias,
                      .accumulate = args.accumulate,
                      .branch = half_of_branch(args, half)};
  };
  const LinearArgs gate = product(args.weight, args.bias, 0);
  const MatrixView out{.rows = args.out.sizes[0], .columns = args.out.sizes[1], .data = args.out};
  if (!args.up) return {{gate.out, out, {args.epilogue}}, gate};
  const LinearArgs up = product(*args.up, args.up_bias, 1);
  return {{gate.out, out, {args.epilogue, up.out}}, gate, up};
}

Calls<Transform, Quantize> quantize_output(const TransformArgs& args, Workspace& workspace) {
  TransformArgs rest = args;
  rest.out = {.rows = args.out.rows, .columns = args.out.columns, .data = take_like(args.input, workspace)};
  return {{.input = rest.out.data, .out = args.out, .scale_rule = default_scale_rule(*args.out.format)},
          rest};
}

template <TensorView AttentionArgs::* kTensor, Rotation AttentionArgs::* kRotation>
Calls<Attention, Rotate> rotate(const AttentionArgs& args, Workspace& workspace) {
  AttentionArgs rest = args;
  rest.*kTensor = take_like(args.*kTensor, workspace);
  rest.*kRotation = {};
  return {{args.*kTensor, rest.*kTensor, args.*kRotation}, rest};
}

Calls<Attention, Append> append(const AttentionArgs& args, Workspace& workspace) {
  AppendArgs helper = append_of(args);
  AttentionArgs rest = args;
  rest.new_tokens.reset();
  rest.query_rotation = rest.key_rotation = {};
  if (args.query_rotation.norm_weight || args.query_rotation.cos) {
    rest.query = take_like(args.query, workspace);
    helper.query = {args.query, rest.query, args.query_rotation};
  }
  return {helper, rest};
}

QuantizeProblem quantizing(int64_t rows, int64_t columns, DType dtype, const Format& format, int alignment) {
  return {rows, columns, dtype, format, default_scale_rule(format), false, alignment};
}

Operand codes_in(const Format& format) { return {format.data_dtype(), format, Layout::plain, kRowAlignment}; }

// A quantizer turns in the one order that gives every back end the same bits. A product needs no such
// promise, and CUDA's transform is free to turn on the tensor cores.
bool turns_faster_as_transform(const Operand& floats, int64_t columns, const Format& format,
                               DeviceKind device) {
  constexpr int64_t kWidestRow = 32768;
  return device == DeviceKind::cuda && format.hadamard != 0 && format.id == FormatId::int8_row &&
         floats.dtype != DType::f32 && floats.alignment == kRowAlignment && columns <= kWidestRow;
}

// For a problem with a prologue or an input_format.
Split<Linear> split_input(const LinearProblem& p, DeviceKind device) {
  const auto format = p.input_format ? std::optional(quantized_input(p)) : std::nullopt;
  LinearProblem rest = p;
  rest.input = format ? codes_in(*format) : Operand{p.input.dtype};
  rest.input_format.reset();
  rest.prologue = {};
  if (p.prologue.empty() && !turns_faster_as_transform(p.input, p.k, quantized_input(p), device)) {
    return {quantizing(p.m, p.k, p.input.dtype, quantized_input(p), p.input.alignment), key_of(rest),
            "quantize+", "", join<Linear, Quantize, quantize_input>};
  }
  return {.helper = TransformProblem{p.m, p.k, p.input.dtype, format, p.prologue, p.input.alignment},
          .rest = key_of(rest),
          .prefix = p.prologue.empty() ? "quantize+" : "transform+",
          .join = join<Linear, Transform, transform_input>,
          .follows = format.has_value()};
}

// It comes first of all, so that the input can be drawn into L2 meanwhile.
Split<Linear> split_rounding(const LinearProblem& p, DeviceKind device) {
  const Operand& down = p.branch.down;
  const Format format = down_format(p);
  LinearProblem rest = p;
  rest.branch.down = codes_in(format);
  if (turns_faster_as_transform(down, p.k, format, device)) {
    TransformProblem helper{p.branch.rank, p.k, down.dtype};
    helper.format = format;
    return {helper, rest, "round+", "", join<Linear, Transform, transform_down>};
  }
  return {quantizing(p.branch.rank, p.k, down.dtype, format, down.alignment), rest, "round+", "",
          join<Linear, Quantize, round_down>};
}

Split<Linear> split_down(const LinearProblem& p) {
  const Operand& down = p.branch.down;
  LinearProblem rest = p;
  const DType low = low_type(p.input.dtype, p.input.format.has_value(), p.out);
  rest.branch.low = low;
  rest.branch.down = {};
  return {key_of(LinearProblem{
              .m = p.m, .n = p.branch.rank, .k = p.k, .input = p.input, .weight = down, .out = low}),
          key_of(rest), "down+", "", join<Linear, Linear, multiply_down>};
}

Split<Linear> split_activation(const LinearProblem& p) {
  LinearProblem rest = p;
  rest.epilogue = Epilogue::none;
  rest.gated = false;
  rest.out_alignment = kRowAlignment;
  return {.helper = TransformProblem{p.m, p.n, p.out, {}, {p.epilogue, p.gated}, p.out_alignment},
          .rest = rest,
          .suffix = p.gated ? "+gate" : "+activate",
          .join = join<Linear, Transform, activate_output, Order::helper_last>,
          .runs = p.gated ? 2 : 1,
          .follows = false};
}

Split<Linear> split_up(const LinearProblem& p) {
  const Operand& up = p.branch.up;
  LinearProblem rest = p;
  if (!up.format) {
    rest.branch.up = codes_in(branch_format({}));
    return {.helper = quantizing(p.n, p.branch.rank, up.dtype, branch_format({}), up.alignment),
            .rest = rest,
            .prefix = "round+",
            .join = join<Linear, Quantize, round_up_matrix>,
            .follows = false};
  }
  rest.branch = {};
  const LinearProblem second{.m = p.m,
                             .n = p.n,
                             .k = p.branch.rank,
                             .input = {*p.branch.low, {}, Layout::plain, p.branch.down.alignment},
                             .weight = up,
                             .out = p.out,
                             .out_alignment = p.out_alignment,
                             .residual = true};
  return {second, rest, "", "+up", join<Linear, Linear, multiply_up, Order::helper_last>};
}

Split<Attention> split_new_tokens(const AttentionProblem& p, DeviceKind device) {
  AttentionProblem rest = p;
  rest.appends = rest.unaligned_tokens = false;
  rest.query_rotation = rest.key_rotation = {};
  return {
      .helper = AppendProblem{p.batch, p.query_rotation.empty() ? 0 : p.heads, p.kv_heads, p.queries, p.dim,
                              p.value_dim, p.dtype, p.e4m3_cache, p.query_rotation, p.key_rotation},
      .rest = rest,
      .prefix = "append+",
      .join = join<Attention, Append, append>,
      .follows = device != DeviceKind::cuda || p.queries != 1};
}

}  // namespace

std::optional<Split<Linear>> split(const LinearProblem& problem, DeviceKind device) {
  const auto& p = problem;
  if (p.branch.needs_low() && !p.branch.down.format) return split_rounding(p, device);
  if (p.input_format || !p.prologue.empty()) return split_input(p, device);
  if (p.branch.needs_low()) return split_down(p);
  if (const int hadamard = input_turn(p)) {
    LinearProblem rest = unturned(p);
    rest.input = {turned_type(p.input.dtype), {}, Layout::plain, kRowAlignment};
    return {{TransformProblem{p.m, p.k, p.input.dtype, {}, {.hadamard = hadamard}, p.input.alignment}, rest,
             "turn+", "", join<Linear, Transform, turn_input>}};
  }
  if (p.gated || (p.branch.rank > 0 && p.epilogue != Epilogue::none)) return split_activation(p);
  if (p.branch.rank > 0) return split_up(p);
  return {};
}

std::optional<Split<Attention>> split(const AttentionProblem& problem, DeviceKind device) {
  using A = AttentionArgs;
  const auto& p = problem;
  if (p.appends) return split_new_tokens(p, device);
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

std::optional<Split<Transform>> split(const TransformProblem& problem, DeviceKind /*device*/) {
  const auto& p = problem;
  if (!p.format) return {};
  TransformProblem rest = p;
  rest.format.reset();
  return {{quantizing(p.rows, p.columns, p.dtype, *p.format, std::max(p.alignment, size_of(p.dtype))), rest,
           "", "+quantize", join<Transform, Quantize, quantize_output, Order::helper_last>}};
}

}  // namespace nb
