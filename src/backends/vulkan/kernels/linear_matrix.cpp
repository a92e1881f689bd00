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
  int down;  // subgroups
  int across;
  int depth;  // halved until the tile fits in shared memory
};
constexpr std::array kShapes{Shape{4, 4, 2, 4, 4}, Shape{4, 2, 2, 4, 4}, Shape{4, 2, 1, 4, 4},
                             Shape{4, 1, 1, 8, 8}, Shape{2, 1, 1, 8, 8}, Shape{1, 1, 1, 8, 16},
                             Shape{1, 1, 1, 4, 8}};
constexpr int kRoomySums = 8;  // matrices; a subgroup with more has few registers left for group scales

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

// A round's phases hardly overlap, so their clocks add up, unless another workgroup is resident.
double clocks_of(const Shape& shape, const Staging& tile, int steps, bool alone, bool software) {
  const double outputs = tile.m * tile.n;
  const double inputs = tile.terms * tile.m * tile.k * tile.element_bytes;
  const double weights = tile.n * tile.k;
  const double products = inputs * tile.n / (software ? 4 : 3200);
  const double shared_traffic = ((2 + shape.across) * inputs + (2 + shape.down) * weights) / 240;
  const double widening = tile.element_bytes == 1 ? 0 : shape.down * weights / 55;
  const double scaling = steps * outputs / (alone ? 85 : 170);
  const double spilling = steps > 0 && shape.rows * shape.columns > kRoomySums ? 1.35 : 1;
  return (products + shared_traffic + widening + scaling + 250) * spilling;
}

std::vector<LinearVariant> variants(const LinearProblem& problem, const Device& device) {
  const Traits traits = traits_of(device);
  const DType operand = operand_of(problem, traits);
  std::vector<LinearVariant> list;
  if (!usable(traits, operand)) return list;
  const MatrixShape matrix = traits.matrices.at(operand);
  const int least_step = std::max(size_of(operand) * matrix.k, kPiece);  // a matrix of staged weights

  for (const Shape& shape : kShapes) {
    const int subgroups = shape.down * shape.across;
    const int threads = subgroups * traits.subgroup_size;
    const bool long_steps = has_groups(problem) && shape.rows * shape.columns <= kRoomySums;
    Staging tile{shape.rows * shape.down * matrix.m, shape.columns * shape.across * matrix.n,
                 shape.depth * matrix.k, size_of(operand), problem.input.dtype == DType::f32 ? 2 : 1};
    const auto step = [&] { return tile.step(problem, long_steps ? 4 * matrix.k : least_step); };
    const auto shared_bytes = [&] {
      return tile.shared_bytes(problem, step(), subgroups * matrix.m * (4 * matrix.n + kQuadBytes));
    };
    while (tile.k > least_step && shared_bytes() > device.shared_memory) tile.k /= 2;
    // Threads fetch whole rows, and eight at a time if they are short.
    const int pieces = tile.k / kPiece;
    if (step() % least_step != 0 || threads % (pieces < 8 ? 8 * pieces : pieces) != 0 ||
        threads > traits.max_threads || shared_bytes() > device.shared_memory)
      continue;
    add_splits(list,
               {.config = {.name = text("{}x{}x{}-g{}x{}", tile.m, tile.n, tile.k, shape.down, shape.across),
                           .tile = {tile.m, tile.n, tile.k}},
                .code = code_for(operand),
                .threads = threads,
                .constants = words(tile.m, tile.n, tile.k, step(), matrix.m, matrix.n, matrix.k,
                                   traits.subgroup_size, shape.rows, shape.columns),
                .full_subgroups = true},
               problem, device, shared_bytes(),
               clocks_of(shape, tile, has_groups(problem) ? tile.k / step() : 0,
                         2 * shared_bytes() > device.shared_memory, traits.software));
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
    kernel_of<LinearPlan, variants>("linear_matrix", refuses, Linear{}, kLinearTakes);

}  // namespace nb::vulkan
