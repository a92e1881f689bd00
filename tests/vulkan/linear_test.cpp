#include <gmock/gmock.h>

#include "core/error.hpp"
#include "vulkan/support.hpp"

namespace nb::vulkan_test {
namespace {

using testing::Each;
using testing::ElementsAre;

class VulkanLinear : public VulkanTest {
 protected:
  MatrixView integers(int64_t rows, int64_t columns, const std::function<int(int64_t)>& code_of_row,
                      float scale = 1) {
    const MatrixView out = matrix(format_of(FormatId::int8_row), rows, columns);
    for (int64_t row = 0; row < rows; ++row)
      std::memset(out.data.data() + row * columns, code_of_row(row), columns);
    fill(out.scales, [=](int64_t) { return scale; });
    return out;
  }

  LinearArgs product(const MatrixView& input, const MatrixView& weight, DType out = DType::f32) {
    return {.input = input, .weight = weight, .out = tensor(out, {input.rows, weight.rows})};
  }

  static void expect_all(const LinearArgs& args, float value) {
    on_every_kernel<Linear>(args, [&] { EXPECT_THAT(values_of(args.out), Each(value)); });
  }

  static void expect_reference(const LinearArgs& args, std::string_view suffix = "") {
    const auto expected = reference::linear(args, reference::all_rows(args.input.rows));
    on_every_kernel<Linear>(args, [&] { EXPECT_LT(relative_error(args.out, expected), 3e-5); }, suffix);
  }
};

TEST_F(VulkanLinear, RowOfZerosGivesTheBias) {
  const MatrixView input = matrix(format_of(FormatId::int8_row), 2, 64);
  on_every_kernel<Quantize>({.input = constant(DType::f32, {2, 64}, 0), .out = input}, [&] {
    EXPECT_THAT(values_of(input.data), Each(0));
    EXPECT_THAT(values_of(input.scales), Each(0x1p-126F));
  });
  LinearArgs args = product(input, quantized(format_of(FormatId::int8_row), 5, 64));
  args.bias = constant(DType::f32, {5}, 3);
  expect_all(args, 3);
}

TEST_F(VulkanLinear, NoColumnsGiveTheBias) {
  LinearArgs args = product(floats(tensor(DType::f16, {3, 0})), matrix(format_of(FormatId::int8_row), 5, 0));
  args.bias = constant(DType::bf16, {5}, 7);
  expect_all(args, 7);
}

TEST_F(VulkanLinear, OddSizesMatchTheReference) {
  expect_reference(
      product(floats(normal(DType::f16, {2, 3})), quantized(format_of(FormatId::int4_group), 2736, 3)));
  expect_reference(
      product(floats(normal(DType::f32, {5, 2880})), quantized(format_of(FormatId::mxfp4), 33, 2880)));
  expect_reference(product(quantized(format_of(FormatId::fp8_group), 9, 576),
                           quantized(format_of(FormatId::fp8_block), 130, 576)));
}

TEST_F(VulkanLinear, TextureHoldsTheSameWeight) {
  for (const FormatId id : {FormatId::int8_row, FormatId::int4_group}) {
    expect_reference(product(floats(normal(DType::f32, {3, 256})), quantized(format_of(id), 70, 256)),
                     "-texture");
  }
}

TEST_F(VulkanLinear, Mxfp4RoundsToEven) {
  const std::array<float, 9> given{6, .25, .75, 1.25, 1.75, 2.5, 3.5, 5, 5.5};
  const TensorView input = tensor(DType::f32, {2, 8});
  fill(input, [&](int64_t i) { return given[std::min<int64_t>(i, 8)]; });
  const MatrixView out = matrix(format_of(FormatId::mxfp4), 2, 8);
  on_every_kernel<Quantize>({.input = input, .out = out}, [&] {
    const TensorView back = tensor(DType::f32, {2, 8});
    dequantize(out, back);
    EXPECT_THAT(values_of(back), ElementsAre(6, 0, 1, 1, 2, 2, 4, 4, 6, 6, 6, 6, 6, 6, 6, 6));
    EXPECT_THAT(values_of(out.scales), Each(127));
  });
}

TEST_F(VulkanLinear, ScaleByteOfZeroIsNotZero) {
  const MatrixView weight = matrix(format_of(FormatId::mxfp4), 1, 32);
  fill(weight.data, [](int64_t) { return 0x22; });  // ones
  fill(weight.scales, [](int64_t) { return 0; });
  expect_all(product(floats(constant(DType::bf16, {1, 32}, 0x1p100F)), weight), 0x1p-22F);
  expect_all(product(integers(1, 32, [](int64_t) { return 1; }, 0x1p100F), weight), 0x1p-22F);
}

TEST_F(VulkanLinear, ScalesFarApartKeepTheSmallBlocks) {
  const MatrixView weight = quantized(format_of(FormatId::mxfp4), 8, 128);
  fill(weight.scales, [](int64_t i) { return i % 2 == 0 ? 147 : 107; });
  const TensorView input = tensor(DType::f16, {4, 128});
  fill(input, [&](int64_t i) { return i / 32 % 2 == 0 ? 0 : normal(); });
  expect_reference(product(floats(input), weight));
}

TEST_F(VulkanLinear, ReluKeepsNan) {
  LinearArgs args =
      product(floats(constant(DType::f16, {1, 16}, 1)), integers(3, 16, [](int64_t n) { return n - 1; }));
  args.epilogue = Epilogue::relu;
  store(args.weight.scales, 1, -std::nanf(""));
  on_every_kernel<Linear>(args,
                          [&] { EXPECT_THAT(values_of(args.out), ElementsAre(0, testing::IsNan(), 16)); });
}

TEST_F(VulkanLinear, SumsPassTheRangeOfF16) {
  expect_all(
      product(floats(constant(DType::f16, {16, 4096}, 32)), integers(32, 4096, [](int64_t) { return 1; })),
      131072);
}

TEST_F(VulkanLinear, ExtremeCodesDoNotSaturate) {
  for (const auto& [code, sum] : {std::pair{127, 516128.F}, {-128, 524288.F}}) {
    const auto codes = [value = code](int64_t) { return value; };
    expect_all(product(integers(2, 32, codes), integers(3, 32, codes)), sum);
  }
}

TEST_F(VulkanLinear, IntegerSumsPassTheRangeOfI32) {
  const auto codes = [](int64_t) { return -128; };
  expect_all(product(integers(1, 1 << 17, codes), integers(1, 1 << 17, codes)), 0x1p31F);
}

TEST_F(VulkanLinear, EveryRowCountOfASmallProduct) {
  const MatrixView weight = integers(4, 8, [](int64_t) { return -2; }, 0.5);
  for (int m = 1; m <= 9; ++m)
    expect_all(product(floats(constant(DType::f16, {m, 8}, 1)), weight, DType::f16), -8);
}

TEST_F(VulkanLinear, EachColumnHasItsOwnSum) {
  const LinearArgs args =
      product(floats(constant(DType::f16, {45, 128}, 1)), integers(64, 128, [](int64_t n) { return n; }));
  on_every_kernel<Linear>(args, [&] {
    for (int i = 0; i < 45 * 64; ++i) ASSERT_EQ(load(args.out, i), 128 * (i % 64)) << i;
  });
}

TEST_F(VulkanLinear, SplitSumsRepeatBitForBit) {
  const LinearArgs args =
      product(floats(normal(DType::f16, {16, 8192})), quantized(format_of(FormatId::int8_row), 8, 8192));
  std::vector<std::vector<std::byte>> first;
  on_every_kernel<Linear>(args, [&] { first.push_back(bytes_of(args.out)); });
  for (int repeat = 1; repeat < 12; ++repeat) {
    size_t kernel = 0;
    on_every_kernel<Linear>(args, [&] { EXPECT_EQ(bytes_of(args.out), first[kernel++]); });
  }
}

TEST_F(VulkanLinear, WeightPastABindingOf128MiB) {
  constexpr int64_t kRows = 32769;
  const LinearArgs args =
      product(floats(constant(DType::f32, {1, 4096}, 1)),
              integers(kRows, 4096, [](int64_t row) { return row == kRows - 1 ? -1 : 1; }));
  std::vector<float> expected(kRows, 4096);
  expected.back() = -4096;
  on_every_kernel<Linear>(args, [&] { EXPECT_TRUE(values_of(args.out) == expected); }, "-t128");
}

TEST_F(VulkanLinear, MoreWorkgroupsThanOneDispatchTakes) {
  constexpr int64_t kRows = 4 * 65535 + 5;
  const LinearArgs args = product(floats(constant(DType::f32, {1, 16}, 1)),
                                  integers(kRows, 16, [](int64_t row) { return row % 101; }));
  on_every_kernel<Linear>(
      args,
      [&] {
        for (int64_t row = 0; row < kRows; ++row) ASSERT_EQ(load(args.out, row), 16 * (row % 101)) << row;
      },
      "1x4-t32");
}

TEST_F(VulkanLinear, LastRowLiesPastTwoGiB) {
  constexpr int64_t kRows = 65536;
  MatrixView input = MatrixView::dense(format_of(FormatId::int8_row), kRows, 16);
  input.scales = constant(DType::f32, {kRows, 1}, 1);
  LinearArgs args = product(input, integers(1, 16, [](int64_t) { return 2; }));
  args.input.data.strides[0] = 34816;
  std::vector<Buffer> buffers;
  try {
    api::for_each_tensor(args, [&](std::string_view, TensorView& view, api::Access) {
      const TensorView host = view;
      view.memory = {buffers.emplace_back(runtime().allocate(device(), view.extent_bytes())).get()};
      if (host.data() != nullptr) runtime().upload(device(), view.memory, bytes_of(host));
    });
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  runtime().upload(device(), args.input.data.memory + (kRows - 1) * args.input.data.pitch(0),
                   bytes_of(constant(DType::i8, {16}, 3)));
  for_each_kernel<Linear>(args, [&](const Kernel<Linear>& kernel, const Config& config) {
    float last = 0;
    runtime().upload(device(), args.out.memory + 4 * (kRows - 1), std::as_bytes(std::span(&last, 1)));
    launch(args, kernel, config);
    runtime().download(device(), std::as_writable_bytes(std::span(&last, 1)),
                       args.out.memory + 4 * (kRows - 1));
    EXPECT_EQ(last, 96);
  });
}

}  // namespace
}  // namespace nb::vulkan_test
