// A warp's 16 rows of queries or keys as operands of mma.sync, and their attention.
#pragma once

#include <cfloat>

#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/sm90/sparse/sparse.cuh"
#include "backends/cuda/tile/float_chunk.cuh"
#include "backends/cuda/tile/quad.cuh"
#include "backends/cuda/tile/softmax.cuh"

namespace nb::gpu::sm90 {

using tile::member;
using tile::quad;

__device__ inline int lane() { return static_cast<int>(threadIdx.x % 32); }
__device__ inline int warp() { return static_cast<int>(threadIdx.x / 32); }

template <class T>
__device__ inline tile::FloatChunk floats(uint4 bits) {
  return tile::FloatChunk::unpack(tile::kTypeOf<T>, bits);
}

// Channels may meet in any order, so a lane has whole vectors of rows `quad` and `quad + 8`.
template <class T, int Dim>
class WarpRows {
 public:
  static constexpr int kVectors = Dim / 32;

  __device__ static int channel(int vector) { return 32 * vector + 8 * member(); }

  // `token` takes 0 or 1, for each of the lane's rows.
  template <class Token>
  __device__ WarpRows(const HeadSource& source, Head head, Token token) {
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i)
      bits_[i % 2][i / 2] = source.load(head.batch, head.head, token(i % 2), channel(i / 2));
  }

  __device__ tile::FloatChunk chunk(int row, int vector) const { return floats<T>(bits_[row][vector]); }

  // The products with 8 other rows. `load` takes a channel of the one that has the quad's number.
  template <class Load>
  __device__ __forceinline__ void multiply(float (&products)[4], Load load) const {
#pragma unroll
    for (float& product : products) product = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const uint4 upper = bits_[0][i], lower = bits_[1][i], other = load(channel(i));
      ptx::mma<T>(products, {upper.x, lower.x, upper.y, lower.y}, {other.x, other.y});
      ptx::mma<T>(products, {upper.z, lower.z, upper.w, lower.w}, {other.z, other.w});
    }
  }
  // With a negative token, the quad's row is zeros.
  __device__ __forceinline__ void multiply(float (&products)[4], const HeadSource& others, Head head,
                                           int token) const {
    multiply(products, [&](int at) { return others.load(head.batch, head.head, token, at); });
  }

 private:
  uint4 bits_[2][kVectors];
};

constexpr int kRowsThreads = 32 * kSparseBlock / 16;

constexpr int kStepKeys = 32;

// The bits of those among kStepKeys from `first` that lie from `end` on.
__device__ inline uint32_t bits_from(int first, int end) { return __funnelshift_lc(0, ~0U, end - first); }

// By a whole block, after its copies into shared memory.
__device__ inline void await_copies() {
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
}

// A block of tokens in shared memory. The padding spreads its readers over the banks.
template <int Dim, int Padding>
struct Staged {
  static constexpr int kChunks = Dim / 8;
  uint4 rows[kSparseBlock][kChunks + Padding];

  // By kRowsThreads. Those from `end` on are zeros.
  __device__ void fetch(const HeadSource& source, Head head, int first, int end) {
    const auto thread = static_cast<int>(threadIdx.x);
#pragma unroll
    for (int i = 0; i < kSparseBlock; i += kRowsThreads / kChunks) {
      const int row = i + thread / kChunks;
      source.copy(head.batch, head.head, first + row < end ? first + row : -1, thread % kChunks * 8,
                  rows[row] + thread % kChunks);
    }
  }
};

template <int Dim>
struct StagedKeys : Staged<Dim, 4> {
  template <class T>
  __device__ __forceinline__ void multiply(float (&products)[4], const WarpRows<T, Dim>& queries,
                                           int first) const {
    queries.multiply(products,
                     [&](int channel) { return this->rows[(first + quad()) % kSparseBlock][channel / 8]; });
  }
};

template <int Dim>
struct StagedPairs {
  StagedKeys<Dim> keys;
  Staged<Dim, 1> values;

  __device__ void fetch(const HeadSource& of_keys, const HeadSource& of_values, Head head, int first,
                        int end) {
    keys.fetch(of_keys, head, first, end);
    values.fetch(of_values, head, first, end);
  }
};

// The block's dynamic shared memory.
template <class Layout>
__device__ inline Layout& shared() {
  extern __shared__ uint4 shared_memory[];
  return *reinterpret_cast<Layout*>(shared_memory);
}

// The online softmax of a warp's rows, in base 2.
template <class T, int Dim>
struct WarpAttention {
  float top[2] = {-FLT_MAX, -FLT_MAX};
  float mass[2] = {};           // the lane's part
  float sums[Dim / 8][4] = {};  // of channels 8 * i + 2 * member and the next, as products are laid out

  // Adds kStepKeys from `first`, less those whose bits `hidden` has. A logit is `unit` products plus
  // `offset`.
  __device__ __forceinline__ void add(const WarpRows<T, Dim>& rows, const StagedPairs<Dim>& staged, int first,
                                      uint32_t hidden, float unit, float offset) {
    constexpr int kChunks = Dim / 8;
    float weights[kStepKeys / 8][4];
    float most[2] = {top[0], top[1]};
    hidden >>= 2 * member();
#pragma unroll
    for (int part = 0; part < kStepKeys / 8; ++part) {
      staged.keys.multiply(weights[part], rows, first + 8 * part);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[part][i] =
            (hidden & 1U << (8 * part + i % 2)) != 0 ? -INFINITY : fmaf(weights[part][i], unit, offset);
        most[i / 2] = fmaxf(most[i / 2], weights[part][i]);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      most[row] = tile::quad_max(most[row]);
      const float shrink = ptx::exp2(top[row] - most[row]);
      top[row] = most[row];
      mass[row] *= shrink;
#pragma unroll
      for (int i = 0; i < Dim / 4; ++i) sums[i / 2][2 * row + i % 2] *= shrink;
#pragma unroll
      for (int i = 0; i < kStepKeys / 4; ++i) {
        float& weight = weights[i / 2][2 * row + i % 2];
        mass[row] += weight = ptx::exp2(weight - top[row]);
      }
    }
#pragma unroll
    for (int part = 0; part < kStepKeys / 16; ++part) {
      const auto pair = [&](int i) {
        return tile::pack2<T>(weights[2 * part + i / 4][i % 4], weights[2 * part + i / 4][i % 4 + 1]);
      };
      const uint4 pairs{pair(0), pair(2), pair(4), pair(6)};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; chunk += 2) {
        const uint4 four = ptx::load_matrices_transposed(ptx::shared_address(
            &staged.values.rows[first % kSparseBlock + 16 * part + lane() % 16][chunk + lane() / 16]));
        ptx::mma<T>(sums[chunk], pairs, {four.x, four.y});
        ptx::mma<T>(sums[chunk + 1], pairs, {four.z, four.w});
      }
    }
  }

  // By the whole warp: divides a row's sums by its mass, and gives its LSE.
  __device__ float finish(int row) {
    const float whole = tile::quad_sum(mass[row]);
    const float inverse = ptx::reciprocal(whole);
#pragma unroll
    for (int i = 0; i < Dim / 4; ++i) sums[i / 2][2 * row + i % 2] *= inverse;
    return top[row] + __log2f(whole);
  }

  // Calls `use` with each of the lane's pairs of channels in a row of `tensor`, and their two sums.
  template <class Use>
  __device__ __forceinline__ void for_pairs(int row, const HeadSource& tensor, int batch, int head, int token,
                                            Use use) {
    auto* pairs = reinterpret_cast<uint32_t*>(tensor.at(batch, head, token, 2 * member()));
#pragma unroll
    for (int i = 0; i < Dim / 8; ++i) {
      if (8 * i < tensor.dim) use(pairs[4 * i], sums[i][2 * row], sums[i][2 * row + 1]);
    }
  }
  __device__ void store(int row, const HeadSource& tensor, int batch, int head, int token) {
    for_pairs(row, tensor, batch, head, token,
              [](uint32_t& pair, float a, float b) { pair = tile::pack2<T, true>(a, b); });
  }
};

}  // namespace nb::gpu::sm90
