// A layer of experts, one expert after another, on this back end's linear kernel.
//
// The slots of all tokens are sorted by expert. An expert takes its tokens in slabs: it gathers them as f32,
// runs both products with every thread, and adds the weighted results to the tokens' f32 sums. So a token's
// experts are added in the order of their numbers, and its bits depend on no other token.
#include <algorithm>
#include <numeric>

#include "backends/cpu/addresses.hpp"
#include "backends/cpu/kernels.hpp"
#include "core/host.hpp"
#include "core/threads.hpp"

namespace nb::cpu {
namespace {

constexpr int64_t kSlabRows = 256;  // bounds the workspace
constexpr int64_t kLongestGrain = 128;

// Rows of f32 in the workspace, with room for whole vectors after any column.
class Rows {
 public:
  Rows(Workspace& workspace, int64_t rows, int64_t columns)
      : pitch_(round_up(columns + kWidestVector, kWidestVector)),
        memory_(workspace.take(rows * pitch_ * int64_t{sizeof(float)})) {}

  float* operator[](int64_t row) const { return memory_.as<float>() + row * pitch_; }
  TensorView view(int64_t rows, int64_t columns) const {
    return {memory_, DType::f32, 2, {rows, columns}, {pitch_, 1}};
  }

 private:
  int64_t pitch_;
  Memory memory_;
};

// One of the two products, for any expert and number of tokens.
class Projection {
 public:
  Projection(const ExpertsProblem& problem, const Operand& weight, int64_t rows, int64_t columns,
             const InstructionSet& set)
      : rows_(rows),
        grain_(weight.layout == Layout::plain ? std::max(weight.format->block_rows, 1) : kPanelRows),
        input_format_(problem.input_format) {
    LinearProblem product{
        .n = rows, .k = columns, .input = {DType::f32}, .weight = weight, .input_format = input_format_};
    for (product.m = 1; product.m <= kMaxTileRows + 1; ++product.m) {
      const Config best = kLinear.configs(product, set).front();
      plans_.push_back(kLinear.plan(product, set, best.name));
      seconds_ = best.seconds / static_cast<double>(product.m);
    }
  }

  double seconds_per_token() const { return seconds_; }

  int64_t workspace_bytes(const MatrixView& stack, const Rows& from, int64_t tokens) const {
    return plans_.back()->workspace_bytes(call(stack, 0, from, from, tokens));
  }

  // A product starts at the head of a panel or of a block of scales. Returns the columns that it so leaves in
  // `to` before the expert's own.
  int64_t run(const MatrixView& stack, int64_t expert, const Rows& from, const Rows& to, int64_t tokens,
              const Context& context) const {
    plans_[std::min(tokens, std::ssize(plans_)) - 1]->launch(call(stack, expert, from, to, tokens), context);
    return expert * rows_ % grain_;
  }

 private:
  LinearArgs call(const MatrixView& stack, int64_t expert, const Rows& from, const Rows& to,
                  int64_t tokens) const {
    const int64_t first = expert * rows_ / grain_ * grain_;
    const int64_t rows = (expert + 1) * rows_ - first;
    return {
        .input = {.rows = tokens, .columns = stack.columns, .data = from.view(tokens, stack.columns)},
        .weight = stack.layout == Layout::plain ? rows_of(stack, first, rows) : panels_of(stack, first, rows),
        .out = to.view(tokens, rows),
        .input_format = input_format_};
  }

  static MatrixView panels_of(MatrixView stack, int64_t first, int64_t rows) {
    stack.rows = rows;
    for_each_part(stack, [&](std::string_view, TensorView& part) {
      const bool per_row = &part == &stack.tensor_scale;
      if (part.sizes[0] > 1)
        part.memory = part.memory + (per_row ? first : first / kPanelRows) * part.pitch(0);
    });
    return stack;
  }

  int64_t rows_;
  int64_t grain_;
  std::optional<Format> input_format_;
  std::vector<std::unique_ptr<Plan<Linear>>> plans_;  // by tokens; the last is for any more
  double seconds_ = 0;
};

// A call's pieces of the workspace.
struct Buffers {
  Buffers(const ExpertsArgs& args, Workspace& workspace)
      : slab(std::clamp<int64_t>(args.tokens() * args.top(), 1, kSlabRows)),
        ends(workspace.take((args.experts() + 1) * int64_t{sizeof(int32_t)})),
        slots(workspace.take(args.tokens() * args.top() * int64_t{sizeof(int32_t)})),
        sums(workspace, args.tokens(), args.outer()),
        gathered(workspace, slab, args.outer()),
        activated(workspace, slab, args.inner()),
        products(workspace, slab, std::max(args.gate_up_rows(), args.outer()) + kLongestGrain) {}

  int64_t slab;
  Memory ends;   // of each expert's run of `slots`
  Memory slots;  // token * top + slot
  Rows sums;
  Rows gathered;
  Rows activated;
  Rows products;
};

void sort_slots(const ExpertsArgs& args, int32_t* ends, int32_t* slots) {
  const auto for_each_slot = [&](auto use) {
    for (int32_t slot = 0; slot < args.tokens() * args.top(); ++slot) {
      if (const int64_t expert = expert_at(args, slot / args.top(), slot % args.top()); expert >= 0)
        use(slot, expert);
    }
  };
  std::fill_n(ends, args.experts() + 1, 0);
  for_each_slot([=](int32_t /*slot*/, int64_t expert) { ++ends[expert + 1]; });
  std::partial_sum(ends, ends + args.experts(), ends);
  for_each_slot([=](int32_t slot, int64_t expert) { slots[ends[expert]++] = slot; });
}

void activate_row(const RowRoutines& routines, const ActivationTerms& terms, const float* from, int64_t inner,
                  float* to) {
  const float limit = terms.limit;
  for (int64_t column = 0; column < inner; ++column) to[column] = terms.slope * std::min(from[column], limit);
  routines.activate(terms.curve, to, inner);
  if (terms.gated) {
    const float unsloped = 1 / terms.slope;
    for (int64_t column = 0; column < inner; ++column)
      to[column] *= unsloped * (std::clamp(from[inner + column], -limit, limit) + terms.offset);
  } else if (terms.squared) {
    for (int64_t column = 0; column < inner; ++column) to[column] *= std::min(from[column], limit);
  }
}

class ExpertsPlan final : public Plan<Experts> {
 public:
  ExpertsPlan(const ExpertsProblem& p, const InstructionSet& set)
      : routines_(set.rows),
        gate_up_(p, p.gate_up, p.gate_up_rows(), p.outer, set),
        down_(p, p.down, p.outer, p.inner, set) {}

  double seconds_per_slot() const { return gate_up_.seconds_per_token() + down_.seconds_per_token(); }

  int64_t workspace_bytes(const ExpertsArgs& args) const override {
    Workspace workspace;
    const Buffers buffers(args, workspace);
    return workspace.used() + std::max(gate_up_.workspace_bytes(args.gate_up, buffers.gathered, buffers.slab),
                                       down_.workspace_bytes(args.down, buffers.activated, buffers.slab));
  }

  void launch(const ExpertsArgs& args, const Context& context) const override {
    Workspace workspace(context.workspace);
    const Buffers buffers(args, workspace);
    const Context products{context.stream, workspace.take(0), context.threads};
    auto* ends = buffers.ends.as<int32_t>();
    auto* slots = buffers.slots.as<int32_t>();
    sort_slots(args, ends, slots);
    for_rows(context, args.tokens(), args.outer(),
             [&](int64_t token) { std::fill(buffers.sums[token], buffers.sums[token + 1], 0.0F); });
    for (int64_t expert = 0, first = 0; expert < args.experts(); first = ends[expert++]) {
      for (; first < ends[expert]; first += buffers.slab) {
        const auto count = static_cast<size_t>(std::min(buffers.slab, ends[expert] - first));
        add_slab(args, buffers, expert, {slots + first, count}, products);
      }
    }
    for_rows(context, args.tokens(), args.outer(), [&](int64_t token) {
      routines_.write(buffers.sums[token], args.outer(), args.out.dtype, row_of(args.out, token));
    });
  }

 private:
  template <class Use>
  static void for_rows(const Context& context, int64_t rows, int64_t columns, const Use& use) {
    parallel_for(team_size(context.threads, kElementCost * rows * columns), rows,
                 [&](int64_t row, int /*thread*/) { use(row); });
  }

  void add_bias(const std::optional<TensorView>& bias, int64_t expert, float* to) const {
    if (bias) routines_.add(bias->dtype, row_of(*bias, expert), bias->sizes[1], 1, to);
  }

  void add_slab(const ExpertsArgs& args, const Buffers& buffers, int64_t expert,
                std::span<const int32_t> slots, const Context& context) const {
    const int64_t rows = std::ssize(slots);
    const int64_t outer = args.outer();
    const auto token_of = [&](int64_t row) { return slots[row] / args.top(); };
    for_rows(context, rows, outer, [&](int64_t row) {
      routines_.read(args.input.dtype, row_of(args.input, token_of(row)), outer, buffers.gathered[row]);
    });

    int64_t skipped = gate_up_.run(args.gate_up, expert, buffers.gathered, buffers.products, rows, context);
    const ActivationTerms terms = terms_of(args.activation, args.limit);
    for_rows(context, rows, args.inner(), [&](int64_t row) {
      add_bias(args.gate_up_bias, expert, buffers.products[row] + skipped);
      activate_row(routines_, terms, buffers.products[row] + skipped, args.inner(), buffers.activated[row]);
    });

    skipped = down_.run(args.down, expert, buffers.activated, buffers.products, rows, context);
    for_rows(context, rows, outer, [&](int64_t first) {
      // A token may name one expert several times. Those rows are neighbours, and one thread adds them all.
      const int64_t token = token_of(first);
      if (first > 0 && token_of(first - 1) == token) return;
      for (int64_t row = first; row < rows && token_of(row) == token; ++row) {
        float* result = buffers.products[row] + skipped;
        add_bias(args.down_bias, expert, result);
        const float weight = load(args.weights, token * args.weights.strides[0] + slots[row] % args.top());
        routines_.add(DType::f32, reinterpret_cast<const std::byte*>(result), outer, weight,
                      buffers.sums[token]);
      }
    });
  }

  const RowRoutines& routines_;
  Projection gate_up_;
  Projection down_;
};

// Whatever the linear kernel refuses of either product.
Refusal refuses(const ExpertsProblem& problem) {
  for (const Operand& weight : {problem.gate_up, problem.down}) {
    const LinearProblem product{
        .input = {DType::f32}, .weight = weight, .input_format = problem.input_format};
    if (Refusal reason = lacking(kLinear.takes, product)) return reason;
    if (Refusal reason = kLinear.refuses(product)) return reason;
  }
  return {};
}

std::vector<Config> configs(const ExpertsProblem& problem, const InstructionSet& set) {
  const double slots = static_cast<double>(problem.tokens) * static_cast<double>(problem.top);
  return {{.name = "sorted",
           .seconds = slots * ExpertsPlan(problem, set).seconds_per_slot(),
           .tile = {24, 1, 1}}};
}

std::unique_ptr<Plan<Experts>> plan(const ExpertsProblem& problem, const InstructionSet& set,
                                    std::string_view /*config*/) {
  return std::make_unique<ExpertsPlan>(problem, set);
}

}  // namespace

const Operation<Experts> kExperts{
    refuses,
    configs,
    plan,
    {{Option::input_format, Option::turn, Option::packed_weight, Option::bias, Option::short_scales},
     kWeightFormats}};

}  // namespace nb::cpu
