// Buffers, streams and adopted devices, through the public interface.
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <narrowbit/narrowbit.hpp>
#include <thread>

#include "backends/vulkan/runtime/traits.hpp"
#include "vulkan/application.hpp"
#include "vulkan/support.hpp"

namespace nb::vulkan_test {
namespace {

using narrowbit::check;
using testing::Each;
using testing::HasSubstr;

std::shared_ptr<nb_vulkan_buffer_t> make_buffer(int device, size_t bytes) {
  nb_vulkan_buffer buffer = nullptr;
  check(nb_vulkan_buffer_create(device, bytes, &buffer));
  return {buffer, nb_vulkan_buffer_destroy};
}

std::shared_ptr<nb_vulkan_stream_t> make_stream(int device) {
  nb_vulkan_stream stream = nullptr;
  check(nb_vulkan_stream_create(device, &stream));
  return {stream, nb_vulkan_stream_destroy};
}

// out += ones @ ones^T, with every tensor in one buffer.
class Accumulator {
 public:
  static constexpr int64_t kK = 64;
  static constexpr size_t kBytes = 1 << 20;

  Accumulator(int device, nb_vulkan_buffer buffer, void* stream, int64_t m = 2)
      : device_{kDLVulkan, device},
        buffer_(buffer),
        m_(m),
        context_([device](size_t bytes) { return make_buffer(device, bytes); }, {.stream = stream}) {
    const std::vector<float> ones(m * kK, 1);
    const std::vector<int8_t> codes(kK * kK, 1);
    const std::vector<float> zeros(m * kK, 0);
    check(nb_vulkan_upload(buffer, kCodes, codes.data(), codes.size()));
    check(nb_vulkan_upload(buffer, kOnes, ones.data(), 4 * ones.size()));
    check(nb_vulkan_upload(buffer, kOut, zeros.data(), 4 * zeros.size()));
  }

  void add(int64_t out_offset = kOut) { multiply(at(kOnes, narrowbit::kF32, m_, kK), out_offset); }

  void add_from_host() {
    std::vector<float> ones(m_ * kK, 1);
    multiply({ones.data(), narrowbit::kF32, {m_, kK}}, kOut);
  }

  std::vector<float> sums() const {
    std::vector<float> values(m_ * kK);
    check(nb_vulkan_download(values.data(), buffer_, kOut, 4 * values.size()));
    return values;
  }

 private:
  static constexpr int64_t kCodes = 0;
  static constexpr int64_t kOnes = kK * kK;
  static constexpr int64_t kOut = kBytes / 2;

  void multiply(const narrowbit::Tensor& input, int64_t out_offset) {
    const narrowbit::Tensor out = at(out_offset, narrowbit::kF32, m_, kK);
    context_.linear({.input = narrowbit::Matrix(input),
                     .weight = narrowbit::Matrix({"int8_row", kK, kK}, at(kCodes, narrowbit::kI8, kK, kK),
                                                 at(kOnes, narrowbit::kF32, kK, 1)),
                     .out = out,
                     .residual = out});
  }

  narrowbit::Tensor at(uint64_t offset, DLDataType type, int64_t rows, int64_t columns) const {
    return {buffer_, type, {rows, columns}, device_, {}, offset};
  }

  DLDevice device_;
  nb_vulkan_buffer buffer_;
  int64_t m_;
  narrowbit::Context context_;
};

using VulkanRuntime = VulkanTest;

TEST_F(VulkanRuntime, IsTheDeviceThatTheEnvironmentAsksFor) {
  const char* width = std::getenv("LP_NATIVE_VECTOR_WIDTH");
  if (width == nullptr || !device().name.starts_with("llvmpipe"))
    GTEST_SKIP() << "not on lavapipe at a set width";
  EXPECT_EQ(vulkan::traits_of(device()).subgroup_size, std::stoi(width) / 32);
  EXPECT_NE(dlopen("libVkLayer_khronos_validation.so", RTLD_NOW | RTLD_NOLOAD), nullptr)
      << "validation is off";
}

TEST_F(VulkanRuntime, CallWithNoStreamIsDoneOnReturn) {
  const auto buffer = make_buffer(0, Accumulator::kBytes);
  Accumulator accumulator(0, buffer.get(), nullptr);
  accumulator.add();
  EXPECT_THAT(accumulator.sums(), Each(Accumulator::kK));
}

TEST_F(VulkanRuntime, ThreadsHaveTheirOwnStreams) {
  const auto work = [](int64_t m) {
    const auto buffer = make_buffer(0, Accumulator::kBytes);
    const auto stream = make_stream(0);
    Accumulator accumulator(0, buffer.get(), stream.get(), m);
    for (int i = 0; i < 100; ++i) accumulator.add();
    check(nb_vulkan_stream_wait(stream.get()));
    EXPECT_THAT(accumulator.sums(), Each(100 * Accumulator::kK));
  };
  const std::jthread other(work, 20);
  work(2);
}

TEST_F(VulkanRuntime, BufferOutlivesItsHandleWhileAStreamUsesIt) {
  auto buffer = make_buffer(0, Accumulator::kBytes);
  const auto stream = make_stream(0);
  Accumulator(0, buffer.get(), stream.get()).add();
  buffer.reset();
  EXPECT_EQ(nb_vulkan_stream_wait(stream.get()), NB_OK);  // and validation stays silent
}

TEST_F(VulkanRuntime, CopiesLargerThanTheStagingBuffer) {
  std::vector<uint32_t> sent(5'000'001);
  for (size_t i = 0; i < sent.size(); ++i) sent[i] = i;
  std::vector<uint32_t> received(sent.size());
  const auto buffer = make_buffer(0, 4 * sent.size() + 3);
  check(nb_vulkan_upload(buffer.get(), 3, sent.data(), 4 * sent.size()));
  check(nb_vulkan_download(received.data(), buffer.get(), 3, 4 * sent.size()));
  EXPECT_TRUE(sent == received);
}

TEST_F(VulkanRuntime, RefusesWhatLiesOutsideABuffer) {
  const auto buffer = make_buffer(0, Accumulator::kBytes);
  Accumulator accumulator(0, buffer.get(), nullptr);
  EXPECT_THAT([&] { accumulator.add(Accumulator::kBytes - 16); },
              testing::ThrowsMessage<narrowbit::Error>(HasSubstr("do not fit")));
  char byte = 0;
  EXPECT_EQ(nb_vulkan_upload(buffer.get(), Accumulator::kBytes, &byte, 1), NB_INVALID_VALUE);
  EXPECT_EQ(nb_vulkan_download(&byte, buffer.get(), SIZE_MAX, 1), NB_INVALID_VALUE);
  EXPECT_EQ(nb_vulkan_download(&byte, nullptr, 0, 1), NB_INVALID_VALUE);
}

TEST_F(VulkanRuntime, RefusesWhatIsNoBufferOrStream) {
  const auto refusal = [](const char* text) {
    return testing::ThrowsMessage<narrowbit::Error>(HasSubstr(text));
  };
  auto buffer = make_buffer(0, Accumulator::kBytes);
  auto stream = make_stream(0);
  Accumulator on_stream(0, buffer.get(), stream.get());
  Accumulator alone(0, buffer.get(), nullptr);
  stream.reset();
  EXPECT_THAT([&] { on_stream.add(); }, refusal("expected a live nb_vulkan_stream"));

  const auto at = [&](uint64_t offset) {
    return narrowbit::Tensor(buffer.get(), narrowbit::kF32, {1, 1, 1, 16}, {kDLVulkan, 0}, {}, offset);
  };
  narrowbit::Context host_workspace(narrowbit::host_memory);
  EXPECT_THAT(
      [&] { host_workspace.attention({.query = at(0), .key = at(0), .value = at(0), .out = at(64)}); },
      refusal("expected a live nb_vulkan_buffer"));
  buffer.reset();
  EXPECT_THAT([&] { alone.add(); }, refusal("expected a live nb_vulkan_buffer"));
}

TEST_F(VulkanRuntime, RunningOutOfMemoryIsAnError) {
  nb_vulkan_buffer buffer = nullptr;
  EXPECT_EQ(nb_vulkan_buffer_create(0, size_t{1} << 50, &buffer), NB_OUT_OF_MEMORY);
  EXPECT_NE(make_buffer(0, 16), nullptr);
}

TEST_F(VulkanRuntime, ExitsCleanlyWithBuffersAndWorkAlive) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto program = [] {
    static std::shared_ptr<void> buffer;
    static std::shared_ptr<void> stream;
    buffer = make_buffer(0, Accumulator::kBytes);
    stream = make_stream(0);
    Accumulator(0, static_cast<nb_vulkan_buffer>(buffer.get()), stream.get()).add();
    std::exit(0);
  };
  EXPECT_EXIT(program(), testing::ExitedWithCode(0), "");
}

TEST_F(VulkanRuntime, AForkedChildIsRefusedAndLeavesItsParentsBuffersAlone) {
  auto buffer = make_buffer(0, Accumulator::kBytes);
  auto stream = make_stream(0);
  Accumulator accumulator(0, buffer.get(), stream.get());
  accumulator.add();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);  // ends a hang
    char byte = 0;
    int32_t count = 0;
    const bool refused = nb_vulkan_download(&byte, buffer.get(), 0, 1) == NB_UNSUPPORTED &&
                         nb_vulkan_stream_wait(stream.get()) == NB_UNSUPPORTED &&
                         nb_vulkan_device_count(&count) == NB_UNSUPPORTED &&
                         std::string_view(nb_error_message()).find("forked") != std::string_view::npos;
    stream.reset();
    buffer.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  check(nb_vulkan_stream_wait(stream.get()));
  EXPECT_THAT(accumulator.sums(), Each(Accumulator::kK));
}

TEST(DevicelessRuntime, GivesTheReason) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto program = [] {
    setenv("VK_LOADER_DRIVERS_DISABLE", "*", 1);
    int32_t count = -1;
    const nb_status status = nb_vulkan_device_count(&count);
    std::fputs(nb_error_message(), stderr);
    std::exit(status == NB_UNSUPPORTED && count == 0 && !vulkan_backend().availability().usable ? 0 : 1);
  };
  EXPECT_EXIT(program(), testing::ExitedWithCode(0), "no working Vulkan driver|no Vulkan loader|not built");
}

class VulkanAdopted : public VulkanTest {
 protected:
  void SetUp() override {
    VulkanTest::SetUp();
    if (!IsSkipped()) check(nb_vulkan_device_adopt(&application_.emplace().info, &index_));
  }

  void TearDown() override {
    if (application_) check(nb_vulkan_device_release(index_));
  }

  std::optional<Application> application_;
  int32_t index_ = -1;
};

TEST_F(VulkanAdopted, RecordsIntoTheApplicationsCommandsAndBuffer) {
  application_->make_buffer(Accumulator::kBytes);
  nb_vulkan_buffer buffer = nullptr;
  nb_vulkan_stream stream = nullptr;
  EXPECT_EQ(nb_vulkan_buffer_wrap(index_, application_->buffer, 2 * Accumulator::kBytes, &buffer),
            NB_INVALID_VALUE);
  check(nb_vulkan_buffer_wrap(index_, application_->buffer, Accumulator::kBytes, &buffer));
  check(nb_vulkan_stream_wrap(index_, application_->commands, &stream));
  Accumulator accumulator(index_, buffer, stream, 20);
  accumulator.add();
  EXPECT_THROW(accumulator.add_from_host(), narrowbit::Error);
  accumulator.add();
  EXPECT_THAT(accumulator.sums(), Each(0));
  application_->run_commands();
  EXPECT_THAT(accumulator.sums(), Each(2 * Accumulator::kK));
  EXPECT_EQ(nb_vulkan_stream_wait(stream), NB_INVALID_VALUE);
  EXPECT_EQ(nb_vulkan_device_release(index_), NB_INVALID_VALUE);
  nb_vulkan_stream_destroy(stream);
  nb_vulkan_buffer_destroy(buffer);
}

TEST_F(VulkanAdopted, GathersCallsIntoOneSubmission) {
  const auto buffer = make_buffer(index_, Accumulator::kBytes);
  const auto stream = make_stream(index_);
  Accumulator accumulator(index_, buffer.get(), stream.get());
  Application::submissions = 0;
  for (int i = 0; i < 50; ++i) accumulator.add();
  check(nb_vulkan_stream_wait(stream.get()));
  EXPECT_EQ(Application::submissions, 1);
  EXPECT_THAT(accumulator.sums(), Each(50 * Accumulator::kK));
}

TEST_F(VulkanAdopted, CutsALongCallIntoSubmissions) {
  // A few times the bound for the kind of device. The operands are all zeros.
  const int64_t n = runtime().devices()[index_].has("software") ? 768 : 8192;
  const auto in = make_buffer(index_, 4 * n * n);
  const auto out = make_buffer(index_, 4 * n * n);
  const std::vector<float> zeros(n * n);
  check(nb_vulkan_upload(in.get(), 0, zeros.data(), 4 * n * n));
  const auto over = [&](const auto& buffer, DLDataType type, int64_t columns) {
    return narrowbit::Tensor(buffer.get(), type, {n, columns}, {kDLVulkan, index_});
  };
  narrowbit::Context context([&](size_t bytes) { return make_buffer(index_, bytes); });
  Application::submissions = 0;
  context.linear({.input = narrowbit::Matrix(over(in, narrowbit::kF32, n)),
                  .weight = narrowbit::Matrix({"int8_row", n, n}, over(in, narrowbit::kI8, n),
                                              over(in, narrowbit::kF32, 1)),
                  .out = over(out, narrowbit::kF32, n)});
  EXPECT_GT(Application::submissions, 1);
}

TEST_F(VulkanAdopted, AFullDeviceIsAnErrorAndStaysUsable) {
  const auto buffer = make_buffer(index_, Accumulator::kBytes);
  Accumulator accumulator(index_, buffer.get(), nullptr);
  Application::full = true;
  EXPECT_THROW(accumulator.add(), narrowbit::Error);  // for want of a pipeline
  nb_vulkan_buffer large = nullptr;
  EXPECT_EQ(nb_vulkan_buffer_create(index_, size_t{300} << 20, &large), NB_OUT_OF_MEMORY);
  EXPECT_THAT(nb_error_message(), HasSubstr("OutOfDeviceMemory"));
  Application::full = false;
  accumulator.add();
  EXPECT_THAT(accumulator.sums(), Each(Accumulator::kK));
}

TEST_F(VulkanAdopted, LosingTheDeviceIsAnError) {
  const auto buffer = make_buffer(index_, Accumulator::kBytes);
  const auto stream = make_stream(index_);
  Accumulator accumulator(index_, buffer.get(), stream.get());
  accumulator.add();
  Application::lost = true;
  EXPECT_EQ(nb_vulkan_stream_wait(stream.get()), NB_DEVICE_ERROR);
  EXPECT_THAT(nb_error_message(), HasSubstr("DeviceLost"));
}

TEST_F(VulkanAdopted, AStreamThatDroppedCallsKeepsSayingSo) {
  const auto buffer = make_buffer(index_, Accumulator::kBytes);
  const auto stream = make_stream(index_);
  Accumulator accumulator(index_, buffer.get(), stream.get());
  accumulator.add();
  Application::full = true;
  EXPECT_EQ(nb_vulkan_stream_wait(stream.get()), NB_OUT_OF_MEMORY);
  Application::full = false;
  EXPECT_EQ(nb_vulkan_stream_wait(stream.get()), NB_OUT_OF_MEMORY);
  EXPECT_THROW(accumulator.add(), narrowbit::Error);
  Accumulator without(index_, buffer.get(), nullptr);
  without.add();
  EXPECT_THAT(without.sums(), Each(Accumulator::kK));
}

TEST_F(VulkanAdopted, RefusesAStreamOfAnotherDeviceAndMissingFeatures) {
  const auto buffer = make_buffer(index_, Accumulator::kBytes);
  const auto stream = make_stream(0);
  EXPECT_THAT([&] { Accumulator(index_, buffer.get(), stream.get()).add(); },
              testing::ThrowsMessage<narrowbit::Error>(HasSubstr("stream is on device 0")));
  application_->v12.bufferDeviceAddress = VK_FALSE;
  int32_t other = 0;
  EXPECT_EQ(nb_vulkan_device_adopt(&application_->info, &other), NB_UNSUPPORTED);
  EXPECT_THAT(nb_error_message(), HasSubstr("bufferDeviceAddress"));
}

class VulkanSubnormals : public VulkanAdopted, public testing::WithParamInterface<Subnormals> {
 protected:
  void SetUp() override {
    Application::subnormals = GetParam();
    VulkanAdopted::SetUp();
    device_index = index_;
  }

  void TearDown() override {
    device_index = 0;
    VulkanAdopted::TearDown();
  }
};

TEST_P(VulkanSubnormals, SurviveADriverThatFlushesThem) {
  const TensorView input = tensor(DType::f16, {2, 64});
  fill(input, [&](int64_t) { return 0x1p-17F * normal(); });
  for (const FormatId id : {FormatId::int4_group, FormatId::mxfp4, FormatId::fp8_row}) {
    const LinearArgs args{
        .input = floats(input), .weight = quantized(format_of(id), 8, 64), .out = tensor(DType::f32, {2, 8})};
    std::memset(args.weight.data.data(), 0x81, args.weight.data.pitch(0));  // the least magnitudes
    const auto expected = reference::linear(args, reference::all_rows(2));
    on_every_kernel<Linear>(args, [&] { EXPECT_LT(relative_error(args.out, expected), 1e-6); });
  }
  const MatrixView expected = matrix(format_of(FormatId::int8_row), 2, 64);
  const MatrixView found = matrix(*expected.format, 2, 64);
  reference::quantize({.input = input, .out = expected});
  on_every_kernel<Quantize>({.input = input, .out = found},
                            [&] { EXPECT_EQ(bytes_of(found.data), bytes_of(expected.data)); });
}

INSTANTIATE_TEST_SUITE_P(Drivers, VulkanSubnormals,
                         testing::Values(Subnormals::kept_on_request, Subnormals::flushed));

}  // namespace
}  // namespace nb::vulkan_test
