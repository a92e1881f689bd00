// How the product with swapped operands cuts up problems, on a described H100.
#include <gmock/gmock.h>

#include "backends/cuda/sm90/linear/swapped_tiling.hpp"
#include "support/cards.hpp"

namespace nb::gpu::linear {
namespace {

void expect_fit(const SwappedWork& work) {
  const std::vector<SwappedEstimate> ranked = rank_swapped(work, test::h100());
  ASSERT_FALSE(ranked.empty()) << name(work.weight) << " m=" << work.m << " k=" << work.k;
  for (const auto& [name, tiling, seconds] : ranked) {
    SCOPED_TRACE(name);
    const SwappedLayout layout = lay_out(tiling, work, test::h100());
    const int room = tiling.shared_bytes(test::h100()) - kSwappedHeader;
    EXPECT_GT(layout.stages, layout.teams);
    EXPECT_EQ(kSwappedStages % layout.teams, 0);
    EXPECT_LE(layout.stages * (layout.weight_stage + layout.input_stage) + tiling.table_bytes(work), room);
    if (tiling.wgmma && tiling.splits > 1) {
      const int fragments = tiling.tokens / kFragmentTokens;
      const int last_part = (fragments - 1) / tiling.splits * tiling.splits + tiling.splits - 1;
      EXPECT_LT(last_part, layout.inbox);
      EXPECT_LE(layout.row_warps * (layout.inbox + (layout.teams - 1) * fragments) * kFragmentBytes, room);
    } else {
      EXPECT_LE(layout.teams * tiling.tokens * sum_pitch(tiling.rows) * 16, room);
    }
    EXPECT_EQ(sum_pitch(tiling.rows) % 2, 1);
    // Each thread finishes one quad at a time. The producer's warp finishes all at once.
    if (layout.producer_finishes) {
      EXPECT_GE(layout.token_stride, layout.tokens);
      EXPECT_LE(layout.token_stride * layout.columns, 4 * 32);
    } else {
      EXPECT_EQ(layout.token_stride * layout.columns, 4 * 32 * tiling.warps());
    }
    EXPECT_EQ(layout.columns * layout.weight_step % 1024, 0);  // each half starts a swizzle pattern
    EXPECT_GT(seconds, 0);
    EXPECT_LT(seconds, 1);
  }
}

TEST(SwappedTiling, FitsForEveryFormatAndSize) {
  for (const Format& weight : all_formats()) {
    for (const int halves : {1, 2}) {
      for (const int64_t m : {1, 9, 17, 100, 1024}) {
        expect_fit({{DType::bf16}, weight, m, 1, 48, halves});
        expect_fit({{DType::bf16}, weight, m, 28672, 4096, halves});
        if (weight.scale == ScaleType::e8m0)
          expect_fit({{weight.data_dtype(), weight}, weight, m, 1280, 8192, halves});
        if (m > 128) continue;
        SwappedWork f16{{DType::f16}, weight, m, 2736, 2880, halves};
        if (weight.has_offsets() || weight.has_tensor_scale()) {  // as linear_nibbles asks for them
          f16.tabled = weight;
          f16.weight = format_of(FormatId::int4_group, 64);
        }
        expect_fit(f16);
      }
    }
  }
}

TEST(SwappedTiling, LeavesRoomForTheLargestTableOfScales) {
  for (const int64_t m : {1, 16, 128}) {
    for (const int64_t k : {32, 4096, 1 << 16}) {
      expect_fit({.input = {DType::f16},
                  .weight = format_of(FormatId::int4_group),
                  .m = m,
                  .n = 4096,
                  .k = k,
                  .halves = 2,
                  .tabled = format_of(FormatId::uint4_group, 32)});
    }
  }
}

TEST(SwappedTiling, SplitsKOnlyWhenTilesAreFew) {
  const auto best = [](int64_t m, int64_t n, int64_t k) {
    return rank_swapped({{DType::bf16}, format_of(FormatId::int4_group), m, n, k, 1}, test::h100())
        .front()
        .tiling;
  };
  EXPECT_GT(best(16, 1024, 8192).splits, 1);
  EXPECT_EQ(best(128, 32768, 4096).splits, 1);
  EXPECT_FALSE(best(1, 32768, 4096).wgmma);
  EXPECT_TRUE(best(64, 32768, 4096).wgmma);
}

}  // namespace
}  // namespace nb::gpu::linear
