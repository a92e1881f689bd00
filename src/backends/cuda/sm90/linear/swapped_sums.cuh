// The general end of the product with swapped operands: from the warps' sums to the output.
//
// Each team leaves its sums in the stages' place, as a row for each token. The block adds its teams' parts,
// and the blocks of a cluster then take the tokens in turn, and read those from all the splits. Parts are
// added in a fixed order, and each total replaces the block's first part. A thread keeps to four columns of
// the output.
//
// With a token or two, the producer's warp does all this. It is idle during the last steps, and so has the
// epilogue's terms ready when the sums are.
//
// Named barrier 1 joins a block's consumers, and barrier 2 joins them with that warp.
#pragma once

#include "backends/cuda/ptx/cluster.cuh"
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm90/linear/output.cuh"
#include "backends/cuda/sm90/linear/swapped_rows.cuh"

namespace nb::gpu::linear {

// A block's tile of the output, and its free memory.
class SumsPlace {
 public:
  __device__ SumsPlace(const SwappedParams& params, void* memory, const SwappedPlace& place)
      : output_(params.output),
        layout_(params.layout),
        memory_(static_cast<float4*>(memory)),
        first_token_(place.first_token),
        tokens_(place.tokens),
        first_column_(place.first_column),
        first_weight_(place.first_weight) {}

 protected:
  __device__ void sync_consumers() const { ptx::barrier_sync(1, 32 * layout_.row_warps * layout_.teams); }

  const Output& output_;
  const SwappedLayout& layout_;
  float4* memory_;
  int first_token_;
  int tokens_;
  int first_column_;
  int first_weight_;
};

template <int Tokens, int Rows>
class TileSums : SumsPlace {
  using Sums = LaneSums<Tokens, Rows>;

 public:
  __device__ explicit TileSums(const SumsPlace& place) : SumsPlace(place) {}

  // By all consumers, each with its team and its warp's first row.
  __device__ __forceinline__ void leave(int team, int row, Sums& sums) const {
    sync_consumers();
    sums.store(reinterpret_cast<float*>(memory_ + team * Tokens * pitch()) + row, 4 * pitch());
    if (by_producer()) ptx::barrier_arrive(2, threads());
  }

  __device__ bool by_producer() const { return Tokens == 8 && layout_.producer_finishes; }

  // By all consumers after `leave`, or else by the producer's warp.
  __device__ __forceinline__ void finish() const {
    const int quads = layout_.columns / 4;
    const int thread = by_producer() ? threadIdx.x % 32 : threadIdx.x;
    const int quad = thread % quads;
    const Run own{thread < quads * layout_.token_stride ? thread / quads : tokens_, layout_.token_stride};
    const Run shared{static_cast<int>(blockIdx.x) + own.first * splits(), own.stride * splits()};
    // The epilogue's first terms travel while the parts are added.
    const QuadWriter writer(output_, first_column_ + 4 * quad, first_weight_);
    const QuadWriter::Row terms = writer.read(first_token_ + min(shared.first, tokens_ - 1));

    if (by_producer()) {
      ptx::barrier_sync(2, threads());
    } else if (layout_.teams > 1 || splits() == 1) {
      sync_consumers();
    }
    if (layout_.teams > 1)
      add(quad, own, layout_.teams, [&](int part, const float4* at) { return at[part * Tokens * pitch()]; });
    if (splits() > 1) {
      ptx::cluster_sync_shared();
      add(quad, shared, splits(), [](int part, const float4* at) { return *ptx::in_block(part, at); });
      ptx::cluster_arrive();
    }
    if (Tokens > 16 && QuadWriter::is_plain(output_, first_column_ + 4 * quad + 4)) {
      write_plain(writer, quad, shared);
    } else {
      write(writer, terms, quad, shared);
    }
    // The block's memory must last until the others have read it.
    if (splits() > 1) ptx::cluster_wait();
  }

 private:
  // A thread's tokens.
  struct Run {
    int first;
    int stride;
  };

  // A wgmma tile comes here only if it is not split.
  __device__ static int splits() { return Sums::kWgmma ? 1 : gridDim.x; }
  __device__ int threads() const { return 32 * (layout_.row_warps * layout_.teams + 1); }
  __device__ int pitch() const { return sum_pitch(layout_.columns * layout_.halves); }
  __device__ float4* at(int token, int quad) const { return memory_ + token * pitch() + quad; }

  // Past the last token, a batch repeats its first.
  __device__ int within(int first, int offset) const {
    return first + offset < tokens_ ? first + offset : first;
  }

  // With eight loads in flight.
  template <class Load>
  __device__ __forceinline__ void add(int quad, Run run, int parts, Load load) const {
    constexpr int kTokens = Tokens > 32 ? 2 : 1;
    constexpr int kParts = 8 / kTokens;
#pragma unroll 1
    for (int half = 0; half < layout_.halves; ++half, quad += layout_.columns / 4) {
#pragma unroll 1
      for (int token = run.first; token < tokens_; token += kTokens * run.stride) {
        float4* places[kTokens];
#pragma unroll
        for (int index = 0; index < kTokens; ++index)
          places[index] = at(within(token, index * run.stride), quad);
        float4 totals[kTokens] = {};
#pragma unroll 1
        for (int first = 0; first < parts; first += kParts) {
          float4 terms[kParts][kTokens];
#pragma unroll
          for (int index = 0; index < kParts * kTokens; ++index) {
            const int part = index / kTokens;
            if (first + part < parts)
              terms[part][index % kTokens] = load(first + part, places[index % kTokens]);
          }
#pragma unroll
          for (int index = 0; index < kParts * kTokens; ++index) {
            const int part = index / kTokens;
            if (first + part < parts) add_to(totals[index % kTokens], terms[part][index % kTokens]);
          }
        }
#pragma unroll
        for (int index = 0; index < kTokens; ++index) *places[index] = totals[index];
      }
    }
  }

  __device__ __forceinline__ void write_plain(const QuadWriter& writer, int quad, Run run) const {
    constexpr int kBatch = 4;
#pragma unroll 1
    for (int first = run.first; first < tokens_; first += kBatch * run.stride) {
      float factors[kBatch];
      float4 sums[kBatch];
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        const int token = within(first, index * run.stride);
        factors[index] = output_.row_factors[first_token_ + token];
        sums[index] = *at(token, quad);
      }
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        const int token = first + index * run.stride;
        if (token < tokens_) writer.write_plain(first_token_ + token, factors[index], sums[index]);
      }
    }
  }

  __device__ __forceinline__ void write(const QuadWriter& writer, QuadWriter::Row terms, int quad,
                                        Run run) const {
#pragma unroll 1
    for (int token = run.first; token < tokens_; token += run.stride) {
      const QuadWriter::Row present = terms;
      if (token + run.stride < tokens_) terms = writer.read(first_token_ + token + run.stride);
      const float4* sums = at(token, quad);
      writer.write(present, *sums,
                   layout_.halves == 2 ? std::optional(sums[layout_.columns / 4]) : std::nullopt);
    }
  }
};

}  // namespace nb::gpu::linear
