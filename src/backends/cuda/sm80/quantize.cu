// Quantizers for every format, at any size and alignment.
//
// Each thread loads four chunks of 8 elements and keeps them while the threads that share a scale find
// their largest magnitude: a few lanes for a group, a block for a row or a 128 x 128 square. So the input
// is read once, except in rows of over 32768 elements (16384 if they are turned) and under a scale for the
// whole tensor. Each kernel is a template of what `Held` the chunks: `Chunks` of one type, or `TurnedChunks`.
#include <algorithm>

#include "backends/cuda/runtime/launch.hpp"
#include "backends/cuda/sm80/quantize_chunks.cuh"
#include "backends/cuda/sm80/rates.hpp"
#include "core/quantize.hpp"

namespace nb::gpu {
namespace sm80 {
namespace {

constexpr int kFlatThreads = 256;
constexpr int kSquare = 128;
constexpr int kSquareThreads = kSquare * kSquare / (kChunk * kChunksPerThread);

// Threads in the matrix's own order, each with the same chunk of four rows.
__device__ inline Walk flat_walk(const QuantizeParams& p, int64_t block) {
  const uint64_t thread = block * blockDim.x + threadIdx.x;
  const auto band = static_cast<int64_t>(thread / p.row_chunks);
  return {band * kChunksPerThread, static_cast<int64_t>(thread - band * p.row_chunks) * kChunk, 1, 0};
}

template <class Held>
__global__ void __launch_bounds__(kFlatThreads) quantize_groups(const __grid_constant__ QuantizeParams p) {
  const Walk walk = flat_walk(p, blockIdx.x);
  ptx::follow_previous_grid();
  Held chunks;
  chunks.load(p, walk);

  // A group has at least four lanes, so they settle one row's scale each and then share.
  const unsigned member = threadIdx.x & ((1U << p.block_shift) - 1);
  const unsigned own = member % kChunksPerThread;
  const auto exchange = [](uint32_t even, uint32_t odd, unsigned bit) {
    const bool upper = (threadIdx.x & bit) != 0;
    return max(upper ? odd : even, __shfl_xor_sync(0xffffffffU, upper ? even : odd, static_cast<int>(bit)));
  };
  uint32_t amax =
      exchange(exchange(chunks.amax(0), chunks.amax(1), 1), exchange(chunks.amax(2), chunks.amax(3), 1), 2);
  if (p.block_shift > 2) amax = max(amax, __shfl_xor_sync(0xffffffffU, amax, 4));
  if (p.block_shift > 3) amax = max(amax, __shfl_xor_sync(0xffffffffU, amax, 8));
  const int64_t row = min(walk.row + own, p.rows - 1);
  const Divisor settled = settle_scale(p, row * p.scale_columns + (walk.column / kChunk >> p.block_shift),
                                       amax, member == own && walk.row + own < p.rows);
  chunks.store(
      p, walk,
      {settled.of_quad_lane(0), settled.of_quad_lane(1), settled.of_quad_lane(2), settled.of_quad_lane(3)});
}

template <class Held>
__global__ void __launch_bounds__(Held::kMostThreads)
    quantize_rows(const __grid_constant__ QuantizeParams p) {
  const int span = static_cast<int>(blockDim.x) * kChunk * kChunksPerThread;
  Walk walk = row_walk<Held::kTurned>();
  ptx::follow_previous_grid();
  if (walk.row >= p.rows) return;
  Held chunks;
  uint32_t amax = 0;
  for (int64_t end = span;; end += span, walk.column += span) {
    chunks.load(p, walk);
    amax = max(amax, chunks.amax());
    if (end >= p.columns) break;
  }
  const Divisor divisor = settle_scale(p, walk.row, team_max(amax), threadIdx.x == 0);
  while (true) {
    chunks.store(p, walk, divisor);
    walk.column -= span;
    if (walk.column < 0) break;
    chunks.load(p, walk);
  }
}

template <class Held>
__global__ void __launch_bounds__(kSquareThreads) quantize_squares(const __grid_constant__ QuantizeParams p) {
  constexpr int kAcross = kSquare / kChunk;
  const auto squares = static_cast<unsigned>(p.scale_columns);
  const Walk walk{int64_t{blockIdx.x / squares} * kSquare + threadIdx.x / kAcross,
                  int64_t{blockIdx.x % squares} * kSquare + threadIdx.x % kAcross * kChunk,
                  kSquareThreads / kAcross, 0};
  ptx::follow_previous_grid();
  Held chunks;
  chunks.load(p, walk);
  chunks.store(p, walk, settle_scale(p, blockIdx.x, team_max(chunks.amax()), threadIdx.x == 0));
}

template <class Held>
__global__ void __launch_bounds__(Held::kMostThreads)
    measure_tensor(const __grid_constant__ QuantizeParams p) {
  ptx::follow_previous_grid();
  uint32_t amax = 0;
  for (int64_t block = blockIdx.x;; block += gridDim.x) {
    const Walk walk = flat_walk(p, block);
    if (__all_sync(0xffffffffU, walk.row >= p.rows)) break;
    Held chunks;
    chunks.load(p, walk);
    amax = max(amax, chunks.amax());
  }
  amax = team_max(amax);
  if (threadIdx.x == 0) p.maxima[blockIdx.x] = amax;
}

// Runs backward, to begin with what the first pass left in L2.
template <class Held>
__global__ void __launch_bounds__(kFlatThreads) quantize_tensor(const __grid_constant__ QuantizeParams p) {
  const Walk walk = flat_walk(p, gridDim.x - 1 - blockIdx.x);
  ptx::follow_previous_grid();
  Held chunks;
  chunks.load(p, walk);
  uint32_t amax = 0;
  for (int i = static_cast<int>(threadIdx.x); i < p.maxima_count; i += kFlatThreads)
    amax = max(amax, p.maxima[i]);
  chunks.store(p, walk, settle_scale(p, 0, team_max(amax), blockIdx.x == 0 && threadIdx.x == 0));
}

class QuantizePlan final : public DevicePlan<Quantize> {
 public:
  using DevicePlan::DevicePlan;

  int64_t workspace_bytes(const QuantizeArgs& args) const override {
    return args.out.format->block_rows == Format::kWhole ? max_maxima() * int64_t{sizeof(uint32_t)} : 0;
  }

 private:
  int max_maxima() const { return 2 * device().processors; }

  template <class Flat, class Square = Flat, class Row = Flat>
  void run_as(const QuantizeArgs& args, const Queue& queue, Memory workspace) const {
    const Format& format = *args.out.format;
    QuantizeParams p = quantize_params(args);
    const auto launch = [&](void (*kernel)(QuantizeParams), int64_t blocks, dim3 threads) {
      queue.launch(kernel, {.grid = static_cast<unsigned>(blocks), .block = threads, .overlap = true}, p);
    };
    const int64_t flat_threads = std::max<int64_t>(ceil_div(p.rows, kChunksPerThread) * p.row_chunks, 1);
    if (format.block_rows == Format::kWhole) {
      p.maxima = workspace.as<uint32_t>();
      p.maxima_count =
          static_cast<int>(std::min<int64_t>(ceil_div(flat_threads, Flat::kMostThreads), max_maxima()));
      launch(measure_tensor<Flat>, p.maxima_count, Flat::kMostThreads);
      launch(quantize_tensor<Flat>, ceil_div(flat_threads, kFlatThreads), kFlatThreads);
    } else if (format.block_rows == kSquare) {
      launch(quantize_squares<Square>, format.scale_rows(p.rows) * p.scale_columns, kSquareThreads);
    } else if (format.block_columns == Format::kWhole) {
      const dim3 threads = row_block(p.rows, p.columns, Row::kTurned, device(), Row::kMostThreads);
      launch(quantize_rows<Row>, ceil_div(p.rows, threads.y), threads);
    } else {
      launch(quantize_groups<Flat>, ceil_div(flat_threads, kFlatThreads), kFlatThreads);
    }
  }

  void run(const QuantizeArgs& args, const Queue& queue, Memory workspace) const override {
    if (args.out.format->hadamard != 0) {
      return run_as<TurnedChunks<Spread::warp>, TurnedChunks<Spread::half_warp>, TurnedChunks<Spread::quads>>(
          args, queue, workspace);
    }
    if (args.input.dtype == DType::bf16) return run_as<Chunks<DType::bf16>>(args, queue, workspace);
    if (args.input.dtype == DType::f16) return run_as<Chunks<DType::f16>>(args, queue, workspace);
    run_as<Chunks<DType::f32>>(args, queue, workspace);
  }
};

Refusal refuses(const QuantizeProblem& /*problem*/, const Device& device) {
  return runs_on(device) ? Refusal() : kTooOld;
}

std::vector<Config> configs(const QuantizeProblem& problem, const Device& device) {
  const Format& format = problem.format;
  const Rates rates = rates_of(device);
  const int reads = format.block_rows == Format::kWhole ? 2 : 1;
  const double row_bytes = static_cast<double>(reads * problem.columns * size_of(problem.dtype) +
                                               format.row_bytes(problem.columns));
  return {
      {.name = "default",
       .seconds = reads * rates.launch + static_cast<double>(problem.rows) * row_bytes / (0.9 * rates.memory),
       .tile = {std::max(format.block_rows, kChunksPerThread), 32 * kChunk * kChunksPerThread, 1}}};
}

std::unique_ptr<Plan<Quantize>> plan(const QuantizeProblem& /*problem*/, const Device& device,
                                     std::string_view /*config*/) {
  return std::make_unique<QuantizePlan>(device);
}

}  // namespace
}  // namespace sm80

extern const Kernel<Quantize> sm80_quantize{"sm80_quantize",
                                            sm80::refuses,
                                            sm80::configs,
                                            sm80::plan,
                                            {{Option::given_scales, Option::turned_format}, kScaledFormats}};

}  // namespace nb::gpu
