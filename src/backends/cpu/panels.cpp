#include "backends/cpu/panels.hpp"

#include <algorithm>
#include <cstring>

#include "backends/cpu/addresses.hpp"
#include "core/threads.hpp"

namespace nb::cpu {
namespace {

constexpr int kWord = 4;
constexpr int kLine = kPanelRows * kWord;

// An empty weight keeps one panel, for the scale of a format that has one per tensor.
int64_t panel_count(int64_t rows) { return std::max<int64_t>(1, ceil_div(rows, kPanelRows)); }

int64_t rows_in_panel(const MatrixView& matrix, int64_t panel) {
  return std::min<int64_t>(kPanelRows, matrix.rows - panel * kPanelRows);
}

int64_t rows_with_scales(const MatrixView& matrix, int64_t panel) {
  return matrix.format->block_rows == Format::kWhole ? kPanelRows : rows_in_panel(matrix, panel);
}

void pack(const MatrixView& plain, const MatrixView& packed, int threads) {
  parallel_for(team_size(threads), panel_count(plain.rows), [&](int64_t panel, int /*thread*/) {
    pack_panel(plain, panel, 0, plain.columns, row_of(packed.data, panel), row_of(packed.scales, panel),
               plain.format->has_offsets() ? row_of(packed.offsets, panel) : nullptr);
  });
}

// `part` is the plain matrix's scales or offsets.
void unpack_groups(const std::byte* from, int64_t panel, const MatrixView& plain, const TensorView& part) {
  const Format& format = *plain.format;
  const int size = scale_bytes(format.scale);
  for (int64_t lane = 0; lane < rows_with_scales(plain, panel); ++lane) {
    const int64_t row = panel * kPanelRows + lane;
    const bool starts_block = format.block_rows == Format::kWhole ? row == 0 : row % format.block_rows == 0;
    if (!starts_block) continue;
    std::byte* to = block_address(plain, part, row, 0);
    for (int64_t group = 0; group < format.scale_columns(plain.columns); ++group)
      std::memcpy(to + group * size, from + (group * kPanelRows + lane) * size, size);
  }
}

template <int Size>
void pack_groups(const MatrixView& plain, const TensorView& part, int64_t panel, int64_t first,
                 int64_t columns, std::byte* to) {
  if (rows_in_panel(plain, panel) < kPanelRows)
    std::fill_n(to, panel_scale_bytes(*plain.format, columns), std::byte{0});
  const int64_t groups = plain.format->scale_columns(columns);
  for (int64_t lane = 0; lane < rows_with_scales(plain, panel); ++lane) {
    const std::byte* from = block_address(plain, part, panel * kPanelRows + lane, first);
    for (int64_t group = 0; group < groups; ++group)
      std::memcpy(to + (group * kPanelRows + lane) * Size, from + group * Size, Size);
  }
}

void unpack_panel(const MatrixView& packed, int64_t panel, const MatrixView& plain) {
  const Format& format = *plain.format;
  const int64_t bytes = format.row_bytes(plain.columns);
  for (int64_t lane = 0; lane < rows_in_panel(plain, panel); ++lane) {
    const std::byte* from = row_of(packed.data, panel) + lane * kWord;
    std::byte* to = row_of(plain.data, panel * kPanelRows + lane);
    for (int64_t byte = 0; byte < bytes; ++byte) to[byte] = from[byte / kWord * kLine + byte % kWord];
  }
  unpack_groups(row_of(packed.scales, panel), panel, plain, plain.scales);
  if (format.has_offsets()) unpack_groups(row_of(packed.offsets, panel), panel, plain, plain.offsets);
}

void unpack(const MatrixView& packed, const MatrixView& plain, int threads) {
  parallel_for(team_size(threads), panel_count(plain.rows),
               [&](int64_t panel, int /*thread*/) { unpack_panel(packed, panel, plain); });
}

Packer::Shapes shapes(const Format& format, int64_t rows, int64_t columns) {
  return {.data = {panel_count(rows), panel_code_bytes(format, columns)},
          .scales = {panel_count(rows), panel_scale_bytes(format, columns)}};
}

}  // namespace

void pack_panel(const MatrixView& plain, int64_t panel, int64_t first, int64_t columns, std::byte* codes,
                std::byte* scales, std::byte* offsets) {
  const Format& format = *plain.format;
  const int64_t rows = rows_in_panel(plain, panel);
  if (rows < kPanelRows || columns % kPanelStep != 0)
    std::fill_n(codes, panel_code_bytes(format, columns), std::byte{0});
  const int64_t words = format.row_bytes(columns) / kWord;
  const int64_t rest = format.row_bytes(columns) % kWord;
  for (int64_t lane = 0; lane < rows; ++lane) {
    const std::byte* from = row_of(plain.data, panel * kPanelRows + lane) + format.row_bytes(first);
    std::byte* to = codes + lane * kWord;
#pragma GCC unroll 4
    for (int64_t word = 0; word < words; ++word) std::memcpy(to + word * kLine, from + word * kWord, kWord);
    if (rest > 0) std::memcpy(to + words * kLine, from + words * kWord, rest);
  }
  const int size = scale_bytes(format.scale);
  const auto pack_part = size == 4 ? pack_groups<4> : (size == 2 ? pack_groups<2> : pack_groups<1>);
  pack_part(plain, plain.scales, panel, first, columns, scales);
  if (format.has_offsets()) pack_part(plain, plain.offsets, panel, first, columns, offsets);
}

const Packer kPanelPacker{.layout = Layout::cpu_panels, .shapes = shapes, .pack = pack, .unpack = unpack};

}  // namespace nb::cpu
