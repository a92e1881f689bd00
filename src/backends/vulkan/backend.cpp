#include "core/backend.hpp"

#include "backends/vulkan/kernels/kernels.hpp"
#include "backends/vulkan/runtime/interop.hpp"

namespace nb {
namespace {

Availability availability() {
  vulkan::InteropRuntime& runtime = vulkan::runtime();
  if (runtime.devices().empty()) return {false, runtime.absence()};
  return {true, runtime.devices().front().name};
}

}  // namespace

const Backend& vulkan_backend() {
  using namespace vulkan;
  static const Backend backend{
      .name = "vulkan",
      .device_kind = DeviceKind::vulkan,
      .availability = availability,
      .runtime = &runtime(),
      .lists = list_kernels(kQuantize, kLinearVector, kLinearTiled, kLinearMatrix, kAttentionTiled,
                            kAttentionMatrix, kMerge, kTransform, kTurn, kExperts)};
  return backend;
}

}  // namespace nb
