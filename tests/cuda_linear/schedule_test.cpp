#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <random>
#include <vector>

#include "backends/cuda/sm90/linear/tiling.hpp"

namespace nb::gpu::linear {
namespace {

TEST(Divisor, AgreesWithDivision) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  for (const int value : {1, 2, 3, 7, 66, 4096, 65537, kLargest / 3, kLargest}) {
    for (const int number :
         {0, 1, value - 1, value, kLargest / value * value - 1, kLargest / value * value, kLargest}) {
      EXPECT_EQ(Divisor(value).quotient(number), number / value) << number << " / " << value;
    }
  }
}

// How many steps each group of 64 rows by 64 columns is given. Its splits must come in order.
std::vector<int> steps_given(const Schedule& schedule, const Extent& extent) {
  const int rows = ceil_div(extent.rows, kChunk);
  const int columns = ceil_div(extent.columns, kChunk);
  std::vector<int> given(static_cast<size_t>(rows) * columns);
  for (int block = 0; block < schedule.items * schedule.cluster_size(); ++block) {
    const int rank = block % schedule.cluster_size();
    const Tile tile = schedule.tile(block / schedule.cluster_size(), rank % schedule.cluster_rows,
                                    rank / schedule.cluster_rows);
    EXPECT_GT(tile.steps, 0);
    EXPECT_EQ(schedule.span(block / schedule.cluster_size()).width, tile.width);
    EXPECT_EQ(schedule.span(block / schedule.cluster_size()).steps, tile.steps);
    EXPECT_EQ(tile.width % extent.grain + tile.column % extent.grain, 0);
    for (int row = tile.row / kChunk; row < std::min(rows, (tile.row + schedule.rows) / kChunk); ++row) {
      for (int column = tile.column / kChunk; column < std::min(columns, (tile.column + tile.width) / kChunk);
           ++column) {
        EXPECT_EQ(given[row * columns + column], tile.first_step);
        given[row * columns + column] += tile.steps;
      }
    }
  }
  return given;
}

TEST(Schedule, GivesEveryStepOfEveryTileOnce) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  int with_narrow_tiles = 0;
  for (int round = 0; round < 60; ++round) {
    const Extent extent{up_to(round % 2 ? 9000 : 300), up_to(6000), up_to(round % 3 ? 20 : 600),
                        round % 5 ? kChunk : 2 * kChunk};
    const Device device{.processors = round % 4 ? 132 : 14};
    const Traits traits{.longest_run = 224};
    for (const auto& [name, tiling, seconds] : rank_tilings(traits, {extent}, device)) {
      SCOPED_TRACE(testing::Message()
                   << name << " " << extent.rows << " " << extent.columns << " " << extent.steps);
      const Schedule schedule =
          make_schedule(tiling, extent, device.processors / tiling.cluster_rows / tiling.cluster_columns);
      const std::vector<int> given = steps_given(schedule, extent);
      ASSERT_EQ(std::ranges::count(given, extent.steps), std::ssize(given));
      EXPECT_EQ(schedule.items, schedule.split_items.value() * tiling.splits);
      EXPECT_LE(schedule.split_steps, traits.longest_run);
      with_narrow_tiles += schedule.first_region_items < schedule.split_items.value();
    }
  }
  EXPECT_GT(with_narrow_tiles, 20);
}

TEST(Schedule, TurnsTheClusterToSaveAWave) {
  // 99 rows of 8 tiles are six waves of 132, but pairs of rows would need a seventh.
  const Tiling turns{.width = 128, .teams = 2, .cluster_rows = 2};
  const Extent extent{99 * 128, 1024, 32};
  const Schedule schedule = make_schedule(turns, extent, 66);
  EXPECT_EQ(schedule.items, 6 * 66);
  EXPECT_EQ(std::ranges::count(steps_given(schedule, extent), extent.steps), 99 * 2 * 16);
  EXPECT_EQ(make_schedule(turns, {132 * 128, 1024, 32}, 66).cluster_rows, 2);
}

TEST(Schedule, FillsTheLastWaveWithNarrowTiles) {
  // 216 items of full width would take four waves of 66.
  const Schedule schedule = make_schedule({.cluster_rows = 2}, {4608, 3072, 24}, 66);
  EXPECT_EQ(schedule.first_region_items, 3 * 66);
  EXPECT_LE(schedule.items, 4 * 66);
  EXPECT_LT(schedule.regions[1].width, kMaxWidth);
}

}  // namespace
}  // namespace nb::gpu::linear
