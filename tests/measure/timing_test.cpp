// bench and tune, against a simulated clock.
#include <gmock/gmock.h>

#include "measure/simulated.hpp"
#include "measure/targets.hpp"
#include "measure/tune.hpp"
#include "measure/workload.hpp"
#include "support/errors.hpp"
#include "support/tuning_folder.hpp"

namespace nb::measure {
namespace {

using simulated::world;
using testing::HasSubstr;

constexpr const char* kProblem = "linear m=32 n=64 k=128 weight=int4_row";

void wrong(const LinearArgs& args, const Context& /*context*/) {
  simulated::nudge(args, args.input.rows - 1, args.weight.rows - 1, 100);
}

class Timed : public testing::Test {
 protected:
  void SetUp() override { world = {.configs = {{"a", {.seconds = 1e-3}}}, .vendor = {.seconds = 2e-3}}; }

  BenchSummary run_bench() {
    return bench(request, dispatcher, simulated::own, progress,
                 [&](const BenchResult& result) { timings = result.timings; });
  }
  bool run_tune() {
    return tune(request, dispatcher, simulated::own, progress,
                [&](const TuneResult& result) { tuned.push_back(result); });
  }
  // As a new process would choose.
  static Choice<Linear> choice(const char* problem = kProblem) {
    return *Dispatcher(simulated::backends, {})
                .choose<Linear>(std::get<LinearProblem>(parse_problem(problem)),
                                simulated::runtime.devices()[0]);
  }

  test::TuningFolder folder;
  Dispatcher dispatcher{simulated::backends, {}};
  Request request{.problems = {kProblem}};
  Progress progress = [](double, const std::string&) {};
  std::vector<Timing> timings;
  std::vector<TuneResult> tuned;
};

TEST_F(Timed, BenchRatesOursBesideTheVendorsFloatProduct) {
  const BenchSummary summary = run_bench();
  EXPECT_TRUE(summary.passed);
  ASSERT_EQ(timings.size(), 2);
  const double bytes = 32 * 128 * 2 + 64 * 64 + 64 * 4 + 32 * 64 * 2;
  EXPECT_NEAR(timings[0].seconds, 1e-3, 1e-12);
  EXPECT_NEAR(timings[0].tflops, 2.0 * 32 * 64 * 128 / 1e9, 1e-12);
  EXPECT_NEAR(timings[0].gbps, bytes / 1e6, 1e-9);
  EXPECT_NEAR(timings[0].roofline, bytes / simulated::kCopyRate / 1e-3, 1e-6);
  EXPECT_NEAR(timings[0].ratio, 2, 1e-9);
  EXPECT_EQ(timings[1].role, "reference");
  EXPECT_EQ(timings[1].problem, "linear m=32 n=64 k=128");
}

TEST_F(Timed, BenchDoesNotTimeAWrongResult) {
  world.configs["b"] = {.seconds = 1e-4, .fault = wrong};
  request.all_configs = true;
  request.references = false;
  EXPECT_FALSE(run_bench().passed);
  EXPECT_FALSE(std::isnan(timings.at(0).seconds));
  EXPECT_TRUE(std::isnan(timings.at(1).seconds));
  EXPECT_THAT(timings.at(1).failure, HasSubstr("[31, 63]"));
}

TEST_F(Timed, BenchChecksTensorsThatWereTiledOnTheDevice) {
  world.configs["b"].fault = wrong;
  request = {
      .problems = {"linear m=2 n=9000 k=1024 weight=int4_row"}, .all_configs = true, .references = false};
  run_bench();
  EXPECT_EQ(timings.at(0).failure, "");
  EXPECT_THAT(timings.at(1).failure, HasSubstr("[1, 8999]"));
}

TEST_F(Timed, RefusesWhatCannotFitBeforeRunningAnything) {
  request.problems.emplace_back("linear m=500000 n=500000 k=64 weight=int4_row");
  EXPECT_THAT(test::error_of([&] { run_bench(); }), HasSubstr("needs 500.1 GB"));
  EXPECT_TRUE(timings.empty());
}

TEST_F(Timed, TuneStoresTheFastestCorrectCandidateForTheWholeBucket) {
  world.configs["b"] = {.seconds = 1e-4, .fault = wrong};
  world.configs["c"] = {.seconds = 5e-4};
  world.configs["d"] = {.seconds = 8e-4};
  request.problems.emplace_back("linear m=31 n=64 k=128 weight=int4_row");
  EXPECT_TRUE(run_tune());
  ASSERT_EQ(tuned.size(), 1);
  EXPECT_EQ(tuned[0].outcome, "improved");
  EXPECT_THAT(tuned[0].rejected, testing::ElementsAre(HasSubstr("own ours b: out: error")));
  EXPECT_EQ(choice("linear m=31 n=64 k=128 weight=int4_row").candidate.config.name, "c");
  EXPECT_EQ(choice().source, tuned[0].table);
}

TEST_F(Timed, TuneKeepsTheDefaultAgainstASmallOrNoisyGain) {
  world.configs["b"] = {.seconds = 0.99e-3};
  world.configs["c"] = {.seconds = 0.7e-3, .jitter = 0.6};
  request.rounds = 8;
  EXPECT_TRUE(run_tune());
  EXPECT_EQ(tuned.at(0).outcome, "kept");
  EXPECT_EQ(choice().source, kCostModel);
}

TEST_F(Timed, TuneReplacesAWrongDefaultEvenWithASlowerOne) {
  world.configs["a"].fault = wrong;
  EXPECT_FALSE(run_tune());
  world.configs["b"] = {.seconds = 2e-3};
  EXPECT_TRUE(run_tune());
  EXPECT_EQ(choice().candidate.config.name, "b");
}

TEST_F(Timed, AnInterruptedTuneKeepsTheWinnersSoFar) {
  world.configs["b"] = {.seconds = 5e-4};
  request.problems.emplace_back("linear m=1 n=64 k=128 weight=int4_row");
  progress = [](double share, const std::string&) {
    if (share > 0) throw Interrupted();
  };
  EXPECT_THROW(run_tune(), Interrupted);
  EXPECT_EQ(choice().candidate.config.name, "b");
  EXPECT_EQ(choice("linear m=1 n=64 k=128 weight=int4_row").candidate.config.name, "a");
}

TEST_F(Timed, TuneSaysWhatItHadNoTimeFor) {
  world.configs["b"] = {.seconds = 5e-4};
  request.budget = 0;
  run_tune();
  EXPECT_EQ(tuned.at(0).outcome, "out of time");
  EXPECT_EQ(tuned.at(0).tried, 0);
}

TEST_F(Timed, AnOutputTableAlsoGetsWinnersThatTheUserHadAlready) {
  world.configs["b"] = {.seconds = 5e-4};
  run_tune();
  request.output = folder.path() / "shipped.table";
  run_tune();
  EXPECT_EQ(tuned.at(1).outcome, "kept");
  EXPECT_EQ(read_tables(request.output).begin()->second.at(kProblem).config, "b");
}

// The simulated device as an A100.
class Raced : public Timed {
 protected:
  Raced() {
    description().kind = own.device_kind = DeviceKind::cuda;
    description().architecture = 80;
  }
  ~Raced() override {
    description() = was;
    unsetenv("NARROWBIT_RACE");
  }
  static Device& description() { return simulated::runtime.description; }

  // The configuration that a call then gets in this process.
  std::string run_race(Dispatcher& process) {
    race(request, process, own, progress, [&](const TuneResult& result) { tuned.push_back(result); });
    return process.choose<Linear>(std::get<LinearProblem>(parse_problem(kProblem)), description())
        ->candidate.config.name;
  }
  std::string run_race() {
    Dispatcher process(std::array<const Backend*, 1>{&own}, {});
    return run_race(process);
  }

  Device was = description();
  Backend own = simulated::own;
};

TEST_F(Raced, TheWinnerOfTheBestEstimatesServesSimilarSizesAndLaterProcesses) {
  world.configs["b"] = {.seconds = 5e-4};
  world.configs["c"] = {.seconds = 4e-4, .fault = wrong};
  world.configs["d"] = {.seconds = 1e-4};  // its estimate is hopeless
  request.problems = {"linear m=20,32,128 n=64 k=128 weight=int4_row"};
  run_race();
  ASSERT_EQ(tuned.size(), 1);
  EXPECT_EQ(tuned[0].problem, "linear m=64 n=64 k=128 weight=int4_row");
  EXPECT_EQ(tuned[0].after.config, "b");
  EXPECT_THAT(tuned[0].table, HasSubstr("raced-cuda-simulated"));
  run_race();
  EXPECT_EQ(tuned.size(), 1);
}

TEST_F(Raced, ADefaultThatHoldsIsNotRacedAgain) {
  world.configs["b"] = {.seconds = 2e-3};
  EXPECT_EQ(run_race(), "a");
  run_race();
  ASSERT_EQ(tuned.size(), 1);
  EXPECT_EQ(tuned[0].outcome, "kept");
}

TEST_F(Raced, WithNoFolderToWriteTheWinnerLastsForTheProcess) {
  world.configs["b"] = {.seconds = 5e-4};
  folder.write("file", "");
  setenv("NARROWBIT_TUNING_DIR", (folder.path() / "file" / "tuning").c_str(), 1);
  Dispatcher process(std::array<const Backend*, 1>{&own}, {});
  run_race(process);
  run_race(process);
  ASSERT_EQ(tuned.size(), 1);
  EXPECT_THAT(tuned[0].table, HasSubstr("cannot be written"));
}

TEST_F(Raced, NothingRunsWhenItIsOffOrOnHopperOrWithoutMemory) {
  world.configs["b"] = {.seconds = 5e-4};
  world.full = true;
  run_race();
  world.full = false;
  setenv("NARROWBIT_RACE", "0", 1);
  run_race();
  setenv("NARROWBIT_RACE", "no", 1);
  EXPECT_THAT(test::error_of([&] { run_race(); }), HasSubstr("expected 0 or 1"));
  unsetenv("NARROWBIT_RACE");
  description().architecture = 90;
  run_race();
  EXPECT_THAT(tuned, testing::IsEmpty());
}

TEST_F(Timed, NoResultPassesTheRoofline) {
  world.configs["a"].seconds = 1e-6;
  const BenchSummary summary = run_bench();
  EXPECT_EQ(timings.at(0).roofline, 1);
  EXPECT_EQ(summary.limits.copy_gbps, timings.at(0).gbps);
}

TEST(Workload, CountsOnlyThePairsThatAreSeen) {
  const auto pairs = [](const std::string& fields) {
    return workload_of(parse_problem("attention dim=1 " + fields)).flops / 4;
  };
  EXPECT_EQ(pairs("queries=4 keys=4"), 16);
  EXPECT_EQ(pairs("queries=4 keys=4 causal=1"), 10);
  EXPECT_EQ(pairs("queries=2 keys=5 causal=1"), 3);
  EXPECT_EQ(pairs("queries=2 keys=5 causal=1 align=bottom_right"), 9);
  EXPECT_EQ(pairs("queries=5 keys=2 causal=1 align=bottom_right"), 3);
  EXPECT_EQ(pairs("queries=4 keys=4 left=1 right=1"), 10);
}

TEST(Targets, ListsExpandWithinALimit) {
  const std::vector<AnyProblem> problems = expand_problem("linear m=1,2 n=8 k=16,32,64");
  ASSERT_EQ(problems.size(), 6);
  EXPECT_EQ(to_text(problems[4]), "linear m=2 n=8 k=32");
  std::string sizes = "1";
  for (int size = 2; size < 30; ++size) sizes += "," + std::to_string(size);
  EXPECT_THAT(test::error_of([&] { expand_problem("linear m=" + sizes + " n=" + sizes + " k=" + sizes); }),
              HasSubstr("more than 4096 combinations"));
}

TEST(Targets, EverySuiteParses) {
  for (const std::string& name : suite_names()) EXPECT_FALSE(suite_targets(name).empty()) << name;
  EXPECT_EQ(suite_targets("fp8-fast-*").size(), 2 + 8 + 3 + 4);
}

}  // namespace
}  // namespace nb::measure
