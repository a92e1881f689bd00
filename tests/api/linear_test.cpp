#include <limits>
#include <thread>

#include "api/calls.hpp"
#include "core/text.hpp"
#include "dispatch/backends.hpp"
#include "dispatch/table.hpp"
#include "support/tuning_folder.hpp"

namespace nb::test {
namespace {

using testing::Each;
using testing::HasSubstr;

constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

TEST(CLinear, RunsAndSaysWhatRan) {
  LinearCall call;
  call.context.info = &call.info;
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.out.first(8), Each(17));
  EXPECT_EQ(call.out.values[8], -1);
  EXPECT_STREQ(call.info.problem, "linear m=2 n=4 k=8 input=f32 weight=int8_row bias=f32 weight_alignment=8");
  EXPECT_STREQ(call.info.backend, "cpu");
}

TEST(CLinear, RefusalsNameTheArgument) {
  using C = LinearCall;
  expect_refusals<C>({
      {[](C& c) { c.codes.reshape({1, 1, 4, 8}); }, "weight has shape [1, 1, 4, 8]; expected 2 dimensions"},
      {[](C& c) { c.scales.reshape({3, 1}); }, "weight scales has shape [3, 1]; expected [4, 1]"},
      {[](C& c) { c.bias.raw.device = {kDLCUDA, 1}; }, "bias is on cuda:1, but input is on cpu"},
      {[](C& c) { c.bias.raw.device = {kDLROCM, 0}; }, "bias is on DLPack device type 10", NB_UNSUPPORTED},
      {[](C& c) { c.x.raw.dtype = {kDLFloat, 64, 1}; }, "input has type f64", NB_INVALID_TYPE},
      {[](C& c) { c.codes.raw.dtype = narrowbit::kU8; }, "weight data has type u8; expected i8",
       NB_INVALID_TYPE},
      {[](C& c) { c.x.reshape({2, 9}); }, "input has 9 columns, but weight has shape [4, 8]"},
      {[](C& c) { c.x.reshape({}); }, "input has shape []"},
      {[](C& c) { c.x.reshape({2, 8}, {1, 2}); },
       "input has shape [2, 8] and strides [1, 2]; expected a last stride of 1"},
      {[](C& c) { c.x.reshape({2, 8}, {-8, 1}); }, "expected no negative stride"},
      {[](C& c) { c.x.reshape({2, 8}, {kHuge, 1}); }, "expected at most 2^48 elements"},
      {[](C& c) { c.x.reshape({kHuge, kHuge, 8}); }, "expected at most 2^48 elements"},
      {[](C& c) { c.x.reshape({2, 2, 8}, {8, 16, 1}); }, "leading axes that one stride steps through"},
      {[](C& c) { c.x.raw.byte_offset = 2; }, "input starts at an address that is not a multiple"},
      {[](C& c) { c.x.raw.data = nullptr; }, "input has a NULL data pointer"},
      {[](C& c) { c.out.reshape({2, 4}, {3, 1}); },
       "out has shape [2, 4] and strides [3, 1]; expected elements that do not overlap"},
      {[](C& c) { c.out.raw.data = c.x.values.data() + 15; }, "out overlaps input"},
      {[](C& c) { c.args.residual = &c.bias.raw; }, "residual has shape [1, 4]; expected [2, 4]"},
      {[](C& c) { c.args.weight = nullptr; }, "weight is NULL"},
      {[](C& c) { c.weight.format = nullptr; }, "a hadamard or a layout, but no format"},
      {[](C& c) { c.weight.layout = "cpu_panels"; }, "weight data has shape [4, 8]"},
      {[](C& c) { c.args.epilogue = "tanh"; }, "epilogue is \"tanh\"; expected one of none, gelu"},
      {[](C& c) { c.args.size = 0; }, "args has size 0"},
      {[](C& c) { c.context.backend = "tpu"; }, "backend is \"tpu\""},
      {[](C& c) { c.context.backend = "cudnn"; }, "backend is cudnn, which takes cuda tensors",
       NB_UNSUPPORTED},
      {[](C& c) { c.context.threads = -1; }, "threads is -1"},
  });
}

TEST(CLinear, AWorkspaceMustBeLargeAlignedAndSeparate) {
  LinearCall call;
  call.args.input_format = "int8_group:32";
  size_t bytes = 0;
  ASSERT_EQ(call.query(&bytes), NB_OK) << nb_error_message();
  ASSERT_GT(bytes, 0);
  const auto failure = [&](void* workspace, size_t size) {
    call.context.workspace = workspace;
    call.context.workspace_bytes = size;
    return std::string(call.run() == NB_INVALID_VALUE ? nb_error_message() : "");
  };
  EXPECT_THAT(failure(call.workspace.data(), bytes - 1),
              HasSubstr(text("workspace has {} bytes; expected {}", bytes - 1, bytes)));
  EXPECT_THAT(failure(nullptr, bytes), HasSubstr("workspace has 0 bytes"));
  EXPECT_THAT(failure(call.workspace.data() + 64, bytes), HasSubstr("expected a multiple of 256"));
  EXPECT_THAT(call.out.first(8), Each(-1));
  call.workspace.fill(0xff);
  EXPECT_EQ(failure(call.workspace.data(), bytes), "");
  EXPECT_THAT(call.out.first(8), Each(testing::FloatNear(17, 1e-5)));
  call.bias.raw.data = call.workspace.data();
  EXPECT_THAT(failure(call.workspace.data(), bytes), HasSubstr("workspace overlaps bias"));
}

TEST(CLinear, AQueryNeedsNoData) {
  LinearCall call;
  for (Slot* slot : call.slots()) slot->raw.data = nullptr;
  size_t bytes = 0;
  EXPECT_EQ(call.query(&bytes), NB_OK) << nb_error_message();
  EXPECT_EQ(call.query(nullptr), NB_INVALID_VALUE);
}

TEST(CLinear, NoRowsWriteNothingAndNoColumnsGiveTheBias) {
  for (const char* input_format : {static_cast<const char*>(nullptr), "int8_row", "int8_group"}) {
    LinearCall call;
    call.args.input_format = input_format;
    call.x.raw.data = nullptr;
    call.x.reshape({3, 0, 8}, {-1, -1, -1});
    call.out.reshape({3, 0, 4});
    ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
    EXPECT_THAT(call.out.first(8), Each(-1));
    call.x.reshape({2, 0});
    call.codes.reshape({4, 0});
    call.weight.columns = 0;
    call.out.reshape({2, 4});
    ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
    EXPECT_THAT(call.out.first(8), Each(1));
  }
}

TEST(CLinear, AxesOfLengthOneMayHaveAnyStride) {
  LinearCall call;
  call.x.reshape({1, 2, 1, 8}, {kHuge, 8, -7, 1});
  call.scales.reshape({4, 1}, {1, 99});
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.out.first(8), Each(17));
}

TEST(CLinear, OutMayBeTheResidualOrASliceBesideTheInput) {
  LinearCall call;
  call.x.reshape({2, 8}, {12, 1});
  call.out.reshape({2, 4}, {12, 1});
  call.out.raw.data = call.x.raw.data;
  call.out.raw.byte_offset = 32;
  call.args.residual = &call.out.raw;
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  for (int index = 0; index < 24; ++index) EXPECT_EQ(call.x.values[index], index % 12 < 8 ? 1 : 18) << index;
  call.out.raw.byte_offset = 36;
  EXPECT_EQ(call.run(), NB_INVALID_VALUE);
}

TEST(CLinear, StructsAreReadByTheirSize) {
  LinearCall call;
  call.args.size = offsetof(nb_linear_args, bias);
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.out.first(8), Each(16));

  struct {
    nb_linear_args known;
    size_t added;
  } newer{call.args, 0};
  newer.known.size = sizeof newer;
  EXPECT_EQ(nb_linear(&newer.known, &call.context), NB_OK);
  newer.added = 1;
  EXPECT_EQ(nb_linear(&newer.known, &call.context), NB_UNSUPPORTED);
}

TEST(CLinear, StructsOfTheFirstReleaseKeepTheirSizesAndMeaning) {
  static_assert(offsetof(nb_matrix, hadamard) == 64 && offsetof(nb_linear_args, branch_down) == 88);
  static_assert(offsetof(nb_attention_args, cu_seqlens_q) == 136);
  static_assert(sizeof(nb_storage) == 56 && sizeof(nb_layer_defaults) == 32 && sizeof(nb_call_info) == 40);
  LinearCall call;
  call.input.size = call.weight.size = 64;
  call.args.size = 88;
  call.weight.hadamard = 7;  // whatever follows such a struct
  call.args.branch_down = &call.x.raw;
  ASSERT_EQ(call.run(), NB_OK) << nb_error_message();
  EXPECT_THAT(call.out.first(8), Each(17));
}

TEST(CLinear, EachThreadHasItsOwnResultsAndMessage) {
  const auto work = [](int64_t rows, const char* epilogue) {
    LinearCall call;
    call.args.epilogue = epilogue;
    EXPECT_EQ(call.run(), NB_INVALID_VALUE);
    call.args.epilogue = nullptr;
    narrowbit::Context context(narrowbit::host_memory, {.threads = 1});
    for (int round = 0; round < 100; ++round) {
      call.x.reshape({rows + round, 8});
      call.out.reshape({rows + round, 4});
      context.linear(call.args);
      ASSERT_THAT(call.out.first((rows + round) * 4), Each(17));
    }
    EXPECT_THAT(nb_error_message(), HasSubstr(epilogue));
  };
  const std::jthread other(work, 1, "first");
  work(50, "second");
}

TEST(CLinear, ATableFromMemoryTakesOverACachedChoice) {
  const TuningFolder folder;
  LinearCall call;
  call.context.info = &call.info;
  call.args.epilogue = "relu";
  ASSERT_EQ(call.run(), NB_OK);
  EXPECT_STREQ(call.info.source, "cost model");
  const Table table{{call.info.problem, {call.info.backend, call.info.kernel, call.info.config}}};
  narrowbit::load_tuning_table(to_json({{DeviceId::of(find_device(cpu_backend(), 0)), table}}), "the app's");
  ASSERT_EQ(call.run(), NB_OK);
  EXPECT_STREQ(call.info.source, "the app's");
  EXPECT_THROW(narrowbit::load_tuning_table("{"), narrowbit::Error);
}

TEST(CQuantize, OptionsWithNoEffectAreRefused) {
  using C = QuantizeCall;
  static const float kLimits[] = {1, 0};
  expect_refusals<C>({
      {[](C& c) { c.args.scale_rule = "ceil"; }, "only mxfp8 and mxfp4 take a rule"},
      {[](C& c) { c.args.amax_limit = &kLimits[1]; }, "amax_limit is 0"},
      {[](C& c) { c.args.amax_limit = kLimits, c.args.scales = &c.x.raw; },
       "amax_limit has no effect when scales are given"},
      {[](C& c) { c.args.scales = &c.x.raw; }, "scales has shape [2, 8]; expected [2, 1]"},
      {[](C& c) { c.out.group_size = 64; }, "int8_row has fixed blocks"},
      {[](C& c) { c.scales.raw.data = c.codes.raw.data; }, "out overlaps out"},
  });
}

TEST(CppLayer, QuantizesPacksAndUnpacksEveryFormatExactly) {
  struct Owned {
    Owned(const narrowbit::Quantized& kind, const char* backend)
        : matrix(kind, kind.storage(backend), data.data(), scales.data(), narrowbit::kCpu,
                 extra_parts(kind, kind.storage(backend))) {}
    narrowbit::ExtraParts extra_parts(const narrowbit::Quantized& kind, const nb_storage& storage) {
      narrowbit::ExtraParts parts;
      if (kind.parts().offsets != 0)
        parts.offsets = {
            extra.data(), storage.scales_type, {storage.scales_shape[0], storage.scales_shape[1]}};
      if (kind.parts().tensor_scale != 0) parts.tensor_scale = {extra.data(), narrowbit::kF32, {1, 1}};
      return parts;
    }
    std::vector<float> extra = std::vector<float>(1 << 14);
    std::vector<float> data = std::vector<float>(1 << 14);
    std::vector<float> scales = std::vector<float>(1 << 14);
    narrowbit::Matrix matrix;
  };
  narrowbit::Context context(narrowbit::host_memory);
  for (const Format& format : all_formats()) {
    const narrowbit::Quantized kind{std::string(name(format)), 3, 131};
    std::vector<float> values(3 * 131,
                              -largest_code(format.code) * (format.has_tensor_scale() ? 112 : 0.25F));
    std::vector<float> restored(values.size());
    const Owned plain(kind, nullptr);
    const Owned packed(kind, "cpu");
    const Owned unpacked(kind, nullptr);
    context.quantize(
        {.input = narrowbit::Tensor(values.data(), narrowbit::kF32, {3, 131}), .out = plain.matrix});
    context.repack(plain.matrix, packed.matrix);
    context.repack(packed.matrix, unpacked.matrix);
    context.dequantize(unpacked.matrix, narrowbit::Tensor(restored.data(), narrowbit::kF32, {3, 131}));
    EXPECT_EQ(restored, values) << kind.format;
  }
}

}  // namespace
}  // namespace nb::test
