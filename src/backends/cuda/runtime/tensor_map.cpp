#include "backends/cuda/runtime/tensor_map.hpp"

#include <cudaTypedefs.h>

#include <array>

#include "backends/cuda/runtime/status.hpp"
#include "core/error.hpp"

namespace nb::gpu {
namespace {

constexpr int kMaxRank = 5;

// Fetched through the runtime, so that the library loads on machines with no driver.
PFN_cuTensorMapEncodeTiled_v12000 encoder() {
  static void* const address = [] {
    void* found = nullptr;
    check(
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault, nullptr),
        "finding cuTensorMapEncodeTiled");
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(address);
}

CUtensorMapDataType data_type(int element_bytes) {
  if (element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

CUtensorMapSwizzle swizzle_mode(int bytes) {
  if (bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  if (bytes == 64) return CU_TENSOR_MAP_SWIZZLE_64B;
  return bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_NONE;
}

}  // namespace

CUtensorMap make_tensor_map(const void* address, int element_bytes, int swizzle,
                            std::initializer_list<MapAxis> axes) {
  std::array<cuuint64_t, kMaxRank> sizes{};
  std::array<cuuint64_t, kMaxRank> pitches{};
  std::array<cuuint32_t, kMaxRank> box{};
  const std::array<cuuint32_t, kMaxRank> steps{1, 1, 1, 1, 1};
  cuuint32_t rank = 0;
  for (const MapAxis& axis : axes) {
    sizes.at(rank) = axis.size;
    pitches.at(rank) = axis.size == 1 ? 16 : axis.pitch;
    box.at(rank++) = axis.box;
  }
  CUtensorMap map{};
  const CUresult status =
      encoder()(&map, data_type(element_bytes), rank, const_cast<void*>(address), sizes.data(),
                pitches.data() + 1, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle_mode(swizzle), CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(NB_DEVICE_ERROR, "cuda: the driver refused a tensor map of {} x {} elements (error {})", sizes[1],
         sizes[0], static_cast<int>(status));
  }
  return map;
}

}  // namespace nb::gpu
