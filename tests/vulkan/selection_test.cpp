// Selection for devices that this machine need not have.
#include <gmock/gmock.h>

#include <map>

#include "backends/vulkan/runtime/traits.hpp"
#include "core/backend.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"

namespace nb::vulkan_test {
namespace {

using testing::Contains;
using testing::MatchesRegex;
using testing::Not;

Device device_with(const vulkan::Traits& traits, int processors, int64_t shared_memory) {
  Device device{.kind = DeviceKind::vulkan, .processors = processors, .shared_memory = shared_memory};
  store(traits, device);
  return device;
}

Device least_device() { return device_with({}, 2, 16384); }

Device large_device() {
  return device_with(
      {.integer_dot = true,
       .subgroup_size = 32,
       .max_threads = 1024,
       .max_texels = 1 << 27,
       .matrices = {{DType::f16, {16, 16, 16}}, {DType::bf16, {16, 16, 16}}, {DType::i8, {16, 16, 32}}}},
      132, 49152);
}

// "<kernel> <configuration>", cheapest first.
template <class Op>
std::vector<std::string> offers(const std::string& line, const Device& device) {
  const auto problem = std::get<typename Op::Problem>(parse_problem(line));
  std::multimap<double, std::string> ranked;
  for (const Kernel<Op>* kernel : vulkan_backend().kernels<Op>()) {
    if (kernel->refusal(problem, device)) continue;
    for (const Config& config : kernel->configs(problem, device)) {
      ranked.emplace(config.seconds, std::string(kernel->name) + " " + config.name);
    }
  }
  std::vector<std::string> names;
  for (const auto& [seconds, name] : ranked) names.push_back(name);
  return names;
}

TEST(DevicelessSelection, TheLeastDeviceTakesEveryFormat) {
  for (const Format& format : all_formats()) {
    const std::string line = "linear m=100 n=64 k=256 input=bf16 weight=" + format_label(format);
    EXPECT_THAT(offers<Linear>(line, least_device()), Contains("linear_tiled 4x3"));
  }
  EXPECT_THAT(offers<Attention>("attention queries=9 keys=9 dim=256", least_device()),
              Contains("attention_tiled 16x32"));
}

TEST(DevicelessSelection, TexturesAreOfferedOnlyWithinTheLimit) {
  const std::string line = "linear m=100 k=4096 input=f32 weight=int8_row n=";
  EXPECT_THAT(offers<Linear>(line + "256", least_device()), Contains("linear_tiled 4x4-texture"));
  EXPECT_THAT(offers<Linear>(line + "257", least_device()), Not(Contains(testing::EndsWith("texture"))));
  EXPECT_THAT(offers<Linear>(line + "256", least_device()).front(), Not(testing::EndsWith("texture")));
}

TEST(DevicelessSelection, MatrixTilesShrinkToFitSharedMemory) {
  const std::string line = "linear m=4096 n=4096 k=4096 weight=int8_row input=";
  EXPECT_EQ(offers<Linear>(line + "bf16", large_device()).front(), "linear_matrix 128x256x64-g2x4");
  EXPECT_EQ(offers<Linear>(line + "f32", large_device()).front(), "linear_matrix 128x256x32-g2x4");
}

TEST(DevicelessSelection, TilesFollowTheRows) {
  for (const std::string input : {"f16", "int8_group"}) {
    const auto first = [&](int rows) {
      const std::string line = text("linear m={} n=4096 k=14336 input={} weight=mxfp4", rows, input);
      return offers<Linear>(line, large_device()).front();
    };
    EXPECT_EQ(first(1), "linear_vector 1x4-t128");
    EXPECT_THAT(first(8), MatchesRegex("linear_matrix 16x128x.*-split"));
    EXPECT_THAT(first(16), MatchesRegex("linear_matrix 16x128x.*-split"));
    EXPECT_THAT(first(32), MatchesRegex("linear_matrix 32x128x.*-split"));
    EXPECT_THAT(first(64), MatchesRegex("linear_matrix 64x128x.*-split"));
    EXPECT_THAT(first(4096), MatchesRegex("linear_matrix 128x128x.*-g2x4"));
  }
}

}  // namespace
}  // namespace nb::vulkan_test
