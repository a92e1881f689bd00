#include <limits>

#include "cpu/support.hpp"

namespace nb::cpu_test {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr std::pair<Recipe, double> kBudgets[] = {
    {Recipe::exact, 1e-6}, {Recipe::int8, 0.042}, {Recipe::fp8, 0.06}, {Recipe::mxfp8, 0.06}};

class CpuAttention : public CpuTest {
 protected:
  // Two batch entries, four heads on two KV heads.
  AttentionArgs call(int64_t queries, int64_t keys, int64_t dim, int64_t value_dim) {
    return {.query = normal(DType::f32, {2, 4, queries, dim}),
            .key = normal(DType::f32, {2, 2, keys, dim}),
            .value = normal(DType::f32, {2, 2, keys, value_dim}),
            .out = tensor(DType::f32, {2, 4, queries, value_dim}),
            .lse = tensor(DType::f32, {2, 4, queries}),
            .scale = 1 / std::sqrt(static_cast<float>(dim))};
  }

  // One head of many keys, on which a recipe's error has settled.
  AttentionArgs long_call() {
    return {.query = normal(DType::f32, {1, 1, 256, 128}),
            .key = normal(DType::f32, {1, 1, 2048, 128}),
            .value = normal(DType::f32, {1, 1, 2048, 128}),
            .out = tensor(DType::f32, {1, 1, 256, 128}),
            .lse = tensor(DType::f32, {1, 1, 256}),
            .scale = 1 / std::sqrt(128.0F)};
  }

  static void expect_within(AttentionArgs args, std::span<const std::pair<Recipe, double>> budgets) {
    const auto expected = reference::attention(args, reference::all_rows(args.lse->elements()));
    for (const auto& budget : budgets) {
      SCOPED_TRACE(name(budget.first));
      args.recipe = budget.first;
      on_every_kernel<Attention>(args, [&] {
        EXPECT_LE(relative_error(args.out, expected.out), budget.second);
        EXPECT_LE(relative_error(*args.lse, expected.lse), budget.second);
        poison(args.out);
        poison(*args.lse);
      });
    }
  }

  static void change(const TensorView& tensor, const std::function<float(int64_t, float)>& change) {
    fill(tensor, [&](int64_t i) { return change(i, load(tensor, i)); });
  }
};

TEST_F(CpuAttention, SparseErrorIsUsedAndKept) {
  constexpr int64_t kQueries = 4100;
  constexpr int64_t kKeys = 4131;
  AttentionArgs args{.query = tensor(DType::f32, {1, 1, kQueries, 2}),
                     .key = tensor(DType::f32, {1, 1, kKeys, 2}),
                     .value = tensor(DType::f32, {1, 1, kKeys, 2}),
                     .out = tensor(DType::f32, {1, 1, kQueries, 2}),
                     .sparse_error = 0.05F};
  // Tokens lie on a circle, and each attends to its neighbours there.
  for (const TensorView& tokens : {args.query, args.key, args.value})
    fill(tokens, [](int64_t i) { return 8 * (i % 2 == 0 ? std::cos(i) : std::sin(i - 1)); });
  constexpr int64_t kRows = 100;
  const auto expected = reference::attention(args, reference::all_rows(kRows));
  on_every_kernel<Attention>(args, [&] {
    EXPECT_LT(relative_error(args.out, expected.out), args.sparse_error);
    EXPECT_GT(relative_error(args.out, expected.out), 1e-5);
    poison(args.out);
  });
}

TEST_F(CpuAttention, EveryRecipeTakesEveryArgumentAtOnce) {
  for (const DType mask_type : {DType::boolean, DType::f32}) {
    AttentionArgs args = call(141, 203, 40, 23);
    args.mask = tensor(mask_type, {2, 4, 141, 203});
    fill(*args.mask, [&](int64_t) { return mask_type == DType::f32 ? normal() : normal() > -1; });
    args.kv_lengths = tensor(DType::i32, {2});
    fill(*args.kv_lengths, [](int64_t i) { return i == 0 ? 203 : 100; });
    args.sinks = normal(DType::f32, {4});
    args.softcap = 5;
    args.visibility = {.align = CausalAlign::bottom_right, .left = 110, .right = 3};
    expect_within(args, kBudgets);
  }
}

TEST_F(CpuAttention, RowsThatSeeNoKeyGiveZeroAndMinusInfinity) {
  AttentionArgs args = call(130, 100, 64, 64);
  args.visibility = {.causal = true, .align = CausalAlign::bottom_right};
  expect_within(args, kBudgets);
  expect_within(call(3, 0, 64, 64), kBudgets);
}

TEST_F(CpuAttention, PaddingStaysOutOfEveryStatistic) {
  const auto padded_with = [&](float padding) {
    AttentionArgs args = call(20, 128, 64, 64);
    for (const TensorView& tensor : {args.key, args.value}) {
      change(tensor, [&](int64_t i, float value) { return i / 64 % 128 < 48 ? value : padding; });
    }
    return args;
  };
  AttentionArgs by_length = padded_with(kNan);
  by_length.kv_lengths = tensor(DType::i32, {2});
  fill(*by_length.kv_lengths, [](int64_t i) { return i == 0 ? 1 : 48; });
  expect_within(by_length, kBudgets);

  AttentionArgs by_mask = padded_with(1e9);
  TensorView mask = tensor(DType::boolean, {1, 1, 1, 128});
  fill(mask, [](int64_t key) { return key < 48; });
  mask.sizes = {2, 4, 20, 128};
  mask.strides = {0, 0, 0, 1};
  by_mask.mask = mask;
  expect_within(by_mask, kBudgets);
}

TEST_F(CpuAttention, RecipesMeetTheirBudgetsOnNormalInputs) { expect_within(long_call(), kBudgets); }

TEST_F(CpuAttention, RecipesMeetTheirBudgetsWithOutliersAndAnOffset) {
  const AttentionArgs args = long_call();
  for (const TensorView& tensor : {args.query, args.key, args.value}) {
    change(tensor, [&](int64_t, float value) { return random_() % 1000 == 0 ? 10 * value : value; });
  }
  const TensorView signs = normal(DType::f32, {128});
  change(args.key, [&](int64_t i, float value) { return value + std::copysign(4, load(signs, i % 128)); });
  const std::pair<Recipe, double> budgets[] = {
      {Recipe::int8, 0.05}, {Recipe::fp8, 0.13}, {Recipe::mxfp8, 0.13}};
  expect_within(args, budgets);
}

TEST_F(CpuAttention, Int8SurvivesAFewWideKeyChannels) {
  const AttentionArgs args = long_call();
  change(args.key, [](int64_t i, float value) { return i % 32 == 0 ? value * 30 : value; });
  change(args.query, [](int64_t i, float value) { return i % 32 == 0 ? value / 30 : value; });
  const std::pair<Recipe, double> budgets[] = {{Recipe::int8, 0.042}};
  expect_within(args, budgets);
}

TEST_F(CpuAttention, MergeIgnoresWhatAnEmptyPartHolds) {
  MergeArgs args{.out = tensor(DType::f32, {1, 2, 3, 300}), .lse = tensor(DType::f32, {1, 2, 3})};
  for (int part = 0; part < 3; ++part) {
    args.outputs.push_back(normal(DType::f32, {1, 2, 3, 300}));
    args.lses.push_back(normal(DType::f32, {1, 2, 3}));
    for (const int row : {part, 5}) {
      store(args.lses.back(), row, -std::numeric_limits<float>::infinity());
      store(args.outputs.back(), row * 300, kNan);
    }
  }
  const auto expected = reference::merge(args, reference::all_rows(6));
  on_every_kernel<Merge>(args, [&] {
    EXPECT_LE(relative_error(args.out, expected.out), 1e-6);
    EXPECT_LE(relative_error(args.lse, expected.lse), 1e-6);
  });
}

}  // namespace
}  // namespace nb::cpu_test
