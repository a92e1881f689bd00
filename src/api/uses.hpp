// Each operation's tensors by name, for the code that treats all alike.
#pragma once

#include <string_view>

#include "core/problem.hpp"

namespace nb::api {

enum class Access : uint8_t {
  read,
  read_or_output,  // read, and may be the very same view as the output
  write,
};

// Each calls `use(name, view, access)` for every tensor of the call.

template <class Use>
void for_each_tensor(std::string_view name, MatrixView& matrix, Access access, const Use& use) {
  for_each_part(matrix, [&](std::string_view, TensorView& part) { use(name, part, access); });
}

template <class Use>
void for_each_tensor(std::string_view name, Rotation& rotation, const Use& use) {
  for (auto* tensor : {&rotation.norm_weight, &rotation.cos, &rotation.sin}) {
    if (*tensor) use(name, **tensor, Access::read);
  }
}

template <class Use>
void for_each_tensor(Prologue& prologue, const Use& use) {
  if (prologue.multiplier) use("multiplier", *prologue.multiplier, Access::read);
  if (prologue.weight) use("the norm's weight", *prologue.weight, Access::read);
  if (prologue.bias) use("the norm's bias", *prologue.bias, Access::read);
  if (prologue.scale) use("scale", *prologue.scale, Access::read);
  if (prologue.shift) use("shift", *prologue.shift, Access::read);
}

template <class Use>
void for_each_tensor(TransformArgs& args, const Use& use) {
  use("input", args.input, Access::read);
  for_each_tensor(args.prologue, use);
  for_each_tensor("out", args.out, Access::write, use);
}

template <class Use>
void for_each_tensor(RotateArgs& args, const Use& use) {
  use("input", args.input, Access::read);
  for_each_tensor("rotation", args.rotation, use);
  use("out", args.out, Access::write);
}

template <class Use>
void for_each_tensor(QuantizeArgs& args, const Use& use) {
  use("input", args.input, Access::read);
  if (args.given_scales) use("scales", *args.given_scales, Access::read);
  for_each_tensor("out", args.out, Access::write, use);
}

template <class Use>
void for_each_tensor(LinearArgs& args, const Use& use) {
  for_each_tensor("input", args.input, Access::read, use);
  for_each_tensor("weight", args.weight, Access::read, use);
  if (args.bias) use("bias", *args.bias, Access::read);
  if (args.up) for_each_tensor("up", *args.up, Access::read, use);
  if (args.up_bias) use("up_bias", *args.up_bias, Access::read);
  for_each_tensor(args.prologue, use);
  if (args.branch) {
    auto& low = args.branch->low;
    use(low ? "branch_low" : "branch_down", low ? *low : args.branch->down.data, Access::read);
    for_each_tensor("branch_up", args.branch->up, Access::read, use);
  }
  if (args.residual) use("residual", *args.residual, Access::read_or_output);
  use("out", args.out, Access::write);
}

template <class Use>
void for_each_tensor(ExpertsArgs& args, const Use& use) {
  use("input", args.input, Access::read);
  for_each_tensor("gate_up", args.gate_up, Access::read, use);
  for_each_tensor("down", args.down, Access::read, use);
  use("indices", args.indices, Access::read);
  use("weights", args.weights, Access::read);
  if (args.gate_up_bias) use("gate_up_bias", *args.gate_up_bias, Access::read);
  if (args.down_bias) use("down_bias", *args.down_bias, Access::read);
  use("out", args.out, Access::write);
}

template <class Use>
void for_each_tensor(AttentionArgs& args, const Use& use) {
  use("query", args.query, Access::read);
  const Access stored = args.new_tokens ? Access::write : Access::read;
  use("key", args.key, stored);
  use("value", args.value, stored);
  if (args.new_tokens) use("new_key", args.new_tokens->key, Access::read);
  if (args.new_tokens) use("new_value", args.new_tokens->value, Access::read);
  for_each_tensor("query_rotation", args.query_rotation, use);
  for_each_tensor("key_rotation", args.key_rotation, use);
  if (args.mask) use("attn_mask", *args.mask, Access::read);
  if (args.kv_lengths) use("kv_lengths", *args.kv_lengths, Access::read);
  if (args.sinks) use("sinks", *args.sinks, Access::read);
  if (args.packed_queries) use("cu_seqlens_q", args.packed_queries->bounds, Access::read);
  if (args.packed_keys) use("cu_seqlens_k", args.packed_keys->bounds, Access::read);
  if (auto& paging = args.paging) {
    use("block_table", paging->table, Access::read);
    if (paging->key_scales) use("key_scales", *paging->key_scales, stored);
    if (paging->value_scales) use("value_scales", *paging->value_scales, stored);
  }
  if (args.block_mask) {
    for (auto& list : args.block_mask->lists) {
      if (list) use("block_mask counts", list->counts, Access::read);
      if (list) use("block_mask indices", list->indices, Access::read);
    }
  }
  use("out", args.out, Access::write);
  if (args.lse) use("lse", *args.lse, Access::write);
}

template <class Use>
void for_each_tensor(AppendArgs& args, const Use& use) {
  const auto part = [&](AppendArgs::Part& own, std::string_view input, std::string_view out,
                        std::string_view scales) {
    use(input, own.input, Access::read);
    for_each_tensor("rotation", own.rotation, use);
    use(out, own.out, Access::write);
    if (own.scales) use(scales, *own.scales, Access::write);
  };
  part(args.key, "key", "key_cache", "key_scales");
  part(args.value, "value", "value_cache", "value_scales");
  if (args.query) part(*args.query, "query", "query_out", "");
  use("slots", args.slots, Access::read);
}

template <class Use>
void for_each_tensor(MergeArgs& args, const Use& use) {
  for (TensorView& output : args.outputs) use("outputs", output, Access::read);
  for (TensorView& lse : args.lses) use("lses", lse, Access::read);
  use("out", args.out, Access::write);
  use("lse", args.lse, Access::write);
}

}  // namespace nb::api
