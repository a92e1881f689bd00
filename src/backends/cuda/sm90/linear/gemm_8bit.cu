// The product's kernels for 8-bit operands.
#include "backends/cuda/sm90/linear/gemm.cuh"

namespace nb::gpu::linear {

const GemmKernel kFastFp8Gemm = gemm<DirectLoop<ptx::Mma::e4m3>>;
const GemmKernel kPreciseFp8Gemm = gemm<PromotingLoop<Unscaled>>;
const GemmKernel kBlockScaledGemm = gemm<PromotingLoop<BlockScaled>>;
const GemmKernel kInt8Gemm = gemm<DirectLoop<ptx::Mma::s8>>;

}  // namespace nb::gpu::linear
