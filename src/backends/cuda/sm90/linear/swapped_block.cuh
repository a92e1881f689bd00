// The product with its operands swapped, out^T = weight @ input^T, for up to hundreds of tokens. Weights are
// read from memory once, as stored, and decoded in registers. This is all of a block's work but the
// multiplying.
//
// Tile: 32 to 256 rows of weights by 8 to 256 tokens. A gated tile has half of its rows from each weight. The
// blocks of a cluster split K. Each sends its sums to the block that owns their columns of the output, which
// adds them in a fixed order.
//
// Warps: consumers of 16 or 32 rows each, in teams that take the steps in turn; then the producer.
// Barriers: a step's is full when its bytes have landed, and empty when its team's warps have arrived. There
// are more than there are stages, so that each belongs to one team, which sees its every phase. The sums take
// the stages' place once the whole cluster has left them, and `gathered` counts their bytes. Named barrier 1
// joins a block's consumers. Limits: operand rows aligned to 16 bytes; K > 0.
#pragma once

#include "backends/cuda/ptx/cache_policy.cuh"
#include "backends/cuda/ptx/cluster.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/sm90/linear/output.cuh"
#include "backends/cuda/sm90/linear/swapped_scales.cuh"
#include "backends/cuda/tile/pipeline.cuh"

namespace nb::gpu::linear {

// Shared memory is the header, each stage's weights, then each stage's input.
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
      header().gathered.init(1);
      header().gathered.arrive_expecting(layout.halves * splits() * tokens() * owned_quads() *
                                         sizeof(float4));
      ptx::publish_barriers();
    }
    __syncthreads();
  }

  __device__ QuadWeights<Rows> quad_weights(const Walk& walk) const {
    const bool up = is_up(walk.row);
    return {params.weight, up ? params.up_scales : params.weight.scales,
            first_column() + walk.row - (up ? layout.columns : 0)};
  }
  __device__ int first_token() const { return blockIdx.y * layout.tokens; }
  __device__ int consumer_warps() const { return layout.row_warps * layout.teams; }
  __device__ static Ring& ring() { return header().ring; }
  __device__ uint8_t* weights(uint32_t stage) const {
    return memory() + kSwappedHeader + stage * layout.weight_stage;
  }
  __device__ uint8_t* input(uint32_t stage) const {
    return weights(layout.stages) + stage * layout.input_stage;
  }

  __device__ void advance(Walk& walk) const {
    walk.step += layout.teams;
    walk.at.stage += layout.teams;
    if (walk.at.stage >= kSwappedStages) walk.at = {walk.at.stage - kSwappedStages, walk.at.lap ^ 1};
    walk.stage += layout.teams;
    if (walk.stage >= layout.stages) walk.stage -= layout.stages;
  }

  // By one thread.
  __device__ void produce() const {
    const int first = first_step(blockIdx.x);
    const int end = first_step(blockIdx.x + 1);
    // L2 is coherent, so weights may be drawn into it while the previous kernel still runs.
    ptx::prefetch_map(params.input_map);
    prefetch_scales(params.weight.scales);
    if (layout.halves == 2) prefetch_scales(params.up_scales);
#pragma unroll 1
    for (int step = first; step < min(first + layout.ahead, end); ++step) {
#pragma unroll 1
      for (int half = 0; half < layout.halves; ++half)
        ptx::tma_prefetch(params.weight_maps[half], step * layout.weight_step, first_column());
    }
    const uint64_t policy = ptx::evict_first();
    const auto copy = [&](int step, uint32_t stage, ptx::Barrier& full) {
      const int byte = step * layout.weight_step;
      full.arrive_expecting(layout.step_bytes);
      ptx::tma_load(weights(stage), params.weight_maps[0], byte, first_column(), full, policy);
      if (layout.halves == 2)
        ptx::tma_load(weights(stage) + layout.weight_stage / 2, params.weight_maps[1], byte, first_column(),
                      full, policy);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        ptx::tma_load(input(stage) + slab * Tokens * kSlabPitch, params.input_map,
                      {step * layout.map_step + slab * kSlabPitch, first_token()}, full);
      }
    };
    const int filled = min(layout.stages, end - first);
    ptx::wait_for_previous_grid();
#pragma unroll 1
    for (int stage = 0; stage < filled; ++stage) copy(first + stage, stage, ring().full[stage]);
    Cursor at;
    at.skip(filled);
    Cursor freed;
    Cursor buffer;
#pragma unroll 1
    for (int step = first + filled; step < end; ++step) {
      // Any sooner, and what the next kernel draws into L2 would be evicted before its use.
      if (step + 1 == end) ptx::release_next_grid();
      ring().empty[freed.stage].wait(freed.lap);
      copy(step, buffer.stage, ring().full[at.stage]);
      at.advance();
      freed.advance();
      buffer.advance(layout.stages);
    }
    ptx::release_next_grid();
  }

  // By all consumers. `multiply` takes the warp's Walk and its sums, which start at zero.
  template <class Multiply>
  __device__ __forceinline__ void consume(Multiply multiply) const {
    Sums sums;
    const Role first = role();
    const auto stage = static_cast<uint32_t>(first.team);
    const Walk walk{
        first.row, first_step(blockIdx.x) + first.team, first_step(blockIdx.x + 1), {stage}, stage};
    ptx::wait_for_previous_grid();
    multiply(walk, sums);
    const auto [team, row] = role();  // anew, to spare the main loop its registers
    add_teams(team, sums);
    const int half = is_up(row);
    const int quad = (row + lane_row<Rows>(0) - half * layout.columns) / 4;
    if (splits() == 1 && QuadWriter::is_plain(params.output, first_column() + layout.columns)) {
      if (team == 0) write_directly(quad, sums);
    } else {
      finish([&] { gather(team == 0, half * splits() + blockIdx.x, quad, sums); });
    }
  }

  const SwappedParams& params;
  const SwappedLayout& layout;

 private:
  static constexpr int kSlabs = Rows == kMmaWarpRows / 8 ? 1 : kWgmmaSlabs;

  struct Header {
    Ring ring;
    ptx::Barrier gathered;
  };

  struct Role {
    int team;
    int row;
  };

  __device__ Role role() const {
    const int warp = ptx::uniform(threadIdx.x / 32);
    return {warp / layout.row_warps, warp % layout.row_warps * 8 * Rows};
  }
  __device__ static uint8_t* memory() {
    extern __shared__ __align__(1024) uint8_t swapped_memory[];
    return swapped_memory;
  }
  __device__ static Header& header() { return *reinterpret_cast<Header*>(memory()); }
  __device__ int tokens() const { return min(layout.tokens, params.output.rows - first_token()); }
  __device__ int first_column() const { return blockIdx.z * layout.columns; }
  __device__ bool is_up(int warp_row) const { return warp_row + lane_row<Rows>(0) >= layout.columns; }
  __device__ int first_step(uint32_t split) const { return layout.steps * split / gridDim.x; }
  __device__ int owned_quads() const {
    return max(0, min(layout.share, layout.columns / 4 - static_cast<int>(blockIdx.x) * layout.share));
  }

  __device__ static int splits() { return gridDim.x; }
  __device__ void sync_consumers() const { ptx::barrier_sync(1, 32 * consumer_warps()); }

  // A part is the sums of one split of one half. An odd pitch keeps the tokens on different banks.
  __device__ float4* gathered(int part, int token) const {
    return reinterpret_cast<float4*>(memory() + kSwappedHeader) +
           (part * layout.tokens + token) * (layout.share | 1);
  }

  // The scales of a tile's rows are contiguous, and each block of the cluster takes a share of them.
  __device__ void prefetch_scales(const void* scales) const {
    const Codes& weight = params.weight;
    const int64_t pitch = weight.row_scales * (weight.format.scale == ScaleType::e8m0 ? 1 : 4);
    const auto address = [&](uint32_t split) {
      const int row = min(first_column() + static_cast<int>(layout.columns * split / gridDim.x), weight.rows);
      return reinterpret_cast<uintptr_t>(scales) + (row >> weight.row_shift) * pitch;
    };
    const uintptr_t first = (address(blockIdx.x) + 15) & ~uintptr_t{15};
    const uintptr_t end = address(blockIdx.x + 1) & ~uintptr_t{15};
    if (first < end) ptx::bulk_prefetch(reinterpret_cast<const void*>(first), end - first);
  }

  // Leaves the block's sums with its first team.
  __device__ __forceinline__ void add_teams(int team, Sums& sums) const {
    if (layout.teams == 1) return;
    const int threads = 32 * layout.row_warps;
    float4* place = gathered(0, 0) + threadIdx.x - team * threads;
    sync_consumers();
    if (team > 0) {
#pragma unroll
      for (int index = 0; index < Sums::kQuads; ++index)
        place[((team - 1) * Sums::kQuads + index) * threads] = sums.fragment(index);
    }
    sync_consumers();
    if (team > 0) return;
#pragma unroll 1
    for (int other = 1; other < layout.teams; ++other) {
#pragma unroll
      for (int index = 0; index < Sums::kQuads; ++index, place += threads) sums.add_fragment(index, *place);
    }
  }

  __device__ __forceinline__ void write_directly(int quad, Sums& sums) const {
    const QuadWriter writer(params.output, first_column() + 4 * quad);
#pragma unroll
    for (int index = 0; index < Sums::kQuads; ++index) {
      const int token = Sums::quad_token(index);
      const float factor = params.output.row_factors[first_token() + min(token, tokens() - 1)];
      const float4 values = sums.quad(index);
      if (token < tokens()) writer.write_plain(first_token() + token, factor, values);
    }
  }

  // Puts every part of the columns that this block owns into its shared memory.
  __device__ __forceinline__ void gather(bool sends, int part, uint32_t quad, Sums& sums) const {
    const uint32_t owner = quad / layout.share;
    const auto each_token = [&](auto put) {
      if (!sends) return;
#pragma unroll
      for (int index = 0; index < Sums::kQuads; ++index) {
        const int token = Sums::quad_token(index);
        const float4 values = sums.quad(index);
        if (token < tokens()) put(gathered(part, token) + (quad - owner * layout.share), values);
      }
    };
    if (splits() == 1) {
      sync_consumers();
      each_token([](float4* to, float4 values) { *to = values; });
      sync_consumers();
    } else {
      ptx::cluster_sync_relaxed();
      each_token(
          [&](float4* to, float4 values) { ptx::send_to_block(owner, to, values, header().gathered); });
      header().gathered.wait(0);
    }
  }

  // Adds the parts of one quad for tokens `stride` apart, of which the last few may not exist.
  template <int Count>
  __device__ __forceinline__ void add_parts(float4 (&sums)[Count], int half, int quad, int token,
                                            int stride) const {
    const float4* from[Count];
#pragma unroll
    for (int index = 0; index < Count; ++index) {
      from[index] = gathered(half * splits(), min(token + index * stride, tokens() - 1)) + quad;
      sums[index] = *from[index];
    }
    const int pitch = gathered(1, 0) - gathered(0, 0);
#pragma unroll(4 / Count)
    for (int offset = pitch; offset < splits() * pitch; offset += pitch) {
#pragma unroll
      for (int index = 0; index < Count; ++index) {
        const float4 term = from[index][offset];
        float4& sum = sums[index];
        sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
      }
    }
  }

  // A thread takes one quad of some tokens. The epilogue's first terms travel while the sums are gathered.
  template <class Gather>
  __device__ __forceinline__ void finish(Gather gather) const {
    const int quad = threadIdx.x % layout.share;
    const int stride = 32 * consumer_warps() / layout.share;
    int token = threadIdx.x / layout.share;
    const int end = quad < owned_quads() && token < stride ? tokens() : 0;
    const auto row_at = [&](int token) { return first_token() + min(token, tokens() - 1); };
    const int column = first_column() + 4 * (blockIdx.x * layout.share + quad);
    // Many tokens' sums leave no registers for the terms.
    if constexpr (Tokens > 32) gather();
    const QuadWriter writer(params.output, column);
    QuadWriter::Row row = writer.read(row_at(token));
    if constexpr (Tokens <= 32) gather();
    if (token + stride < end && QuadWriter::is_plain(params.output, column + 4)) {
#pragma unroll 1
      for (; token < end; token += 4 * stride) {
        float factors[4];
#pragma unroll
        for (int index = 0; index < 4; ++index)
          factors[index] = params.output.row_factors[row_at(token + index * stride)];
        float4 sums[4];
        add_parts(sums, 0, quad, token, stride);
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          if (token + index * stride < end)
            writer.write_plain(first_token() + token + index * stride, factors[index], sums[index]);
        }
      }
    }
#pragma unroll 1
    for (; token < end; token += stride) {
      const QuadWriter::Row present = row;
      if (token + stride < end) row = writer.read(row_at(token + stride));
      float4 sum[1];
      float4 up[1] = {};
      add_parts(sum, 0, quad, token, stride);
      if (layout.halves == 2) add_parts(up, 1, quad, token, stride);
      writer.write(present, sum[0], layout.halves == 2 ? std::optional(up[0]) : std::nullopt);
    }
  }
};

}  // namespace nb::gpu::linear
