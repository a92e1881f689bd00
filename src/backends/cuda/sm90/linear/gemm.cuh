// The Hopper product of input @ weight^T, and of input @ up^T if it is gated, into an `Output`.
//
// Tile: 64 or 128 rows by 64 to 256 columns, stepping 128 bytes along K. The tile, the cluster and the
// ring's length are parameters, so one kernel per kind of sum serves them all. A second has the broad tile,
// 128 by 320, which is never gated.
//
// Warps: a `Loader` fills the ring, and stages each tile's factors and bias. Two consumer warpgroups
// run a `Loop`, and a `Finisher` hands its sums to a `Storer`. As one team they take 64 rows each of every
// tile. As two teams they take whole tiles in turn, and one's epilogue hides behind the other's main loop.
//
// Barriers: a stage is full when its bytes have landed, and free when every warp that reads it, in the
// whole cluster, has arrived. The terms have one slot, with barriers of the same kinds. Named barriers 1 and
// 2 pass the turn between teams. Blocks are persistent, and wait for none outside their cluster.
//
// Limits: operand rows aligned to 16 bytes; K > 0. Output rows that do not start and end on 16 bytes go
// through partial sums.
#pragma once

#include "backends/cuda/ptx/cluster.cuh"
#include "backends/cuda/sm90/linear/epilogue.cuh"
#include "backends/cuda/sm90/linear/loader.cuh"

namespace nb::gpu::linear {

// A loop that adds a low-rank branch.
template <class Loop>
concept Branches = requires { &Loop::add_branch; };

template <class Loop>
__device__ inline void multiply(Sums& sums, Reader& reader, Storer& storer, Span span, int turn, bool tall) {
  const auto [width, steps] = span;
  if constexpr (Loop::kTakesTallTiles) {
    if (tall && width == 128) return Loop::template run<128, 2>(sums, reader, storer, steps, turn);
    if (tall) return Loop::template run<64, 2>(sums, reader, storer, steps, turn);
  }
  if (width == 256) return Loop::template run<256>(sums, reader, storer, steps, turn);
  if (width == 192) return Loop::template run<192>(sums, reader, storer, steps, turn);
  if (width == 128) return Loop::template run<128>(sums, reader, storer, steps, turn);
  Loop::template run<64>(sums, reader, storer, steps, turn);
}

template <class Loop>
__device__ inline void take_tile(Reader& reader, Storer& storer, int turn) {
  const Block& block = reader.block;
  const Span span = block.span(turn);
  if constexpr (Loop::kBroad) {
    Loop::run(reader, span.steps, turn, [&](Sums& sums, int width) {
      Finisher(reader, false, false).run(sums, storer, width, false, [] {});
    });
  } else {
    const bool tall =
        Loop::kTakesTallTiles && block.params.teams == 2 && block.params.schedule.rows == kMaxRows;
    reader.take_turn(turn, Branches<Loop> ? block.params.branch.steps : 0);
    Sums sums = {};
    multiply<Loop>(sums, reader, storer, span, turn, tall);
    const bool later = Loop::kSendsHeld && block.params.store_steps > 0 && block.has_turn(turn + 1);
    Finisher(reader, tall, block.params.output.gated).run(sums, storer, span.width, later, [&] {
      if constexpr (Branches<Loop>) Loop::add_branch(sums, reader, span.width, tall);
    });
  }
}

template <class Loop>
__device__ inline void consume(const Block& block, int warp) {
  const int teams = block.params.teams;
  Reader reader(block, warp);
  Storer storer(block, warp);
  ptx::follow_previous_grid();
  for (int turn = warp / 4 & (teams - 1); block.has_turn(turn); turn += teams)
    take_tile<Loop>(reader, storer, turn);
  Storer::acquire();
}

template <class Loop>
__global__ void __launch_bounds__(kGemmThreads, 1) gemm(const __grid_constant__ GemmParams params) {
  const Block block(params);
  const int warp = ptx::uniform(threadIdx.x / 32);
  const int cluster_size = params.schedule.cluster_size();
  if (threadIdx.x == 0) {
    const int team_warps = params.teams == 1 ? kConsumerWarps : kConsumerWarps / 2;
    Header& header = block.header();
    header.ring.init(team_warps * cluster_size);
    for (ptx::Barrier& staged : header.terms_staged) staged.init(Loader::kTermThreads);
    header.terms_used.init(team_warps);
    ptx::publish_barriers();
  }
  __syncthreads();
  if (cluster_size > 1) ptx::cluster_sync_relaxed();

  if (warp < 4) {
    ptx::lower_registers<40>();
    Loader::run<Loop::kBroad, Branches<Loop>>(block, warp);
  } else {
    ptx::raise_registers<232>();
    consume<Loop>(block, warp - 4);
  }
}

template <ptx::Mma Kind>
constexpr Gemms direct_gemms() noexcept {
  return {gemm<DirectLoop<Kind>>, gemm<BroadLoop<SharedFeed<Kind>>>};
}

}  // namespace nb::gpu::linear
