// The product with its operands swapped, out^T = weight @ input^T, for up to hundreds of tokens.
// Weights are wgmma's 64-row operand, the only one that can come from registers, so they are read from
// memory as stored and decoded on the way.
//
// Tile: 64 to 256 rows of weights by 16 to 128 tokens, stepping 128 elements along K. The sums are
// transposed through shared memory, into the output or, where K is split, into partial sums.
//
// Warps: up to four consumer warpgroups, which hide each other's decoding, then the producer.
// Barriers: a stage is full when its bytes have landed, and free when every consumer warp has arrived.
// Named barrier 1 joins the consumers around the transposition.
// Limits: operand rows aligned to 16 bytes; K > 0.
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/ptx/wgmma.cuh"
#include "backends/cuda/sm90/linear/decoders.cuh"
#include "backends/cuda/sm90/linear/output.cuh"
#include "backends/cuda/sm90/linear/swapped.hpp"
#include "backends/cuda/tile/pipeline.cuh"
#include "backends/cuda/tile/swizzle.hpp"

namespace nb::gpu::linear {
namespace {

using Ring = tile::Pipeline<kSwappedStages>;
using Cursor = tile::Cursor<kSwappedStages>;

// A block's tile and its shared memory. A stage is the input, in slabs of 128 bytes a row, then the
// weights. The sums take the ring's place at the end.
template <int Tokens>
struct Block {
  static constexpr int kSlices = swapped_slices(Tokens);
  static constexpr int kSlabBytes = Tokens * 128;

  __device__ static int token() { return blockIdx.x * Tokens; }
  __device__ int row() const { return blockIdx.y * params.rows; }
  __device__ int first_step() const { return blockIdx.z * params.split_steps; }
  __device__ int end_step() const { return min(first_step() + params.split_steps, params.steps); }
  __device__ int consumers() const { return params.rows * 2 / kSlices; }

  __device__ Ring& ring() const { return *reinterpret_cast<Ring*>(memory); }
  __device__ uint8_t* input(Cursor at) const {
    return memory + kSwappedHeader + at.stage * params.stage_bytes;
  }
  __device__ uint8_t* weights(Cursor at) const { return input(at) + params.slabs * kSlabBytes; }
  __device__ float* sums(int token) const {
    return reinterpret_cast<float*>(memory + kSwappedHeader) + token * (params.rows + kSumPadding);
  }

  const SwappedParams& params;
  uint8_t* memory;
};

template <int Tokens>
__device__ void produce(const Block<Tokens>& block) {
  const SwappedParams& params = block.params;
  const int step_bytes = kSwappedStep / 8 * tile::code_bits(params.weight.format.code);
  // L2 is coherent, so weights may be drawn into it while the previous kernel still runs.
  ptx::prefetch_map(params.input_map);
  for (int step = block.first_step(); step < min(block.first_step() + params.stages, block.end_step());
       ++step) {
    ptx::tma_prefetch(params.weight_map, step * step_bytes, block.row());
  }
  ptx::wait_for_previous_grid();
  Cursor at;
#pragma unroll 1
  for (int step = block.first_step(); step < block.end_step(); ++step) {
    ptx::Barrier& full = block.ring().acquire(at, params.stage_bytes);
    ptx::tma_load(block.weights(at), params.weight_map, {step * step_bytes, block.row()}, full);
#pragma unroll 1
    for (int slab = 0; slab < params.slabs; ++slab) {
      ptx::tma_load(block.input(at) + slab * block.kSlabBytes, params.input_map,
                    {(params.slabs * step + slab) * 128, block.token()}, full);
    }
    at.advance(params.stages);
  }
}

// A thread's codes among 32 elements of a row, whose first byte has the swizzled address `row`. The
// lanes of a quad take four decoded bytes in turn.
template <class Decoder>
__device__ uint2 gather(uint32_t row, int part) {
  const auto load = [&](int byte) {
    return *static_cast<const uint4*>(__cvta_shared_to_generic(row ^ (part * 4 * Decoder::kBits + byte)));
  };
  const uint32_t place = threadIdx.x % 4;
  const uint32_t one_byte = 0x40 + 0x11 * place;
  const uint32_t two_bytes = 0x10 + 0x22 * place;
  const auto pick = [](uint4 words, uint32_t picks) {
    return uint2{__byte_perm(words.x, words.y, picks), __byte_perm(words.z, words.w, picks)};
  };
  const auto join = [](uint2 halves) { return __byte_perm(halves.x, halves.y, 0x5410); };
  if constexpr (sizeof(typename Decoder::Element) == 1) {
    return pick(load(0), two_bytes);
  } else if constexpr (Decoder::kBits == 4) {
    return {join(pick(load(0), one_byte)), 0};
  } else {
    return {join(pick(load(0), two_bytes)), join(pick(load(16), two_bytes))};
  }
}

__device__ uint32_t from_quad(uint32_t value, int place) { return __shfl_sync(~0U, value, place, 4); }
__device__ uint2 from_quad(uint2 value, int place) {
  return {from_quad(value.x, place), from_quad(value.y, place)};
}

// Decodes 32 elements of each row while the tensor cores work on the 32 before them.
template <class Decoder, int Tokens>
__device__ __forceinline__ void multiply(const Block<Tokens>& block) {
  using Element = typename Decoder::Element;
  using Scale = decltype(Decoder::pack_scale(0, 1));
  constexpr int kWords = 2 * sizeof(Element);  // decoded, per row and part
  constexpr ptx::Mma kKind =
      kWords == 2 ? ptx::Mma::e4m3 : (std::is_same_v<Element, tile::bf16> ? ptx::Mma::bf16 : ptx::Mma::f16);
  constexpr int kSlices = Block<Tokens>::kSlices;
  constexpr int kRows = 2 * kSlices;  // per thread, eight apart: a warp's slices are adjacent
  constexpr int kPitch = kSwappedStep * Decoder::kBits / 8;
  constexpr bool kLooksAhead = Decoder::kBits == 4 || !Decoder::kScaled;  // where there are registers for it
  const int first_row = threadIdx.x / 32 * 8 * kRows + threadIdx.x % 32 / 4;

  // Each lane of a quad fetches the scales of one of a step's four parts, a step ahead.
  uint32_t ahead[kRows];
  const auto fetch_scales = [&](int step) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      ahead[row] = Decoder::load_scale(block.params.weight, block.row() + first_row + 8 * row,
                                       step * kSwappedStep + threadIdx.x % 4 * 32);
    }
  };
  const Output& output = block.params.output;
  float factors[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    factors[row] =
        kWords == 2 ? output.column_factors[min(block.row() + first_row + 8 * row, output.columns - 1)] : 1;
  }
  float sums[kSlices][Tokens / 2];
#pragma unroll
  for (auto& slice : sums) {
#pragma unroll
    for (int index = 0; index < Tokens / 2; ++index) slice[index] = 0;
    ptx::pin(slice);
  }

  Cursor at;
  Cursor previous;
  int step = block.first_step();
  fetch_scales(step);
#pragma unroll 1
  do {
    Scale scales[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) scales[row] = Decoder::pack_scale(ahead[row], factors[row]);
    fetch_scales(step + 1);
    const uint32_t weights = ptx::shared_address(block.weights(at)) + tile::swizzled<kPitch>(first_row, 0);
    const auto input = ptx::Descriptor::of<128>(ptx::shared_address(block.input(at)));
    block.ring().wait(at);
    uint2 codes[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) codes[row] = gather<Decoder>(weights + 8 * row * kPitch, 0);
#pragma unroll
    for (int part = 0; part < kSwappedStep / 32; ++part) {
      uint32_t words[kRows][kWords];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (part > 0 && !kLooksAhead) codes[row] = gather<Decoder>(weights + 8 * row * kPitch, part);
        Decoder::eight(words[row], codes[row], Decoder::kScaled ? from_quad(scales[row], part) : Scale());
        if (part < 3 && kLooksAhead) codes[row] = gather<Decoder>(weights + 8 * row * kPitch, part + 1);
        ptx::pin(words[row]);
      }
      ptx::wgmma_fence();
#pragma unroll
      for (int word = 0; word < kWords; word += 2) {
        const int byte = (part * kWords + word) * 16;
#pragma unroll
        for (int row = 0; row < kRows; row += 2) {
          ptx::wgmma<kKind>(
              sums[row / 2],
              uint4{words[row][word], words[row + 1][word], words[row][word + 1], words[row + 1][word + 1]},
              input + (byte / 128 * block.kSlabBytes + byte % 128));
        }
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (part == 0 && step > block.first_step() && threadIdx.x % 32 == 0) block.ring().release(previous);
    }
    previous = at;
    at.advance(block.params.stages);
  } while (++step < block.end_step());
  ptx::wgmma_wait<0>();

  ptx::barrier_sync(1, block.consumers());
  float* to = block.sums(threadIdx.x % 4 * 2) + first_row;
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    ptx::pin(sums[slice]);
#pragma unroll
    for (int index = 0; index < Tokens / 2; ++index) {
      to[(index / 4 * 8 + index % 2) * (block.params.rows + kSumPadding) + slice * 16 + index / 2 % 2 * 8] =
          sums[slice][index];
    }
  }
}

template <int Tokens>
__device__ __forceinline__ void store_output(const Block<Tokens>& block) {
  constexpr int kTokensAtOnce = 8 / Block<Tokens>::kSlices;
  constexpr int kBatch = 4;
  const Output& output = block.params.output;
  const int quads = block.params.rows / 4;
  const int offset = threadIdx.x % quads * 4;
  const int tokens = min(Tokens, output.rows - block.token());
  const QuadWriter writer(output, block.row() + offset);
  ptx::barrier_sync(1, block.consumers());
#pragma unroll 1
  for (int first = threadIdx.x / quads; first < tokens; first += kBatch * kTokensAtOnce) {
    QuadWriter::Row rows[kBatch];
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      rows[index] = writer.read(block.token() + min(first + index * kTokensAtOnce, tokens - 1));
    }
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      const int token = first + index * kTokensAtOnce;
      if (token < tokens)
        writer.write(rows[index], *reinterpret_cast<const float4*>(block.sums(token) + offset));
    }
  }
}

// A warp takes eight columns of a patch at a time.
template <int Tokens>
__device__ __forceinline__ void store_partials(const Block<Tokens>& block) {
  const Partials& partials = block.params.partials;
  const int lane = threadIdx.x % 32;
  ptx::barrier_sync(1, block.consumers());
  for (int offset = threadIdx.x / 32 * 8; offset < block.params.rows; offset += block.consumers() / 4) {
    const int column = (block.row() + offset) / Partials::kColumns;
#pragma unroll
    for (int token = 0; token < Tokens; token += Partials::kRows) {
      const int row = (block.token() + token) / Partials::kRows;
      const auto pair = [&](int down) {
        return *reinterpret_cast<const float2*>(block.sums(token + down + lane / 4) + offset + lane % 4 * 2);
      };
      const float2 upper = pair(0);
      const float2 lower = pair(8);
      if (row < partials.rows && column < partials.columns) {
        partials.patch(blockIdx.z, row, column)[offset % Partials::kColumns * 4 + lane] = {upper.x, upper.y,
                                                                                           lower.x, lower.y};
      }
    }
  }
}

template <class T, int Tokens>
__global__ void __launch_bounds__(swapped_threads(Tokens, kSwappedMostRows), 1)
    swapped(const __grid_constant__ SwappedParams params) {
  constexpr bool kTradesRegisters = swapped_slices(Tokens) == 2;
  extern __shared__ __align__(1024) uint8_t swapped_memory[];
  const Block<Tokens> block{params, swapped_memory};
  const int warp = ptx::uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    block.ring().init(block.consumers() / 32);
    ptx::publish_barriers();
  }
  __syncthreads();

  if (warp >= block.consumers() / 32) {
    if constexpr (kTradesRegisters) ptx::lower_registers<40>();
    if (warp == block.consumers() / 32 && ptx::elect_one()) produce(block);
  } else {
    if constexpr (kTradesRegisters) ptx::raise_registers<232>();
    ptx::wait_for_previous_grid();
    ptx::release_next_grid();
    with_decoder<T>(params.weight.format, [&](auto decoder) { multiply<decltype(decoder)>(block); });
    if (params.partials.data) {
      store_partials(block);
    } else {
      store_output(block);
    }
  }
}

template <class T>
SwappedKernel kernel_for(int tokens) {
  if (tokens == 16) return swapped<T, 16>;
  if (tokens == 32) return swapped<T, 32>;
  return tokens == 64 ? swapped<T, 64> : swapped<T, 128>;
}

}  // namespace

SwappedKernel swapped_kernel(DType input, int tokens) {
  if (input == DType::e4m3) return kernel_for<uint8_t>(tokens);
  return input == DType::bf16 ? kernel_for<tile::bf16>(tokens) : kernel_for<tile::f16>(tokens);
}

}  // namespace nb::gpu::linear
