// The entry points of the operations: each reads its C struct into Args.
#include <algorithm>
#include <cmath>

#include "api/call.hpp"
#include "api/guard.hpp"
#include "core/error.hpp"
#include "core/names.hpp"
#include "core/problem.hpp"
#include "dispatch/recipe.hpp"

namespace nb::api {
namespace {

template <class Enum>
Enum choice_or(std::string_view argument, const char* value, Enum fallback) {
  return value ? parse_name<Enum>(argument, value) : fallback;
}

QuantizeArgs read_args(const nb_quantize_args& given, Descriptors& descriptors,
                       const nb_context& /*context*/) {
  QuantizeArgs args{.input = descriptors.rows("input", given.input),
                    .out = descriptors.matrix("out", given.out),
                    .given_scales = descriptors.optional_tensor("scales", given.scales)};
  if (given.scales && (given.amax_limit || given.scale_rule)) {
    fail(NB_INVALID_VALUE, "quantize: {} has no effect when scales are given",
         given.amax_limit ? "amax_limit" : "scale_rule");
  }
  if (given.amax_limit) args.amax_limit = *given.amax_limit;
  if (const auto& format = args.out.format) {
    args.scale_rule = choice_or("quantize: scale_rule", given.scale_rule, default_scale_rule(*format));
    if (given.scale_rule && format->scale != ScaleType::e8m0) {
      fail(NB_INVALID_VALUE,
           "quantize: scale_rule is {}, but {} has {} scales; only mxfp8 and mxfp4 take a rule",
           name(args.scale_rule), name(*format), name(format->scale_dtype()));
    }
  }
  return args;
}

TransformArgs read_args(const nb_transform_args& given, Descriptors& descriptors,
                        const nb_context& /*context*/) {
  TransformArgs args{descriptors.rows("input", given.input),
                     descriptors.matrix("out", given.out),
                     {.activation = choice_or("transform: activation", given.activation, Epilogue::none),
                      .norm = choice_or("transform: norm", given.norm, Norm::none),
                      .weight = descriptors.optional_tensor("weight", given.weight),
                      .bias = descriptors.optional_tensor("bias", given.bias)}};
  Prologue& prologue = args.prologue;
  if (given.epsilon) prologue.epsilon = *given.epsilon;
  if (given.multiplier) prologue.multiplier = descriptors.rows("multiplier", given.multiplier);
  if (given.scale) prologue.scale = descriptors.rows("scale", given.scale);
  if (given.shift) prologue.shift = descriptors.rows("shift", given.shift);
  return args;
}

Prologue read_norm(const nb_linear_args& given, Descriptors& descriptors) {
  Prologue prologue{.norm = choice_or("linear: norm", given.norm, Norm::none),
                    .weight = descriptors.optional_tensor("norm_weight", given.norm_weight),
                    .bias = descriptors.optional_tensor("norm_bias", given.norm_bias)};
  if (given.norm_scale) prologue.scale = descriptors.rows("norm_scale", given.norm_scale);
  if (given.epsilon) prologue.epsilon = *given.epsilon;
  if (given.epsilon && prologue.norm == Norm::none)
    fail(NB_INVALID_VALUE, "linear: epsilon has no effect without a norm");
  return prologue;
}

Branch read_branch(const nb_linear_args& given, Descriptors& descriptors) {
  const auto floats = [&](std::string_view argument, const DLTensor* tensor) {
    const TensorView data = descriptors.tensor(argument, tensor);
    Expect({Linear::kName, argument}, data).rank(2, "a matrix").floats();
    return MatrixView{.rows = data.sizes[0], .columns = data.sizes[1], .data = data};
  };
  if (!given.branch_low)
    return {floats("branch_down", given.branch_down), floats("branch_up", given.branch_up)};
  if (given.branch_down)
    fail(NB_INVALID_VALUE, "linear: both branch_down and branch_low are given; expected one");
  return {.up = floats("branch_up", given.branch_up),
          .low = descriptors.rows("branch_low", given.branch_low)};
}

LinearArgs read_args(const nb_linear_args& given, Descriptors& descriptors, const nb_context& /*context*/) {
  LinearArgs args{.input = descriptors.matrix("input", given.input),
                  .weight = descriptors.matrix("weight", given.weight, true),
                  .out = descriptors.rows("out", given.out),
                  .bias = descriptors.optional_tensor("bias", given.bias),
                  .epilogue = choice_or("linear: epilogue", given.epilogue, Epilogue::none),
                  .accumulate = choice_or("linear: accumulate", given.accumulate, Accumulate::precise),
                  .up_bias = descriptors.optional_tensor("up_bias", given.up_bias)};
  if (given.up) args.up = descriptors.matrix("up", given.up, true);
  args.prologue = read_norm(given, descriptors);
  if (given.branch_down || given.branch_low || given.branch_up) args.branch = read_branch(given, descriptors);
  if (given.residual) args.residual = descriptors.rows("residual", given.residual);
  if (given.input_format) {
    const Format format = parse_format("linear: input_format", given.input_format);
    const auto& codes = args.input.format;
    if (!codes || (format != *codes && format != codes->turned_by(0))) args.input_format = format;
  }
  return args;
}

ExpertsArgs read_args(const nb_experts_args& given, Descriptors& descriptors, const nb_context& /*context*/) {
  ExpertsArgs args{.input = descriptors.rows("input", given.input),
                   .gate_up = descriptors.matrix("gate_up", given.gate_up),
                   .down = descriptors.matrix("down", given.down),
                   .indices = descriptors.rows("indices", given.indices),
                   .weights = descriptors.rows("weights", given.weights),
                   .out = descriptors.rows("out", given.out),
                   .gate_up_bias = descriptors.optional_tensor("gate_up_bias", given.gate_up_bias),
                   .down_bias = descriptors.optional_tensor("down_bias", given.down_bias),
                   .activation = choice_or("experts: activation", given.activation, Activation::silu)};
  if (given.input_format) args.input_format = parse_format("experts: input_format", given.input_format);
  if (args.activation == Activation::clamped) args.limit = kClampedLimit;
  if (given.limit) args.limit = *given.limit;
  return args;
}

// A tensor of the wrong shape is returned as it is, for validation to report.
TensorView broadcast(const TensorView& tensor, std::initializer_list<int64_t> sizes) {
  TensorView full{tensor.memory, tensor.dtype, static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, full.sizes.begin());
  if (tensor.rank > full.rank) return tensor;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int target = axis + full.rank - tensor.rank;
    if (tensor.sizes[axis] == 1) continue;
    if (tensor.sizes[axis] != full.sizes[target]) return tensor;
    full.strides[target] = tensor.strides[axis];
  }
  return full;
}

Rotation read_rotation(std::string_view argument, const nb_rotation* pointer, const TensorView& input,
                       Descriptors& descriptors) {
  const nb_rotation given = read_struct({descriptors.op(), argument}, pointer);
  Rotation rotation{.norm_weight = descriptors.optional_tensor("norm_weight", given.norm_weight),
                    .pairing = choice_or("rotation: pairing", given.pairing, Pairing::interleaved)};
  if (given.epsilon) rotation.epsilon = *given.epsilon;
  const auto shape = {input.sizes[0], input.sizes[2], input.sizes[3]};
  if (given.cos) rotation.cos = broadcast(descriptors.tensor("cos", given.cos), shape);
  if (given.sin) rotation.sin = broadcast(descriptors.tensor("sin", given.sin), shape);
  return rotation;
}

RotateArgs read_args(const nb_rotate_args& given, Descriptors& descriptors, const nb_context& /*context*/) {
  RotateArgs args{descriptors.tensor("input", given.input), descriptors.tensor("out", given.out)};
  args.rotation = read_rotation("rotation", given.rotation, args.input, descriptors);
  return args;
}

// Settings that hide nothing are dropped, so that the plainest kernel can run.
Visibility read_visibility(const nb_attention_args& given, const AttentionArgs& args) {
  Visibility visibility{
      .causal = given.is_causal != 0,
      .align = choice_or("attention: causal_align", given.causal_align, CausalAlign::top_left)};
  if (given.window) {
    const int64_t reach = std::max(args.query.sizes[2], args.key_room());
    const auto side = [&](int64_t width) { return width >= reach ? Visibility::kOpen : width; };
    visibility.left = side(given.window[0]);
    visibility.right = side(given.window[1]);
  }
  if (!visibility.by_position()) visibility.align = CausalAlign::top_left;
  return visibility;
}

void choose_recipe(AttentionArgs& args, const Descriptors& descriptors, const nb_context& context) {
  const AttentionProblem problem = describe(args);
  if (descriptors.device_kind() != DeviceKind::cuda || !has_output(args)) return;
  // A mask that differs between heads is no padding, which is all that the 8-bit kernel could gain on.
  if (args.mask && problem.heads > 1 && args.mask->strides[1] != 0) return;
  const Target target = find_target(Attention::kName, descriptors, context);
  const AttentionProblem chosen = with_auto_recipe(problem, *target.device, *target.backend);
  args.recipe = chosen.recipe;
  args.audited = chosen.audited;
}

void read_views(const nb_attention_args& given, Descriptors& descriptors, AttentionArgs& args) {
  const auto packing = [&](std::string_view argument, const DLTensor* bounds, int64_t longest) {
    return Packing{descriptors.tensor(argument, bounds), longest == 0 ? TensorView::kMaxSize : longest};
  };
  if (given.cu_seqlens_q)
    args.packed_queries = packing("cu_seqlens_q", given.cu_seqlens_q, given.max_seqlen_q);
  if (given.cu_seqlens_k) args.packed_keys = packing("cu_seqlens_k", given.cu_seqlens_k, given.max_seqlen_k);
  if (given.block_table || given.key_scales || given.value_scales) {
    const auto scales = [&](std::string_view argument, const DLTensor* tensor) -> std::optional<TensorView> {
      if (!tensor) return {};
      const auto& sizes = args.key.sizes;
      return broadcast(descriptors.tensor(argument, tensor), {sizes[0], sizes[1], sizes[2]});
    };
    args.paging = {descriptors.tensor("block_table", given.block_table),
                   scales("key_scales", given.key_scales), scales("value_scales", given.value_scales)};
  }
  if (!given.block_mask) return;
  const nb_block_mask mask = read_struct({descriptors.op(), "block_mask"}, given.block_mask);
  args.block_mask = {{}, mask.query_block, mask.key_block};
  for (size_t list = 0; list < args.block_mask->lists.size(); ++list) {
    if (list > 0 && !mask.counts[list] && !mask.indices[list]) continue;
    const TensorView counts = descriptors.tensor("block_mask counts", mask.counts[list]);
    const TensorView indices = descriptors.tensor("block_mask indices", mask.indices[list]);
    const auto& sizes = args.query.sizes;
    args.block_mask->lists[list] = {
        broadcast(counts, {sizes[0], sizes[1], counts.sizes[2]}),
        broadcast(indices, {sizes[0], sizes[1], indices.sizes[2], indices.sizes[3]})};
  }
}

AttentionArgs read_args(const nb_attention_args& given, Descriptors& descriptors, const nb_context& context) {
  AttentionArgs args{.query = descriptors.tensor("query", given.query),
                     .key = descriptors.tensor("key", given.key),
                     .value = descriptors.tensor("value", given.value),
                     .out = descriptors.tensor("out", given.out),
                     .lse = descriptors.optional_tensor("lse", given.lse),
                     .kv_lengths = descriptors.optional_tensor("kv_lengths", given.kv_lengths),
                     .sinks = descriptors.optional_tensor("sinks", given.sinks)};
  if (given.mask) {
    const auto& sizes = args.query.sizes;
    args.mask = broadcast(descriptors.tensor("attn_mask", given.mask),
                          {sizes[0], sizes[1], sizes[2], args.key.sizes[2]});
  }
  if (given.query_rotation)
    args.query_rotation = read_rotation("query_rotation", given.query_rotation, args.query, descriptors);
  if (given.new_key || given.new_value)
    args.new_tokens = {descriptors.tensor("new_key", given.new_key),
                       descriptors.tensor("new_value", given.new_value)};
  const TensorView& rotated = args.new_tokens ? args.new_tokens->key : args.key;
  if (given.key_rotation)
    args.key_rotation = read_rotation("key_rotation", given.key_rotation, rotated, descriptors);
  read_views(given, descriptors, args);
  const auto dim = static_cast<double>(std::max<int64_t>(args.query.sizes[3], 1));
  args.scale = given.scale ? *given.scale : static_cast<float>(1 / std::sqrt(dim));
  if (given.softcap) args.softcap = *given.softcap;
  if (given.softcap && args.softcap == 0)
    fail(NB_INVALID_VALUE, "attention: softcap is 0; expected a positive number");
  args.visibility = read_visibility(given, args);
  if (given.sparse_error && !(*given.sparse_error >= 0 && *given.sparse_error < 1))
    fail(NB_INVALID_VALUE, "attention: sparse_error is {}; expected at least 0, and less than 1",
         *given.sparse_error);
  if (given.sparse_error) args.sparse_error = *given.sparse_error;
  // A call that must run dense is then tuned and fused as any other.
  if (descriptors.device_kind() == DeviceKind::cuda && !may_be_sparse(args, DeviceKind::cuda))
    args.sparse_error = 0;

  const int64_t heads = args.query.sizes[1];
  const int64_t kv_heads = args.key.sizes[1];
  if (!given.enable_gqa && args.query.rank == 4 && args.key.rank == 4 && kv_heads != heads && kv_heads != 1) {
    fail(NB_INVALID_VALUE,
         "attention: key has {} heads and query has {}; expected equal counts, or enable_gqa", kv_heads,
         heads);
  }
  if (given.recipe && std::string_view(given.recipe) == "auto") {
    choose_recipe(args, descriptors, context);
  } else {
    args.recipe = choice_or("attention: recipe, if not auto,", given.recipe, Recipe::exact);
  }
  return args;
}

AppendArgs read_args(const nb_append_args& given, Descriptors& descriptors, const nb_context& /*context*/) {
  AppendArgs args{.key = {.input = descriptors.tensor("key", given.key),
                          .out = descriptors.tensor("key_cache", given.key_cache),
                          .scales = descriptors.optional_tensor("key_scales", given.key_scales)},
                  .value = {.input = descriptors.tensor("value", given.value),
                            .out = descriptors.tensor("value_cache", given.value_cache),
                            .scales = descriptors.optional_tensor("value_scales", given.value_scales)},
                  .slots = descriptors.tensor("slots", given.slots)};
  if (given.key_rotation)
    args.key.rotation = read_rotation("key_rotation", given.key_rotation, args.key.input, descriptors);
  if (!given.query && !given.query_out && !given.query_rotation) return args;
  args.query = {descriptors.tensor("query", given.query), descriptors.tensor("query_out", given.query_out)};
  if (given.query_rotation)
    args.query->rotation =
        read_rotation("query_rotation", given.query_rotation, args.query->input, descriptors);
  return args;
}

MergeArgs read_args(const nb_merge_args& given, Descriptors& descriptors, const nb_context& /*context*/) {
  expect_parts(given.parts);
  required({Merge::kName, "outputs"}, given.outputs);
  required({Merge::kName, "lses"}, given.lses);
  MergeArgs args;
  for (int part = 0; part < given.parts; ++part) {
    args.outputs.push_back(descriptors.tensor("outputs", given.outputs + part));
    args.lses.push_back(descriptors.tensor("lses", given.lses + part));
  }
  args.out = descriptors.tensor("out", given.out);
  args.lse = descriptors.tensor("lse", given.lse);
  return args;
}

template <class Op, class Struct>
void read_and_call(const Struct* given, const nb_context* given_context, size_t* query) {
  const nb_context context = read_context(Op::kName, given_context);
  Descriptors descriptors(Op::kName);
  typename Op::Args args = read_args(read_struct({Op::kName, "args"}, given), descriptors, context);
  call<Op>(args, descriptors, context, query);
}

template <class Op, class Struct>
nb_status run(const Struct* args, const nb_context* context) {
  return guard([&] { read_and_call<Op>(args, context, nullptr); });
}

template <class Op, class Struct>
nb_status query(const Struct* args, const nb_context* context, size_t* bytes) {
  return guard([&] { read_and_call<Op>(args, context, &required({Op::kName, "bytes"}, bytes)); });
}

}  // namespace
}  // namespace nb::api

using nb::api::query;
using nb::api::run;

nb_status nb_quantize_workspace(const nb_quantize_args* args, const nb_context* context, size_t* bytes) {
  return query<nb::Quantize>(args, context, bytes);
}

nb_status nb_quantize(const nb_quantize_args* args, const nb_context* context) {
  return run<nb::Quantize>(args, context);
}

nb_status nb_linear_workspace(const nb_linear_args* args, const nb_context* context, size_t* bytes) {
  return query<nb::Linear>(args, context, bytes);
}

nb_status nb_linear(const nb_linear_args* args, const nb_context* context) {
  return run<nb::Linear>(args, context);
}

nb_status nb_experts_workspace(const nb_experts_args* args, const nb_context* context, size_t* bytes) {
  return query<nb::Experts>(args, context, bytes);
}

nb_status nb_experts(const nb_experts_args* args, const nb_context* context) {
  return run<nb::Experts>(args, context);
}

nb_status nb_attention_workspace(const nb_attention_args* args, const nb_context* context, size_t* bytes) {
  return query<nb::Attention>(args, context, bytes);
}

nb_status nb_attention(const nb_attention_args* args, const nb_context* context) {
  return run<nb::Attention>(args, context);
}

nb_status nb_append_workspace(const nb_append_args* args, const nb_context* context, size_t* bytes) {
  return query<nb::Append>(args, context, bytes);
}

nb_status nb_append(const nb_append_args* args, const nb_context* context) {
  return run<nb::Append>(args, context);
}

nb_status nb_merge_workspace(const nb_merge_args* args, const nb_context* context, size_t* bytes) {
  return query<nb::Merge>(args, context, bytes);
}

nb_status nb_merge(const nb_merge_args* args, const nb_context* context) {
  return run<nb::Merge>(args, context);
}

nb_status nb_transform_workspace(const nb_transform_args* args, const nb_context* context, size_t* bytes) {
  return query<nb::Transform>(args, context, bytes);
}

nb_status nb_transform(const nb_transform_args* args, const nb_context* context) {
  return run<nb::Transform>(args, context);
}

nb_status nb_rotate_workspace(const nb_rotate_args* args, const nb_context* context, size_t* bytes) {
  return query<nb::Rotate>(args, context, bytes);
}

nb_status nb_rotate(const nb_rotate_args* args, const nb_context* context) {
  return run<nb::Rotate>(args, context);
}
