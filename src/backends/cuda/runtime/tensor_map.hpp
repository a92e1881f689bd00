// Tensor maps, which tell the TMA unit how to cut boxes out of a tensor.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace nb::gpu {

struct MapAxis {
  int64_t size;   // elements, at least 1
  int64_t pitch;  // bytes, a multiple of 16; ignored for the first axis and where size is 1
  int box;        // elements, at most 256
};

// Axes run from the innermost outward. `swizzle` is 0, 32, 64 or 128 bytes, and no less than a row of
// the box. Loads outside the tensor give zeros, and stores there are dropped.
CUtensorMap make_tensor_map(const void* address, int element_bytes, int swizzle,
                            std::initializer_list<MapAxis> axes);

}  // namespace nb::gpu
