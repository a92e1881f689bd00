// The product's kernels for 16-bit operands.
#include "backends/cuda/sm90/linear/gemm.cuh"

namespace nb::gpu::linear {

const Gemms kBf16Gemms = direct_gemms<ptx::Mma::bf16>();
const Gemms kF16Gemms = direct_gemms<ptx::Mma::f16>();

}  // namespace nb::gpu::linear
