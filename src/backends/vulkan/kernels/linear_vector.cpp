// Linear for a few rows, with K split among a workgroup's threads: shaders/linear_vector.comp.
#include "backends/vulkan/kernels/kernels.hpp"
#include "backends/vulkan/kernels/linear_plan.hpp"
#include "backends/vulkan/kernels/spirv.hpp"

namespace nb::vulkan {
namespace {

constexpr int kMaxRows = 16;

struct Shape {
  int rows;
  int columns;
  int threads;
};
constexpr std::array kShapes{Shape{1, 4, 128}, Shape{1, 4, 32}, Shape{2, 4, 128}, Shape{4, 4, 64}};

Refusal refuses(const LinearProblem& problem, const Device& /*device*/) {
  if (problem.m > kMaxRows) return text("takes at most {} rows", kMaxRows);
  return refuses_linear(problem);
}

std::vector<LinearVariant> variants(const LinearProblem& problem, const Device& device) {
  const Traits traits = traits_of(device);
  const bool dot = traits.integer_dot && has_integer_codes(problem);
  std::vector<LinearVariant> list;
  for (const auto& [rows, columns, threads] : kShapes) {
    const int tile_k = threads * kPiece;
    const double rounds = ceil_div(problem.k, tile_k);
    const double instructions =
        (dot ? 1 + 0.9 * rows : 2.5 + 1.3 * rows) * columns * tile_k * rounds + 100.0 * threads;
    const double groups = ceil_div(problem.m, rows) * ceil_div(problem.n, columns);
    list.push_back({.config = {text("{}x{}-t{}", rows, columns, threads),
                               Cost::of_grid(device, groups, instructions / 100, 400 * rounds) +
                                   Cost::of_reading(device, weight_bytes(problem) / 2),
                               {rows, columns, tile_k}},
                    .code = dot ? spirv::kLinearVectorDot : spirv::kLinearVector,
                    .threads = threads,
                    .constants = words(rows, columns)});
  }
  add_textures(list, problem, traits);
  return list;
}

}  // namespace

LinearVariant routed_variant(const LinearProblem& problem, const Device& device) {
  std::vector<LinearVariant> list = variants(problem, device);
  std::erase_if(list, [](const LinearVariant& each) { return each.texture || each.config.tile[0] != 1; });
  LinearVariant best =
      std::ranges::min(list, {}, [](const LinearVariant& each) { return each.config.seconds; });
  best.constants.push_back(1);
  return best;
}

constinit const Kernel<Linear> kLinearVector =
    kernel_of<LinearPlan, variants>("linear_vector", refuses, Linear{}, kLinearTakes);

}  // namespace nb::vulkan
