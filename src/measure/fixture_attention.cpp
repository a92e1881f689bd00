// Attention's and merge's tensors.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/attention_views.hpp"
#include "core/codec.hpp"
#include "core/text.hpp"
#include "measure/attention_views.hpp"
#include "measure/fixture_transform.hpp"
#include "reference/reference.hpp"

namespace nb::measure {
namespace {

constexpr float kSoftcap = 3;         // bends the logits of normal data
constexpr float kSparseError = 0.1F;  // which normal data cannot use
constexpr double kFlatLogit = -100;
constexpr double kDecodeEffort = 6;
constexpr double kCompareEffort = 200;

struct Parts {
  Array* query = nullptr;
  Array* key = nullptr;
  Array* value = nullptr;
  Array* out = nullptr;
  Array* lse = nullptr;
  Array* mask = nullptr;
  Array* lengths = nullptr;
  Array* sinks = nullptr;
};

void transform(Array& array, const std::function<double(double, int64_t)>& change) {
  for (int64_t row = 0, rows = array.rows(); row < rows; ++row) {
    for (int64_t column = 0; column < array.columns(); ++column)
      array.set(row, column, change(array.get(row, column), column));
  }
}

void fill_constant(Array& array, double value) {
  array.fill(float_pool(array.host().dtype, Distribution::constant, value, 0));
}

// Moves each token close to a point of its own among a few, which are the same for every tensor.
void cluster(Array& array) {
  constexpr int64_t kPoints = 16;
  constexpr double kSpread = 0.1;
  int64_t element = 0;
  transform(array, [&](double value, int64_t channel) {
    const int64_t point = element++ / array.columns() % kPoints;
    return (channel % kPoints == point ? 5 : 0) + kSpread * value;
  });
}

void fill_operands(const Parts& parts, const Case<Attention>& test) {
  const AttentionProblem& p = test.problem;
  if (test.data == Data::flat) {
    fill_constant(*parts.query, 1);
    fill_constant(*parts.key, kFlatLogit / std::sqrt(p.dim));
    fill_constant(*parts.value, 1);
    return;
  }
  const Distribution distribution =
      test.data == Data::outliers ? Distribution::outliers : Distribution::normal;
  int stream = 0;
  for (Array* array : {parts.query, parts.key, parts.value})
    array->fill(float_pool(array->host().dtype, distribution, 1, stream++));
  if (test.data == Data::outliers) {
    Random random(p.dim);
    std::vector<double> offsets(p.dim);
    for (double& offset : offsets) offset = std::normal_distribution<>(0, 4)(random);
    transform(*parts.key, [&](double value, int64_t channel) { return value + offsets[channel]; });
  }
  if (test.data == Data::clustered) {
    for (Array* array : {parts.query, parts.key, parts.value}) cluster(*array);
  }
  if (test.data == Data::wide_channels) {
    const auto factor = [&](int64_t channel) { return channel % ceil_div(p.dim, 4) == 1 ? 30 : 1; };
    transform(*parts.key, [&](double value, int64_t channel) { return value * factor(channel); });
    transform(*parts.query, [&](double value, int64_t channel) { return value / factor(channel); });
  }
}

// For an e4m3 cache they have exact codes, since kernels may round a tie either way.
Array& make_new_tokens(Tensors& tensors, const char* name, const AttentionProblem& p, int64_t dim,
                       int stream) {
  constexpr double kLargest = 448.0 / 128;
  Array& array =
      tensors.strided(name, p.dtype, {p.batch, p.kv_heads, p.queries, dim}, p.unaligned_tokens ? 8 : 16);
  array.fill(float_pool(p.dtype, Distribution::normal, 1, stream));
  if (p.e4m3_cache && !tensors.tiled()) {
    transform(array, [=](double value, int64_t channel) {
      return channel == 0 ? kLargest : decode_e4m3(encode_e4m3(std::clamp(value, -kLargest, kLargest)));
    });
  }
  tensors.input(array);
  return array;
}

// Lengths of every kind. A timing gets whole ones.
void fill_lengths(const Parts& parts, const AttentionProblem& p, bool whole) {
  const std::array lengths{p.keys * 5 / 8, int64_t{1}, int64_t{0}, p.keys + 5, p.keys - 1, p.keys / 3};
  for (int64_t entry = 0; entry < p.batch; ++entry) {
    const int64_t length = whole ? p.keys : lengths[(entry == 0 ? 0 : entry + p.keys) % lengths.size()];
    parts.lengths->set(0, entry, length);
  }
}

// Dense cases broadcast their mask over heads. The second query, if it has a row, sees nothing.
Array& make_mask(Tensors& tensors, const Case<Attention>& test) {
  const AttentionProblem& p = test.problem;
  const int64_t queries = p.mask_per_query ? p.queries : 1;
  Array& mask = tensors.dense("mask", *p.mask,
                              {p.batch, test.strides == Strides::dense ? 1 : p.heads, queries, p.keys});
  mask.fill(float_pool(*p.mask, Distribution::hidden, 1, 3));
  const double hidden = p.mask == DType::boolean ? 0 : -std::numeric_limits<double>::infinity();
  for (int64_t key = 0; queries > 1 && key < p.keys; ++key) mask.set(1, key, hidden);
  return mask;
}

TensorView broadcast(TensorView mask, const AttentionProblem& p) {
  const std::array sizes{p.batch, p.heads, p.queries, p.keys};
  for (int axis = 0; axis < mask.rank; ++axis) {
    if (mask.sizes[axis] != sizes[axis]) mask.strides[axis] = 0;
  }
  mask.sizes = sizes;
  return mask;
}

float scale_of(const Case<Attention>& test) {
  const float factor = test.data == Data::peaked ? 6 : (test.data == Data::negative_scale ? -0.7F : 1);
  return factor / std::sqrt(static_cast<float>(std::max<int64_t>(test.problem.dim, 1)));
}

// `exact` may have twice the error of PyTorch's own kernels, which round P as well as the output.
// The 8-bit recipes quantize in private, so their bounds are budgets for the formats' error.
Tolerance tolerance_of(const Case<Attention>& test) {
  constexpr double kPyTorchBf16 = 2.2e-3;
  constexpr double kSingleSums = 1e-5;
  const AttentionProblem& p = test.problem;
  const bool uneven = test.data == Data::outliers || test.data == Data::wide_channels;
  Tolerance tolerance{.element = uneven ? std::numeric_limits<double>::infinity() : 12};
  if (test.data == Data::clustered) {
    tolerance.error = kSparseError;
  } else if (p.recipe == Recipe::exact) {
    const DType weights = p.e4m3_cache ? DType::bf16 : p.dtype;  // which carry the values' scales
    const double logit_size = test.data == Data::normal ? 1 : 10;
    tolerance.error = std::max(2 * kPyTorchBf16 * rounding_error(weights) / rounding_error(DType::bf16),
                               kSingleSums * logit_size);
  } else if (p.audited && test.data == Data::peaked) {
    tolerance.error = kPromisedError;
  } else if (p.recipe == Recipe::int8) {
    tolerance.error = test.data == Data::wide_channels ? 0.08 : (uneven ? 0.05 : 0.042);
  } else {
    tolerance.error = uneven ? 0.13 : 0.06;
  }
  return tolerance;
}

// Rows, as the reference numbers them, where `grid` crosses heads with queries.
std::vector<int64_t> crossings(const Grid& grid, int64_t queries) {
  std::vector<int64_t> rows;
  for (const int64_t head : grid.rows) {
    for (const int64_t query : grid.columns) rows.push_back(head * queries + query);
  }
  return rows;
}

std::vector<Expectation> expect_attended(const reference::Attended& attended, std::span<const int64_t> rows,
                                         const Array& out, const Array* lse, Tolerance tolerance) {
  constexpr int64_t kTellingWidth = 32;   // fewer values say little of a row's size
  constexpr double kLeastHalf = 0x1p-14;  // a sink can leave outputs below f16's normal numbers
  const int64_t width = out.columns();
  const auto root_mean_square = [](std::span<const double> values) {
    double sum = 0;
    for (const double value : values) sum += value * value;
    return std::sqrt(sum / std::max<size_t>(values.size(), 1));
  };
  const double least = std::max(width < kTellingWidth ? root_mean_square(attended.out) : 0, kLeastHalf);
  tolerance.draws = std::ssize(rows);
  std::vector<Expectation> expectations{{&out, tolerance}};
  if (lse != nullptr) expectations.push_back({lse, tolerance});
  for (size_t index = 0; index < rows.size(); ++index) {
    const std::span<const double> values = std::span(attended.out).subspan(index * width, width);
    const double magnitude = std::max(root_mean_square(values), least);
    const int64_t start = out.row_offset(rows[index]);
    for (int64_t column = 0; column < width; ++column) {
      expectations[0].elements.push_back(
          {start + column * size_of(out.host().dtype), values[column], magnitude});
    }
    if (lse != nullptr)
      expectations[1].elements.push_back({rows[index] * size_of(DType::f32), attended.lse[index], 1});
  }
  return expectations;
}

std::vector<Expectation> expect(const Case<Attention>& test, const Parts& parts, const AttentionArgs& args,
                                double effort, bool tiled) {
  const AttentionProblem& p = test.problem;
  // A few rows make most of the error of uneven data, so a sample of them would not tell it.
  if (test.data == Data::outliers || test.data == Data::wide_channels) effort *= 30;
  const auto head_elements = static_cast<double>(p.keys * (p.dim + p.value_dim));
  const auto [entries, heads_each, tokens, dim] = args.query.sizes;
  Grid grid = sample_grid(entries * p.heads, tokens, [&](double heads, double queries) {
    const double texts = p.packed ? std::min<double>(queries, p.batch) : 1;
    return heads *
               (head_elements * (queries + texts * kDecodeEffort) + queries * p.value_dim * kCompareEffort) <=
           effort;
  });
  if (head_elements * kDecodeEffort * grid.rows.size() > effort && grid.rows.size() > 2)
    grid.rows = {grid.rows.front(), grid.rows.back()};
  // The first causal query only copies a value, and its size would outweigh the rest of a sample.
  if (p.visibility.causal && std::ssize(grid.columns) < tokens) grid.columns.erase(grid.columns.begin());
  const std::vector<int64_t> rows = crossings(grid, tokens);
  if (tiled) {
    for (const int64_t row : rows) parts.query->fetch_rows(row, 1);
    const int64_t keys = args.key.sizes[2];
    for (Array* array : {parts.key, parts.value}) {
      if (p.page > 0) array->fetch_rows(0, array->rows());
      for (size_t head = 0; p.page == 0 && head < grid.rows.size(); ++head)
        array->fetch_rows(grid.rows[head] / (p.heads / p.kv_heads) * keys, keys);
    }
  }
  return expect_attended(reference::attention(args, rows), rows, *parts.out, parts.lse, tolerance_of(test));
}

}  // namespace

Fixture<Attention> make_fixture(Tensors& tensors, const Case<Attention>& test) {
  const AttentionProblem& p = test.problem;
  const ViewArrays views(tensors, p);
  const auto [entries, queries] = views.query_sizes();
  const auto [outers, keys] = views.key_sizes();
  const DType stored = p.e4m3_cache ? DType::e4m3 : p.dtype;
  Parts parts{&tensors.strided("query", p.dtype, {entries, p.heads, queries, p.dim}, p.alignment),
              &tensors.strided("key", stored, {outers, p.kv_heads, keys, p.dim}, p.alignment),
              &tensors.strided("value", stored, {outers, p.kv_heads, keys, p.value_dim}, p.alignment),
              &tensors.strided("out", p.dtype, {entries, p.heads, queries, p.value_dim}, p.alignment)};
  fill_operands(parts, test);
  if (p.mask) parts.mask = &make_mask(tensors, test);
  if (p.kv_lengths) {
    parts.lengths = &tensors.dense("kv_lengths", DType::i32, {p.batch});
    fill_lengths(parts, p, tensors.tiled());
  }
  if (p.sinks) {
    parts.sinks = &tensors.dense("sinks", DType::f32, {p.heads});
    parts.sinks->fill(float_pool(DType::f32, Distribution::normal, 4, 3));
  }
  for (Array* array : {parts.query, parts.mask, parts.lengths, parts.sinks}) {
    if (array != nullptr) tensors.input(*array);
  }
  // A timing checks only the result.
  const bool checks_caches = p.appends && !tensors.tiled();
  for (Array* array : {parts.key, parts.value, views.scales()[0], views.scales()[1]}) {
    if (array != nullptr) checks_caches ? tensors.output(*array) : tensors.input(*array);
  }
  Array* new_key = p.appends ? &make_new_tokens(tensors, "new_key", p, p.dim, 6) : nullptr;
  Array* new_value = p.appends ? &make_new_tokens(tensors, "new_value", p, p.value_dim, 7) : nullptr;
  const RotationArrays of_query(tensors, p.query_rotation, *parts.query, test.strides);
  const RotationArrays of_key(tensors, p.key_rotation, p.appends ? *new_key : *parts.key, test.strides);
  tensors.output(*parts.out);
  if (p.lse) {
    parts.lse = &tensors.dense("lse", DType::f32, {entries, p.heads, queries});
    tensors.output(*parts.lse);
  }

  const auto args = [=](int copy) {
    AttentionArgs call{.query = view_of(*parts.query, copy),
                       .key = view_of(*parts.key, copy),
                       .value = view_of(*parts.value, copy),
                       .out = view_of(*parts.out, copy),
                       .lse = view_of(parts.lse, copy),
                       .kv_lengths = view_of(parts.lengths, copy),
                       .sinks = view_of(parts.sinks, copy),
                       .scale = scale_of(test),
                       .softcap = p.softcap ? kSoftcap : 0,
                       .visibility = p.visibility,
                       .recipe = p.recipe,
                       .audited = p.audited,
                       .query_rotation = of_query.view(copy),
                       .key_rotation = of_key.view(copy),
                       .sparse_error = p.sparse ? kSparseError : 0};
    if (p.mask) call.mask = broadcast(view_of(*parts.mask, copy), p);
    if (p.appends) call.new_tokens = {view_of(*new_key, copy), view_of(*new_value, copy)};
    views.add_to(call, copy);
    return call;
  };
  views.poison_unread(args(kHost), *parts.key, *parts.value);
  std::vector<AppendedArrays> appended;
  if (checks_caches) {
    appended = {{new_key, of_key, parts.key, views.scales()[0]},
                {new_value, {tensors, {}, *new_value, test.strides}, parts.value, views.scales()[1]}};
  }
  return {args, [=, tiled = tensors.tiled()](double effort) {
            of_query.fetch();
            of_key.fetch();
            for (Array* array : {new_key, new_value}) {
              if (array != nullptr) array->fetch_rows(0, array->rows());
            }
            std::vector<Expectation> all = expect(test, parts, args(kHost), effort, tiled);
            for (const AppendedArrays& part : appended) part.expect(new_slots(args(kHost)), effort, all);
            return all;
          }};
}

Fixture<Merge> make_fixture(Tensors& tensors, const Case<Merge>& test) {
  const MergeProblem& p = test.problem;
  std::vector<Array*> outputs;  // the parts', then the result's
  std::vector<Array*> lses;
  for (int64_t part = 0; part <= p.parts; ++part) {
    const std::string suffix = part < p.parts ? text(" {}", part) : "";
    outputs.push_back(
        &tensors.strided("out" + suffix, p.dtype, {p.batch, p.heads, p.queries, p.dim}, p.alignment));
    lses.push_back(&tensors.dense("lse" + suffix, DType::f32, {p.batch, p.heads, p.queries}));
    if (part == p.parts) break;
    outputs.back()->fill(float_pool(p.dtype, Distribution::normal, 1, 0));
    lses.back()->fill(float_pool(DType::f32, Distribution::hidden, test.data == Data::peaked ? 100 : 2, 1));
    for (int64_t row = 0; test.data == Data::nan && row < outputs.back()->rows(); ++row) {
      if (std::isinf(lses.back()->get(row / p.queries, row % p.queries))) outputs.back()->poison_row(row);
    }
    tensors.input(*outputs.back());
    tensors.input(*lses.back());
  }
  tensors.output(*outputs.back());
  tensors.output(*lses.back());

  const auto args = [=](int copy) {
    MergeArgs call{.out = view_of(*outputs.back(), copy), .lse = view_of(*lses.back(), copy)};
    for (int64_t part = 0; part < p.parts; ++part) {
      call.outputs.push_back(view_of(*outputs[part], copy));
      call.lses.push_back(view_of(*lses[part], copy));
    }
    return call;
  };
  const auto expect = [=](double effort) {
    const std::vector<int64_t> rows = sample_grid(outputs.back()->rows(), 1, [&](double count, double) {
                                        return count * (p.parts + p.dim) * kCompareEffort <= effort;
                                      }).rows;
    for (int64_t part = 0; part < p.parts; ++part) {
      for (const int64_t row : rows) outputs[part]->fetch_rows(row, 1);
    }
    return expect_attended(reference::merge(args(kHost), rows), rows, *outputs.back(), lses.back(),
                           {std::max(1.12 * rounding_error(p.dtype), 1e-5)});
  };
  return {args, expect};
}

}  // namespace nb::measure
