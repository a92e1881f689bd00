// Causal bf16 attention on buffers that stay on a CUDA device.
#include <cuda_runtime.h>

#include <bit>
#include <cstdio>
#include <narrowbit/narrowbit.hpp>

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::shared_ptr<void> device_memory(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return {memory, cudaFree};
}

}  // namespace

int main() try {
  constexpr int64_t kHeads = 8, kTokens = 1024, kDim = 128;
  constexpr uint16_t kTwo = 0x4000;  // in bf16
  std::vector<uint16_t> host(kHeads * kTokens * kDim, kTwo);
  const size_t bytes = host.size() * sizeof(uint16_t);
  const auto input = device_memory(bytes);
  const auto output = device_memory(bytes);
  check(cudaMemcpy(input.get(), host.data(), bytes, cudaMemcpyHostToDevice));

  const narrowbit::Tensor x(input.get(), narrowbit::kBF16, {1, kHeads, kTokens, kDim}, {kDLCUDA, 0});
  const narrowbit::Tensor y(output.get(), narrowbit::kBF16, {1, kHeads, kTokens, kDim}, {kDLCUDA, 0});
  nb_call_info info{};
  narrowbit::Context context(device_memory, {.stream = cudaStreamPerThread, .info = &info});
  context.attention({.query = x, .key = x, .value = x, .out = y, .is_causal = 1});
  check(cudaStreamSynchronize(cudaStreamPerThread));

  check(cudaMemcpy(host.data(), output.get(), bytes, cudaMemcpyDeviceToHost));
  std::printf("%s %s: y = %g\n", info.backend, info.kernel, std::bit_cast<float>(host.back() << 16));  // 2
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
