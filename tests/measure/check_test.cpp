// Faults are planted in a kernel that is otherwise right, and the check must find and name each.
#include "measure/check.hpp"

#include <gmock/gmock.h>

#include <cstring>
#include <regex>
#include <set>

#include "measure/cases.hpp"
#include "measure/simulated.hpp"
#include "support/errors.hpp"

namespace nb::measure {
namespace {

using simulated::world;
using testing::HasSubstr;
using Fault = std::function<void(const LinearArgs&, const Context&)>;

class Check : public testing::Test {
 protected:
  void SetUp() override { world = {.configs = {{"good", {}}}}; }

  bool run() {
    failures.clear();
    return check(request, simulated::backends,
                 {[&](double, const std::string& step) { on_step(step); },
                  [&](const Failure& failure) { failures.push_back(failure); },
                  [&](const KernelResult& result) { results.push_back(result); }});
  }

  // Everything that the check says of a configuration with this fault.
  std::string findings(Fault fault) {
    world.configs["bad"].fault = std::move(fault);
    request.configs = {"bad"};
    EXPECT_FALSE(run());
    std::string all;
    for (const Failure& failure : failures) all += failure.command + "\n" + failure.message + "\n";
    return all;
  }

  Request request{.backend = "own"};
  std::function<void(const std::string&)> on_step = [](const std::string&) {};
  std::vector<Failure> failures;
  std::vector<KernelResult> results;
};

TEST_F(Check, PassesARightKernel) {
  EXPECT_TRUE(run());
  EXPECT_THAT(failures, testing::IsEmpty());
  ASSERT_EQ(results.size(), 1);
  EXPECT_GT(results[0].cases, 20);
  EXPECT_GT(results[0].error, 1e-3);  // bf16's rounding
}

TEST_F(Check, FindsOneWrongElementInARaggedTileAndItsCommandRepeatsIt) {
  const std::string found = findings([](const LinearArgs& args, const Context&) {
    if (args.input.rows == 11 && args.weight.rows == 24) simulated::nudge(args, 10, 23, 0.5);
  });
  EXPECT_THAT(found, HasSubstr("1 of 264 checked elements are wrong, within [10, 23] to [10, 23]"));

  const Failure first = failures.at(0);
  std::smatch parts;
  ASSERT_TRUE(std::regex_match(
      first.command, parts,
      std::regex("narrowbit check (.*) --backend own --kernel ours --config bad(?: --strides (.*))?")));
  request.problems = {parts[1]};
  if (parts[2].matched) request.strides = parts[2];
  EXPECT_FALSE(run());
  ASSERT_EQ(failures.size(), 1);
  EXPECT_EQ(failures[0].message, first.message);
}

TEST_F(Check, BlamesOnlyTheFaultyConfiguration) {
  world.configs["bad"].fault = [](const LinearArgs& args, const Context&) {
    simulated::nudge(args, 0, 0, 9);
  };
  request.quick = true;
  EXPECT_FALSE(run());
  EXPECT_THAT(failures, testing::Each(testing::Field(&Failure::config, "bad")));
  EXPECT_EQ(results.at(0).failures * 2, results.at(0).cases);
}

TEST_F(Check, FindsAnErrorOfOnePercent) {
  request.quick = true;
  EXPECT_THAT(findings([](const LinearArgs& args, const Context&) {
                for (int64_t row = 0; row < args.input.rows; ++row) {
                  for (int64_t column = 0; column < args.weight.rows; ++column) {
                    simulated::nudge(args, row, column,
                                     load(args.out, row * args.out.strides[0] + column) / 100);
                  }
                }
              }),
              testing::AllOf(testing::ContainsRegex("out: error 0.0[01]"), HasSubstr("must be exact")));
}

TEST_F(Check, FindsAnUnwrittenElement) {
  EXPECT_THAT(findings([](const LinearArgs& args, const Context&) {
                std::memset(args.out.data(), 0xFF, size_of(args.out.dtype));
              }),
              HasSubstr("[0, 0] poison (unwritten?)"));
}

TEST_F(Check, FindsWritesOutsideTheOutput) {
  request.quick = true;
  EXPECT_THAT(
      findings([](const LinearArgs& args, const Context&) { args.out.data()[args.out.extent_bytes()] = {}; }),
      HasSubstr("1 bytes outside it were written"));
  EXPECT_THAT(findings([](const LinearArgs& args, const Context&) { args.out.data()[-1] = {}; }),
              HasSubstr("first at byte -1"));
  EXPECT_THAT(findings([](const LinearArgs& args, const Context&) {
                if (args.out.strides[0] > args.weight.rows && args.input.rows > 1)
                  store(args.out, args.weight.rows, 0);
              }),
              HasSubstr("which is [0, 9]"));
}

TEST_F(Check, FindsAReadPastARow) {
  EXPECT_THAT(findings([](const LinearArgs& args, const Context&) {
                simulated::nudge(args, 0, 0, 0 * load(args.input.data, args.input.columns));
              }),
              HasSubstr("elements are NaN"));
}

TEST_F(Check, FindsMisuseOfTheWorkspace) {
  request.quick = true;
  EXPECT_THAT(findings([](const LinearArgs&, const Context& context) {
                context.workspace.as()[simulated::kWorkspaceBytes] = {};
              }),
              HasSubstr("outside the workspace"));
  EXPECT_THAT(findings([](const LinearArgs& args, const Context& context) {
                simulated::nudge(args, 0, 0, *context.workspace.as<float>());
              }),
              HasSubstr("gave other bits"));
}

TEST_F(Check, FindsALastBitThatChangesBetweenLaunches) {
  request.problems = {"linear m=8 n=64 k=64 weight=int4_row out=f32"};
  EXPECT_THAT(findings([launches = 0](const LinearArgs& args, const Context&) mutable {
                *args.out.data<uint8_t>() ^= launches++;
              }),
              HasSubstr("gave other bits (within bounds)"));
}

TEST_F(Check, FindsAFaultThatNeedsAnOption) {
  EXPECT_THAT(findings([](const LinearArgs& args, const Context&) {
                if (args.epilogue == Epilogue::silu) simulated::nudge(args, 0, 0, 1000);
              }),
              HasSubstr("epilogue=silu"));
}

TEST_F(Check, StopsAtTheCaseThatLosesTheDevice) {
  world.configs["good"].fault = [](const LinearArgs&, const Context&) { world.lost = true; };
  std::vector<std::string> steps;
  on_step = [&](const std::string& step) { steps.push_back(step); };
  EXPECT_THAT(test::error_of([&] { run(); }), HasSubstr("unusable"));
  ASSERT_EQ(failures.size(), 1);
  EXPECT_THAT(steps, testing::ElementsAre(failures[0].command));
  EXPECT_EQ(failures[0].message, "an illegal address");
}

TEST_F(Check, FailsAKernelThatRanNoCase) {
  world.refusal = "never";
  EXPECT_FALSE(run());
  EXPECT_THAT(failures.at(0).message, HasSubstr("ran no case"));
}

TEST_F(Check, SkipsAKernelForOtherHardwareButDoesNotPassOnNothing) {
  world.refusal = "needs another card";
  EXPECT_THAT(test::error_of([&] { run(); }), HasSubstr("no case ran"));
  EXPECT_EQ(results.at(0).skipped, "needs another card");
}

TEST_F(Check, StartsNoCaseAfterAnInterruption) {
  int steps = 0;
  on_step = [&](const std::string&) {
    if (++steps == 3) throw Interrupted();
  };
  EXPECT_THROW(run(), Interrupted);
  EXPECT_EQ(steps, 3);
}

TEST_F(Check, CasesLieBelowAtAndAboveTheTile) {
  const auto configs =
      cases_for(space_of(Linear(), simulated::own), simulated::kOurs, simulated::runtime.devices()[0], false);
  using Sizes = std::array<int64_t, 3>;
  std::set<Sizes> sizes;
  std::set<int64_t> depths;
  std::set<int> alignments;
  for (const Case<Linear>& test : configs.at(0).cases) {
    sizes.insert({test.problem.m, test.problem.n, test.problem.k});
    depths.insert(test.problem.k);
    alignments.insert(test.problem.weight.alignment);
  }
  EXPECT_THAT(sizes, testing::IsSupersetOf<Sizes>({{3, 7, 31}, {4, 8, 32}, {5, 9, 33}}));
  EXPECT_THAT(depths, testing::IsSupersetOf({0, 3, 2880}));
  EXPECT_THAT(alignments, testing::ElementsAre(1, 4, 16));
}

}  // namespace
}  // namespace nb::measure
