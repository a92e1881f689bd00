// What is made of the claims of drivers that this machine need not have.
#include "backends/vulkan/runtime/gates.hpp"

#include <gmock/gmock.h>

namespace nb::vulkan {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

TEST(DevicelessGates, MatricesAreLeftWhereTheyAreSlowOrFalselyOffered) {
  using enum vk::DriverId;
  const auto trusts = [](uint32_t vendor, vk::DriverId id, uint32_t least_subgroup, bool mixed_dot) {
    DriverProperties driver{vendor};
    driver.v12.driverID = id;
    driver.v13.minSubgroupSize = least_subgroup;
    driver.v13.integerDotProduct4x8BitPackedMixedSignednessAccelerated = mixed_dot;
    return trusts_matrices(driver);
  };
  EXPECT_FALSE(trusts(0x8086, eIntelOpenSourceMESA, 8, true));  // Arc A770
  EXPECT_TRUE(trusts(0x8086, eIntelOpenSourceMESA, 16, true));  // Arc B580
  EXPECT_FALSE(trusts(0x1002, eAmdProprietary, 32, false));     // RX 6800
  EXPECT_FALSE(trusts(0x1002, eAmdOpenSource, 64, false));      // Vega
  EXPECT_TRUE(trusts(0x1002, eAmdProprietary, 32, true));       // RX 7900
  EXPECT_TRUE(trusts(0x1002, eMesaRadv, 32, false));
  EXPECT_TRUE(trusts(0x10de, eNvidiaProprietary, 32, false));
}

TEST(DevicelessGates, SubnormalsAreAskedForInEveryWidthThatSharesTheirMode) {
  using enum vk::ShaderFloatControlsIndependence;
  vk::PhysicalDeviceVulkan12Properties v12;
  v12.driverID = vk::DriverId::eMesaRadv;
  v12.shaderDenormPreserveFloat16 = v12.shaderDenormPreserveFloat32 = v12.shaderDenormPreserveFloat64 = true;
  const auto asked = [&](vk::ShaderFloatControlsIndependence independence) {
    v12.denormBehaviorIndependence = independence;
    const FloatControls controls = float_controls(v12);
    EXPECT_EQ(controls.keeps_half_subnormals, !controls.ask_subnormals.empty());
    return controls.ask_subnormals;
  };
  EXPECT_THAT(asked(eAll), ElementsAre(16));
  EXPECT_THAT(asked(e32BitOnly), ElementsAre(16, 64));
  EXPECT_THAT(asked(eNone), ElementsAre(16, 32, 64));
  v12.shaderDenormPreserveFloat32 = false;
  EXPECT_THAT(asked(eNone), IsEmpty());
  v12.shaderDenormPreserveFloat64 = false;
  EXPECT_THAT(asked(e32BitOnly), IsEmpty());
  EXPECT_THAT(asked(eAll), ElementsAre(16));
}

}  // namespace
}  // namespace nb::vulkan
