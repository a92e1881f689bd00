#include "core/codec.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

namespace nb {
namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();

// Checks codes 0..largest against the format's definition, and the rounding between each two.
template <class Encode, class Decode>
void expect_float_format(int mantissa_bits, int bias, int largest, int sign, Encode encode, Decode decode) {
  for (int code = 0; code <= largest; ++code) {
    const int exponent = code >> mantissa_bits;
    const int steps = (code & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
    const float value = std::ldexp(static_cast<float>(steps), std::max(exponent, 1) - bias - mantissa_bits);
    ASSERT_EQ(decode(code), value) << code;
    ASSERT_EQ(bits_of(decode(code | sign)), bits_of(-value)) << code;
    ASSERT_EQ(encode(value), code);
    ASSERT_EQ(encode(-value), code | sign);
    if (code == largest) break;
    const float tie = value + (decode(code + 1) - value) / 2;
    ASSERT_EQ(encode(tie), code + code % 2) << tie;
    ASSERT_EQ(encode(std::nextafter(tie, 0.0F)), code) << tie;
    ASSERT_EQ(encode(std::nextafter(tie, kInf)), code + 1) << tie;
  }
}

TEST(Codec, EveryCodeAndEveryTie) {
  expect_float_format(1, 1, 7, 8, encode_e2m1, decode_e2m1);
  expect_float_format(3, 7, 0x7e, 0x80, encode_e4m3, decode_e4m3);
  expect_float_format(10, 15, 0x7bff, 0x8000, encode_f16, decode_f16);
  expect_float_format(7, 127, 0x7f7f, 0x8000, encode_bf16, decode_bf16);
}

TEST(Codec, CodesSaturateAndFloatsOverflow) {
  for (const CodeType type : {CodeType::e4m3, CodeType::e2m1, CodeType::int8, CodeType::int4}) {
    for (const float value : {1e3F, 3e38F, kInf}) {
      EXPECT_EQ(decode_code(type, encode_code(type, value)), largest_code(type));
      EXPECT_EQ(decode_code(type, encode_code(type, -value)), -largest_code(type));
    }
    EXPECT_EQ(encode_code(type, NAN), encode_code(type, 0));
  }
  EXPECT_EQ(decode_f16(encode_f16(65519)), 65504);
  EXPECT_EQ(decode_f16(encode_f16(-65520)), -kInf);
  EXPECT_TRUE(std::isnan(decode_f16(encode_f16(NAN))));
  EXPECT_TRUE(std::isnan(decode_bf16(encode_bf16(float_from_bits(0x7fffffff)))));
  EXPECT_TRUE(std::isnan(decode_e4m3(0xff)));
}

TEST(Codec, IntegersRoundToEven) {
  for (int halves = -254; halves <= 254; ++halves) {
    const float value = static_cast<float>(halves) / 2;
    ASSERT_EQ(encode_integer(value, 127), std::nearbyint(value));
  }
  EXPECT_EQ(encode_code(CodeType::int4, -2), 6);
  EXPECT_EQ(decode_code(CodeType::int8, 0x80), -128);
}

TEST(Codec, ScaleRules) {
  const auto bytes = [](CodeType type, float amax) {
    return std::array<int, 3>{e8m0_scale(type, ScaleRule::floor, amax, kInf),
                              e8m0_scale(type, ScaleRule::even, amax, kInf),
                              e8m0_scale(type, ScaleRule::ceil, amax, kInf)};
  };
  EXPECT_EQ(bytes(CodeType::e2m1, 5.5F), (std::array{127, 127, 127}));
  EXPECT_EQ(bytes(CodeType::e2m1, 6), (std::array{127, 127, 127}));
  EXPECT_EQ(bytes(CodeType::e2m1, 6.5F), (std::array{127, 127, 128}));
  EXPECT_EQ(bytes(CodeType::e2m1, 7), (std::array{127, 128, 128}));
  EXPECT_EQ(bytes(CodeType::e4m3, 448), (std::array{127, 127, 127}));
  EXPECT_EQ(bytes(CodeType::e4m3, 495), (std::array{127, 127, 128}));
  EXPECT_EQ(bytes(CodeType::e4m3, 496), (std::array{127, 128, 128}));
  EXPECT_EQ(bytes(CodeType::e4m3, 0), (std::array{0, 0, 0}));
  EXPECT_EQ(bytes(CodeType::e2m1, kInf), (std::array{255, 255, 255}));
  EXPECT_EQ(e8m0_scale(CodeType::e2m1, ScaleRule::even, 1000, 6), 127);
  EXPECT_EQ(decode_e8m0(0), 0x1p-127F);
  EXPECT_EQ(decode_e8m0(254), 0x1p127F);
  EXPECT_TRUE(std::isnan(decode_e8m0(255)));
}

TEST(Codec, F32ScalesStayInvertible) {
  EXPECT_EQ(f32_scale(CodeType::int8, 254, kInf), 2);
  EXPECT_EQ(f32_scale(CodeType::e4m3, 1e6F, 224), 0.5F);
  EXPECT_TRUE(std::isfinite(1 / f32_scale(CodeType::e4m3, 0, kInf)));
  EXPECT_TRUE(std::isfinite(1 / f32_scale(CodeType::e4m3, 1e-42F, kInf)));
  EXPECT_TRUE(std::isnan(f32_scale(CodeType::int4, kInf, 1)));
}

}  // namespace
}  // namespace nb
