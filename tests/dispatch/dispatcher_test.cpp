#include "dispatch/dispatcher.hpp"

#include <latch>
#include <thread>

#include "dispatch/made_up.hpp"
#include "support/errors.hpp"
#include "support/tuning_folder.hpp"

namespace nb {
namespace {

using made_up::card;
using made_up::counters;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr const char* kProduct = "linear m=100 n=8 k=8 input=fp8_row weight=fp8_row";
constexpr const char* kSequence = "linear m=100 n=8 k=8 weight=fp8_row input_format=fp8_row";
constexpr const char* kFloats = "linear m=100 n=8 k=8";

LinearProblem problem(std::string_view line) { return std::get<LinearProblem>(parse_problem(line)); }

std::string table(const Winner& winner, int processors = 132) {
  return to_json({{DeviceId::of(card(processors)), {{kProduct, winner}}}});
}

class Dispatch : public testing::Test {
 protected:
  Dispatch() {
    counters.plans_made = counters.vendor_loads = 0;
    counters.vendor_missing = counters.slow_planning = false;
  }

  std::string chosen(std::string_view line, const Backend* only = nullptr) {
    const auto [candidate, source] = dispatcher->prepare<Linear>(problem(line), card(), only)->choice;
    return text("{} {} {} from {}", candidate.backend->name, candidate.name(), candidate.config.name,
                std::filesystem::path(source).filename().string());
  }

  test::TuningFolder folder;
  test::Warnings warnings;
  std::optional<Dispatcher> dispatcher{std::in_place, made_up::backends(), std::span<const ShippedFile>()};
};

TEST_F(Dispatch, TakesOurLowestEstimateWithoutLoadingAVendor) {
  EXPECT_EQ(chosen(kProduct), "own tiled fast from cost model");
  EXPECT_EQ(chosen(kSequence), "own quantize+tiled fast from cost model");
  EXPECT_EQ(counters.vendor_loads, 0);
}

TEST_F(Dispatch, TakesAVendorWhenNamedOrWhenNothingElseFits) {
  EXPECT_EQ(chosen(kProduct, made_up::vendor()), "vendor library first from cost model");
  EXPECT_EQ(chosen(kSequence, made_up::vendor()), "vendor quantize+library first from cost model");
  EXPECT_EQ(chosen(kFloats), "vendor library first from cost model");
  EXPECT_THAT(test::error_of([&] { chosen(kFloats, made_up::own()); }), HasSubstr("no kernel takes"));
}

TEST_F(Dispatch, ASequenceCompetesWithAFusedKernelOnItsWholeCost) {
  EXPECT_EQ(chosen("linear m=4 n=8 k=8 weight=fp8_row input_format=fp8_row"),
            "own fused only from cost model");
  EXPECT_EQ(chosen("linear m=5 n=8 k=8 weight=fp8_row input_format=fp8_row"),
            "own quantize+tiled fast from cost model");
}

TEST_F(Dispatch, ARefusalGivesEveryReason) {
  EXPECT_THAT(
      test::error_of([&] { chosen("linear m=99 n=8 k=7"); }),
      AllOf(HasSubstr("`linear m=99 n=8 k=7` on Test Card"), HasSubstr("own tiled: needs a quantized input"),
            HasSubstr("own fused: fuses few rows only"), HasSubstr("vendor library: not this one")));
  EXPECT_THAT(test::error_of([&] { chosen("linear m=99 n=8 k=8 weight=mxfp4 input_format=mxfp4"); }),
              HasSubstr("no kernel takes `quantize rows=104"));
  EXPECT_THAT(test::error_of([&] { chosen("linear m=1 n=8 k=8 weight=int8_row layout=cpu_panels"); }),
              HasSubstr("does not read weights packed as cpu_panels"));
  counters.vendor_missing = true;
  EXPECT_THAT(test::error_of([&] { chosen(kFloats); }), HasSubstr("vendor: its library is missing"));
}

TEST_F(Dispatch, ASurveyListsOursFirst) {
  std::vector<std::string> configs;
  for (const auto& candidate : dispatcher->survey<Linear>(problem(kProduct), card()).candidates) {
    configs.push_back(candidate.config.name);
  }
  EXPECT_THAT(configs, ElementsAre("fast", "slow", "first"));
}

TEST_F(Dispatch, ASequenceAlignsOddRowsAndStaysInsideItsWorkspace) {
  constexpr int64_t kRows = 20;
  constexpr int64_t kColumns = 35;
  std::vector<float> input(kRows * kColumns);
  for (size_t index = 0; index < input.size(); ++index) input[index] = static_cast<float>(index % 23) - 9.3F;
  std::vector<float> out(kRows * kRows);
  const MatrixView matrix{.rows = kRows,
                          .columns = kColumns,
                          .data = TensorView::dense({input.data()}, DType::f32, {kRows, kColumns})};
  const LinearArgs args{.input = matrix,
                        .weight = matrix,
                        .out = TensorView::dense({out.data()}, DType::f32, {kRows, kRows}),
                        .input_format = format_of(FormatId::int8_group, 32)};
  const auto prepared = dispatcher->prepare<Linear>(describe(args), card());
  const int64_t bytes = prepared->plan->workspace_bytes(args);
  alignas(256) std::array<uint8_t, 4096> workspace{};
  ASSERT_LT(bytes, std::ssize(workspace));
  prepared->plan->launch(args, {.workspace = {workspace.data()}});
  EXPECT_THAT(out,
              testing::Pointwise(testing::FloatEq(), reference::linear(args, reference::all_rows(kRows))));
  EXPECT_EQ(std::count(workspace.begin() + bytes, workspace.end(), 0), std::ssize(workspace) - bytes);
}

TEST_F(Dispatch, TheUsersTableOverridesALoadedOneWhichOverridesAShippedOne) {
  const std::string json = table({"own", "tiled", "slow"});
  const ShippedFile shipped[] = {{"card.json", json}};
  dispatcher.emplace(made_up::backends(), shipped);
  EXPECT_EQ(chosen(kProduct), "own tiled slow from shipped table card.json");
  dispatcher->tuning().load(table({"vendor", "library", "first"}), "mine");
  EXPECT_EQ(chosen(kProduct), "vendor library first from mine");
  EXPECT_EQ(chosen(kProduct, made_up::own()), "own tiled slow from shipped table card.json");
  dispatcher->tuning().store(card(), problem(kProduct), {"own", "tiled", "fast"});
  EXPECT_EQ(chosen(kProduct), "own tiled fast from tuned-cuda-test-card-132.json");
  dispatcher.emplace(made_up::backends(), shipped);
  EXPECT_EQ(chosen(kProduct), "own tiled fast from tuned-cuda-test-card-132.json");
  EXPECT_THAT(warnings.all(), IsEmpty());
}

TEST_F(Dispatch, AnEntryServesItsBucketAndTheSequenceAroundIt) {
  folder.write("any name.json", table({"own", "tiled", "slow"}));
  EXPECT_EQ(chosen("linear m=97 n=8 k=8 input=fp8_row weight=fp8_row"), "own tiled slow from any name.json");
  EXPECT_EQ(chosen("linear m=96 n=8 k=8 input=fp8_row weight=fp8_row"), "own tiled fast from cost model");
  EXPECT_EQ(chosen(kSequence), "own quantize+tiled slow from any name.json");
}

TEST_F(Dispatch, AConfigurationThatThisBuildLacksGivesOneWarning) {
  folder.write("old.json", table({"own", "tiled", "removed"}));
  EXPECT_EQ(chosen(kProduct), "own tiled fast from cost model");
  EXPECT_EQ(chosen(kSequence), "own quantize+tiled fast from cost model");
  EXPECT_THAT(warnings.all(), ElementsAre(AllOf(HasSubstr("old.json is stale"), HasSubstr("removed"))));
}

TEST_F(Dispatch, ASoundEntryForAnotherMachineIsSkippedQuietly) {
  folder.write("pcie.json", table({"own", "tiled", "slow"}, 114));
  folder.write("vendor.json", table({"vendor", "library", "first"}));
  counters.vendor_missing = true;
  EXPECT_EQ(chosen(kProduct), "own tiled fast from cost model");
  EXPECT_THAT(warnings.all(), IsEmpty());
}

TEST_F(Dispatch, ATableCutInHalfGivesOneWarningAndTheDefault) {
  const std::string json = table({"own", "tiled", "slow"});
  folder.write("cut.json", json.substr(0, json.size() / 2));
  EXPECT_EQ(chosen(kProduct), "own tiled fast from cost model");
  EXPECT_EQ(chosen(kSequence), "own quantize+tiled fast from cost model");
  EXPECT_THAT(warnings.all(), ElementsAre(HasSubstr("cut.json is not a usable tuning table")));
}

TEST_F(Dispatch, TwoThreadsThatWantOneNewPlanBuildItOnce) {
  counters.slow_planning = true;
  std::latch start(2);
  const auto ask = [&] {
    start.arrive_and_wait();
    return dispatcher->prepare<Linear>(problem(kProduct), card());
  };
  std::shared_ptr<const Prepared<Linear>> theirs;
  std::thread other([&] { theirs = ask(); });
  const auto ours = ask();
  other.join();
  EXPECT_EQ(ours, theirs);
  EXPECT_EQ(counters.plans_made, 1);
}

TEST_F(Dispatch, TenThousandShapesStayBounded) {
  LinearProblem shape = problem(kProduct);
  const Device device = card();
  for (shape.m = 1; shape.m <= 10000; ++shape.m) dispatcher->prepare<Linear>(shape, device);
  EXPECT_LT(counters.plans_made, 100);
  for (shape.n = 1; shape.n <= 10000; ++shape.n) dispatcher->prepare<Linear>(shape, device);
  EXPECT_EQ(dispatcher->cached_plans<Linear>(), Dispatcher::kPlansPerOp);
  EXPECT_EQ(counters.plans_alive, Dispatcher::kPlansPerOp);
}

}  // namespace
}  // namespace nb
