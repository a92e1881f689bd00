// The second stage of a split product: adds the splits' f32 sums in order, then applies the epilogue.
// A block takes one patch. The output may have any alignment.
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm90/linear/output.cuh"

namespace nb::gpu::linear {
namespace {

template <bool Gated>
__global__ void __launch_bounds__(Partials::kPatchQuads, Gated ? 2 : 4)
    add_splits(const __grid_constant__ Partials partials, const __grid_constant__ Output output) {
  constexpr int kSides = Gated ? 2 : 1;
  const int across = partials.columns / kSides;
  const int lane = threadIdx.x % 32;
  const bool odd = lane % 2 != 0;
  const int row = blockIdx.x / across * Partials::kRows + odd * 8 + lane / 4;
  const int column = blockIdx.x % across * Partials::kColumns + threadIdx.x / 32 * 8 + (lane & 2) * 2;
  // A stored quad is two pairs, eight rows apart. Neighbouring lanes trade one for four in a row.
  const auto sum_of = [&](int side) {
    const float4* first =
        partials.data + (int64_t{blockIdx.x} * kSides + side) * Partials::kPatchQuads + threadIdx.x;
    const float4 sum = add_in_order(
        partials.splits, [&](int split) { return __ldcg(first + split * partials.split_quads()); });
    const float x = __shfl_xor_sync(~0U, odd ? sum.x : sum.z, 1);
    const float y = __shfl_xor_sync(~0U, odd ? sum.y : sum.w, 1);
    return odd ? float4{x, y, sum.z, sum.w} : float4{sum.x, sum.y, x, y};
  };

  // The product let this grid start only after everything before it had ended.
  const QuadWriter writer(output, column);
  const QuadWriter::Row terms = writer.read(min(row, output.rows - 1));
  ptx::release_next_grid();
  ptx::wait_for_previous_grid();
  const float4 sums = sum_of(0);
  const std::optional<float4> up = Gated ? std::optional(sum_of(1)) : std::nullopt;
  if (row < output.rows) writer.write(terms, sums, up);
}

}  // namespace

void finish(const Queue& queue, const Partials& partials, const Output& output) {
  const unsigned blocks = partials.rows * ceil_div(output.columns, Partials::kColumns);
  queue.launch(output.gated ? add_splits<true> : add_splits<false>,
               {.grid = blocks, .block = Partials::kPatchQuads, .overlap = true}, partials, output);
}

}  // namespace nb::gpu::linear
