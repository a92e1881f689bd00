// What the host side of every shader uses: the constants that both know, and lists of variants.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "backends/vulkan/runtime/commands.hpp"
#include "core/error.hpp"
#include "core/format.hpp"

namespace nb::vulkan {

inline constexpr int kPiece = 16;  // elements
inline constexpr int kQuadBytes = 16;

// Shaders count in 32 bits, and add sizes to one another.
inline constexpr int64_t kMaxSize = int64_t{1} << 28;

// For a pass that counts a matrix's pieces.
inline Refusal exceeds_limits(int64_t rows, int64_t columns) {
  if (std::max(rows, columns) <= kMaxSize && rows * columns <= 64 * kMaxSize) return {};
  return "takes at most 2^28 rows or columns, and 2^34 elements";
}

// As in shaders/elements.glsl and shaders/pieces.glsl.
enum class Element : uint32_t { f32, f16, bf16, e4m3, e2m1, int8, int4, boolean };
enum class Access : uint32_t { unaligned, aligned, whole, whole_tiles };

constexpr Element element_of(DType dtype) {
  if (dtype == DType::f32) return Element::f32;
  if (dtype == DType::f16) return Element::f16;
  return dtype == DType::bf16 ? Element::bf16 : Element::boolean;
}

constexpr Element element_of(CodeType code) {
  switch (code) {
    case CodeType::e4m3:
      return Element::e4m3;
    case CodeType::e2m1:
      return Element::e2m1;
    case CodeType::int8:
      return Element::int8;
    case CodeType::int4:
      return Element::int4;
  }
  __builtin_unreachable();
}

// `tile_columns` is 0 for a shader that makes no use of whole tiles.
constexpr Access access_of(int alignment, int element_bits, int64_t columns, int tile_columns = 0) {
  if (alignment < std::min(kQuadBytes, kPiece * element_bits / 8)) return Access::unaligned;
  if (columns == 0 || columns % kPiece != 0) return Access::aligned;
  return tile_columns != 0 && columns % tile_columns == 0 ? Access::whole_tiles : Access::whole;
}

template <class... Values>
std::vector<uint32_t> words(Values... values) {
  return {static_cast<uint32_t>(values)...};
}

// Seconds, from rates that are typical of one GPU processor. They only have to rank variants.
struct Cost {
  static constexpr double kClock = 1.6e9;
  static constexpr double kBytesPerClock = 14;
  static constexpr double kDispatch = 2e-6;

  // `clocks` is one workgroup's time on a processor that has enough others to hide its latency, and
  // `latency` its time alone.
  static double of_grid(const Device& device, double groups, double clocks, double latency) {
    const double per_processor = std::ceil(groups / device.processors);
    return kDispatch + (per_processor * clocks + latency) / kClock;
  }
  static double of_reading(const Device& device, double bytes) {
    return bytes / (device.processors * kBytesPerClock * kClock);
  }
};

// A kernel from a function that lists its variants for a problem, each with a `config`.
template <class PlanType, auto kVariants, class Op>
constexpr Kernel<Op> kernel_of(std::string_view name,
                               Refusal (*refuses)(const typename Op::Problem&, const Device&), Op /*op*/,
                               Takes takes = {}) noexcept {
  using Problem = typename Op::Problem;
  const auto configs = [](const Problem& problem, const Device& device) {
    std::vector<Config> list;
    for (const auto& variant : kVariants(problem, device)) list.push_back(variant.config);
    std::ranges::stable_sort(list, {}, &Config::seconds);
    return list;
  };
  const auto plan = [](const Problem& problem, const Device& device,
                       std::string_view config) -> std::unique_ptr<Plan<Op>> {
    for (const auto& variant : kVariants(problem, device)) {
      if (variant.config.name == config) return std::make_unique<PlanType>(problem, device, variant);
    }
    fail(NB_INVALID_VALUE, "vulkan: no configuration '{}' fits this {} problem", config, Op::kName);
  };
  return {name, refuses, configs, plan, takes};
}

}  // namespace nb::vulkan
