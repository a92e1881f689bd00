#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "api/calls.hpp"

namespace nb::test {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();

TEST(CAttention, MasksBroadcastFromTheLastAxis) {
  AttentionCall call;
  std::fill_n(call.mask.values.begin(), 2, -kInf);
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.out.first(4), close_to({3, 3, 3, 3}));
  call.mask.reshape({2, 1, 5});
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.out.first(4), close_to({3, 3, 2, 2}));
  call.mask.reshape({2, 5}, {1, 2});
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.out.first(4), close_to({2.5, 2.5, 2.5, 2.5}));
}

TEST(CAttention, TheDefaultScaleIsOneOverTheRootOfDim) {
  AttentionCall call;
  std::ranges::fill(call.q.values, 1);
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_NEAR(call.lse.values[0], 2 + std::log(5), 1e-5);
}

TEST(CAttention, AWindowWiderThanTheKeysIsOpenAndAutoIsExactOnTheCpu) {
  AttentionCall call;
  const int64_t window[] = {std::numeric_limits<int64_t>::max(), 1};
  call.args.mask = nullptr;
  call.args.window = window;
  call.args.recipe = "auto";
  call.context.info = &call.info;
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.out.first(2), close_to({0.5, 1}));
  EXPECT_STREQ(call.info.problem,
               "attention heads=2 queries=2 keys=5 dim=4 value_dim=1 dtype=f32 right=1 lse=1 alignment=4");
}

TEST(CAttention, NoKeysGiveZeroAndMergeWithoutNan) {
  AttentionCall call;
  call.args.mask = nullptr;
  call.key.reshape({1, 2, 0, 4});
  call.value.reshape({1, 2, 0, 1});
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  const DLTensor outputs[] = {call.out.raw, call.out.raw};
  const DLTensor lses[] = {call.lse.raw, call.lse.raw};
  const Slot out({1, 2, 2, 1}, -1);
  const Slot lse({1, 2, 2});
  narrowbit::Context context(narrowbit::host_memory);
  context.merge({.outputs = outputs, .lses = lses, .parts = 2, .out = &out.raw, .lse = &lse.raw});
  EXPECT_THAT(out.first(4), testing::Each(0));
  EXPECT_THAT(lse.first(4), testing::Each(-kInf));
  EXPECT_THROW(context.merge({.outputs = outputs, .lses = lses, .parts = -1}), narrowbit::Error);
}

TEST(CAttention, RefusalsNameTheArgument) {
  using C = AttentionCall;
  static const float kNumbers[] = {NAN, 0, -1};
  static const int64_t kWindow[] = {-2, 0};
  expect_refusals<C>({
      {[](C& c) { c.key.raw.dtype = narrowbit::kF16; }, "key has type f16; expected f32", NB_INVALID_TYPE},
      {[](C& c) { c.q.reshape({2, 2, 4}); }, "query has shape [2, 2, 4]; expected 4 dimensions"},
      {[](C& c) { c.q.reshape({1, 1, 2, 2, 4}); }, "query has shape [1, 1, 2, 2, 4]"},
      {[](C& c) { c.q.reshape({1, 4, 2, 4}); },
       "key has 2 heads and query has 4; expected equal counts, or enable_gqa"},
      {[](C& c) { c.value.reshape({1, 2, 4, 1}); }, "value has shape [1, 2, 4, 1]; expected [1, 2, 5, 1]"},
      {[](C& c) { c.mask.reshape({3, 5}); }, "attn_mask has shape [3, 5]"},
      {[](C& c) { c.mask.raw.dtype = narrowbit::kI32; }, "attn_mask has type i32", NB_INVALID_TYPE},
      {[](C& c) { c.args.kv_lengths = &c.mask.raw; }, "kv_lengths has type f32; expected i32",
       NB_INVALID_TYPE},
      {[](C& c) { c.args.sinks = &c.mask.raw; }, "sinks has shape [5]; expected [2]"},
      {[](C& c) { c.lse.reshape({1, 2, 2}, {8, 4, 1}); }, "expected a contiguous tensor"},
      {[](C& c) { c.lse.raw.data = c.out.raw.data; }, "lse overlaps out"},
      {[](C& c) { c.out.reshape({1, 2, 2, 1}, {4, 0, 1, 1}); }, "expected elements that do not overlap"},
      {[](C& c) { c.args.scale = &kNumbers[0]; }, "scale is nan"},
      {[](C& c) { c.args.softcap = &kNumbers[1]; }, "softcap is 0"},
      {[](C& c) { c.args.softcap = &kNumbers[2]; }, "softcap is -1"},
      {[](C& c) { c.args.window = kWindow; }, "window's left side is -2"},
      {[](C& c) { c.args.recipe = "int4"; }, "is \"int4\"; expected one of exact, int8"},
  });
}

TEST(CAttention, AppendingRotatesTheQueries) {
  AppendCall call;
  std::iota(call.token.values.begin(), call.token.values.end(), 1.0F);
  const Slot cos({4});
  const Slot sin({4}, 1);
  const nb_rotation turn{.size = sizeof turn, .cos = &cos.raw, .sin = &sin.raw, .pairing = "halves"};
  call.args.query_rotation = &turn;
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.query_out.first(8), testing::ElementsAre(-3, -4, 1, 2, -7, -8, 5, 6));
}

TEST(CAttention, NewTokensAreWrittenAndThenSeen) {
  StepCall call;
  const int32_t length = 3;
  std::memcpy(call.lengths.raw.data, &length, sizeof length);
  std::ranges::fill(call.value.values, 0);
  std::ranges::fill(call.new_value.values, 3);
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.value.first(4), close_to({0, 3, 3, 0}));
  EXPECT_THAT(call.out.first(4), close_to({2, 2, 2, 2}));
}

// It has the most results of any call, and a workspace for its queries.
TEST(CAttention, NewTokensGoIntoAnE4m3CacheWithTheirScales) {
  StepCall call;
  const int32_t length = 2;
  std::memcpy(call.lengths.raw.data, &length, sizeof length);
  std::ranges::fill(call.new_value.values, 3);
  call.key.raw.dtype = call.value.raw.dtype = narrowbit::kE4M3;
  EXPECT_EQ(call.run(), NB_INVALID_VALUE);
  EXPECT_THAT(nb_error_message(), testing::HasSubstr("new_key needs key_scales and value_scales"));
  const Slot key_scales({1, 2, 16});
  const Slot value_scales({1, 2, 16});
  const Slot weight({4}, 1);
  const nb_rotation norm{.size = sizeof norm, .norm_weight = &weight.raw};
  call.args.key_scales = &key_scales.raw;
  call.args.value_scales = &value_scales.raw;
  call.args.query_rotation = &norm;
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(value_scales.first(3), close_to({3.0F / 448, 3.0F / 448, 0}));
  EXPECT_THAT(call.out.first(4), close_to({3, 3, 3, 3}));
}

TEST(CAttention, NewTokensNeedTheirPartsAndPages) {
  using C = StepCall;
  expect_refusals<C>({
      {[](C& c) { c.args.new_value = nullptr; }, "new_value"},
      {[](C& c) { c.new_key.reshape({1, 2, 1, 4}); },
       "new_key has shape [1, 2, 1, 4]; expected [1, 2, 2, 4]"},
      {[](C& c) { c.args.block_table = nullptr; }, "new_key needs pages"},
      {[](C& c) { c.args.cu_seqlens_q = &c.bounds.raw; }, "queries that are not packed"},
      {[](C& c) { c.new_key.raw.data = c.key.raw.data; }, "overlaps"},
  });
}

}  // namespace
}  // namespace nb::test
