// Turns rows of floats for a product that does not turn its own input. A thread takes a chunk of 8 elements.
#include "backends/cuda/runtime/in_flight.hpp"
#include "backends/cuda/sm80/rates.hpp"
#include "backends/cuda/sm80/row_team.cuh"
#include "backends/cuda/tile/turn.cuh"
#include "core/transform.hpp"

namespace nb::gpu {
namespace sm80 {
namespace {

using tile::FloatChunk;

constexpr int kThreads = 128;

struct Rows {
  std::byte* data;
  int64_t pitch;
  DType dtype;
  bool aligned;  // to 16 bytes
};

__global__ void __launch_bounds__(kThreads)
    turn_rows(Rows input, Rows out, int64_t rows, int row_chunks, int hadamard) {
  // The product that follows may draw its weights into L2 meanwhile. It waits for this grid, and so for the
  // last.
  ptx::release_next_grid();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = index / row_chunks;
  const int64_t column = index % row_chunks * FloatChunk::kSize;
  const std::byte* from = input.data + min(row, rows - 1) * input.pitch;
  ptx::wait_for_previous_grid();
  FloatChunk chunk[1];
  if (input.aligned) {
    chunk[0] = FloatChunk::load(from, input.dtype, column);
  } else {
#pragma unroll
    for (int i = 0; i < FloatChunk::kSize; ++i)
      chunk[0].values[i] = tile::load_float(from, input.dtype, column + i);
  }
  tile::turn_across_lanes(chunk, hadamard);
  if (row >= rows) return;
  std::byte* to = out.data + row * out.pitch;
  if (out.aligned && out.dtype == DType::bf16) {
    reinterpret_cast<uint4*>(to)[column / FloatChunk::kSize] = chunk[0].pack(DType::bf16);
    return;
  }
#pragma unroll
  for (int i = 0; i < FloatChunk::kSize; ++i)
    tile::store_float(to, out.dtype, column + i, chunk[0].values[i]);
}

class TurnPlan final : public DevicePlan<Transform> {
 public:
  using DevicePlan::DevicePlan;

 private:
  void run(const TransformArgs& args, const Queue& queue, Memory /*workspace*/) const override {
    const auto rows_of = [](const TensorView& view) {
      return Rows{view.data(), view.pitch(0), view.dtype, view.alignment() == 16};
    };
    const auto row_chunks = static_cast<int>(args.out.columns / FloatChunk::kSize);
    if (row_chunks == 0) return;
    const auto blocks = static_cast<unsigned>(ceil_div(args.out.rows * row_chunks, kThreads));
    const InFlight earlier(queue);
    queue.launch(turn_rows, {.grid = blocks, .block = kThreads, .overlap = true}, rows_of(args.input),
                 rows_of(args.out.data), args.out.rows, row_chunks, args.prologue.hadamard);
    earlier.note(Release::at_once, {Bytes::of(args.out.data)});
  }
};

Refusal refuses(const TransformProblem& problem, const Device& device) {
  if (!runs_on(device)) return kTooOld;
  return problem.prologue.hadamard == 0 ? "only turns" : Refusal();
}

std::vector<Config> configs(const TransformProblem& problem, const Device& device) {
  const Rates rates = rates_of(device);
  const double bytes = 2.0 * problem.rows * problem.columns * size_of(problem.dtype);
  return {{.name = "default", .seconds = rates.launch + bytes / (0.85 * rates.memory)}};
}

std::unique_ptr<Plan<Transform>> plan(const TransformProblem& /*problem*/, const Device& device,
                                      std::string_view /*config*/) {
  return std::make_unique<TurnPlan>(device);
}

}  // namespace
}  // namespace sm80

extern const Kernel<Transform> sm80_turn{
    "sm80_turn", sm80::refuses, sm80::configs, sm80::plan, {{Option::turn}}};

}  // namespace nb::gpu
