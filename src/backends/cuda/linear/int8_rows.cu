// A warp takes a row: it finds the factor from the groups' scales, and a lane then rewrites 16 codes at a
// time.
#include <bit>

#include "backends/cuda/linear/int8_rows.cuh"
#include "backends/cuda/linear/int8_rows.hpp"
#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/ptx/control.cuh"

namespace nb::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kPiece = 16;  // codes
constexpr int kBatch = 8;   // loads in flight

struct Rewrite {
  const std::byte* codes;
  int64_t pitch;
  const void* scales;
  const void* offsets;  // or null
  ScaleType type;
  int rows;
  int pieces;       // in a row
  int groups;       // in a row
  int group_shift;  // from a piece to its group
  uint4* bytes;
  float* factors;
};

template <bool Short>
__global__ void __launch_bounds__(32 * kWarps) rewrite_rows(const __grid_constant__ Rewrite p) {
  constexpr ScaleType kSize = Short ? ScaleType::bf16 : ScaleType::f32;
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  ptx::follow_previous_grid();
  if (row >= p.rows) return;
  const auto* from = reinterpret_cast<const uint2*>(p.codes + row * p.pitch);
  const auto stored = [&](int group) {
    const int64_t index = row * p.groups + group;
    const uint32_t scale = tile::load_group(kSize, p.scales, index);
    return uint2{scale, p.offsets ? tile::load_group(kSize, p.offsets, index) : scale};
  };
  const auto group_of = [&](uint2 bits) {
    return NibbleGroup::of(Short ? p.type : kSize, bits, p.offsets != nullptr);
  };

  if (lane * 16 < p.pieces) ptx::prefetch_to_l2(from + lane * 16);
  float reach = 0;
#pragma unroll 4
  for (int group = lane; group < p.groups; group += 32) reach = group_of(stored(group)).reach(reach);
  const float factor = int8_factor(warp_reach(reach));
  const float units = Int8Line::units_of(factor);
  if (lane == 0) p.factors[row] = factor;

#pragma unroll 1
  for (int first = lane; first < p.pieces; first += 32 * kBatch) {
    uint2 words[kBatch];
    uint2 groups[kBatch];
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      const int piece = min(first + 32 * index, p.pieces - 1);
      words[index] = __ldcs(from + piece);
      groups[index] = stored(piece >> p.group_shift);
    }
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      const Int8Line line(Int8Line::pack(group_of(groups[index]), units));
      const auto four = [&](uint32_t picks) {
        return line.four(__byte_perm(words[index].x, words[index].y, picks));
      };
      const uint4 bytes{four(0x0100), four(0x0302), four(0x0504), four(0x0706)};
      if (first + 32 * index < p.pieces) p.bytes[row * p.pieces + first + 32 * index] = bytes;
    }
  }
}

MatrixView rewritten(const MatrixView& weight, Workspace& workspace, const Queue* queue) {
  const Format& format = *weight.format;
  MatrixView rows = MatrixView::dense(format_of(FormatId::int8_row), weight.rows, weight.columns);
  rows.data.memory = workspace.take(rows.data.extent_bytes());
  rows.scales.memory = workspace.take(rows.scales.extent_bytes());
  if (queue == nullptr) return rows;
  const bool whole = format.block_columns == Format::kWhole;
  const Rewrite params{weight.data.data(),
                       weight.data.pitch(0),
                       weight.scales.data(),
                       format.has_offsets() ? weight.offsets.data() : nullptr,
                       format.scale,
                       static_cast<int>(weight.rows),
                       static_cast<int>(weight.columns / kPiece),
                       static_cast<int>(format.scale_columns(weight.columns)),
                       whole ? 31 : std::countr_zero(static_cast<unsigned>(format.block_columns / kPiece)),
                       rows.data.data<uint4>(),
                       rows.scales.data<float>()};
  queue->launch(
      format.has_short_scales() ? rewrite_rows<true> : rewrite_rows<false>,
      {.grid = static_cast<unsigned>(ceil_div(weight.rows, kWarps)), .block = 32 * kWarps, .overlap = true},
      params);
  return rows;
}

}  // namespace

LinearArgs with_int8_rows(LinearArgs args, Workspace& workspace, const Queue* queue) {
  args.weight = rewritten(args.weight, workspace, queue);
  if (args.up) args.up = rewritten(*args.up, workspace, queue);
  return args;
}

}  // namespace nb::gpu
