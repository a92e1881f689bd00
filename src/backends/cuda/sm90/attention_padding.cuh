// The pass that reads a mask of keys, the same for all heads and queries, and finds whether it only pads.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/tile/attention_schedule.hpp"
#include "backends/cuda/tile/element.cuh"

namespace nb::gpu::sm90 {

struct KeyMask {
  const void* data;
  DType dtype;
  int keys;
  int64_t batch_stride;
  int64_t key_stride;

  // What the mask adds to a key's scores.
  __device__ float bias(int batch, int key) const {
    const int64_t index = batch * batch_stride + key * key_stride;
    if (dtype != DType::boolean) return tile::load_float(data, dtype, index);
    return static_cast<const uint8_t*>(data)[index] != 0 ? 0 : -INFINITY;
  }
};

constexpr int kPaddingThreads = 1024;

// One block per batch entry.
template <int Threads>
__global__ void __launch_bounds__(Threads) padding_kernel(KeyMask mask, tile::Padding* paddings) {
  struct Tally {
    int begin;
    int end;
    int untouched;
  };
  ptx::wait_for_previous_grid();
  ptx::release_next_grid();
  Tally tally{mask.keys, 0, 0};
  const auto join = [](const Tally& a, const Tally& b) {
    return Tally{min(a.begin, b.begin), max(a.end, b.end), a.untouched + b.untouched};
  };
#pragma unroll 4
  for (int key = static_cast<int>(threadIdx.x); key < mask.keys; key += Threads) {
    const float bias = mask.bias(static_cast<int>(blockIdx.x), key);
    if (bias != -INFINITY) tally = join(tally, {key, key + 1, bias == 0});
  }
  tally = cub::BlockReduce<Tally, Threads>().Reduce(tally, join);
  if (threadIdx.x == 0)
    paddings[blockIdx.x] = {{tally.begin, tally.end}, tally.untouched < tally.end - tally.begin};
}

}  // namespace nb::gpu::sm90
