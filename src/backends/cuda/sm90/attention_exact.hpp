// The launches of exact attention that an audited 8-bit call makes. See attention_audit.cuh.
#pragma once

#include <algorithm>
#include <limits>

#include "backends/cuda/sm90/attention_padding.hpp"

namespace nb::gpu::sm90 {

struct LoopSetup;

constexpr int kAuditedRows = 64;

// The rows of each head that are computed both ways.
struct AuditedRows {
  int count;
  int step;  // odd, so that it follows no column of an image
  int first;

  explicit AuditedRows(int queries)
      : count(std::min(queries, kAuditedRows)),
        step((queries / count - 1) | 1),
        first((queries - 1 - (count - 1) * step) / 2) {}

  // For an ordered audit, in which the first row with far keys needs a sample too.
  static AuditedRows after_lead(int queries) {
    AuditedRows rows(queries - tile::kLeadQueries);
    rows.first = tile::kLeadQueries;
    return rows;
  }
};

constexpr int audited_tile_queries(int dim) { return dim == 64 ? 192 : 128; }  // of launch_exact_tiles
constexpr int kAuditsPerSm = 2;

// The next two need a positive scale.

// For up to kAuditedRows queries a head. It runs on the setup's SMs beside the previous launch, which must
// have waited for all that this one reads, and must leave those SMs free.
void launch_exact_beside(const AttentionArgs& args, const Queue& queue, const LoopSetup& setup);

// For the heads, tiles or share of keys that the setup names.
void launch_exact_tiles(const AttentionArgs& args, const Queue& queue, const LoopSetup& setup);

// For any call. If its mask may only pad, this runs where it does not, and then finishes the call.
void launch_exact_shaped(const AttentionArgs& args, const Queue& queue, const Padded& padded);

// The plain loop finds the largest score before it scales it.
inline bool needs_shaping(float scale) { return scale < std::numeric_limits<float>::min(); }

}  // namespace nb::gpu::sm90
