#include "backends/vulkan/kernels/spirv.hpp"

namespace nb::vulkan::spirv {

constexpr uint32_t kQuantizeWords[] = {
#include "quantize.inc"
};
const SpirV kQuantize = kQuantizeWords;

constexpr uint32_t kLinearVectorWords[] = {
#include "linear_vector.inc"
};
const SpirV kLinearVector = kLinearVectorWords;

constexpr uint32_t kLinearVectorDotWords[] = {
#include "linear_vector_dot.inc"
};
const SpirV kLinearVectorDot = kLinearVectorDotWords;

constexpr uint32_t kLinearTiledWords[] = {
#include "linear_tiled.inc"
};
const SpirV kLinearTiled = kLinearTiledWords;

constexpr uint32_t kLinearTiledDotWords[] = {
#include "linear_tiled_dot.inc"
};
const SpirV kLinearTiledDot = kLinearTiledDotWords;

constexpr uint32_t kLinearMatrixF16Words[] = {
#include "linear_matrix_f16.inc"
};
const SpirV kLinearMatrixF16 = kLinearMatrixF16Words;

constexpr uint32_t kLinearMatrixBf16Words[] = {
#include "linear_matrix_bf16.inc"
};
const SpirV kLinearMatrixBf16 = kLinearMatrixBf16Words;

constexpr uint32_t kLinearMatrixI8Words[] = {
#include "linear_matrix_i8.inc"
};
const SpirV kLinearMatrixI8 = kLinearMatrixI8Words;

constexpr uint32_t kLinearReduceWords[] = {
#include "linear_reduce.inc"
};
const SpirV kLinearReduce = kLinearReduceWords;

constexpr uint32_t kAttentionTiledWords[] = {
#include "attention_tiled.inc"
};
const SpirV kAttentionTiled = kAttentionTiledWords;

constexpr uint32_t kAttentionMatrixF16Words[] = {
#include "attention_matrix_f16.inc"
};
const SpirV kAttentionMatrixF16 = kAttentionMatrixF16Words;

constexpr uint32_t kAttentionMatrixBf16Words[] = {
#include "attention_matrix_bf16.inc"
};
const SpirV kAttentionMatrixBf16 = kAttentionMatrixBf16Words;

constexpr uint32_t kMergeWords[] = {
#include "merge.inc"
};
const SpirV kMerge = kMergeWords;

}  // namespace nb::vulkan::spirv
