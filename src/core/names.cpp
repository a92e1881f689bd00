#include "core/names.hpp"

#include <array>

#include "core/attention.hpp"
#include "core/device.hpp"
#include "core/error.hpp"
#include "core/experts.hpp"
#include "core/linear.hpp"

namespace nb {
namespace {

template <class... Names>
constexpr auto list(Names... names) {
  return std::array{std::string_view(names)...};
}

// In the order of each enumeration.
template <class Enum>
constexpr auto kNames = nullptr;
template <>
constexpr auto kNames<DType> = list("f32", "f16", "bf16", "e4m3", "u8", "i8", "i32", "bool", "i64");
template <>
constexpr auto kNames<FormatId> =
    list("fp8_tensor", "fp8_row", "fp8_group", "fp8_block", "mxfp8", "mxfp4", "int8_row", "int8_group",
         "int4_row", "int4_group", "uint4_group", "nvfp4");
template <>
constexpr auto kNames<DeviceKind> = list("cpu", "cuda", "vulkan");
template <>
constexpr auto kNames<ScaleRule> = list("floor", "even", "ceil");
template <>
constexpr auto kNames<Layout> = list("plain", "cpu_panels");
template <>
constexpr auto kNames<Epilogue> = list("none", "gelu", "gelu_tanh", "silu", "relu");
template <>
constexpr auto kNames<Activation> =
    list("silu", "gelu", "gelu_tanh", "relu", "clamped", "ungated_silu", "ungated_gelu", "ungated_gelu_tanh",
         "ungated_relu", "ungated_relu2");
template <>
constexpr auto kNames<Norm> = list("none", "layer", "rms");
template <>
constexpr auto kNames<Pairing> = list("interleaved", "halves");
template <>
constexpr auto kNames<Accumulate> = list("precise", "fast");
template <>
constexpr auto kNames<Recipe> = list("exact", "int8", "fp8", "mxfp8");
template <>
constexpr auto kNames<CausalAlign> = list("top_left", "bottom_right");

template <class Enum>
std::string_view name_of(Enum value) {
  return kNames<Enum>[static_cast<size_t>(value)];
}

}  // namespace

std::string_view name(DType dtype) { return name_of(dtype); }
std::string_view name(const Format& format) { return name_of(format.id); }
std::string_view name(DeviceKind kind) { return name_of(kind); }
std::string_view name(ScaleRule rule) { return name_of(rule); }
std::string_view name(Layout layout) { return name_of(layout); }
std::string_view name(Epilogue epilogue) { return name_of(epilogue); }
std::string_view name(Activation activation) { return name_of(activation); }
std::string_view name(Norm norm) { return name_of(norm); }
std::string_view name(Pairing pairing) { return name_of(pairing); }
std::string_view name(Accumulate accumulate) { return name_of(accumulate); }
std::string_view name(Recipe recipe) { return name_of(recipe); }
std::string_view name(CausalAlign align) { return name_of(align); }

template <class Enum>
Enum parse_name(std::string_view argument, std::string_view value) {
  for (size_t index = 0; index < kNames<Enum>.size(); ++index) {
    if (kNames<Enum>[index] == value) return static_cast<Enum>(index);
  }
  std::string choices;
  for (const std::string_view choice : kNames<Enum>) append_item(choices, choice);
  fail(NB_INVALID_VALUE, "{} is {}; expected one of {}", argument, in_quotes(value), choices);
}

template DType parse_name(std::string_view, std::string_view);
template FormatId parse_name(std::string_view, std::string_view);
template DeviceKind parse_name(std::string_view, std::string_view);
template ScaleRule parse_name(std::string_view, std::string_view);
template Layout parse_name(std::string_view, std::string_view);
template Epilogue parse_name(std::string_view, std::string_view);
template Activation parse_name(std::string_view, std::string_view);
template Norm parse_name(std::string_view, std::string_view);
template Pairing parse_name(std::string_view, std::string_view);
template Accumulate parse_name(std::string_view, std::string_view);
template Recipe parse_name(std::string_view, std::string_view);
template CausalAlign parse_name(std::string_view, std::string_view);

std::string in_quotes(std::string_view value) {
  constexpr size_t kShown = 200;
  return text("{:?}{}", value.substr(0, kShown), value.size() > kShown ? "..." : "");
}

}  // namespace nb
