// Rewrites a quantized matrix as 16-bit floats. A warp takes a stretch of one row, and a lane eight
// elements at a time, so that loads and stores are both contiguous.
#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm90/linear/decoders.cuh"

namespace nb::gpu::linear {
namespace {

constexpr int kWarps = 8;
constexpr int kBatch = 4;  // loads in flight
constexpr int kSweep = 32 * 8;
constexpr int kStretch = kBatch * kSweep;

template <class Decoder>
__device__ void widen_stretch(const Codes& codes, int row, int first, uint4* to, bool interleaved) {
  const uint8_t* from = codes.data + row * codes.pitch;
  uint2 words[kBatch] = {};
  uint32_t scales[kBatch];
#pragma unroll
  for (int index = 0; index < kBatch; ++index) {
    const int column = min(first + index * kSweep, codes.columns - 8);
    if constexpr (Decoder::kBits == 4) {
      words[index].x = reinterpret_cast<const uint32_t*>(from)[column / 8];
    } else {
      words[index] = reinterpret_cast<const uint2*>(from)[column / 8];
    }
    scales[index] = Decoder::load_scale(codes, row, column);
  }
#pragma unroll
  for (int index = 0; index < kBatch; ++index) {
    uint32_t pairs[4];
    Decoder::eight(pairs, words[index], Decoder::pack_scale(scales[index]));
    const int column = first + index * kSweep;
    if (column >= codes.columns) break;
    const uint4 octet{pairs[0], pairs[1], pairs[2], pairs[3]};
    if (interleaved) {
      const uint4 mixed = tile::interleave_halves(octet);
      uint32_t* place = reinterpret_cast<uint32_t*>(to + column / 32 * 4) + threadIdx.x % 4;
      place[0] = mixed.x;
      place[4] = mixed.y;
      place[8] = mixed.z;
      place[12] = mixed.w;
    } else {
      to[column / 8] = octet;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kWarps * 32)
    widen_rows(const __grid_constant__ Codes codes, uint4* to, bool interleaved) {
  const uint32_t stretches = ceil_div(codes.columns, kStretch);
  const uint32_t warp = blockIdx.x * kWarps + threadIdx.x / 32;
  const int row = warp / stretches;
  const int first = warp % stretches * kStretch;
  ptx::release_next_grid();
  if (const int column = first + threadIdx.x % 32 * (kStretch / 32);
      row < codes.rows && column < codes.columns) {
    ptx::prefetch_to_l2(codes.data + row * codes.pitch + column / 8 * code_bits(codes.format.code));
    if (codes.format.scale == ScaleType::e8m0)
      ptx::prefetch_to_l2(static_cast<const uint8_t*>(codes.scales) + int64_t{row} * codes.row_scales +
                          column / 32);
  }
  ptx::wait_for_previous_grid();
  if (row >= codes.rows) return;
  with_decoder<T>(codes.format, [&](auto decoder) {
    widen_stretch<decltype(decoder)>(codes, row, first + threadIdx.x % 32 * 8,
                                     to + int64_t{row} * (codes.columns / 8), interleaved);
  });
}

// MXFP4 to interleaved bf16 takes half of those instructions. They count, since such an input is small, and
// often has only the SMs that the previous kernel left idle. Two lanes share a block, so that each store
// fills whole sectors. The grid's rows are the matrix's.
constexpr int kBlockThreads = 128;
__global__ void __launch_bounds__(kBlockThreads)
    widen_mxfp4_blocks(const __grid_constant__ Codes codes, uint4* to) {
  const int block = (blockIdx.x * kBlockThreads + threadIdx.x) / 2;
  const int64_t index = int64_t{blockIdx.y} * codes.row_scales + block;
  const uint4* from = reinterpret_cast<const uint4*>(codes.data + blockIdx.y * codes.pitch) + block;
  const uint8_t* scale = static_cast<const uint8_t*>(codes.scales) + index;
  ptx::release_next_grid();
  if (block >= codes.row_scales) return;
  ptx::prefetch_to_l2(from);
  ptx::prefetch_to_l2(scale);
  ptx::wait_for_previous_grid();
  const uint4 words = *from;
  const float factor = decode_e8m0(*scale);
  const uint4 eights[] = {
      tile::decode_mxfp4_interleaved(words.x, factor), tile::decode_mxfp4_interleaved(words.y, factor),
      tile::decode_mxfp4_interleaved(words.z, factor), tile::decode_mxfp4_interleaved(words.w, factor)};
  const auto& [a, b, c, d] = eights;
  const bool odd = threadIdx.x % 2 != 0;
  to[4 * index + odd] = odd ? uint4{a.y, b.y, c.y, d.y} : uint4{a.x, b.x, c.x, d.x};
  to[4 * index + 2 + odd] = odd ? uint4{a.w, b.w, c.w, d.w} : uint4{a.z, b.z, c.z, d.z};
}

}  // namespace

Codes widen(const Queue& queue, const Codes& codes, DType type, Memory scratch, bool interleaved) {
  if (interleaved && codes.format.code == CodeType::e2m1) {
    queue.launch(widen_mxfp4_blocks,
                 {.grid = dim3(ceil_div(2 * codes.row_scales, kBlockThreads), codes.rows),
                  .block = kBlockThreads,
                  .overlap = true},
                 codes, scratch.as<uint4>());
  } else {
    const unsigned blocks = ceil_div(int64_t{codes.rows} * ceil_div(codes.columns, kStretch), kWarps);
    queue.launch(type == DType::bf16 ? widen_rows<tile::bf16> : widen_rows<tile::f16>,
                 {.grid = blocks, .block = kWarps * 32, .overlap = true}, codes, scratch.as<uint4>(),
                 interleaved);
  }
  return {scratch.as<uint8_t>(), int64_t{codes.columns} * 2, codes.rows, codes.columns};
}

}  // namespace nb::gpu::linear
