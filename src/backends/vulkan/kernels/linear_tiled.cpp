// Linear in register tiles, for any device: shaders/linear_tiled.comp.
#include "backends/vulkan/kernels/kernels.hpp"
#include "backends/vulkan/kernels/linear_plan.hpp"
#include "backends/vulkan/kernels/spirv.hpp"

namespace nb::vulkan {
namespace {

constexpr int kAcross = 16;  // threads

// One thread's outputs, and the threads down the workgroup.
struct Shape {
  int columns;
  int rows;
  int down;
};
constexpr std::array kShapes{Shape{4, 4, 8}, Shape{4, 3, 8}, Shape{8, 8, 8}};

Refusal refuses(const LinearProblem& problem, const Device& /*device*/) { return refuses_linear(problem); }

std::vector<LinearVariant> variants(const LinearProblem& problem, const Device& device) {
  const Traits traits = traits_of(device);
  const bool dot = traits.integer_dot && has_integer_codes(problem);
  std::vector<LinearVariant> list;
  for (const auto& [columns, rows, down] : kShapes) {
    const Staging staging{rows * down, columns * kAcross, dot ? 128 : 32, dot ? 1 : 4};
    const int step = staging.step(problem, staging.k);
    const int64_t shared_bytes = staging.shared_bytes(problem, step);
    if (shared_bytes > device.shared_memory) continue;
    // Per quad of K, a thread has four multiplications for each output and a load for each operand.
    const int quads = staging.k * staging.element_bytes / kQuadBytes;
    const double clocks = down * kAcross * quads * (4.0 * rows * columns + 8.0 * (rows + columns)) / 100;
    add_splits(list,
               {.config = {.name = text("{}x{}", columns, rows), .tile = {staging.m, staging.n, staging.k}},
                .code = dot ? spirv::kLinearTiledDot : spirv::kLinearTiled,
                .threads = down * kAcross,
                .constants = words(staging.m, staging.n, staging.k, step, rows, columns)},
               problem, device, shared_bytes, clocks);
  }
  add_textures(list, problem, traits);
  return list;
}

}  // namespace

constinit const Kernel<Linear> kLinearTiled =
    kernel_of<LinearPlan, variants>("linear_tiled", refuses, Linear{}, kLinearTakes);

}  // namespace nb::vulkan
