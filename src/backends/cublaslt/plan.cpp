// Where cuBLASLt has a kernel for the whole call, it writes the output. Otherwise it writes 32-bit sums to
// the workspace, a slab at a time, and one more pass applies the scales, bias, activation and residual.
#include "backends/cublaslt/plan.hpp"

#include <algorithm>

#include "backends/cublaslt/passes.hpp"
#include "backends/cublaslt/slabs.hpp"
#include "backends/cuda/linear/int8_rows.hpp"
#include "backends/cuda/linear/widen.hpp"
#include "core/error.hpp"
#include "core/experts.hpp"
#include "core/lru_cache.hpp"

namespace nb::cublaslt {
namespace {

constexpr size_t kShapesPerPlan = 32;

Scaling scaling_of(Mode mode) {
  constexpr std::array kScalings{Scaling::none, Scaling::tensor, Scaling::row, Scaling::block,
                                 Scaling::mx,   Scaling::none,   Scaling::nv};
  return kScalings[static_cast<size_t>(mode)];
}

// cuBLASLt cannot describe rows that overlap, as a broadcast's do.
bool rows_overlap(const TensorView& view) { return view.sizes[0] > 1 && view.strides[0] < view.sizes[1]; }

Matmul::Side contiguous_side(DType dtype, int64_t columns) {
  const int64_t stride = dtype == DType::u8 ? columns / 2 : columns;
  const int64_t pitch = stride * size_of(dtype);
  return {dtype, stride, static_cast<int>(std::min<int64_t>(pitch & -pitch, 16))};
}

Matmul::Side side_of(const TensorView& view) {
  Matmul::Side side{view.dtype, view.strides[0], view.alignment()};
  if (view.sizes[0] == 1) side.stride = round_up(view.sizes[1], 16 / size_of(view.dtype));
  return side;
}

bool aligned(const TensorView& view) { return reinterpret_cast<uintptr_t>(view.data()) % 16 == 0; }

// A plan's shapes differ mostly in M.
struct MatmulHash {
  size_t operator()(const Matmul& matmul) const { return matmul.m; }
};

// How one exact shape runs.
struct Route {
  Matmul matmul;
  Algorithm algorithm;
  bool copies_input = false;
  bool copies_weight = false;
  bool finishes = false;
};

// Pieces of the workspace. Scales and the bias always have room, so that its size does not depend on
// their addresses.
struct Rooms {
  Memory input, weight, input_scales, weight_scales, bias, factors, sums, library;
};

Rooms take_rooms(const Route& route, const LinearArgs& args, Workspace& workspace) {
  const Matmul& matmul = route.matmul;
  const int64_t row_bytes = matmul.k * size_of(matmul.input.dtype);
  Rooms rooms;
  if (route.copies_input) rooms.input = workspace.take(matmul.m * row_bytes);
  if (route.copies_weight) rooms.weight = workspace.take(matmul.n * row_bytes);
  if (matmul.scaling != Scaling::none) {
    rooms.input_scales = workspace.take(arranged_bytes(args.input, matmul.scaling, matmul.m));
    rooms.weight_scales = workspace.take(arranged_bytes(args.weight, matmul.scaling, matmul.n));
  }
  if (matmul.bias) rooms.bias = workspace.take(matmul.n * size_of(matmul.out.dtype));
  if (matmul.given_factors) rooms.factors = workspace.take(2 * sizeof(float));
  if (route.finishes) rooms.sums = workspace.take(matmul.m * matmul.n * size_of(matmul.out.dtype));
  rooms.library = workspace.take(route.algorithm.workspace_bytes);
  return rooms;
}

// A call or a slab of it, with the factors that its operands' rows still need.
struct Slab {
  LinearArgs args;
  gpu::RowFactors token_factors;
  gpu::RowFactors column_factors;

  Slab tokens(int64_t first, int64_t count) const {
    Slab part = cut(0, first, count);
    part.args.input = rows_of(args.input, first, count);
    part.token_factors = token_factors.from(first);
    return part;
  }

  Slab columns(int64_t first, int64_t count) const {
    Slab part = cut(1, first, count);
    part.args.weight = rows_of(args.weight, first, count);
    part.column_factors = column_factors.from(first);
    if (args.bias) narrow(*part.args.bias, 0, first, count);
    return part;
  }

 private:
  static void narrow(TensorView& view, int axis, int64_t first, int64_t count) {
    view.memory = view.memory + first * view.pitch(axis);
    view.sizes[axis] = count;
  }

  Slab cut(int axis, int64_t first, int64_t count) const {
    Slab part = *this;
    narrow(part.args.out, axis, first, count);
    if (args.residual) narrow(*part.args.residual, axis, first, count);
    return part;
  }
};

// The sums alone, of dense operands.
Matmul bare_product(Mode mode, DType operands, int64_t m, int64_t n, int64_t k) {
  const bool scaled_inside = mode != Mode::fp8_tensor && mode != Mode::fp8_row;
  return {.m = mode == Mode::fp8_block ? round_up(m, 4) : m,  // as block scales need
          .n = n,
          .k = k,
          .input = contiguous_side(operands, k),
          .weight = contiguous_side(operands, k),
          .out = contiguous_side(mode == Mode::int8 ? DType::i32 : DType::f32, n),
          .scaling = scaled_inside ? scaling_of(mode) : Scaling::none};
}

class LinearPlan final : public gpu::DevicePlan<Linear> {
 public:
  LinearPlan(const LinearProblem& problem, const Device& device, Mode mode, int rank)
      : DevicePlan(device),
        mode_(mode),
        rank_(rank),
        widened_(widens(problem, mode) ? std::optional(gpu::widened_type(problem)) : std::nullopt),
        rewrites_(mode == Mode::int8 && gpu::has_nibbles_for_int8(problem)),
        finishes_(needs_finishing(problem, device, mode)) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    const gpu::DeviceScope scope(device().index);
    return multiply(args, Workspace(), nullptr);
  }

 private:
  void run(const LinearArgs& args, const gpu::Queue& queue, Memory workspace) const override {
    multiply(args, Workspace(workspace), &queue);
  }

  // Given no queue, it only measures the workspace, of which each slab reuses the last one's part.
  int64_t multiply(const LinearArgs& args, Workspace shared, const gpu::Queue* queue) const {
    Slab whole{args};
    widen(whole.args.input, whole.token_factors, shared, queue);
    const int64_t m = args.input.rows;
    const int64_t n = args.weight.rows;
    const int64_t width = slab_columns(n, args.weight.columns, widened_ || rewrites_, finishes_);
    int64_t used = 0;
    for (int64_t column = 0; column < n; column += width) {
      Workspace of_columns = shared;
      Slab columns = whole.columns(column, std::min(width, n - column));
      widen(columns.args.weight, columns.column_factors, of_columns, queue);
      if (rewrites_) columns.args = gpu::with_int8_rows(columns.args, of_columns, queue);
      const int64_t height =
          direct_route(columns.args) ? m : slab_tokens(m, columns.args.weight.rows, device().processors);
      for (int64_t token = 0; token < m; token += height) {
        Workspace of_slab = of_columns;
        multiply_slab(columns.tokens(token, std::min(height, m - token)), of_slab, queue);
        used = std::max(used, of_slab.used());
      }
    }
    return used;
  }

  void widen(MatrixView& matrix, gpu::RowFactors& factors, Workspace& workspace,
             const gpu::Queue* queue) const {
    if (!widened_) return;
    const auto scales = finishes_ ? gpu::Scales::factored : gpu::Scales::folded;
    const gpu::FactoredRows rows = gpu::widen(matrix, *widened_, scales, workspace, queue);
    matrix = {.rows = matrix.rows, .columns = matrix.columns, .data = rows.data};
    factors = rows.factors;
  }

  void multiply_slab(Slab slab, Workspace& workspace, const gpu::Queue* queue) const {
    const LinearArgs& args = slab.args;
    const std::optional<Route> direct = direct_route(args);
    const Route route = direct ? *direct : finishing_route(args);
    const Rooms rooms = take_rooms(route, args, workspace);
    if (!queue) return;
    cublaslt::run(route.matmul, route.algorithm, prepare(route, args, rooms, queue->stream()),
                  rooms.library.as(), device().index, queue->stream());
    if (direct) return;
    if (mode_ == Mode::nvfp4 || (mode_ != Mode::floats && route.matmul.scaling == Scaling::none)) {
      slab.token_factors = gpu::RowFactors::of(args.input);
      slab.column_factors = gpu::RowFactors::of(args.weight);
    }
    finish(args, {rooms.sums.as(), route.matmul.out.dtype, slab.token_factors, slab.column_factors},
           queue->stream());
  }

  static Pointers prepare(const Route& route, const LinearArgs& args, const Rooms& rooms, void* stream) {
    const Matmul& matmul = route.matmul;
    Pointers pointers{.input = route.copies_input ? rooms.input.as() : args.input.data.data(),
                      .weight = route.copies_weight ? rooms.weight.as() : args.weight.data.data(),
                      .input_scales = args.input.scales.data(),
                      .weight_scales = args.weight.scales.data(),
                      .residual = args.residual ? args.residual->data() : nullptr,
                      .out = route.finishes ? rooms.sums.as() : args.out.data()};
    if (route.copies_input) copy_rows(args.input, rooms.input.as(), matmul.m, stream);
    if (route.copies_weight) copy_rows(args.weight, rooms.weight.as(), matmul.n, stream);

    const bool scales_fit = matmul.scaling != Scaling::mx && matmul.scaling != Scaling::nv &&
                            args.input.format == args.weight.format && aligned(args.input.scales) &&
                            aligned(args.weight.scales);
    if (matmul.scaling != Scaling::none && !scales_fit) {
      arrange_scales(args, matmul.scaling, matmul.m, rooms.input_scales.as(), rooms.weight_scales.as(),
                     stream);
      pointers.input_scales = rooms.input_scales.as();
      pointers.weight_scales = rooms.weight_scales.as();
    }
    if (matmul.given_factors) {
      write_factors(args, rooms.factors.as<float>(), stream);
      pointers.factors = rooms.factors.as<float>();
    }
    if (matmul.bias && aligned(*args.bias)) {
      pointers.bias = args.bias->data();
    } else if (matmul.bias) {
      copy_rows({.rows = 1, .columns = matmul.n, .data = *args.bias}, rooms.bias.as(), 1, stream);
      pointers.bias = rooms.bias.as();
    }
    return pointers;
  }

  // To 32-bit sums, with no algorithm yet.
  Route route_of(const LinearArgs& args) const {
    Route route{
        bare_product(mode_, args.input.data.dtype, args.input.rows, args.weight.rows, args.weight.columns)};
    Matmul& product = route.matmul;
    route.copies_input = product.m != args.input.rows || rows_overlap(args.input.data);
    route.copies_weight = rows_overlap(args.weight.data);
    if (!route.copies_input) product.input = side_of(args.input.data);
    if (!route.copies_weight) product.weight = side_of(args.weight.data);
    product.fast =
        args.accumulate == Accumulate::fast && (mode_ == Mode::fp8_tensor || mode_ == Mode::fp8_row);
    return route;
  }

  // With the call's own output and epilogue, if the library has that.
  std::optional<Route> direct_route(const LinearArgs& args) const {
    Route route = route_of(args);
    Matmul& product = route.matmul;
    if (finishes_ || product.m != args.input.rows || (args.residual && rows_overlap(*args.residual)))
      return {};
    product.given_factors = mode_ == Mode::nvfp4;
    if (product.given_factors &&
        args.input.tensor_scale.elements() * args.weight.tensor_scale.elements() != 1)
      return {};
    product.scaling = scaling_of(mode_);
    product.out = side_of(args.out);
    product.bias = args.bias.has_value();
    product.gelu_tanh = args.epilogue == Epilogue::gelu_tanh;
    if (args.residual) product.residual = side_of(*args.residual);
    const std::optional<Algorithm> algorithm = algorithm_for(product);
    if (!algorithm) return {};
    route.algorithm = *algorithm;
    return route;
  }

  Route finishing_route(const LinearArgs& args) const {
    Route route = route_of(args);
    const Matmul& product = route.matmul;
    const std::optional<Algorithm> algorithm = algorithm_for(product);
    if (!algorithm) {
      fail(NB_UNSUPPORTED, "linear: cuBLASLt has no algorithm for M = {}, N = {}, K = {} in {}", product.m,
           product.n, product.k, kRequirements[static_cast<size_t>(mode_)].mode);
    }
    route.algorithm = *algorithm;
    route.finishes = true;
    return route;
  }

  std::optional<Algorithm> algorithm_for(const Matmul& matmul) const {
    return *algorithms_.get(matmul, [&] { return choose(matmul, device().index, rank_); });
  }

  Mode mode_;
  int rank_;
  std::optional<DType> widened_;  // what quantized operands become first
  bool rewrites_;                 // four-bit weights as INT8
  bool finishes_;
  mutable LruCache<Matmul, std::optional<Algorithm>, MatmulHash> algorithms_{kShapesPerPlan};
};

}  // namespace

std::unique_ptr<Plan<Linear>> make_plan(const LinearProblem& problem, const Device& device, Mode mode,
                                        int rank) {
  return std::make_unique<LinearPlan>(problem, device, mode, rank);
}

bool has_algorithm(const LinearProblem& problem, const Device& device, Mode mode) {
  if (mode == Mode::floats || problem.m == 0) return true;
  const gpu::DeviceScope scope(device.index);
  const int64_t n = slab_columns(problem.n, problem.k, false, true);
  const int64_t m = slab_tokens(problem.m, n, device.processors);
  return choose(bare_product(mode, problem.input.dtype, m, n, problem.k), device.index, 0).has_value();
}

}  // namespace nb::cublaslt
