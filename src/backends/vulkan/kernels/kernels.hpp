// The Vulkan kernels. Each is defined by the file of its name, and runs the shader of that name.
#pragma once

#include "core/backend.hpp"

namespace nb::vulkan {

extern const Kernel<Quantize> kQuantize;
extern const Kernel<Transform> kTransform;
extern const Kernel<Transform> kTurn;
extern const Kernel<Linear> kLinearVector;
extern const Kernel<Linear> kLinearTiled;
extern const Kernel<Linear> kLinearMatrix;
extern const Kernel<Attention> kAttentionTiled;
extern const Kernel<Attention> kAttentionMatrix;
extern const Kernel<Merge> kMerge;
extern const Kernel<Experts> kExperts;

}  // namespace nb::vulkan
