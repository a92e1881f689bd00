// Reaching the shared memory of the cluster's other blocks. From sm_90.
#pragma once

#include <cuda/ptx>

#include "backends/cuda/ptx/mbarrier.cuh"

namespace nb::gpu::ptx {

// The twin of `address` in that block.
template <class T>
__device__ inline const T* in_block(uint32_t rank, const T* address) {
  return static_cast<const T*>(__cluster_map_shared_rank(address, rank));
}

// Stores at the twin of a shared address in that block, and counts the bytes on its twin of `done`.
__device__ inline void send_if(bool wanted, uint32_t rank, uint32_t to, float4 value, Barrier& done) {
  asm volatile(
      "{.reg .pred p; .reg .b32 to, done; setp.ne.b32 p, %7, 0;"
      " mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 done, %2, %0;"
      " @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, "
      "[done];}" ::"r"(rank),
      "r"(to), "r"(shared_address(&done.state)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
      "r"(static_cast<int>(wanted))
      : "memory");
}

// The two halves of the cluster's barrier. Threads that have exited count as arrived.
__device__ inline void cluster_arrive() { cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed); }
__device__ inline void cluster_wait() { cuda::ptx::barrier_cluster_wait(); }

// Orders no writes but those that publish_barriers() covers, and so needs no fence.
__device__ inline void cluster_sync_relaxed() {
  cluster_arrive();
  cluster_wait();
}

// Orders each block's writes to its own shared memory, with a fence that need not wait for global memory.
__device__ inline void cluster_sync_shared() {
  cuda::ptx::fence_sync_restrict(cuda::ptx::sem_release, cuda::ptx::space_shared, cuda::ptx::scope_cluster);
  cluster_sync_relaxed();
}

}  // namespace nb::gpu::ptx
