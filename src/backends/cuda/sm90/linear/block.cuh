// What the warps of one block share: its place in the grid, and its shared memory.
#pragma once

#include "backends/cuda/linear/groups.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/sm90/linear/gemm.hpp"
#include "backends/cuda/tile/pipeline.cuh"

namespace nb::gpu::linear {

constexpr int kWarpgroup = 128;
constexpr int kGroupRows = 64;  // of one wgmma

using Cursor = tile::Cursor<kMaxStages>;

// The epilogue takes a broad tile in two parts.
struct Part {
  int column;
  int width;
};
__device__ constexpr Part broad_part(int index) {
  return index == 0 ? Part{0, 2 * kChunk} : Part{2 * kChunk, 3 * kChunk};
}

// Sums meet their row's factor before their column's, and a huge one would overflow them on the way. So a
// loop applies this much of it, and the epilogue the rest.
constexpr float kHugeFactor = 0x1p64F;
__device__ inline bool is_huge(float factor) { return fabsf(factor) > kHugeFactor; }

// A tile's place, factors and bias, staged while its main loop runs.
struct alignas(16) Terms {
  // A thread's four columns among 16 lie together.
  __device__ static int place_of(int column) {
    return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2;
  }

  __device__ bool has_huge_rows() const { return huge[0] | huge[1] | huge[2]; }

  float factors[kMaxWidth];
  float bias[kMaxWidth];
  float rows[kMaxRows];  // at most kHugeFactor
  bool huge[3];          // whether each of the staging warps met a greater one
  Tile tile;
};

struct Header {
  Terms terms;
  tile::Pipeline<kMaxStages> ring;
  // Even and odd rounds have barriers of their own, so that each team sees every phase of its pair.
  ptx::Barrier terms_staged[2];
  ptx::Barrier terms_used;
};
static_assert(sizeof(Header) <= kHeaderBytes);

class Block {
 public:
  __device__ explicit Block(const GemmParams& params)
      : params(params), memory_(find_memory()), items_(count_items(params)) {}

  // The grid is [cluster rows, cluster columns, clusters].
  __device__ static int down() { return blockIdx.x; }
  __device__ static int across() { return blockIdx.y; }
  __device__ static int item(int turn) { return blockIdx.z + turn * gridDim.z; }
  __device__ bool has_turn(int turn) const { return item(turn) < items_; }
  __device__ Span span(int turn) const { return params.schedule.span(item(turn)); }
  __device__ Tile tile(int turn) const {
    const Schedule& schedule = params.schedule;
    if (!params.groups) return schedule.tile(item(turn), down(), across());
    const GroupTile found = find_tile(params.groups, item(turn));
    const int width = schedule.regions[0].width;
    return {.row = found.first_row,
            .column = (found.column_tile * schedule.cluster_columns + across()) * width,
            .width = width,
            .steps = schedule.steps,
            .end_row = found.first_row + found.rows,
            .first_weight = found.first_weight};
  }

  __device__ Header& header() const { return *reinterpret_cast<Header*>(memory_); }
  __device__ uint8_t* store_buffers(int warp) const {
    return memory_ + kHeaderBytes + 2 * warp * kStoreBytes;
  }

  // A stage is the input's rows, then the weight's.
  __device__ uint8_t* input(Cursor at) const { return memory_ + kFirstStage + at.stage * params.stage_bytes; }
  __device__ uint8_t* weight(Cursor at) const { return input(at) + params.schedule.rows * params.input_step; }

  __device__ void advance(Cursor& at) const { at.advance(params.stages); }

  const GemmParams& params;

 private:
  // Through a register, or the compiler would derive the address afresh in every step.
  __device__ static uint8_t* find_memory() {
    extern __shared__ __align__(1024) uint8_t gemm_memory[];
    return static_cast<uint8_t*>(__cvta_shared_to_generic(ptx::uniform(ptx::shared_address(gemm_memory))));
  }

  __device__ static int count_items(const GemmParams& params) {
    if (params.groups) wait_for_table(params.groups);
    return ptx::uniform(params.groups ? __ldcg(params.groups.tiles) * params.groups.column_tiles
                                      : params.schedule.items);
  }

  uint8_t* memory_;
  int items_;
};

}  // namespace nb::gpu::linear
