// Small valid calls on the CPU, which tests then bend.
#pragma once

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <narrowbit/narrowbit.hpp>
#include <numeric>
#include <string>
#include <vector>

namespace nb::test {

// Describes a buffer of its own, with every field open to change.
struct Slot {
  Slot(const std::vector<int64_t>& sizes, float fill = 0, DLDataType type = narrowbit::kF32)
      : values(4096, fill) {
    raw = {.data = values.data(), .device = narrowbit::kCpu, .dtype = type, .shape = shape.data()};
    reshape(sizes);
  }
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;

  void reshape(const std::vector<int64_t>& sizes, const std::vector<int64_t>& steps = {}) {
    std::ranges::copy(sizes, shape.begin());
    std::ranges::copy(steps, strides.begin());
    raw.ndim = static_cast<int32_t>(sizes.size());
    raw.strides = steps.empty() ? nullptr : strides.data();
  }
  std::vector<float> first(int64_t count) const { return {values.begin(), values.begin() + count}; }

  std::vector<float> values;
  std::array<int64_t, 8> shape{};
  std::array<int64_t, 8> strides{};
  DLTensor raw{.device = narrowbit::kCpu};
};

struct Call {
  alignas(256) std::array<uint8_t, 1 << 18> workspace{};
  nb_call_info info{};
  nb_context context{.size = sizeof context,
                     .workspace = workspace.data(),
                     .workspace_bytes = workspace.size(),
                     .threads = 1};
};

// [2, 8] of ones times a [4, 8] weight of twos, plus a bias of 1: every output is 17.
struct LinearCall : Call {
  LinearCall() { std::fill_n(static_cast<int8_t*>(codes.raw.data), 4096, 4); }
  nb_status run() const { return nb_linear(&args, &context); }
  nb_status query(size_t* bytes) const { return nb_linear_workspace(&args, &context, bytes); }
  std::vector<Slot*> slots() const { return all; }

  Slot x{{2, 8}, 1};
  Slot codes{{4, 8}, 0, narrowbit::kI8};
  Slot scales{{4, 1}, 0.5};
  Slot bias{{4}, 1};
  Slot out{{2, 4}, -1};
  std::vector<Slot*> all{&x, &codes, &scales, &bias, &out};
  nb_matrix input{.size = sizeof input, .data = &x.raw};
  nb_matrix weight{.size = sizeof weight,
                   .data = &codes.raw,
                   .scales = &scales.raw,
                   .format = "int8_row",
                   .rows = 4,
                   .columns = 8};
  nb_linear_args args{
      .size = sizeof args, .input = &input, .weight = &weight, .out = &out.raw, .bias = &bias.raw};
};

// The same through relu, times a product with a weight of -4 and a bias of 3, which is -29.
struct GatedCall : LinearCall {
  GatedCall() {
    std::fill_n(static_cast<int8_t*>(up_codes.raw.data), 4096, -4);
    all.insert(all.end(), {&up_codes, &up_scales, &up_bias});
    args.epilogue = "relu";
    args.up = &up;
    args.up_bias = &up_bias.raw;
  }

  Slot up_codes{{4, 8}, 0, narrowbit::kI8};
  Slot up_scales{{4, 1}, 1};
  Slot up_bias{{4}, 3};
  nb_matrix up{.size = sizeof up,
               .data = &up_codes.raw,
               .scales = &up_scales.raw,
               .format = "int8_row",
               .rows = 4,
               .columns = 8};
};

// Four rows of (1, 7), with a scale of 1 for the first two and of 2 for the others, and a shift of 1.
struct TransformCall : Call {
  TransformCall() {
    for (int row = 0; row < 4; ++row) x.values[2 * row + 1] = 7;
    std::fill_n(scale.values.begin(), 2, 1);
  }
  nb_status run() const { return nb_transform(&args, &context); }
  nb_status query(size_t* bytes) const { return nb_transform_workspace(&args, &context, bytes); }
  std::vector<Slot*> slots() { return {&x, &y, &scale, &shift}; }

  Slot x{{4, 2}, 1};
  Slot y{{4, 2}};
  Slot scale{{2, 2}, 2};
  Slot shift{{2}, 1};
  nb_matrix out{.size = sizeof out, .data = &y.raw};
  nb_transform_args args{.size = sizeof args,
                         .input = &x.raw,
                         .out = &out,
                         .norm = "layer",
                         .scale = &scale.raw,
                         .shift = &shift.raw};
};

// One token whose heads are (1, 2, 3, 4) and zeros. The weight undoes the norm, and the turn is a quarter.
struct RotateCall : Call {
  RotateCall() { std::iota(x.values.begin(), x.values.begin() + 4, 1.0F); }
  nb_status run() const { return nb_rotate(&args, &context); }
  nb_status query(size_t* bytes) const { return nb_rotate_workspace(&args, &context, bytes); }
  std::vector<Slot*> slots() { return {&x, &out, &weight, &cos, &sin}; }

  Slot x{{1, 2, 1, 4}};
  Slot out{{1, 2, 1, 4}};
  Slot weight{{4}, std::sqrt(7.5F)};
  Slot cos{{4}, 0};
  Slot sin{{4}, 1};
  nb_rotation rotation{.size = sizeof rotation, .norm_weight = &weight.raw, .cos = &cos.raw, .sin = &sin.raw};
  nb_rotate_args args{.size = sizeof args, .input = &x.raw, .out = &out.raw, .rotation = &rotation};
};

// Two heads of two zero queries over five keys with V[j] = j: a row is the mean index of what it sees.
struct AttentionCall : Call {
  AttentionCall() {
    for (size_t index = 0; index < value.values.size(); ++index)
      value.values[index] = static_cast<float>(index % 5);
  }
  nb_status run() const { return nb_attention(&args, &context); }
  nb_status query(size_t* bytes) const { return nb_attention_workspace(&args, &context, bytes); }
  std::vector<Slot*> slots() const { return used; }

  Slot q{{1, 2, 2, 4}};
  Slot key{{1, 2, 5, 4}, 1};
  Slot value{{1, 2, 5, 1}};
  Slot out{{1, 2, 2, 1}, -1};
  Slot lse{{1, 2, 2}};
  Slot mask{{5}};
  std::vector<Slot*> used{&q, &key, &value, &out, &lse, &mask};
  nb_attention_args args{.size = sizeof args,
                         .query = &q.raw,
                         .key = &key.raw,
                         .value = &value.raw,
                         .out = &out.raw,
                         .lse = &lse.raw,
                         .mask = &mask.raw};
};

struct QuantizeCall : Call {
  nb_status run() const { return nb_quantize(&args, &context); }
  nb_status query(size_t* bytes) const { return nb_quantize_workspace(&args, &context, bytes); }
  std::vector<Slot*> slots() { return {&x, &codes, &scales}; }

  Slot x{{2, 8}, 254};
  Slot codes{{2, 8}, 0, narrowbit::kI8};
  Slot scales{{2, 1}};
  nb_matrix out{.size = sizeof out,
                .data = &codes.raw,
                .scales = &scales.raw,
                .format = "int8_row",
                .rows = 2,
                .columns = 8};
  nb_quantize_args args{.size = sizeof args, .input = &x.raw, .out = &out};
};

// A weight of four bits with offsets, turned, under a norm and beside a branch of rank 2.
struct BranchCall : LinearCall {
  BranchCall() {
    x.reshape({2, 32});
    codes.reshape({4, 16});
    codes.raw.dtype = narrowbit::kU8;
    weight.format = "uint4_group:32+h32";
    weight.columns = 32;
    weight.offsets = &offsets.raw;
    all.insert(all.end(), {&offsets, &down, &up, &gain});
    args.branch_down = &down.raw;
    args.branch_up = &up.raw;
    args.norm = "rms";
    args.norm_scale = &gain.raw;
  }

  Slot offsets{{4, 1}};
  Slot down{{2, 32}};
  Slot up{{4, 2}};
  Slot gain{{2, 32}};
};

// Three tokens, each for one of two ungated experts whose matrices are 8 x 8.
struct ExpertsCall : Call {
  nb_status run() const { return nb_experts(&args, &context); }
  nb_status query(size_t* bytes) const { return nb_experts_workspace(&args, &context, bytes); }
  std::vector<Slot*> slots() { return {&x, &codes, &scales, &tensor_scale, &indices, &weights, &bias, &out}; }

  Slot x{{3, 8}};
  Slot codes{{16, 4}, 0, narrowbit::kU8};
  Slot scales{{16, 1}, 0, narrowbit::kE4M3};
  Slot tensor_scale{{16, 1}};
  Slot indices{{3, 1}, 0, narrowbit::kI32};
  Slot weights{{3, 1}};
  Slot bias{{2, 8}};
  Slot out{{3, 8}};
  nb_matrix stack{.size = sizeof stack,
                  .data = &codes.raw,
                  .scales = &scales.raw,
                  .format = "nvfp4",
                  .rows = 16,
                  .columns = 8,
                  .tensor_scale = &tensor_scale.raw};
  nb_experts_args args{.size = sizeof args,
                       .input = &x.raw,
                       .gate_up = &stack,
                       .down = &stack,
                       .indices = &indices.raw,
                       .weights = &weights.raw,
                       .out = &out.raw,
                       .down_bias = &bias.raw,
                       .activation = "ungated_relu"};
};

// One token of two heads, into caches of two pages.
struct AppendCall : Call {
  nb_status run() const { return nb_append(&args, &context); }
  nb_status query(size_t* bytes) const { return nb_append_workspace(&args, &context, bytes); }
  std::vector<Slot*> slots() { return {&token, &keys, &values, &places, &query_out}; }

  Slot token{{1, 2, 1, 4}};
  Slot keys{{2, 2, 16, 4}};
  Slot values{{2, 2, 16, 4}};
  Slot places{{1, 1}, 0, narrowbit::kI32};
  Slot query_out{{1, 2, 1, 4}};
  nb_append_args args{.size = sizeof args,
                      .key = &token.raw,
                      .value = &token.raw,
                      .key_cache = &keys.raw,
                      .value_cache = &values.raw,
                      .slots = &places.raw,
                      .query = &token.raw,
                      .query_out = &query_out.raw};
};

// The attention call with its queries packed, over one page.
struct PagedCall : AttentionCall {
  PagedCall() {
    key.reshape({1, 2, 16, 4});
    value.reshape({1, 2, 16, 1});
    args.mask = nullptr;
    args.cu_seqlens_q = &bounds.raw;
    args.block_table = &table.raw;
    args.kv_lengths = &lengths.raw;
    used = {&q, &key, &value, &out, &bounds, &table, &lengths};
  }

  Slot bounds{{2}, 0, narrowbit::kI32};
  Slot table{{1, 1}, 0, narrowbit::kI32};
  Slot lengths{{1}, 0, narrowbit::kI32};
};

// The attention call over one page, to which it appends.
struct StepCall : PagedCall {
  StepCall() {
    args.cu_seqlens_q = nullptr;
    args.new_key = &new_key.raw;
    args.new_value = &new_value.raw;
    used = {&q, &key, &value, &out, &table, &lengths, &new_key, &new_value};
  }

  Slot new_key{{1, 2, q.raw.shape[2], 4}};
  Slot new_value{{1, 2, q.raw.shape[2], 1}};
};

inline auto close_to(const std::vector<float>& values) {
  return testing::Pointwise(testing::FloatNear(1e-5), values);
}

template <class SomeCall>
struct Refusal {
  void (*bend)(SomeCall&);
  const char* message;
  nb_status status = NB_INVALID_VALUE;
};

template <class SomeCall>
void expect_refusals(std::initializer_list<Refusal<SomeCall>> refusals) {
  for (const auto& [bend, message, status] : refusals) {
    SomeCall call;
    bend(call);
    EXPECT_EQ(call.run(), status) << message;
    EXPECT_THAT(nb_error_message(), testing::HasSubstr(message));
  }
}

}  // namespace nb::test
