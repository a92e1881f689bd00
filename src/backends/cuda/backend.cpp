// Our own CUDA kernels. A new one is a declaration and an entry here, and a line in CMakeLists.txt.
#include "core/backend.hpp"

#include "backends/cuda/runtime/runtime.hpp"

namespace nb {
namespace gpu {

// Quantizers.
extern const Kernel<Quantize> kQuantize;

// Linear layers on Hopper.
extern const Kernel<Linear> kLinearWgmma, kLinearWgmmaFolded, kLinearWgmmaWidened, kLinearWgmmaSwapped,
    kLinearWgmmaSwappedFolded;

// Linear layers on any card.

// Attention on Hopper.
extern const Kernel<Attention> sm90_attention_exact;
extern const Kernel<Attention> sm90_attention_8bit;

// Attention on any card.

}  // namespace gpu

const Backend& cuda_backend() {
  using namespace gpu;
  static const Backend backend{.name = "cuda",
                               .device_kind = DeviceKind::cuda,
                               .availability = availability,
                               .runtime = &runtime(),
                               .lists = {
                                   KernelList<Quantize>{&kQuantize},
                                   KernelList<Linear>{
                                       &kLinearWgmma,
                                       &kLinearWgmmaFolded,
                                       &kLinearWgmmaWidened,
                                       &kLinearWgmmaSwapped,
                                       &kLinearWgmmaSwappedFolded,
                                   },
                                   KernelList<Attention>{
                                       &sm90_attention_exact,
                                       &sm90_attention_8bit,
                                   },
                                   KernelList<Merge>{},
                               }};
  return backend;
}

}  // namespace nb
