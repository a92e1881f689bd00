// out = epilogue(input @ weight^T + bias) + residual on mma.sync, for many tokens of INT8 or 16-bit floats.
//
// Tile: 64 or 128 tokens by 128 or 256 weight rows, of which a warp takes half the tokens and 64 rows. Both
// operands pass through a ring of swizzled stages, filled by cp.async. A warp loads the fragments of the next
// 32 bytes of K while it multiplies the present ones, across the one barrier of each stage too, and the
// copies are spread between the products.
//
// Each 32 weight rows lie shuffled in a stage, so that a lane's sums are eight neighbouring columns and go
// from its registers straight to the output. In a gated product a warp has 32 rows of the gate and the same
// of up.
#include <utility>

#include "backends/cuda/linear/destination.cuh"
#include "backends/cuda/linear/groups.cuh"
#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/ptx/optional_copy.cuh"
#include "backends/cuda/sm80/large_params.hpp"
#include "backends/cuda/tile/swizzle.hpp"

namespace nb::gpu::sm80 {
namespace {

constexpr int kHalfRows = kLargeWarpRows / 2;
constexpr int kSliceBytes = 32;  // of K, in one product

// A block's part of the output.
struct Block {
  int first_token;
  int tokens;  // that exist, as with the columns
  int first_column;
  int columns;
  int first_weight = 0;  // the weight's row for column 0

  __device__ int first_row() const { return first_weight + first_column; }

  // Blocks go through the tiles in bands of tokens, so that those running together share operands in L2.
  __device__ static Block locate(const LargeParams& p, int tile_tokens, int tile_rows) {
    const int width = p.gated ? tile_rows / 2 : tile_rows;
    if (p.groups) {
      wait_for_table(p.groups);
      const GroupTile tile = find_tile(p.groups, blockIdx.x);
      const int column = tile.column_tile * width;
      return {tile.first_row, tile.rows, column, min(width, p.columns - column), tile.first_weight};
    }
    constexpr unsigned kBand = 16;
    const unsigned band_start = blockIdx.x / p.column_tiles / kBand * kBand;
    const unsigned height = min(kBand, p.token_tiles - band_start);
    const unsigned within = blockIdx.x - band_start * p.column_tiles;
    const auto first_token = static_cast<int>((band_start + within % height) * tile_tokens);
    const auto first_column = static_cast<int>(within / height * width);
    return {first_token, min(tile_tokens, p.tokens - first_token), first_column,
            min(width, p.columns - first_column)};
  }
};

// The block's column that one of its weight rows adds to. Odd runs of 32 rows are from weights[1].
__device__ inline int column_of(const LargeParams& p, int row) {
  return p.gated ? row / kLargeWarpRows * kHalfRows + row % kHalfRows : row;
}

// The weight row that lies at a stage's `row`: of each 32, row 8t + 2j + i is at 8j + 2t + i.
__device__ constexpr int shuffled(int row) { return (row & ~30) | (row >> 2 & 6) | (row << 2 & 24); }

// Copies one step of K after another, with zeros past the end of a row and for rows that do not exist.
template <int Tokens, int Rows, int StepBytes>
class Loader {
  static constexpr int kChunks = StepBytes / 16;
  static constexpr int kRowStep = LargeTile{Tokens, Rows, StepBytes}.threads() / kChunks;
  static constexpr int kInputCopies = Tokens / kRowStep;
  static constexpr int kCopies = kInputCopies + Rows / kRowStep;

 public:
  static constexpr int kParts = StepBytes / kSliceBytes;
  static_assert(kCopies % kParts == 0 && kRowStep <= kHalfRows);

  __device__ Loader(const LargeParams& p, const Block& block) : p_(p) {
    const auto row = static_cast<int>(threadIdx.x / kChunks);
    const auto byte = static_cast<int>(threadIdx.x % kChunks * 16);
    to_ = tile::swizzled<StepBytes>(row, byte);
    bytes_left_ = p.row_bytes - byte;
    tokens_left_ = block.tokens - row;
    columns_left_ = block.columns - shuffled(row);
    inputs_ = p.input.data + (block.first_token + row) * p.input.pitch + byte;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      weights_[half] =
          p.weights[half].data + (block.first_row() + shuffled(row)) * p.weights[half].pitch + byte;
  }

  // The parts of a step must come in order.
  __device__ void fetch(uint32_t stage, int part) {
#pragma unroll
    for (int i = 0; i < kCopies / kParts; ++i) {
      const int row = (part * kCopies / kParts + i) * kRowStep;
      const uint32_t to = stage + to_ + row * StepBytes;
      if (row < Tokens) {
        ptx::copy_16_or_zeros(to, inputs_ + row * p_.input.pitch, bytes_left_ > 0 && row < tokens_left_);
      } else {
        const int half = (row - Tokens) / kHalfRows % 2;
        const int column = column_of(p_, shuffled(row - Tokens));
        ptx::copy_16_or_zeros(to, weights_[half] + column * p_.weights[half].pitch,
                              bytes_left_ > 0 && column < columns_left_);
      }
    }
    if (part < kParts - 1) return;
    ptx::commit_copies();
    bytes_left_ -= StepBytes;
    inputs_ += StepBytes;
    weights_[0] += StepBytes;
    weights_[1] += StepBytes;
  }

 private:
  const LargeParams& p_;
  const std::byte* inputs_;  // all of these are at the thread's first row
  const std::byte* weights_[2];
  uint32_t to_;
  int bytes_left_;
  int tokens_left_;
  int columns_left_;
};

// A warp's sums, and the fragments of two slices of K.
template <class T, int Tokens, int StepBytes>
class WarpProduct {
 public:
  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;
  static constexpr int kTiles = Tokens / 2 / 16;
  static constexpr int kGroups = kLargeWarpRows / 8;

  Sum sums[kTiles][kGroups][4] = {};

  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }
  __device__ static int first_token() { return static_cast<int>(threadIdx.x / 32 % 2) * (Tokens / 2); }
  __device__ static int first_row() { return static_cast<int>(threadIdx.x / 64) * kLargeWarpRows; }

  __device__ void load(uint32_t stage, int slice) {
    const uint32_t inputs = stage + (inputs_at_ ^ slice * kSliceBytes);
    const uint32_t weights = stage + (weights_at_ ^ slice * kSliceBytes);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) inputs_[slice % 2][i] = ptx::load_matrices(inputs + 16 * i * StepBytes);
#pragma unroll
    for (int i = 0; i < kGroups / 2; ++i)
      weights_[slice % 2][i] = ptx::load_matrices(weights + 16 * i * StepBytes);
  }

  // Back and forth, so that each product shares an operand with the one before.
  __device__ void multiply(int slice) {
#pragma unroll
    for (int i = 0; i < kTiles * kGroups; ++i) {
      const int tile = i / kGroups;
      const int group = tile % 2 == 0 ? i % kGroups : kGroups - 1 - i % kGroups;
      const uint4 pair = weights_[slice % 2][group / 2];
      const uint2 weights = group % 2 == 0 ? uint2{pair.x, pair.y} : uint2{pair.z, pair.w};
      if constexpr (std::is_integral_v<Sum>) {
        ptx::mma_int8(sums[tile][group], inputs_[slice % 2][tile], weights);
      } else {
        ptx::mma<T>(sums[tile][group], inputs_[slice % 2][tile], weights);
      }
    }
  }

  // Moves each 16 tokens' sums to the place of those before, which lets the epilogue be a loop.
  __device__ void drop_first_tile() {
#pragma unroll
    for (int i = 0; i < (kTiles - 1) * kGroups * 4; ++i)
      sums[i / 4 / kGroups][i / 4 % kGroups][i % 4] = sums[i / 4 / kGroups + 1][i / 4 % kGroups][i % 4];
  }

 private:
  uint32_t inputs_at_ = tile::swizzled<StepBytes>(first_token() + lane() % 16, lane() / 16 * 16);
  uint32_t weights_at_ =
      tile::swizzled<StepBytes>(Tokens + first_row() + lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 16);
  uint4 inputs_[2][kTiles];
  uint4 weights_[2][kGroups / 2];
};

// The epilogue's operands. They replace the stages at the end.
template <int Tokens, int Rows>
struct Terms {
  float weight_factors[Rows];
  float biases[Rows];
  float token_factors[Tokens];
};

// One thread's share of them, loaded at the start, when the wait is free.
struct OwnTerms {
  float weight_factor;
  float bias;
  float token_factor;

  __device__ static OwnTerms load(const LargeParams& p, const Block& block) {
    const auto own = static_cast<int>(threadIdx.x);
    const LargeOperand& weight = p.weights[own / kHalfRows % 2];
    const int column = block.first_row() + min(column_of(p, own), block.columns - 1);
    const int token = block.first_token + min(own, block.tokens - 1);
    if (p.out.residual && own < block.tokens) {
      const int size = size_of(p.out.type);
      const std::byte* row = p.out.residual + (token * p.out.residual_stride + block.first_column) * size;
#pragma unroll 1
      for (int at = 0; at < block.columns * size; at += 128) ptx::prefetch_to_l2(row + at);
    }
    return {weight.factors.at(column),
            weight.bias ? tile::load_float(weight.bias, p.bias_type, column) : 0.0F,
            p.input.factors.at(token)};
  }
};

template <class Warp, int Tokens, int Rows>
__device__ inline void finish(const LargeParams& p, const Block& block, const Terms<Tokens, Rows>& terms,
                              Warp& warp) {
  using tile::FloatChunk;
  const int row = Warp::first_row() + Warp::lane() % 4 * FloatChunk::kSize;
  FloatChunk factors[2];
  FloatChunk biases[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    factors[half] = FloatChunk::load(terms.weight_factors, DType::f32, row + half * kHalfRows);
    biases[half] = FloatChunk::load(terms.biases, DType::f32, row + half * kHalfRows);
  }
#pragma unroll 1
  for (int tile = 0; tile < Warp::kTiles; ++tile, warp.drop_first_tile()) {
    FloatChunk chunks[4];  // two tokens of the first 32 rows, then of the others
    ChunkPlace places[4];
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) {
      const int half = chunk / 2;
      const int token = Warp::first_token() + 16 * tile + chunk % 2 * 8 + Warp::lane() / 4;
      const int column = column_of(p, row) + half * kHalfRows;
      places[chunk] = {block.first_token + token, block.first_column + column,
                       token < block.tokens && column < block.columns && (half == 0 || !p.gated)};
#pragma unroll
      for (int i = 0; i < FloatChunk::kSize; ++i) {
        const int fragment = 4 * half + i / 2;
        const auto sum = static_cast<float>(warp.sums[0][fragment][chunk % 2 * 2 + i % 2]);
        chunks[chunk].values[i] =
            fmaf(sum * factors[half].values[i], terms.token_factors[token], biases[half].values[i]);
      }
    }
    activate_chunks<2>(p.out.epilogue, chunks);
    if (p.gated) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        chunks[i].apply(chunks[2 + i], [](float gate, float up) { return gate * up; });
    } else {
      activate_chunks<2>(p.out.epilogue, chunks + 2);
    }
    store_chunks(p.out, chunks, places);
  }
}

template <class T, size_t Tile, int Threads = kLargeTiles[Tile].threads(),
          int Blocks = kLargeTiles[Tile].resident()>
__global__ void __launch_bounds__(Threads, Blocks) large_kernel(const __grid_constant__ LargeParams p) {
  constexpr LargeTile kTile = kLargeTiles[Tile];
  constexpr int kStageBytes = kTile.stage_bytes();
  constexpr int kSlices = kTile.step_bytes / kSliceBytes;
  static_assert(Threads == kTile.rows && Threads >= kTile.tokens);  // a thread loads each one's terms
  extern __shared__ __align__(128) std::byte ring[];

  const Block block = Block::locate(p, kTile.tokens, kTile.rows);
  if (block.tokens == 0) return ptx::wait_for_previous_grid();
  Loader<kTile.tokens, kTile.rows, kTile.step_bytes> loader(p, block);
  WarpProduct<T, kTile.tokens, kTile.step_bytes> warp;
  const uint32_t first_stage = ptx::shared_address(ring);
  const uint32_t last_stage = first_stage + (kTile.stages - 1) * kStageBytes;
  const auto await_stage = [] {
    ptx::wait_for_copies<kTile.stages - 2>();
    __syncthreads();
  };

  ptx::follow_previous_grid();
#pragma unroll 1
  for (uint32_t stage = first_stage; stage < last_stage; stage += kStageBytes) {
#pragma unroll
    for (int part = 0; part < kSlices; ++part) loader.fetch(stage, part);
  }
  const OwnTerms own = OwnTerms::load(p, block);
  await_stage();

  // A stage is free from the barrier on, since its last fragments are in registers by then.
  uint32_t read = first_stage;
  uint32_t written = last_stage;
  warp.load(read, 0);
  loader.fetch(written, 0);
#pragma unroll 1
  for (int left = p.row_bytes; left > 0; left -= kTile.step_bytes) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice == kSlices - 1) {
        await_stage();
        written = read;
        read = read == last_stage ? first_stage : read + kStageBytes;
      }
      warp.load(read, (slice + 1) % kSlices);
      loader.fetch(written, (slice + 1) % kSlices);
      warp.multiply(slice);
    }
  }

  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
  auto& terms = *reinterpret_cast<Terms<kTile.tokens, kTile.rows>*>(ring);
  terms.weight_factors[threadIdx.x] = own.weight_factor;
  terms.biases[threadIdx.x] = own.bias;
  if (threadIdx.x < kTile.tokens) terms.token_factors[threadIdx.x] = own.token_factor;
  __syncthreads();
  finish(p, block, terms, warp);
}

template <class T, size_t... Tile>
LargeFunction select(size_t tile, std::index_sequence<Tile...> /*tiles*/) {
  return std::array{&large_kernel<T, Tile>...}.at(tile);
}

}  // namespace

LargeFunction large_linear(DType operands, size_t tile) {
  constexpr std::make_index_sequence<kLargeTiles.size()> kAll;
  if (operands == DType::i8) return select<int8_t>(tile, kAll);
  return operands == DType::bf16 ? select<tile::bf16>(tile, kAll) : select<tile::f16>(tile, kAll);
}

}  // namespace nb::gpu::sm80
