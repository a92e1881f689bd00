#include <limits>

#include "cpu/support.hpp"

namespace nb::cpu_test {
namespace {

class CpuQuantize : public CpuTest {
 protected:
  void expect_reference_bits(QuantizeArgs args, const Format& format) {
    SCOPED_TRACE(name(format));
    const MatrixView expected = matrix(format, args.input.sizes[0], args.input.sizes[1]);
    args.out = expected;
    reference::quantize(args);
    args.out = matrix(format, expected.rows, expected.columns);
    on_every_kernel<Quantize>(args, [&] {
      EXPECT_TRUE(bytes_of(args.out) == bytes_of(expected));
      for_each_part(args.out, [](std::string_view, const TensorView& part) { poison(part); });
    });
  }
};

TEST_F(CpuQuantize, MatchesTheReferenceOnZerosInfinitiesAndTinyBlocks) {
  constexpr int64_t kColumns = 1101;
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    const TensorView input = tensor(dtype, {131, kColumns});
    fill(input,
         [&](int64_t i) { return i < kColumns ? 0 : std::ldexp(normal(), 10 - i / kColumns * 5 % 160); });
    for (const Format& format : all_formats()) expect_reference_bits({.input = input}, format);
    store(input, 3 * kColumns + 40, std::numeric_limits<float>::infinity());
    store(input, 130 * kColumns + 1100, std::numeric_limits<float>::quiet_NaN());
    for (const Format& format : all_formats()) {
      expect_reference_bits({.input = input, .scale_rule = ScaleRule::floor, .amax_limit = 2}, format);
    }
  }
}

// Every f16 at a scale of 1 meets each tie, each subnormal and the saturation of every code type.
TEST_F(CpuQuantize, RoundsEveryFiniteHalfLikeTheReference) {
  const TensorView input = tensor(DType::f16, {2, 0x7C00});
  fill(input, [](int64_t i) { return decode_f16(i % 0x7C00 | i / 0x7C00 << 15); });
  for (const Format& format : all_formats()) {
    if (format.has_offsets() || format.has_tensor_scale()) continue;  // they take no given scales
    const TensorView scales = matrix(format, 2, 0x7C00).scales;
    fill(scales, [&](int64_t) { return format.scale == ScaleType::f32 ? 1 : 127; });
    expect_reference_bits({.input = input, .given_scales = scales}, format);
  }
}

TEST_F(CpuQuantize, UnpackingRestoresEveryByte) {
  for (const Format& format : all_formats()) {
    for (const auto& [rows, columns] : {std::pair{1, 3}, {16, 256}, {131, 301}, {5, 0}}) {
      const MatrixView plain = quantized(format, rows, columns);
      MatrixView restored = matrix(format, rows, columns);
      restored.tensor_scale = plain.tensor_scale;
      cpu_backend().packer->unpack(packed(plain), restored, 0);
      EXPECT_TRUE(bytes_of(restored) == bytes_of(plain)) << name(format);
    }
  }
}

TEST_F(CpuQuantize, PackingAddsAtMostFivePercent) {
  for (const Format& format : all_formats()) {
    const MatrixView plain = matrix(format, 2736, 2880);
    const auto [data, scales] = cpu_backend().packer->shapes(format, plain.rows, plain.columns);
    EXPECT_LE(data[0] * data[1] + scales[0] * scales[1],
              1.05 * (plain.data.extent_bytes() + plain.scales.extent_bytes()));
  }
}

}  // namespace
}  // namespace nb::cpu_test
