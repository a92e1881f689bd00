#include "dispatch/defaults.hpp"

namespace nb {
namespace {

constexpr int kFirstWithFp8 = 89;
constexpr int kHopper = 90;
constexpr int kSlowInt8 = 103;  // the B300
// Up to here a GPU product is bound by reading the weight, and quantizing the input only adds a launch.
constexpr int64_t kWeightOnlyRows = 16;
// On Hopper each block turns a float input for itself, which takes longer than that launch from here on.
constexpr int64_t kRowsTurnedInBlocks = 4;
// Off Hopper, four-bit weights meet an INT8 input only after a pass over them, which takes this many rows to
// repay.
constexpr int64_t kRowsBeforeRewriting = 64;

// An input is quantized where the card then has a faster product, and if it is f32, which no kernel takes.
std::optional<Format> cuda_input_for(const Format& weight, DType dtype, const Device& device) {
  const int card = device.architecture;
  const auto fp8 = [&](FormatId id, bool gains) {
    return card >= kFirstWithFp8 && (gains || dtype == DType::f32) ? std::optional(format_of(id))
                                                                   : std::nullopt;
  };
  switch (weight.id) {
    case FormatId::fp8_row:
    case FormatId::fp8_tensor:
      return fp8(FormatId::fp8_row, true);
    case FormatId::mxfp4:
      return fp8(FormatId::fp8_row, card == kHopper || dtype == DType::f16);
    case FormatId::fp8_block:
      return fp8(FormatId::fp8_group, card == kHopper);
    case FormatId::mxfp8:
      return fp8(FormatId::mxfp8, card >= kHopper || dtype == DType::f16);
    case FormatId::int8_row:
      // Unturned, an input's outliers cost a scale per row too much.
      if ((weight.hadamard != 0 && card != kSlowInt8) || dtype == DType::f32)
        return format_of(FormatId::int8_row);
      break;
    case FormatId::int4_row:
    case FormatId::int4_group:
    case FormatId::uint4_group:
      // Turned, a row's groups are so alike that INT8 holds them all.
      if (weight.hadamard != 0 && card != kSlowInt8) return format_of(FormatId::int8_row);
      break;
    case FormatId::fp8_group:
    case FormatId::int8_group:
    case FormatId::nvfp4:
      break;
  }
  return {};
}

}  // namespace

Format default_weight(const Device& device) {
  const bool slow_int8 = device.kind == DeviceKind::cuda && device.architecture == kSlowInt8;
  // The one 8-bit format with fine scales that the vendor multiplies there in a single kernel.
  return format_of(slow_int8 ? FormatId::mxfp8 : FormatId::int8_row);
}

int default_hadamard(int64_t columns) {
  for (const int size : {128, 64, 32}) {
    if (columns % size == 0) return size;
  }
  return 0;
}

LayerDefaults layer_defaults(const Device& device, DType dtype, const Format& weight) {
  if (device.kind == DeviceKind::cuda) {
    const bool rewrites = weight.code == CodeType::int4 && device.architecture != kHopper;
    const bool turns =
        weight.id == FormatId::int8_row && weight.hadamard != 0 && device.architecture == kHopper;
    const int64_t rows = rewrites ? kRowsBeforeRewriting : (turns ? kRowsTurnedInBlocks : kWeightOnlyRows);
    return {cuda_input_for(weight, dtype, device), dtype == DType::f32 ? 0 : rows};
  }
  // Turned f16 is kept as bf16, which fewer Vulkan devices can multiply.
  const bool halves = dtype == DType::bf16 || (dtype == DType::f16 && weight.hadamard == 0);
  if ((device.kind == DeviceKind::vulkan && halves) || weight.code == CodeType::e4m3) return {};
  return {format_of(FormatId::int8_group)};
}

}  // namespace nb
