// Buckets for sizes that change from call to call.
#pragma once

#include <bit>
#include <cstdint>

#include "core/arithmetic.hpp"

namespace nb {

// The largest size in `size`'s bucket: exact up to 16, then eight buckets per doubling.
constexpr int64_t bucket(int64_t size) {
  if (size <= 16) return size;
  return round_up(size, std::bit_floor(static_cast<uint64_t>(size)) / 8);
}

}  // namespace nb
