// A device in host memory with a simulated clock, and a linear kernel whose faults and speed a test sets.
#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>

#include "core/backend.hpp"
#include "core/error.hpp"
#include "core/host.hpp"
#include "reference/reference.hpp"

namespace nb::simulated {

struct Behaviour {
  double seconds = 1e-3;
  double jitter = 0;  // every other replay takes this share longer
  // Runs after the right result is written.
  std::function<void(const LinearArgs&, const Context&)> fault;
};

struct World {
  std::map<std::string, Behaviour, std::less<>> configs;  // our kernel's, best estimate first by name
  Behaviour vendor;
  Refusal refusal;  // of every problem
  bool lost = false;
  bool full = false;  // of memory
  double clock = 0;
  double jitter = 0;
};
inline World world;

inline constexpr int kWorkspaceBytes = 256;
inline constexpr double kCopyRate = 1e9;  // bytes read and written per second

class HostRuntime : public Runtime {
 public:
  std::span<const Device> devices() override { return {&description, 1}; }
  Buffer allocate(const Device& /*device*/, int64_t bytes) override {
    if (world.full) fail(NB_OUT_OF_MEMORY, "no memory");
    return {std::aligned_alloc(256, round_up(bytes, 256)), std::free};
  }
  void upload(const Device& /*device*/, Memory to, std::span<const std::byte> from) override {
    std::ranges::copy(from, to.as());
  }
  void download(const Device& /*device*/, std::span<std::byte> to, Memory from) override {
    std::copy_n(from.as(), to.size(), to.data());
  }
  Stream make_stream(const Device& /*device*/) override { return {}; }
  void copy(const Device& /*device*/, void* /*stream*/, Memory to, Memory from, int64_t bytes) override {
    world.clock += 2.0 * bytes / kCopyRate;
    if (!recording) std::copy_n(from.as(), bytes, to.as());
  }
  void wait(const Device& /*device*/, void* /*stream*/) override {
    if (world.lost) fail(NB_DEVICE_ERROR, "an illegal address");
  }
  Replay record(const Device& /*device*/, void* /*stream*/, std::function<void()> work) override {
    world.clock = world.jitter = 0;
    recording = true;
    work();
    recording = false;
    return [seconds = world.clock, jitter = world.jitter, replays = 0]() mutable {
      return seconds * (1 + (replays++ % 2) * jitter);
    };
  }

  bool recording = false;
  Device description{
      .name = "Simulated", .processors = 2, .memory_bytes = int64_t{1} << 30, .features = {"software"}};
};
inline HostRuntime runtime;  // NOLINT(bugprone-throwing-static-initialization)

class ReferencePlan : public Plan<Linear> {
 public:
  explicit ReferencePlan(Behaviour behaviour) : behaviour_(std::move(behaviour)) {}

  int64_t workspace_bytes(const LinearArgs& /*args*/) const override { return kWorkspaceBytes; }
  void launch(const LinearArgs& args, const Context& context) const override {
    world.clock += behaviour_.seconds;
    world.jitter = behaviour_.jitter;
    if (runtime.recording) return;
    const std::vector<double> out = reference::linear(args, reference::all_rows(args.input.rows));
    const int64_t n = args.weight.rows;
    for (int64_t at = 0; at < std::ssize(out); ++at)
      store(args.out, at / n * args.out.strides[0] + at % n, out[at]);
    if (behaviour_.fault) behaviour_.fault(args, context);
  }

 private:
  Behaviour behaviour_;
};

inline constexpr Kernel<Linear> kOurs{
    "ours",
    [](const LinearProblem& p, const Device&) {
      if (world.refusal) return world.refusal;
      const bool takes = p.input.dtype == DType::bf16 && !p.input_format && p.weight.is(FormatId::int4_row);
      return takes ? Refusal() : Refusal("takes bf16 by int4_row");
    },
    [](const LinearProblem&, const Device&) {
      std::vector<Config> configs;
      configs.reserve(world.configs.size());
      for (const auto& [name, behaviour] : world.configs)
        configs.push_back({name, 1.0 + configs.size(), {4, 8, 32}});
      return configs;
    },
    [](const LinearProblem&, const Device&, std::string_view config) -> std::unique_ptr<Plan<Linear>> {
      return std::make_unique<ReferencePlan>(world.configs.find(config)->second);
    },
    {kEpilogues, kScaledFormats}};

inline constexpr Kernel<Linear> kVendors{
    "library",
    [](const LinearProblem& p, const Device&) {
      return p.weight.format ? Refusal("takes floats") : Refusal();
    },
    [](const LinearProblem&, const Device&) { return std::vector<Config>{{"first"}}; },
    [](const LinearProblem&, const Device&, std::string_view) -> std::unique_ptr<Plan<Linear>> {
      return std::make_unique<ReferencePlan>(world.vendor);
    },
    {kEpilogues, kScaledFormats}};

inline Availability usable() { return {true, "simulated"}; }
// NOLINTBEGIN(bugprone-throwing-static-initialization): a failure ends the test program
inline const Backend own{
    .name = "own", .availability = usable, .runtime = &runtime, .lists = list_kernels(kOurs)};
inline const Backend vendor{.name = "vendor",
                            .vendor = true,
                            .availability = usable,
                            .runtime = &runtime,
                            .lists = list_kernels(kVendors)};
// NOLINTEND(bugprone-throwing-static-initialization)
inline const std::array<const Backend*, 2> backends{&own, &vendor};

// Changes one element of a call's output.
inline void nudge(const LinearArgs& args, int64_t row, int64_t column, float by) {
  const int64_t at = row * args.out.strides[0] + column;
  store(args.out, at, load(args.out, at) + by);
}

}  // namespace nb::simulated
