// Copies by the TMA unit, each issued by one thread. Coordinates run from the innermost axis outward.
#pragma once

#include <cuda.h>

#include "backends/cuda/ptx/mbarrier.cuh"

namespace nb::gpu::ptx {

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

template <int Rank>
__device__ inline void tma_load(void* to, const CUtensorMap& map, const int32_t (&at)[Rank], Barrier& done) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, to, &map, at,
                                  &done.state);
}

// Lands at the same offset, and signals the same barrier, in every block whose bit is set.
template <int Rank>
__device__ inline void tma_multicast(void* to, const CUtensorMap& map, const int32_t (&at)[Rank],
                                     Barrier& done, uint16_t blocks) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, to, &map, at,
                                  &done.state, blocks);
}

// Contiguous bytes; the size and both addresses are multiples of 16.
__device__ inline void bulk_load(void* to, const void* from, uint32_t bytes, Barrier& done) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_cluster, cuda::ptx::space_global, to, from, bytes, &done.state);
}

// These only draw bytes into L2: a box of a tensor, or a run under bulk_load's rules.
__device__ inline void tma_prefetch(const CUtensorMap& map, int32_t column, int32_t row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column),
               "r"(row));
}
__device__ inline void tma_prefetch(const CUtensorMap& map, const int32_t (&at)[4]) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at[0]),
               "r"(at[1]), "r"(at[2]), "r"(at[3]));
}
__device__ inline void bulk_prefetch(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

template <int Rank>
__device__ inline void tma_store(const CUtensorMap& map, const int32_t (&at)[Rank], const void* from) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, at, from);
}

__device__ inline void commit_stores() { cuda::ptx::cp_async_bulk_commit_group(); }

// Returns when all but the latest `Pending` groups of stores have read their shared memory.
template <int Pending = 0>
__device__ inline void wait_for_store_reads() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<Pending>{});
}

// Each thread calls this after writing shared memory that the TMA unit or wgmma reads next.
__device__ inline void fence_async_shared() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

}  // namespace nb::gpu::ptx
