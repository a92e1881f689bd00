// The product's kernel for INT8 operands with a low-rank branch. The branch's steps follow each tile's own,
// and are added to its sums once those have their factors.
#include "backends/cuda/sm90/linear/gemm.cuh"

namespace nb::gpu::linear {
namespace {

struct BranchLoop : DirectLoop<ptx::Mma::s8> {
  __device__ static void add_branch(Sums& sums, Reader& reader, int width, bool tall) {
    const BranchParams& branch = reader.block.params.branch;
#pragma unroll 1
    for (int left = branch.bytes; left > 0; left -= kStepBytes) {
      reader.wait();
      if (branch.dtype == DType::bf16) {
        add_step<ptx::Mma::bf16>(sums, reader, min(left, kStepBytes), width, tall);
      } else {
        add_step<ptx::Mma::f16>(sums, reader, min(left, kStepBytes), width, tall);
      }
      reader.release(reader.at);
      reader.block.advance(reader.at);
    }
  }

 private:
  // A chunk that the tile lacks takes the first one's weights, so that there is no branch among the products.
  template <ptx::Mma Kind>
  __device__ static void add_step(Sums& sums, const Reader& reader, int bytes, int width, bool tall) {
    const ptx::Descriptor low = reader.input();
    const ptx::Descriptor up = reader.weight();
#pragma unroll 1
    for (int byte = 0; byte < bytes; byte += 2 * kWgmmaBytes) {
#pragma unroll
      for (auto& chunk : sums) ptx::pin(chunk);
      ptx::wgmma_fence();
#pragma unroll
      for (int index = 0; index < 2 * kChunks; ++index) {
        const int chunk = index % kChunks;
        const int row = tall ? chunk / 2 * kGroupRows : 0;
        const int column = (tall ? chunk % 2 : chunk) * kChunk;
        const int start = byte + index / kChunks * kWgmmaBytes;
        ptx::wgmma<Kind>(sums[chunk], low + (row * kStepBytes + start),
                         up + ((column < width ? column : 0) * kStepBytes + start));
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
#pragma unroll
      for (auto& chunk : sums) ptx::pin(chunk);
    }
  }
};

}  // namespace

const Gemms kInt8BranchGemms{gemm<BranchLoop>};

}  // namespace nb::gpu::linear
