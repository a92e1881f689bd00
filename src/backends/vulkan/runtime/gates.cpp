#include "backends/vulkan/runtime/gates.hpp"

namespace nb::vulkan {
namespace {

constexpr uint32_t kIntel = 0x8086;

// Some drivers have one mode for several widths, and a shader must then ask the same for each. Empty if one
// of them cannot keep subnormals.
std::vector<uint32_t> widths_set_with_halves(const vk::PhysicalDeviceVulkan12Properties& v12) {
  using enum vk::ShaderFloatControlsIndependence;
  if (!v12.shaderDenormPreserveFloat16) return {};
  if (v12.denormBehaviorIndependence == eAll) return {16};
  if (!v12.shaderDenormPreserveFloat64) return {};
  if (v12.denormBehaviorIndependence == e32BitOnly) return {16, 64};
  if (!v12.shaderDenormPreserveFloat32) return {};
  return {16, 32, 64};
}

}  // namespace

bool trusts_matrices(const DriverProperties& driver) {
  const vk::DriverId id = driver.v12.driverID;
  // lavapipe offers them at every subgroup size, but computes them only at 8.
  if (id == vk::DriverId::eMesaLlvmpipe) return driver.v11.subgroupSize == 8;
  // They are slow before Xe2, the first whose subgroups have 16 lanes or more.
  if (driver.vendor == kIntel) return driver.v13.minSubgroupSize >= 16;
  // AMD's own drivers offer them on every card. The units came with RDNA 3, as did this instruction.
  if (id == vk::DriverId::eAmdProprietary || id == vk::DriverId::eAmdOpenSource)
    return driver.v13.integerDotProduct4x8BitPackedMixedSignednessAccelerated != 0;
  return true;
}

FloatControls float_controls(const vk::PhysicalDeviceVulkan12Properties& v12) {
  // NVIDIA's driver keeps all of these unasked, and lavapipe the subnormals.
  if (v12.driverID == vk::DriverId::eNvidiaProprietary) return {.keeps_half_subnormals = true};
  const std::vector<uint32_t> widths = widths_set_with_halves(v12);
  return {.keeps_half_subnormals = !widths.empty() || v12.driverID == vk::DriverId::eMesaLlvmpipe,
          .ask_subnormals = widths,
          .ask_half_infinities = v12.shaderSignedZeroInfNanPreserveFloat16 != 0,
          .ask_infinities = v12.shaderSignedZeroInfNanPreserveFloat32 != 0};
}

}  // namespace nb::vulkan
