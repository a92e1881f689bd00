#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>

#include "measure/fixture.hpp"
#include "reference/reference.hpp"

namespace nb::measure {
namespace {

constexpr double kBiasDeviation = 0.5;
constexpr float kLimit = 1.5F;  // low enough to be met often
constexpr double kDecodeEffort = 10;

struct Projection {
  Matrix plain;
  Matrix stored;
  Array* bias = nullptr;
};

struct Parts {
  Array* input;
  Array* indices;
  Array* weights;
  Array* out;
  Projection gate_up;
  Projection down;
};

// Its results are near 1, where the activations bend.
Projection project(Tensors& tensors, const std::string& name, const Operand& operand,
                   std::optional<DType> bias, std::array<int64_t, 3> sizes, int stream) {
  const auto [experts, rows, columns] = sizes;
  const Matrix plain = tensors.matrix(name, experts * rows, columns, operand);
  const double deviation = std::exp2(-std::round(std::log2(static_cast<double>(columns)) / 2));
  Projection projection{plain, make_weight(tensors, plain, operand.layout, deviation, stream)};
  if (bias) {
    projection.bias = &tensors.dense(name + " bias", *bias, {experts, rows});
    projection.bias->fill(float_pool(*bias, Distribution::normal, kBiasDeviation, stream));
    tensors.input(*projection.bias);
  }
  return projection;
}

// Normal data gives each token different experts, all equally often. Peaked data favours the first experts,
// repeats some and has indices out of range, with NaN for weights. Flat data has only the last expert.
void route(const ExpertsProblem& p, Data data, Array& indices, Array& weights) {
  Random random(p.tokens);
  std::uniform_real_distribution<double> uniform;
  std::vector<int64_t> deck(p.experts);
  std::iota(deck.begin(), deck.end(), 0);
  const std::array<int64_t, 3> strays{-1, p.experts, p.indices == DType::i64 ? int64_t{1} << 32 : INT32_MIN};
  for (int64_t token = 0; token < p.tokens; ++token) {
    for (int64_t slot = 0; slot < p.top; ++slot) {
      const int64_t dealt = slot % p.experts;
      std::swap(deck[dealt], deck[dealt + random() % (p.experts - dealt)]);
      int64_t index = data == Data::flat ? p.experts - 1 : deck[dealt];
      double weight = (0.5 + uniform(random)) / static_cast<double>(p.top);
      if (data == Data::peaked) {
        index = static_cast<int64_t>(std::pow(uniform(random), 4) * static_cast<double>(p.experts));
        if (random() % 8 == 0) std::tie(index, weight) = std::pair(strays[random() % 3], std::nan(""));
      }
      // The low bytes come first.
      std::memcpy(indices.host().data() + indices.row_offset(token) + slot * size_of(p.indices), &index,
                  size_of(p.indices));
      weights.set(token, slot, weight);
    }
  }
}

ExpertsArgs args_of(const ExpertsProblem& p, const Parts& parts, int copy) {
  const auto weight = [=](const Projection& of) { return (copy == kHost ? of.plain : of.stored).view(copy); };
  return {view_of(*parts.input, copy),
          weight(parts.gate_up),
          weight(parts.down),
          view_of(*parts.indices, copy),
          view_of(*parts.weights, copy),
          view_of(*parts.out, copy),
          view_of(parts.gate_up.bias, copy),
          view_of(parts.down.bias, copy),
          p.input_format,
          p.activation,
          p.limited ? kLimit : kNoLimit};
}

// Both products round as a weight-only `linear` may, and the first counts twice. Where the second's input is
// quantized, that error moves some of its values to a neighbouring code, a whole step away.
double bound_of(const ExpertsProblem& p) {
  if (!p.input_format) return 8e-3;
  if (p.input_format->code == CodeType::int8) {
    // A kernel may round four-bit weights again, to INT8.
    const bool widens = p.gate_up.format->code != CodeType::int8 || p.down.format->code != CodeType::int8;
    return widens ? 3.5e-2 : 1.4e-2;
  }
  return p.input_format->code == CodeType::e4m3 ? 2.5e-2 : 6e-2;
}

Expectation expect(const Case<Experts>& test, const Parts& parts, double effort) {
  const ExpertsProblem& p = test.problem;
  const ExpertsArgs args = args_of(p, parts, kHost);
  const double expert_size = 1.0 * p.outer * (p.gate_up_rows() + p.inner);
  const auto cost = [&](double tokens) {
    return expert_size * (tokens * p.top + kDecodeEffort * std::min<double>(tokens * p.top, p.experts));
  };
  std::vector<int64_t> tokens =
      sample_grid(p.tokens, 1, [&](double rows, double /*columns*/) { return cost(rows) <= effort; }).rows;
  // A real model's experts take seconds to decode.
  while (tokens.size() > 1 && cost(tokens.size()) > 50 * effort) tokens.erase(tokens.begin());

  std::set<int64_t> used;
  for (const int64_t token : tokens) {
    parts.input->fetch_rows(token, 1);
    for (int64_t slot = 0; slot < p.top; ++slot) used.insert(expert_at(args, token, slot));
  }
  used.erase(-1);
  for (const int64_t expert : used) {
    parts.gate_up.plain.data->fetch_rows(expert * p.gate_up_rows(), p.gate_up_rows());
    parts.down.plain.data->fetch_rows(expert * p.outer, p.outer);
  }

  const std::vector<double> values = reference::experts(args, tokens);
  Expectation expectation{.output = parts.out,
                          .tolerance = {.error = bound_of(p), .draws = std::ssize(tokens)},
                          .nan_free = test.data != Data::nan};
  for (size_t row = 0; row < tokens.size(); ++row) {
    const double* first = values.data() + row * p.outer;
    const double magnitude = std::sqrt(std::inner_product(first, first + p.outer, first, 0.0) / p.outer);
    for (int64_t column = 0; column < p.outer; ++column) {
      expectation.elements.push_back({parts.out->row_offset(tokens[row]) + column * size_of(p.dtype),
                                      first[column], std::isnan(magnitude) ? 0 : std::max(magnitude, 0.05)});
    }
  }
  return expectation;
}

}  // namespace

Fixture<Experts> make_fixture(Tensors& tensors, const Case<Experts>& test) {
  const ExpertsProblem& p = test.problem;
  const Parts parts{
      &tensors.strided("input", p.dtype, {p.tokens, p.outer}, p.alignment),
      &tensors.dense("indices", p.indices, {p.tokens, p.top}),
      &tensors.dense("weights", p.weights, {p.tokens, p.top}),
      &tensors.strided("out", p.dtype, {p.tokens, p.outer}, p.alignment),
      project(tensors, "gate_up", p.gate_up, p.gate_up_bias, {p.experts, p.gate_up_rows(), p.outer}, 1),
      project(tensors, "down", p.down, p.down_bias, {p.experts, p.outer, p.inner}, 2)};
  parts.input->fill(float_pool(p.dtype, Distribution::normal, 1, 0));
  if (test.data == Data::nan) parts.input->set(p.tokens / 2, p.outer / 2, std::nan(""));
  route(p, test.data, *parts.indices, *parts.weights);
  for (Array* array : {parts.input, parts.indices, parts.weights}) tensors.input(*array);
  tensors.output(*parts.out);
  return {[=](int copy) { return args_of(p, parts, copy); },
          [=](double effort) { return std::vector{expect(test, parts, effort)}; }};
}

}  // namespace nb::measure
