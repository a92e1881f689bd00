#include "backends/cuda/runtime/runtime.hpp"

#include <array>
#include <cstdlib>
#include <type_traits>
#include <vector>

#include "backends/cuda/runtime/cards.hpp"
#include "backends/cuda/runtime/copy.hpp"
#include "backends/cuda/runtime/status.hpp"
#include "core/error.hpp"

namespace nb::gpu {
namespace {

constexpr std::array kArchitectures{NB_ARCHITECTURES};

struct Census {
  std::vector<Device> devices;  // the usable ones
  Availability availability;
};

Device describe_device(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describing a device");
  int kilohertz = 0;
  check(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, index), "describing a device");
  return {.kind = DeviceKind::cuda,
          .index = index,
          .name = properties.name,
          .architecture = 10 * properties.major + properties.minor,
          .processors = properties.multiProcessorCount,
          .shared_memory = static_cast<int64_t>(properties.sharedMemPerBlockOptin),
          .cache_bytes = properties.l2CacheSize,
          .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
          .memory_rate = 2e3 * kilohertz * properties.memoryBusWidth / 8};
}

std::string version_text(int version) { return text("{}.{}", version / 1000, version % 1000 / 10); }

Census take_census() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return {.availability = {false, "no NVIDIA driver is installed"}};
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    return {
        .availability = {false, text("{} (built for CUDA {}; the driver has {})", cudaGetErrorString(status),
                                     version_text(CUDART_VERSION), version_text(driver))}};
  }
  const char* older = std::getenv("NARROWBIT_AS_CARD");
  Census census;
  std::string unusable;
  for (int index = 0; index < count; ++index) {
    const Device device = describe_device(index);
    Refusal reason = unloadable({kArchitectures, CUDART_VERSION}, device.architecture, driver);
    try {
      if (!reason) census.devices.push_back(older && *older != '\0' ? as_older_card(device, older) : device);
    } catch (const Error& error) {
      reason = text("NARROWBIT_AS_CARD: {}", error.what());
    }
    if (reason)
      append_item(unusable, text("device {} ({}) is unusable: {}", index, device.name, *reason), "; ");
  }
  census.availability = {!census.devices.empty(),
                         census.devices.empty() ? "" : text("CUDA {}", version_text(driver))};
  if (!unusable.empty()) append_item(census.availability.detail, unusable, "; ");
  return census;
}

const Census& census() {
  static const Census found = take_census();
  return found;
}

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

Owned<cudaEvent_t> make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "making an event");
  return {event, cudaEventDestroy};
}

Owned<cudaGraphExec_t> capture(cudaStream_t stream, const std::function<void()>& work) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "starting a capture");
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "ending a capture");
  const Owned<cudaGraph_t> owned(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph), "building a graph");
  return {executable, cudaGraphExecDestroy};
}

class CudaRuntime final : public Runtime {
 public:
  std::span<const Device> devices() override { return census().devices; }

  Buffer allocate(const Device& device, int64_t bytes) override {
    const DeviceScope scope(device.index);
    void* address = nullptr;
    check(cudaMalloc(&address, bytes), text("allocating {} bytes", bytes));
    return {address, cudaFree};
  }

  void upload(const Device& device, Memory to, std::span<const std::byte> from) override {
    const DeviceScope scope(device.index);
    check(cudaMemcpy(to.as(), from.data(), from.size(), cudaMemcpyHostToDevice), "uploading");
    // From pageable memory, cudaMemcpy may return before the last piece has arrived.
    check(cudaStreamSynchronize(nullptr), "uploading");
  }

  void download(const Device& device, std::span<std::byte> to, Memory from) override {
    const DeviceScope scope(device.index);
    check(cudaMemcpy(to.data(), from.as(), to.size(), cudaMemcpyDeviceToHost), "downloading");
  }

  Stream make_stream(const Device& device) override {
    const DeviceScope scope(device.index);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
    return Owned<cudaStream_t>(stream, cudaStreamDestroy);
  }

  void copy(const Device& device, void* stream, Memory to, Memory from, int64_t bytes) override {
    const DeviceScope scope(device.index);
    copy_bytes(Queue(device, stream), to.as(), from.as(), bytes);
  }

  void wait(const Device& device, void* stream) override {
    const DeviceScope scope(device.index);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for a stream");
  }

  Replay record(const Device& device, void* handle, std::function<void()> work) override {
    const DeviceScope scope(device.index);
    auto* stream = static_cast<cudaStream_t>(handle);
    return [index = device.index, stream, graph = capture(stream, work), start = make_event(),
            stop = make_event()] {
      const DeviceScope scope(index);
      check(cudaEventRecord(start.get(), stream), "timing");
      check(cudaGraphLaunch(graph.get(), stream), "replaying a graph");
      check(cudaEventRecord(stop.get(), stream), "timing");
      check(cudaEventSynchronize(stop.get()), "replaying a graph");
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "timing");
      return milliseconds * 1e-3;
    };
  }
};

}  // namespace

Runtime& runtime() {
  static CudaRuntime instance;
  return instance;
}

Availability availability() { return census().availability; }

int hardware_architecture(int index) {
  int major = 0;
  int minor = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index), "describing a device");
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index), "describing a device");
  return 10 * major + minor;
}

}  // namespace nb::gpu
