// Our own CUDA kernels. A new one is a declaration and an entry here, and a line in CMakeLists.txt.
#include "core/backend.hpp"

#include "backends/cuda/runtime/runtime.hpp"

namespace nb {
namespace gpu {

// Passes over an operand.
extern const Kernel<Quantize> sm80_quantize, sm80_quantize_weights;
extern const Kernel<Transform> sm80_transform, sm80_transform_any, sm80_turn;
extern const Kernel<Rotate> sm80_rotate;
extern const Kernel<Append> sm80_append;

// Linear layers on Hopper.
extern const Kernel<Linear> kLinearWgmma, kLinearWgmmaInt4, kLinearWgmmaFolded, kLinearWgmmaMxInput,
    kLinearWgmmaWidened, kLinearSwapped, kLinearNibbles;

// Linear layers on any card.
extern const Kernel<Linear> sm80_linear, sm80_linear_int8, sm80_linear_thin, sm80_linear_widened;

// Experts: those products, by groups.
extern const Kernel<Experts> kExpertsWgmma, kExpertsSwapped, kExpertsNibbles, sm80_experts, sm80_experts_int8;

// Attention on Hopper.
extern const Kernel<Attention> sm90_attention_exact;
extern const Kernel<Attention> sm90_attention_8bit;

// Attention on any card.
extern const Kernel<Attention> sm80_attention_exact;
extern const Kernel<Attention> sm80_attention_int8;
extern const Kernel<Merge> sm80_merge;

}  // namespace gpu

const Backend& cuda_backend() {
  using namespace gpu;
  static const Backend backend{
      .name = "cuda",
      .device_kind = DeviceKind::cuda,
      .availability = availability,
      .runtime = &runtime(),
      .lists = list_kernels(
          sm80_quantize, sm80_quantize_weights, sm80_transform, sm80_transform_any, sm80_turn, sm80_rotate,
          sm80_append,  // passes
          kLinearWgmma, kLinearWgmmaInt4, kLinearWgmmaFolded, kLinearWgmmaMxInput, kLinearWgmmaWidened,
          kLinearSwapped, kLinearNibbles, sm80_linear, sm80_linear_int8, sm80_linear_thin,
          sm80_linear_widened,                                                               // linear
          kExpertsWgmma, kExpertsSwapped, kExpertsNibbles, sm80_experts, sm80_experts_int8,  // experts
          sm90_attention_exact, sm90_attention_8bit, sm80_attention_exact, sm80_attention_int8, sm80_merge)};
  return backend;
}

}  // namespace nb
