// The CPU back end's kernel lists: every operation, once per instruction set.
#include "core/backend.hpp"

#include "backends/cpu/kernels.hpp"
#include "backends/cpu/runtime.hpp"
#include "core/text.hpp"

namespace nb {
namespace cpu {

// Names the tables that vector/ defines when it is compiled for `isa`.
#define NB_INSTRUCTION_SET(isa, flops)                                  \
  namespace isa {                                                       \
  extern const RowRoutines kRows;                                       \
  extern const ProductRoutines kProducts;                               \
  extern const AttentionRoutines kSteps;                                \
  constexpr InstructionSet kSet{#isa, flops, kRows, kProducts, kSteps}; \
  }

NB_INSTRUCTION_SET(portable, 1.5e10)
#if defined(__x86_64__)
NB_INSTRUCTION_SET(avx2, 8e10)
NB_INSTRUCTION_SET(avx512_vnni, 1.4e11)
#elif defined(__aarch64__)
NB_INSTRUCTION_SET(neon_dot, 4e10)
#endif

namespace {

template <const InstructionSet& Set, class Op, const Operation<Op>& Impl>
void add_kernel(Backend& backend) {
  using Problem = typename Op::Problem;
  static const std::string name = text("{}_{}", Op::kName, Set.name);
  static const Kernel<Op> kernel{
      .name = name,
      .refuses = [](const Problem& problem, const Device& device) -> Refusal {
        if (&Set != &portable::kSet && !device.has(Set.name)) return text("needs a CPU with {}", Set.name);
        return Impl.refuses == nullptr ? Refusal() : Impl.refuses(problem);
      },
      .configs = [](const Problem& problem, const Device&) { return Impl.configs(problem, Set); },
      .plan = [](const Problem& problem, const Device&,
                 std::string_view config) { return Impl.plan(problem, Set, config); },
      .takes = Impl.takes};
  std::get<KernelList<Op>>(backend.lists).push_back(&kernel);
}

template <const InstructionSet& Set>
void add_kernels(Backend& backend) {
  add_kernel<Set, Quantize, kQuantize>(backend);
  add_kernel<Set, Linear, kLinear>(backend);
  add_kernel<Set, Attention, kAttention>(backend);
  add_kernel<Set, Merge, kMerge>(backend);
  add_kernel<Set, Transform, kTransform>(backend);
  add_kernel<Set, Rotate, kRotate>(backend);
  add_kernel<Set, Append, kAppend>(backend);
  add_kernel<Set, Experts, kExperts>(backend);
}

Availability availability() {
  std::string sets(portable::kSet.name);
  for (const std::string& feature : host_runtime().devices().front().features) sets += ", " + feature;
  return {true, sets};
}

Backend make_backend() {
  Backend backend{.name = "cpu",
                  .device_kind = DeviceKind::cpu,
                  .availability = availability,
                  .runtime = &host_runtime(),
                  .packer = &kPanelPacker};
#if defined(__x86_64__)
  add_kernels<avx512_vnni::kSet>(backend);
  add_kernels<avx2::kSet>(backend);
#elif defined(__aarch64__)
  add_kernels<neon_dot::kSet>(backend);
#endif
  add_kernels<portable::kSet>(backend);
  return backend;
}

}  // namespace
}  // namespace cpu

const Backend& cpu_backend() {
  static const Backend backend = cpu::make_backend();
  return backend;
}

}  // namespace nb
