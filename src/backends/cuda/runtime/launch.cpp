#include "backends/cuda/runtime/launch.hpp"

#include <array>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "backends/cuda/runtime/runtime.hpp"
#include "core/error.hpp"

namespace nb::gpu {
namespace {

constexpr size_t kDefaultSharedLimit = size_t{48} * 1024;

// For a card that runs as an older one, whose driver would allow more.
void expect_fit(const Device& device, const void* kernel, size_t dynamic_bytes) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "describing a kernel");
  const size_t bytes = dynamic_bytes + attributes.sharedSizeBytes;
  if (std::cmp_greater(bytes, device.shared_memory)) {
    fail(NB_DEVICE_ERROR, "cuda: a kernel needs {} bytes of shared memory; {} has {}", bytes, device.name,
         device.shared_memory);
  }
}

// Raises a kernel's limit on dynamic shared memory, which holds for all threads, and never lowers it.
void allow_shared_memory(const Device& device, const void* kernel, size_t bytes) {
  if (bytes <= kDefaultSharedLimit / 2) return;  // static shared memory counts against the limit too
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, size_t> allowed;
  const std::scoped_lock lock(mutex);
  size_t& limit = allowed[{device.index, kernel}];
  if (limit >= bytes) return;
  if (hardware_architecture(device.index) != device.architecture) expect_fit(device, kernel, bytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes)),
        "reserving shared memory");
  limit = bytes;
}

class LaunchConfig {
 public:
  LaunchConfig(const Launch& shape, cudaStream_t stream, bool clustered, bool overlap)
      : config_{shape.grid, shape.block, shape.shared_bytes, stream, attributes_.data(), 0} {
    if (clustered) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {shape.cluster.x, shape.cluster.y,
                                                             shape.cluster.z};
    }
    if (shape.shared_percent != cudaSharedmemCarveoutDefault)
      add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout = shape.shared_percent;
    if (overlap)
      add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    cudaLaunchAttribute& attribute = attributes_.at(config_.numAttrs++);
    attribute.id = id;
    return attribute.val;
  }

  std::array<cudaLaunchAttribute, 3> attributes_{};
  cudaLaunchConfig_t config_;
};

unsigned volume(dim3 size) { return size.x * size.y * size.z; }

}  // namespace

void Queue::submit(const void* kernel, const Launch& shape, const void** parameters) const {
  allow_shared_memory(device_, kernel, shape.shared_bytes);
  const LaunchConfig config(shape, stream_, volume(shape.cluster) > 1,
                            shape.overlap && device_.architecture >= 90);
  check(cudaLaunchKernelExC(config.get(), kernel, const_cast<void**>(parameters)), "launching a kernel");
}

int Queue::count_clusters(const void* kernel, const Launch& shape) const {
  thread_local std::map<std::tuple<int, const void*, unsigned, size_t>, int> known;
  int& count = known[{device_.index, kernel, volume(shape.cluster), shape.shared_bytes}];
  if (count == 0) {
    allow_shared_memory(device_, kernel, shape.shared_bytes);
    Launch one = shape;
    one.grid = shape.cluster;
    check(cudaOccupancyMaxActiveClusters(&count, kernel, LaunchConfig(one, stream_, true, false).get()),
          "counting resident clusters");
  }
  return count;
}

}  // namespace nb::gpu
