// The 8-bit form of K and V that attention_8bit.cuh reads, and the pass that writes it.
//
// K, after its norm and RoPE if it has any, becomes (K - mean) / spread per channel, which leaves the softmax
// as it is once Q is multiplied by the spread, and evens out the wide channels of either. Then it becomes
// codes with a scale per 16 keys: those that one thread holds of half a block. V becomes e4m3 with a scale
// per channel. Any mean, spread and channel scale give the right answer, so they come from a sample
// (attention_sample.cuh), and K and V are read once. A block of V that outgrows its channels' scales is
// divided by a power of two, which the main loop puts back.
//
// Each block of 128 keys is stored as its image in shared memory: K as [key][channel], V as
// [channel][key], swizzled. So that P and Q become 8-bit operands without a shuffle, a run of 16 along a row
// takes pairs in turn from two runs of 8: neighbours for V, and one from each half of the head for K.
#pragma once

#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/sm90/attention_rotation.cuh"
#include "backends/cuda/sm90/attention_source.cuh"
#include "backends/cuda/tile/element.cuh"
#include "backends/cuda/tile/softmax.cuh"
#include "backends/cuda/tile/swizzle.hpp"
#include "core/attention_views.hpp"

namespace nb::gpu::sm90 {

constexpr int kPackedKeys = 128;

// Adding this to an integer below 2^22 leaves the integer in the mantissa.
constexpr float kMagic = 12582912.0F;

// The product of two scales this small is still a normal number.
constexpr float kLeastScale = 0x1p-60F;

template <int Dim>
struct HeadStatistics {
  float mean[Dim];
  float spread[Dim];
  float value_scale[Dim];
};

// One per thread of a quad.
struct alignas(16) BlockScales {
  float keys[2];
  float values;
};

template <int Dim>
struct PackedKv {
  static constexpr int kBlockBytes = kPackedKeys * Dim;

  HeadStatistics<Dim>* statistics;  // [batch, KV head]
  std::byte* keys;                  // [batch, KV head, block]
  std::byte* values;
  BlockScales* scales;  // [batch, KV head, block, 4]
  int heads;
  int blocks;         // per head
  bool power_of_two;  // scales, as the MX formats have them
  // For an ordered audit, else null: [batch, KV head], the keys before the first block whose V is not finite.
  int* finite_keys = nullptr;

  __device__ int64_t head_index(int batch, int head) const { return int64_t{batch} * heads + head; }
  __device__ int64_t block_index(int batch, int head, uint32_t key) const {
    return head_index(batch, head) * blocks + key / kPackedKeys;
  }

  // A scale that takes `amax` to no more than `code`. NaN stays NaN, and infinity becomes NaN.
  __device__ float scale(float amax, float code) const {
    const float exact = ptx::max_or_nan(fmaf(amax, 0.0F, amax / code), kLeastScale);
    return power_of_two && !isnan(exact) ? round_up_to_power(exact) : exact;
  }
  __device__ static float round_up_to_power(float value) {
    return __uint_as_float((__float_as_uint(value) + 0x7fffffU) & 0x7f800000U);
  }
};

template <bool Integer>
constexpr float kLargestCode = Integer ? 127.0F : 448.0F;

template <bool Integer>
__device__ inline uint32_t encode4(float a, float b, float c, float d, float inverse) {
  if constexpr (Integer) {
    const auto code = [&](float value) { return __float_as_uint(fmaf(value, inverse, kMagic)); };
    return __byte_perm(__byte_perm(code(a), code(b), 0x40), __byte_perm(code(c), code(d), 0x40), 0x5410);
  } else {
    return tile::pack4_e4m3(a * inverse, b * inverse, c * inverse, d * inverse);
  }
}

template <int Dim>
struct PackParams {
  HeadSource query;
  int query_heads;  // per KV head
  HeadSource key;
  HeadSource value;
  KeyRotation rotation;
  PackedKv<Dim> packed;
  tile::AttentionSchedule schedule;
  BlockBits used;  // under a block mask: the blocks that are not packed as zeros
  int* doubted;    // an audit's count, which starts here at zero; or null
  bool beside;     // the sample runs beside the comparison of a mask's rows: see attention_padding.hpp

  NB_HOST_DEVICE bool ordered() const { return packed.finite_keys != nullptr; }

  // Turns keys into their tokens in the caller's tensor, or into -1 from `length` on. All are found before
  // any is loaded, so that the loads go out together.
  template <int Count>
  __device__ void find_tokens(int batch, int length, int (&keys)[Count]) const {
#pragma unroll
    for (int& key : keys) key = key < length ? key : -1;
    if (schedule.order == nullptr) return;
#pragma unroll
    for (int& key : keys) key = key < 0 ? key : schedule.source_key(batch, key);
  }

  __device__ const uint32_t* used_blocks(int batch, int head) const {
    return used.words == nullptr ? nullptr : used.row(used.row_number(batch, head, 0));
  }
};

template <class T>
__device__ inline void unpack8(uint4 bits, float* values) {
  const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = tile::unpack2<T>(words[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

__device__ inline uint32_t larger_magnitudes(uint32_t magnitudes, uint32_t pair) {
  return __vmaxu2(magnitudes, pair & 0x7fff7fffU);
}
template <class T>
__device__ inline float larger_half(uint32_t magnitudes) {
  return tile::unpack2<T>(max(magnitudes & 0xffffU, magnitudes >> 16)).x;
}

constexpr int kPackThreads = 256;

struct PackBlock {
  int batch;
  int head;
  int first_key;
  int length;
  bool is_read;

  // Heads vary fastest, which follows memory when tokens are the outer axis, and costs nothing when not.
  template <int Dim>
  __device__ PackBlock(const PackParams<Dim>& params, uint32_t run, uint32_t kv_head)
      : batch(static_cast<int>(run / params.packed.blocks)),
        head(static_cast<int>(kv_head)),
        first_key(static_cast<int>(run % params.packed.blocks) * kPackedKeys),
        length(params.schedule.closed_length(batch)),
        is_read(first_key < max(length, 1)) {
    const uint32_t* used = params.used_blocks(batch, head);
    if (used != nullptr && !BlockBits::has(used, first_key / kPackedKeys)) length = 0;
  }

  template <int Dim>
  __device__ int64_t index(const PackedKv<Dim>& packed) const {
    return packed.block_index(batch, head, first_key);
  }
};

// A warp takes the 16 keys of one scale, a block's `part`, and each lane 16 channels of some of them.
template <int Dim, class T, bool Integer, bool Rotated>
__device__ inline void pack_keys(const PackParams<Dim>& params, const PackBlock& block, int part) {
  constexpr int kLanesPerKey = Dim / 16;
  constexpr int kPasses = 16 * kLanesPerKey / 32;
  const int lane = static_cast<int>(threadIdx.x % 32);
  const auto channel = [&](int i) { return i / 8 * (Dim / 2) + lane % kLanesPerKey * 8 + i % 8; };
  const auto key_of = [&](int pass) {
    const int member = pass * (32 / kLanesPerKey) + lane / kLanesPerKey;
    return part / 4 * 64 + member / 2 * 8 + part % 4 * 2 + member % 2;
  };
  const auto present = [&](int pass) { return block.first_key + key_of(pass) < block.length; };

  int keys[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) keys[pass] = block.first_key + key_of(pass);
  params.find_tokens(block.batch, block.length, keys);
  uint4 bits[kPasses][2];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    bits[pass][0] = params.key.load(block.batch, block.head, keys[pass], channel(0));
    bits[pass][1] = params.key.load(block.batch, block.head, keys[pass], channel(8));
  }
  if constexpr (Rotated)
    params.rotation.template apply<T, kLanesPerKey, 1>(
        bits, block.batch, [&](int pass) { return present(pass) ? block.first_key + key_of(pass) : 0; });
  ptx::wait_for_previous_grid();

  const HeadStatistics<Dim>& statistics =
      params.packed.statistics[params.packed.head_index(block.batch, block.head)];
  float mean[16];
  float narrow[16];
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    *reinterpret_cast<float4*>(mean + i) = *reinterpret_cast<const float4*>(statistics.mean + channel(i));
    *reinterpret_cast<float4*>(narrow + i) = *reinterpret_cast<const float4*>(statistics.spread + channel(i));
  }
#pragma unroll
  for (float& value : narrow) value = ptx::reciprocal(value);

  // The smoothed keys wait for their scale as bf16, in half the registers.
  uint32_t smoothed[kPasses][8];
  uint32_t largest = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    float v[16];
    unpack8<T>(bits[pass][0], v);
    unpack8<T>(bits[pass][1], v + 8);
    const uint32_t kept = present(pass) ? 0xffffffffU : 0;
#pragma unroll
    for (int i = 0; i < 16; i += 2) {
      smoothed[pass][i / 2] = kept & tile::pack2<tile::bf16>((v[i] - mean[i]) * narrow[i],
                                                             (v[i + 1] - mean[i + 1]) * narrow[i + 1]);
      largest = larger_magnitudes(largest, smoothed[pass][i / 2]);
    }
  }
  const float scale = params.packed.scale(warp_amax(larger_half<tile::bf16>(largest)), kLargestCode<Integer>);
  if (lane == 0) params.packed.scales[block.index(params.packed) * 4 + part % 4].keys[part / 4] = scale;

  std::byte* image = params.packed.keys + block.index(params.packed) * PackedKv<Dim>::kBlockBytes;
  const float inverse = ptx::reciprocal(scale);
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto word = [&](int i) {
      const float2 low = tile::unpack2<tile::bf16>(smoothed[pass][i]);
      const float2 high = tile::unpack2<tile::bf16>(smoothed[pass][i + 4]);
      return encode4<Integer>(low.x, low.y, high.x, high.y, inverse);
    };
    *reinterpret_cast<uint4*>(image + tile::swizzled<Dim>(key_of(pass), 2 * channel(0))) = {word(0), word(1),
                                                                                            word(2), word(3)};
  }
}

// Transposes through shared memory. Rows are placed there so that ldmatrix hands each thread one
// channel of a whole run of 16 keys, already in fragment order.
template <int Dim, class T>
__device__ inline void pack_values(const PackParams<Dim>& params, const PackBlock& block) {
  constexpr int kChunks = Dim / 8;
  constexpr int kLoads = kPackedKeys * kChunks / kPackThreads;
  constexpr int kOctets = Dim / 64;  // of channels, per warp
  __shared__ uint4 rows[kPackedKeys][kChunks + 1];
  __shared__ float warp_amaxes[kPackThreads / 32];
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int lane = static_cast<int>(threadIdx.x % 32);

  uint4 bits[kLoads];
  int keys[kLoads];
  const int chunk = static_cast<int>(threadIdx.x % kChunks);
  const auto key_of = [&](int load) { return static_cast<int>(load * kPackThreads + threadIdx.x) / kChunks; };
#pragma unroll
  for (int load = 0; load < kLoads; ++load) keys[load] = block.first_key + key_of(load);
  params.find_tokens(block.batch, block.length, keys);
#pragma unroll
  for (int load = 0; load < kLoads; ++load)
    bits[load] = params.value.load(block.batch, block.head, keys[load], chunk * 8);
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const int key = key_of(load);
    const int matrix = key % 8 / 2 * 2 + key / 8 % 2;
    rows[key / 64 * 64 + matrix * 8 + key / 16 % 4 * 2 + key % 2][chunk] = bits[load];
  }
  ptx::wait_for_previous_grid();
  __syncthreads();

  const HeadStatistics<Dim>& statistics =
      params.packed.statistics[params.packed.head_index(block.batch, block.head)];
  uint4 held[kOctets][4];
  float inverse[kOctets];
  float amax = 0;
  bool finite = true;  // `amax` may overflow all the same
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    inverse[octet] = 1 / statistics.value_scale[(warp * kOctets + octet) * 8 + lane / 4];
    uint32_t largest = 0;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const uint4 four =
          ptx::load_matrices_transposed(ptx::shared_address(&rows[part * 32 + lane][warp * kOctets + octet]));
      held[octet][part] = four;
      for (const uint32_t pair : {four.x, four.y, four.z, four.w}) largest = larger_magnitudes(largest, pair);
    }
    amax = ptx::max_or_nan(amax, larger_half<T>(largest) * inverse[octet]);
    finite = finite && isfinite(larger_half<T>(largest));
  }
  amax = warp_amax(amax);
  if (lane == 0) warp_amaxes[warp] = amax;
  __syncthreads();
  amax = warp_amax(warp_amaxes[lane % (kPackThreads / 32)]);
  const float factor = isfinite(amax) ? PackedKv<Dim>::round_up_to_power(fmaxf(amax / 448, 1)) : NAN;
  if (threadIdx.x < 4) params.packed.scales[block.index(params.packed) * 4 + threadIdx.x].values = factor;
  if (!finite && params.ordered())
    atomicMin(params.packed.finite_keys + params.packed.head_index(block.batch, block.head), block.first_key);

  std::byte* image = params.packed.values + block.index(params.packed) * PackedKv<Dim>::kBlockBytes;
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const float multiplier = inverse[octet] * ptx::reciprocal(factor);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float v[16];
      unpack8<T>(held[octet][2 * half], v);
      unpack8<T>(held[octet][2 * half + 1], v + 8);
      const auto word = [&](int i) { return encode4<false>(v[i], v[i + 1], v[i + 2], v[i + 3], multiplier); };
      const uint32_t offset =
          tile::swizzled<kPackedKeys>((warp * kOctets + octet) * 8 + lane / 4, half * 64 + lane % 4 * 16);
      *reinterpret_cast<uint4*>(image + offset) = {word(0), word(4), word(8), word(12)};
    }
  }
}

// One block per tensor, KV head and 128 keys. The launches before let it start only when the caller's
// tensors are final, so it reads them at once, and waits for the statistics alone.
template <int Dim, class T, bool Integer, bool Rotated>
__global__ void __launch_bounds__(kPackThreads, Rotated ? 2 : 3)
    pack_kernel(const __grid_constant__ PackParams<Dim> params) {
  ptx::release_next_grid();
  constexpr uint32_t kWarps = kPackThreads / 32;
  const uint32_t heads = params.packed.heads;
  const uint32_t run = blockIdx.x / 2 / heads;
  const uint32_t head = blockIdx.x / 2 % heads;
  if (blockIdx.x % 2 == 0) {
    // The warps take the same keys of several heads, and so find RoPE's angles in L1.
    const uint32_t warp = head * kWarps + ptx::uniform(static_cast<int>(threadIdx.x / 32));
    const PackBlock block(params, run, warp % heads);
    if (block.is_read) pack_keys<Dim, T, Integer, Rotated>(params, block, static_cast<int>(warp / heads));
  } else if (const PackBlock block(params, run, head); block.is_read) {
    pack_values<Dim, T>(params, block);
  }
}

}  // namespace nb::gpu::sm90
