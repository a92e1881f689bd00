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
  std::vector<Slot*> slots() { return {&q, &key, &value, &out, &lse, &mask}; }

  Slot q{{1, 2, 2, 4}};
  Slot key{{1, 2, 5, 4}, 1};
  Slot value{{1, 2, 5, 1}};
  Slot out{{1, 2, 2, 1}, -1};
  Slot lse{{1, 2, 2}};
  Slot mask{{5}};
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
