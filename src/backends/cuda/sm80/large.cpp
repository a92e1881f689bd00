// The linear kernels for many tokens on any card: INT8 codes, which four-bit weights may first become, and
// any other format after a pass that widens it to 16 bits.
#include "backends/cuda/linear/int8_rows.hpp"
#include "backends/cuda/linear/widen.hpp"
#include "backends/cuda/sm80/large_params.hpp"
#include "backends/cuda/sm80/rates.hpp"
#include "core/error.hpp"

namespace nb::gpu {
namespace sm80 {
namespace {

constexpr int64_t kMaxInt8Depth = (1 << 17) - 16;  // products of -128 that an int32 holds
constexpr int64_t kMaxDepth = 1 << 24;

enum class Method : uint8_t { int8, widened };

struct Tiling {
  size_t index;  // in kLargeTiles

  const LargeTile& tile() const { return kLargeTiles.at(index); }
  int columns(bool gated) const { return tile().rows / (gated ? 2 : 1); }
  std::string name() const {
    return text("{}x{}x{}_stages{}", tile().tokens, tile().rows, tile().step_bytes, tile().stages);
  }
};

// Those of which an SM holds eight warps or more.
std::vector<Tiling> tilings(const Device& device) {
  std::vector<Tiling> found;
  for (size_t index = 0; index < kLargeTiles.size(); ++index) {
    const LargeTile& tile = kLargeTiles.at(index);
    const int blocks = rates_of(device).shared_per_processor / (tile.shared_bytes() + kBlockReserve);
    if (blocks * tile.threads() >= 256) found.push_back({index});
  }
  return found;
}

double estimate(const Tiling& tiling, Method method, const LinearProblem& problem, const Device& device) {
  constexpr double kEndsBytes = 320;  // a tile's start and end take as long as this much of K
  constexpr double kStartSeconds = 3e-6;
  const Rates rates = rates_of(device);
  const LargeTile& tile = tiling.tile();
  const int size = method == Method::int8 ? 1 : 2;
  const int64_t tiles = ceil_div(problem.m, tile.tokens) * ceil_div(problem.n, tiling.columns(problem.gated));
  const int64_t load = ceil_div(tiles, device.processors);
  // Of the instruction's own rate. Where nobody has timed the kernel, a vendor's gets the benefit of the
  // doubt.
  const double share =
      (rates.measured ? 0.87 : 0.6) * (tile.tokens == 64 ? 0.8 : 1) * (load * tile.threads() < 256 ? 0.8 : 1);
  const double products = 2.0 * static_cast<double>(load) * tile.tokens * tile.rows *
                          (static_cast<double>(problem.k) + kEndsBytes / size) /
                          (share * (method == Method::int8 ? rates.int8_products : rates.half_products));
  const double rows = static_cast<double>(problem.m + problem.n * (problem.gated ? 2 : 1));
  const double traffic = (rows * static_cast<double>(problem.k * size) +
                          static_cast<double>(problem.m * problem.n) * size_of(problem.out)) /
                         (0.7 * rates.memory);
  return rates.launch + kStartSeconds + std::max(products, traffic) + 0.1 * std::min(products, traffic) +
         (method == Method::widened ? widening_seconds(problem, device) : int8_rows_seconds(problem, device));
}

LargeOperand operand_of(const FactoredRows& rows, const std::optional<TensorView>& bias) {
  return {rows.data.data(), rows.data.pitch(0), rows.factors, bias ? bias->data() : nullptr};
}

class LargePlan final : public GroupablePlan {
 public:
  LargePlan(const Device& device, DType operands, const Tiling& tiling)
      : GroupablePlan(device),
        operands_(operands),
        tiling_(tiling),
        kernel_(large_linear(operands, tiling.index)) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    Workspace workspace;
    prepare(args, workspace, nullptr);
    return workspace.used();
  }

 private:
  // Divides the workspace and, given a queue, starts the passes that come before the product.
  LargeParams prepare(const LinearArgs& given, Workspace& workspace, const Queue* queue) const {
    const bool nibbles = operands_ == DType::i8 && given.weight.format->code_bits() == 4;
    const LinearArgs args = nibbles ? with_int8_rows(given, workspace, queue) : given;
    const auto operand = [&](const MatrixView& matrix, const std::optional<TensorView>& bias) {
      return operand_of(operands_ == DType::i8 ? FactoredRows{matrix.data, RowFactors::of(matrix)}
                                               : widen(matrix, operands_, Scales::factored, workspace, queue),
                        bias);
    };
    const LargeOperand weight = operand(args.weight, args.bias);
    const bool gated = args.up.has_value();
    return {.input = operand(args.input, {}),
            .weights = {weight, gated ? operand(*args.up, args.up_bias) : weight},
            .bias_type = args.bias ? args.bias->dtype : DType::f32,
            .gated = gated,
            .out = Destination::of(args),
            .tokens = static_cast<int>(args.input.rows),
            .columns = static_cast<int>(args.out.sizes[1]),
            .row_bytes = static_cast<int>(args.input.columns * size_of(operands_)),
            .token_tiles = static_cast<int>(ceil_div(args.input.rows, tiling_.tile().tokens)),
            .column_tiles = static_cast<int>(ceil_div(args.out.sizes[1], tiling_.columns(gated)))};
  }

  void run_groups(const LinearArgs& args, const Groups& groups, const Queue& queue,
                  Memory base) const override {
    Workspace workspace(base);
    LargeParams p = prepare(args, workspace, &queue);
    p.groups = groups.across(p.columns, tiling_.columns(p.gated));
    if (groups) p.token_tiles = groups.most_tiles;
    queue.launch(kernel_,
                 {.grid = static_cast<unsigned>(p.token_tiles * p.column_tiles),
                  .block = static_cast<unsigned>(tiling_.tile().threads()),
                  .shared_bytes = static_cast<size_t>(tiling_.tile().shared_bytes()),
                  .overlap = true},
                 p);
  }

  DType operands_;
  Tiling tiling_;
  LargeFunction kernel_;
};

template <Method kMethod>
Refusal refuses(const LinearProblem& problem, const Device& device) {
  if (!runs_on(device)) return kTooOld;
  if constexpr (kMethod == Method::int8) {
    if (!problem.input.is(FormatId::int8_row) || !problem.weight.format)
      return "takes an int8_row input, and int8_row or four-bit integer weights";
    const int step = has_nibbles_for_int8(problem) ? 32 : 16;
    if (problem.k == 0 || problem.k % step != 0 || problem.k > kMaxInt8Depth)
      return text("needs K to be a positive multiple of {}, up to {}", step, kMaxInt8Depth);
    if (std::min(problem.input.alignment, problem.weight.alignment) < 16)
      return "needs rows aligned to 16 bytes";
  } else {
    if (Refusal reason = refuses_widening(problem)) return reason;
    if (problem.k > kMaxDepth) return text("takes K up to {}", kMaxDepth);
    if (!problem.input.format && problem.input.alignment < 16) return "needs input rows aligned to 16 bytes";
  }
  if (problem.n % 8 != 0 || problem.out_alignment < 16)
    return "needs N to be a multiple of 8, and output rows aligned to 16 bytes";
  return {};
}

template <Method kMethod>
std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
  std::vector<Config> found;
  for (const Tiling& tiling : tilings(device)) {
    const LargeTile& tile = tiling.tile();
    found.push_back({tiling.name(),
                     estimate(tiling, kMethod, problem, device),
                     {tile.tokens, tile.rows, tile.step_bytes / (kMethod == Method::int8 ? 1 : 2)}});
  }
  return found;
}

template <Method kMethod>
std::unique_ptr<Plan<Linear>> plan(const LinearProblem& problem, const Device& device,
                                   std::string_view config) {
  for (const Tiling& tiling : tilings(device)) {
    if (tiling.name() != config) continue;
    return std::make_unique<LargePlan>(device, kMethod == Method::int8 ? DType::i8 : widened_type(problem),
                                       tiling);
  }
  fail(NB_INVALID_VALUE, "linear: the mma.sync kernel has no configuration {} on this card", config);
}

template <Method kMethod>
constexpr Kernel<Linear> kernel(std::string_view name, Formats formats) {
  return {name,
          refuses<kMethod>,
          configs<kMethod>,
          plan<kMethod>,
          {kEpilogues | Options{Option::gate, Option::short_scales}, formats}};
}

}  // namespace
}  // namespace sm80

std::vector<GroupedWay> sm80_int8_ways(const GroupedWork& work, const Device& device) {
  std::vector<GroupedWay> found;
  if (has_nibbles_for_int8(work.product)) return found;  // every expert would be rewritten for each call
  for (const sm80::Tiling& tiling : sm80::tilings(device)) {
    const int tokens = tiling.tile().tokens;
    const double seconds = sm80::estimate(tiling, sm80::Method::int8, work.side_by_side(tokens), device);
    found.push_back(
        {tiling.name(), tokens, 1, seconds * work.padding(tiling.columns(work.product.gated)),
         [=](const Device& on) { return std::make_unique<sm80::LargePlan>(on, DType::i8, tiling); }});
  }
  return found;
}

extern constexpr Kernel<Linear> sm80_linear_int8 =
    sm80::kernel<sm80::Method::int8>("sm80_linear_int8", kInt8RowsFormats);
extern constexpr Kernel<Linear> sm80_linear_widened =
    sm80::kernel<sm80::Method::widened>("sm80_linear_widened", kWidenedFormats);

}  // namespace nb::gpu
