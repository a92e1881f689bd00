#include "backends/vulkan/runtime/traits.hpp"

#include <string>

#include "core/text.hpp"

namespace nb::vulkan {
namespace {

// The number in the feature "<name>=<number>", or `absent`.
int64_t number(const Device& device, const std::string& name, int64_t absent) {
  const std::string prefix = name + '=';
  const auto feature = device.features.lower_bound(prefix);
  if (feature == device.features.end() || !feature->starts_with(prefix)) return absent;
  return std::stoll(feature->substr(prefix.size()));
}

}  // namespace

void store(const Traits& traits, Device& device) {
  if (traits.software) device.features.insert("software");
  if (traits.integer_dot) device.features.insert("integer_dot");
  device.features.insert(text("subgroup_size={}", traits.subgroup_size));
  device.features.insert(text("max_threads={}", traits.max_threads));
  device.features.insert(text("max_texels={}", traits.max_texels));
  for (const auto& [operand, shape] : traits.matrices) {
    device.features.insert(text("matrix_{}_m={}", name(operand), shape.m));
    device.features.insert(text("matrix_{}_n={}", name(operand), shape.n));
    device.features.insert(text("matrix_{}_k={}", name(operand), shape.k));
  }
}

Traits traits_of(const Device& device) {
  Traits traits{.software = device.has("software"), .integer_dot = device.has("integer_dot")};
  traits.subgroup_size = number(device, "subgroup_size", traits.subgroup_size);
  traits.max_threads = number(device, "max_threads", traits.max_threads);
  traits.max_texels = number(device, "max_texels", traits.max_texels);
  for (const DType operand : {DType::f16, DType::bf16, DType::i8}) {
    const auto side = [&](char axis) -> int {
      return number(device, text("matrix_{}_{}", name(operand), axis), 0);
    };
    if (side('m') != 0) traits.matrices[operand] = {side('m'), side('n'), side('k')};
  }
  return traits;
}

}  // namespace nb::vulkan
