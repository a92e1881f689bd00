// The shaders, as the build compiled them.
#pragma once

#include "backends/vulkan/runtime/commands.hpp"

namespace nb::vulkan::spirv {

extern const SpirV kQuantize;
extern const SpirV kTransform;
extern const SpirV kTurn;
extern const SpirV kLinearVector;
extern const SpirV kLinearVectorDot;
extern const SpirV kLinearTiled;
extern const SpirV kLinearTiledDot;
extern const SpirV kLinearMatrixF16;
extern const SpirV kLinearMatrixBf16;
extern const SpirV kLinearMatrixI8;
extern const SpirV kLinearReduce;
extern const SpirV kAttentionTexts;
extern const SpirV kAttentionTiled;
extern const SpirV kAttentionMatrixF16;
extern const SpirV kAttentionMatrixBf16;
extern const SpirV kMerge;
extern const SpirV kExperts;

}  // namespace nb::vulkan::spirv
