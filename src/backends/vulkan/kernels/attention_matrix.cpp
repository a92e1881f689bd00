// Attention on cooperative matrices: shaders/attention_matrix.comp.
#include "backends/vulkan/kernels/attention_plan.hpp"
#include "backends/vulkan/kernels/kernels.hpp"
#include "backends/vulkan/kernels/spirv.hpp"
#include "backends/vulkan/runtime/traits.hpp"

namespace nb::vulkan {
namespace {

struct Shape {
  int subgroups;
  int keys;
};
constexpr std::array kShapes{Shape{8, 64}, Shape{8, 32}, Shape{4, 32}, Shape{2, 32}};
constexpr double kRoundClocks = 300;  // for its barriers

int64_t shared_bytes(const MatrixShape& matrix, int rows, int keys, int dim, int value_dim) {
  return keys * 2 * (dim + value_dim + kQuadBytes) + rows * 4 * (matrix.n + 2) + kQuadBytes;
}

std::vector<AttentionVariant> variants(const AttentionProblem& problem, const Device& device) {
  const Traits traits = traits_of(device);
  std::vector<AttentionVariant> list;
  if (!traits.matrices.contains(problem.dtype)) return list;
  const MatrixShape matrix = traits.matrices.at(problem.dtype);
  // Lanes share a matrix's rows evenly, in quads, and bf16 can number its elements.
  if (matrix.n != matrix.k || kPiece % matrix.n != 0 || matrix.n < 8 || matrix.m > kPiece ||
      traits.subgroup_size % matrix.m != 0 || matrix.m * matrix.n % (4 * traits.subgroup_size) != 0)
    return list;
  const int dim = padded_dim(problem.dim, kPiece);
  const int value_dim = padded_dim(problem.value_dim, kPiece);

  for (const auto& [subgroups, keys] : kShapes) {
    const int rows = subgroups * matrix.m;
    const int threads = subgroups * traits.subgroup_size;
    if (threads > traits.max_threads ||
        shared_bytes(matrix, rows, keys, dim, value_dim) > device.shared_memory)
      continue;
    const double products = rows * keys * (dim + value_dim) / (traits.software ? 1.0 : 1000.0);
    const double shared_traffic = (subgroups + 4) * keys * (dim + value_dim) * 2 / 128.0;
    AttentionVariant variant{
        .config = {.name = text("{}x{}-g{}", rows, keys, subgroups), .tile = {rows, keys, 1}},
        .code = problem.dtype == DType::f16 ? spirv::kAttentionMatrixF16 : spirv::kAttentionMatrixBf16,
        .threads = threads,
        .dim_step = kPiece,
        // shaders/matrices.glsl's constants start at 12.
        .constants = words(0, 0, 0, matrix.m, matrix.n, matrix.k, traits.subgroup_size),
        .full_subgroups = true};
    add_splits(list, variant, problem, device, products + shared_traffic + kRoundClocks);
  }
  return list;
}

Refusal refuses(const AttentionProblem& problem, const Device& device) {
  if (variants(problem, device).empty())
    return "needs cooperative matrices of the query's type that fit its tiles";
  return refuses_attention(problem);
}

}  // namespace

constinit const Kernel<Attention> kAttentionMatrix =
    kernel_of<AttentionPlan, variants>("attention_matrix", refuses, Attention{}, kAttentionTakes);

}  // namespace nb::vulkan
