#include "backends/cuda/sm90/linear/swapped_tiling.hpp"

#include <algorithm>
#include <cmath>

#include "backends/cuda/runtime/rates.hpp"
#include "backends/cuda/sm90/linear/nibbles.hpp"
#include "backends/cuda/sm90/linear/rates.hpp"
#include "core/text.hpp"

namespace nb::gpu::linear {
namespace {

constexpr int kMostSplits = 8;  // the largest portable cluster
constexpr int kMostTokenTiles = 16;
constexpr int kAheadBytes = 64 << 10;
constexpr int kLastColumns = 1024;
constexpr int kLastColumnsWithTable = 4096;
constexpr int kAheadBytesWithTable = 84 << 10;  // which is drawn too

// The SMs that clusters of this size can fill. A cluster stays within a group of SMs, whose sizes are an
// H100 SXM's, and the last few SMs take only pairs.
int usable_processors(int cluster, const Device& device) {
  if (cluster <= 2) return device.processors;
  const int clusters = 2 * (18 / cluster) + 5 * (16 / cluster) + 8 / cluster;
  return std::max(1, clusters * device.processors / 132) * cluster;
}

// A scheduler's cycles for eight weights in each lane of a warp.
double word_cycles(const SwappedTiling& tiling, const SwappedWork& work) {
  const DType input = tiling.input_type(work);
  const double e4m3 = work.weight.code == CodeType::e4m3 && input != DType::e4m3 ? 3 : 0;
  if (!tiling.wgmma)
    return (size_of(input) == 2 ? 22.5 : (input == DType::u8 ? 32 : 14.5)) + e4m3 + tiling.tokens;
  if (work.is_int8_pair()) return std::max(36 + 0.1 * tiling.tokens, 0.3 * tiling.tokens);
  const bool scaled = work.weight.block_columns != Format::kWhole;
  const double decoding = work.weight.code_bits() == 8 ? 38 + e4m3 + (scaled ? 20 : 0)
                                                       : (tiling.interleaves(work) || !scaled ? 32 : 46);
  return std::max(decoding + (tiling.tokens > 128 ? 0.31 : 0.34) * tiling.tokens, 0.53 * tiling.tokens);
}

// Before a block's first product: preparing its input, or finding its rows' INT8 factors.
double starting_seconds(const SwappedTiling& tiling, const SwappedLayout& layout, const SwappedWork& work) {
  const int steps = ceil_div(layout.steps, tiling.splits);
  const int warps_a_scheduler = ceil_div(tiling.warps(), 4);
  if (work.is_int8_pair()) {
    // Teams on a tile of many tokens each read their own input, which L2 is slow to supply.
    return (tiling.teams > 1 && tiling.tokens > 128 ? 2.8e-6 : 0.3e-6) +
           ceil_div(steps, 16) * warps_a_scheduler * 0.2e-6;
  }
  if (!work.prepares) return 0;
  const auto turns = [&](int of_steps) {
    return ceil_div(of_steps << layout.run_shift, 8 * tiling.warps() / layout.tokens) * warps_a_scheduler;
  };
  return turns(steps) * (work.norms ? 0.3e-6 : 0.2e-6) + (work.norms ? turns(layout.steps) * 0.1e-6 : 0);
}

// From the last product to the output.
double adding_seconds(const SwappedTiling& tiling, const SwappedLayout& layout) {
  const double bytes = 4.0 * layout.tokens * tiling.rows;
  const double exchange = bytes * 135e-12 / (tiling.splits * tiling.warps());
  if (tiling.wgmma) return tiling.splits == 1 ? bytes * 3e-12 : 0.35e-6 + bytes * 44e-12 + exchange;
  const double teams = bytes * 3e-12 * (tiling.teams - 1);
  return teams + (tiling.splits == 1 ? bytes * 20e-12 : 0.5e-6 + bytes * 84e-12 + exchange);
}

// If the busiest SM gets `load` blocks. The constants are fitted to timings on an H100 SXM.
double seconds_at(int64_t load, int64_t blocks, const SwappedTiling& tiling, const SwappedLayout& layout,
                  const SwappedWork& work) {
  const int together = static_cast<int>(std::min<int64_t>(load, tiling.resident));
  const double rounds = 1.0 * load / together;
  const int steps = ceil_div(layout.steps, tiling.splits);
  const double words =
      1.0 * ceil_div(steps, tiling.teams) * tiling.step(work.weight) / (tiling.wgmma ? 16 : 8);
  // With wgmma, each team has a warp on every scheduler, so one with a step fewer leaves its turns to the
  // others.
  const double mean_words = tiling.wgmma ? 1.0 * steps / tiling.teams * kWgmmaStep / 16 : words;
  const double cycles = word_cycles(tiling, work);
  const double lone_warp = cycles + (tiling.wgmma ? 19 + 0.18 * tiling.tokens : 0);
  const double block_bytes = 1.0 * steps * layout.step_bytes;
  const int64_t row_bytes = work.weight.row_bytes(work.k) + work.weight.scale_columns(work.k) *
                                                                scale_bytes(work.weight.scale) *
                                                                (work.weight.has_offsets() ? 2 : 1);
  // Blocks that all stand at one place along K use the memory's channels unevenly.
  const bool in_step = work.weight.code_bits() == 8 && tiling.splits == 1 && load < tiling.resident;
  const double main =
      overlapped({rounds * mean_words * ceil_div(tiling.warps() * together, 4) * cycles / kCyclesPerSecond,
                  rounds * words * lone_warp / kCyclesPerSecond,
                  rounds * steps * 0.19e-6,  // the producer
                  1.0 * work.halves * work.n * row_bytes / (in_step ? 2.8e12 : 2.98e12),
                  load * block_bytes / 140e9, blocks * block_bytes / (tiling.wgmma ? 19e12 : 10.5e12)});
  const double ends = 2.3e-6 + 28e-9 * tiling.splits + starting_seconds(tiling, layout, work) +
                      adding_seconds(tiling, layout);
  // Behind its quantizer, a single wave of an INT8 product has its start and its first weights for nothing.
  if (work.input.is(FormatId::int8_row) && !tiling.wgmma && load == 1) return main + ends - 0.8e-6;
  // Only a block with half of an SM to spare hides the next kernel's start.
  return (together == tiling.resident ? 1.15e-6 : 0) + main + rounds * ends;
}

int64_t blocks_of(const SwappedTiling& tiling, const SwappedLayout& layout, const SwappedWork& work) {
  return std::max<int64_t>(ceil_div(work.m, tiling.tokens) * ceil_div(work.n, layout.columns), 1) *
         tiling.splits;
}

double estimate_seconds(const SwappedTiling& tiling, const SwappedLayout& layout, const SwappedWork& work,
                        const Device& device) {
  const int64_t blocks = blocks_of(tiling, layout, work);
  const int processors = usable_processors(tiling.splits, device);
  const int64_t load = ceil_div(blocks, processors);
  const bool widens = tiling.widens(work);
  // Blocks may be placed two to an SM while others are idle: most of all large clusters, behind a small
  // kernel.
  const double fill = std::pow(1.0 * blocks / processors, 4);
  const double large_chance = widens ? (tiling.wgmma ? 1 : 0.7) : 0.17;
  const double small_chance = widens ? (tiling.wgmma ? 0.45 : 0.12) : 0;
  // An int8_row input's quantizer lets this kernel start among the last one's blocks, where that is the rule.
  // So does the pass that prepares more tokens than a block with a table can.
  const bool follows_pass = work.input.is(FormatId::int8_row) || (work.tabled && work.m > kMostOwnTokens);
  // A block that prepares its own tokens is most likely part of a decoding step, among unlike products. There
  // the last one's blocks leave uneven room, and a second wave repeats the preparation while memory is idle.
  const bool decodes = (work.prepares || work.tabled) && work.m <= kMostOwnTokens && !work.grouped;
  const double chance =
      follows_pass ? 1 : std::max(decodes ? 0.3 : 0, tiling.splits > 2 ? large_chance * fill : small_chance);
  const double second_wave = decodes && load > tiling.resident ? 3e-6 : 0;
  // With half of an SM's registers, a table's block cannot unroll the products of 16 tokens.
  const double cramped =
      work.tabled && tiling.tokens == 16 && tiling.resident == 2 && !work.grouped ? 1e-6 : 0;
  const double widening = widens ? 0.9e-6 + 1.1e-12 * work.m * work.k : 0;
  return widening + second_wave + cramped +
         std::lerp(seconds_at(load, blocks, tiling, layout, work),
                   seconds_at(2 * load, blocks, tiling, layout, work), load < tiling.resident ? chance : 0);
}

// Tiles that the kernels have, and that are not far too large or too small for the tokens.
std::vector<SwappedTiling> tiles_for(const SwappedWork& work) {
  std::vector<SwappedTiling> tiles;
  const auto add = [&](bool wgmma, int tokens, int least_rows, int most_rows) {
    for (int rows = least_rows; rows <= most_rows; rows += least_rows) tiles.push_back({wgmma, tokens, rows});
  };
  for (int tokens = 8; work.suits_mma() && tokens <= 16; tokens *= 2) {
    const int64_t most_tiles = work.suits_wgmma() ? 4 : kMostTokenTiles;
    if ((tokens == 8 || tokens < 2 * work.m) && work.m <= most_tiles * tokens)
      add(false, tokens, kMmaWarpRows, kMmaWarps * kMmaWarpRows);
  }
  for (const int tokens : kWgmmaTokens) {
    if (!work.suits_wgmma() || tokens > wgmma_tokens(work.weight.code_bits())) break;
    if (work.is_int8_pair() && tokens == 96) continue;
    if (work.m <= kMostTokenTiles * tokens)
      add(true, tokens, 4 * kWgmmaWarpRows, wgmma_warps(tokens) * kWgmmaWarpRows);
    if (tokens >= work.m) break;
  }
  return tiles;
}

// The ways to run a tile: its teams and its share of an SM.
std::vector<SwappedTiling> ways_for(SwappedTiling tile) {
  std::vector<SwappedTiling> ways;
  for (const int teams : {1, 2, 4, 8}) {
    tile.teams = teams;
    if (tile.warps() > (tile.wgmma ? wgmma_warps(tile.tokens) : kMmaWarps)) break;
    if (!tile.wgmma && 2 * tile.warps() <= kMmaWarps) continue;
    for (tile.resident = 1; tile.resident <= 2; ++tile.resident) {
      if (tile.resident == 1 ||
          32 * tile.warps() + producer_threads(tile.tokens) <= 32 * kWarpsOfTwoBlocks / 2)
        ways.push_back(tile);
    }
  }
  return ways;
}

// With whole tiles of tokens, since a plan also serves fewer, which may be cut into larger tiles.
bool fits(const SwappedTiling& tiling, SwappedWork work, const Device& device) {
  work.m = std::min<int64_t>(work.m, tiling.tokens);
  const SwappedLayout layout = lay_out(tiling, work, device);
  const int fragments = layout.inbox + (tiling.teams - 1) * tiling.tokens / kFragmentTokens;
  const int sum_bytes = tiling.wgmma && tiling.splits > 1
                            ? layout.row_warps * fragments * kFragmentBytes
                            : tiling.teams * tiling.tokens * sum_pitch(tiling.rows) * 16;
  return layout.stages > tiling.teams && kSwappedHeader + sum_bytes <= tiling.shared_bytes(device);
}

// A name says whether K is split, not how often, so that it stays good as sizes change.
std::string name_of(const SwappedTiling& tiling) {
  return text("{}_{}x{}{}", tiling.wgmma ? "wgmma" : "mma", tiling.tokens, tiling.rows,
              tiling.splits > 1 ? "_split" : "");
}

}  // namespace

bool SwappedWork::suits_mma() const {
  return k % 32 == 0 && !is_int8_pair() && !weight.has_offsets() &&
         !weight.has_tensor_scale();  // those have linear_nibbles
}

bool SwappedWork::has_digits() const {
  return prepares && weight.id == FormatId::int8_row && weight.hadamard != 0 && m <= kMostDigitTokens;
}

bool SwappedWork::suits_wgmma() const {
  if (prepares) return false;
  return is_mx_pair() || is_int8_pair() || input.dtype == DType::bf16 ||
         (input.dtype == DType::f16 && weight.block_columns == Format::kWhole);
}

int SwappedTiling::shared_bytes(const Device& device) const {
  return static_cast<int>(device.shared_memory + kBlockReserve) / resident - kBlockReserve;
}

// A row may start up to 14 bytes into its place. An odd number of 16 bytes keeps the rows on different banks.
int SwappedTiling::table_pitch(const SwappedWork& work) const {
  const Format& format = *work.tabled;
  const int columns =
      step(work.weight) * static_cast<int>(ceil_div(ceil_div(work.k, step(work.weight)), splits));
  const int groups =
      ceil_div(columns, format.block_columns) + (format.block_columns > step(work.weight) ? 1 : 0);
  return 16 * (ceil_div(groups * scale_bytes(format.scale) + 14, 16) | 1);
}

int SwappedTiling::table_bytes(const SwappedWork& work) const {
  return work.tabled ? rows * table_pitch(work) * (work.tabled->has_offsets() ? 2 : 1) : 0;
}

Refusal refuses_preparing(const LinearProblem& problem) {
  if (input_turn(problem) > 128) return "turns runs of up to 128";
  const PrologueKind& prologue = problem.prologue;
  if (prologue.empty()) return {};
  const auto suits = [&](const std::optional<DType>& term) { return !term || term == problem.input.dtype; };
  if (prologue.norm == Norm::none ||
      !std::ranges::all_of(std::array{prologue.weight, prologue.bias, prologue.scale, prologue.shift},
                           suits) ||
      (prologue.scale && prologue.weight) || (prologue.bias && (prologue.scale || prologue.shift)))
    return "takes a norm with one gain and then one offset, of the input's type";
  return {};
}

SwappedNorm norm_of(const LinearArgs& args) {
  const auto term = [&](const std::optional<TensorView>& tensor) -> NormTerm {
    if (!tensor) return {};
    if (tensor->rank == 1 || tensor->sizes[0] == 1) return {tensor->data<const uint8_t>()};
    return {tensor->data<const uint8_t>(), tensor->pitch(0),
            static_cast<int>(args.input.rows / tensor->sizes[0])};
  };
  const Prologue& prologue = args.prologue;
  return {prologue.norm,
          prologue.scale.has_value(),
          prologue.epsilon,
          1.0F / static_cast<float>(args.input.columns),
          term(prologue.scale ? prologue.scale : prologue.weight),
          term(prologue.shift ? prologue.shift : prologue.bias)};
}

SwappedLayout lay_out(const SwappedTiling& tiling, const SwappedWork& work, const Device& device) {
  const int step = tiling.step(work.weight);
  const int input_step = static_cast<int>(tiling.input_bytes(work, step));
  const int64_t tokens = std::max<int64_t>(work.m, 1);
  SwappedLayout layout{.row_warps = tiling.warps() / tiling.teams,
                       .teams = tiling.teams,
                       .halves = work.halves,
                       .columns = tiling.rows / work.halves,
                       .steps = static_cast<int>(ceil_div(work.k, step)),
                       .weight_step = static_cast<int>(work.weight.row_bytes(step)),
                       .map_step = tiling.wgmma ? input_step : input_step / 4,
                       .tokens = static_cast<int>(ceil_div(tokens, ceil_div(tokens, tiling.tokens)))};
  const int input_bytes = layout.tokens * (tiling.wgmma ? input_step : mma_input_pitch(input_step));
  layout.weight_stage = tiling.rows * layout.weight_step;
  layout.step_bytes = layout.weight_stage + (work.prepares ? 0 : input_bytes);
  layout.input_stage = tiling.wgmma ? tiling.tokens * input_step : round_up(input_bytes, 128);
  int64_t room = tiling.shared_bytes(device) - kSwappedHeader - tiling.table_bytes(work);
  if (work.is_int8_pair()) room -= tiling.tokens * int64_t{sizeof(float)};
  if (work.prepares) {
    layout.prepared = work.norms ? layout.steps : ceil_div(layout.steps, tiling.splits);
    layout.run_shift = step / 256;
    layout.digits = work.has_digits();
    room -= int64_t{layout.prepared} * layout.input_stage;
  } else {
    layout.slabs = tiling.wgmma ? input_step / kSlabPitch : 1;
  }
  layout.stages = static_cast<int>(std::clamp<int64_t>(
      room / (layout.weight_stage + (work.prepares ? 0 : layout.input_stage)), 0, kSwappedStages));
  layout.producer_finishes = tiling.tokens == 8 && layout.tokens * layout.columns / 4 <= 32;
  layout.token_stride = 32 * (layout.producer_finishes ? 1 : tiling.warps()) / (layout.columns / 4);
  layout.inbox = tiling.splits > 1 ? round_up(tiling.tokens / kFragmentTokens, tiling.splits) : 0;
  const int ahead = work.tabled ? std::max(kAheadBytesWithTable - tiling.table_bytes(work), 0) : kAheadBytes;
  // With small boxes and a long K, asking ahead only delays the real copies.
  layout.ahead = tiling.rows <= 64 && tiling.splits <= 2 ? 0 : ahead / layout.weight_stage;
  return layout;
}

void settle(SwappedLayout& layout, const SwappedTiling& tiling, const SwappedWork& work,
            const InFlight& earlier, const LinearArgs& args, const Device& device) {
  // Scales that mma.sync's warps load step by step would wait behind the next kernel's weights.
  const bool loads_scales = !tiling.wgmma && !work.tabled && work.weight.block_columns != Format::kWhole;
  layout.settled =
      !loads_scales && !work.grouped && earlier.spares(args.weight) && (!args.up || earlier.spares(*args.up));
  if (!layout.settled) return;
  // More bytes in flight delay the small reads and writes that a step waits for, and pay only where the
  // products can soon catch up with them.
  const bool catches_up = tiling.tokens == 8 && !work.tabled;
  layout.ahead = catches_up ? kAheadBytes / 2 / layout.weight_stage : 0;
  layout.later = catches_up ? kAheadBytes / layout.weight_stage : 0;
  // The next product is probably settled too, so it need not fear that L2 evicts what it fetches early.
  if (tiling.wgmma) return;
  const int columns_with_table = layout.digits ? kLastColumnsWithTable / 2 : kLastColumnsWithTable;
  layout.last_steps = (work.tabled ? columns_with_table : kLastColumns) / tiling.step(work.weight);
  const int64_t blocks = blocks_of(tiling, layout, work);
  if (blocks > int64_t{tiling.resident} * device.processors) return;
  // Together the blocks ask for no more than the memory can give. But one that copies its input can do so
  // only after the last of these steps, and one with a table is late enough after waiting for that.
  if (layout.slabs == 0 && !work.tabled && device.memory_rate > 0) {
    const double seconds = static_cast<double>(blocks * layout.weight_stage) / device.memory_rate;
    layout.pace = static_cast<int>(seconds * kCyclesPerSecond);
  }
  // Blocks that start early would go two to some SMs and none to others, and all then wait for the slowest.
  // But one with little left to do once its input is there loses more by finding room later.
  const bool is_brief = layout.slabs > 0 && ceil_div(layout.steps, tiling.splits) <= 2 * layout.stages;
  if (tiling.resident == 2 && blocks <= device.processors && !is_brief)
    layout.spare_warps = kLoneBlockWarps - 1 - tiling.warps();
}

Launch launch_of(const SwappedTiling& tiling, const SwappedLayout& layout, const SwappedWork& work,
                 const Groups& groups, const Device& device) {
  return {.grid = dim3(tiling.splits, groups ? groups.most_tiles : ceil_div(work.m, tiling.tokens),
                       ceil_div(work.n, layout.columns)),
          .block = 32 * (tiling.warps() + layout.spare_warps) + producer_threads(tiling.tokens),
          .shared_bytes = static_cast<size_t>(tiling.shared_bytes(device)),
          .cluster = tiling.splits,
          .overlap = true,
          .shared_percent =
              layout.spare_warps > 0 ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault};
}

bool fits_somehow(const SwappedWork& work, const Device& device) {
  return std::ranges::any_of(tiles_for(work), [&](SwappedTiling tile) {
    tile.splits = kMostSplits;
    return std::ranges::any_of(ways_for(tile),
                               [&](const SwappedTiling& way) { return fits(way, work, device); });
  });
}

std::vector<SwappedEstimate> rank_swapped(const SwappedWork& work, const Device& device) {
  std::vector<SwappedEstimate> ranked;
  for (const SwappedTiling& tile : tiles_for(work)) {
    SwappedEstimate whole{.seconds = INFINITY};
    SwappedEstimate split = whole;
    for (SwappedTiling tiling : ways_for(tile)) {
      for (tiling.splits = 1; tiling.splits <= kMostSplits; ++tiling.splits) {
        if (!fits(tiling, work, device)) continue;
        const double seconds = estimate_seconds(tiling, lay_out(tiling, work, device), work, device);
        SwappedEstimate& best = tiling.splits == 1 ? whole : split;
        if (seconds < best.seconds) best = {name_of(tiling), tiling, seconds};
      }
    }
    for (const SwappedEstimate& best : {whole, split}) {
      if (std::isfinite(best.seconds)) ranked.push_back(best);
    }
  }
  std::ranges::stable_sort(ranked, {}, &SwappedEstimate::seconds);
  return ranked;
}

double group_factor(const SwappedTiling& tiling, const GroupedWork& work, int tile_rows,
                    const Device& device) {
  const int columns = tiling.rows / (work.product.gated ? 2 : 1);
  const double fill =
      1.0 * work.tiles(tile_rows) * ceil_div(work.product.n, columns) * tiling.splits / device.processors;
  // Measured on 8 to 32 slots of small experts, which take a wave or two: 128 rows beat other tiles by a
  // tenth.
  if (tile_rows == Groups::kUnsorted && work.product.k <= 2048)
    return work.padding(columns) * (tiling.rows == 128 && tiling.splits == 1 ? 1 : 1.3);
  // Its blocks start while earlier ones hold some SMs. If there is about one for each, some SMs then get two.
  const double crowding = fill <= 1 && tiling.resident > 1 ? 0.5 * std::pow(fill, 4) : 0;
  return work.padding(columns) * (1 + crowding);
}

}  // namespace nb::gpu::linear
