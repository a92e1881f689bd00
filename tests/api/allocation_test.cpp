// Replaces operator new, to count allocations and to make them fail; hence a program of its own.
#include <atomic>
#include <cstdlib>
#include <new>

#include "api/calls.hpp"

namespace {

std::atomic<int64_t> made = 0;
std::atomic<int64_t> alive = 0;
std::atomic<int64_t> failing = -1;  // the value of `made` at which to fail

}  // namespace

[[gnu::noinline]] void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  if (made++ == failing) return nullptr;
  ++alive;
  return std::malloc(bytes + 1);
}

void* operator new(size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  if (memory) --alive;
  std::free(memory);
}

void operator delete(void* memory, size_t /*bytes*/) noexcept { operator delete(memory); }

namespace nb::test {
namespace {

TEST(Allocation, FindingACachedPlanAllocatesNothing) {
  LinearCall linear;
  const AttentionCall attention;
  linear.args.input_format = "int8_group";
  size_t bytes = 0;
  const auto query = [&] { return linear.query(&bytes) == NB_OK && attention.query(&bytes) == NB_OK; };
  ASSERT_TRUE(query());
  const int64_t before = made;
  ASSERT_TRUE(query());
  EXPECT_EQ(made, before);
}

TEST(Allocation, AHundredThousandMixedCallsLeakNothing) {
  LinearCall linear;
  LinearCall broken;
  const AttentionCall attention;
  const QuantizeCall quantize;
  linear.context.info = &linear.info;
  broken.args.epilogue = "none such";
  const auto mix = [&] {
    return linear.run() == NB_OK && attention.run() == NB_OK && quantize.run() == NB_OK &&
           broken.run() == NB_INVALID_VALUE;
  };
  ASSERT_TRUE(mix());
  const int64_t before = alive;
  for (int round = 0; round < 25000; ++round) ASSERT_TRUE(mix());
  EXPECT_EQ(alive, before);
}

TEST(Allocation, RunningOutWhilePlanningIsAnErrorThatLeavesTheLibraryUsable) {
  LinearCall call;
  call.args.input_format = "int8_row";
  ASSERT_EQ(call.run(), NB_OK);
  int failures = 0;
  for (int64_t nth = 0; nth < 200; ++nth) {
    call.weight.rows = 5 + nth;  // a new plan each time
    call.codes.shape[0] = call.scales.shape[0] = call.bias.shape[0] = call.out.shape[1] = call.weight.rows;
    failing = made + nth;
    const nb_status status = call.run();
    failing = -1;
    ASSERT_TRUE(status == NB_OK || status == NB_OUT_OF_MEMORY) << nb_error_message();
    failures += status == NB_OUT_OF_MEMORY ? 1 : 0;
    ASSERT_EQ(call.run(), NB_OK);
    ASSERT_THAT(call.out.first(2 * call.weight.rows), testing::Each(testing::FloatNear(17, 1e-5)));
  }
  EXPECT_GT(failures, 5);
}

}  // namespace
}  // namespace nb::test
