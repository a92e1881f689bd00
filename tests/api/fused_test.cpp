// Gated products, transforms and rotations, on values whose results are known.
#include <cmath>
#include <span>

#include "api/calls.hpp"

namespace nb::test {
namespace {

using testing::Each;
using testing::HasSubstr;

TEST(CGated, MultipliesTheActivatedProductByTheOther) {
  GatedCall call;
  call.context.info = &call.info;
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.out.first(8), Each(17 * -29));
  EXPECT_THAT(call.info.problem, HasSubstr("gated=1"));
  std::swap(call.args.weight, call.args.up);
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.out.first(8), Each(0));
}

TEST(CGated, RefusalsNameTheArgument) {
  using C = GatedCall;
  expect_refusals<C>({
      {[](C& c) { c.args.up_bias = nullptr; }, "up_bias is absent"},
      {[](C& c) { c.args.up = nullptr; }, "up_bias is given"},
      {[](C& c) { c.up_bias.reshape({5}); }, "up_bias has shape [5]; expected [4]"},
      {[](C& c) { c.up.format = "int8_group"; }, "up differs from weight in its format"},
      {[](C& c) { c.args.residual = &c.out.raw; }, "a gated product takes no residual"},
      {[](C& c) { c.up_scales.raw.data = c.out.raw.data; }, "out overlaps up"},
      {[](C& c) {
         c.up.rows = 3;
         c.up_codes.reshape({3, 8});
         c.up_scales.reshape({3, 1});
       },
       "up has shape [3, 8]; expected weight's, [4, 8]"},
  });
}

TEST(CTransform, NormalizesAndModulatesEachEntry) {
  TransformCall call;
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.y.first(8), close_to({-1, 3, -1, 3, -2, 4, -2, 4}));
  call.args.norm = "rms";
  call.args.scale = call.args.shift = nullptr;
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.y.first(2), close_to({0.2, 1.4}));
}

TEST(CTransform, QuantizesAnActivation) {
  QuantizeCall call;
  const nb_transform_args args{.size = sizeof args,
                               .input = &call.x.raw,
                               .out = &call.out,
                               .activation = "relu",
                               .multiplier = &call.x.raw};
  call.x.values[0] = -1000;
  ASSERT_EQ(nb_transform(&args, &call.context), NB_OK) << nb_error_message();
  EXPECT_THAT(call.scales.first(2), Each(254 * 2));
  EXPECT_THAT(std::span(static_cast<const int8_t*>(call.codes.raw.data), 2), testing::ElementsAre(0, 127));
}

TEST(CTransform, RefusalsNameTheArgument) {
  using C = TransformCall;
  static constexpr float kNegative = -1;
  expect_refusals<C>({
      {[](C& c) { c.scale.reshape({3, 2}); }, "scale has 3 rows; expected a divisor of input's 4"},
      {[](C& c) { c.shift.reshape({3}); }, "shift has shape [1, 3]; expected [1, 2]"},
      {[](C& c) { c.args.weight = &c.scale.raw; }, "weight has shape [2, 2]; expected [2]"},
      {[](C& c) { c.args.activation = "silu"; }, "expected only one of the two kinds"},
      {[](C& c) { c.args.norm = "batch"; }, "norm is \"batch\""},
      {[](C& c) { c.args.epsilon = &kNegative; }, "epsilon is -1"},
      {[](C& c) { c.y.raw.dtype = narrowbit::kF16; }, "out has type f16", NB_INVALID_TYPE},
      {[](C& c) { c.y.raw.data = c.x.raw.data; }, "out overlaps input"},
  });
}

TEST(CRotate, TurnsEitherPairingAfterTheNorm) {
  RotateCall call;
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.out.first(4), close_to({-2, 1, -4, 3}));
  call.rotation.pairing = "halves";
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.out.first(4), close_to({-3, -4, 1, 2}));
}

TEST(CRotate, AWeightAsWideAsATokenNormalizesAcrossHeads) {
  RotateCall call;
  call.rotation.cos = call.rotation.sin = nullptr;
  call.weight.reshape({8});
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  const float ratio = std::sqrt(2.0F);
  EXPECT_THAT(call.out.first(8), close_to({ratio, 2 * ratio, 3 * ratio, 4 * ratio, 0, 0, 0, 0}));
}

TEST(CRotate, RefusalsNameTheArgument) {
  using C = RotateCall;
  expect_refusals<C>({
      {[](C& c) { c.rotation.sin = nullptr; }, "rotation has only one of cos and sin"},
      {[](C& c) { c.weight.reshape({5}); }, "norm_weight has shape [5]"},
      {[](C& c) { c.cos.reshape({2, 4}); }, "cos has shape [2, 4]; expected [1, 1, 4]"},
      {[](C& c) { c.rotation.pairing = "thirds"; }, "pairing is \"thirds\""},
      {[](C& c) { c.args.rotation = nullptr; }, "rotation is NULL"},
      {[](C& c) { c.out.raw.data = c.x.raw.data; }, "out overlaps input"},
  });
}

TEST(CRotate, AttentionRotatesItsOperands) {
  AttentionCall call;
  const Slot twos({4}, 2);
  const nb_rotation rotation{.size = sizeof rotation, .norm_weight = &twos.raw};
  std::ranges::fill(call.q.values, 30);
  call.args.query_rotation = call.args.key_rotation = &rotation;
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_NEAR(call.lse.values[0], 8 + std::log(5), 1e-4);
}

TEST(CDefaults, TheCpuTakesIntegers) {
  const Slot input({1});
  nb_layer_defaults defaults{};
  ASSERT_EQ(nb_default_layer(&input.raw, nullptr, nullptr, &defaults), NB_OK) << nb_error_message();
  EXPECT_STREQ(defaults.weight_format, "int8_row");
  EXPECT_STREQ(defaults.input_format, "int8_group");
  ASSERT_EQ(nb_default_layer(&input.raw, "fp8_row", nullptr, &defaults), NB_OK) << nb_error_message();
  EXPECT_EQ(defaults.input_format, nullptr);
  EXPECT_EQ(nb_default_layer(&input.raw, "int3", nullptr, &defaults), NB_INVALID_VALUE);
}

}  // namespace
}  // namespace nb::test
