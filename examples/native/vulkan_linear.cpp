// An INT8 linear layer on buffers that stay on a Vulkan device.
#include <narrowbit/vulkan.h>

#include <cstdio>
#include <narrowbit/narrowbit.hpp>

namespace {

using narrowbit::check;

constexpr DLDevice kDevice{kDLVulkan, 0};

std::shared_ptr<nb_vulkan_buffer_t> device_memory(size_t bytes) {
  nb_vulkan_buffer buffer = nullptr;
  check(nb_vulkan_buffer_create(kDevice.device_id, bytes, &buffer));
  return {buffer, nb_vulkan_buffer_destroy};
}

template <class T>
auto filled(size_t count, T value) {
  const std::vector<T> values(count, value);
  auto buffer = device_memory(count * sizeof(T));
  check(nb_vulkan_upload(buffer.get(), 0, values.data(), count * sizeof(T)));
  return buffer;
}

}  // namespace

int main() try {
  constexpr int64_t kM = 4, kN = 256, kK = 128;
  int32_t devices = 0;
  check(nb_vulkan_device_count(&devices));
  const auto x = filled(kM * kK, 1.0F);
  const auto codes = filled(kN * kK, int8_t{3});
  const auto scales = filled(kN, 0.5F);
  const auto y = device_memory(kM * kN * sizeof(float));

  const narrowbit::Quantized kind{"int8_row", kN, kK};
  const narrowbit::Matrix weight(kind, kind.storage(), codes.get(), scales.get(), kDevice);
  const narrowbit::Matrix input(narrowbit::Tensor(x.get(), narrowbit::kF32, {kM, kK}, kDevice));
  const narrowbit::Tensor out(y.get(), narrowbit::kF32, {kM, kN}, kDevice);
  nb_call_info info{};
  narrowbit::Context context(device_memory, {.info = &info});  // with no stream, each call waits
  context.linear({.input = input, .weight = weight, .out = out});

  float first = 0;
  check(nb_vulkan_download(&first, y.get(), 0, sizeof first));
  std::printf("%s %s: y = %g\n", info.backend, info.kernel, first);  // 192
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
