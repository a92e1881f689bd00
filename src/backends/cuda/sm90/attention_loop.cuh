// The main loop that every attention recipe runs on Hopper: O = softmax(Q K^T) V, by blocks of keys.
//
// A persistent block takes tiles of 64 queries per consumer warpgroup. In the producer warpgroup,
// warp 0 streams K and V through rings, and warp 1 + c serves consumer c: it loads Q into one of
// two buffers, and stores the O that the consumer later leaves in the same buffer.
//
// A consumer's step issues S = Q K^T for one block of keys and O += P V for the block before, then
// turns S into P while the second product runs. Where the products are the limit, consumers take
// turns to issue, by named barriers, so that one's softmax overlaps another's products. Steps run on across
// tiles: a tile's first S is issued with the previous tile's last P V. A block's first step has no P V and
// its last has no S; they issue it anyway and drop the result, since ptxas serialises wgmma under a branch.
//
// Dense, packed, paged and block-sparse keys differ only in how tiles are found (attention_deal.hpp) and
// blocks are loaded. `Math` holds a recipe's numerics: see attention_exact.cuh and attention_8bit.cuh.
#pragma once

#include <climits>
#include <type_traits>

#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/ptx/wgmma.cuh"
#include "backends/cuda/tile/element.cuh"
#include "backends/cuda/tile/pipeline.cuh"
#include "backends/cuda/tile/softmax.cuh"
#include "backends/cuda/tile/swizzle.hpp"
#include "core/attention_views.hpp"

namespace nb::gpu::sm90 {

// What a block mask's sizes must be multiples of.
constexpr int kMaskBlock = 128;

struct AttentionShape {
  int dim;        // 64, 128 or 256; smaller heads are padded with zeros
  int consumers;  // warpgroups
  int keys;       // per block
  int stages;
  bool take_turns = true;
  // Whether it starts without waiting for the previous grid. It still ends after that one. Neighbouring SMs
  // share a cache of instructions, so its code is kept short: it takes only dense keys, and one tile a head.
  bool beside = false;
  int blocks_per_sm = 1;

  constexpr int tile_queries() const { return 64 * consumers; }
  constexpr bool takes_block_masks() const { return tile_queries() == kMaskBlock && keys == kMaskBlock; }
  constexpr int threads() const { return 128 * (consumers + 1); }
};

// 16-bit tiles are stored as panels of 64 channels, which is one 128-byte swizzled row.
constexpr int kPanelChannels = 64;
constexpr int kQueryPanelBytes = 64 * 128;

// Whether a mask only pads is known on the device alone. So such a call launches two kernels,
// and the one that does not fit returns at once.
enum class Gate : uint8_t { open, if_holes, unless_holes };

struct LoopParams {
  CUtensorMap query;
  CUtensorMap out;
  CUtensorMap part_out;  // a shared round's slots, as heads
  CUtensorMap out_row;   // for packed texts: `out`, a row at a time
  tile::AttentionSchedule schedule;
  uint32_t group;  // query heads per KV head
  const float* sinks;
  float* lse;
  tile::SplitLse* part_lse;
  float* energies;  // if not null, gets each output row's squared norm, laid out as the LSE is
  Gate gate;
  BlockBits blocks;
  // For a launch beside another, or null: [batch, KV head], the keys from which on no block is read.
  const int* key_limits;

  __device__ int64_t row_index(const tile::QueryTile& tile, int query) const {
    return (int64_t{tile.batch} * schedule.heads + tile.head) * schedule.queries + query;
  }
};

// By a whole block.
__device__ inline bool gate_is_open(Gate gate, const tile::AttentionSchedule& schedule) {
  if (gate == Gate::open) return true;
  bool holes = false;
  for (unsigned batch = threadIdx.x; batch < schedule.batch; batch += blockDim.x)
    holes |= schedule.paddings[batch].holes;
  return (__syncthreads_or(holes) != 0) == (gate == Gate::if_holes);
}

// Where a consumer thread stands.
struct Seat {
  int consumer;
  int row;     // the thread's first, in the tile
  int column;  // the thread's first, in a block
};

// One step's keys.
struct KeyBlock {
  const tile::QueryTile& tile;
  int first;
  tile::KeySpan clear;  // the keys that all of the warp's queries see
};

template <class Score, int Count>
__device__ inline void hide_scores(Score (&scores)[Count], Score hidden, const LoopParams& loop,
                                   const Seat& seat, const KeyBlock& block) {
  if (block.first >= block.clear.begin && block.first + 2 * Count <= block.clear.end) [[likely]]
    return;
  tile::hide_scores(scores, hidden, loop.schedule, block.tile, block.tile.first_query + seat.row, block.first,
                    seat.column, block.clear);
}

// The address that a lane gives ldmatrix or stmatrix for its warp's rows of 16 channels of Q or O.
__device__ inline uint32_t fragment_address(uint32_t buffer, int chunk) {
  const uint32_t row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16;
  return buffer + chunk / 4 * kQueryPanelBytes +
         (tile::swizzled<128>(row, threadIdx.x & 16) ^ chunk % 4 * 32);
}

// Leaves a warp's finished rows in a buffer of Q, as far as they are whole runs of 16 channels.
template <class T, bool Saturates = false, int Count>
__device__ inline void store_rows(const float (&sums)[Count], const tile::RowTotal (&rows)[2],
                                  uint32_t buffer) {
  const auto pair = [&](int i) {
    const float multiplier = rows[tile::fragment_row(i)].multiplier;
    return tile::pack2<T, Saturates>(sums[i] * multiplier, sums[i + 1] * multiplier);
  };
#pragma unroll
  for (int i = 0; i + 8 <= Count; i += 8) {
    ptx::store_matrices(fragment_address(buffer, i / 8), {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
  }
}

template <class Math>
class AttentionLoop {
  static constexpr AttentionShape kShape = Math::kShape;
  static constexpr int kPanels = kShape.dim / kPanelChannels;
  static constexpr int kQueryBytes = kPanels * kQueryPanelBytes;
  using Cursor = tile::Cursor<kShape.stages>;
  using Ring = tile::Pipeline<kShape.stages>;
  // Whether a step's K and V share a stage, which saves barriers, and needs a deeper ring.
  static constexpr bool kOneRing = Math::kOneRing;
  static constexpr bool kSharesRegisters = kShape.consumers * kShape.blocks_per_sm > 1;
  static constexpr unsigned kClaims = 16;  // more than the rounds by which one warp can lead another

 public:
  struct Params {
    LoopParams loop;
    typename Math::Params math;
  };

  struct Shared {
    alignas(1024) std::byte queries[kShape.consumers][2][kQueryBytes];
    typename Math::Shared math;
    Ring keys;
    Ring values;
    tile::QueryTile tiles[kShape.consumers][2];  // those in `queries`
    tile::QueryTile coming[kShape.consumers];    // the next to be loaded
    ptx::Barrier query_loaded[kShape.consumers][2];
    ptx::Barrier out_written[kShape.consumers][2];
    // Where tiles are dealt, `rounds` is the largest int until a claim fails, and `decided` counts claims.
    volatile int rounds;
    volatile int decided;
    volatile int claims[kClaims];
  };

  __device__ AttentionLoop(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  __device__ __forceinline__ void run() {
    const int warp = ptx::uniform(static_cast<int>(threadIdx.x / 32));
    if (threadIdx.x == 0) init_barriers();
    if constexpr (requires { Math::prepare(shared_.math); }) Math::prepare(shared_.math);
    const bool counts_early = schedule().chosen == nullptr && !dealt();
    if (counts_early) count_rounds();
    if constexpr (!kShape.beside) ptx::wait_for_previous_grid();
    ptx::release_next_grid();
    if (!counts_early) count_rounds();
    if (!gate_is_open(params_.loop.gate, schedule()) || ptx::uniform(shared_.rounds) == 0) return;
    if (warp < 4) {
      if constexpr (kSharesRegisters) ptx::lower_registers<kShape.consumers == 3 ? 32 : 40>();
      if (warp <= kShape.consumers && ptx::elect_one()) {
        if (warp == 0) {
          stream_keys_and_values();
          if constexpr (kShape.beside) ptx::wait_for_previous_grid();
        } else {
          serve(warp - 1);
        }
      }
    } else {
      if constexpr (kSharesRegisters)
        ptx::raise_registers<kShape.consumers == 3 ? 160 : 200 + 16 * kShape.consumers>();
      consume(warp / 4 - 1);
    }
  }

 private:
  __device__ void init_barriers() {
    shared_.keys.init(4 * kShape.consumers);
    shared_.values.init(4 * kShape.consumers);
    for (int consumer = 0; consumer < kShape.consumers; ++consumer) {
      for (int buffer = 0; buffer < 2; ++buffer) {
        shared_.query_loaded[consumer][buffer].init(1);
        shared_.out_written[consumer][buffer].init(4);
      }
    }
    ptx::publish_barriers();
  }

  // By the whole block, which it also brings to a barrier.
  __device__ void count_rounds() {
    if (threadIdx.x == 32 && dealt()) {
      shared_.rounds = INT_MAX;
      for (int round = 0; round < tile::Dealt::kFixedRounds; ++round)
        decide(round, tile::AttentionSchedule::index(round, blockIdx.x, gridDim.x));
    } else if (threadIdx.x == 32) {
      shared_.rounds = schedule().rounds(blockIdx.x, gridDim.x);
      shared_.decided = INT_MAX;
    }
    __syncthreads();
  }

  __device__ bool dealt() const { return !kShape.beside && schedule().dealt.tiles != nullptr; }

  // By one thread, for each round in turn.
  __device__ void decide(int round, int index) {
    if (round >= shared_.rounds) return;
    const bool exists = index < schedule().dealt.counts->tiles;
    shared_.claims[round % kClaims] = index;
    if (!exists) shared_.rounds = round;
    __threadfence_block();
    shared_.decided = exists ? round + 1 : INT_MAX;
  }

  __device__ static int first_row(int consumer) { return 64 * consumer; }
  __device__ const tile::AttentionSchedule& schedule() const { return params_.loop.schedule; }
  __device__ bool has_tile(int round) const {
    while (shared_.decided <= round) {
    }
    return round < shared_.rounds;
  }
  __device__ tile::QueryTile tile_at(int round) const {
    if (dealt()) return schedule().dealt.tiles[shared_.claims[round % kClaims]];
    if constexpr (kShape.beside) return head_at(round);
    return schedule().template work<kShape.tile_queries(), kShape.keys, Math::kOrigin>(round, blockIdx.x,
                                                                                       gridDim.x);
  }
  __device__ tile::QueryTile head_at(int round) const {
    const int head = tile::AttentionSchedule::index(round, blockIdx.x, gridDim.x);
    tile::QueryTile tile = schedule().with_keys(schedule().queries_from(head, 0), kShape.tile_queries(),
                                                kShape.keys, Math::kOrigin);
    if (const int* limits = params_.loop.key_limits)
      tile.blocks =
          std::clamp((limits[head / params_.loop.group] - tile.first_key) / kShape.keys, 1, tile.blocks);
    return tile;
  }

  // In the order of use: a step needs one block's K and the V of the block before.
  __device__ __forceinline__ void stream_keys_and_values() {
    Cursor at;
    Cursor value_at;
    int3 behind{};  // key, KV head, batch
    bool started = false;
    const auto load_values = [&](Ring& ring, Cursor place) {
      Math::load_values(params_.math, shared_.math, place.stage, behind,
                        ring.acquire(place, Math::kValueBytes));
    };
    for (int round = 0; has_tile(round); ++round) {
      const tile::QueryTile tile = tile_at(round);
      int3 block{tile.first_read, static_cast<int>(tile.head / params_.loop.group), tile.key_batch};
      const int end_key = tile.first_key + tile.blocks * kShape.keys;
      const BlockBits& bits = params_.loop.blocks;
      const uint32_t* listed = nullptr;
      if (kShape.takes_block_masks() && bits.words != nullptr)
        listed = bits.row(bits.row_number(tile.batch, tile.head, tile.first_query));
#pragma unroll 1
      for (int left = tile.blocks; left > 0; --left) {
        const bool both = kOneRing && started;
        ptx::Barrier& full = shared_.keys.acquire(at, Math::kKeyBytes + (both ? Math::kValueBytes : 0));
        Math::load_keys(params_.math, shared_.math, at.stage, block, full);
        if (both) Math::load_values(params_.math, shared_.math, at.stage, behind, full);
        if (!kOneRing && started) load_values(shared_.values, value_at);
        value_at = at;
        at.advance();
        started = true;
        behind = block;
        block.x = listed == nullptr
                      ? end_key - (left - 1) * kShape.keys
                      : bits.next(listed, tile::divide(block.x + kShape.keys, kShape.keys)) * kShape.keys;
      }
    }
    if (started) load_values(kOneRing ? shared_.keys : shared_.values, kOneRing ? at : value_at);
  }

  __device__ __forceinline__ void serve(int consumer) {
    constexpr int kLongTile = 8;
    constexpr unsigned kNapNanoseconds = 400;
    tile::QueryTile& coming = shared_.coming[consumer];
    const auto for_panels = [&](auto use) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int32_t at[] = {panel * kPanelChannels, coming.first_query + first_row(consumer), coming.head,
                              coming.batch};
        use(panel, at);
      }
    };
#pragma unroll 1
    for (int round = -2; round < 0 || has_tile(round); ++round) {
      std::byte* buffer = shared_.queries[consumer][round & 1];
      tile::QueryTile& tile = shared_.tiles[consumer][round & 1];
      ptx::Barrier& written = shared_.out_written[consumer][round & 1];
      // A late claim evens out the work. But this tile ends only with the next one's first step, and if that
      // one is short, the keys and queries of the claimed tile are needed soon after.
      const bool late = round >= 0 && shared_.tiles[consumer][~round & 1].blocks >= kLongTile;
      const auto await_output = [&] {
        if (tile.blocks < kLongTile) return written.wait(round >> 1 & 1);
        written.wait_asleep(round >> 1 & 1, kNapNanoseconds);
      };
      if (late) await_output();
      if (round >= 0 && consumer == 0 && dealt())
        decide(round + 2, atomicAdd(&schedule().dealt.counts->claimed, 1));
      const bool more = has_tile(round + 2);
      if (more) coming = tile_at(round + 2);
      if (round >= 0) {
        if (more)
          for_panels([&](int /*panel*/, const auto& at) { ptx::tma_prefetch(params_.loop.query, at); });
        await_output();
        store(tile, first_row(consumer), buffer);
        ptx::commit_stores();
        ptx::wait_for_store_reads();
      }
      if (!more) continue;
      tile = coming;
      ptx::Barrier& loaded = shared_.query_loaded[consumer][round & 1];
      loaded.arrive_expecting(kQueryBytes);
      for_panels([&](int panel, const auto& at) {
        ptx::tma_load(buffer + panel * kQueryPanelBytes, params_.loop.query, at, loaded);
      });
    }
  }

  __device__ __forceinline__ void store(const tile::QueryTile& tile, int row, const std::byte* buffer) {
    const LoopParams& loop = params_.loop;
    const bool whole = tile.slot < 0;
    // The TMA unit stops at the tensor's end, but not where the next text starts.
    const int rows = tile.end_query - tile.first_query - row;
    const bool by_rows = rows < 64 && tile.end_query < schedule().queries;
    const CUtensorMap& map = by_rows ? loop.out_row : (whole ? loop.out : loop.part_out);
#pragma unroll 1
    for (int at = 0; at < (by_rows ? rows : 1); ++at) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::tma_store(map,
                       {panel * kPanelChannels, (whole ? tile.first_query : 0) + row + at,
                        whole ? tile.head : tile.slot, whole ? tile.batch : 0},
                       buffer + panel * kQueryPanelBytes + at * 128);
      }
    }
  }

  __device__ static void release(Ring& ring, Cursor at) {
    if (threadIdx.x % 32 == 0) ring.release(at);
  }

  __device__ static void await_turn(int consumer) {
    if constexpr (kShape.take_turns) ptx::barrier_sync(1 + consumer, 256);
  }
  __device__ static void pass_turn(int consumer) {
    if constexpr (kShape.take_turns)
      ptx::barrier_arrive(consumer + 1 == kShape.consumers ? 1 : 2 + consumer, 256);
  }

  __device__ __forceinline__ void consume(int consumer) {
    const int lane = static_cast<int>(threadIdx.x % 32);
    const Seat seat{consumer, first_row(consumer) + static_cast<int>(threadIdx.x / 32 % 4 * 16) + lane / 4,
                    2 * (lane % 4)};
    Math math(params_.loop, params_.math, shared_.math, seat);
    Cursor at;
    Cursor behind;

    const auto issue = [&](bool scores) {
      await_turn(consumer);
      ptx::wgmma_fence();
      math.issue_scores(at.stage);
      ptx::wgmma_commit();
      math.issue_values(kOneRing ? at.stage : behind.stage);
      ptx::wgmma_commit();
      pass_turn(consumer);
      if (scores) math.read_scales(at.stage);
      if constexpr (kOneRing) {  // the warp would be idle here anyway
        Cursor next = at;
        next.advance();
        if (scores) shared_.keys.wait(next);
      }
      ptx::wgmma_wait<1>();
      math.hold_scores();
      if (!kOneRing && scores) release(shared_.keys, at);
    };
    const auto settle = [&](bool scores, bool values) {
      // The next step needs this. Here its loop also stops ptxas from hoisting the wait below over
      // the exponentials above.
      if (!kOneRing && scores) shared_.values.wait(at);
      ptx::wgmma_wait<0>();
      math.hold_sums();
      if constexpr (kOneRing) {
        __syncwarp();  // one lane frees the stage, and all have read its scales
        release(shared_.keys, at);
      } else if (values) {
        release(shared_.values, behind);
      }
      behind = at;
      at.advance();
    };

    if (consumer + 1 == kShape.consumers) pass_turn(consumer);
#pragma unroll 1
    for (int round = 0;; ++round) {
      const bool more = ptx::uniform(has_tile(round));
      const typename Math::Totals totals = math.totals();
      KeyBlock block{shared_.tiles[consumer][round & 1]};
      int end_key = 0;
      if (more) {
        shared_.query_loaded[consumer][round & 1].wait(round >> 1 & 1);
        const tile::QueryTile& tile = block.tile;
        const int query = tile.first_query + seat.row;  // in lane 0, the warp's first
        block.first = ptx::uniform(tile.first_key);
        block.clear = {ptx::uniform(schedule().visible(tile, query + 15).begin),
                       ptx::uniform(schedule().visible(tile, query).end)};
        end_key = ptx::uniform(tile.first_key + tile.blocks * kShape.keys);
        math.take_queries(tile, ptx::shared_address(shared_.queries[consumer][round & 1]));
        shared_.keys.wait(at);
      }
      issue(more);
      if (more) math.template weigh<true>(block);
      settle(more, round > 0);
      math.settle_weights();
      if (round > 0) write_out(math, totals, seat, (round - 1) & 1);
      if (!more) return;
      math.start_sums();

#pragma unroll 1
      while ((block.first += kShape.keys) < end_key) {
        if constexpr (!kOneRing) shared_.keys.wait(at);
        issue(true);
        math.template weigh<false>(block);
        settle(true, true);
        math.settle_weights_and_sums();
      }
    }
  }

  __device__ __forceinline__ void write_out(Math& math, const typename Math::Totals& totals, const Seat& seat,
                                            int buffer) {
    const tile::QueryTile tile = shared_.tiles[seat.consumer][buffer];
    const uint32_t address = ptx::shared_address(shared_.queries[seat.consumer][buffer]);
    tile::RowTotal rows[2];
    math.finish(totals, tile, rows, address);
    ptx::fence_async_shared();
    __syncwarp();
    if (threadIdx.x % 32 == 0) shared_.out_written[seat.consumer][buffer].arrive();
    if (seat.column != 0) return;
    if (tile.slot >= 0) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        params_.loop.part_lse[tile.slot * kShape.tile_queries() + seat.row + 8 * row] = rows[row].lse;
      return;
    }
    if (params_.loop.lse == nullptr) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = tile.first_query + seat.row + 8 * row;
      if (query < tile.end_query)
        params_.loop.lse[params_.loop.row_index(tile, query)] = rows[row].lse.joined();
    }
  }

  const Params& params_;
  Shared& shared_;
};

template <class Math>
__global__ void __launch_bounds__(Math::kShape.threads(), Math::kShape.blocks_per_sm)
    attention_kernel(const __grid_constant__ typename AttentionLoop<Math>::Params params) {
  extern __shared__ __align__(1024) std::byte memory[];
  // Hidden behind a shuffle, or ptxas reads the block's window from a slow register at every step.
  void* shared = __cvta_shared_to_generic(ptx::uniform(static_cast<int>(ptx::shared_address(memory))));
  __builtin_assume(__isShared(shared));
  AttentionLoop<Math>(params, *static_cast<typename AttentionLoop<Math>::Shared*>(shared)).run();
}

}  // namespace nb::gpu::sm90
