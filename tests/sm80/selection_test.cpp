// What the kernels for any card take, and how they cut it up, on described devices.
#include <gmock/gmock.h>

#include "backends/cuda/sm80/linear_tiling.hpp"
#include "core/backend.hpp"
#include "core/problem.hpp"

namespace nb::gpu::sm80 {
namespace {

using testing::HasSubstr;
using testing::Optional;
using testing::StartsWith;

Device card(int architecture, int processors, int shared_kib) {
  return {.kind = DeviceKind::cuda,
          .architecture = architecture,
          .processors = processors,
          .shared_memory = shared_kib * 1024};
}

// A100, RTX 3060, RTX 4090, H100 and RTX 5090.
std::vector<Device> cards() {
  return {card(80, 108, 163), card(86, 28, 99), card(89, 128, 99), card(90, 132, 227), card(120, 170, 99)};
}

template <class Op>
const Kernel<Op>& kernel(std::string_view name) {
  for (const Kernel<Op>* found : cuda_backend().kernels<Op>()) {
    if (found->name == name) return *found;
  }
  throw std::logic_error("no such kernel");
}

Operand operand(std::string_view label) {
  if (label == "bf16" || label == "f16") return {label == "f16" ? DType::f16 : DType::bf16};
  const Format format = parse_format("format", label);
  return {format.data_dtype(), format};
}

std::vector<std::pair<Operand, Operand>> all_pairs() {
  std::vector<std::pair<Operand, Operand>> pairs;
  for (const char* input : {"bf16", "f16"}) {
    for (const Format& format : all_formats()) pairs.emplace_back(operand(input), operand(name(format)));
    for (const char* weight : {"int4_group:32", "int8_group:32"})
      pairs.emplace_back(operand(input), operand(weight));
  }
  for (const auto& [input, weight] : {std::pair{"fp8_row", "fp8_row"},
                                      {"fp8_row", "fp8_tensor"},
                                      {"fp8_tensor", "fp8_row"},
                                      {"fp8_tensor", "fp8_tensor"},
                                      {"fp8_group", "fp8_block"},
                                      {"mxfp8", "mxfp8"},
                                      {"mxfp4", "mxfp4"},
                                      {"mxfp8", "mxfp4"},
                                      {"fp8_row", "mxfp4"},
                                      {"int8_row", "int8_row"}}) {
    pairs.emplace_back(operand(input), operand(weight));
  }
  return pairs;
}

void expect_fit(const LinearProblem& problem, const Device& device) {
  SCOPED_TRACE(to_text(problem) + " on sm_" + std::to_string(device.architecture));
  const Kernel<Linear>& linear = kernel<Linear>("sm80_linear");
  ASSERT_EQ(linear.refusal(problem, device), std::nullopt);
  const std::vector<Config> configs = linear.configs(problem, device);
  ASSERT_FALSE(configs.empty());
  for (const Config& config : {configs.front(), configs.back()}) {
    const LinearTiling tiling = linear_tiling(problem, device, config.name);
    EXPECT_LT(tiling.shared_bytes(problem), device.shared_memory);
    EXPECT_GE(32 * tiling.warps, std::max(tiling.rows, tiling.tokens));  // a thread loads each one's scale
    EXPECT_GT(config.seconds, 0);
  }
  EXPECT_LT(configs.front().seconds, 1);
}

TEST(Sm80Linear, HasATilingThatFitsForEveryPairSizeAndCard) {
  constexpr std::array<std::array<int64_t, 3>, 6> kSizes{
      {{1, 1, 0}, {1, 4096, 4096}, {16, 2736, 2880}, {7, 5, 3}, {40, 1280, 8192}, {4608, 3072, 3072}}};
  for (const Device& device : cards()) {
    for (const auto& [input, weight] : all_pairs()) {
      for (const auto& [m, n, k] : kSizes)
        expect_fit({.m = m, .n = n, .k = k, .input = input, .weight = weight}, device);
    }
  }
}

TEST(Sm80Linear, KeepsIntegerSumsWithinAnInt32) {
  for (const int64_t k : {131072, 1 << 20, 1 << 24}) {
    const LinearProblem problem{
        .m = 8192, .n = 8192, .k = k, .input = operand("int8_row"), .weight = operand("int8_row")};
    const std::vector<Config> configs = linear_configs(problem, cards()[0]);
    ASSERT_FALSE(configs.empty());
    for (const Config& config : configs) {
      const LinearTiling tiling = linear_tiling(problem, cards()[0], config.name);
      EXPECT_TRUE(tiling.tokens == 32 || k / tiling.splits * 128 * 128 < int64_t{1} << 31) << config.name;
    }
  }
}

TEST(Sm80Linear, GivesAGraphicsCardWideTilesFor16BitInputs) {
  for (const char* weight : {"int4_group", "mxfp4", "int8_row", "fp8_block"}) {
    const LinearProblem problem{
        .m = 4608, .n = 3072, .k = 3072, .input = operand("bf16"), .weight = operand(weight)};
    EXPECT_THAT(linear_configs(problem, card(89, 128, 99)).front().name, StartsWith("staged_64x")) << weight;
  }
}

TEST(Sm80Linear, StreamsOnlyWhatThatKernelReadsCorrectly) {
  const auto streams = [](const char* input, const char* weight, int64_t m, int64_t k, int alignment = 16) {
    LinearProblem problem{.m = m, .n = 4096, .k = k, .input = operand(input), .weight = operand(weight)};
    problem.weight.alignment = alignment;
    return std::ranges::any_of(linear_configs(problem, card(90, 132, 227)),
                               [](const Config& config) { return config.name.starts_with("stream"); });
  };
  EXPECT_TRUE(streams("bf16", "mxfp4", 16, 2880));
  EXPECT_TRUE(streams("f16", "int8_group:64", 1, 4096));
  EXPECT_TRUE(streams("bf16", "uint4_group:64+bf16", 1, 4096));
  EXPECT_TRUE(streams("f16", "nvfp4", 16, 4096));
  EXPECT_FALSE(streams("bf16", "mxfp4", 17, 4096));
  EXPECT_FALSE(streams("bf16", "int8_row", 1, 4112));
  EXPECT_FALSE(streams("bf16", "int8_row", 1, 4096, 8));
  EXPECT_FALSE(streams("f16", "mxfp4", 1, 4096));           // f16 lacks the scales' range
  EXPECT_FALSE(streams("bf16", "int4_group:64", 1, 4096));  // two scales in a step
  EXPECT_FALSE(streams("fp8_group", "fp8_block", 1, 4096));
}

TEST(Sm80Linear, NamesWhatItRefuses) {
  const Kernel<Linear>& linear = kernel<Linear>("sm80_linear");
  const LinearProblem problem{
      .m = 1, .n = 8, .k = 128, .input = operand("int8_group"), .weight = operand("int4_row")};
  EXPECT_THAT(linear.refusal(problem, card(80, 108, 163)), Optional(HasSubstr("int8_group by int4_row")));
  EXPECT_THAT(linear.refusal(problem, card(75, 40, 64)),
              Optional(StartsWith("needs compute capability 8.0")));
}

TEST(Sm80Attention, TakesEveryOptionAndHeadSizeOnEveryCard) {
  for (const Recipe recipe : {Recipe::exact, Recipe::int8}) {
    const bool exact = recipe == Recipe::exact;
    const Kernel<Attention>& attention =
        kernel<Attention>(exact ? "sm80_attention_exact" : "sm80_attention_int8");
    const int64_t largest = exact ? 256 : 128;
    for (const Device& device : cards()) {
      AttentionProblem problem{.heads = 8,
                               .kv_heads = 2,
                               .recipe = recipe,
                               .visibility = {.causal = true, .left = 5},
                               .mask = DType::f32,
                               .kv_lengths = true,
                               .sinks = true,
                               .softcap = exact,
                               .lse = true,
                               .alignment = 2};
      for (const int64_t queries : {1, 8, 4096}) {
        for (const int64_t dim : {int64_t{1}, int64_t{80}, largest}) {
          problem.queries = queries;
          problem.keys = queries - 1;
          problem.dim = dim;
          problem.value_dim = 40;
          ASSERT_EQ(attention.refusal(problem, device), std::nullopt);
          EXPECT_FALSE(attention.configs(problem, device).empty()) << to_text(problem);
        }
      }
      problem.value_dim = largest + 8;
      EXPECT_THAT(attention.refusal(problem, device), Optional(HasSubstr(std::to_string(largest))));
    }
  }
}

TEST(Sm80Attention, DecodingPacksAGroupsQueriesIntoOneSmallTile) {
  const AttentionProblem problem{
      .heads = 32, .kv_heads = 8, .queries = 4, .keys = 32768, .dim = 128, .value_dim = 128};
  for (const Device& device : cards()) {
    EXPECT_EQ(kernel<Attention>("sm80_attention_exact").configs(problem, device).front().tile[0], 16);
  }
}

}  // namespace
}  // namespace nb::gpu::sm80
