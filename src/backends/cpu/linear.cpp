// out = epilogue(input @ weight^T + bias) + residual, for any quantized weight.
//
// INT8 inputs meet integer and FP4 weights in integer arithmetic; every other pair is multiplied
// in f32. The input is prepared a slab of rows at a time. Threads then share patches of the output,
// each of which walks K in blocks of 256 with its f32 sums in the cache. Per block and set of panels,
// "direct" runs one tile on the packed codes, and "decoded" expands them into L1 for many tiles. A
// plain weight is packed block by block on the way. An output's bits depend on neither M, the
// configuration, the layout nor the number of threads.
#include <algorithm>
#include <bit>

#include "backends/cpu/addresses.hpp"
#include "backends/cpu/kernels.hpp"
#include "backends/cpu/linear_input.hpp"
#include "core/threads.hpp"

namespace nb::cpu {
namespace {

constexpr int64_t kSlabRows = 1024;  // bounds the workspace
constexpr int64_t kPatchRows = 256;  // with kPatchPanels: a patch's sums and one block of its input fit L2
constexpr int64_t kPatchPanels = 8;

constexpr NibbleTable kInt4Values{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
constexpr NibbleTable kDoubledE2m1Values{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// What a plan decides.
struct Method {
  const InstructionSet& set;
  Product product;
  int span;
  bool direct;
};

Product product_for(const LinearProblem& problem, const InstructionSet& set) {
  const std::optional<Format>& input = problem.input_format ? problem.input_format : problem.input.format;
  return set.products.choose(problem.weight.format->code, input && input->code == CodeType::int8);
}

int span_for(const LinearProblem& problem, const Product& product) {
  int span = product.longest_span;
  for (const auto& format : {problem.input.format, problem.input_format, problem.weight.format}) {
    if (format && format->block_columns != Format::kWhole) span = std::min(span, format->block_columns);
  }
  return span;
}

// One block of one panel, on its way from the weight to a tile.
struct alignas(64) PanelScratch {
  std::array<std::byte, kPanelRows * kBlockDepth> packed_codes;
  std::array<std::byte, kPanelRows * kMaxSpans * sizeof(float)> packed_scales;
  std::array<std::byte, kPanelRows * kMaxSpans * sizeof(float)> packed_offsets;
  std::array<float, kPanelRows * kMaxSpans> scales;
  std::array<float, kPanelRows * kMaxSpans> offsets;
  std::array<std::byte, kPanelRows * kBlockDepth * sizeof(float)> operands;
};

struct Patch {
  int64_t first_row;   // of the output
  int64_t first_slot;  // of the prepared input
  int64_t rows;
  int64_t first_panel;
  int64_t panels;
};

// One call.
class Multiplication {
 public:
  Multiplication(const Method& method, const LinearArgs& args, Workspace& workspace)
      : method_(method),
        args_(args),
        format_(*args.weight.format),
        input_(args, method.set.rows, method.product, method.span, std::min(args.input.rows, kSlabRows),
               workspace),
        panels_(ceil_div(args.weight.rows, kPanelRows)),
        tile_panels_(method.direct ? method.product.direct[args.input.rows - 1].panels
                                   : method.product.decoded[0].panels),
        group_shift_(std::countr_zero<unsigned>(
            format_.block_columns == Format::kWhole ? 1 << 30 : format_.block_columns)),
        sums_per_thread_(std::min(args.input.rows, kPatchRows) * kSumsPitch),
        sums_(workspace.take(processor_count() * sums_per_thread_ * int64_t{sizeof(float)})) {}

  void run(int requested_threads) const {
    const int64_t columns = args_.input.columns;
    for (int64_t slab = 0; slab < args_.input.rows; slab += kSlabRows) {
      const int64_t rows = std::min(kSlabRows, args_.input.rows - slab);
      parallel_for(team_size(requested_threads, kElementCost * rows * columns), rows,
                   [&](int64_t slot, int /*thread*/) { input_.prepare(slab + slot, slot); });

      const int threads = team_size(requested_threads, rows * args_.weight.rows * columns);
      const int64_t down = ceil_div(rows, kPatchRows);
      const int64_t height = ceil_div(rows, down);
      const int64_t width = patch_panels(ceil_div(tasks_for(threads), down));
      const int64_t across = ceil_div(panels_, width);
      parallel_for(threads, down * across, [&](int64_t index, int thread) {
        const int64_t slot = index / across * height;
        const int64_t panel = index % across * width;
        const Patch patch{slab + slot, slot, std::min(height, rows - slot), panel,
                          std::min(width, panels_ - panel)};
        float* sums = sums_.as<float>() + thread * sums_per_thread_;
        multiply(patch, width, sums);
        finish(patch, sums);
      });
    }
  }

 private:
  // Not a power of two, so that a tile's rows fall into different sets of the cache.
  static constexpr int64_t kSumsPitch = (kPatchPanels + 1) * kPanelRows;

  // As wide as leaves `patches` of them, in whole tiles. A direct tile has no input to reuse.
  int64_t patch_panels(int64_t patches) const {
    if (method_.direct) return tile_panels_;
    return round_up(std::clamp<int64_t>(panels_ / patches, 1, kPatchPanels), tile_panels_);
  }

  const std::byte* packed_codes(int64_t panel, int64_t first) const {
    return row_of(args_.weight.data, panel) + panel_code_bytes(format_, first);
  }
  // `part` is the weight's scales or offsets.
  const std::byte* packed_groups(const TensorView& part, int64_t panel, int64_t first) const {
    return row_of(part, panel) + (first >> group_shift_) * kPanelRows * scale_bytes(format_.scale);
  }
  int groups_in(int depth) const { return ((depth - 1) >> group_shift_) + 1; }

  // A block's scales or offsets as f32. FP4 scales are halved, since the codes are doubled.
  const float* widened(const std::byte* stored, int depth, float* room) const {
    const int count = groups_in(depth) * kPanelRows;
    switch (format_.scale) {
      case ScaleType::f32:
        return reinterpret_cast<const float*>(stored);
      case ScaleType::bf16:
      case ScaleType::f16:
        method_.set.rows.read(format_.scale_dtype(), stored, count, room);
        break;
      case ScaleType::e8m0:
      case ScaleType::e4m3:
        method_.set.products.widen_scales(format_.scale, stored, count,
                                          format_.code == CodeType::e2m1 ? 0.5F : 1.0F, room);
        break;
    }
    return room;
  }

  // Points one of a tile's panels at a block of the weight. Past the last panel, that one is repeated.
  // Returns the block's offsets, or null.
  const float* stage(int64_t wanted, int64_t first, int slot, PanelScratch& scratch, Tile& tile) const {
    const int64_t panel = std::min(wanted, panels_ - 1);
    const std::byte* codes = scratch.packed_codes.data();
    const std::byte* scales = scratch.packed_scales.data();
    const std::byte* offsets = scratch.packed_offsets.data();
    if (args_.weight.layout == Layout::plain) {
      pack_panel(args_.weight, panel, first, std::min<int64_t>(kBlockDepth, args_.weight.columns - first),
                 scratch.packed_codes.data(), scratch.packed_scales.data(), scratch.packed_offsets.data());
    } else {
      codes = packed_codes(panel, first);
      scales = packed_groups(args_.weight.scales, panel, first);
      if (format_.has_offsets()) offsets = packed_groups(args_.weight.offsets, panel, first);
    }
    tile.scales[slot] = widened(scales, tile.depth, scratch.scales.data());
    tile.weights[slot] = codes;
    if (!method_.direct) {
      method_.product.decode(codes, tile.depth, *tile.table, scratch.operands.data());
      tile.weights[slot] = scratch.operands.data();
    }
    return format_.has_offsets() ? widened(offsets, tile.depth, scratch.offsets.data()) : nullptr;
  }

  // Names the block that one of a tile's panels will read next, for the tile to fetch.
  void look_ahead(int64_t panel, int64_t first, int slot, Tile& tile) const {
    tile.next[slot] = tile.weights[slot];
    if (args_.weight.layout == Layout::plain || panel >= panels_) return;
    tile.next[slot] = packed_codes(panel, first);
    const int64_t bytes = (kBlockDepth >> group_shift_) * kPanelRows * scale_bytes(format_.scale);
    const auto fetch = [&](const std::byte* groups) {
      for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(groups + byte);
    };
    fetch(packed_groups(args_.weight.scales, panel, first));
    if (format_.has_offsets()) fetch(packed_groups(args_.weight.offsets, panel, first));
  }

  void add_offsets(const Patch& patch, int64_t block, const Tile& tile, int slot,
                   const float* offsets) const {
    for (int64_t row = 0; row < patch.rows; ++row) {
      method_.set.products.add_offsets(
          tile.scales[slot], offsets, input_.group_sums(block, patch.first_slot + row), groups_in(tile.depth),
          tile.sums + row * kSumsPitch + slot * kPanelRows);
    }
  }

  // Runs a patch's rows through the staged panels, in tiles of nearly equal height.
  void run_tiles(const Patch& patch, int64_t block, Tile& tile) const {
    const Product& product = method_.product;
    const auto& routines = method_.direct ? product.direct : product.decoded;
    int row = 0;
    for (int tiles = ceil_div<int>(patch.rows, product.decoded_rows); tiles > 0; --tiles) {
      const int rows = ceil_div<int>(patch.rows - row, tiles);
      tile.input = input_.operands(block, patch.first_slot + row);
      tile.terms = input_.terms(block, patch.first_slot + row);
      routines[rows - 1].run(tile);
      tile.sums += rows * kSumsPitch;
      row += rows;
    }
  }

  void multiply(const Patch& patch, int64_t width, float* sums) const {
    for (int64_t row = 0; row < patch.rows; ++row)
      std::fill_n(sums + row * kSumsPitch, width * kPanelRows, 0.0F);
    std::array<PanelScratch, kMaxTilePanels> scratch;
    Tile tile{.table = format_.code == CodeType::e2m1 ? &kDoubledE2m1Values : &kInt4Values,
              .span = method_.span,
              .group_shift = group_shift_,
              .sums_pitch = kSumsPitch};
    const int64_t columns = round_up(args_.weight.columns, input_.step());
    for (int64_t first = 0; first < columns; first += kBlockDepth) {
      tile.depth = std::min<int64_t>(kBlockDepth, columns - first);
      for (int64_t panel = 0; panel < patch.panels; panel += tile_panels_) {
        // Across the patch, then down K, then the next patch, which this thread is likely to take.
        int64_t next_panel = panel + tile_panels_;
        int64_t next_first = first;
        if (next_panel >= patch.panels) {
          const bool last_block = first + kBlockDepth >= columns;
          next_panel = last_block ? patch.panels : 0;
          next_first = last_block ? 0 : first + kBlockDepth;
        }
        tile.sums = sums + panel * kPanelRows;
        for (int slot = 0; slot < tile_panels_; ++slot) {
          if (const float* offsets =
                  stage(patch.first_panel + panel + slot, first, slot, scratch[slot], tile))
            add_offsets(patch, first / kBlockDepth, tile, slot, offsets);
          look_ahead(patch.first_panel + next_panel + slot, next_first, slot, tile);
        }
        run_tiles(patch, first / kBlockDepth, tile);
      }
    }
  }

  void apply_tensor_scale(int64_t first, int64_t count, float* sums) const {
    const TensorView& scales = args_.weight.tensor_scale;
    const int64_t stride = scales.sizes[0] == 1 ? 0 : 1;
    for (int64_t index = 0; index < count; ++index)
      sums[index] *= scales.data<float>()[(first + index) * stride];
  }

  void finish(const Patch& patch, float* sums) const {
    const RowRoutines& routines = method_.set.rows;
    const int64_t first = patch.first_panel * kPanelRows;
    const int64_t count = std::min(patch.panels * kPanelRows, args_.weight.rows - first);
    const auto add = [&](const TensorView& tensor, const std::byte* row, float* to) {
      routines.add(tensor.dtype, row + first * size_of(tensor.dtype), count, 1, to);
    };
    for (int64_t row = patch.first_row; row < patch.first_row + patch.rows; ++row, sums += kSumsPitch) {
      if (format_.has_tensor_scale()) apply_tensor_scale(first, count, sums);
      if (args_.bias) add(*args_.bias, args_.bias->data(), sums);
      routines.activate(args_.epilogue, sums, count);
      if (args_.residual) add(*args_.residual, row_of(*args_.residual, row), sums);
      routines.write(sums, count, args_.out.dtype, row_of(args_.out, row) + first * size_of(args_.out.dtype));
    }
  }

  const Method& method_;
  const LinearArgs& args_;
  const Format& format_;
  PreparedInput input_;
  int64_t panels_;
  int tile_panels_;
  int group_shift_;
  int64_t sums_per_thread_;
  Memory sums_;
};

class LinearPlan final : public Plan<Linear> {
 public:
  explicit LinearPlan(const Method& method) : method_(method) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    Workspace workspace;
    const Multiplication measured(method_, args, workspace);
    return workspace.used();
  }

  void launch(const LinearArgs& args, const Context& context) const override {
    Workspace workspace(context.workspace);
    Multiplication(method_, args, workspace).run(context.threads);
  }

 private:
  Method method_;
};

Refusal refuses(const LinearProblem& problem) {
  if (!problem.weight.format) return "needs a quantized weight";
  if (problem.weight.layout != Layout::plain && problem.weight.layout != Layout::cpu_panels) {
    return "the weight is packed for another back end";
  }
  if (problem.input_format && problem.input_format->block_rows != 1) {
    return "does not itself quantize an input whose rows share scales";
  }
  return std::nullopt;
}

std::vector<Config> configs(const LinearProblem& problem, const InstructionSet& set) {
  const Product product = product_for(problem, set);
  const double per_row = 0.5 * product.operand_bytes * problem.n * problem.k / set.flops;
  std::vector<Config> found;
  if (problem.m >= 1 && problem.m <= product.direct_rows) {
    found.push_back({.name = "direct",
                     .seconds = per_row * (problem.m + 2),
                     .tile = {product.direct_rows - 1, kPanelRows * kMaxTilePanels, kBlockDepth}});
  }
  found.push_back({.name = "decoded",
                   .seconds = per_row * (problem.m + 4),
                   .tile = {product.decoded_rows, kPanelRows * kPatchPanels, kBlockDepth}});
  return found;
}

std::unique_ptr<Plan<Linear>> plan(const LinearProblem& problem, const InstructionSet& set,
                                   std::string_view config) {
  const Product product = product_for(problem, set);
  return std::make_unique<LinearPlan>(Method{set, product, span_for(problem, product), config == "direct"});
}

}  // namespace

const Operation<Linear> kLinear{
    refuses,
    configs,
    plan,
    {kEpilogues | Options{Option::input_format, Option::turn, Option::packed_weight, Option::short_scales},
     kWeightFormats}};

}  // namespace nb::cpu
