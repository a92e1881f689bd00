#include <gmock/gmock.h>

#include <limits>

#include "core/error.hpp"
#include "vulkan/support.hpp"

namespace nb::vulkan_test {
namespace {

using testing::Each;
using testing::FloatNear;

constexpr int kDim = 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

class VulkanAttention : public VulkanTest {
 protected:
  AttentionArgs call(int64_t batch, int64_t queries, int64_t keys, int64_t dim = kDim,
                     int64_t value_dim = kDim) {
    return {.query = normal(DType::f16, {batch, 1, queries, dim}),
            .key = normal(DType::f16, {batch, 1, keys, dim}),
            .value = normal(DType::f16, {batch, 1, keys, value_dim}),
            .out = tensor(DType::f16, {batch, 1, queries, value_dim}),
            .lse = tensor(DType::f32, {batch, 1, queries})};
  }

  static void set(const TensorView& tensor, float value) {
    fill(tensor, [=](int64_t) { return value; });
  }

  TensorView lengths(int first, int second) {
    const TensorView view = tensor(DType::i32, {2});
    fill(view, [=](int64_t i) { return i == 0 ? first : second; });
    return view;
  }

  static void expect_all(const AttentionArgs& args, float value, std::string_view suffix = "") {
    on_every_kernel<Attention>(
        args, [&] { EXPECT_THAT(values_of(args.out), Each(FloatNear(value, 1e-3))); }, suffix);
  }

  static void expect_reference(const AttentionArgs& args, std::string_view suffix = "") {
    const auto expected = reference::attention(args, reference::all_rows(args.lse->elements()));
    on_every_kernel<Attention>(
        args,
        [&] {
          EXPECT_LT(relative_error(args.out, expected.out), 6e-4);
          EXPECT_LT(relative_error(*args.lse, expected.lse), 1e-5);
        },
        suffix);
  }
};

TEST_F(VulkanAttention, CacheBeyondItsLengthMayHoldNan) {
  AttentionArgs args = call(2, 1, 128);
  args.kv_lengths = lengths(1, 48);
  for (const TensorView& cache : {args.key, args.value}) {
    fill(cache,
         [&](int64_t i) { return i / kDim % 128 < (i < 128 * kDim ? 1 : 48) ? normal() : std::nanf(""); });
  }
  expect_reference(args);
  for (int i = 0; i < kDim; ++i) EXPECT_EQ(load(args.out, i), load(args.value, i));
}

TEST_F(VulkanAttention, NoKeysGiveZeroAndMergeWithoutNan) {
  AttentionArgs args = call(2, 1, 8);
  args.kv_lengths = lengths(8, 0);
  const auto expect_empty = [](const TensorView& out, const TensorView& lse) {
    for (int i = kDim; i < 2 * kDim; ++i) EXPECT_EQ(load(out, i), 0);
    EXPECT_EQ(load(lse, 1), -kInfinity);
  };
  on_every_kernel<Attention>(args, [&] { expect_empty(args.out, *args.lse); });
  const AttentionArgs joint = call(2, 1, 0);
  on_every_kernel<Merge>({{args.out, args.out}, {*args.lse, *args.lse}, joint.out, *joint.lse}, [&] {
    expect_empty(joint.out, *joint.lse);
    EXPECT_EQ(bytes_of(joint.out), bytes_of(args.out));
  });
}

TEST_F(VulkanAttention, CausalAlignments) {
  AttentionArgs args = call(1, 2, 5);
  set(args.query, 0);
  fill(args.value, [](int64_t i) { return i / kDim; });
  for (const auto& [align, first] :
       {std::pair{CausalAlign::top_left, 0.F}, {CausalAlign::bottom_right, 1.5F}}) {
    args.visibility = {.causal = true, .align = align};
    on_every_kernel<Attention>(args, [&, expected = first] {
      EXPECT_EQ(load(args.out, 0), expected);
      EXPECT_EQ(load(args.out, kDim), expected + 0.5);
    });
  }
}

TEST_F(VulkanAttention, SumsKeepGrowingOverManyKeys) {
  const AttentionArgs args = call(1, 1, 131072);
  set(args.query, 0);
  set(args.value, 1);
  expect_all(args, 1);
}

TEST_F(VulkanAttention, PaddedKeysTakeNoWeight) {
  for (const int keys : {129, 192, 333}) {
    const AttentionArgs args = call(1, 3, keys);
    set(args.query, 2.5);
    set(args.key, -2.5);
    set(args.value, 1);
    expect_all(args, 1);
  }
}

TEST_F(VulkanAttention, OffsetKeysKeepTheOffsetInTheLse) {
  const AttentionArgs args = call(1, 20, 100);
  fill(args.key, [&](int64_t i) { return normal() + 8 * (i % kDim); });
  expect_reference(args);
}

TEST_F(VulkanAttention, LogitsThatKeepRisingAtAnyScale) {
  AttentionArgs args = call(1, 20, 400);
  for (int row = 0; row < 20; ++row) store(args.query, int64_t{row} * kDim, row - 10);
  for (int key = 0; key < 400; ++key) store(args.key, int64_t{key} * kDim, key / 8.0);
  for (const float scale : {0.25F, 1.F, 0.F, -0.25F}) {
    args.scale = scale;
    expect_reference(args);
  }
}

TEST_F(VulkanAttention, ValuesNarrowerThanKeys) {
  const AttentionArgs args = call(1, 5, 40, 192, 128);
  set(args.value, 1);
  expect_all(args, 1);
}

TEST_F(VulkanAttention, HugeEqualLogitsShareTheWeight) {
  AttentionArgs args = call(1, 3, 200);
  args.scale = 0.3;
  set(args.query, 60000);
  set(args.key, 60000);
  fill(args.value, [](int64_t i) { return i / kDim % 2; });
  expect_all(args, 0.5);
}

TEST_F(VulkanAttention, SoftcapBoundsTheLogits) {
  AttentionArgs args = call(1, 1, 2);
  args.softcap = 50;
  set(args.query, 1);
  fill(args.key, [](int64_t i) { return (i < kDim ? 100.F : 200.F) / kDim; });
  fill(args.value, [](int64_t i) { return i / kDim; });
  expect_all(args, 0.854);
}

TEST_F(VulkanAttention, SoftcapFarAboveTheLogitsKeepsThem) {
  AttentionArgs args = call(1, 3, 40);
  for (const float softcap : {100.F, 1e6F, 1e30F}) {
    args.softcap = softcap;
    expect_reference(args);
  }
}

TEST_F(VulkanAttention, SplitKeysCountTheSinkOnce) {
  AttentionArgs args = call(1, 2, 1000);
  args.scale = 0.25;
  args.sinks = constant(DType::f32, {1}, 6);
  expect_reference(args, "-split");
}

// Spreads one head's tokens `stride` elements apart on the device, and attends to itself.
class VulkanStrides : public VulkanAttention, public testing::WithParamInterface<int64_t> {};

TEST_P(VulkanStrides, ChangeNoBit) {
  constexpr int kTokens = 513;
  AttentionArgs dense = call(1, kTokens, kTokens);
  dense.key = dense.value = dense.query;
  std::vector<std::vector<std::byte>> expected;
  on_every_kernel<Attention>(dense, [&] { expected.push_back(bytes_of(dense.out)); });

  AttentionArgs spread{.query = dense.query, .out = dense.out};
  spread.query.strides[2] = GetParam();
  Buffer tokens;
  try {
    tokens = runtime().allocate(device(), spread.query.extent_bytes());
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  const Buffer out = runtime().allocate(device(), dense.out.extent_bytes());
  spread.out.memory = {out.get()};
  spread.query.memory = {tokens.get()};
  spread.key = spread.value = spread.query;
  for (int token = 0; token < kTokens; ++token) {
    runtime().upload(device(), spread.query.memory + token * spread.query.pitch(2),
                     std::span(dense.query.data() + token * 2 * kDim, 2 * kDim));
  }
  size_t index = 0;
  for_each_kernel<Attention>(spread, [&](const Kernel<Attention>& kernel, const Config& config) {
    std::vector<std::byte> found(dense.out.extent_bytes());
    runtime().upload(device(), spread.out.memory, found);
    launch(spread, kernel, config);
    runtime().download(device(), found, spread.out.memory);
    EXPECT_TRUE(found == expected[index++]);
  });
}

INSTANTIATE_TEST_SUITE_P(Tokens, VulkanStrides, testing::Values(2 * kDim, 1 << 21, 1 << 23));

}  // namespace
}  // namespace nb::vulkan_test
