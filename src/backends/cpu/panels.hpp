// Layout::cpu_panels: the order in which the CPU kernels read a weight.
//
// A panel is 16 rows. Its codes are the rows' 32-bit words, transposed: [word][row], so that one
// vector holds the same few columns of many rows and no sum crosses lanes. Its scales and offsets are
// [group][row], also where the format shares a scale between rows. Rows are padded to 16 and columns
// to 32, with zero bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend.hpp"

namespace nb::cpu {

inline constexpr int kPanelRows = 16;
inline constexpr int kPanelStep = 32;

// Bytes of one panel that hold `columns` columns.
inline int64_t panel_code_bytes(const Format& format, int64_t columns) {
  return kPanelRows * format.row_bytes(round_up(columns, kPanelStep));
}
inline int64_t panel_scale_bytes(const Format& format, int64_t columns) {
  return kPanelRows * format.scale_columns(columns) * size_of(format.scale_dtype());
}

// Packs `columns` columns of one panel, from `first`, which starts a group and is a multiple of 32. Only a
// format that has offsets writes them.
void pack_panel(const MatrixView& plain, int64_t panel, int64_t first, int64_t columns, std::byte* codes,
                std::byte* scales, std::byte* offsets);

extern const Packer kPanelPacker;

}  // namespace nb::cpu
