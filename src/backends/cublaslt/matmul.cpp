// cuBLASLt is column-major, so it computes out^T = weight @ input^T: its A is the weight, transposed.
#include "backends/cublaslt/matmul.hpp"

#include <cublasLt.h>

#include <bit>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "backends/cublaslt/requirements.hpp"
#include "backends/vendor/capture.hpp"
#include "core/error.hpp"

// The loaded library's function of that name, looked up once.
#define NB_LT(name)                                                          \
  ([] {                                                                      \
    static auto* const function = library().function<decltype(name)>(#name); \
    return function;                                                         \
  }())

namespace nb::cublaslt {
namespace {

constexpr uint64_t kWorkspaceLimit = 32 << 20;  // what cuBLAS's manual recommends from Hopper on

void check(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? NB_OUT_OF_MEMORY : NB_DEVICE_ERROR,
       "linear: cuBLASLt failed: {}", NB_LT(cublasLtGetStatusString)(status));
}

// Threads may share a handle. None is destroyed, since the driver may be gone at exit.
cublasLtHandle_t handle_of(int device) {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (handle == nullptr) {
    const vendor::RelaxedCapture relaxed;
    check(NB_LT(cublasLtCreate)(&handle));
  }
  return handle;
}

template <class Opaque>
using Owned = std::unique_ptr<Opaque, cublasStatus_t (*)(Opaque*)>;

cudaDataType_t data_type(DType dtype) {
  switch (dtype) {
    case DType::f32:
      return CUDA_R_32F;
    case DType::f16:
      return CUDA_R_16F;
    case DType::bf16:
      return CUDA_R_16BF;
    case DType::e4m3:
      return CUDA_R_8F_E4M3;
    case DType::i8:
      return CUDA_R_8I;
    case DType::u8:
      return CUDA_R_4F_E2M1;
    case DType::i32:
      return CUDA_R_32I;
    default:
      fail(NB_INTERNAL_ERROR, "linear: cuBLASLt has no type for {}", name(dtype));
  }
}

Owned<cublasLtMatrixLayoutOpaque_t> layout(const Matmul::Side& side, int64_t rows, int64_t columns) {
  cublasLtMatrixLayout_t made = nullptr;
  const int64_t stride = side.dtype == DType::u8 ? 2 * side.stride : side.stride;
  check(NB_LT(cublasLtMatrixLayoutCreate)(&made, data_type(side.dtype), columns, rows, stride));
  return {made, NB_LT(cublasLtMatrixLayoutDestroy)};
}

// The weight's and the input's.
std::array<int32_t, 2> scale_modes(Scaling scaling) {
  switch (scaling) {
    case Scaling::row:
      return {CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F};
    case Scaling::block:
      return {CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F};
    case Scaling::mx:
      return {CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0};
    case Scaling::nv:
      return {CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3};
    default:
      return {CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F, CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F};
  }
}

Owned<cublasLtMatmulDescOpaque_t> operation(const Matmul& matmul, const Pointers& pointers) {
  const bool integer = matmul.out.dtype == DType::i32;
  cublasLtMatmulDesc_t made = nullptr;
  check(NB_LT(cublasLtMatmulDescCreate)(&made, integer ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F,
                                        integer ? CUDA_R_32I : CUDA_R_32F));
  Owned<cublasLtMatmulDescOpaque_t> owned(made, NB_LT(cublasLtMatmulDescDestroy));
  const auto set = [&]<class T>(cublasLtMatmulDescAttributes_t attribute, const T& value) {
    check(
        NB_LT(cublasLtMatmulDescSetAttribute)(made, attribute, static_cast<const void*>(&value), sizeof(T)));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (matmul.given_factors) set(CUBLASLT_MATMUL_DESC_POINTER_MODE, int32_t{CUBLASLT_POINTER_MODE_DEVICE});
  if (matmul.fast) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  if (matmul.scaling != Scaling::none) {
    const auto [weight_mode, input_mode] = scale_modes(matmul.scaling);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, weight_mode);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, input_mode);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, pointers.weight_scales);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, pointers.input_scales);
  }
  if (matmul.bias) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE,
        matmul.gelu_tanh ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, data_type(matmul.out.dtype));
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointers.bias);
  } else if (matmul.gelu_tanh) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_GELU);
  }
  return owned;
}

struct Descriptors {
  Descriptors(const Matmul& matmul, const Pointers& pointers)
      : product(operation(matmul, pointers)),
        weight(layout(matmul.weight, matmul.n, matmul.k)),
        input(layout(matmul.input, matmul.m, matmul.k)),
        residual(layout(matmul.residual.value_or(matmul.out), matmul.m, matmul.n)),
        out(layout(matmul.out, matmul.m, matmul.n)) {}

  Owned<cublasLtMatmulDescOpaque_t> product;
  Owned<cublasLtMatrixLayoutOpaque_t> weight, input, residual, out;
};

Owned<cublasLtMatmulPreferenceOpaque_t> preference(const Matmul& matmul) {
  cublasLtMatmulPreference_t made = nullptr;
  check(NB_LT(cublasLtMatmulPreferenceCreate)(&made));
  Owned<cublasLtMatmulPreferenceOpaque_t> owned(made, NB_LT(cublasLtMatmulPreferenceDestroy));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(NB_LT(cublasLtMatmulPreferenceSetAttribute)(made, attribute, &value, sizeof(value)));
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceLimit);
  // The other schemes round a split K's partial sums to the output's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, matmul.weight.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, matmul.input.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, matmul.residual.value_or(matmul.out).alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, matmul.out.alignment);
  return owned;
}

}  // namespace

const vendor::Library& library() {
  static const vendor::Library loaded(
      {"cuBLASLt", "libcublasLt.so.13", "NARROWBIT_CUBLASLT_LIBRARY", "cublasLtGetVersion", kOldest});
  return loaded;
}

std::optional<Algorithm> choose(const Matmul& matmul, int device, int rank) {
  const vendor::RelaxedCapture relaxed;
  // The heuristic looks at whether these are set and how they are aligned, and reads none of them.
  const void* aligned = reinterpret_cast<const void*>(uintptr_t{256});
  const Descriptors described(matmul, {.input_scales = aligned, .weight_scales = aligned, .bias = aligned});
  std::vector<cublasLtMatmulHeuristicResult_t> results(rank + 1);
  int found = 0;
  const cublasStatus_t status = NB_LT(cublasLtMatmulAlgoGetHeuristic)(
      handle_of(device), described.product.get(), described.weight.get(), described.input.get(),
      described.residual.get(), described.out.get(), preference(matmul).get(), rank + 1, results.data(),
      &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return std::nullopt;
  check(status);
  if (found == 0) return std::nullopt;
  const cublasLtMatmulHeuristicResult_t& result = results[found - 1];
  return Algorithm{std::bit_cast<decltype(Algorithm::opaque)>(result.algo),
                   static_cast<int64_t>(result.workspaceSize)};
}

void run(const Matmul& matmul, const Algorithm& algorithm, const Pointers& pointers, void* workspace,
         int device, void* stream) {
  const Descriptors described(matmul, pointers);
  const auto chosen = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm.opaque);
  const float float_one = 1;
  const int32_t integer_one = 1;
  const int32_t zero = 0;  // in either type
  const void* one = matmul.out.dtype == DType::i32 ? static_cast<const void*>(&integer_one) : &float_one;
  const void* alpha = matmul.given_factors ? pointers.factors : one;
  const void* beta = matmul.residual ? one : &zero;
  if (matmul.given_factors) beta = pointers.factors + 1;
  check(NB_LT(cublasLtMatmul)(handle_of(device), described.product.get(), alpha, pointers.weight,
                              described.weight.get(), pointers.input, described.input.get(), beta,
                              matmul.residual ? pointers.residual : pointers.out, described.residual.get(),
                              pointers.out, described.out.get(), &chosen, workspace,
                              algorithm.workspace_bytes, static_cast<cudaStream_t>(stream)));
}

}  // namespace nb::cublaslt
