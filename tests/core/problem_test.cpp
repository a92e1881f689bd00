#include "core/problem.hpp"

#include "core/bucket.hpp"
#include "support/errors.hpp"

namespace nb {
namespace {

using testing::HasSubstr;

TEST(ProblemText, RoundTrips) {
  for (const char* line : {
           "linear m=16 n=1024 k=8192 input=fp8_row weight=fp8_row bias=bf16",
           "linear m=0 n=1 k=0",
           "linear m=1 n=2 k=3 input=f32 weight=int4_group:64 layout=cpu_panels input_format=int8_group:32 "
           "out=f16 "
           "bias=f32 residual=1 epilogue=gelu_tanh accumulate=fast input_alignment=4 weight_alignment=1 "
           "out_alignment=2",
           "attention queries=1 keys=2 dim=64",
           "attention batch=2 heads=8 kv_heads=2 queries=3 keys=5 dim=192 value_dim=128 dtype=f16 "
           "recipe=int8 causal=1 "
           "align=bottom_right left=7 right=0 mask=bool mask_per_query=1 kv_lengths=1 sinks=1 softcap=1 "
           "lse=1 alignment=8",
           "quantize rows=4 columns=5 format=mxfp8",
           "quantize rows=4 columns=5 format=mxfp8 dtype=f32 scale_rule=even given_scales=1 alignment=4",
           "merge parts=3 batch=2 heads=4 queries=5 dim=6 dtype=f32 alignment=8",
           "linear m=1 n=2 k=3 epilogue=silu gated=1",
           "attention queries=1 keys=2 dim=64 query_norm=bf16 query_across_heads=1 key_rope=f32 "
           "key_pairing=halves",
           "transform rows=4 columns=5 format=fp8_row norm=layer norm_weight=f32 scale=bf16 shift=f16",
           "transform rows=4 columns=5 dtype=f16 activation=gelu multiplier=1 alignment=2",
           "experts tokens=3 experts=8 top=2 outer=64 inner=32 gate_up=int8_row+h64 down=mxfp4 "
           "activation=clamped",
           "rotate batch=2 heads=3 tokens=4 dim=6 norm=bf16 rope=f32",
       }) {
    EXPECT_EQ(to_text(parse_problem(line)), line);
  }
}

TEST(ProblemText, FillsInDefaultsAndIgnoresOrderAndSpacing) {
  const AnyProblem tidy = parse_problem("linear m=1 n=2 k=3 input=f16");
  const AnyProblem loose = parse_problem(" linear\tinput=f16  k=3 n=2 m=1 residual=0\r\n");
  EXPECT_EQ(tidy, loose);
  EXPECT_EQ(ProblemHash()(tidy), ProblemHash()(loose));
  EXPECT_EQ(std::get<LinearProblem>(tidy).out, DType::f16);
  EXPECT_EQ(std::get<AttentionProblem>(parse_problem("attention heads=6 queries=1 keys=1 dim=8")).kv_heads,
            6);
  EXPECT_EQ(std::get<QuantizeProblem>(parse_problem("quantize rows=1 columns=1 format=mxfp8")).scale_rule,
            ScaleRule::ceil);
}

TEST(ProblemText, RefusalsNameTheCause) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "expected one of quantize, linear, attention"},
      {"linear m=1", "missing n, k"},
      {"linear m=1 n=1 K=1", "unknown field \"K\""},
      {"linear m=1 m=2", "\"m\" is given twice"},
      {"linear m", "expected key=value"},
      {"linear m=1e3 n=1 k=1", "m is \"1e3\""},
      {"linear m=-1 n=1 k=1", "m is -1"},
      {"linear m=99999999999999999999 n=1 k=1", "expected a whole number"},
      {"linear m=1000000000 n=1000000000 k=1", "at most 2^40"},
      {"linear m=1 n=1 k=1 weight=fp7",
       "weight, if not bf16, f16 or f32, is \"fp7\"; expected one of fp8_tensor"},
      {"linear m=1 n=1 k=1 weight=int4_group:48", "group_size is 48"},
      {"linear m=1 n=1 k=1 weight=fp8_row:64", "fp8_row has fixed blocks"},
      {"linear m=1 n=1 k=1 out=i8", "out has type i8"},
      {"linear m=1 n=1 k=1 out_alignment=3", "out alignment is 3"},
      {"linear m=1 n=1 k=1 input=fp8_row input_format=mxfp4", "already quantized"},
      {"attention heads=8 kv_heads=3 queries=1 keys=1 dim=1", "expected a divisor"},
      {"attention queries=1 keys=1 dim=1 causal=yes", "expected 0 or 1"},
      {"attention queries=1 keys=1 dim=1 mask=f16", "attn_mask has type f16"},
      {"merge parts=65 queries=1 dim=1", "expected 1 to 64"},
      {std::string(2000, 'x'), "at most 1024"},
  };
  for (const auto& refused : cases) {
    EXPECT_THAT(test::error_of([&] { parse_problem(refused.first); }), HasSubstr(refused.second));
  }
}

TEST(ProblemKey, BucketsOnlyTheSizesThatChange) {
  EXPECT_EQ(to_text(key_of(parse_problem("linear m=1000 n=1001 k=1002"))), "linear m=1024 n=1001 k=1002");
  EXPECT_EQ(to_text(key_of(parse_problem("attention queries=17 keys=4097 dim=33"))),
            "attention queries=18 keys=4608 dim=33");
  for (int64_t size = 0; size < 5000; ++size) {
    ASSERT_EQ(bucket(bucket(size)), bucket(size));
    ASSERT_TRUE(size <= bucket(size) && bucket(size) <= size + size / 8) << size;
  }
  EXPECT_EQ(bucket(TensorView::kMaxSize), TensorView::kMaxSize);
}

}  // namespace
}  // namespace nb
