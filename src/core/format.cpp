#include "core/format.hpp"

#include "core/error.hpp"
#include "core/names.hpp"

namespace nb {
namespace {

constexpr int kWhole = Format::kWhole;

// In the order of FormatId.
constexpr Format kFormats[] = {
    {FormatId::fp8_tensor, CodeType::e4m3, ScaleType::f32, kWhole, kWhole},
    {FormatId::fp8_row, CodeType::e4m3, ScaleType::f32, 1, kWhole},
    {FormatId::fp8_group, CodeType::e4m3, ScaleType::f32, 1, 128},
    {FormatId::fp8_block, CodeType::e4m3, ScaleType::f32, 128, 128},
    {FormatId::mxfp8, CodeType::e4m3, ScaleType::e8m0, 1, 32},
    {FormatId::mxfp4, CodeType::e2m1, ScaleType::e8m0, 1, 32},
    {FormatId::int8_row, CodeType::int8, ScaleType::f32, 1, kWhole},
    {FormatId::int8_group, CodeType::int8, ScaleType::f32, 1, 128},
    {FormatId::int4_row, CodeType::int4, ScaleType::f32, 1, kWhole},
    {FormatId::int4_group, CodeType::int4, ScaleType::f32, 1, 128},
};

}  // namespace

DType Format::data_dtype() const {
  if (code == CodeType::e4m3) return DType::e4m3;
  return code == CodeType::int8 ? DType::i8 : DType::u8;
}

MatrixView MatrixView::dense(const Format& format, int64_t rows, int64_t columns) {
  return {.rows = rows,
          .columns = columns,
          .format = format,
          .data = TensorView::dense({}, format.data_dtype(), {rows, format.row_bytes(columns)}),
          .scales = TensorView::dense({}, format.scale_dtype(),
                                      {format.scale_rows(rows), format.scale_columns(columns)})};
}

std::span<const Format> all_formats() { return kFormats; }

Format format_of(FormatId id, int group_size) {
  Format format = kFormats[static_cast<size_t>(id)];
  if (group_size == 0 || group_size == format.block_columns) return format;
  if (!format.has_group_size()) {
    fail(NB_INVALID_VALUE,
         "group_size is {}, but {} has fixed blocks; only int8_group and int4_group take one", group_size,
         name(format));
  }
  if (group_size != 32 && group_size != 64) {
    fail(NB_INVALID_VALUE, "group_size is {}; expected 32, 64 or 128", group_size);
  }
  format.block_columns = group_size;
  return format;
}

Format parse_format(std::string_view argument, std::string_view name, int group_size) {
  return format_of(parse_name<FormatId>(argument, name), group_size);
}

ScaleRule default_scale_rule(const Format& format) {
  return format.id == FormatId::mxfp8 ? ScaleRule::ceil : ScaleRule::even;
}

}  // namespace nb
