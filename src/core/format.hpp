// The number formats. A quantized value is code * scale, with one scale per block. uint4_group adds an offset
// per block, and nvfp4 multiplies by a scale for the tensor. A format may be turned (core/turn.hpp): its
// codes are then those of the turned tensor, which they still stand for.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/codec.hpp"
#include "core/tensor.hpp"

namespace nb {

enum class FormatId : uint8_t {
  fp8_tensor,
  fp8_row,
  fp8_group,
  fp8_block,
  mxfp8,
  mxfp4,
  int8_row,
  int8_group,
  int4_row,
  int4_group,
  uint4_group,
  nvfp4,
};

struct Format {
  static constexpr int kWhole = 0;  // a block that spans its axis

  FormatId id = FormatId::fp8_row;
  // uint4_group's nibbles are decoded as int4's, which are 8 less: a kernel's offset is offset + 8 * scale.
  CodeType code = CodeType::e4m3;
  ScaleType scale = ScaleType::f32;  // of the offsets too
  int block_rows = 1;
  int block_columns = kWhole;
  int hadamard = 0;  // the length of the runs that are turned; 0 for none

  bool operator==(const Format&) const = default;

  // These formats also have a choice of f32, bf16 or f16 scales.
  constexpr bool has_group_size() const {
    return id == FormatId::int8_group || id == FormatId::int4_group || id == FormatId::uint4_group;
  }
  constexpr bool has_offsets() const { return id == FormatId::uint4_group; }
  constexpr bool has_tensor_scale() const { return id == FormatId::nvfp4; }
  constexpr bool has_short_scales() const { return scale_bytes(scale) == 2; }
  // Such a format saves memory, at a cost in rounding time that an input would not repay.
  constexpr bool is_for_weights() const { return has_offsets() || has_tensor_scale() || has_short_scales(); }
  int code_bits() const { return nb::code_bits(code); }
  DType data_dtype() const;
  DType scale_dtype() const;
  int64_t row_bytes(int64_t columns) const { return ceil_div(columns * code_bits(), 8); }
  int64_t scale_rows(int64_t rows) const { return block_rows == kWhole ? 1 : ceil_div(rows, block_rows); }
  int64_t scale_columns(int64_t columns) const {
    return block_columns == kWhole ? 1 : ceil_div(columns, block_columns);
  }
  Format turned_by(int size) const { return {id, code, scale, block_rows, block_columns, size}; }
  Format with_scales(ScaleType type) const { return {id, code, type, block_rows, block_columns, hadamard}; }
};

// Returns use.operator()<code, scale>(): the one place where a format becomes its types. A new format fails
// to compile here, and a new pair of types then fails in each `use` that lacks it. Here f32 also stands for
// the 16-bit types that a format with a group size may have.
NB_CALLS_BACK
template <class Use>
NB_HOST_DEVICE constexpr decltype(auto) visit_format(FormatId id, Use&& use) {
  switch (id) {
    case FormatId::fp8_tensor:
    case FormatId::fp8_row:
    case FormatId::fp8_group:
    case FormatId::fp8_block:
      return use.template operator()<CodeType::e4m3, ScaleType::f32>();
    case FormatId::mxfp8:
      return use.template operator()<CodeType::e4m3, ScaleType::e8m0>();
    case FormatId::mxfp4:
      return use.template operator()<CodeType::e2m1, ScaleType::e8m0>();
    case FormatId::int8_row:
    case FormatId::int8_group:
      return use.template operator()<CodeType::int8, ScaleType::f32>();
    case FormatId::int4_row:
    case FormatId::int4_group:
    case FormatId::uint4_group:
      return use.template operator()<CodeType::int4, ScaleType::f32>();
    case FormatId::nvfp4:
      return use.template operator()<CodeType::e2m1, ScaleType::e4m3>();
  }
  __builtin_unreachable();
}

// One row per named format, unturned and with the default group size.
std::span<const Format> all_formats();

// `group_size` 0 takes the default. Throws on a size that the format does not have.
Format format_of(FormatId id, int group_size = 0);

// A format in one word, as in "int4_group:64+bf16+h128": its name, a group size and a type of scales other
// than the defaults, and its `hadamard`. Sizes that are not 0 add what the word leaves out, and must not
// contradict it.
std::string format_label(const Format& format);
Format parse_format(std::string_view argument, std::string_view label, int group_size = 0,
                    int64_t hadamard = 0);

inline int hadamard_of(const std::optional<Format>& format) { return format ? format->hadamard : 0; }

ScaleRule default_scale_rule(const Format& format);
std::string_view name(const Format& format);
std::string_view name(ScaleRule rule);

// A back end's byte order for a format. Every back end also reads `plain`.
enum class Layout : uint8_t { plain, cpu_panels };
std::string_view name(Layout layout);

// A float or quantized matrix. Plain data and scales are two-dimensional with a last stride of 1,
// and scales are contiguous. Other layouts have the contiguous shapes that their Packer gives.
struct MatrixView {
  int64_t rows = 0;
  int64_t columns = 0;
  std::optional<Format> format;  // empty for floats
  Layout layout = Layout::plain;
  TensorView data;
  TensorView scales;
  // Only where the format has them.
  TensorView offsets;       // like the scales, in any layout
  TensorView tensor_scale;  // f32 [1, 1], or [rows, 1] where matrices were joined; never packed

  // Plain and contiguous, with no memory yet.
  static MatrixView dense(const Format& format, int64_t rows, int64_t columns);
};

// Calls use(name, tensor) for each part that a matrix has.
template <class Matrix, class Use>
void for_each_part(Matrix& matrix, const Use& use) {
  auto& [rows, columns, format, layout, data, scales, offsets, tensor_scale] = matrix;
  use("data", data);
  if (format) use("scales", scales);
  if (format && format->has_offsets()) use("offsets", offsets);
  if (format && format->has_tensor_scale()) use("tensor_scale", tensor_scale);
}

// Even a matrix with no rows or columns may have scales.
inline bool has_elements(const MatrixView& matrix) {
  bool found = false;
  for_each_part(matrix, [&](std::string_view, const TensorView& part) { found |= part.elements() > 0; });
  return found;
}

}  // namespace nb
