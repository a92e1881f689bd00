// Linear through cuBLASLt.
//
// Where cuBLASLt has a kernel for the whole call, it writes the output. Otherwise it writes 32-bit sums
// to the workspace, and one more pass applies the scales, bias, activation and residual.
#include <algorithm>

#include "backends/cublaslt/passes.hpp"
#include "backends/cublaslt/requirements.hpp"
#include "backends/cuda/runtime/runtime.hpp"
#include "backends/cuda/runtime/status.hpp"
#include "core/error.hpp"
#include "core/lru_cache.hpp"

namespace nb::cublaslt {
namespace {

constexpr std::array<std::string_view, 3> kChoices{"first_choice", "second_choice", "third_choice"};
constexpr size_t kShapesPerPlan = 16;

Scaling scaling_of(Mode mode) {
  constexpr std::array kScalings{Scaling::none,  Scaling::tensor, Scaling::row,
                                 Scaling::block, Scaling::mx,     Scaling::none};
  return kScalings[static_cast<size_t>(mode)];
}

// cuBLASLt cannot describe rows that overlap, as a broadcast's do.
bool rows_overlap(const TensorView& view) { return view.sizes[0] > 1 && view.strides[0] < view.sizes[1]; }

Matmul::Side contiguous_side(DType dtype, int64_t columns) {
  const int64_t pitch = columns * size_of(dtype);
  return {dtype, columns, static_cast<int>(std::min<int64_t>(pitch & -pitch, 16))};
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
  Memory input, weight, input_scales, weight_scales, bias, sums, library;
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
  if (route.finishes) rooms.sums = workspace.take(matmul.m * matmul.n * size_of(matmul.out.dtype));
  rooms.library = workspace.take(route.algorithm.workspace_bytes);
  return rooms;
}

// `product` with the call's own output and epilogue, if cuBLASLt's order of operations allows that:
// it adds the residual before the activation. Its GELU is too coarse for an f32 output.
std::optional<Matmul> whole_call(Matmul product, const LinearArgs& args) {
  const DType out = args.out.dtype;
  product.gelu_tanh = args.epilogue == Epilogue::gelu_tanh && !args.residual && out != DType::f32;
  if (product.input.dtype == DType::i8 || product.m != args.input.rows) return std::nullopt;
  if (args.epilogue != Epilogue::none && !product.gelu_tanh) return std::nullopt;
  if (args.bias && (args.bias->dtype != out || out == DType::f32)) return std::nullopt;
  if (args.residual && rows_overlap(*args.residual)) return std::nullopt;
  product.out = side_of(args.out);
  product.bias = args.bias.has_value();
  if (args.residual) product.residual = side_of(*args.residual);
  return product;
}

class LinearPlan final : public Plan<Linear> {
 public:
  LinearPlan(Mode mode, int device, int rank) : mode_(mode), device_(device), rank_(rank) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    const gpu::DeviceScope scope(device_);
    Workspace workspace;
    take_rooms(route_for(args), args, workspace);
    return workspace.used();
  }

  void launch(const LinearArgs& args, const Context& context) const override {
    const gpu::DeviceScope scope(device_);
    const Route route = route_for(args);
    Workspace workspace(context.workspace);
    const Rooms rooms = take_rooms(route, args, workspace);
    run(route.matmul, route.algorithm, prepare(route, args, rooms, context.stream), rooms.library.as(),
        device_, context.stream);
    if (route.finishes) {
      const bool apply_scales = mode_ != Mode::floats && route.matmul.scaling == Scaling::none;
      finish(args, rooms.sums.as(), route.matmul.out.dtype, apply_scales, context.stream);
    }
  }

 private:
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

    const bool scales_fit = matmul.scaling != Scaling::mx && args.input.format == args.weight.format &&
                            aligned(args.input.scales) && aligned(args.weight.scales);
    if (matmul.scaling != Scaling::none && !scales_fit) {
      arrange_scales(args, matmul.scaling, matmul.m, rooms.input_scales.as(), rooms.weight_scales.as(),
                     stream);
      pointers.input_scales = rooms.input_scales.as();
      pointers.weight_scales = rooms.weight_scales.as();
    }
    if (matmul.bias && aligned(*args.bias)) {
      pointers.bias = args.bias->data();
    } else if (matmul.bias) {
      copy_rows({.rows = 1, .columns = matmul.n, .data = *args.bias}, rooms.bias.as(), 1, stream);
      pointers.bias = rooms.bias.as();
    }
    return pointers;
  }

  Route route_for(const LinearArgs& args) const {
    Route route;
    Matmul& product = route.matmul;
    // Block scales need a multiple of 4 rows.
    product.m = mode_ == Mode::fp8_block ? round_up(args.input.rows, 4) : args.input.rows;
    product.n = args.weight.rows;
    product.k = args.weight.columns;
    route.copies_input = product.m != args.input.rows || rows_overlap(args.input.data);
    route.copies_weight = rows_overlap(args.weight.data);
    const Matmul::Side copied = contiguous_side(args.input.data.dtype, product.k);
    product.input = route.copies_input ? copied : side_of(args.input.data);
    product.weight = route.copies_weight ? copied : side_of(args.weight.data);
    product.scaling = scaling_of(mode_);
    product.fast =
        args.accumulate == Accumulate::fast && (mode_ == Mode::fp8_tensor || mode_ == Mode::fp8_row);

    std::optional<Matmul> whole = whole_call(product, args);
    std::optional<Algorithm> algorithm = whole ? algorithm_for(*whole) : std::nullopt;
    if (algorithm) {
      product = *whole;
    } else {
      route.finishes = true;
      product.out = contiguous_side(mode_ == Mode::int8 ? DType::i32 : DType::f32, product.n);
      if (mode_ == Mode::fp8_tensor || mode_ == Mode::fp8_row) product.scaling = Scaling::none;
      algorithm = algorithm_for(product);
    }
    if (!algorithm) {
      fail(NB_UNSUPPORTED, "linear: cuBLASLt has no algorithm for M = {}, N = {}, K = {} in {}", product.m,
           product.n, product.k, kRequirements[static_cast<size_t>(mode_)].mode);
    }
    route.algorithm = *algorithm;
    return route;
  }

  std::optional<Algorithm> algorithm_for(const Matmul& matmul) const {
    return *algorithms_.get(matmul, [&] { return choose(matmul, device_, rank_); });
  }

  Mode mode_;
  int device_;
  int rank_;
  mutable LruCache<Matmul, std::optional<Algorithm>, MatmulHash> algorithms_{kShapesPerPlan};
};

Availability availability() { return library().availability(); }

Refusal refuses(const LinearProblem& problem, const Device& device) {
  if (!library().availability().usable) return library().availability().detail;
  return refusal(problem, device, library().version());
}

std::vector<Config> configs(const LinearProblem& /*problem*/, const Device& /*device*/) {
  std::vector<Config> ranked;
  ranked.reserve(kChoices.size());
  for (const std::string_view choice : kChoices) ranked.push_back({std::string(choice), 0, {128, 128, 128}});
  return ranked;
}

std::unique_ptr<Plan<Linear>> plan(const LinearProblem& problem, const Device& device,
                                   std::string_view config) {
  const auto* choice = std::ranges::find(kChoices, config);
  if (choice == kChoices.end()) fail(NB_INVALID_VALUE, "linear: cuBLASLt has no configuration {}", config);
  return std::make_unique<LinearPlan>(*mode_of(problem), device.index,
                                      static_cast<int>(choice - kChoices.begin()));
}

const Kernel<Linear> kMatmul{"matmul", refuses, configs, plan, {kEpilogues, kScaledFormats}};

}  // namespace
}  // namespace nb::cublaslt

const nb::Backend& nb::cublaslt_backend() {
  static const Backend backend{.name = "cublaslt",
                               .device_kind = DeviceKind::cuda,
                               .vendor = true,
                               .availability = [] { return vendor::on_a_gpu(cublaslt::availability); },
                               .runtime = &gpu::runtime(),
                               .lists = list_kernels(cublaslt::kMatmul)};
  return backend;
}
