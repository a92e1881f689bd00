#include "backends/cuda/sm80/linear_tiling.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>

#include "backends/cuda/sm80/linear_stream.hpp"
#include "backends/cuda/sm80/rates.hpp"
#include "core/error.hpp"

namespace nb::gpu::sm80 {
namespace {

constexpr int kStaticSharedBytes = 8 * kMaxTileRows + 512;

struct Candidate {
  LinearTiling tiling;
  double seconds;
};

double as_double(int64_t value) { return static_cast<double>(value); }

// What one block asks of its SM in a step, and how many of each there are. The constants are fitted to
// timings on an H100.
struct Demand {
  int64_t steps;
  double issue_slots;  // of one warp; a product takes several
  double bytes;
  int room;        // blocks that fit on an SM
  int full_warps;  // that it takes to keep one busy
  int steps_ahead;
};

Demand demand_of(const LinearTiling& tiling, const LinearProblem& problem, const Device& device) {
  const Rates rates = rates_of(device);
  const StageShape shape = tiling.shape(problem);
  const int64_t tokens = std::min<int64_t>(problem.m, tiling.tokens);
  const int by_memory =
      rates.shared_per_processor / (tiling.shared_bytes(problem) + kStaticSharedBytes + kBlockReserve);
  if (tiling.streams()) {
    const int depth = kStreamStepBytes * 8 / shape.weight_bits;
    const int ahead = 64 / tiling.rows;
    const int64_t steps = round_up(ceil_div(problem.k, depth * tiling.warps * tiling.splits), ahead);
    const double nibbles = tiling.tokens == 8 ? 310 : 265;
    const double decoding = shape.weight_bits == 4 ? nibbles : (shape.input_bits == 8 ? 100 : 215);
    const double input_bytes = as_double(tokens * depth * shape.input_bits / 8);
    const double start_and_end = 350 / as_double(std::max<int64_t>(steps, 1));
    constexpr double kMissesL1 = 0.75;
    return {
        steps,
        tiling.rows / 16.0 * (decoding + 0.043 * tiling.tokens * depth) + 0.023 * input_bytes + start_and_end,
        kMissesL1 * tiling.warps * (tiling.rows * kStreamStepBytes + input_bytes),
        std::min(by_memory, max_stream_warps(tiling.tokens, device.architecture) / tiling.warps),
        10,
        ahead};
  }
  const double product_slots = 2.0 * kWarpRows * kWarpDepth * rates.instructions / rates.half_products;
  const double per_token = 13 + product_slots / (problem.input.dtype == DType::i8 ? 4 : 1);
  return {ceil_div(ceil_div(problem.k, shape.depth()), tiling.splits),
          (shape.few_tokens() && shape.weight_bits == 8 ? 1150 : 600) +
              per_token * as_double(round_up(tokens, tiling.tokens == 32 ? 16 : 32)),
          as_double(tiling.rows * shape.weight_bytes() + tokens * shape.input_bytes()),
          std::min(by_memory, shape.max_threads() / (32 * tiling.warps)),
          shape.few_tokens() ? 12 : 8,
          tiling.stages - 1};
}

double estimate(const LinearTiling& tiling, const LinearProblem& problem, const Device& device) {
  constexpr double kMemoryLatency = 0.85e-6;
  const Rates rates = rates_of(device);
  const Demand demand = demand_of(tiling, problem, device);
  const int64_t blocks =
      ceil_div(problem.m, tiling.tokens) * ceil_div(problem.n, tiling.rows) * tiling.splits;
  const int64_t load = std::max<int64_t>(ceil_div(blocks, device.processors), 1);
  const int room = std::max(demand.room, 1);
  const double resident = as_double(std::min<int64_t>(load, room));

  const double busy = std::min(1.0, resident * tiling.warps / demand.full_warps);
  const double step =
      std::max({tiling.warps * demand.issue_slots / (rates.instructions * busy), demand.bytes / rates.cache,
                kMemoryLatency / (demand.steps_ahead * resident)});
  // A streaming block's last wave, with too few warps to hide their waits, takes as long as a full one.
  const int64_t turns = tiling.streams() && load > room ? round_up(load, room) : load;
  const double main = as_double(turns * demand.steps) * step;
  const double read = as_double(problem.n * problem.weight.format->row_bytes(problem.k)) / rates.memory;
  double seconds = rates.launch + as_double(1 + ceil_div(load, room)) * kMemoryLatency +
                   std::max(main, read) + 0.1 * std::min(main, read);
  if (tiling.splits > 1)
    seconds += 0.4 * rates.launch + 8 * as_double(problem.m * problem.n * tiling.splits) / rates.memory;
  if (route_of(problem) == Route::expanded)
    seconds += rates.launch + 3 * as_double(problem.m * problem.k) / rates.memory;
  return seconds;
}

bool can_stream(const LinearProblem& problem) {
  const Route route = *route_of(problem);
  const Format& weight = *problem.weight.format;
  if (problem.m > 16 || problem.k % 32 != 0 || problem.weight.alignment < 16) return false;
  if (route != Route::expanded && problem.input.alignment < 16) return false;
  if (weight.is_for_weights()) return weight.code_bits() == 4;
  if (route == Route::bytes) return weight.code == CodeType::e4m3 && weight.block_columns == Format::kWhole;
  if (weight.scale == ScaleType::e8m0)
    return weight.code == CodeType::e2m1 && problem.input.dtype != DType::f16;
  return weight.block_columns == Format::kWhole || weight.row_bytes(weight.block_columns) >= kStreamStepBytes;
}

std::vector<LinearTiling> streaming_tilings(const LinearProblem& problem, const Device& device) {
  const int tokens = problem.m <= 8 ? 8 : 16;
  const int64_t steps = ceil_div(problem.weight.format->row_bytes(problem.k), kStreamStepBytes);
  std::vector<LinearTiling> tilings;
  const int max_rows = max_stream_rows(problem.input.dtype, problem.weight.format->code, tokens);
  const bool grouped = problem.weight.format->is_for_weights();
  const int max_warps = grouped ? kGroupedStreamWarps : max_stream_warps(tokens, device.architecture);
  for (int rows = 16; rows <= max_rows; rows *= 2) {
    if (grouped && rows != kGroupedStreamRows) continue;
    for (int warps = 2; warps <= max_warps; warps *= 2) {
      for (int splits = 1; splits == 1 || (splits <= 8 && splits * warps <= steps); splits *= 2) {
        tilings.push_back({tokens, rows, splits, warps, 0});
      }
    }
  }
  return tilings;
}

std::vector<LinearTiling> staged_tilings(int tokens, const LinearProblem& problem) {
  const StageShape shape = LinearTiling{.tokens = tokens}.shape(problem);
  const int64_t steps = ceil_div(problem.k, shape.depth());
  std::vector<LinearTiling> tilings;
  // A tile has a thread for each of its tokens' scales, and so at least as many rows as tokens.
  for (int rows = tokens; rows * shape.depth_warps() <= shape.max_threads(); rows += kWarpRows) {
    for (const int splits : {1, 2, 4, 8, 16}) {
      if (splits > 1 && steps < 2 * splits) break;
      const bool integer_sums = shape.sums_integers(problem.input.dtype == DType::i8);
      if (integer_sums && ceil_div(steps, splits) * shape.depth() > kLongestIntegerRun) continue;
      for (int stages = 2; stages <= kMaxLinearStages; ++stages) {
        tilings.push_back({tokens, rows, splits, rows / kWarpRows * shape.depth_warps(), stages});
      }
    }
  }
  return tilings;
}

std::vector<Candidate> candidates(const LinearProblem& problem, const Device& device) {
  std::vector<Candidate> found;
  const auto add_best = [&](const std::vector<LinearTiling>& tilings, size_t count) {
    const size_t first = found.size();
    for (const LinearTiling& tiling : tilings) {
      if (tiling.shared_bytes(problem) + kStaticSharedBytes > device.shared_memory) continue;
      found.push_back({tiling, estimate(tiling, problem, device)});
    }
    std::stable_sort(found.begin() + static_cast<ptrdiff_t>(first), found.end(),
                     [](const Candidate& a, const Candidate& b) { return a.seconds < b.seconds; });
    for (Candidate& other : found | std::views::drop(first + count)) other.seconds = INFINITY;
  };
  if (can_stream(problem)) add_best(streaming_tilings(problem, device), 6);
  const Format& weight = *problem.weight.format;
  const int most_tokens = weight.is_for_weights() ? most_grouped_tokens(weight.code_bits()) : 128;
  if (problem.m > 64 && most_tokens == 128) add_best(staged_tilings(128, problem), 3);
  // Two stages of 128 tokens in 16 bits do not fit a graphics card's shared memory.
  if (problem.m > 32 && most_tokens >= 64) add_best(staged_tilings(64, problem), 2);
  if (problem.m <= 512 || found.empty()) add_best(staged_tilings(32, problem), 3);
  std::ranges::stable_sort(found, {}, &Candidate::seconds);
  return found;
}

}  // namespace

std::optional<Route> route_of(const LinearProblem& problem) {
  if (!problem.weight.format) return {};
  if (!problem.input.format)
    return problem.input.dtype == DType::f32 ? std::optional<Route>() : Route::floats;
  const Format& input = *problem.input.format;
  const Format& weight = *problem.weight.format;
  const bool whole_rows = input.block_columns == Format::kWhole;
  if (input.code == weight.code && input.code_bits() == 8) {
    if (whole_rows && weight.block_columns == Format::kWhole) return Route::bytes;
    if (input.id == FormatId::fp8_group && weight.id == FormatId::fp8_block) return Route::bytes;
  }
  const bool exact_in_bf16 = input.scale == ScaleType::e8m0 || (whole_rows && input.code == CodeType::e4m3);
  if (exact_in_bf16 && weight.scale == ScaleType::e8m0) return Route::expanded;
  return {};
}

BlockScales block_scales_of(const std::optional<Format>& format, StageShape shape, bool aligned) {
  if (!format || format->block_columns == Format::kWhole || format->is_for_weights()) return {};
  const int step_bytes = shape.depth() / format->block_columns * size_of(format->scale_dtype());
  const bool e8m0 = format->scale == ScaleType::e8m0;
  return {.row_shift = std::countr_zero(static_cast<unsigned>(format->block_rows)),
          .column_shift = std::countr_zero(static_cast<unsigned>(format->block_columns)),
          .step_bytes = step_bytes,
          .stage_pitch = step_bytes + (e8m0 && !aligned ? 4 : 0),
          .e8m0 = e8m0};
}

std::string LinearTiling::name() const {
  if (streams()) return text("stream_{}x{}_split{}_warps{}", tokens, rows, splits, warps);
  return text("staged_{}x{}_split{}_stages{}", tokens, rows, splits, stages);
}

StageShape LinearTiling::shape(const LinearProblem& problem) const {
  return {tokens, problem.weight.format->code_bits(), route_of(problem) == Route::bytes ? 8 : 16};
}

int LinearTiling::stage_bytes(const LinearProblem& problem) const {
  const StageShape stage = shape(problem);
  const int weight_scales = block_scales_of(problem.weight.format, stage, false).stage_pitch;
  const int input_scales =
      stage.input_bits == 8 ? block_scales_of(problem.input.format, stage, false).stage_pitch : 0;
  return rows * (stage.weight_pitch() + weight_scales) + tokens * (stage.input_pitch() + input_scales);
}

int LinearTiling::shared_bytes(const LinearProblem& problem) const {
  const int sums =
      (streams() ? warps : shape(problem).depth_warps()) * tokens * StageShape::sum_pitch(rows) * 4;
  return std::max(stages * stage_bytes(problem), sums);
}

std::vector<Config> linear_configs(const LinearProblem& problem, const Device& device) {
  std::vector<Config> configs;
  for (const auto& [tiling, seconds] : candidates(problem, device)) {
    configs.push_back({tiling.name(), seconds, {tiling.tokens, tiling.rows, tiling.shape(problem).depth()}});
  }
  return configs;
}

std::optional<std::pair<LinearTiling, double>> whole_tiling(const LinearProblem& problem,
                                                            const Device& device, int tokens) {
  std::optional<std::pair<LinearTiling, double>> best;
  for (const LinearTiling& tiling : staged_tilings(tokens, problem)) {
    if (tiling.splits > 1 || tiling.shared_bytes(problem) + kStaticSharedBytes > device.shared_memory)
      continue;
    const double seconds = estimate(tiling, problem, device);
    if (!best || seconds < best->second) best = {tiling, seconds};
  }
  return best;
}

LinearTiling linear_tiling(const LinearProblem& problem, const Device& device, std::string_view config) {
  for (const Candidate& candidate : candidates(problem, device)) {
    if (candidate.tiling.name() == config) return candidate.tiling;
  }
  fail(NB_INVALID_VALUE, "linear: the mma.sync kernel has no configuration {} for this problem", config);
}

}  // namespace nb::gpu::sm80
