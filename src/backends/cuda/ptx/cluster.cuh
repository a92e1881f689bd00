// Reading the shared memory of the cluster's other blocks. From sm_90.
#pragma once

#include <cuda/ptx>

namespace nb::gpu::ptx {

// The twin of `address` in that block.
template <class T>
__device__ inline const T* in_block(uint32_t rank, const T* address) {
  return static_cast<const T*>(__cluster_map_shared_rank(address, rank));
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
