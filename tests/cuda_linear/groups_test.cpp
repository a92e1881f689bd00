#include "backends/cuda/linear/groups.hpp"

#include <gmock/gmock.h>

#include <set>

#include "core/backend.hpp"
#include "core/problem.hpp"

namespace nb::gpu {
namespace {

TEST(Groups, ABandsItemsCoverItsRowsAndColumnsOnce) {
  constexpr int kTileRows = 64;
  constexpr int kColumnTiles = 5;
  const Band band{.group = 7, .first_row = 48, .end_row = 48 + 2 * kTileRows + 9, .first_tile = 4};
  std::set<std::pair<int, int>> covered;
  for (int item = 4 * kColumnTiles; item < 7 * kColumnTiles; ++item) {
    const GroupTile tile = GroupTile::of(item, band, kTileRows, kColumnTiles, 100);
    EXPECT_EQ(tile.first_weight, 700);
    for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row)
      EXPECT_TRUE(covered.emplace(row, tile.column_tile).second);
  }
  EXPECT_EQ(covered.size(), (band.end_row - band.first_row) * kColumnTiles);
  EXPECT_EQ(*covered.begin(), std::pair(band.first_row, 0));
  EXPECT_EQ(*covered.rbegin(), std::pair(band.end_row - 1, kColumnTiles - 1));
  EXPECT_EQ(GroupTile::of(0, {}, kTileRows, kColumnTiles, 100).rows, 0);
}

// The kernel and configuration with the lowest estimate.
std::string pick(const std::string& fields, int architecture = 90) {
  const Device device{.kind = DeviceKind::cuda,
                      .architecture = architecture,
                      .processors = 132,
                      .shared_memory = (architecture == 90 ? 227 : 99) << 10,
                      .cache_bytes = 50 << 20};
  const auto key = key_of(std::get<ExpertsProblem>(parse_problem("experts " + fields)));
  std::string best;
  double least = INFINITY;
  for (const Kernel<Experts>* kernel : cuda_backend().kernels<Experts>()) {
    if (kernel->refusal(key, device)) continue;
    for (const Config& config : kernel->configs(key, device)) {
      if (config.seconds >= least) continue;
      least = config.seconds;
      best = std::string(kernel->name) + " " + config.name;
    }
  }
  return best;
}

TEST(Groups, EachLoadOfExpertsGetsItsKindOfProduct) {
  using testing::StartsWith;
  const std::string sizes = "experts=128 top=8 outer=2048 inner=768 ";
  const std::string int8 = sizes + "gate_up=int8_row+h128 ";
  EXPECT_THAT(pick(int8 + "tokens=1"), StartsWith("experts_swapped unsorted"));
  EXPECT_THAT(pick(int8 + "tokens=16"), StartsWith("experts_swapped 8_tokens"));
  EXPECT_EQ(pick(int8 + "tokens=4096 input_format=int8_row"), "experts_wgmma 128_tokens");
  EXPECT_THAT(pick(sizes + "tokens=16 gate_up=uint4_group:64+bf16+h128"), StartsWith("experts_nibbles"));
}

TEST(Groups, EveryWeightHasAKernelOnEveryCard) {
  for (const int architecture : {86, 90}) {
    for (const Format& format : all_formats()) {
      for (const std::string tokens : {"1", "300", "131072"}) {
        const std::string fields =
            "experts=32 top=4 outer=2880 inner=2880 tokens=" + tokens + " gate_up=" + format_label(format);
        EXPECT_NE(pick(fields, architecture), "") << fields << " on " << architecture;
      }
    }
  }
}

}  // namespace
}  // namespace nb::gpu
