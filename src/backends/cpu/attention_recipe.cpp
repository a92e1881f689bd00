#include "backends/cpu/attention_recipe.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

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

RecipeOperands::RecipeOperands(const AttentionArgs& args, const RowRoutines& routines,
                               const BlockBits& blocks, Workspace& workspace)
    : args_(args), routines_(routines), blocks_(blocks) {
  if (args.recipe == Recipe::exact) return;
  const int64_t heads = Texts(args).count() * args.key.sizes[1];
  statistics_ = workspace.take(heads * int64_t{sizeof(Statistics)});
  if (has_padding()) padding_ = workspace.take(heads * args.key.sizes[2]);
}

bool RecipeOperands::hidden_from_all(const Head& head, int64_t key) const {
  const int64_t group = args_.query.sizes[1] / args_.key.sizes[1];
  bool listed = !args_.block_mask;
  for (int64_t index = 0; !listed && index < group * blocks_.query_blocks; ++index) {
    const int64_t row = blocks_.row_number(head.text.entry, head.kv_head * group + index % group,
                                           index / group * blocks_.query_block);
    listed = BlockBits::has(blocks_.row(row), key / args_.block_mask->key_block);
  }
  if (!listed || !args_.mask) return !listed;
  const TensorView& mask = *args_.mask;
  const int64_t queries = mask.strides[2] == 0 ? 1 : mask.sizes[2];
  const float hidden = mask.dtype == DType::boolean ? 0 : -std::numeric_limits<float>::infinity();
  for (int64_t member = 0; member < group; ++member) {
    for (int64_t query = queries - 1; query >= 0; --query) {
      std::byte* element = row_of(mask, head.text.entry, head.kv_head * group + member, query, key);
      if (load({{element}, mask.dtype}, 0) != hidden) return false;
    }
  }
  return true;
}

void RecipeOperands::measure(const Head& head) const {
  const int64_t length = head.text.keys;
  int64_t kept = length;
  for (int64_t key = 0; has_padding() && key < length; ++key) {
    padding(head)[key] = hidden_from_all(head, key);
    if (padding(head)[key]) --kept;
  }
  const double counted = std::max<int64_t>(1, kept);
  const auto for_elements = [&](const TensorView& tensor, const auto& use) {
    Channels row;
    for (int64_t key = 0; key < length; ++key) {
      if (is_padding(head, key)) continue;
      read_token(tensor, head, key, row.data());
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
  const int64_t queries = head.text.queries;
  const int64_t dim = args_.query.sizes[3];
  const int64_t group = args_.query.sizes[1] / args_.key.sizes[1];
  std::array<double, kMaxRecipeDim> sums{};
  Channels row;
  for (int64_t index = 0; index < group * queries; ++index) {
    read_row(head.row(args_.query, head.kv_head * group + index / queries, index % queries), dim, row.data());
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

// `tensor` is the call's key or its value.
void RecipeOperands::read_token(const TensorView& tensor, const Head& head, int64_t key, float* to) const {
  const int64_t dim = tensor.sizes[3];
  if (head.key_order != nullptr) key = head.key_order[key].token;
  const auto [outer, token] = locate_key(args_, head.text, key);
  const bool zeros = outer < 0 || is_padding(head, key);
  if (!zeros && tensor.dtype != DType::e4m3)
    return read_row(row_of(tensor, outer, head.kv_head, token), dim, to);
  std::fill_n(to, round_up(dim, kWidestVector), 0.0F);
  if (zeros) return;
  const auto& scales = &tensor == &args_.key ? args_.paging->key_scales : args_.paging->value_scales;
  const float scale = scales ? *reinterpret_cast<float*>(row_of(*scales, outer, head.kv_head, token)) : 1;
  const auto* codes = reinterpret_cast<const uint8_t*>(row_of(tensor, outer, head.kv_head, token));
  std::transform(codes, codes + dim, to, [&](uint8_t code) { return decode_e4m3(code) * scale; });
}

void RecipeOperands::read_tokens(const TensorView& tensor, const Head& head, int64_t first, int count,
                                 FloatRows to) const {
  for (int key = 0; head.key_order != nullptr && key < count; ++key)
    prefetch(row_of(tensor, head.text.entry, head.kv_head, head.key_order[first + key].token),
             tensor.sizes[3]);
  for (int key = 0; key < count; ++key) read_token(tensor, head, first + key, to[key]);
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
      if (is_padding(head, first + key)) continue;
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
