#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "core/threads.hpp"
#include "cpu/support.hpp"

namespace nb::cpu_test {
namespace {

template <class Op>
std::vector<std::string_view> takers(const typename Op::Problem& problem, const Device& device) {
  std::vector<std::string_view> names;
  for (const Kernel<Op>* kernel : cpu_backend().kernels<Op>()) {
    if (!kernel->refusal(problem, device)) names.push_back(kernel->name);
  }
  return names;
}

TEST(CpuBackend, ADeviceWithoutFeaturesGetsThePortableKernels) {
  using Names = std::vector<std::string_view>;
  const Device plain;
  EXPECT_EQ(takers<Quantize>({}, plain), Names{"quantize_portable"});
  EXPECT_EQ(takers<Linear>({.weight = {.format = format_of(FormatId::int8_row)}}, plain),
            Names{"linear_portable"});
  EXPECT_EQ(takers<Attention>({}, plain), Names{"attention_portable"});
  EXPECT_EQ(takers<Merge>({}, plain), Names{"merge_portable"});
}

TEST(CpuBackend, EachFeatureOfThisDeviceAddsAKernel) {
  EXPECT_EQ(takers<Attention>({}, device()).size(), 1 + device().features.size());
}

TEST(CpuThreads, ATeamFollowsTheRequestUpToTheProcessors) {
  EXPECT_EQ(team_size(1), 1);
  EXPECT_EQ(team_size(1 << 20), device().processors);
  EXPECT_EQ(team_size(1 << 20, /*operations=*/100), 1);
}

bool runs_each_task_once() {
  std::vector<std::atomic<int>> runs(1000);
  parallel_for(team_size(2), runs.size(), [&](int64_t index, int /*thread*/) { ++runs[index]; });
  return std::ranges::all_of(runs, [](const std::atomic<int>& count) { return count == 1; });
}

TEST(CpuThreads, AForkedChildDoesNotWaitForItsParentsThreads) {
  ASSERT_TRUE(runs_each_task_once());
  const pid_t child = fork();
  if (child == 0) {
    alarm(10);
    _exit(runs_each_task_once() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace nb::cpu_test
