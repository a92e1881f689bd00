// A ring of shared-memory stages between a producer and its consumers.
#pragma once

#include "backends/cuda/ptx/mbarrier.cuh"

namespace nb::gpu::tile {

// A place in the ring. Each side keeps its own, starting from zero.
template <int Stages>
struct Cursor {
  uint32_t stage = 0;
  uint32_t lap = 0;  // its parity

  // A ring may use fewer stages than it has barriers for.
  __device__ void advance(uint32_t stages = Stages) {
    if (++stage == stages) {
      stage = 0;
      lap ^= 1;
    }
  }
  __device__ void skip(uint32_t count, uint32_t stages = Stages) {
    stage += count;
    lap ^= stage / stages & 1;
    stage %= stages;
  }
};

template <int Stages>
struct Pipeline {
  ptx::Barrier full[Stages];
  ptx::Barrier empty[Stages];

  // By one thread. `consumers` is the number of releases that free a stage.
  __device__ void init(uint32_t consumers, uint32_t producers = 1) {
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(consumers);
    }
  }

  // Producer: waits until the stage is free, and returns the barrier for copies of `bytes` into it.
  __device__ ptx::Barrier& acquire(Cursor<Stages> at, uint32_t bytes) {
    wait_until_free(at);
    full[at.stage].arrive_expecting(bytes);
    return full[at.stage];
  }
  __device__ void wait_until_free(Cursor<Stages> at) { empty[at.stage].wait(at.lap ^ 1); }

  // Consumers.
  __device__ void wait(Cursor<Stages> at) { full[at.stage].wait(at.lap); }
  __device__ void release(Cursor<Stages> at) { empty[at.stage].arrive(); }
  __device__ void release_in_block(Cursor<Stages> at, uint32_t rank) {
    empty[at.stage].arrive_in_block(rank);
  }
};

}  // namespace nb::gpu::tile
