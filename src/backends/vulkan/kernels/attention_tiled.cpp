// Attention in f32 register tiles, for any device: shaders/attention_tiled.comp.
#include "backends/vulkan/kernels/attention_plan.hpp"
#include "backends/vulkan/kernels/kernels.hpp"
#include "backends/vulkan/kernels/spirv.hpp"

namespace nb::vulkan {
namespace {

constexpr int kThreads = 128;
constexpr int kKeys = 32;
constexpr int kChunk = 32;
constexpr int kMaxSums = 64;  // per thread

Refusal refuses(const AttentionProblem& problem, const Device& /*device*/) {
  return refuses_attention(problem);
}

std::vector<AttentionVariant> variants(const AttentionProblem& problem, const Device& device) {
  const int value_dim = padded_dim(problem.value_dim, kChunk);
  std::vector<AttentionVariant> list;
  for (const int rows : {64, 32, 16}) {
    if (rows * value_dim > kMaxSums * kThreads) continue;
    const double clocks = (rows + 32.0) * kKeys * (padded_dim(problem.dim, kChunk) + value_dim) / 80;
    add_splits(list,
               {.config = {.name = text("{}x{}", rows, kKeys), .tile = {rows, kKeys, 1}},
                .code = spirv::kAttentionTiled,
                .threads = kThreads,
                .dim_step = kChunk},
               problem, device, clocks);
  }
  return list;
}

}  // namespace

constinit const Kernel<Attention> kAttentionTiled =
    kernel_of<AttentionPlan, variants>("attention_tiled", refuses, Attention{}, kAttentionTakes);

}  // namespace nb::vulkan
