// Linear through cuBLASLt: the operands as they are stored, or widened to 16 bits first.
#include <algorithm>

#include "backends/cublaslt/matmul.hpp"
#include "backends/cublaslt/plan.hpp"
#include "backends/cuda/linear/widen.hpp"
#include "backends/cuda/runtime/rates.hpp"
#include "backends/cuda/runtime/runtime.hpp"
#include "core/error.hpp"

namespace nb::cublaslt {
namespace {

constexpr std::array<std::string_view, 3> kChoices{"first_choice", "second_choice", "third_choice"};

Availability availability() { return library().availability(); }

Refusal refuses_stored(const LinearProblem& problem, const Device& device) {
  if (!library().availability().usable) return library().availability().detail;
  if (Refusal reason = refusal(problem, device, library().version())) return reason;
  // Where it may be the default, the library is asked now, while another kernel can still take the call.
  const Mode mode = *mode_of(problem);
  if (gpu::rates_of(device).measured || has_algorithm(problem, device, mode)) return {};
  return "has no algorithm for these sizes on this card";
}

Refusal refuses_widened(const LinearProblem& problem, const Device& device) {
  if (!library().availability().usable) return library().availability().detail;
  return widened_refusal(problem, device, library().version());
}

std::vector<Config> stored_configs(const LinearProblem& problem, const Device& device) {
  const double seconds = estimate(problem, device, *mode_of(problem));
  std::vector<Config> ranked;
  ranked.reserve(kChoices.size());
  for (const std::string_view choice : kChoices)
    ranked.push_back({std::string(choice), seconds, {128, 128, 128}});
  return ranked;
}

std::vector<Config> widened_configs(const LinearProblem& problem, const Device& device) {
  return {{std::string(kChoices[0]), estimate(problem, device, Mode::floats), {128, 128, 128}}};
}

template <bool kWidens>
std::unique_ptr<Plan<Linear>> plan(const LinearProblem& problem, const Device& device,
                                   std::string_view config) {
  const auto* choice = std::ranges::find(kChoices, config);
  if (choice == kChoices.end()) fail(NB_INVALID_VALUE, "linear: cuBLASLt has no configuration {}", config);
  return make_plan(problem, device, kWidens ? Mode::floats : *mode_of(problem),
                   static_cast<int>(choice - kChoices.begin()));
}

const Kernel<Linear> kMatmul{
    "matmul",
    refuses_stored,
    stored_configs,
    plan<false>,
    {kEpilogues | Options{Option::any_input_format, Option::short_scales}, kWeightFormats}};
const Kernel<Linear> kWidenedMatmul{"widened_matmul",
                                    refuses_widened,
                                    widened_configs,
                                    plan<true>,
                                    {kEpilogues | Options{Option::short_scales}, gpu::kWidenedFormats}};

}  // namespace
}  // namespace nb::cublaslt

const nb::Backend& nb::cublaslt_backend() {
  static const Backend backend{.name = "cublaslt",
                               .device_kind = DeviceKind::cuda,
                               .vendor = true,
                               .availability = [] { return vendor::on_a_gpu(cublaslt::availability); },
                               .runtime = &gpu::runtime(),
                               .lists = list_kernels(cublaslt::kMatmul, cublaslt::kWidenedMatmul)};
  return backend;
}
