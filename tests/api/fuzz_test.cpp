// Seeded random descriptors. These tests find the most under the asan preset.
#include <limits>
#include <random>
#include <set>

#include "api/calls.hpp"

namespace nb::test {
namespace {

class Fuzz : public testing::Test {
 protected:
  int64_t below(int64_t end) { return static_cast<int64_t>(random_() % end); }

  int64_t wild() {
    constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
    constexpr int64_t kValues[] = {-kMost - 1,    -1,        0,         1,    2, 4, 5, 8, 1 << 30,
                                   (1 << 30) + 1, 1LL << 32, 1LL << 47, kMost};
    return kValues[below(std::ssize(kValues))];
  }

  void mutate(Slot& slot) {
    const int64_t field = below(12);
    if (field < 4) slot.shape[below(4)] = wild();
    if (field == 4) slot.raw.ndim = static_cast<int32_t>(below(9) - 1);
    if (field == 5)
      slot.raw.dtype = {static_cast<uint8_t>(below(20)), static_cast<uint8_t>(8 << below(4)), 1};
    if (field == 6) slot.raw.device = {static_cast<DLDeviceType>(below(16)), static_cast<int32_t>(wild())};
    if (field == 7) slot.raw.byte_offset = wild();
    if (field == 8) slot.raw.shape = nullptr;
    if (field > 8) {
      slot.raw.strides = slot.strides.data();
      for (int64_t& stride : slot.strides) stride = below(2) ? 1 : wild();
    }
  }

  // A query reads no tensor, so it is safe with any descriptor.
  template <class SomeCall>
  void query_wild_descriptors(int rounds = 4000) {
    std::set<nb_status> seen;
    for (int round = 0; round < rounds; ++round) {
      SomeCall call;
      const std::vector<Slot*> slots = call.slots();
      for (int64_t count = below(3); count >= 0; --count) mutate(*slots[below(std::ssize(slots))]);
      size_t bytes = 0;
      const nb_status status = call.query(&bytes);
      seen.insert(status);
      ASSERT_LE(status, NB_UNSUPPORTED) << "round " << round << ": " << nb_error_message();
      ASSERT_LT(bytes, size_t{1} << 60) << "round " << round;
    }
    EXPECT_EQ(seen.size(), 4);
    EXPECT_EQ(SomeCall().run(), NB_OK);
  }

 private:
  std::mt19937_64 random_{1};  // NOLINT(bugprone-random-generator-seed): repeatable on purpose
};

TEST_F(Fuzz, WildDescriptorsGetAStatus) {
  query_wild_descriptors<QuantizeCall>();
  query_wild_descriptors<LinearCall>();
  query_wild_descriptors<AttentionCall>();
  query_wild_descriptors<GatedCall>();
  query_wild_descriptors<TransformCall>();
  query_wild_descriptors<RotateCall>();
  query_wild_descriptors<BranchCall>(1000);
  query_wild_descriptors<ExpertsCall>(1000);
  query_wild_descriptors<AppendCall>(1000);
  query_wild_descriptors<PagedCall>(1000);
  query_wild_descriptors<StepCall>(1000);
}

TEST_F(Fuzz, AnOutputInTheInputsBufferIsRightOrRefused) {
  int accepted = 0;
  for (int round = 0; round < 3000; ++round) {
    LinearCall call;
    const int64_t rows = 1 + below(4);
    const int64_t in_stride = below(20);
    const int64_t out_stride = below(2) ? in_stride : below(20);
    const int64_t start = below(40);
    call.x.reshape({rows, 8}, {in_stride, 1});
    call.out.reshape({rows, 4}, {out_stride, 1});
    call.out.raw.data = call.x.values.data() + start;

    std::set<int64_t> used;
    for (int64_t index = 0; index < rows * 8; ++index) used.insert(index / 8 * in_stride + index % 8);
    std::vector<float> expected = call.x.values;
    bool collides = false;
    for (int64_t index = 0; index < rows * 4; ++index) {
      const int64_t place = start + index / 4 * out_stride + index % 4;
      collides |= !used.insert(place).second;
      expected[place] = 17;
    }
    const nb_status status = call.run();
    if (collides) {
      ASSERT_EQ(status, NB_INVALID_VALUE) << "round " << round;
    } else if (status == NB_OK) {
      ++accepted;
      ASSERT_EQ(call.x.values, expected) << "round " << round;
    }
  }
  EXPECT_GT(accepted, 500);
}

}  // namespace
}  // namespace nb::test
