#include "backends/cuda/sm90/linear/swapped_product.hpp"

#include <algorithm>
#include <cmath>

#include "backends/cuda/runtime/tensor_map.hpp"
#include "backends/cuda/sm90/linear/swapped.hpp"
#include "core/error.hpp"

namespace nb::gpu::linear {
namespace {

constexpr int kMostSplits = 8;       // the largest cluster that every device allows
constexpr int kBlockReserve = 1024;  // shared memory that the driver keeps for each block

struct Ring {
  int input_bytes;
  int stage_bytes;
  int stages;
  int shared_bytes;
  int resident;  // blocks on one SM
};

// Blocks share an SM where registers allow it and each still gets three stages.
Ring size_ring(const SwappedTiling& tiling, DType type, const Format& weight, const Device& device) {
  const int rows = tiling.groups * kSwappedRows;
  Ring ring{.input_bytes = tiling.tokens * kSwappedStep * size_of(type),
            .resident = kSwappedGroups / tiling.groups};
  ring.stage_bytes = ring.input_bytes + rows * static_cast<int>(weight.row_bytes(kSwappedStep));
  const auto stages = [&] {
    return ((device.shared_memory + kBlockReserve) / ring.resident - kBlockReserve - kSwappedHeader) /
           ring.stage_bytes;
  };
  while (ring.resident > 1 && stages() < 3) --ring.resident;
  ring.stages = std::min<int>(kSwappedStages, stages());
  ring.shared_bytes =
      kSwappedHeader + std::max(ring.stages * ring.stage_bytes, tiling.tokens * (rows + kSumPadding) * 4);
  return ring;
}

double estimate_seconds(const SwappedTiling& tiling, DType type, const LinearProblem& problem,
                        const Device& device) {
  const double blocks = 1.0 * ceil_div(problem.m, tiling.tokens) *
                        ceil_div(problem.n, tiling.groups * kSwappedRows) * tiling.splits;
  const double steps = ceil_div(ceil_div(problem.k, kSwappedStep), tiling.splits);
  const double load = std::ceil(blocks / device.processors);
  const double group = std::max(size_of(type) == 2 ? 520.0 : 350.0, tiling.tokens * 2.2 * size_of(type));
  const double weights = 1.0 * problem.n * problem.weight.format->row_bytes(problem.k) / 3e12;
  return (tiling.splits > 1 ? 8e-6 : 4e-6) +
         std::max(weights, steps * std::max(2.0, load * tiling.groups) * group / 1.6e9);
}

struct Candidate {
  std::string name;
  SwappedTiling tiling;
  double seconds;
};

// A name says whether K is split, not how often, so that it stays good as sizes change.
std::vector<Candidate> candidates(DType type, const LinearProblem& problem, const Device& device) {
  const int most = std::min<int64_t>(kMostSplits, ceil_div(problem.k, kSwappedStep));
  std::vector<Candidate> found;
  for (int tokens = 16; tokens <= 64; tokens *= 2) {
    for (const int groups : {1, 2, 4}) {
      const std::string name = text("{}x{}", tokens, groups * kSwappedRows);
      const auto candidate = [&](int splits) {
        const SwappedTiling tiling{tokens, groups, splits};
        return Candidate{splits > 1 ? name + "_split" : name, tiling,
                         estimate_seconds(tiling, type, problem, device)};
      };
      found.push_back(candidate(1));
      if (most > 1) found.push_back(candidate(2));
      for (int splits = 3; splits <= most; ++splits) {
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
    configs.push_back(
        {name, seconds + extra_seconds, {tiling.tokens, tiling.groups * kSwappedRows, kSwappedStep}});
  }
  return configs;
}

SwappedProduct::SwappedProduct(DType type, const LinearProblem& problem, const Device& device,
                               std::string_view config)
    : type_(type), tiling_(find_tiling(type, problem, device, config)) {}

void SwappedProduct::run(const Queue& queue, const Codes& input, const Codes& weight,
                         const Output& output) const {
  const Ring ring = size_ring(tiling_, type_, weight.format, queue.device());
  const int rows = tiling_.groups * kSwappedRows;
  const int weight_bytes = static_cast<int>(weight.format.row_bytes(kSwappedStep));
  const SwappedParams params{
      .input_map = map_rows(input, int64_t{input.columns} * size_of(type_), 128, tiling_.tokens),
      .weight_map = map_rows(weight, weight.format.row_bytes(weight.columns), weight_bytes, rows),
      .weight = weight,
      .output = output,
      .token_tiles = ceil_div(input.rows, tiling_.tokens),
      .splits = tiling_.splits,
      .steps = ceil_div(input.columns, kSwappedStep),
      .stages = ring.stages,
      .input_bytes = ring.input_bytes,
      .stage_bytes = ring.stage_bytes};
  queue.launch(swapped_kernel(type_, tiling_.tokens),
               {.grid = params.token_tiles * ceil_div(weight.rows, rows) * tiling_.splits,
                .block = 128 * tiling_.groups,
                .shared_bytes = static_cast<size_t>(ring.shared_bytes),
                .cluster = tiling_.splits,
                .overlap = true},
               params);
}

}  // namespace nb::gpu::linear
