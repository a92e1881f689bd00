// The product's kernels for 16-bit operands.
#include "backends/cuda/sm90/linear/gemm.cuh"

namespace nb::gpu::linear {

const GemmKernel kBf16Gemm = gemm<DirectLoop<ptx::Mma::bf16>>;
const GemmKernel kF16Gemm = gemm<DirectLoop<ptx::Mma::f16>>;

}  // namespace nb::gpu::linear
