// What the passes around the main loop share: rows of 16-bit heads, and a warp's largest value.
#pragma once

#include "backends/cuda/ptx/matrix_copy.cuh"
#include "backends/cuda/ptx/optional_copy.cuh"
#include "backends/cuda/tile/element.cuh"
#include "backends/cuda/tile/quad.cuh"

namespace nb::gpu::sm90 {

// A [batch, heads, tokens, dim] tensor whose rows are aligned vectors.
struct HeadSource {
  std::byte* data;
  int64_t pitches[3];
  int dim;

  static HeadSource of(const TensorView& tensor) {
    return {tensor.data(),
            {tensor.pitch(0), tensor.pitch(1), tensor.pitch(2)},
            static_cast<int>(tensor.sizes[3])};
  }

  __device__ std::byte* at(int batch, int head, int token, int channel) const {
    return data + batch * pitches[0] + head * pitches[1] + 2 * channel + token * pitches[2];
  }

  // Eight channels; zeros past the head's dim, and for a negative token.
  __device__ uint4 load(int batch, int head, int token, int channel) const {
    const std::byte* from = at(batch, head, token, channel);
    return (channel < dim) & (token >= 0) ? *reinterpret_cast<const uint4*>(from) : uint4{};
  }
  // The same into shared memory, without waiting.
  __device__ void copy(int batch, int head, int token, int channel, uint4* to) const {
    ptx::copy_16_or_zeros(ptx::shared_address(to), at(batch, head, token, channel),
                          (channel < dim) & (token >= 0));
  }
  __device__ void store(int batch, int head, int token, int channel, uint4 bits) const {
    if (channel < dim) *reinterpret_cast<uint4*>(at(batch, head, token, channel)) = bits;
  }
};

// Magnitudes order as their bits do, with NaN on top.
__device__ inline float warp_amax(float amax) {
  return __uint_as_float(__reduce_max_sync(0xffffffffU, __float_as_uint(amax)));
}

}  // namespace nb::gpu::sm90
