#include "dispatch/defaults.hpp"

namespace nb {
namespace {

constexpr int kFirstWithFp8 = 89;
// Up to here a GPU product is bound by reading the weight, and quantizing the input only adds a launch.
constexpr int64_t kWeightOnlyRows = 16;

std::optional<Format> fp8_input_for(const Format& weight) {
  switch (weight.id) {
    case FormatId::fp8_row:
    case FormatId::fp8_tensor:
    case FormatId::mxfp4:
      return format_of(FormatId::fp8_row);
    case FormatId::fp8_block:
      return format_of(FormatId::fp8_group);
    case FormatId::mxfp8:
      return weight;
    default:
      return std::nullopt;
  }
}

}  // namespace

LayerDefaults layer_defaults(const Device& device, DType dtype, std::optional<Format> weight) {
  const bool cuda = device.kind == DeviceKind::cuda;
  const bool has_fp8 = cuda && device.architecture >= kFirstWithFp8;
  const Format format = weight.value_or(format_of(has_fp8 ? FormatId::fp8_row : FormatId::int8_row));
  if (cuda)
    return {format, has_fp8 ? fp8_input_for(format) : std::nullopt, Accumulate::fast, kWeightOnlyRows};
  const bool halves = device.kind == DeviceKind::vulkan && dtype != DType::f32;
  if (halves || format.code == CodeType::e4m3) return {format};
  return {format, format_of(FormatId::int8_group)};
}

}  // namespace nb
