// The second stage of a split product: adds the splits' f32 sums in order, then applies the epilogue.
// A block takes one patch. The output may have any alignment.
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm90/linear/output.cuh"

namespace nb::gpu::linear {
namespace {

__global__ void __launch_bounds__(Partials::kPatchQuads)
    add_splits(const __grid_constant__ Partials partials, const __grid_constant__ Output output) {
  // A stored quad is two pairs, eight rows apart. Neighbouring lanes trade one for four in a row.
  const int lane = threadIdx.x % 32;
  const bool odd = lane % 2 != 0;
  const int row = blockIdx.x / partials.columns * Partials::kRows + odd * 8 + lane / 4;
  const int column =
      blockIdx.x % partials.columns * Partials::kColumns + threadIdx.x / 32 * 8 + (lane & 2) * 2;
  const float4* first = partials.data + int64_t{blockIdx.x} * Partials::kPatchQuads + threadIdx.x;

  // The product let this grid start only after everything before it had ended.
  const QuadWriter writer(output, column);
  const QuadWriter::Row terms = writer.read(min(row, output.rows - 1));
  ptx::release_next_grid();
  ptx::wait_for_previous_grid();
  const float4 sum = add_in_order(partials.splits,
                                  [&](int split) { return __ldcg(first + split * partials.split_quads()); });
  const float x = __shfl_xor_sync(~0U, odd ? sum.x : sum.z, 1);
  const float y = __shfl_xor_sync(~0U, odd ? sum.y : sum.w, 1);
  if (row < output.rows) writer.write(terms, odd ? float4{x, y, sum.z, sum.w} : float4{sum.x, sum.y, x, y});
}

}  // namespace

void finish(const Queue& queue, const Partials& partials, const Output& output) {
  queue.launch(add_splits,
               {.grid = partials.rows * partials.columns, .block = Partials::kPatchQuads, .overlap = true},
               partials, output);
}

}  // namespace nb::gpu::linear
