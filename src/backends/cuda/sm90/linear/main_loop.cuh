// The consumers' main loops: one that leaves the sums to the tensor cores, and one that moves each
// step's sum into f32 registers under a scale policy.
#pragma once

#include "backends/cuda/ptx/wgmma.cuh"
#include "backends/cuda/sm90/linear/store.cuh"

namespace nb::gpu::linear {

constexpr int kWgmmaBytes = 32;

// A consumer warp's side of the ring.
class Reader {
 public:
  __device__ Reader(const Block& block, int warp)
      : block(block),
        warp(warp),
        first_row(block.params.teams == 1 ? warp / 4 * kGroupRows : 0),
        input_(describe(block.input({}) + first_row * kStepBytes)),
        weight_(describe(block.weight({}))) {}

  // The first of this thread's rows, from the top of the tile.
  __device__ int thread_row() const { return first_row + warp % 4 * kWarpRows + fresh_lane() / 4; }

  __device__ void wait() const { block.header().ring.wait(at); }
  __device__ ptx::Descriptor input() const { return input_ + at.stage * block.params.stage_bytes; }
  __device__ ptx::Descriptor weight() const { return weight_ + at.stage * block.params.stage_bytes; }
  __device__ void release(Cursor stage) const {
    const int lane = threadIdx.x % 32;
    if (lane < block.params.schedule.cluster_size()) block.header().ring.release_in_block(stage, lane);
  }

  // Teams enter their main loops strictly in turn. That keeps one on the tensor cores while the other
  // stores, and keeps a team from waiting on a stage that is more than a lap away.
  __device__ void take_turn(int turn, int branch_steps) {
    if (block.params.teams == 1 || turn == 0) return;
    at.skip(block.span(turn - 1).steps + branch_steps, block.params.stages);
    ptx::barrier_sync(1 + turn % 2, 2 * kWarpgroup);
  }
  __device__ void pass_turn(int turn) const {
    if (block.params.teams == 2 && block.has_turn(turn + 1)) {
      ptx::barrier_arrive(1 + (turn + 1) % 2, 2 * kWarpgroup);
    }
  }

  // Waits for a round's terms, and gives the factors of this thread's two rows in a group of 64. The epilogue
  // has a round for each tile, or for each part of a broad one.
  __device__ float2 row_factors(int round, int group) const {
    block.header().terms_staged[round % 2].wait(round / 2 % 2);
    const float* rows = block.header().terms.rows + group * kGroupRows + thread_row();
    return {rows[0], rows[8]};
  }

  const Block& block;
  const int warp;
  const int first_row;  // the warpgroup's
  Cursor at;

 private:
  __device__ static ptx::Descriptor describe(const uint8_t* rows) {
    return ptx::Descriptor::of<kStepBytes>(ptx::shared_address(rows));
  }

  const ptx::Descriptor input_;  // of the first stage
  const ptx::Descriptor weight_;
};

// A loop ends by multiplying its own registers by the rows' factors into the common `sums`. If shapes
// shared the registers that wgmma writes, ptxas would serialise it.
template <int Count, class Own>
__device__ inline void scale_rows(Sums& sums, int first_chunk, float2 factors, Own own) {
#pragma unroll
  for (int index = 0; index < Count; ++index) {
    sums[first_chunk + index / kValues][index % kValues] =
        static_cast<float>(own(index)) * (index & 2 ? factors.y : factors.x);
  }
}

// A feed issues one step of a product whose sums stay with the tensor cores. `multiply` takes 32 bytes of
// both operands, and whether to add. Each step but the first releases the `previous` stage, and is still in
// flight on return.
//
// This one leaves both operands in shared memory.
template <ptx::Mma Kind>
struct SharedFeed {
  static constexpr ptx::Mma kKind = Kind;

  __device__ SharedFeed(const Reader& /*reader*/, int /*turn*/) {}

  template <class Multiply>
  __device__ void issue(Reader& reader, bool add, Multiply multiply) {
    const ptx::Descriptor input = reader.input();
    const ptx::Descriptor weight = reader.weight();
    reader.wait();
    ptx::wgmma_fence();
#pragma unroll
    for (int byte = 0; byte < kStepBytes; byte += kWgmmaBytes)
      multiply(input + byte, weight + byte, add || byte > 0);
    ptx::wgmma_commit();
    if (add) {
      ptx::wgmma_wait<1>();
      reader.release(previous);
    }
    previous = reader.at;
    reader.block.advance(reader.at);
  }

  Cursor previous;
};

// Leaves the sums to the tensor cores. A tall tile gives its warpgroup two groups of 64 rows, with their sums
// in the two halves of the registers. The previous tile's results are sent between its steps.
template <ptx::Mma Kind>
struct DirectLoop {
  static constexpr bool kTakesTallTiles = true;
  static constexpr bool kSendsHeld = true;
  static constexpr bool kBroad = false;

  template <int Width, int Groups = 1>
  __device__ static void run(Sums& sums, Reader& reader, Storer& storer, int steps, int turn) {
    ptx::Accumulator<Kind> own[Groups][Width / 2];
    const auto multiply = [&](ptx::Descriptor input, ptx::Descriptor weight, bool add) {
#pragma unroll
      for (int group = 0; group < Groups; ++group)
        ptx::wgmma<Kind>(own[group], input + group * kGroupRows * kStepBytes, weight, add);
    };
    SharedFeed<Kind> feed(reader, turn);
    feed.issue(reader, false, multiply);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      // The other team needs about a step to get going.
      if (Groups == 2 && step == steps - 1) reader.pass_turn(turn);
      feed.issue(reader, true, multiply);
      if constexpr (Groups == 1) storer.after_step(step);
    }
    if (Groups == 1 || steps == 1) reader.pass_turn(turn);
    const float2 factors[2] = {reader.row_factors(turn, 0), reader.row_factors(turn, Groups - 1)};
    ptx::wgmma_wait<0>();
    reader.release(feed.previous);
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      ptx::pin(own[group]);
      scale_rows<Width / 2>(sums, 2 * group, factors[group], [&](int index) { return own[group][index]; });
    }
  }
};

// The same for a broad tile, as two products side by side. Its sums take the registers that would hold the
// previous tile's results.
template <class Feed>
struct BroadLoop {
  static constexpr bool kBroad = true;
  static constexpr int kHalf = kBroadWidth / 2;

  // `finish` takes the sums of each part, and its width.
  template <class Finish>
  __device__ static void run(Reader& reader, int steps, int turn, Finish finish) {
    ptx::Accumulator<Feed::kKind> own[2][kHalf / 2];
    const auto multiply = [&](auto input, ptx::Descriptor weight, bool add) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        ptx::wgmma<Feed::kKind>(own[half], input, weight + half * kHalf * kStepBytes, add);
    };
    Feed feed(reader, turn);
    feed.issue(reader, false, multiply);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) feed.issue(reader, true, multiply);
    ptx::wgmma_wait<0>();
    reader.release(feed.previous);
    ptx::pin(own[0]);
    ptx::pin(own[1]);
    hand_over<0>(own, reader, turn, finish);
    hand_over<1>(own, reader, turn, finish);
  }

 private:
  template <int Index, class Own, class Finish>
  __device__ static void hand_over(const Own& own, const Reader& reader, int turn, Finish finish) {
    constexpr Part kPart = broad_part(Index);
    const float2 factors = reader.row_factors(2 * turn + Index, 0);
    Sums sums = {};
    scale_rows<kPart.width / 2>(sums, 0, factors, [&](int index) {
      const int from = kPart.column / 2 + index;
      return own[from / (kHalf / 2)][from % (kHalf / 2)];
    });
    finish(sums, kPart.width);
  }
};

// A scale policy gives the factor of a step's sum, for each of a thread's two rows and each chunk.
// Each step is prepared, then selected, ahead of its factors' use.
template <int Chunks>
struct Unscaled {
  __device__ Unscaled(const Reader& /*reader*/, const Tile& /*tile*/) {}
  __device__ void prepare(int /*step*/) {}
  __device__ void select(int /*step*/) {}
  __device__ static float factor(int /*row*/, int /*chunk*/) { return 1.0F; }
};

// f32 scales per step, for each row of the input and each 128 rows of the weight. Their rows are too
// short for the TMA unit, so the lanes of a quad load four steps' between them, three steps ahead.
// Quad q takes the weight's for chunk q.
template <int Chunks>
class BlockScaled {
 public:
  __device__ BlockScaled(const Reader& reader, const Tile& tile) : last_step_(tile.steps - 1) {
    const GemmParams& params = reader.block.params;
    const auto start = [&](const float* scales, int row) {
      return scales + (row * params.schedule.steps + tile.first_step);
    };
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      from_[row] = start(static_cast<const float*>(params.input_scales),
                         min(tile.row + reader.thread_row() + 8 * row, params.output.rows - 1));
    }
    const WeightRow source = weight_row(tile.column + threadIdx.x / 4 % 4 * kChunk, params.gated);
    from_[2] = start(source.up ? params.up_scales : params.weight_scales,
                     (tile.first_weight + min(source.row, params.weight_rows - 1)) / 128);
    fetch(0);
  }

  // No instruction may name a register that is being loaded, or it would wait. So the loads have a step of
  // their own, and the two steps after it branch past all this.
  __device__ void prepare(int step) {
    if (step & 2) return;
#pragma unroll
    for (int index = 0; index < 3; ++index) held_[index] = step & 1 ? held_[index] : ahead_[index];
    ptx::pin(held_);
    if (step & 1) fetch(step + 3);
  }
  __device__ void select(int step) {
#pragma unroll
    for (int row = 0; row < 2; ++row) rows_[row] = __shfl_sync(~0U, held_[row], step, 4);
#pragma unroll
    for (int chunk = 0; chunk < Chunks; ++chunk)
      chunks_[chunk] = __shfl_sync(~0U, held_[2], 4 * chunk + (step & 3));
  }
  __device__ float factor(int row, int chunk) const { return rows_[row] * chunks_[chunk]; }

 private:
  __device__ void fetch(int step) {
    const int own = min(step + static_cast<int>(threadIdx.x % 4), last_step_);
#pragma unroll
    for (int index = 0; index < 3; ++index) ahead_[index] = __ldcg(from_[index] + own);
  }

  int last_step_;
  const float* from_[3];
  float ahead_[3];
  float held_[3] = {};
  float rows_[2] = {};
  float chunks_[Chunks] = {};
};

// FP8 tensor cores add in about 14 bits, so each step starts from zero. One warpgroup's additions
// hide behind the other's products, but only just: whatever else a step needs is done while the
// warpgroup's own products run. The widest tile goes in halves, for want of registers.
template <template <int> class Scales>
struct PromotingLoop {
  static constexpr bool kTakesTallTiles = false;
  static constexpr bool kSendsHeld = false;
  static constexpr bool kBroad = false;

  template <int Width>
  __device__ static void run(Sums& sums, Reader& reader, Storer& /*storer*/, int steps, int turn) {
    constexpr int kSpan = Width == kMaxWidth ? Width / 2 : Width;
    Scales<Width / kChunk> scales(reader, reader.block.tile(turn));
    float partial[kSpan / 2];
    float own[Width / 2] = {};
    ptx::Descriptor input = reader.input();
    ptx::Descriptor weight = reader.weight();
    reader.wait();
#pragma unroll 1
    for (int next = 1; next <= steps; ++next) {
      const Cursor stage = reader.at;
#pragma unroll
      for (int column = 0; column < Width; column += kSpan) {
        const bool last = column + kSpan == Width;
        ptx::pin(partial);
        ptx::wgmma_fence();
#pragma unroll
        for (int byte = 0; byte < kStepBytes; byte += kWgmmaBytes) {
          ptx::wgmma<ptx::Mma::e4m3>(partial, input + byte, weight + (column * kStepBytes + byte), byte > 0);
        }
        ptx::wgmma_commit();
        if (column == 0 && next == 1) {
          scales.prepare(0);
          scales.select(0);
        }
        if (column == 0) scales.prepare(next);
        const Scales<Width / kChunk> current = scales;
        if (last) {
          reader.block.advance(reader.at);
          input = reader.input();
          weight = reader.weight();
          scales.select(next);
          if (next < steps) reader.wait();
        }
        ptx::wgmma_wait<0>();
        ptx::pin(partial);
        if (last) reader.release(stage);
#pragma unroll
        for (int index = 0; index < kSpan / 2; ++index) {
          own[column / 2 + index] +=
              partial[index] * current.factor(index / 2 % 2, (column + 2 * index) / kChunk);
        }
      }
    }
    reader.pass_turn(turn);
    scale_rows<Width / 2>(sums, 0, reader.row_factors(turn, 0), [&](int index) { return own[index]; });
  }
};

}  // namespace nb::gpu::linear
