#include <gmock/gmock.h>

#include <limits>
#include <string>

#include "core/backend.hpp"
#include "support/cards.hpp"

namespace nb {
namespace {

using enum FormatId;
using test::h100;
using testing::AllOf;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

Operand operand(std::optional<FormatId> id) {
  return id ? Operand{format_of(*id).data_dtype(), format_of(*id)} : Operand();
}

LinearProblem product(std::optional<FormatId> input, FormatId weight, int64_t m, int64_t n, int64_t k) {
  return {.m = m, .n = n, .k = k, .input = operand(input), .weight = operand(weight)};
}

// The lowest estimate among the Hopper kernels, or their reasons.
struct Pick {
  std::string name;
  double seconds = std::numeric_limits<double>::infinity();
  std::string reasons;
};

Pick pick(const LinearProblem& problem, const Device& device = h100()) {
  Pick best;
  for (const Kernel<Linear>* kernel : cuda_backend().kernels<Linear>()) {
    if (!kernel->name.starts_with("linear_")) continue;
    if (const Refusal refusal = kernel->refusal(key_of(problem), device)) {
      best.reasons += *refusal + "\n";
      continue;
    }
    for (const Config& config : kernel->configs(key_of(problem), device)) {
      EXPECT_NE(kernel->plan(key_of(problem), device, config.name), nullptr);
      if (config.seconds < best.seconds)
        best = {std::string(kernel->name) + " " + config.name, config.seconds};
    }
  }
  return best;
}

TEST(HopperLinear, SplitsKOnlyWhenTilesAreFew) {
  EXPECT_THAT(pick(product(fp8_row, fp8_row, 512, 1024, 171712)).name, EndsWith("_split"));
  EXPECT_THAT(pick(product(fp8_row, fp8_row, 128, 1280, 8192)).name, EndsWith("_split"));
  EXPECT_THAT(pick(product(fp8_row, fp8_row, 8192, 8192, 8192)).name,
              AllOf(StartsWith("linear_wgmma 128x256"), Not(EndsWith("_split"))));
}

TEST(HopperLinear, RewritesWeightsOnlyForManyTokens) {
  EXPECT_THAT(pick(product(mxfp4, mxfp4, 128, 28672, 4096)).name, StartsWith("linear_swapped"));
  EXPECT_THAT(pick(product(mxfp4, mxfp4, 4096, 28672, 4096)).name, StartsWith("linear_wgmma_folded"));
  EXPECT_THAT(pick(product({}, int4_group, 64, 28672, 4096)).name, StartsWith("linear_swapped"));
  EXPECT_THAT(pick(product({}, int4_group, 8192, 28672, 4096)).name, StartsWith("linear_wgmma_widened"));
}

TEST(HopperLinear, TakesBroadTilesWhereTheySaveAWave) {
  LinearProblem problem = product(fp8_row, fp8_row, 4096, 1280, 8192);
  problem.accumulate = Accumulate::fast;
  EXPECT_EQ(pick(problem).name, "linear_wgmma 128x320_cluster2x1");
  problem.n = 28672;
  EXPECT_THAT(pick(problem).name, Not(HasSubstr("x320")));
}

TEST(HopperLinear, LeavesAnMxInputInPlaceOnlyBesideFewWeights) {
  for (const FormatId format : {mxfp4, mxfp8}) {
    LinearProblem problem = product(format, format, 4096, 1280, 8192);
    problem.accumulate = Accumulate::precise;
    EXPECT_THAT(pick(problem).name, StartsWith("linear_wgmma_folded"));
    problem.accumulate = Accumulate::fast;
    EXPECT_THAT(pick(problem).name, StartsWith("linear_wgmma_mx_input"));
    problem.n = 28672;
    EXPECT_THAT(pick(problem).name, StartsWith("linear_wgmma_folded"));
  }
}

// The Python test of that kernel's extremes relies on this.
TEST(HopperLinear, LeavesAnMxInputInPlaceBesideEitherMxWeight) {
  for (const FormatId input : {mxfp4, mxfp8}) {
    for (const FormatId weight : {mxfp4, mxfp8}) {
      LinearProblem problem = product(input, weight, 8192, 600, 4128);
      problem.accumulate = Accumulate::fast;
      problem.residual = true;
      EXPECT_THAT(pick(problem).name, StartsWith("linear_wgmma_mx_input"));
    }
  }
}

TEST(HopperLinear, SaysWhyItRefuses) {
  LinearProblem problem = product(fp8_row, fp8_row, 256, 256, 256);
  Device ampere = h100();
  ampere.architecture = 80;
  EXPECT_THAT(pick(problem, ampere).reasons, HasSubstr("compute capability 9.0"));
  problem.weight.alignment = 8;
  EXPECT_THAT(pick(problem).reasons, HasSubstr("aligned to 16 bytes"));
  EXPECT_THAT(pick(product(fp8_row, fp8_row, 256, 256, 0)).reasons, HasSubstr("K above 0"));
  EXPECT_THAT(pick(product(mxfp8, mxfp8, 256, 256, 48)).reasons, HasSubstr("multiple of 32"));
}

TEST(HopperLinear, FoldsBlockScalesForF16) {
  LinearProblem problem = product({}, int4_group, 8192, 4096, 4096);
  problem.input.dtype = DType::f16;
  EXPECT_THAT(pick(problem).name, StartsWith("linear_wgmma_folded"));
}

}  // namespace
}  // namespace nb
