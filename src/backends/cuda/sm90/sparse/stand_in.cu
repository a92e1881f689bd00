// Adds to each row the mean keys and values of the blocks that the main loop has left out.
#include "backends/cuda/sm90/sparse/rows.cuh"

namespace nb::gpu::sm90 {
namespace {

using tile::kLog2e;

// A block for each block of queries. The grid's rows count the sparse heads.
template <class T, int Dim>
__global__ void __launch_bounds__(kRowsThreads, Dim == 64 ? 2 : 1)
    stand_in(const __grid_constant__ SparseParams p, float* energies) {
  auto& staged = shared<StagedPairs<Dim>>();
  ptx::follow_previous_grid();
  if (static_cast<int>(blockIdx.y) >= *p.sparse_heads) return;
  const Head head = Head::at(p.sparse_heads[1 + blockIdx.y], p.queries.heads);
  const int pools = p.keys.count / kSparseBlock;
  staged.fetch(p.mean_keys, p.mean_values, p.kv_head(head), 0, pools);
  const int first = static_cast<int>(blockIdx.x) * kSparseBlock + 16 * warp() + quad();
  const auto place = [&](int row) { return first + 8 * row < p.queries.count ? first + 8 * row : -1; };
  const int64_t first_row = int64_t{head.index} * p.queries.count;
  const WarpRows<T, Dim> rows(p.queries.grouped, head, place);
  WarpAttention<T, Dim> attention;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float lse = place(row) < 0 ? -INFINITY : p.lse[first_row + place(row)];
    if (lse == -INFINITY) continue;
    attention.top[row] = lse * kLog2e;
    attention.mass[row] = 0.25F;
    attention.for_pairs(row, p.grouped_out, head.batch, head.head, place(row),
                        [](const uint32_t& pair, float& a, float& b) {
                          a = tile::unpack2<T>(pair).x;
                          b = tile::unpack2<T>(pair).y;
                        });
  }
  const uint32_t* exact = p.exact.row(int64_t{head.index} * p.queries.blocks + blockIdx.x);
  const float unit = p.scale * kLog2e;
#pragma unroll 1
  for (int pool = 0; pool < pools; pool += kStepKeys) {
    const uint32_t listed = exact[pool / kStepKeys];
    if (pool % kSparseBlock == 0) {
      if (pool > 0) {
        __syncthreads();
        staged.fetch(p.mean_keys, p.mean_values, p.kv_head(head), pool, pools);
      }
      await_copies();
    }
    attention.add(rows, staged, pool, listed | bits_from(pool, pools), unit, kLog2Block);
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    attention.finish(row);
    float energy = 0;
#pragma unroll
    for (int i = 0; i < Dim / 4; ++i)
      energy += attention.sums[i / 2][2 * row + i % 2] * attention.sums[i / 2][2 * row + i % 2];
    energy = tile::quad_sum(energy);
    if (place(row) < 0) continue;
    attention.store(row, p.grouped_out, head.batch, head.head, place(row));
    if (energies != nullptr && member() == 0) energies[first_row + place(row)] = energy;
  }
}

}  // namespace

void Sparse::add_stand_ins(const Queue& queue, float* energies) const {
  with_types([&]<class T, int Dim>() {
    queue.launch(stand_in<T, Dim>,
                 {.grid = dim3(params_.queries.blocks, params_.all_heads()),
                  .block = kRowsThreads,
                  .shared_bytes = sizeof(StagedPairs<Dim>),
                  .overlap = true},
                 params_, energies);
  });
}

}  // namespace nb::gpu::sm90
