// A block takes a stretch of one row, and a thread eight elements at a time, so that loads and stores are
// both contiguous.
#include <bit>

#include "backends/cuda/linear/widen.hpp"
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/runtime/rates.hpp"
#include "backends/cuda/tile/decode.cuh"
#include "backends/cuda/tile/float_chunk.cuh"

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
  int row_scales;  // in one row of `scales`
  int row_shift;   // from an element's place to its block's
  int column_shift;
  int columns;
  unsigned stretches;  // in a row
  DType type;
  uint4* to;
  float* factors;  // null where the scales are folded
};

template <ScaleType Scale>
__device__ inline float scale_at(const Widening& p, int64_t index) {
  if constexpr (Scale == ScaleType::e8m0) {
    return decode_e8m0(static_cast<uint8_t>(p.scales[index]));
  } else {
    static_assert(Scale == ScaleType::f32);
    return reinterpret_cast<const float*>(p.scales)[index];
  }
}

// By a whole warp: the power of two under which a row's values stay below 2^15, since no code reaches 2^9.
template <ScaleType Scale>
__device__ inline float centring_factor(const Widening& p, int64_t first_scale) {
  float largest = 0;
  for (int index = static_cast<int>(threadIdx.x % 32); index < p.row_scales; index += 32)
    largest = fmaxf(largest, fabsf(scale_at<Scale>(p, first_scale + index)));
  const unsigned exponent = __reduce_max_sync(0xffffffffU, __float_as_uint(largest) >> 23);
  return __uint_as_float((min(max(exponent, 6U), 254U) - 5) << 23);
}

template <CodeType Code, ScaleType Scale>
__global__ void __launch_bounds__(kThreads) widen_rows(const __grid_constant__ Widening p) {
  const auto row = static_cast<int>(blockIdx.x / p.stretches);
  const auto first = static_cast<int>(blockIdx.x % p.stretches * kStretch + threadIdx.x * kChunk);
  const std::byte* codes = p.codes + row * p.pitch;
  const int64_t first_scale = int64_t{row >> p.row_shift} * p.row_scales;
  ptx::wait_for_previous_grid();
  ptx::release_next_grid();
  uint2 words[kBatch] = {};
  float scales[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int column = min(first + i * kThreads * kChunk, p.columns - kChunk);
    if constexpr (code_bits(Code) == 4) {
      words[i].x = reinterpret_cast<const uint32_t*>(codes)[column / kChunk];
    } else {
      words[i] = reinterpret_cast<const uint2*>(codes)[column / kChunk];
    }
    scales[i] = scale_at<Scale>(p, first_scale + (column >> p.column_shift));
  }
  if (p.factors) {
    const bool whole = p.row_scales == 1;
    const float factor = whole ? scales[0] : centring_factor<Scale>(p, first_scale);
    if (first == 0) p.factors[row] = factor;
    const float inverse = __frcp_rn(factor);
#pragma unroll
    for (float& scale : scales) scale = whole ? 1.0F : scale * inverse;
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int column = first + i * kThreads * kChunk;
    if (column >= p.columns) break;
    auto chunk = tile::FloatChunk::unpack(DType::bf16, tile::decode8<tile::bf16, Code>(words[i]));
    chunk.apply([&](float code) { return code * scales[i]; });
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
  const bool factored =
      scales == Scales::factored && (type == DType::f16 || format.block_columns == Format::kWhole);
  float* factors = factored ? workspace.take(4 * matrix.rows).as<float>() : nullptr;
  if (queue) {
    const Widening p{.codes = matrix.data.data(),
                     .pitch = matrix.data.pitch(0),
                     .scales = matrix.scales.data(),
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
  return {rows, {factors, 1}};
}

}  // namespace nb::gpu
