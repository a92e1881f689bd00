// The product with its operands swapped, out^T = weight @ input^T, for up to hundreds of tokens. Weights are
// read from memory once, as stored, and decoded in registers. This is a block's ring of stages and its
// roles.
//
// Tile: 32 to 256 rows of weights by 8 to 256 tokens. A gated tile has half of its rows from each weight. The
// blocks of a cluster split K.
//
// Warps: consumers of 16 or 32 rows each, in teams that take the steps in turn; the producer; any spares.
// Barriers: a step's is full when its bytes have landed, and empty when its team's warps have arrived. There
// are more than there are stages, so that each belongs to one team, which sees its every phase. With wgmma,
// one more counts the bytes of the sums that the cluster sends; with a table of scales, it admits the
// weights.
//
// Limits: operand rows aligned to 16 bytes; K > 0.
#pragma once

#include "backends/cuda/linear/groups.cuh"
#include "backends/cuda/ptx/cache_policy.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/sm90/linear/swapped_fragments.cuh"
#include "backends/cuda/sm90/linear/swapped_scales.cuh"
#include "backends/cuda/tile/pipeline.cuh"

namespace nb::gpu::linear {

// Shared memory is the barriers, each stage's weights, then each stage's input. A block that prepares its
// input (swapped_input.cuh) has all of its steps there instead.
template <int Tokens, int Rows>
class SwappedBlock {
 public:
  using Sums = LaneSums<Tokens, Rows>;
  using Ring = tile::Pipeline<kSwappedStages>;
  using Cursor = tile::Cursor<kSwappedStages>;

  // A consumer warp's way through the steps and the ring.
  struct Walk {
    int row;  // its first, in the tile
    int step;
    int end;
    Cursor at;  // of the barriers
    uint32_t stage;
  };

  // By all threads. Barriers set up from many lanes would each cost a fence.
  __device__ explicit SwappedBlock(const SwappedParams& params) : params(params), layout(params.layout) {
    if (threadIdx.x == 0) {
      ring().init(layout.row_warps);
      own_place() = find_place();
      landed().init(kWgmma ? 1 : consumer_warps());
      if constexpr (kWgmma) landed().arrive_expecting(FragmentSums<Tokens>(place()).inbox_bytes());
      ptx::publish_barriers();
    }
    __syncthreads();
  }

  // Such a block ends at once, but not before the previous grid: the next one relies on that.
  __device__ bool ends_idle() const {
    if (ptx::uniform(own_place().tokens) > 0) return false;
    ptx::wait_for_previous_grid();
    return true;
  }

  __device__ QuadWeights<Rows> quad_weights(const Walk& walk) const {
    const bool up = is_up(walk.row);
    return {params.weight, up ? params.up_scales : params.weight.scales,
            up ? params.up_offsets : params.weight.offsets,
            first_row() + walk.row - (up ? layout.columns : 0)};
  }
  __device__ int first_token() const { return own_place().first_input; }
  __device__ int tokens() const { return own_place().tokens; }
  __device__ int first_step(uint32_t split) const { return layout.steps * split / gridDim.x; }
  __device__ void sync_consumers() const { ptx::barrier_sync(1, 32 * consumer_warps()); }
  __device__ int consumer_warps() const { return layout.row_warps * layout.teams; }
  __device__ static Ring& ring() { return *reinterpret_cast<Ring*>(memory()); }
  __device__ uint8_t* weights(uint32_t stage) const {
    return memory() + kSwappedHeader + stage * layout.weight_stage;
  }
  __device__ uint8_t* input(uint32_t stage) const {
    return weights(layout.stages) + stage * layout.input_stage;
  }
  // Only the block's own steps are there, unless it has a norm.
  __device__ uint8_t* prepared_input(int step) const {
    const int first = params.norm.kind == Norm::none ? first_step(blockIdx.x) : 0;
    return weights(layout.stages) + (step - first) * layout.input_stage;
  }
  // A step's input lies at `input_base()` plus `input_offset(walk)`, whether it is copied or prepared.
  __device__ uint32_t input_base() const {
    return ptx::shared_address(layout.prepared > 0 ? prepared_input(0) : input(0));
  }
  __device__ uint32_t input_offset(const Walk& walk) const {
    return (layout.prepared > 0 ? walk.step : walk.stage) * layout.input_stage;
  }

  __device__ void advance(Walk& walk) const {
    walk.step += layout.teams;
    walk.at.stage += layout.teams;
    if (walk.at.stage >= kSwappedStages) walk.at = {walk.at.stage - kSwappedStages, walk.at.lap ^ 1};
    walk.stage += layout.teams;
    if (walk.stage >= layout.stages) walk.stage -= layout.stages;
  }

  // By a whole warp that has read a stage with ldmatrix. The last loads may still be queued, and an arrival
  // would pass them.
  __device__ static void release_read(const Walk& walk) {
    ptx::fence_async_shared();
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring().release(walk.at);
  }

  // By one thread.
  template <bool Tabled>
  __device__ void produce() const {
    const int first = first_step(blockIdx.x);
    const int end = first_step(blockIdx.x + 1);
    const int row = first_row();
    const int token = first_token();
    const int filled = min(layout.stages, end - first);
    const uint64_t policy = ptx::evict_first();
    const auto copy_weights = [&](int step, uint32_t stage, ptx::Barrier& full) {
      const int byte = step * layout.weight_step;
      full.arrive_expecting(layout.step_bytes);
      ptx::tma_load(weights(stage), params.weight_maps[0], byte, row, full, policy);
      if (layout.halves == 2)
        ptx::tma_load(weights(stage) + layout.weight_stage / 2, params.weight_maps[1], byte, row, full,
                      policy);
    };
    const auto copy_input = [&](int step, uint32_t stage, ptx::Barrier& full) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        if (slab >= layout.slabs) break;
        ptx::tma_load(input(stage) + slab * Tokens * kSlabPitch, params.input_map,
                      {step * layout.map_step + slab * kSlabPitch, token}, full);
      }
    };

    // While the previous kernel still runs, settled weights fill the ring. Any may be drawn into L2, which is
    // coherent.
    if (layout.slabs > 0) ptx::prefetch_map(params.input_map);
    if constexpr (!Tabled) {
      prefetch_scales(params.weight.scales);
      if (layout.halves == 2) prefetch_scales(params.up_scales);
      if (params.weight.offsets) prefetch_scales(params.weight.offsets);
      if (params.up_offsets) prefetch_scales(params.up_offsets);
    }
    const auto draw = [&](int from, int count) {
#pragma unroll 1
      for (int step = from; step < min(from + count, end); ++step) {
#pragma unroll 1
        for (int half = 0; half < layout.halves; ++half)
          ptx::tma_prefetch(params.weight_maps[half], step * layout.weight_step, row);
      }
    };
    const int early = layout.settled ? filled : 0;
    if (Tabled && layout.settled) landed().wait(0);
    // Asked for all at once, they would hold up the small loads and stores that the previous kernel ends
    // with. Once a step has been multiplied, nothing waits for such loads any more.
    uint32_t due = layout.pace == 0 ? 0 : clock();
    const auto keep_pace = [&] {
      if (layout.pace == 0) return;
      while (static_cast<int>(static_cast<uint32_t>(clock()) - due) < 0 && !ring().empty[0].has_completed(0))
        __nanosleep(40);
      due += layout.pace;
    };
#pragma unroll 1
    for (int stage = 0; stage < early; ++stage) {
      keep_pace();
      copy_weights(first + stage, stage, ring().full[stage]);
    }
#pragma unroll 1
    for (int step = first + early; step < min(first + early + layout.ahead, end); ++step) {
      keep_pace();
      draw(step, 1);
    }
    ptx::wait_for_previous_grid();
    if constexpr (Tabled) landed().wait(0);
#pragma unroll 1
    for (int stage = 0; stage < filled; ++stage) {
      if (stage >= early) copy_weights(first + stage, stage, ring().full[stage]);
      copy_input(first + stage, stage, ring().full[stage]);
    }
    draw(first + early + layout.ahead, layout.later);
    Cursor at;
    at.skip(filled);
    Cursor freed;
    Cursor buffer;
#pragma unroll 1
    for (int step = first + filled; step < end; ++step) {
      if (step + layout.last_steps >= end) ptx::release_next_grid();
      ring().empty[freed.stage].wait(freed.lap);
      copy_weights(step, buffer.stage, ring().full[at.stage]);
      copy_input(step, buffer.stage, ring().full[at.stage]);
      at.advance();
      freed.advance();
      buffer.advance(layout.stages);
    }
    ptx::release_next_grid();
  }

  // The whole of a kernel that multiplies by mma.sync, by all threads. `multiply` takes a consumer warp's
  // Walk and its sums, which start at zero. It sets up all that it can, then waits for the previous grid.
  template <bool Tabled, class Multiply>
  __device__ __forceinline__ void run_mma(Multiply multiply) const {
    if (ends_idle()) return;
    const int warp = ptx::uniform(threadIdx.x / 32);
    // Spare warps only hold registers, until the grid's blocks have their SMs.
    if (warp > consumer_warps()) return ptx::wait_for_previous_grid();
    if (warp < consumer_warps()) {
      Sums sums;
      multiply(first_walk(), sums);
      const auto [team, row] = role();  // anew, to spare the main loop its registers
      const TileSums<Tokens, Rows> tile(place());
      tile.leave(team, row, sums);
      if (tile.by_producer()) return;
    } else {
      if (ptx::elect_one()) produce<Tabled>();
      __syncwarp();
      ptx::wait_for_previous_grid();
      if (!TileSums<Tokens, Rows>(place()).by_producer()) return;
    }
    TileSums<Tokens, Rows>(place()).finish();
  }

  // The same by wgmma.
  template <class Multiply>
  __device__ __forceinline__ void run_wgmma(Multiply multiply) const {
    constexpr bool kTradesRegisters = producer_threads(Tokens) == 128;
    if (ends_idle()) return;
    const int warp = ptx::uniform(threadIdx.x / 32);
    if (warp >= consumer_warps()) {
      if constexpr (kTradesRegisters) ptx::lower_registers<32>();
      if (warp == consumer_warps() && ptx::elect_one()) produce<false>();
    } else {
      if constexpr (kTradesRegisters)
        ptx::raise_registers<(Tokens > 192 ? 232 : (Tokens > 128 ? 160 : 112))>();
      Sums sums;
      multiply(first_walk(), sums);
      const auto [team, row] = role();
      const FragmentSums<Tokens> fragments(place());
      if (gridDim.x > 1) return fragments.exchange(team, row, sums, landed());
      if (Tokens > 32 && fragments.is_plain()) return fragments.write_plain(team, row, sums);
      const TileSums<Tokens, Rows> tile(place());
      tile.leave(team, row, sums);
      tile.finish();
    }
  }

  // By each consumer of a block with a table, once its copy is under way. That would otherwise wait behind
  // the weights.
  __device__ void admit_weights() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) landed().arrive();
  }

  const SwappedParams& params;
  const SwappedLayout& layout;

 private:
  static constexpr bool kWgmma = Sums::kWgmma;
  static constexpr int kSlabs = kWgmma ? kWgmmaSlabs : 1;

  struct Role {
    int team;
    int row;
  };

  __device__ Role role() const {
    const int warp = ptx::uniform(threadIdx.x / 32);
    return {warp / layout.row_warps, warp % layout.row_warps * 8 * Rows};
  }
  __device__ Walk first_walk() const {
    const auto [team, row] = role();
    const auto stage = static_cast<uint32_t>(team);
    return {row, first_step(blockIdx.x) + team, first_step(blockIdx.x + 1), {stage}, stage};
  }
  __device__ static uint8_t* memory() {
    extern __shared__ __align__(1024) uint8_t swapped_memory[];
    return swapped_memory;
  }
  __device__ static ptx::Barrier& landed() { return *reinterpret_cast<ptx::Barrier*>(&ring() + 1); }
  __device__ static SwappedPlace& own_place() {
    return reinterpret_cast<SwappedPlace*>(memory() + kSwappedHeader)[-1];
  }
  __device__ SwappedPlace find_place() const {
    if (!params.groups) {
      const int token = blockIdx.y * layout.tokens;
      return {token, min(layout.tokens, params.output.rows - token),
              static_cast<int>(blockIdx.z * layout.columns), 0, token};
    }
    wait_for_table(params.groups);
    const Groups& groups = params.groups;
    const unsigned item = blockIdx.z * gridDim.y + blockIdx.y;
    const GroupTile tile = groups.bands ? find_tile(groups, item) : find_slot(groups, item);
    return {tile.first_row, tile.rows, tile.column_tile * layout.columns, tile.first_weight,
            tile.first_row / groups.input_uses};
  }
  __device__ SumsPlace place() const { return {params, weights(0), own_place()}; }
  // Of the weight.
  __device__ int first_row() const { return own_place().first_weight + own_place().first_column; }
  __device__ bool is_up(int warp_row) const { return warp_row + lane_row<Rows>(0) >= layout.columns; }

  // The scales of a tile's rows are contiguous, and each block of the cluster takes a share of them.
  __device__ void prefetch_scales(const void* scales) const {
    const Codes& weight = params.weight;
    const int64_t pitch = weight.scale_pitch();
    const auto address = [&](uint32_t split) {
      const int row = min(first_row() + static_cast<int>(layout.columns * split / gridDim.x), weight.rows);
      return reinterpret_cast<uintptr_t>(scales) + (row >> weight.row_shift) * pitch;
    };
    const uintptr_t first = (address(blockIdx.x) + 15) & ~uintptr_t{15};
    const uintptr_t end = address(blockIdx.x + 1) & ~uintptr_t{15};
    if (first < end) ptx::bulk_prefetch(reinterpret_cast<const void*>(first), end - first);
  }
};

}  // namespace nb::gpu::linear
