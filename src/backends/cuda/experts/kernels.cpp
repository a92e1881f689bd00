// A layer of experts on any of the linear products that can run by groups (linear/groups.hpp).
//
//   1. The tokens are quantized or turned, once each, unless the product takes them as they are.
//   2. The slots are sorted by expert, and each gets a copy of its token's row. A few slots skip this.
//   3. The first product runs, with the gate in its epilogue if it has that one, else before a pass for it.
//   4. The results are quantized or turned as in 1, and the second product runs.
//   5. Each token's rows are weighted and added, in the order of its slots.
//
// The host never learns the routing, so every launch is sized for the worst.
#include <map>

#include "backends/cuda/experts/passes.hpp"
#include "core/error.hpp"
#include "core/projection.hpp"

namespace nb::gpu {

extern const Kernel<Quantize> sm80_quantize;
extern const Kernel<Transform> sm80_turn;
extern const Kernel<Linear> kLinearWgmma, kLinearSwapped, kLinearNibbles, sm80_linear, sm80_linear_int8;

namespace experts {
namespace {

constexpr int kMostPadding = 16;  // rows, after an expert's
constexpr int64_t kMostRows = 1 << 24;
constexpr int64_t kLargestMatrix = int64_t{1} << 36;
constexpr double kSortSeconds = 3.2e-6;
constexpr int kMostTiles = 65535;  // one axis of a grid

// A linear kernel, and its ways to run by groups.
struct Family {
  const Kernel<Linear>& kernel;
  GroupedWays& ways;
};

Refusal refusal_of(const Projection& projection, const Family& family, const Device& device) {
  LinearProblem one_row = projection.product;
  one_row.m = 1;
  const Refusal reason = family.kernel.refusal(one_row, device);
  return reason || !projection.quantize ? reason : sm80_quantize.refusal(*projection.quantize, device);
}

double pass_seconds(const Projection& projection, const Device& device) {
  if (projection.quantize) return sm80_quantize.configs(*projection.quantize, device).front().seconds;
  return projection.turn ? sm80_turn.configs(*projection.turn, device).front().seconds : 0;
}

bool fuses_activation(const ExpertsProblem& p, const Family& family) {
  const ActivationTerms terms = terms_of(p.activation);
  if (p.limited || !terms.suits_epilogue()) return false;
  // Up's rows must start a block of scales.
  return !terms.gated || (family.kernel.takes.options.has(Option::gate) &&
                          p.inner % std::max(p.gate_up.format->block_rows, 1) == 0);
}

std::array<Projection, 2> stages_of(const ExpertsProblem& p, const Family& family, bool turns_inside) {
  Projection first = Projection::first(p, p.dtype, turns_inside);
  first.product.input.alignment = 16;  // once it is gathered
  if (fuses_activation(p, family)) {
    first.product.n = p.inner;
    first.product.epilogue = terms_of(p.activation).curve;
    first.product.gated = terms_of(p.activation).gated;
  }
  return {first, Projection::second(p, p.dtype, turns_inside)};
}

int64_t most_tiles(int64_t slots, int64_t experts, int tile_rows) {
  const int64_t used = std::min(slots, experts);
  return used + (slots - used) / tile_rows;
}

// A configuration: a height of tile, and the best way to run each product with it.
struct Choice {
  Config config;
  std::array<Projection, 2> stages;
  std::array<GroupedWay, 2> ways;
};

std::map<int, GroupedWay> best_by_height(const Family& family, const Projection& stage, int64_t experts,
                                         const Device& device) {
  std::map<int, GroupedWay> best;
  for (GroupedWay& way : family.ways({stage.product, experts}, device)) {
    if (most_tiles(stage.product.m, experts, way.tile_rows) > kMostTiles) continue;
    const auto [known, added] = best.emplace(way.tile_rows, way);
    if (!added && way.seconds < known->second.seconds) known->second = std::move(way);
  }
  return best;
}

// Gathering and adding, and the pass for an activation.
double passes_seconds(const ExpertsProblem& p, const std::array<Projection, 2>& stages) {
  constexpr double kLaunchSeconds = 2e-6;
  constexpr double kBytesPerSecond = 2.5e12;
  const LinearProblem& first = stages[0].product;
  const bool activates = first.epilogue == Epilogue::none;
  const int64_t row_bytes = p.outer * (size_of(first.input.dtype) + size_of(p.dtype)) +
                            (activates ? (first.n + p.inner) * size_of(p.dtype) : 0);
  return (activates ? 2 : 1) * kLaunchSeconds + static_cast<double>(first.m * row_bytes) / kBytesPerSecond;
}

std::vector<Choice> choices(const ExpertsProblem& p, const Family& family, const Device& device) {
  const bool turns = !p.input_format && (p.gate_up.format->hadamard != 0 || p.down.format->hadamard != 0);
  std::vector<Choice> found;
  for (const bool turns_inside : {false, true}) {
    if (turns_inside && !turns) break;
    const std::array<Projection, 2> stages = stages_of(p, family, turns_inside);
    if (refusal_of(stages[0], family, device) || refusal_of(stages[1], family, device)) continue;
    const double passes =
        passes_seconds(p, stages) + pass_seconds(stages[0], device) + pass_seconds(stages[1], device);
    const auto seconds = best_by_height(family, stages[1], p.experts, device);
    for (const auto& [rows, first] : best_by_height(family, stages[0], p.experts, device)) {
      const auto second = seconds.find(rows);
      const bool sorts = rows != Groups::kUnsorted;
      // Unless they are gathered or turned first, the product reads the tokens where they lie.
      if (second == seconds.end() || (!sorts && p.alignment < 16 && !stages[0].turn)) continue;
      found.push_back({{(sorts ? text("{}_tokens", rows) : "unsorted") + (turns_inside ? "_turning" : ""),
                        passes + (sorts ? kSortSeconds : 0) + first.seconds + second->second.seconds,
                        {rows, 1, 1}},
                       stages,
                       {first, second->second}});
    }
  }
  return found;
}

// A projection, planned.
class Product : public ProjectionInput {
 public:
  Product(const Projection& stage, const GroupedWay& way, const Device& device)
      : ProjectionInput(stage,
                        stage.quantize ? sm80_quantize.plan(*stage.quantize, device, "default") : nullptr,
                        stage.turn ? sm80_turn.plan(*stage.turn, device, "default") : nullptr),
        problem_(stage.product),
        product_(way.plan(device)) {}

  bool activates() const { return problem_.epilogue != Epilogue::none; }
  const GroupablePlan& product() const { return *product_; }

  LinearArgs call(const MatrixView& input, MatrixView stack, const std::optional<TensorView>& bias,
                  const TensorView& out) const {
    stack.format = problem_.weight.format;
    LinearArgs args{.input = input, .weight = stack, .out = out, .bias = bias, .epilogue = problem_.epilogue};
    if (!problem_.gated) return args;
    // Two stacks of one shape, the second from the first expert's up.
    args.weight = rows_of(stack, 0, stack.rows - problem_.n);
    args.up = rows_of(stack, problem_.n, stack.rows - problem_.n);
    args.up_bias = bias;
    if (bias) args.up_bias->memory = bias->memory + problem_.n * size_of(bias->dtype);
    return args;
  }

 private:
  LinearProblem problem_;
  std::unique_ptr<GroupablePlan> product_;
};

class ExpertsPlan final : public DevicePlan<Experts> {
 public:
  ExpertsPlan(const Choice& choice, const Device& device)
      : DevicePlan(device),
        first_(choice.stages[0], choice.ways[0], device),
        second_(choice.stages[1], choice.ways[1], device),
        tile_rows_(choice.ways[0].tile_rows),
        row_multiple_(std::max(choice.ways[0].row_multiple, choice.ways[1].row_multiple)) {}

  int64_t workspace_bytes(const ExpertsArgs& args) const override { return lay_out(args, {}).bytes; }

 private:
  struct Buffers {
    Order order;
    MatrixView tokens;  // as the first product takes them
    LinearArgs first;
    TensorView activated;
    LinearArgs second;
    std::array<Memory, 2> scratch;  // of the products
    int64_t bytes;
  };

  bool sorts() const { return tile_rows_ != Groups::kUnsorted; }

  Buffers lay_out(const ExpertsArgs& args, Memory base) const {
    const int64_t slots = args.tokens() * args.top();
    // The last tile may read past the last slot.
    const int64_t rows = slots + std::min(slots, args.experts()) * (row_multiple_ - 1) + tile_rows_ - 1;
    const auto tiles = static_cast<int>(most_tiles(slots, args.experts(), tile_rows_));
    const DType dtype = args.input.dtype;
    Workspace kept(base);
    Buffers buffers{
        .order = {kept.take(tiles * int64_t{sizeof(Band)}).as<Band>(), kept.take(sizeof(int)).as<int>(),
                  kept.take(slots * int64_t{sizeof(int)}).as<int>(), tiles, tile_rows_, row_multiple_},
        .activated = take_rows(kept, dtype, rows, args.inner())};
    const MatrixView inner = second_.place(buffers.activated, kept);

    // The second product's results take the place of all that only the first needs.
    Workspace early(kept.take(0));
    buffers.tokens = first_.place(args.input, early);
    const MatrixView gathered = sorts() ? first_.take(rows, args.outer(), early) : buffers.tokens;
    buffers.first = first_.call(
        gathered, args.gate_up, args.gate_up_bias,
        first_.activates() ? buffers.activated : take_rows(early, dtype, rows, args.gate_up_rows()));
    buffers.scratch[0] = early.take(first_.product().workspace_bytes(buffers.first));
    Workspace late(kept.take(0));
    buffers.second =
        second_.call(inner, args.down, args.down_bias, take_rows(late, dtype, rows, args.outer()));
    buffers.scratch[1] = late.take(second_.product().workspace_bytes(buffers.second));
    buffers.bytes = kept.used() + std::max(early.used(), late.used());
    return buffers;
  }

  void run(const ExpertsArgs& args, const Queue& queue, Memory workspace) const override {
    const Buffers buffers = lay_out(args, workspace);
    const Order& order = buffers.order;
    const auto groups = [&](int64_t weight_rows, bool second) {
      return Groups{.bands = sorts() ? order.bands : nullptr,
                    .tiles = order.tiles,
                    .choices = choices_of(args),
                    .input_uses = sorts() || second ? 1 : static_cast<int>(args.top()),
                    .most_tiles = order.most_tiles,
                    .tile_rows = tile_rows_,
                    .weight_rows = static_cast<int>(weight_rows),
                    .settled = second};
    };
    if (args.top() > 0) {
      first_.prepare(args.input, buffers.tokens, {queue.stream()});
      if (sorts()) sort_and_gather(queue, args, order, buffers.tokens, buffers.first.input);
      first_.product().run_groups(buffers.first, groups(args.gate_up_rows(), false), queue,
                                  buffers.scratch[0]);
      if (!first_.activates())
        activate(queue, terms_of(args.activation, args.limit), buffers.first.out, buffers.activated);
      second_.prepare(buffers.activated, buffers.second.input, {queue.stream()});
      second_.product().run_groups(buffers.second, groups(args.outer(), true), queue, buffers.scratch[1]);
    }
    add_weighted(queue, args, sorts() ? order.places : nullptr, buffers.second.out);
  }

  Product first_;
  Product second_;
  int tile_rows_;
  int row_multiple_;
};

template <const Family& kFamily>
Refusal refuses(const ExpertsProblem& p, const Device& device) {
  for (const Projection& stage : stages_of(p, kFamily, false)) {
    if (Refusal reason = refusal_of(stage, kFamily, device)) return reason;
  }
  const int64_t rows = p.tokens * p.top + p.experts * kMostPadding;
  if (p.experts > kMostExperts || rows > kMostRows ||
      std::max(rows * std::max(p.outer, p.gate_up_rows()), p.experts * p.gate_up_rows() * p.outer) >
          kLargestMatrix) {
    return text("takes up to {} experts, 2^24 tokens times top, and matrices of 2^36 elements", kMostExperts);
  }
  return choices(p, kFamily, device).empty() ? Refusal("has no tile for these sizes") : Refusal();
}

template <const Family& kFamily>
std::vector<Config> configs(const ExpertsProblem& problem, const Device& device) {
  std::vector<Config> found;
  for (const Choice& choice : choices(problem, kFamily, device)) found.push_back(choice.config);
  return found;
}

template <const Family& kFamily>
std::unique_ptr<Plan<Experts>> plan(const ExpertsProblem& problem, const Device& device,
                                    std::string_view config) {
  for (const Choice& choice : choices(problem, kFamily, device)) {
    if (choice.config.name == config) return std::make_unique<ExpertsPlan>(choice, device);
  }
  fail(NB_INVALID_VALUE, "experts: this kernel has no configuration {} for this problem", config);
}

// The linear kernel judges the formats again.
template <const Family& kFamily>
constexpr Kernel<Experts> kernel(std::string_view name) {
  return {name,
          refuses<kFamily>,
          configs<kFamily>,
          plan<kFamily>,
          {{Option::input_format, Option::turn, Option::bias, Option::short_scales}, kWeightFormats}};
}

constexpr Family kWgmma{kLinearWgmma, wgmma_ways};
constexpr Family kSwapped{kLinearSwapped, swapped_ways};
constexpr Family kNibbles{kLinearNibbles, nibbles_ways};
constexpr Family kAnyCard{sm80_linear, sm80_ways};
constexpr Family kAnyCardInt8{sm80_linear_int8, sm80_int8_ways};

}  // namespace
}  // namespace experts

extern constexpr Kernel<Experts> kExpertsWgmma = experts::kernel<experts::kWgmma>("experts_wgmma");
extern constexpr Kernel<Experts> kExpertsSwapped = experts::kernel<experts::kSwapped>("experts_swapped");
extern constexpr Kernel<Experts> kExpertsNibbles = experts::kernel<experts::kNibbles>("experts_nibbles");
extern constexpr Kernel<Experts> sm80_experts = experts::kernel<experts::kAnyCard>("sm80_experts");
extern constexpr Kernel<Experts> sm80_experts_int8 =
    experts::kernel<experts::kAnyCardInt8>("sm80_experts_int8");

}  // namespace nb::gpu
