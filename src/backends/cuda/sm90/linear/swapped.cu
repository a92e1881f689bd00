// The product with its operands swapped, out^T = weight @ input^T, for tens to hundreds of tokens.
// Weights are wgmma's 64-row operand, the only one that can come from registers, so they are read from
// memory as stored and decoded on the way.
//
// Tile: 64 rows of weights for each of one to four warpgroups, by 16 to 128 tokens, stepping 128
// elements along K. The blocks of a cluster split K, leave their sums in shared memory, and each adds up
// some tokens in the order of the splits. There is no second launch and no workspace.
//
// Warps: all multiply, hiding each other's decoding; the first also refills the ring, a step late.
// Barriers: a stage is full when its bytes have landed, and free when every warp has arrived.
// Limits: operand rows aligned to 16 bytes; K > 0; at most eight splits.
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/ptx/wgmma.cuh"
#include "backends/cuda/sm90/linear/output.cuh"
#include "backends/cuda/sm90/linear/swapped.hpp"
#include "backends/cuda/sm90/linear/widen.cuh"
#include "backends/cuda/tile/pipeline.cuh"
#include "backends/cuda/tile/swizzle.hpp"

namespace nb::gpu::linear {
namespace {

using Ring = tile::Pipeline<kSwappedStages>;
using Cursor = tile::Cursor<kSwappedStages>;

// A block's tile and its ring. A stage is the input, in slabs of 128 bytes a row, then the weights.
template <int Tokens>
class Stream {
 public:
  __device__ Stream(const SwappedParams& params, uint8_t* memory)
      : params(params), memory_(memory), warp_(ptx::uniform(threadIdx.x / 32)) {
    const uint32_t tile = blockIdx.x / params.splits;
    split = blockIdx.x % params.splits;
    token = tile % params.token_tiles * Tokens;
    row = tile / params.token_tiles * rows();
    first_step = ptx::uniform(params.steps * split / params.splits);
    end_step = ptx::uniform(params.steps * (split + 1) / params.splits);
  }

  __device__ static int rows() { return blockDim.x / 2; }
  __device__ int warp() const { return warp_; }
  __device__ int thread_row() const { return warp_ * 16 + threadIdx.x % 32 / 4; }
  __device__ const uint8_t* weights() const { return stage(at_) + params.input_bytes; }
  __device__ ptx::Descriptor input() const {
    return ptx::Descriptor::of<128>(ptx::uniform(ptx::shared_address(stage(at_))));
  }
  __device__ float* sums(int token) const {
    return reinterpret_cast<float*>(memory_ + kSwappedHeader) + token * (rows() + kSumPadding);
  }

  __device__ void start() {
    const int filled = min(first_step + params.stages, end_step);
    if (warp_ == 0 && ptx::elect_one()) {
      ptx::prefetch_map(params.input_map);
      // L2 is coherent, so weights may be drawn into it while the previous kernel still runs.
      for (int step = first_step; step < filled; ++step)
        ptx::tma_prefetch(params.weight_map, weight_byte(step), row);
      ring().init(blockDim.x / 32);
      ptx::publish_barriers();
    }
    __syncthreads();
    ptx::wait_for_previous_grid();
    ptx::release_next_grid();
    if (warp_ == 0 && ptx::elect_one()) {
      for (int step = first_step; step < filled; ++step)
        fill({static_cast<uint32_t>(step - first_step), 0}, step);
    }
  }

  __device__ void wait() const { ring().wait(at_); }

  // Both act on the stage of the step before this one, which must have been read by now.
  __device__ void release(int step) const {
    if (step > first_step && threadIdx.x % 32 == 0) ring().release(previous_);
  }
  __device__ void refill_and_advance(int step) {
    const int next = step - 1 + params.stages;
    if (warp_ == 0 && step > first_step && next < end_step && ptx::elect_one()) {
      fill({previous_.stage, previous_.lap ^ 1}, next);
    }
    __syncwarp();
    previous_ = at_;
    if (++at_.stage == params.stages) at_ = {0, at_.lap ^ 1};
  }

  // The sums take the ring's place, transposed.
  __device__ __forceinline__ void publish(const float (&own)[Tokens / 2]) const {
    __syncthreads();
    float* to = sums(threadIdx.x % 4 * 2) + thread_row();
#pragma unroll
    for (int index = 0; index < Tokens / 2; ++index) {
      to[(index / 4 * 8 + index % 2) * (rows() + kSumPadding) + index / 2 % 2 * 8] = own[index];
    }
  }

  const SwappedParams& params;
  int split;
  int token;
  int row;
  int first_step;
  int end_step;

 private:
  __device__ Ring& ring() const { return *reinterpret_cast<Ring*>(memory_); }
  __device__ uint8_t* stage(Cursor at) const {
    return memory_ + kSwappedHeader + at.stage * params.stage_bytes;
  }
  __device__ int weight_byte(int step) const {
    return step * kSwappedStep / 8 * tile::code_bits(params.weight.format.code);
  }

  __device__ void fill(Cursor at, int step) const {
    ptx::Barrier& full = ring().acquire(at, params.stage_bytes);
    ptx::tma_load(stage(at) + params.input_bytes, params.weight_map, {weight_byte(step), row}, full);
    const int slabs = params.input_bytes / (Tokens * 128);
    for (int slab = 0; slab < slabs; ++slab) {
      ptx::tma_load(stage(at) + slab * Tokens * 128, params.input_map, {(step * slabs + slab) * 128, token},
                    full);
    }
  }

  uint8_t* memory_;
  int warp_;
  Cursor at_;
  Cursor previous_;
};

// A thread's codes among 32 elements of a row: pair t of every eight, where t is its place in its quad.
// `row` is the swizzled address of the row's first byte.
template <int Bits>
__device__ uint2 gather(uint32_t row, int block) {
  const uint32_t place = threadIdx.x % 4;
  const auto load = [&](int byte) {
    return *static_cast<const uint4*>(__cvta_shared_to_generic(row ^ (block * 4 * Bits + byte)));
  };
  const uint4 first = load(0);
  if constexpr (Bits == 4) {
    const uint32_t bytes = 0x40 + 0x11 * place;
    return {__byte_perm(__byte_perm(first.x, first.y, bytes), __byte_perm(first.z, first.w, bytes), 0x5410),
            0};
  } else {
    const uint4 second = load(16);
    const uint32_t pair = 0x10 + 0x22 * place;
    const auto two = [&](uint4 words) {
      return __byte_perm(__byte_perm(words.x, words.y, pair), __byte_perm(words.z, words.w, pair), 0x5410);
    };
    return {two(first), two(second)};
  }
}

// Decodes 32 elements while the tensor cores work on the 32 before them.
template <class Decoder, int Tokens>
__device__ __forceinline__ void multiply_decoding(Stream<Tokens>& stream) {
  constexpr ptx::Mma kKind =
      std::is_same_v<typename Decoder::Element, tile::bf16> ? ptx::Mma::bf16 : ptx::Mma::f16;
  constexpr int kPitch = kSwappedStep * Decoder::kBits / 8;
  // Each lane of a quad fetches the scales of one of a step's four blocks, a step ahead.
  const auto fetch = [&](int step, int half) {
    return Decoder::load_scale(stream.params.weight, stream.row + stream.thread_row() + 8 * half,
                               step * kSwappedStep + threadIdx.x % 4 * 32);
  };
  uint32_t ahead[2] = {fetch(stream.first_step, 0), fetch(stream.first_step, 1)};
  float sums[Tokens / 2];
#pragma unroll
  for (int index = 0; index < Tokens / 2; ++index) sums[index] = 0;
  ptx::pin(sums);
  int step = stream.first_step;
#pragma unroll 1
  do {
    const uint32_t scales[2] = {Decoder::pack_scale(ahead[0]), Decoder::pack_scale(ahead[1])};
    ahead[0] = fetch(step + 1, 0);
    ahead[1] = fetch(step + 1, 1);
    const uint32_t row =
        ptx::shared_address(stream.weights()) + tile::swizzled<kPitch>(stream.thread_row(), 0);
    const ptx::Descriptor first_input = stream.input();
    stream.wait();
    uint2 gathered[2] = {gather<Decoder::kBits>(row, 0), gather<Decoder::kBits>(row + 8 * kPitch, 0)};
#pragma unroll
    for (int block = 0; block < kSwappedStep / 32; ++block) {
      uint32_t pairs[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 codes = gathered[half];
        if (block < 3) gathered[half] = gather<Decoder::kBits>(row + 8 * half * kPitch, block + 1);
        const uint32_t scale = Decoder::kScaled ? __shfl_sync(~0U, scales[half], block, 4) : 0;
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          pairs[half][index] = Decoder::kBits == 4
                                   ? Decoder::pair(codes.x, index, scale)
                                   : Decoder::pair(index < 2 ? codes.x : codes.y, index % 2, scale);
        }
        ptx::pin(pairs[half]);
      }
      const ptx::Descriptor input = first_input + (block / 2 * Tokens * 128 + block % 2 * 64);
      ptx::wgmma_fence();
      ptx::wgmma<kKind>(sums, uint4{pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]}, input);
      ptx::wgmma<kKind>(sums, uint4{pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]}, input + 32);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (block == 0) stream.release(step);
    }
    stream.refill_and_advance(step);
  } while (++step < stream.end_step);
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
  stream.publish(sums);
}

template <class T>
struct Decoding {
  template <int Tokens>
  __device__ static void multiply(Stream<Tokens>& stream) {
    with_decoder<T>(stream.params.weight.format,
                    [&](auto decoder) { multiply_decoding<decltype(decoder)>(stream); });
  }
};

// 8-bit codes on both sides. Memory sets the pace, so every step's sum is moved to f32 at no cost.
template <ptx::Mma Kind>
struct Bytes {
  template <int Tokens>
  __device__ static void multiply(Stream<Tokens>& stream) {
    float sums[Tokens / 2] = {};
    ptx::Accumulator<Kind> partial[Tokens / 2];
#pragma unroll 1
    for (int step = stream.first_step; step < stream.end_step; ++step) {
      const auto weights = ptx::Descriptor::of<128>(ptx::shared_address(stream.weights())) +
                           stream.warp() / 4 * kSwappedRows * 128;
      stream.release(step);
      stream.wait();
      ptx::pin(partial);
      ptx::wgmma_fence();
#pragma unroll
      for (int byte = 0; byte < 128; byte += 32)
        ptx::wgmma<Kind>(partial, weights + byte, stream.input() + byte, byte > 0);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin(partial);
#pragma unroll
      for (int index = 0; index < Tokens / 2; ++index) sums[index] += static_cast<float>(partial[index]);
      stream.refill_and_advance(step);
    }
    stream.publish(sums);
  }
};

template <int Tokens>
__device__ __forceinline__ void reduce_and_store(const Stream<Tokens>& stream) {
  constexpr int kTokensAtOnce = 8;  // a block has eight threads for every four of its rows
  constexpr int kBatch = 2;
  const Output& output = stream.params.output;
  const int splits = stream.params.splits;
  const int quads = stream.rows() / 4;
  const int offset = threadIdx.x % quads * 4;
  const int tokens = stream.row + offset < output.columns ? min(Tokens, output.rows - stream.token) : 0;
  const int stride = kTokensAtOnce * splits;
  const QuadWriter writer(output, stream.row + offset);
  if (splits > 1) {
    ptx::cluster_sync();
  } else {
    __syncthreads();
  }
#pragma unroll 1
  for (int first = threadIdx.x / quads * splits + stream.split; first < tokens; first += kBatch * stride) {
    QuadWriter::Row rows[kBatch];
    float4 sums[kBatch];
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      const int token = first + index * stride;
      if (token >= tokens) break;
      const float* own = stream.sums(token) + offset;
      rows[index] = writer.read(stream.token + token);
      sums[index] = splits == 1 ? *reinterpret_cast<const float4*>(own) : add_in_order(splits, [&](int rank) {
        return *static_cast<const float4*>(__cluster_map_shared_rank(own, rank));
      });
    }
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      if (first + index * stride < tokens) writer.write(rows[index], sums[index]);
    }
  }
  // The sums must outlive the neighbours' reads.
  if (splits > 1) ptx::cluster_sync_relaxed();
}

template <class Operands, int Tokens>
__global__ void __launch_bounds__(kSwappedGroups * 128, 1)
    swapped(const __grid_constant__ SwappedParams params) {
  extern __shared__ __align__(1024) uint8_t swapped_memory[];
  Stream<Tokens> stream(params, swapped_memory);
  stream.start();
  Operands::multiply(stream);
  reduce_and_store(stream);
}

template <class Operands>
SwappedKernel up_to_64(int tokens) {
  if (tokens == 16) return swapped<Operands, 16>;
  return tokens == 32 ? swapped<Operands, 32> : swapped<Operands, 64>;
}

template <class Operands>
SwappedKernel up_to_128(int tokens) {
  return up_to_64<Operands>(tokens);
}

}  // namespace

SwappedKernel swapped_kernel(DType input, int tokens) {
  if (input == DType::bf16) return up_to_128<Decoding<tile::bf16>>(tokens);
  if (input == DType::f16) return up_to_128<Decoding<tile::f16>>(tokens);
  return input == DType::e4m3 ? up_to_64<Bytes<ptx::Mma::e4m3>>(tokens)
                              : up_to_64<Bytes<ptx::Mma::s8>>(tokens);
}

}  // namespace nb::gpu::linear
