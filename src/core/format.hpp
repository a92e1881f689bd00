// The number formats. A quantized value is code * scale, with one scale per block. A format may be
// turned (core/turn.hpp): its codes are then those of the turned tensor, which they still stand for.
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
};
enum class ScaleType : uint8_t { f32, e8m0 };

struct Format {
  static constexpr int kWhole = 0;  // a block that spans its axis

  FormatId id = FormatId::fp8_row;
  CodeType code = CodeType::e4m3;
  ScaleType scale = ScaleType::f32;
  int block_rows = 1;
  int block_columns = kWhole;
  int hadamard = 0;  // the length of the runs that are turned; 0 for none

  bool operator==(const Format&) const = default;

  bool has_group_size() const { return id == FormatId::int8_group || id == FormatId::int4_group; }
  int code_bits() const { return nb::code_bits(code); }
  DType data_dtype() const;
  DType scale_dtype() const;
  int64_t row_bytes(int64_t columns) const { return ceil_div(columns * code_bits(), 8); }
  int64_t scale_rows(int64_t rows) const { return block_rows == kWhole ? 1 : ceil_div(rows, block_rows); }
  int64_t scale_columns(int64_t columns) const {
    return block_columns == kWhole ? 1 : ceil_div(columns, block_columns);
  }
  Format turned_by(int size) const { return {id, code, scale, block_rows, block_columns, size}; }
};

// Returns use.operator()<code, scale>(): the one place where a format becomes its types. A new format fails
// to compile here, and a new pair of types then fails in each `use` that lacks it.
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
      return use.template operator()<CodeType::int4, ScaleType::f32>();
  }
  __builtin_unreachable();
}

// One row per named format, unturned and with the default group size.
std::span<const Format> all_formats();

// `group_size` 0 takes the default. Throws on a size that the format does not have.
Format format_of(FormatId id, int group_size = 0);

// A format in one word, as in "int4_group:64+h128": its name, a group size other than the default, and its
// `hadamard`. Sizes that are not 0 add what the word leaves out, and must not contradict it.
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

  // Plain and contiguous, with no memory yet.
  static MatrixView dense(const Format& format, int64_t rows, int64_t columns);
};

}  // namespace nb
