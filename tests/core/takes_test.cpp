#include "core/takes.hpp"

#include <gmock/gmock.h>

#include "core/problem.hpp"

namespace nb {
namespace {

using testing::HasSubstr;
using testing::Optional;

Refusal lacks(const Takes& takes, std::string_view line) {
  return std::visit([&](const auto& problem) { return lacking(takes, problem); }, parse_problem(line));
}

TEST(Takes, AKernelThatDeclaresNothingGetsNoOption) {
  const std::string linear = "linear m=1 n=8 k=8 ";
  const std::string transform = "transform rows=1 columns=8 ";
  const std::string rotate = "rotate tokens=1 dim=8 ";
  for (const std::string& line : {linear, transform}) EXPECT_EQ(lacks({}, line), std::nullopt);
  for (const std::string& line :
       {linear + "bias=f32", linear + "residual=1", linear + "epilogue=relu", linear + "gated=1",
        linear + "weight=int8_row", transform + "activation=relu", transform + "multiplier=1",
        transform + "norm=rms", transform + "norm=rms shift=f32", transform + "format=fp8_row",
        rotate + "norm=f32", rotate + "rope=f32"}) {
    EXPECT_NE(lacks({}, line), std::nullopt) << line;
  }
}

TEST(Takes, EachOptionOfAttentionMustBeDeclared) {
  const std::string attention = "attention queries=2 keys=2 dim=8 recipe=int8 ";
  const Takes plain{{Option::int8_recipe}};
  EXPECT_THAT(lacks({}, attention), Optional(HasSubstr("int8")));
  EXPECT_EQ(lacks(plain, attention), std::nullopt);
  for (const auto& [field, option] : {std::pair{"causal=1", Option::causal},
                                      {"left=1", Option::window},
                                      {"mask=bool", Option::mask},
                                      {"kv_lengths=1", Option::kv_lengths},
                                      {"sinks=1", Option::sinks},
                                      {"softcap=1", Option::softcap},
                                      {"lse=1", Option::lse},
                                      {"audited=1", Option::audit},
                                      {"query_norm=f32", Option::query_rotation},
                                      {"key_rope=f32", Option::key_rotation}}) {
    EXPECT_NE(lacks(plain, attention + field), std::nullopt) << field;
    EXPECT_EQ(lacks({plain.options | Options{option}}, attention + field), std::nullopt) << field;
  }
}

TEST(Takes, EveryOperandsFormatMustBeDeclared) {
  const Takes rows{{Option::input_format}, kRowFormats};
  const std::string linear = "linear m=1 n=8 k=32 ";
  EXPECT_EQ(lacks(rows, linear + "weight=int8_row input_format=int8_row"), std::nullopt);
  for (const std::string operands :
       {"weight=mxfp4", "weight=int8_row input=mxfp4", "weight=int8_row input_format=mxfp4"}) {
    EXPECT_THAT(lacks(rows, linear + operands), Optional(HasSubstr("mxfp4")));
  }
}

}  // namespace
}  // namespace nb
