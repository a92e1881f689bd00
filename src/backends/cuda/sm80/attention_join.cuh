// How a block of the streaming kernel ends: it joins its warps' results. Where the splits of a head are a
// cluster, each then sends its own to the first, which joins those in the same way.
#pragma once

#include "backends/cuda/ptx/cluster.cuh"
#include "backends/cuda/sm80/attention_step.cuh"

namespace nb::gpu::sm80 {

__device__ inline float exp_of(float x) { return ptx::exp2(x * tile::kLog2e); }

// Results over disjoint keys, in shared memory: the warps', and after them the splits'. Each row of one has
// its sums of weighted values, and then its mass, which gives their units.
template <int Dim>
class StreamParts {
 public:
  __device__ StreamParts(const AttentionParams& p, float* memory, ptx::Barrier& sent)
      : p_(p), memory_(memory), sent_(sent) {}

  __device__ float* sums(int part, int row) const {
    return memory_ + (part * p_.tile_rows + row) * Streaming::sum_pitch(Dim);
  }
  __device__ Mass& mass(int part, int row) const { return *reinterpret_cast<Mass*>(sums(part, row) + Dim); }

  // By all threads of a cluster, as it starts.
  __device__ void expect_splits(const StreamBlock& block) const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0 && block.split == 0) {
      sent_.init(1);
      sent_.arrive_expecting(p_.split.splits * block.rows * Streaming::sum_pitch(Dim) * sizeof(float));
      ptx::publish_barriers();
    }
    __syncwarp();
    ptx::cluster_arrive();
#endif
  }

  // By the whole block. A thread takes four channels of a row.
  __device__ void join(const StreamBlock& block, bool clustered) const {
    const auto warps = static_cast<int>(blockDim.x / 32);
    int first = 0;
    int end = warps;
#if __CUDA_ARCH__ >= 900
    if (clustered) ptx::cluster_wait();
#endif
    __syncthreads();
#pragma unroll 1
    for (bool sends = clustered;; sends = false) {
#pragma unroll 1
      for (auto at = static_cast<int>(4 * threadIdx.x); at < block.rows * Dim; at += 4 * 32 * warps) {
        const int row = at / Dim;
        const int channel = at % Dim;
        const int head = block.first_head + row;
        const float sink = p_.sinks && block.split == 0 && first == 0 ? __ldcg(p_.sinks + head) : -INFINITY;
        float4 values{};
        const Mass whole = add_up(first, end, row, channel, sink, values);
        if (sends) {
          send(true, sums(warps + block.split, row) + channel, values);
          send(channel == 0, sums(warps + block.split, row) + Dim, {whole.max, whole.sum});
        } else {
          store(block, clustered || p_.split.splits == 1, head, channel, whole, values);
        }
      }
      if (!sends || block.split != 0) return;
#if __CUDA_ARCH__ >= 900
      sent_.wait_for_cluster(0);
#endif
      first = warps;
      end = warps + p_.split.splits;
    }
  }

 private:
  __device__ Mass add_up(int first, int end, int row, int channel, float sink, float4& values) const {
    Mass whole{fmaxf(sink, -FLT_MAX), 0};
#pragma unroll 2
    for (int part = first; part < end; ++part) whole.max = fmaxf(whole.max, mass(part, row).max);
    whole.sum = exp_of(sink - whole.max);
#pragma unroll 2
    for (int part = first; part < end; ++part) {
      const float factor = exp_of(mass(part, row).max - whole.max);
      whole.sum = fmaf(mass(part, row).sum, factor, whole.sum);
      add_scaled(values, *reinterpret_cast<const float4*>(sums(part, row) + channel), factor);
    }
    return whole;
  }

  __device__ void send([[maybe_unused]] bool wanted, [[maybe_unused]] const float* to,
                       [[maybe_unused]] float4 values) const {
#if __CUDA_ARCH__ >= 900
    ptx::send_if(wanted, 0, ptx::shared_address(to), values, sent_);
#endif
  }

  // Into the output, or else for the merge.
  __device__ void store(const StreamBlock& block, bool is_final, int head, int channel, Mass mass,
                        float4 values) const {
    const float inverse = mass.sum == 0 ? 0 : ptx::reciprocal(mass.sum);
    values = {values.x * inverse, values.y * inverse, values.z * inverse, values.w * inverse};
    const int64_t index = int64_t{block.batch} * p_.heads() + head + block.split * p_.all_rows();
    if (is_final) {
      reinterpret_cast<uint2*>(p_.out.at(block.batch, head, 0))[channel / 4] = {
          tile::pack2(p_.dtype, values.x, values.y), tile::pack2(p_.dtype, values.z, values.w)};
      if (p_.lse && channel == 0) p_.lse[index] = lse_of(mass);
    } else {
      *reinterpret_cast<float4*>(p_.split.rows + index * p_.split.pitch + channel) = values;
      if (channel == 0) p_.split.masses[index] = mass;
    }
  }

  const AttentionParams& p_;
  float* memory_;
  ptx::Barrier& sent_;
};

}  // namespace nb::gpu::sm80
