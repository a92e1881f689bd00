#include "cpu/support.hpp"

namespace nb::cpu_test {
namespace {

class CpuLinear : public CpuTest {
 protected:
  // On the plain weight, then on the packed one.
  void expect_reference(LinearArgs args, double tolerance) {
    const std::vector<double> expected = reference::linear(args, reference::all_rows(args.input.rows));
    for (const MatrixView& weight : {args.weight, packed(args.weight)}) {
      args.weight = weight;
      on_every_kernel<Linear>(args, [&] {
        EXPECT_LE(relative_error(args.out, expected), tolerance);
        poison(args.out);
      });
    }
  }

  // Every data byte the same, and every scale 1.
  MatrixView constant(FormatId id, int64_t rows, int64_t columns, int byte) {
    const MatrixView out = matrix(format_of(id), rows, columns);
    std::memset(out.data.data(), byte, out.data.extent_bytes());
    fill(out.scales, [&](int64_t) { return out.format->scale == ScaleType::f32 ? 1 : 127; });
    return out;
  }
};

TEST_F(CpuLinear, EveryWeightMeetsEveryKindOfInput) {
  const std::optional<Format> input_formats[] = {std::nullopt, format_of(FormatId::int8_row),
                                                 format_of(FormatId::int8_group, 64),
                                                 format_of(FormatId::mxfp4), format_of(FormatId::fp8_group)};
  for (const Format& format : all_formats()) {
    const MatrixView weight = quantized(format, 147, 301);
    for (const auto& input_format : input_formats) {
      for (const int64_t m : {1, 2, 3, 4, 11}) {
        SCOPED_TRACE(testing::Message() << name(format) << " by "
                                        << (input_format ? name(*input_format) : "f32") << ", m = " << m);
        expect_reference({.input = floats(normal(DType::f32, {m, 301})),
                          .weight = weight,
                          .out = tensor(DType::f32, {m, 147}),
                          .input_format = input_format},
                         1e-6);
      }
    }
  }
}

TEST_F(CpuLinear, AppliesBiasEpilogueAndResidualInEveryType) {
  for (const auto& [dtype, tolerance] :
       {std::pair{DType::f32, 1e-6}, {DType::f16, 3e-4}, {DType::bf16, 2e-3}}) {
    for (const Epilogue epilogue : {Epilogue::gelu, Epilogue::gelu_tanh, Epilogue::silu, Epilogue::relu}) {
      for (const int64_t k : {0, 3}) {
        expect_reference({.input = floats(normal(dtype, {7, k})),
                          .weight = quantized(format_of(FormatId::int4_row), 139, k),
                          .out = tensor(dtype, {7, 139}),
                          .bias = normal(dtype, {139}),
                          .residual = normal(dtype, {7, 139}),
                          .epilogue = epilogue},
                         tolerance);
      }
    }
  }
}

// Pairwise byte products saturate at 16 bits, and 4-bit weights are summed in 16 bits.
TEST_F(CpuLinear, ExtremeCodesDoNotSaturate) {
  const std::pair<FormatId, int> weights[] = {{FormatId::int8_row, 127},  {FormatId::int8_row, 0x80},
                                              {FormatId::int4_row, 0x00}, {FormatId::int4_row, 0xFF},
                                              {FormatId::mxfp4, 0x77},    {FormatId::mxfp4, 0xFF}};
  for (const auto& [id, byte] : weights) {
    for (const int input : {127, 0x80}) {
      expect_reference({.input = constant(FormatId::int8_row, 2, 512, input),
                        .weight = constant(id, 17, 512, byte),
                        .out = tensor(DType::f32, {2, 17})},
                       0);
    }
  }
}

TEST_F(CpuLinear, DecodesEveryE4m3CodeAndEveryE8m0Scale) {
  const MatrixView by_code = constant(FormatId::mxfp8, 256, 1, 0);
  const MatrixView by_scale = constant(FormatId::mxfp8, 256, 1, encode_e4m3(1));
  for (int i = 0; i < 256; ++i) by_code.data.data<uint8_t>()[i] = by_scale.scales.data<uint8_t>()[i] = i;
  for (const MatrixView& weight : {by_code, by_scale}) {
    const LinearArgs args{.input = constant(FormatId::int8_row, 1, 1, 1),
                          .weight = weight,
                          .out = tensor(DType::f32, {1, 256})};
    on_every_kernel<Linear>(args, [&] {
      for (int i = 0; i < 256; ++i) {
        const double expected = value_at(weight, i, 0);
        EXPECT_TRUE(std::isnan(expected) ? std::isnan(load(args.out, i)) : load(args.out, i) == expected)
            << i;
      }
    });
  }
}

TEST_F(CpuLinear, ARowHasTheSameBitsAloneAsAmongManyOnAnyThreads) {
  constexpr int64_t kRows = 1030;  // past one slab
  constexpr int64_t kN = 40;
  constexpr int64_t kK = 520;
  const TensorView input = normal(DType::f32, {kRows, kK});
  const TensorView last = TensorView::dense(input.memory + (kRows - 1) * input.pitch(0), DType::f32, {1, kK});
  const MatrixView weight = quantized(format_of(FormatId::int4_group), kN, kK);
  for (const auto& input_format : {std::optional<Format>(), {format_of(FormatId::int8_group)}}) {
    const LinearArgs many{.input = floats(input),
                          .weight = packed(weight),
                          .out = tensor(DType::f32, {kRows, kN}),
                          .input_format = input_format};
    const LinearArgs alone{.input = floats(last),
                           .weight = weight,
                           .out = tensor(DType::f32, {1, kN}),
                           .input_format = input_format};
    const TensorView last_out = TensorView::dense(many.out.memory + (kRows - 1) * kN * 4, DType::f32, {kN});
    std::vector<std::vector<std::byte>> by_kernel;
    on_every_kernel<Linear>(many, [&] { by_kernel.push_back(bytes_of(last_out)); }, 2);
    size_t launches = 0;  // one row has two configurations per kernel
    on_every_kernel<Linear>(
        alone, [&] { EXPECT_TRUE(bytes_of(alone.out) == by_kernel.at(launches++ / 2)); }, 1);
  }
}

}  // namespace
}  // namespace nb::cpu_test
