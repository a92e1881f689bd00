// The product's kernels for 8-bit operands.
#include "backends/cuda/sm90/linear/gemm.cuh"

namespace nb::gpu::linear {

const Gemms kFastFp8Gemms = direct_gemms<ptx::Mma::e4m3>();
const Gemms kPreciseFp8Gemms{gemm<PromotingLoop<Unscaled>>};
const Gemms kBlockScaledGemms{gemm<PromotingLoop<BlockScaled>>};
const Gemms kInt8Gemms = direct_gemms<ptx::Mma::s8>();

}  // namespace nb::gpu::linear
