#include "backends/cpu/runtime.hpp"

#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "core/error.hpp"
#include "core/kernel.hpp"
#include "core/threads.hpp"

namespace nb::cpu {
namespace {

#if defined(__x86_64__)

void identify(Device& device) {
  std::array<unsigned, 13> brand{};
  for (unsigned leaf = 0; leaf < 3; ++leaf) {
    unsigned* words = &brand[4 * leaf];
    __get_cpuid(0x80000002 + leaf, words, words + 1, words + 2, words + 3);
  }
  device.name = reinterpret_cast<const char*>(brand.data());
  device.name.erase(device.name.find_last_not_of(' ') + 1);
  device.name.erase(0, device.name.find_first_not_of(' '));

  // These report an AVX feature only if the system also saves its registers.
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2") ||
      !__builtin_cpu_supports("f16c")) {
    return;
  }
  device.features.insert("avx2");
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    device.features.insert("avx512_vnni");
  }
}

#elif defined(__aarch64__)

void identify(Device& device) {
  device.name = "AArch64";
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) device.features.insert("neon_dot");
}

#else

void identify(Device& device) { device.name = "CPU"; }

#endif

Device find_device() {
  Device device{.kind = DeviceKind::cpu, .processors = processor_count()};
  device.cache_bytes = std::max({sysconf(_SC_LEVEL3_CACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE), 0L});
  device.memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  identify(device);
  return device;
}

// Calls run to their end before they return, so a stream is nothing and there is never work to wait for.
class HostRuntime final : public Runtime {
 public:
  std::span<const Device> devices() override {
    static const Device device = find_device();
    return {&device, 1};
  }

  Buffer allocate(const Device& /*device*/, int64_t bytes) override {
    constexpr int64_t kAlignment = Workspace::kAlignment;
    void* memory = std::aligned_alloc(kAlignment, round_up(std::max<int64_t>(bytes, 1), kAlignment));
    if (memory == nullptr) fail(NB_OUT_OF_MEMORY, "cpu: cannot allocate {} bytes", bytes);
    return {memory, std::free};
  }

  void upload(const Device& /*device*/, Memory to, std::span<const std::byte> from) override {
    std::ranges::copy(from, to.as());
  }
  void download(const Device& /*device*/, std::span<std::byte> to, Memory from) override {
    std::copy_n(from.as(), to.size(), to.data());
  }

  Stream make_stream(const Device& /*device*/) override { return nullptr; }
  void copy(const Device& /*device*/, void* /*stream*/, Memory to, Memory from, int64_t bytes) override {
    std::copy_n(from.as(), bytes, to.as());
  }
  void wait(const Device& /*device*/, void* /*stream*/) override {}

  Replay record(const Device& /*device*/, void* /*stream*/, std::function<void()> work) override {
    return [work = std::move(work)] {
      const auto start = std::chrono::steady_clock::now();
      work();
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
  }
};

}  // namespace

Runtime& host_runtime() {
  static HostRuntime runtime;
  return runtime;
}

}  // namespace nb::cpu
