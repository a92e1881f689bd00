// The two operations that prepare another's input: transform and rotate.
#include <cmath>

#include "core/host.hpp"
#include "reference/reference.hpp"

namespace nb::reference {
namespace {

void normalize(std::span<double> values, bool centred, double epsilon) {
  const auto count = static_cast<double>(values.size());
  double mean = 0;
  double variance = 0;
  for (const double value : values) mean += centred ? value / count : 0;
  for (const double value : values) variance += (value - mean) * (value - mean) / count;
  for (double& value : values) value = (value - mean) / std::sqrt(variance + epsilon);
}

}  // namespace

std::vector<double> transform(const TransformArgs& args, int64_t row) {
  const Prologue& prologue = args.prologue;
  const auto at = [](const TensorView& tensor, int64_t line, int64_t column) {
    return double{load(tensor, line * tensor.strides[0] + column)};
  };
  const auto of_entry = [&](const std::optional<TensorView>& tensor, int64_t column) {
    return tensor ? at(*tensor, row / (args.out.rows / tensor->sizes[0]), column) : 0;
  };
  std::vector<double> values(args.out.columns);
  for (int64_t column = 0; column < args.out.columns; ++column) {
    values[column] = activate(prologue.activation, at(args.input, row, column));
    if (prologue.multiplier) values[column] *= at(*prologue.multiplier, row, column);
  }
  if (prologue.norm != Norm::none) normalize(values, prologue.norm == Norm::layer, prologue.epsilon);
  for (int64_t column = 0; column < args.out.columns; ++column) {
    double& value = values[column];
    if (prologue.weight) value *= load(*prologue.weight, column);
    if (prologue.bias) value += load(*prologue.bias, column);
    value = value * (1 + of_entry(prologue.scale, column)) + of_entry(prologue.shift, column);
  }
  turn(std::span(values), prologue.hadamard);
  return values;
}

std::vector<double> rotate(const TensorView& input, const Rotation& rotation, int64_t batch, int64_t head,
                           int64_t token) {
  const int64_t dim = input.sizes[3];
  const bool across_heads = rotation.norm_weight && rotation.norm_weight->sizes[0] != dim;
  std::vector<double> spanned;
  for (int64_t each = across_heads ? 0 : head; each < (across_heads ? input.sizes[1] : head + 1); ++each) {
    const int64_t start = batch * input.strides[0] + each * input.strides[1] + token * input.strides[2];
    for (int64_t channel = 0; channel < dim; ++channel) spanned.push_back(load(input, start + channel));
  }
  if (rotation.norm_weight) {
    normalize(spanned, false, rotation.epsilon);
    for (int64_t index = 0; index < std::ssize(spanned); ++index)
      spanned[index] *= load(*rotation.norm_weight, index);
  }
  const std::span<const double> normed = std::span(spanned).subspan(across_heads ? head * dim : 0, dim);
  std::vector<double> values(normed.begin(), normed.end());
  const int64_t reach = rotation.pairing == Pairing::halves ? dim / 2 : 1;
  for (int64_t channel = 0; rotation.cos && channel < dim; ++channel) {
    const auto entry = [&](const TensorView& table) {
      return load(table, batch * table.strides[0] + token * table.strides[1] + channel);
    };
    const double turned = channel / reach % 2 == 0 ? -normed[channel + reach] : normed[channel - reach];
    values[channel] = normed[channel] * entry(*rotation.cos) + turned * entry(*rotation.sin);
  }
  return values;
}

}  // namespace nb::reference
