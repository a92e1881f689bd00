#include "backends/cuda/sm90/linear/swapped_product.hpp"

#include <algorithm>
#include <cmath>

#include "backends/cuda/sm90/linear/rates.hpp"
#include "backends/cuda/sm90/linear/swapped.hpp"
#include "backends/cuda/sm90/linear/tiling.hpp"
#include "core/error.hpp"

namespace nb::gpu::linear {
namespace {

constexpr int kMostSplits = 16;
constexpr int kBlockReserve = 1024;  // shared memory that the driver keeps for each block

struct Ring {
  int stage_bytes;
  int stages;
  int shared_bytes;
  int resident;  // blocks on one SM
};

// Blocks share an SM where registers allow it and each still gets three stages.
Ring size_ring(const SwappedTiling& tiling, DType type, const Format& weight, const Device& device) {
  Ring ring{.stage_bytes = tiling.tokens * kSwappedStep * size_of(type) +
                           tiling.rows * static_cast<int>(weight.row_bytes(kSwappedStep)),
            .resident = kSwappedMostRows / tiling.rows};
  const auto stages = [&] {
    return ((device.shared_memory + kBlockReserve) / ring.resident - kBlockReserve - kSwappedHeader) /
           ring.stage_bytes;
  };
  while (ring.resident > 1 && stages() < 3) --ring.resident;
  ring.stages = std::min<int>(kSwappedStages, stages());
  ring.shared_bytes = kSwappedHeader + std::max(ring.stages * ring.stage_bytes,
                                                tiling.tokens * (tiling.rows + kSumPadding) * 4);
  return ring;
}

// Decoding and products share the schedulers, so their cycles add. Blocks are not spread evenly over SMs
// that have room for several.
double estimate_seconds(const SwappedTiling& tiling, DType type, const LinearProblem& problem,
                        const Device& device) {
  const Ring ring = size_ring(tiling, type, *problem.weight.format, device);
  const int64_t blocks =
      ceil_div(problem.m, tiling.tokens) * ceil_div(problem.n, tiling.rows) * tiling.splits;
  const double load =
      blocks <= device.processors ? 1 : round_up(ceil_div(blocks, device.processors), ring.resident);
  const double steps = ceil_div(ceil_div(problem.k, kSwappedStep), tiling.splits);
  const double slice_cycles = type == DType::e4m3 ? 300 + 2.1 * tiling.tokens : 400 + 3.1 * tiling.tokens;
  const double step_cycles = std::max(load * tiling.rows / 64, 1.2) * slice_cycles;
  const double main =
      std::max({steps * step_cycles / kCyclesPerSecond, blocks * steps * ring.stage_bytes / 7e12,
                problem.n * problem.weight.format->row_bytes(problem.k) / kMemoryBytesPerSecond});
  const double ends = 1.5e-6 + load * tiling.rows * tiling.tokens * 7e-11;
  return kLaunchSeconds + main + ends +
         (tiling.splits > 1 ? finish_seconds(1.0 * problem.m * problem.n * tiling.splits) : 0);
}

struct Candidate {
  std::string name;
  SwappedTiling tiling;
  double seconds;
};

// A name says whether K is split, not how often, so that it stays good as sizes change.
std::vector<Candidate> candidates(DType type, const LinearProblem& problem, const Device& device) {
  const int64_t steps = ceil_div(problem.k, kSwappedStep);
  std::vector<Candidate> found;
  for (int tokens = 16; tokens <= 128; tokens *= 2) {
    for (const int rows : {64, 128, 256}) {
      if (swapped_slices(tokens) == 2 && rows < kSwappedMostRows) continue;
      const std::string name = text("{}x{}", tokens, rows);
      const auto candidate = [&](int splits) {
        const SwappedTiling tiling{tokens, rows, splits};
        return Candidate{splits > 1 ? name + "_split" : name, tiling,
                         estimate_seconds(tiling, type, problem, device)};
      };
      found.push_back(candidate(1));
      if (steps > 1) found.push_back(candidate(2));
      for (int splits = 3; splits <= kMostSplits; ++splits) {
        if (!uses_every_split(steps, splits)) continue;
        if (Candidate other = candidate(splits); other.seconds < found.back().seconds)
          found.back() = std::move(other);
      }
    }
  }
  std::ranges::stable_sort(found, {}, &Candidate::seconds);
  return found;
}

SwappedTiling find_tiling(DType type, const LinearProblem& problem, const Device& device,
                          std::string_view config) {
  for (const Candidate& candidate : candidates(type, problem, device)) {
    if (candidate.name == config) return candidate.tiling;
  }
  fail(NB_INVALID_VALUE, "linear: this kernel has no configuration {} for this problem", config);
}

}  // namespace

std::vector<Config> swapped_configs(DType type, const LinearProblem& problem, const Device& device,
                                    double extra_seconds) {
  std::vector<Config> configs;
  for (const auto& [name, tiling, seconds] : candidates(type, problem, device)) {
    configs.push_back({name, seconds + extra_seconds, {tiling.tokens, tiling.rows, kSwappedStep}});
  }
  return configs;
}

SwappedProduct::SwappedProduct(DType type, const LinearProblem& problem, const Device& device,
                               std::string_view config)
    : type_(type), tiling_(find_tiling(type, problem, device, config)) {}

int64_t SwappedProduct::workspace_bytes(const LinearArgs& args) const {
  return tiling_.splits > 1 ? Partials::of(tiling_.splits, args.input.rows, args.weight.rows).bytes() : 0;
}

void SwappedProduct::run(const Queue& queue, const Codes& input, const Codes& weight, const Output& output,
                         Memory workspace) const {
  const auto [tokens, rows, splits] = tiling_;
  const Ring ring = size_ring(tiling_, type_, weight.format, queue.device());
  const int step_bytes = static_cast<int>(weight.format.row_bytes(kSwappedStep));
  const SwappedParams params{
      .input_map = map_rows(input, int64_t{input.columns} * size_of(type_), 128, tokens),
      .weight_map = map_rows(weight, weight.format.row_bytes(weight.columns), step_bytes, rows),
      .weight = weight,
      .output = output,
      .partials = splits > 1 ? Partials::of(splits, input.rows, weight.rows, workspace) : Partials(),
      .rows = rows,
      .slabs = size_of(type_),
      .steps = ceil_div(input.columns, kSwappedStep),
      .split_steps = ceil_div(ceil_div(input.columns, kSwappedStep), splits),
      .stages = ring.stages,
      .stage_bytes = ring.stage_bytes};
  queue.launch(swapped_kernel(type_, tokens),
               {.grid = dim3(ceil_div(input.rows, tokens), ceil_div(weight.rows, rows), splits),
                .block = swapped_threads(tokens, rows),
                .shared_bytes = static_cast<size_t>(ring.shared_bytes),
                .overlap = true},
               params);
  if (splits > 1) finish(queue, params.partials, output);
}

}  // namespace nb::gpu::linear
