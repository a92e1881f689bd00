// The byte order of swizzled shared-memory tiles, as the TMA unit writes them and wgmma reads them.
#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"

namespace nb::gpu::tile {

// The offset of a byte in a tile whose rows are `RowBytes` (32, 64 or 128) long.
template <int RowBytes>
NB_HOST_DEVICE constexpr uint32_t swizzled(uint32_t row, uint32_t byte) {
  const uint32_t offset = row * RowBytes + byte;
  return offset ^ (offset >> 3 & (RowBytes - 16));
}

}  // namespace nb::gpu::tile
