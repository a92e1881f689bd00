// How the 8-bit attention recipes share a channel's width between queries and keys.
//
// q . k is unchanged when a channel of K is divided by a spread and that of Q multiplied by it. A good spread
// keeps a few wide channels of either from taking all of the codes' range.
#pragma once

#include <cmath>

#include "core/arithmetic.hpp"

namespace nb {

// Each width is the channel's root mean square, over the geometric mean of those that are not empty.
//
// The spread makes a channel as wide in Q as in K, but narrows neither below the typical width, since what
// looks empty in a sample may not be so elsewhere. Q keeps twice that: a sink is one key that is huge just
// where the queries are wide, and it multiplies their rounding error. Small differences are left alone.
NB_HOST_DEVICE inline float balanced_spread(float in_keys, float in_queries) {
  const float spread = fminf(fmaxf(sqrtf(in_keys / in_queries), 2 / fmaxf(in_queries, 2)), fmaxf(in_keys, 1));
  return std::isfinite(spread) && spread > 0 && (spread > 1.5F || spread < 1 / 1.5F) ? spread : 1;
}

}  // namespace nb
