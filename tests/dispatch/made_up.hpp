// A made-up card with one back end of our own and one vendor's. Their plans run the reference.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "core/backend.hpp"
#include "core/host.hpp"
#include "reference/reference.hpp"

namespace nb::made_up {

struct Counters {
  std::atomic<int> plans_made;
  std::atomic<int> plans_alive;
  std::atomic<int> vendor_loads;
  std::atomic<bool> vendor_missing;
  std::atomic<bool> slow_planning;
};
inline Counters counters;

inline Device card(int processors = 132) {
  return {.kind = DeviceKind::cuda, .name = "Test Card", .architecture = 90, .processors = processors};
}

struct QuantizePlan : Plan<Quantize> {
  void launch(const QuantizeArgs& args, const Context& /*context*/) const override {
    reference::quantize(args);
  }
};

// Scribbles over its own workspace first, which spoils the result if a sequence keeps anything there.
struct LinearPlan : Plan<Linear> {
  static constexpr int64_t kScratch = 512;

  LinearPlan() {
    ++counters.plans_made;
    ++counters.plans_alive;
    if (counters.slow_planning) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  ~LinearPlan() override { --counters.plans_alive; }

  int64_t workspace_bytes(const LinearArgs& /*args*/) const override { return kScratch; }
  void launch(const LinearArgs& args, const Context& context) const override {
    if (describe(args).input.alignment != 16) throw std::logic_error("the product's input is not aligned");
    std::fill_n(context.workspace.as<uint8_t>(), kScratch, 0xff);
    const std::vector<double> out = reference::linear(args, reference::all_rows(args.input.rows));
    std::ranges::copy(out, args.out.data<float>());
  }
};

inline std::unique_ptr<Plan<Linear>> plan_linear(const LinearProblem&, const Device&, std::string_view) {
  return std::make_unique<LinearPlan>();
}

inline constexpr Kernel<Quantize> kQuantizer{
    "quantizer",
    [](const QuantizeProblem& p, const Device&) {
      return p.format.id == FormatId::mxfp4 ? Refusal("no mxfp4") : Refusal();
    },
    [](const QuantizeProblem&, const Device&) { return std::vector<Config>{{"only", 1}}; },
    [](const QuantizeProblem&, const Device&, std::string_view) -> std::unique_ptr<Plan<Quantize>> {
      return std::make_unique<QuantizePlan>();
    },
    {{}, kScaledFormats}};

inline constexpr Kernel<Linear> kTiled{
    "tiled",
    [](const LinearProblem& p, const Device&) {
      return p.input.format ? Refusal() : Refusal("needs a quantized input");
    },
    [](const LinearProblem&, const Device&) { return std::vector<Config>{{"slow", 5}, {"fast", 3}}; },
    plan_linear,
    {kEpilogues, kScaledFormats}};

// It quantizes by itself, and takes longer with more rows.
inline constexpr Kernel<Linear> kFused{"fused",
                                       [](const LinearProblem& p, const Device&) {
                                         return p.input_format && p.m <= 16 ? Refusal()
                                                                            : Refusal("fuses few rows only");
                                       },
                                       [](const LinearProblem& p, const Device&) {
                                         return std::vector<Config>{{"only", static_cast<double>(p.m) - 0.5}};
                                       },
                                       plan_linear,
                                       {kEpilogues | Options{Option::input_format}, kScaledFormats}};

inline constexpr Kernel<Linear> kVendors{
    "library",
    [](const LinearProblem& p, const Device&) {
      return p.input_format || p.k == 7 ? Refusal("not this one") : Refusal();
    },
    [](const LinearProblem&, const Device&) { return std::vector<Config>{{"first", 0.001}}; },
    plan_linear,
    {kEpilogues | Options{Option::input_format}, kScaledFormats}};

struct NoRuntime : Runtime {
  std::span<const Device> devices() override { return {}; }
  Buffer allocate(const Device&, int64_t) override { return {}; }
  void upload(const Device&, Memory, std::span<const std::byte>) override {}
  void download(const Device&, std::span<std::byte>, Memory) override {}
  Stream make_stream(const Device&) override { return {}; }
  void copy(const Device&, void*, Memory, Memory, int64_t) override {}
  void wait(const Device&, void*) override {}
  Replay record(const Device&, void*, std::function<void()>) override { return {}; }
};

inline std::span<const Backend* const> backends() {
  static NoRuntime runtime;
  static const Backend own{.name = "own",
                           .device_kind = DeviceKind::cuda,
                           .runtime = &runtime,
                           .lists = list_kernels(kQuantizer, kTiled, kFused)};
  static const Backend vendor{.name = "vendor",
                              .device_kind = DeviceKind::cuda,
                              .vendor = true,
                              .availability =
                                  [] {
                                    ++counters.vendor_loads;
                                    return Availability{!counters.vendor_missing, "its library is missing"};
                                  },
                              .runtime = &runtime,
                              .lists = list_kernels(kVendors)};
  static const Backend* const list[] = {&vendor, &own};
  return list;
}

inline const Backend* vendor() { return backends()[0]; }
inline const Backend* own() { return backends()[1]; }

}  // namespace nb::made_up
