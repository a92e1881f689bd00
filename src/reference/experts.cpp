#include <algorithm>
#include <map>
#include <numeric>

#include "core/host.hpp"
#include "core/threads.hpp"
#include "reference/reference.hpp"

namespace nb::reference {
namespace {

using Row = std::vector<double>;

// What is left of a product's input once it is quantized.
void round_input(Row& row, const Format& format) {
  std::vector<float> floats(row.begin(), row.end());
  MatrixView codes = MatrixView::dense(format, 1, std::ssize(row));
  std::vector<std::byte> data(codes.data.extent_bytes());
  std::vector<std::byte> scales(codes.scales.extent_bytes());
  codes.data.memory = {data.data()};
  codes.scales.memory = {scales.data()};
  quantize({.input = TensorView::dense({floats.data()}, DType::f32, {1, std::ssize(row)}),
            .out = codes,
            .scale_rule = default_scale_rule(format)});
  read_row(codes, 0, row.data());
}

// Each input times one expert's `rows` rows of a stack.
std::vector<Row> project(const ExpertsArgs& args, std::vector<Row> inputs, const MatrixView& stack,
                         const std::optional<TensorView>& bias, int64_t expert, int64_t rows) {
  for (Row& input : inputs) {
    if (args.input_format) round_input(input, args.input_format->turned_by(stack.format->hadamard));
  }
  std::vector<Row> results(inputs.size(), Row(rows));
  parallel_for(team_size(0, kElementCost * rows * stack.columns), rows, [&](int64_t row, int /*thread*/) {
    Row weight(stack.columns);
    read_row(stack, expert * rows + row, weight.data());
    const double start = bias ? load(*bias, expert * rows + row) : 0;
    for (size_t index = 0; index < inputs.size(); ++index)
      results[index][row] = std::transform_reduce(weight.begin(), weight.end(), inputs[index].begin(), start);
  });
  return results;
}

void activate_row(const ActivationTerms& terms, Row& row, int64_t inner) {
  const double limit = terms.limit;
  for (int64_t column = 0; column < inner; ++column) {
    const double gate = std::min(row[column], limit);
    double factor = terms.squared ? gate : 1;
    if (terms.gated) factor = std::clamp(row[inner + column], -limit, limit) + terms.offset;
    row[column] = activate(terms.curve, terms.slope * gate) / terms.slope * factor;
  }
  row.resize(inner);
}

}  // namespace

std::vector<double> experts(const ExpertsArgs& args, std::span<const int64_t> tokens) {
  struct Use {
    int64_t place;  // among `tokens`
    double weight;
  };
  std::map<int64_t, std::vector<Use>> uses;
  for (int64_t place = 0; place < std::ssize(tokens); ++place) {
    for (int64_t slot = 0; slot < args.top(); ++slot) {
      if (const int64_t expert = expert_at(args, tokens[place], slot); expert >= 0)
        uses[expert].push_back({place, load(args.weights, tokens[place] * args.weights.strides[0] + slot)});
    }
  }
  const int64_t outer = args.outer();
  const MatrixView input{.rows = args.tokens(), .columns = outer, .data = args.input};
  std::vector<double> out(tokens.size() * outer);
  for (const auto& [expert, own] : uses) {
    std::vector<Row> rows(own.size(), Row(outer));
    for (size_t index = 0; index < own.size(); ++index)
      read_row(input, tokens[own[index].place], rows[index].data());
    rows = project(args, rows, args.gate_up, args.gate_up_bias, expert, args.gate_up_rows());
    for (Row& row : rows) activate_row(terms_of(args.activation, args.limit), row, args.inner());
    rows = project(args, rows, args.down, args.down_bias, expert, outer);
    for (size_t index = 0; index < own.size(); ++index) {
      for (int64_t column = 0; column < outer; ++column)
        out[own[index].place * outer + column] += own[index].weight * rows[index][column];
    }
  }
  return out;
}

}  // namespace nb::reference
