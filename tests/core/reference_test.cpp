// The reference judges every kernel, so it is itself held to values worked out by hand.
#include "reference/reference.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "core/host.hpp"

namespace nb {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;

constexpr float kInf = std::numeric_limits<float>::infinity();

TensorView view(std::vector<float>& values, std::initializer_list<int64_t> sizes) {
  return TensorView::dense({values.data()}, DType::f32, sizes);
}

auto close_to(double value) { return DoubleNear(value, 1e-6); }

struct Quantized {
  Quantized(FormatId id, std::vector<float> values, int64_t rows, QuantizeArgs args = {})
      : matrix(MatrixView::dense(format_of(id), rows, std::ssize(values) / rows)),
        data(matrix.data.extent_bytes()),
        scales(matrix.scales.elements()),
        extra(scales.size() + 1) {
    matrix.data.memory = {data.data()};
    matrix.scales.memory = {scales.data()};
    matrix.offsets.memory = matrix.tensor_scale.memory = {extra.data()};
    args.input = view(values, {rows, matrix.columns});
    args.out = matrix;
    reference::quantize(args);
  }

  std::vector<double> row(int64_t index) const {
    std::vector<double> values(matrix.columns);
    read_row(matrix, index, values.data());
    return values;
  }

  MatrixView matrix;
  std::vector<uint8_t> data;
  std::vector<float> scales;
  std::vector<float> extra;  // the offsets or the tensor scale
};

TEST(ReferenceQuantize, Mxfp4RoundsTiesToEven) {
  const Quantized q(FormatId::mxfp4, {6, .25, .75, 1.25, 1.75, 2.5, 3.5, 5}, 1);
  EXPECT_THAT(q.row(0), ElementsAre(6, 0, 1, 1, 2, 2, 4, 4));
  EXPECT_EQ(q.data[0], 0x07);
}

TEST(ReferenceQuantize, AnOddInt4RowEndsWithTheCodeForZero) {
  const Quantized q(FormatId::int4_row, {14, -14, 4}, 1);
  EXPECT_THAT(q.data, ElementsAre(0x1f, 0x8a));
  EXPECT_THAT(q.scales, ElementsAre(2));
}

TEST(ReferenceQuantize, UnsignedCodesSpanTheirGroup) {
  const Quantized q(FormatId::uint4_group, {100, 130, 103, 104.9F, 129}, 1);
  EXPECT_THAT(q.row(0), ElementsAre(100, 130, 104, 104, 128));
  EXPECT_THAT(q.scales, ElementsAre(2));
  EXPECT_EQ(q.extra[0], 100);
}

TEST(ReferenceQuantize, Nvfp4GivesItsLargestBlockTheLargestScale) {
  std::vector<float> values(32);
  values[0] = -2 * 6 * 448;
  values[16] = 36;
  values[17] = 10;
  const Quantized q(FormatId::nvfp4, values, 1);
  EXPECT_EQ(q.extra[0], 2);
  EXPECT_EQ(scale_at(q.matrix, 0, 0), 448);
  EXPECT_EQ(scale_at(q.matrix, 0, 16), 3);
  EXPECT_EQ(q.row(0)[0], values[0]);
  EXPECT_EQ(q.row(0)[17], 9);
}

TEST(ReferenceQuantize, ZerosStayZeroAndANanSpoilsOnlyItsBlock) {
  for (const Format& format : all_formats()) {
    SCOPED_TRACE(name(format));
    std::vector<float> values(129 * 129);
    EXPECT_THAT(Quantized(format.id, values, 129).row(128), Each(0));
    values.back() = kInf;
    const Quantized q(format.id, values, 129);
    EXPECT_TRUE(std::isnan(q.row(128)[128]));
    EXPECT_EQ(code_at(q.matrix, 128, 128), 0);
    EXPECT_EQ(std::isnan(q.row(128)[127]), format.block_columns == Format::kWhole);
    EXPECT_EQ(std::isnan(q.row(127)[128]), format.block_rows == Format::kWhole);
  }
}

TEST(ReferenceQuantize, LimitsAndGivenScalesSaturate) {
  EXPECT_THAT(Quantized(FormatId::fp8_row, {1000, 1}, 1, {.amax_limit = 448}).row(0), ElementsAre(448, 1));
  std::vector<float> given{0.5};
  EXPECT_THAT(Quantized(FormatId::int8_row, {1000, 1}, 1, {.given_scales = view(given, {1, 1})}).row(0),
              ElementsAre(63.5, 1));
}

TEST(ReferenceLinear, AddsTheBiasThenActivatesThenAddsTheResidual) {
  std::vector<float> input{9, 9, 127, 0.4F};
  std::vector<float> bias{1, 2};
  std::vector<float> residual{0, 0, 10, 20};
  const Quantized weight(FormatId::int4_row, {7, 1, -7, 0}, 2);
  LinearArgs args{.input = {.rows = 2, .columns = 2, .data = view(input, {2, 2})},
                  .weight = weight.matrix,
                  .bias = view(bias, {2}),
                  .residual = view(residual, {2, 2}),
                  .epilogue = Epilogue::relu};
  const int64_t second[] = {1};
  EXPECT_THAT(reference::linear(args, second), ElementsAre(close_to(900.4), 20));
  args.input_format = format_of(FormatId::int8_row);
  EXPECT_THAT(reference::linear(args, second), ElementsAre(900, 20));
  EXPECT_THAT(reference::activate(Epilogue::gelu, 1), close_to(0.8413447));
  EXPECT_THAT(reference::activate(Epilogue::gelu_tanh, 1), close_to(0.8411920));
  EXPECT_THAT(reference::activate(Epilogue::silu, 1), close_to(0.7310586));
}

// Two queries of zero over five keys with V[j] = j, so a row is the mean index of what it sees.
class ReferenceAttention : public testing::Test {
 protected:
  reference::Attended run() const { return reference::attention(args, reference::all_rows(2)); }

  std::vector<float> query{0, 0};
  std::vector<float> key{1, 1, 1, 1, 1};
  std::vector<float> value{0, 1, 2, 3, 4};
  AttentionArgs args{view(query, {1, 1, 2, 1}), view(key, {1, 1, 5, 1}), view(value, {1, 1, 5, 1})};
};

TEST_F(ReferenceAttention, CausalityAndWindowsFollowTheAlignment) {
  args.visibility = {.causal = true};
  EXPECT_THAT(run().out, ElementsAre(0, 0.5));
  args.visibility.align = CausalAlign::bottom_right;
  EXPECT_THAT(run().out, ElementsAre(close_to(1.5), close_to(2)));
  args.visibility = {.align = CausalAlign::bottom_right, .left = 1, .right = 1};
  EXPECT_THAT(run().out, ElementsAre(close_to(3), close_to(3.5)));
}

TEST_F(ReferenceAttention, PaddingIsNeverReadAndAnEmptyRowIsZero) {
  int32_t length = 1;
  key[1] = value[1] = NAN;
  value[0] = 7;
  args.kv_lengths = TensorView::dense({&length}, DType::i32, {1});
  args.visibility = {.causal = true, .align = CausalAlign::bottom_right};
  EXPECT_THAT(run().out, ElementsAre(0, 7));
  EXPECT_THAT(run().lse, ElementsAre(-kInf, 0));
}

TEST_F(ReferenceAttention, ASinkJoinsOnlyTheDenominator) {
  std::vector<float> sink{std::log(5.0F)};
  args.sinks = view(sink, {1});
  EXPECT_THAT(run().out, Each(close_to(1)));
  EXPECT_THAT(run().lse, Each(close_to(std::log(10))));
}

TEST_F(ReferenceAttention, ScoresAreCappedBeforeTheMaskIsAdded) {
  std::vector<float> mask{0, 0, -kInf, -kInf, -kInf, 0, -1000, -kInf, -kInf, -kInf};
  query[0] = query[1] = 100;
  key[1] = 2;
  args.softcap = 50;
  args.mask = view(mask, {1, 1, 2, 5});
  EXPECT_THAT(run().out, ElementsAre(DoubleNear(0.854, 1e-3), 0));
}

TEST(ReferenceMerge, WeighsByLseAndSkipsEmptyParts) {
  std::vector<float> outputs[] = {{1, NAN, NAN}, {5, 2, NAN}};
  std::vector<float> lses[] = {{0, -kInf, -kInf}, {std::log(3.0F), 1, -kInf}};
  const MergeArgs args{{view(outputs[0], {1, 1, 3, 1}), view(outputs[1], {1, 1, 3, 1})},
                       {view(lses[0], {1, 1, 3}), view(lses[1], {1, 1, 3})}};
  const auto [out, lse] = reference::merge(args, reference::all_rows(3));
  EXPECT_THAT(out, ElementsAre(close_to(4), 2, 0));
  EXPECT_THAT(lse, ElementsAre(close_to(std::log(4)), 1, -kInf));
}

}  // namespace
}  // namespace nb
