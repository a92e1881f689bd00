// A barrier in shared memory that counts arrivals and bytes. From sm_90.
#pragma once

#include <cuda/ptx>

#include "backends/cuda/ptx/control.cuh"

namespace nb::gpu::ptx {

struct Barrier {
  uint64_t state;

  __device__ void init(uint32_t arrivals) { cuda::ptx::mbarrier_init(&state, arrivals); }
  __device__ void arrive() { cuda::ptx::mbarrier_arrive(&state); }

  // Arrives, and holds the phase open until copies of this many bytes have landed too.
  __device__ void arrive_expecting(uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state, bytes);
  }

  // Arrives on this barrier's twin in another block of the cluster. <cuda/ptx> has only the form
  // with cluster scope, whose fence costs more than a main loop can pay; this one orders no writes.
  __device__ void arrive_in_block(uint32_t rank) {
    asm volatile(
        "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(shared_address(&state)),
        "r"(rank)
        : "memory");
  }

  __device__ bool has_completed(uint32_t parity) {
    return cuda::ptx::mbarrier_test_wait_parity(&state, parity);
  }

  // Returns once the phase of this parity has completed.
  __device__ void wait(uint32_t parity) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&state, parity)) {
    }
  }
  // The same for bytes that other blocks of the cluster store.
  __device__ void wait_for_cluster(uint32_t parity) {
    while (!cuda::ptx::mbarrier_try_wait_parity(cuda::ptx::sem_acquire, cuda::ptx::scope_cluster, &state,
                                                parity)) {
    }
  }
  // For long waits: a spinning thread takes issue slots and power from the others.
  __device__ void wait_asleep(uint32_t parity, unsigned nap_nanoseconds) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&state, parity)) __nanosleep(nap_nanoseconds);
  }
};

// Between initialising barriers and the block's or cluster's first synchronisation.
__device__ inline void publish_barriers() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
}

}  // namespace nb::gpu::ptx
