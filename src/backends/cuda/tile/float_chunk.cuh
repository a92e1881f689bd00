// Eight neighbouring floats of a row, moved as vectors of 16 bytes.
#pragma once

#include "backends/cuda/tile/element.cuh"

namespace nb::gpu::tile {

struct FloatChunk {
  static constexpr int kSize = 8;

  float values[kSize];

  // Of bf16 or f16.
  __device__ static FloatChunk unpack(DType dtype, uint4 bits) {
    const float2 a = unpack2(dtype, bits.x), b = unpack2(dtype, bits.y);
    const float2 c = unpack2(dtype, bits.z), d = unpack2(dtype, bits.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  // Of any float type. `index` counts elements.
  __device__ static FloatChunk load(const void* base, DType dtype, int64_t index) {
    if (dtype != DType::f32)
      return unpack(dtype, *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(base) + index));
    const auto* vectors = reinterpret_cast<const float4*>(static_cast<const float*>(base) + index);
    const float4 a = vectors[0], b = vectors[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  // The same in two steps, so that several loads can be on their way at once. A null `base` gives zeros.
  struct Fetched {
    uint4 bits[2];

    Fetched() = default;
    __device__ Fetched(const void* base, DType dtype) {
      const auto* vectors = static_cast<const uint4*>(base);
      bits[0] = base != nullptr ? vectors[0] : uint4{};
      bits[1] = base != nullptr && dtype == DType::f32 ? vectors[1] : uint4{};
    }
    __device__ FloatChunk floats(DType dtype) const {
      if (dtype != DType::f32) return unpack(dtype, bits[0]);
      FloatChunk chunk;
      memcpy(chunk.values, bits, sizeof bits);
      return chunk;
    }
  };

  __device__ uint4 pack(DType dtype) const {
    return {pack2(dtype, values[0], values[1]), pack2(dtype, values[2], values[3]),
            pack2(dtype, values[4], values[5]), pack2(dtype, values[6], values[7])};
  }

  __device__ float squares(float around = 0) const {
    float sum = 0;
#pragma unroll
    for (const float value : values) sum = fmaf(value - around, value - around, sum);
    return sum;
  }

  // RoPE, given what each channel's pair holds of the other: -b for a, and a for b.
  __device__ void turn(const FloatChunk& cos, const FloatChunk& sin, const FloatChunk& turned) {
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      values[i] = fmaf(values[i], cos.values[i], turned.values[i] * sin.values[i]);
  }
  __device__ FloatChunk turned_neighbours() const {
    FloatChunk turned;
#pragma unroll
    for (int i = 0; i < kSize; ++i) turned.values[i] = i % 2 == 0 ? -values[i + 1] : values[i - 1];
    return turned;
  }
  // By a whole warp, in which each `lanes` neighbours hold a head, whose halves are `reach` lanes apart.
  __device__ FloatChunk turned_halves(int reach, int lanes) const {
    const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
    FloatChunk turned = *this;
    turned.apply([=](float value) {
      return __shfl_sync(0xffffffffU, lane < reach ? value : -value, lane + (lane < reach ? reach : -reach),
                         lanes);
    });
    return turned;
  }

  // Replaces each value by change(value), or by change(value, other's).
  template <class Change>
  __device__ void apply(Change change) {
#pragma unroll
    for (float& value : values) value = change(value);
  }
  template <class Change>
  __device__ void apply(const FloatChunk& other, Change change) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = change(values[i], other.values[i]);
  }
};

}  // namespace nb::gpu::tile
