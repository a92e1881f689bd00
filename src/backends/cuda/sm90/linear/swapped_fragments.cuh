// The short ends of the product with swapped operands, which keep a wgmma tile's sums in its fragments. This
// code runs once, at about 3 ns an instruction, so their number counts for more than the bytes that they
// move.
//
// The teams' sums are added in the first team's registers. A tile that is not split, and has a plain
// epilogue, is written from there. The blocks of a cluster own its fragments in turn: each sends the others
// their parts, adds those that it is sent in a fixed order, and writes them.
//
// Shared memory, in the stages' place: each row warp's inbox of parts, then the sums of the teams after the
// first.
#pragma once

#include "backends/cuda/ptx/global.cuh"
#include "backends/cuda/sm90/linear/swapped_sums.cuh"

namespace nb::gpu::linear {

template <int Tokens>
class FragmentSums : SumsPlace {
  using Sums = LaneSums<Tokens, 2>;
  static constexpr int kFragments = Tokens / kFragmentTokens;

 public:
  __device__ explicit FragmentSums(const SumsPlace& place) : SumsPlace(place) {}

  // What a block of the cluster is sent.
  __device__ uint32_t inbox_bytes() const {
    return (fragments() + gridDim.x - 1 - blockIdx.x) / gridDim.x * gridDim.x * layout_.row_warps *
           kFragmentBytes;
  }

  __device__ bool is_plain() const {
    return !output_.row_factors.values && QuadWriter::is_plain(output_, first_column_ + layout_.columns);
  }

  // Both by all consumers, each with its team and its warp's first row.
  __device__ __forceinline__ void write_plain(int team, int row, Sums& sums) const {
    const int weight = first_weight_ + first_column_ + row;
    const float2 terms[] = {column_terms(output_, weight + lane_row<2>(0), false),
                            column_terms(output_, weight + lane_row<2>(1), false)};
    if (layout_.teams > 1) {
      sync_consumers();
      add_teams(team, row, sums);
      if (team > 0) return;
    }
    const int64_t pitch = output_.stride / 2;
    uint32_t* to = static_cast<uint32_t*>(output_.data) + (first_token_ + Sums::first_token()) * pitch +
                   (first_column_ + row + lane_row<2>(0)) / 2;
    const uint32_t order = lane_row<2>(0) % 2 == 0 ? 0x3210 : 0x1032;
    const int tokens = tokens_ - Sums::first_token();
#pragma unroll
    for (int turn = 0; turn < Sums::kTurns; ++turn) {
      const auto value = [&](int index) { return sums.at(index, turn) * terms[index].x + terms[index].y; };
      ptx::store_if(Sums::token_offset(turn) < tokens, to,
                    __byte_perm(tile::pack2(output_.dtype, value(0), value(1)), 0, order));
      to += (turn % 2 == 0 ? 1 : 7) * pitch;
    }
  }

  // `landed` expects inbox_bytes(). A block ends only after those have come, so none is sent to one that is
  // gone.
  __device__ __forceinline__ void exchange(int team, int row, Sums& sums, ptx::Barrier& landed) const {
    float4* inbox = memory_ + row / kWgmmaWarpRows * layout_.inbox * 32 + threadIdx.x % 32;
    sync_consumers();
    ptx::cluster_arrive();
    if (layout_.teams > 1) add_teams(team, row, sums);
    ptx::cluster_wait();
    if (team == 0) send(sums, ptx::shared_address(inbox + 32 * blockIdx.x), landed);
    const int column = first_column_ + row;
    const QuadWriter writer(output_, column + threadIdx.x % 32 / 8 * 4, first_weight_);
    landed.wait_for_cluster(0);
    if (row >= layout_.columns) return;
    if (QuadWriter::is_plain(output_, column + kWgmmaWarpRows)) {
      for_each_own(team, inbox, [&](int token, const float4* parts) {
        const float factor = output_.row_factors[first_token_ + min(token, tokens_ - 1)];
        const float4 sum = total(parts);
        if (token < tokens_) writer.write_plain(first_token_ + token, factor, sum);
      });
      return;
    }
    for_each_own(team, inbox, [&](int token, const float4* parts) {
      const QuadWriter::Row terms = writer.read(first_token_ + min(token, tokens_ - 1));
      const float4 sum = total(parts);
      const auto up = layout_.halves == 2
                          ? std::optional(total(parts + layout_.row_warps / 2 * layout_.inbox * 32))
                          : std::nullopt;
      if (token < tokens_) writer.write(terms, sum, up);
    });
  }

 private:
  __device__ int fragments() const { return ceil_div<uint32_t>(tokens_, kFragmentTokens); }

  // After a barrier that frees the stages.
  __device__ __forceinline__ void add_teams(int team, int row, Sums& sums) const {
    const auto part = [&](int of) {
      return memory_ +
             (layout_.row_warps * (layout_.inbox + (of - 1) * kFragments) +
              row / kWgmmaWarpRows * kFragments) *
                 32 +
             threadIdx.x % 32;
    };
    if (team > 0) {
#pragma unroll
      for (int index = 0; index < kFragments; ++index) part(team)[32 * index] = sums.fragment(index);
    }
    sync_consumers();
    if (team > 0) return;
#pragma unroll 1
    for (int other = 1; other < layout_.teams; ++other) {
#pragma unroll
      for (int index = 0; index < kFragments; ++index) add_to(sums.fragment(index), part(other)[32 * index]);
    }
  }

  // An inbox has the parts of one fragment together.
  __device__ __forceinline__ void send(Sums& sums, uint32_t to, ptx::Barrier& landed) const {
    uint32_t owner = 0;
#pragma unroll
    for (int index = 0; index < kFragments; ++index) {
      ptx::send_if(index * kFragmentTokens < tokens_, owner, to, sums.fragment(index), landed);
      if (++owner == gridDim.x) {
        owner = 0;
        to += gridDim.x * kFragmentBytes;
      }
    }
  }

  // The teams take the block's fragments in turn. `use` gets a lane's token, and the fragment's parts.
  template <class Use>
  __device__ __forceinline__ void for_each_own(int team, const float4* inbox, Use use) const {
    const int token = blockIdx.x * kFragmentTokens + Sums::first_token() + threadIdx.x / 4 % 2;
#pragma unroll 1
    for (int part = team * gridDim.x; part + blockIdx.x < fragments(); part += layout_.teams * gridDim.x)
      use(token + part * kFragmentTokens, inbox + 32 * part);
  }

  // A lane has two columns of two tokens, and trades with the neighbouring quad's for four columns of one.
  __device__ static float4 total(const float4* parts) {
    float4 sum = parts[0];
    add_to(sum, parts[32]);
#pragma unroll 1
    for (uint32_t part = 2; part < gridDim.x; ++part) add_to(sum, parts[32 * part]);
    if (lane_row<2>(0) % 2 != 0) sum = {sum.z, sum.w, sum.x, sum.y};
    const bool odd = threadIdx.x / 4 % 2 != 0;
    const float left = __shfl_xor_sync(~0U, odd ? sum.x : sum.y, 4);
    const float right = __shfl_xor_sync(~0U, odd ? sum.z : sum.w, 4);
    return odd ? float4{left, right, sum.y, sum.w} : float4{sum.x, sum.z, left, right};
  }
};

}  // namespace nb::gpu::linear
