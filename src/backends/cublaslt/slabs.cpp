#include "backends/cublaslt/slabs.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace nb::cublaslt {
namespace {

// The library's usual tile.
constexpr int64_t kTileTokens = 128;
constexpr int64_t kTileColumns = 256;
constexpr int64_t kMostSumColumns = 16384;  // which leaves a slab several tiles of tokens

int64_t whole_tiles(int64_t size, int64_t tile) { return std::max(size / tile * tile, tile); }

}  // namespace

int64_t slab_columns(int64_t n, int64_t k, bool widens, bool keeps_sums) {
  int64_t most = keeps_sums ? kMostSumColumns : n;
  if (widens) most = std::min(most, whole_tiles(kMostWidenedBytes / (2 * k), kTileColumns));
  return n <= most ? n : round_up(ceil_div(n, ceil_div(n, most)), kTileColumns);
}

int64_t slab_tokens(int64_t m, int64_t n, int processors) {
  const int64_t most = whole_tiles(kMostSumBytes / (4 * n), kTileTokens);
  if (m <= most) return m;
  // In halves of a wave of tiles. A slab's two launches count as one more.
  const auto cost = [&](int64_t tokens) {
    const int64_t tiles = ceil_div(tokens, kTileTokens) * ceil_div(n, kTileColumns);
    return tokens == 0 ? 0 : 2 * ceil_div(tiles, processors) + 1;
  };
  const auto total = [&](int64_t tokens) { return m / tokens * cost(tokens) + cost(m % tokens); };
  int64_t best = most;
  for (int64_t tokens = most; 2 * tokens > most; tokens -= whole_tiles(most / 32, kTileTokens)) {
    if (total(tokens) <= total(best)) best = tokens;
  }
  return best;
}

}  // namespace nb::cublaslt
