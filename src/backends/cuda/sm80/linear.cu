// The linear kernel for any card and any operands: its plan, and the passes before and after the product.
#include <algorithm>
#include <bit>

#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/runtime/launch.hpp"
#include "backends/cuda/sm80/linear_output.cuh"
#include "backends/cuda/sm80/linear_tiling.hpp"
#include "backends/cuda/sm80/rates.hpp"
#include "backends/cuda/tile/decode.cuh"
#include "backends/cuda/tile/row_copy.cuh"
#include "core/text.hpp"

namespace nb::gpu {
namespace sm80 {
namespace {

constexpr int kPassThreads = 128;
constexpr int kExpandedPerThread = 32;  // one MX block

// Writes FP8 or FP4 codes as bf16, times their MX scales if they have any. Rows are whole blocks long.
template <CodeType Code>
__global__ void __launch_bounds__(kPassThreads)
    expand_input(const LinearOperand input, const uint8_t* scales, int64_t row_blocks, uint4* out) {
  constexpr int kBytes = kExpandedPerThread * code_bits(Code) / 8;
  const int64_t block = int64_t{blockIdx.x} * kPassThreads + threadIdx.x;
  const int64_t row = block / row_blocks;
  const int64_t offset = (block - row * row_blocks) * kBytes;
  ptx::release_next_grid();
  ptx::wait_for_previous_grid();
  if (row >= input.rows) return;
  const float scale = scales ? decode_e8m0(scales[block]) : 1.0F;
  uint4 vectors[kBytes / 16];
#pragma unroll
  for (int i = 0; i < kBytes / 16; ++i) {
    vectors[i] = tile::load_16(input.data + row * input.pitch + offset + 16 * i,
                               static_cast<int>(input.row_bytes - offset) - 16 * i, input.aligned);
  }
  const auto* words = reinterpret_cast<const uint32_t*>(vectors);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    constexpr int kWords = kBytes / 16;
    const uint4 pairs = tile::decode8<tile::bf16, Code>({words[kWords * i], words[kWords * i + kWords - 1]});
    out[4 * block + i] = tile::multiply8<tile::bf16>(pairs, tile::pack2<tile::bf16>(scale, scale));
  }
}

__global__ void __launch_bounds__(kPassThreads) add_splits(const __grid_constant__ LinearParams p) {
  const int64_t size = p.input.rows * p.weight.rows;
  const int64_t index = int64_t{blockIdx.x} * kPassThreads + threadIdx.x;
  const int64_t token = index / p.weight.rows;
  ptx::release_next_grid();
  ptx::wait_for_previous_grid();
  if (index >= size) return;
  const int64_t column = index - token * p.weight.rows;
  const OutputColumn output = OutputColumn::of(p, column);
  const float token_scale = row_scale(p.input.row_scales, token);
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < p.splits; ++split) sum += p.partials[split * size + index];
  output.store(p, token, column, sum, token_scale);
}

Launch pass_over(int64_t threads) {
  return {
      .grid = static_cast<unsigned>(ceil_div(threads, kPassThreads)), .block = kPassThreads, .overlap = true};
}

LinearOperand operand_of(const MatrixView& matrix, StageShape shape) {
  LinearOperand operand{.data = matrix.data.data(),
                        .rows = matrix.rows,
                        .pitch = matrix.data.pitch(0),
                        .row_bytes = matrix.data.sizes[1] * size_of(matrix.data.dtype),
                        .aligned = matrix.data.alignment() == 16};
  if (!matrix.format) return operand;
  const Format& format = *matrix.format;
  if (format.block_columns == Format::kWhole) {
    operand.row_scales = {matrix.scales.data<float>(), format.block_rows == Format::kWhole ? 0 : 1};
  } else if (format.has_tensor_scale()) {
    operand.row_scales = {matrix.tensor_scale.data<float>(), matrix.tensor_scale.sizes[0] == 1 ? 0 : 1};
  } else if (!format.is_for_weights()) {
    operand.block_scales = block_scales_of(format, shape, matrix.scales.alignment() >= 4);
    operand.block_scales.data = matrix.scales.data();
    operand.block_scales.pitch = format.scale_columns(matrix.columns) * size_of(format.scale_dtype());
  }
  return operand;
}

WeightGroups groups_of(const MatrixView& weight) {
  const Format& format = *weight.format;
  if (!format.is_for_weights()) return {};
  return {weight.scales.data(), format.has_offsets() ? weight.offsets.data() : nullptr, format.scale,
          static_cast<int>(weight.scales.sizes[1]),
          std::countr_zero(static_cast<unsigned>(format.block_columns))};
}

// How many steps read nothing past the end of a row, in codes or scales.
int whole_steps(const LinearOperand& operand, int step_bytes) {
  const BlockScales& scales = operand.block_scales;
  int64_t steps = operand.aligned ? operand.row_bytes / step_bytes : 0;
  if (scales.stage_pitch != 0)
    steps = std::min(steps, (scales.pitch + scales.step_bytes - scales.stage_pitch) / scales.step_bytes);
  return static_cast<int>(steps);
}

bool has_quads(const TensorView& matrix) {
  return size_of(matrix.dtype) == 2 && matrix.alignment() >= 8 && matrix.sizes[1] % 4 == 0;
}

class LinearPlan final : public GroupablePlan {
 public:
  LinearPlan(const LinearProblem& problem, const Device& device, const LinearTiling& tiling)
      : GroupablePlan(device),
        tiling_(tiling),
        shape_(tiling.shape(problem)),
        route_(*route_of(problem)),
        stage_bytes_(tiling.stage_bytes(problem)),
        shared_bytes_(tiling.shared_bytes(problem)) {
    const Format& weight = *problem.weight.format;
    const DType input = route_ == Route::expanded ? DType::bf16 : problem.input.dtype;
    if (tiling.streams() && weight.is_for_weights()) {
      kernel_ = grouped_streaming_linear(input, weight.code, tiling.tokens);
    } else if (tiling.streams()) {
      kernel_ = streaming_linear(input, weight.code, tiling.tokens, tiling.rows);
    } else if (route_ == Route::bytes) {
      kernel_ = byte_linear(weight.code, tiling.tokens);
    } else if (weight.is_for_weights()) {
      kernel_ = grouped_linear(input, weight.code_bits(), tiling.tokens);
    } else {
      kernel_ = widening_linear(input, weight.code, weight.block_columns != Format::kWhole, tiling.tokens);
    }
  }

  int64_t workspace_bytes(const LinearArgs& args) const override {
    Workspace workspace;
    divide(workspace, args);
    return workspace.used();
  }

 private:
  struct Scratch {
    Memory expanded;
    Memory partials;
  };

  bool is_split() const { return tiling_.splits > 1; }
  static int64_t expanded_pitch(const MatrixView& input) {
    return 2 * round_up(input.columns, kExpandedPerThread);
  }

  Scratch divide(Workspace& workspace, const LinearArgs& args) const {
    const int64_t tokens = args.input.rows;
    return {workspace.take(route_ == Route::expanded ? tokens * expanded_pitch(args.input) : 0),
            workspace.take(is_split() ? 4 * tiling_.splits * tokens * args.weight.rows : 0)};
  }

  static LinearOperand expand(const MatrixView& input, const LinearOperand& codes, Memory to,
                              const Queue& queue) {
    const int64_t row_blocks = ceil_div(input.columns, kExpandedPerThread);
    if (row_blocks > 0) {
      queue.launch(
          input.format->code == CodeType::e2m1 ? expand_input<CodeType::e2m1> : expand_input<CodeType::e4m3>,
          pass_over(input.rows * row_blocks), codes,
          reinterpret_cast<const uint8_t*>(codes.block_scales.data), row_blocks, to.as<uint4>());
    }
    return {.data = to.as(),
            .rows = input.rows,
            .pitch = expanded_pitch(input),
            .row_bytes = 2 * input.columns,
            .aligned = true,
            .row_scales = codes.row_scales};
  }

  void run_groups(const LinearArgs& args, const Groups& groups, const Queue& queue,
                  Memory base) const override {
    Workspace workspace(base);
    const Scratch scratch = divide(workspace, args);
    LinearParams p{
        .input = operand_of(args.input, shape_),
        .weight = operand_of(args.weight, shape_),
        .weight_groups = groups_of(args.weight),
        .out = args.out.data(),
        .out_stride = args.out.strides[0],
        .out_type = args.out.dtype,
        .bias = args.bias ? args.bias->data() : nullptr,
        .bias_type = args.bias ? args.bias->dtype : DType::f32,
        .residual = args.residual ? args.residual->data() : nullptr,
        .residual_stride = args.residual ? args.residual->strides[0] : 0,
        .epilogue = args.epilogue,
        .quads = !is_split() && has_quads(args.out) && (!args.residual || has_quads(*args.residual)),
        .tile_rows = tiling_.rows,
        .row_tiles = static_cast<int>(ceil_div(args.out.sizes[1], tiling_.rows)),
        .token_tiles =
            groups ? groups.most_tiles : static_cast<int>(ceil_div(args.input.rows, tiling_.tokens)),
        .stages = tiling_.stages,
        .stage_bytes = stage_bytes_,
        .steps = static_cast<int>(ceil_div(args.input.columns, shape_.depth())),
        .splits = tiling_.splits,
        .partials = is_split() ? scratch.partials.as<float>() : nullptr,
        .groups = groups.across(args.out.sizes[1], tiling_.rows)};
    if (route_ == Route::expanded) p.input = expand(args.input, p.input, scratch.expanded, queue);
    p.inputs_offset = tiling_.rows * shape_.weight_pitch();
    p.weight.block_scales.stage_offset = p.inputs_offset + tiling_.tokens * shape_.input_pitch();
    p.input.block_scales.stage_offset =
        p.weight.block_scales.stage_offset + tiling_.rows * p.weight.block_scales.stage_pitch;
    p.whole_steps =
        std::min(whole_steps(p.weight, shape_.weight_bytes()), whole_steps(p.input, shape_.input_bytes()));
    queue.launch(kernel_,
                 {.grid = tiling_.streams() ? dim3(p.row_tiles, p.splits)
                                            : dim3(p.row_tiles * p.token_tiles * p.splits),
                  .block = static_cast<unsigned>(32 * tiling_.warps),
                  .shared_bytes = static_cast<size_t>(shared_bytes_),
                  .overlap = true},
                 p);
    if (p.partials) queue.launch(add_splits, pass_over(args.input.rows * args.weight.rows), p);
  }

  LinearTiling tiling_;
  StageShape shape_;
  Route route_;
  int stage_bytes_;
  int shared_bytes_;
  LinearFunction kernel_;
};

Refusal refuses(const LinearProblem& problem, const Device& device) {
  constexpr int64_t kMaxDepth = int64_t{1} << 29;  // offsets within a row have 32 bits
  if (!runs_on(device)) return kTooOld;
  if (!problem.weight.format) return "needs quantized weights";
  if (problem.k > kMaxDepth) return text("takes K up to {}", kMaxDepth);
  if (!route_of(problem)) {
    return text("does not multiply {} by {}",
                problem.input.format ? name(*problem.input.format) : name(problem.input.dtype),
                name(*problem.weight.format));
  }
  return {};
}

std::unique_ptr<Plan<Linear>> plan(const LinearProblem& problem, const Device& device,
                                   std::string_view config) {
  return std::make_unique<LinearPlan>(problem, device, linear_tiling(problem, device, config));
}

}  // namespace
}  // namespace sm80

std::vector<GroupedWay> sm80_ways(const GroupedWork& work, const Device& device) {
  const Format& weight = *work.product.weight.format;
  // With coded inputs a warp's 32 rows share a block's scale, so each group must start on a multiple of 32.
  if (work.product.input.format && weight.block_rows > 1 && work.product.n % 32 != 0) return {};
  std::vector<GroupedWay> found;
  for (const int tokens : {32, 64, 128}) {
    if (weight.is_for_weights() && tokens > sm80::most_grouped_tokens(weight.code_bits())) break;
    if (!work.suits(tokens, 32, 32)) continue;
    const auto best = sm80::whole_tiling(work.side_by_side(tokens), device, tokens);
    if (!best) continue;
    found.push_back({best->first.name(), tokens, 1, best->second * work.padding(best->first.rows),
                     [product = work.product, tiling = best->first](const Device& on) {
                       return std::make_unique<sm80::LinearPlan>(product, on, tiling);
                     }});
  }
  return found;
}

extern const Kernel<Linear> sm80_linear{"sm80_linear",
                                        sm80::refuses,
                                        sm80::linear_configs,
                                        sm80::plan,
                                        {kEpilogues | Options{Option::short_scales}, kWeightFormats}};

}  // namespace nb::gpu
