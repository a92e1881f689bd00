// A large product is cut into slabs, so that its workspace stays small whatever M and N are.
#pragma once

#include <cstdint>

namespace nb::cublaslt {

inline constexpr int64_t kMostSumBytes = int64_t{48} << 20;
inline constexpr int64_t kMostWidenedBytes = int64_t{128} << 20;

// The weight rows of one slab. Both functions give all there are, or a multiple of 128.
int64_t slab_columns(int64_t n, int64_t k, bool widens, bool keeps_sums);

// The tokens of one slab of 32-bit sums that is `n` wide: as many as leave the fewest SMs idle.
int64_t slab_tokens(int64_t m, int64_t n, int processors);

}  // namespace nb::cublaslt
