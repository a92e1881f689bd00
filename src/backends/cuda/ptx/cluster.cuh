// Writes to the shared memory of another block of the cluster. From sm_90.
#pragma once

#include "backends/cuda/ptx/mbarrier.cuh"

namespace nb::gpu::ptx {

// Stores at the twin of `to` in that block, and counts the 16 bytes on the twin of `landed`.
__device__ inline void send_to_block(uint32_t rank, float4* to, float4 values, Barrier& landed) {
  asm volatile(
      "{.reg .b32 to, landed; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 landed, %1, %2;"
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3,%4,%5,%6}, [landed];}" ::
          "r"(shared_address(to)),
      "r"(shared_address(&landed.state)), "r"(rank), "f"(values.x), "f"(values.y), "f"(values.z),
      "f"(values.w)
      : "memory");
}

}  // namespace nb::gpu::ptx
