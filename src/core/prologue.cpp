#include "core/prologue.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/expect.hpp"

namespace nb {
namespace {

// A linear call has a weight and a bias of its own, so there the prologue's are named for the norm.
struct Labels {
  explicit Labels(std::string_view op)
      : weight{op, op == "linear" ? "norm_weight" : "weight"},
        bias{op, op == "linear" ? "norm_bias" : "bias"},
        scale{op, op == "linear" ? "norm_scale" : "scale"},
        shift{op, "shift"} {}

  Label weight, bias, scale, shift;
};

std::optional<DType> per_column(const Label& label, const std::optional<TensorView>& tensor,
                                int64_t columns) {
  if (!tensor) return {};
  Expect(label, *tensor).shape({columns}, "one per column").contiguous();
  return tensor->dtype;
}

std::optional<DType> per_entry(const Label& label, const std::optional<TensorView>& tensor,
                               const TensorView& input) {
  if (!tensor) return {};
  const int64_t entries = tensor->sizes[0];
  Expect(label, *tensor).shape({entries, input.sizes[1]}, "[entries, columns]").unit_last_stride();
  if (input.sizes[0] > 0 && (entries == 0 || input.sizes[0] % entries != 0)) {
    fail(NB_INVALID_VALUE, "{} has {} rows; expected a divisor of input's {}", label.str(), entries,
         input.sizes[0]);
  }
  return tensor->dtype;
}

}  // namespace

void validate(std::string_view op, const PrologueKind& prologue) {
  const Labels labels(op);
  bool normalizes = prologue.norm != Norm::none;
  for (const auto& [label, dtype] : {std::pair{labels.weight, prologue.weight},
                                     {labels.bias, prologue.bias},
                                     {labels.scale, prologue.scale},
                                     {labels.shift, prologue.shift}}) {
    if (dtype) expect_float(label, *dtype);
    normalizes = normalizes || dtype;
  }
  if (prologue.activates() && normalizes) {
    fail(NB_INVALID_VALUE,
         "{}: it has an activation or a multiplier, and a norm, weight, bias, scale or shift; expected "
         "only one of the two kinds",
         op);
  }
}

PrologueKind describe(std::string_view op, const Prologue& prologue, const TensorView& input) {
  const Labels labels(op);
  const int64_t columns = input.sizes[1];
  if (prologue.multiplier) {
    Expect({op, "multiplier"}, *prologue.multiplier)
        .dtype(input.dtype, "input's")
        .shape({input.sizes[0], columns}, "input's")
        .unit_last_stride();
  }
  expect_epsilon({op, "epsilon"}, prologue.epsilon);
  return {prologue.activation,
          prologue.multiplier.has_value(),
          prologue.norm,
          per_column(labels.weight, prologue.weight, columns),
          per_column(labels.bias, prologue.bias, columns),
          per_entry(labels.scale, prologue.scale, input),
          per_entry(labels.shift, prologue.shift, input),
          prologue.hadamard};
}

int alignment_of(const Prologue& prologue) {
  int least = 16;
  for (const auto* tensor :
       {&prologue.multiplier, &prologue.weight, &prologue.bias, &prologue.scale, &prologue.shift}) {
    if (*tensor) least = std::min(least, (*tensor)->alignment());
  }
  return least;
}

}  // namespace nb
