#include "backends/cpu/attention_recipe.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "backends/cpu/addresses.hpp"
#include "core/balance.hpp"
#include "core/host.hpp"

namespace nb::cpu {
namespace {

constexpr int kMxBlock = 32;
constexpr float kNoLimit = std::numeric_limits<float>::infinity();

uint32_t magnitude_of(float value) { return bits_of(value) & kMagnitudeMask; }

float mx_scale(uint32_t magnitude) {
  return decode_e8m0(e8m0_scale(CodeType::e4m3, ScaleRule::ceil, float_from_bits(magnitude), kNoLimit));
}

// Turns channels' sums of squares into the widths that balanced_spread takes.
void make_relative(std::span<double> squares) {
  double logs = 0;
  int count = 0;
  for (const double sum : squares) {
    if (std::isnormal(sum)) logs += std::log(sum), ++count;
  }
  for (double& sum : squares) sum = std::sqrt(sum / std::exp(logs / std::max(count, 1)));
}

}  // namespace

Head head_at(const AttentionArgs& args, int64_t index) {
  const int64_t batch = index / args.key.sizes[1];
  const int64_t keys = args.key.sizes[2];
  return {batch, index % args.key.sizes[1],
          args.kv_lengths ? std::clamp<int64_t>(args.kv_lengths->data<int32_t>()[batch], 0, keys) : keys};
}

RecipeOperands::RecipeOperands(const AttentionArgs& args, const RowRoutines& routines, Workspace& workspace)
    : args_(args), routines_(routines) {
  if (args.recipe == Recipe::exact) return;
  const int64_t heads = args.key.sizes[0] * args.key.sizes[1];
  statistics_ = workspace.take(heads * int64_t{sizeof(Statistics)});
  padding_ = workspace.take(heads * args.key.sizes[2]);
}

bool RecipeOperands::hidden_from_all(const Head& head, int64_t key) const {
  if (!args_.mask) return false;
  const TensorView& mask = *args_.mask;
  const int64_t group = args_.query.sizes[1] / args_.key.sizes[1];
  const int64_t queries = mask.strides[2] == 0 ? 1 : mask.sizes[2];
  const float hidden = mask.dtype == DType::boolean ? 0 : -std::numeric_limits<float>::infinity();
  for (int64_t member = 0; member < group; ++member) {
    for (int64_t query = queries - 1; query >= 0; --query) {
      std::byte* element = row_of(mask, head.batch, head.kv_head * group + member, query, key);
      if (load({{element}, mask.dtype}, 0) != hidden) return false;
    }
  }
  return true;
}

void RecipeOperands::measure(const Head& head) const {
  bool* is_padding = padding(head);
  for (int64_t key = 0; key < head.length; ++key) is_padding[key] = hidden_from_all(head, key);
  const double counted = std::max<int64_t>(1, std::count(is_padding, is_padding + head.length, false));
  const auto for_elements = [&](const TensorView& tensor, const auto& use) {
    Channels row;
    for (int64_t key = 0; key < head.length; ++key) {
      if (is_padding[key]) continue;
      read_row(row_of(tensor, head.batch, head.kv_head, key), tensor.sizes[3], row.data());
      for (int64_t channel = 0; channel < tensor.sizes[3]; ++channel) use(channel, row[channel]);
    }
  };

  Statistics& found = statistics(head);
  std::array<uint32_t, kMaxRecipeDim> largest{};
  for_elements(args_.value, [&](int64_t channel, float value) {
    largest[channel] = std::max(largest[channel], magnitude_of(value));
  });
  std::ranges::transform(largest, found.value_scale.begin(), [](uint32_t magnitude) {
    return f32_scale(CodeType::e4m3, float_from_bits(magnitude), kNoLimit);
  });
  if (args_.recipe != Recipe::int8) return;

  std::array<double, kMaxRecipeDim> sums{};
  for_elements(args_.key, [&](int64_t channel, float value) { sums[channel] += value; });
  std::ranges::transform(sums, found.key_mean.begin(), [&](double sum) { return sum / counted; });
  sums = {};
  for_elements(args_.key, [&](int64_t channel, float value) {
    const double deviation = value - found.key_mean[channel];
    sums[channel] += deviation * deviation;
  });
  std::array<double, kMaxRecipeDim> of_queries = query_squares(head);
  make_relative(sums);
  make_relative(of_queries);
  std::ranges::transform(sums, of_queries, found.key_spread.begin(), balanced_spread);
}

std::array<double, kMaxRecipeDim> RecipeOperands::query_squares(const Head& head) const {
  const auto [batch, heads, queries, dim] = args_.query.sizes;
  const int64_t group = heads / args_.key.sizes[1];
  std::array<double, kMaxRecipeDim> sums{};
  Channels row;
  for (int64_t index = 0; index < group * queries; ++index) {
    read_row(row_of(args_.query, head.batch, head.kv_head * group + index / queries, index % queries), dim,
             row.data());
    for (int64_t channel = 0; channel < dim; ++channel) {
      if (std::isfinite(row[channel])) sums[channel] += static_cast<double>(row[channel]) * row[channel];
    }
  }
  return sums;
}

void RecipeOperands::read_row(const std::byte* from, int64_t dim, float* to) const {
  routines_.read(args_.query.dtype, from, dim, to);
  std::fill(to + dim, to + round_up(dim, kWidestVector), 0.0F);
}

void RecipeOperands::read_tokens(const TensorView& tensor, const Head& head, int64_t first, int count,
                                 FloatRows to) const {
  const int64_t dim = tensor.sizes[3];
  for (int key = 0; key < count; ++key) {
    if (args_.recipe != Recipe::exact && padding(head)[first + key]) {
      std::fill_n(to[key], round_up(dim, kWidestVector), 0.0F);
    } else {
      read_row(row_of(tensor, head.batch, head.kv_head, first + key), dim, to[key]);
    }
  }
}

// One f32 scale for all the rows.
void RecipeOperands::snap_together(FloatRows rows, int count, int64_t dim) const {
  const CodeType code = args_.recipe == Recipe::int8 ? CodeType::int8 : CodeType::e4m3;
  int32_t largest = 0;
  for (int row = 0; row < count; ++row) largest = std::max(largest, routines_.magnitude(rows[row], dim));
  Channels scales;
  scales.fill(f32_scale(code, float_from_bits(largest), kNoLimit));
  for (int row = 0; row < count; ++row) routines_.snap(code, scales.data(), rows[row], dim);
}

void RecipeOperands::snap_along_channels(float* row, int64_t dim) const {
  for (int64_t first = 0; first < dim; first += kMxBlock) {
    const int64_t count = std::min<int64_t>(kMxBlock, dim - first);
    std::array<float, kMxBlock> scales;
    scales.fill(mx_scale(routines_.magnitude(row + first, count)));
    routines_.snap(CodeType::e4m3, scales.data(), row + first, count);
  }
}

float RecipeOperands::read_query(const Head& head, const std::byte* query, float* to) const {
  const int64_t dim = args_.query.sizes[3];
  read_row(query, dim, to);
  double offset = 0;
  if (args_.recipe == Recipe::int8) {
    const Statistics& known = statistics(head);
    for (int64_t channel = 0; channel < dim; ++channel) {
      offset += static_cast<double>(to[channel]) * known.key_mean[channel];
      to[channel] *= known.key_spread[channel];
    }
  }
  if (args_.recipe == Recipe::mxfp8) {
    snap_along_channels(to, dim);
  } else if (args_.recipe != Recipe::exact) {
    snap_together({to, 0}, 1, dim);
  }
  const float scale = args_.scale;
  for (int64_t channel = 0; channel < dim; ++channel) to[channel] *= scale;
  return offset * scale;
}

void RecipeOperands::read_keys(const Head& head, int64_t first, int count, FloatRows to) const {
  const int64_t dim = args_.key.sizes[3];
  read_tokens(args_.key, head, first, count, to);
  if (args_.recipe == Recipe::exact) return;
  if (args_.recipe == Recipe::mxfp8) {
    for (int key = 0; key < count; ++key) snap_along_channels(to[key], dim);
    return;
  }
  if (args_.recipe == Recipe::int8) {
    const Statistics& known = statistics(head);
    for (int key = 0; key < count; ++key) {
      if (padding(head)[first + key]) continue;
      for (int64_t channel = 0; channel < dim; ++channel) {
        to[key][channel] = (to[key][channel] - known.key_mean[channel]) / known.key_spread[channel];
      }
    }
  }
  snap_together(to, count, dim);
}

void RecipeOperands::read_values(const Head& head, int64_t first, int count, FloatRows to) const {
  const int64_t dim = args_.value.sizes[3];
  read_tokens(args_.value, head, first, count, to);
  if (args_.recipe == Recipe::exact) return;
  Channels scales = statistics(head).value_scale;
  for (int start = 0; start < count; start += kMxBlock) {
    const int end = std::min(start + kMxBlock, count);
    if (args_.recipe == Recipe::mxfp8) {
      for (int64_t channel = 0; channel < dim; ++channel) {
        uint32_t largest = 0;
        for (int key = start; key < end; ++key) largest = std::max(largest, magnitude_of(to[key][channel]));
        scales[channel] = mx_scale(largest);
      }
    }
    for (int key = start; key < end; ++key) routines_.snap(CodeType::e4m3, scales.data(), to[key], dim);
  }
}

}  // namespace nb::cpu
