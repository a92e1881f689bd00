// How the product with swapped operands cuts up a problem, and what each way costs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/runtime/in_flight.hpp"
#include "backends/cuda/sm90/linear/swapped.hpp"

namespace nb::gpu::linear {

// A product as the kernel sees it.
struct SwappedWork {
  Operand input;
  Format weight;
  int64_t m;
  int64_t n;
  int64_t k;
  int halves;             // 2 if it is gated
  bool prepares = false;  // each block its own input: it turns it, or it `norms` it
  bool norms = false;
  std::optional<Format> tabled = {};  // of the scales, if a block keeps all of its own in shared memory
  bool grouped = false;               // as experts are

  bool is_mx_pair() const { return input.format && weight.scale == ScaleType::e8m0; }
  // Four-bit weights become INT8 in registers.
  bool is_int8_pair() const { return input.is(FormatId::int8_row) && weight.code == CodeType::int4; }
  bool has_digits() const;
  bool suits_mma() const;
  bool suits_wgmma() const;
};

struct SwappedTiling {
  bool wgmma = false;
  int tokens = 0;
  int rows = 0;
  int splits = 1;
  int teams = 1;
  int resident = 1;  // blocks that fit on an SM

  // Elements along K.
  int step(const Format& weight) const { return wgmma ? kWgmmaStep : kMmaStepBytes * 8 / weight.code_bits(); }
  int warps() const { return rows / (wgmma ? kWgmmaWarpRows : kMmaWarpRows) * teams; }
  // The input of an MX pair is widened to bf16 first, unless it is MXFP4 on both sides and small.
  bool widens(const SwappedWork& work) const {
    return work.is_mx_pair() &&
           (tokens > 8 || work.input.format != work.weight || work.weight.code_bits() != 4);
  }
  bool interleaves(const SwappedWork& work) const {
    return wgmma && widens(work) && work.weight.code_bits() == 4;
  }
  DType input_type(const SwappedWork& work) const { return widens(work) ? DType::bf16 : work.input.dtype; }
  int64_t input_bytes(const SwappedWork& work, int64_t elements) const {
    return work.input.format && !widens(work) ? work.input.format->row_bytes(elements) : 2 * elements;
  }
  int shared_bytes(const Device& device) const;
  // Of the tabled scales: a row's bytes, and with the offsets all of them.
  int table_pitch(const SwappedWork& work) const;
  int table_bytes(const SwappedWork& work) const;
  // Whether it is the one for groups that are cut into tiles of this many rows.
  bool has_tile_of(int tile_rows) const {
    return tokens == tile_rows || (tile_rows == Groups::kUnsorted && tokens == 8);
  }
};

struct SwappedEstimate {
  std::string name;
  SwappedTiling tiling;
  double seconds = 0;
};

// Fastest first.
std::vector<SwappedEstimate> rank_swapped(const SwappedWork& work, const Device& device);

// Whether `rank_swapped` offers anything. A prepared input may leave no room.
bool fits_somehow(const SwappedWork& work, const Device& device);

// Why a block cannot prepare a problem's input.
Refusal refuses_preparing(const LinearProblem& problem);
SwappedNorm norm_of(const LinearArgs& args);

SwappedLayout lay_out(const SwappedTiling& tiling, const SwappedWork& work, const Device& device);

// Has the blocks start on their weights early, if no kernel in flight writes those.
void settle(SwappedLayout& layout, const SwappedTiling& tiling, const SwappedWork& work,
            const InFlight& earlier, const LinearArgs& args, const Device& device);

Launch launch_of(const SwappedTiling& tiling, const SwappedLayout& layout, const SwappedWork& work,
                 const Groups& groups, const Device& device);

// How much longer a grouped product takes than the estimate for its tiles side by side.
double group_factor(const SwappedTiling& tiling, const GroupedWork& work, int tile_rows,
                    const Device& device);

}  // namespace nb::gpu::linear
