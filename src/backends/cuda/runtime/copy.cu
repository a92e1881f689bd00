// A copy, 16 bytes per thread. In a graph, cudaMemcpyAsync falls a fifth short of the memory's rate,
// which would flatter every kernel that is measured against a copy.
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/runtime/copy.hpp"

namespace nb::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void copy_kernel(uint4* __restrict__ to, const uint4* __restrict__ from, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  ptx::wait_for_previous_grid();
  if (index < count) to[index] = from[index];
}

}  // namespace

void copy_bytes(const Queue& queue, std::byte* to, const std::byte* from, int64_t bytes) {
  const uintptr_t places = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes;
  if (bytes == 0 || places % sizeof(uint4) != 0 || queue.device().architecture < 80) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, queue.stream()), "copying");
    return;
  }
  const auto count = static_cast<int64_t>(bytes / sizeof(uint4));
  queue.launch(copy_kernel,
               {.grid = static_cast<unsigned>(ceil_div(count, kThreads)), .block = kThreads, .overlap = true},
               reinterpret_cast<uint4*>(to), reinterpret_cast<const uint4*>(from), count);
}

}  // namespace nb::gpu
