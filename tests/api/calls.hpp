// Small valid calls on the CPU, which tests then bend.
#pragma once

#include <gmock/gmock.h>

#include <array>
#include <narrowbit/narrowbit.hpp>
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
  std::vector<Slot*> slots() { return {&x, &codes, &scales, &bias, &out}; }

  Slot x{{2, 8}, 1};
  Slot codes{{4, 8}, 0, narrowbit::kI8};
  Slot scales{{4, 1}, 0.5};
  Slot bias{{4}, 1};
  Slot out{{2, 4}, -1};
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
