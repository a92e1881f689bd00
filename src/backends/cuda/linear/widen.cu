// A block takes a stretch of one row, and a thread eight elements at a time, so that loads and stores are
// both contiguous.
#include <bit>

#include "backends/cuda/linear/widen.hpp"
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/runtime/rates.hpp"
#include "backends/cuda/tile/decode.cuh"
#include "backends/cuda/tile/float_chunk.cuh"
#include "backends/cuda/tile/group_scales.cuh"

namespace nb::gpu {
namespace {

constexpr int kChunk = tile::FloatChunk::kSize;
constexpr int kThreads = 64;
constexpr int kBatch = 4;  // loads in flight
constexpr int kStretch = kBatch * kThreads * kChunk;

struct Widening {
  const std::byte* codes;
  int64_t pitch;
  const std::byte* scales;
  const std::byte* offsets;  // null for none
  ScaleType scale_type;
  RowFactors tensor_scale;  // where it is folded
  bool whole_rows;          // whether a row has one scale
  int row_scales;           // in one row of `scales`
  int row_shift;            // from an element's place to its block's
  int column_shift;
  int columns;
  unsigned stretches;  // in a row
  DType type;
  uint4* to;
  float* factors;  // null where the scales are folded
};

// A block's scale and offset, as stored.
template <ScaleType Scale>
__device__ inline uint2 load_block(const Widening& p, int64_t index) {
  if constexpr (Scale == ScaleType::f32) {
    return {tile::load_group(p.scale_type, p.scales, index),
            p.offsets ? tile::load_group(p.scale_type, p.offsets, index) : 0};
  }
  return {load_stored(Scale, p.scales, index), 0};
}

// Its scale, and the offset that goes with the decoded codes.
template <ScaleType Scale>
__device__ inline float2 line_of(const Widening& p, uint2 stored) {
  if constexpr (Scale != ScaleType::f32) return {decode_scale(Scale, stored.x), 0};
  const float scale = tile::group_value(p.scale_type, stored.x);
  return {scale, p.offsets ? tile::centred_offset(scale, tile::group_value(p.scale_type, stored.y)) : 0};
}

// By a whole warp: the power of two under which a row's values stay below 2^15, since no code reaches 2^9.
template <ScaleType Scale>
__device__ inline float centring_factor(const Widening& p, int64_t first_scale) {
  float largest = 0;
  for (int index = static_cast<int>(threadIdx.x % 32); index < p.row_scales; index += 32) {
    const float2 line = line_of<Scale>(p, load_block<Scale>(p, first_scale + index));
    largest = fmaxf(largest, fmaxf(fabsf(line.x), fabsf(line.y) / 256));
  }
  const unsigned exponent = __reduce_max_sync(0xffffffffU, __float_as_uint(largest) >> 23);
  return __uint_as_float((min(max(exponent, 6U), 254U) - 5) << 23);
}

template <CodeType Code, ScaleType Scale>
__global__ void __launch_bounds__(kThreads, 4) widen_rows(const __grid_constant__ Widening p) {
  const auto row = static_cast<int>(blockIdx.x / p.stretches);
  const auto first = static_cast<int>(blockIdx.x % p.stretches * kStretch + threadIdx.x * kChunk);
  const std::byte* codes = p.codes + row * p.pitch;
  const int64_t first_scale = int64_t{row >> p.row_shift} * p.row_scales;
  ptx::follow_previous_grid();
  uint2 words[kBatch] = {};
  uint2 blocks[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int column = min(first + i * kThreads * kChunk, p.columns - kChunk);
    if constexpr (code_bits(Code) == 4) {
      words[i].x = reinterpret_cast<const uint32_t*>(codes)[column / kChunk];
    } else {
      words[i] = reinterpret_cast<const uint2*>(codes)[column / kChunk];
    }
    blocks[i] = load_block<Scale>(p, first_scale + (column >> p.column_shift));
  }
  float multiplier = p.tensor_scale.at(row);
  if (p.factors) {
    const float factor =
        p.whole_rows ? line_of<Scale>(p, blocks[0]).x : centring_factor<Scale>(p, first_scale);
    if (first == 0) p.factors[row] = factor;
    multiplier = __frcp_rn(factor);
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int column = first + i * kThreads * kChunk;
    if (column >= p.columns) break;
    auto chunk = tile::FloatChunk::unpack(DType::bf16, tile::decode8<tile::bf16, Code>(words[i]));
    const float2 line = line_of<Scale>(p, blocks[i]);
    const float scale = p.factors && p.whole_rows ? 1.0F : line.x * multiplier;
    const float offset = p.offsets ? line.y * multiplier : -0.0F;
    chunk.apply([=](float code) { return fmaf(code, scale, offset); });
    p.to[(int64_t{row} * p.columns + column) / kChunk] = chunk.pack(p.type);
  }
}

int shift_of(int block) {
  return block == Format::kWhole ? 31 : std::countr_zero(static_cast<unsigned>(block));
}

bool is_mx(const Operand& operand) { return operand.format && operand.format->scale == ScaleType::e8m0; }

// Whether 16 bits hold its values only after rounding them.
bool is_rounded(const Operand& operand) {
  return operand.format && operand.format->block_columns != Format::kWhole && !is_mx(operand);
}

}  // namespace

Refusal refuses_widening(const LinearProblem& problem) {
  const Operand& input = problem.input;
  const Operand& weight = problem.weight;
  if (!weight.format) return "needs quantized weights";
  if (!input.format && input.dtype == DType::f32) return "takes no f32 input";
  if (is_mx(input) || is_mx(weight)) {
    if (!input.format && input.dtype == DType::f16) return "has no f16 with the range of MX scales";
    if (is_rounded(input) || is_rounded(weight)) return "pairs MX codes with no other block scales";
  }
  if (problem.k == 0 || problem.k % kChunk != 0) return "needs K to be a positive multiple of 8";
  for (const Operand& side : {input, weight}) {
    if (side.format && side.alignment < side.format->row_bytes(kChunk))
      return "needs rows of codes aligned to eight elements";
  }
  return {};
}

DType widened_type(const LinearProblem& problem) {
  if (!problem.input.format) return problem.input.dtype;
  return is_mx(problem.input) || is_mx(problem.weight) ? DType::bf16 : DType::f16;
}

double widening_seconds(const LinearProblem& problem, const Device& device) {
  const Rates rates = rates_of(device);
  const auto pass = [&](const Operand& side, int64_t rows) {
    if (!side.format) return 0.0;
    return rates.launch +
           static_cast<double>(rows * (side.format->row_bytes(problem.k) + 2 * problem.k)) / rates.memory;
  };
  return pass(problem.input, problem.m) + (problem.gated ? 2 : 1) * pass(problem.weight, problem.n);
}

FactoredRows widen(const MatrixView& matrix, DType type, Scales scales, Workspace& workspace,
                   const Queue* queue) {
  if (!matrix.format) return {matrix.data};
  const Format& format = *matrix.format;
  const TensorView rows = TensorView::dense(workspace.take(2 * matrix.rows * matrix.columns), type,
                                            {matrix.rows, matrix.columns});
  // NVFP4's codes times their scales are exact in either type.
  const RowFactors tensor_scale = format.has_tensor_scale() ? RowFactors::of(matrix) : RowFactors();
  const bool factored = scales == Scales::factored && !format.has_tensor_scale() &&
                        (type == DType::f16 || format.block_columns == Format::kWhole);
  float* factors = factored ? workspace.take(4 * matrix.rows).as<float>() : nullptr;
  if (queue) {
    const Widening p{.codes = matrix.data.data(),
                     .pitch = matrix.data.pitch(0),
                     .scales = matrix.scales.data(),
                     .offsets = format.has_offsets() ? matrix.offsets.data() : nullptr,
                     .scale_type = format.scale,
                     .tensor_scale = scales == Scales::folded ? tensor_scale : RowFactors(),
                     .whole_rows = format.block_columns == Format::kWhole,
                     .row_scales = static_cast<int>(format.scale_columns(matrix.columns)),
                     .row_shift = shift_of(format.block_rows),
                     .column_shift = shift_of(format.block_columns),
                     .columns = static_cast<int>(matrix.columns),
                     .stretches = static_cast<unsigned>(ceil_div(matrix.columns, kStretch)),
                     .type = type,
                     .to = rows.data<uint4>(),
                     .factors = factors};
    const auto kernel =
        visit_format(format.id, [&]<CodeType Code, ScaleType Scale>() { return &widen_rows<Code, Scale>; });
    queue->launch(
        kernel,
        {.grid = static_cast<unsigned>(matrix.rows * p.stretches), .block = kThreads, .overlap = true}, p);
  }
  return {rows,
          format.has_tensor_scale() && scales == Scales::factored ? tensor_scale : RowFactors{factors, 1}};
}

}  // namespace nb::gpu
