// Linear on cooperative matrices: shaders/linear_matrix.comp.
#include "backends/vulkan/kernels/kernels.hpp"
#include "backends/vulkan/kernels/linear_plan.hpp"
#include "backends/vulkan/kernels/spirv.hpp"

namespace nb::vulkan {
namespace {

constexpr int64_t kMaxIntegerColumns = (int64_t{1} << 31) / (128 * 128) - 1;  // of one i32 sum

// Counted in matrices, so that a thread's share is much the same whatever their shape.
struct Shape {
  int rows;  // a subgroup's
  int columns;
  int depth;
  int down;  // subgroups
  int across;
};
constexpr std::array kShapes{Shape{4, 4, 2, 2, 2}, Shape{4, 4, 2, 2, 4}, Shape{2, 2, 4, 4, 4},
                             Shape{4, 2, 2, 1, 4}, Shape{2, 1, 4, 1, 4}, Shape{1, 1, 4, 1, 4}};

// Shared memory is addressed in quads.
bool usable(const Traits& traits, DType operand) {
  return traits.matrices.contains(operand) &&
         traits.matrices.at(operand).k * size_of(operand) % kQuadBytes == 0;
}

// The type that holds both sides' codes exactly. f32 goes as the sum of two bf16 terms.
DType operand_of(const LinearProblem& problem, const Traits& traits) {
  const bool fits = has_groups(problem) || problem.k <= kMaxIntegerColumns;
  if (has_integer_codes(problem) && fits && usable(traits, DType::i8)) return DType::i8;
  return problem.input.format || problem.input.dtype == DType::f16 ? DType::f16 : DType::bf16;
}

SpirV code_for(DType operand) {
  if (operand == DType::i8) return spirv::kLinearMatrixI8;
  return operand == DType::f16 ? spirv::kLinearMatrixF16 : spirv::kLinearMatrixBf16;
}

std::vector<LinearVariant> variants(const LinearProblem& problem, const Device& device) {
  const Traits traits = traits_of(device);
  const DType operand = operand_of(problem, traits);
  std::vector<LinearVariant> list;
  if (!usable(traits, operand)) return list;
  const MatrixShape matrix = traits.matrices.at(operand);
  const int terms = problem.input.dtype == DType::f32 ? 2 : 1;

  for (const auto& [rows, columns, depth, down, across] : kShapes) {
    const int m = rows * down * matrix.m;
    const int n = columns * across * matrix.n;
    const int k = depth * matrix.k;
    const Staging staging{m, n, k, size_of(operand), terms};
    const int step = staging.step(problem, std::max(has_groups(problem) ? 2 * matrix.k : matrix.k, kPiece));
    const int threads = down * across * traits.subgroup_size;
    const int64_t shared_bytes =
        staging.shared_bytes(problem, step, down * across * matrix.m * (4 * matrix.n + kQuadBytes));
    if (step % matrix.k != 0 || k % kPiece != 0 || threads > traits.max_threads ||
        shared_bytes > device.shared_memory)
      continue;
    // Staging, then products. Group scales on integers need registers that the widest subgroups lack.
    const int row_bytes = k * size_of(operand);
    double clocks = row_bytes * ((terms * m + n) / 32.0 + terms * m * n / (traits.software ? 14.0 : 1400.0));
    if ((rows * columns > 8) == (operand == DType::i8 && has_groups(problem)) && m >= 128) clocks *= 1.2;
    if (n > 128 && terms == 1) clocks *= 1.25;          // it pays only where the input is staged twice
    const int unroll = traits.software ? 1 : k / step;  // a software device takes long to compile
    add_splits(list,
               {.config = {.name = text("{}x{}x{}-g{}x{}", m, n, k, down, across), .tile = {m, n, k}},
                .code = code_for(operand),
                .threads = threads,
                .constants = words(m, n, k, step, matrix.m, matrix.n, matrix.k, traits.subgroup_size, rows,
                                   columns, unroll),
                .full_subgroups = true},
               problem, device, shared_bytes, clocks);
  }
  return list;
}

Refusal refuses(const LinearProblem& problem, const Device& device) {
  if (traits_of(device).matrices.empty()) return "needs cooperative matrices";
  if (auto refusal = refuses_linear(problem)) return refusal;
  if (!variants(problem, device).empty()) return {};
  return text("needs cooperative matrices of {} that fit its tiles",
              name(operand_of(problem, traits_of(device))));
}

}  // namespace

constinit const Kernel<Linear> kLinearMatrix =
    kernel_of<LinearPlan, variants>("linear_matrix", refuses, Linear{});

}  // namespace nb::vulkan
