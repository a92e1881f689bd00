#include "core/format.hpp"

#include <charconv>

#include "core/error.hpp"
#include "core/names.hpp"
#include "core/turn.hpp"

namespace nb {
namespace {

constexpr int kWhole = Format::kWhole;

constexpr Format with_blocks(FormatId id, int rows, int columns) noexcept {
  return visit_format(id,
                      [=]<CodeType Code, ScaleType Scale> { return Format{id, Code, Scale, rows, columns}; });
}

// In the order of FormatId.
constexpr Format kFormats[] = {
    with_blocks(FormatId::fp8_tensor, kWhole, kWhole),
    with_blocks(FormatId::fp8_row, 1, kWhole),
    with_blocks(FormatId::fp8_group, 1, 128),
    with_blocks(FormatId::fp8_block, 128, 128),
    with_blocks(FormatId::mxfp8, 1, 32),
    with_blocks(FormatId::mxfp4, 1, 32),
    with_blocks(FormatId::int8_row, 1, kWhole),
    with_blocks(FormatId::int8_group, 1, 128),
    with_blocks(FormatId::int4_row, 1, kWhole),
    with_blocks(FormatId::int4_group, 1, 128),
    with_blocks(FormatId::uint4_group, 1, 128),
    with_blocks(FormatId::nvfp4, 1, 16),
};

// Takes `mark` and the number after it off the end of `label`. Returns that number, or else `given`.
int64_t take_size(std::string_view argument, std::string_view& label, std::string_view mark, int64_t given) {
  const size_t start = label.find(mark);
  if (start == std::string_view::npos) return given;
  const std::string_view digits = label.substr(start + mark.size());
  int size = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), size);
  if (error != std::errc() || end != digits.data() + digits.size() || size <= 0)
    fail(NB_INVALID_VALUE, "{} is {}; expected a positive whole number", argument, in_quotes(digits));
  if (given != 0 && given != size)
    fail(NB_INVALID_VALUE, "{} is {}, but the format is {}", argument, given, in_quotes(label));
  label = label.substr(0, start);
  return size;
}

// Takes a type of scales off the end of `label`, if it has one.
std::optional<ScaleType> take_scale_type(std::string_view argument, std::string_view& label) {
  const size_t start = label.find('+');
  if (start == std::string_view::npos) return {};
  const std::string_view given = label.substr(start + 1);
  label = label.substr(0, start);
  for (const ScaleType type : {ScaleType::f32, ScaleType::bf16, ScaleType::f16}) {
    if (given == name(Format().with_scales(type).scale_dtype())) return type;
  }
  fail(NB_INVALID_VALUE, "{} has scales of type {}; expected f32, bf16 or f16", argument, in_quotes(given));
}

constexpr std::string_view kGrouped = "int8_group, int4_group and uint4_group";

}  // namespace

DType Format::data_dtype() const {
  switch (code) {
    case CodeType::e4m3:
      return DType::e4m3;
    case CodeType::int8:
      return DType::i8;
    case CodeType::e2m1:
    case CodeType::int4:
      return DType::u8;
  }
  __builtin_unreachable();
}

DType Format::scale_dtype() const {
  switch (scale) {
    case ScaleType::f32:
      return DType::f32;
    case ScaleType::e8m0:
      return DType::u8;
    case ScaleType::e4m3:
      return DType::e4m3;
    case ScaleType::bf16:
      return DType::bf16;
    case ScaleType::f16:
      return DType::f16;
  }
  __builtin_unreachable();
}

MatrixView MatrixView::dense(const Format& format, int64_t rows, int64_t columns) {
  MatrixView matrix{.rows = rows,
                    .columns = columns,
                    .format = format,
                    .data = TensorView::dense({}, format.data_dtype(), {rows, format.row_bytes(columns)}),
                    .scales = TensorView::dense({}, format.scale_dtype(),
                                                {format.scale_rows(rows), format.scale_columns(columns)})};
  if (format.has_offsets()) matrix.offsets = matrix.scales;
  if (format.has_tensor_scale()) matrix.tensor_scale = TensorView::dense({}, DType::f32, {1, 1});
  return matrix;
}

std::span<const Format> all_formats() { return kFormats; }

Format format_of(FormatId id, int group_size) {
  Format format = kFormats[static_cast<size_t>(id)];
  if (group_size == 0 || group_size == format.block_columns) return format;
  if (!format.has_group_size()) {
    fail(NB_INVALID_VALUE, "group_size is {}, but {} has fixed blocks; only {} take one", group_size,
         name(format), kGrouped);
  }
  if (group_size != 32 && group_size != 64) {
    fail(NB_INVALID_VALUE, "group_size is {}; expected 32, 64 or 128", group_size);
  }
  format.block_columns = group_size;
  return format;
}

std::string format_label(const Format& format) {
  std::string label(name(format));
  if (format.block_columns != format_of(format.id).block_columns) label += text(":{}", format.block_columns);
  if (format.has_short_scales()) label += text("+{}", name(format.scale_dtype()));
  return format.hadamard == 0 ? label : text("{}+h{}", label, format.hadamard);
}

Format parse_format(std::string_view argument, std::string_view label, int group_size, int64_t hadamard) {
  hadamard = take_size("hadamard", label, "+h", hadamard);
  const std::optional<ScaleType> scale = take_scale_type(argument, label);
  group_size = take_size("group_size", label, ":", group_size);
  expect_hadamard(hadamard, 0);
  const Format format = format_of(parse_name<FormatId>(argument, label), group_size).turned_by(hadamard);
  if (scale && !format.has_group_size())
    fail(NB_INVALID_VALUE, "{} names a type of scales, but {} has its own; only {} take one", argument, label,
         kGrouped);
  return format.with_scales(scale.value_or(format.scale));
}

ScaleRule default_scale_rule(const Format& format) {
  return format.id == FormatId::mxfp8 ? ScaleRule::ceil : ScaleRule::even;
}

}  // namespace nb
