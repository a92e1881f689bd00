#include "backends/cpu/attention_grouping.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace nb::cpu {

Channels centre(FloatRows rows, int count, int64_t dim) {
  Channels mean{};
  for (int row = 0; row < count; ++row) {
    for (int64_t i = 0; i < dim; ++i) mean[i] += rows[row][i];
  }
  for (int64_t i = 0; i < dim; ++i) mean[i] /= static_cast<float>(count);
  for (int row = 0; row < count; ++row) {
    for (int64_t i = 0; i < dim; ++i) rows[row][i] -= mean[i];
  }
  return mean;
}

void Grouping::arrange(std::span<Ranked> order, int64_t block) const {
  for (int32_t token = 0; token < std::ssize(order); ++token) order[token] = {0, token};
  split(order, block);
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the logarithm of the tokens
void Grouping::split(std::span<Ranked> part, int64_t block) const {
  const int64_t blocks = ceil_div(std::ssize(part), block);
  if (blocks < 2) return;
  const Channels direction = widest_direction(part);
  std::array<float, kRows> along;
  for (int64_t first = 0; first < std::ssize(part); first += kRows) {
    const int count = std::min<int64_t>(kRows, std::ssize(part) - first);
    read_(part.subspan(first, count), rows_);
    single_.score(direction.data(), dim_, rows_.data, rows_.pitch, count, along.data());
    for (int row = 0; row < count; ++row) part[first + row].rank = std::isnan(along[row]) ? 0 : along[row];
  }
  const int64_t middle = ceil_div(blocks, 2) * block;
  std::ranges::nth_element(part, part.begin() + middle, {}, &Ranked::rank);
  split(part.first(middle), block);
  split(part.subspan(middle), block);
}

// By a few steps of the power method, on a sample.
Channels Grouping::widest_direction(std::span<const Ranked> part) const {
  constexpr int kSteps = 3;
  const int count = std::min<int64_t>(kRows, std::ssize(part));
  const int64_t stride = std::ssize(part) / count;
  std::array<Ranked, kRows> sample;
  for (int row = 0; row < count; ++row) sample[row] = part[row * stride + scattered(row, stride)];
  read_(std::span(sample).first(count), rows_);
  centre(rows_, count, dim_);

  std::array<float, kRows> along;
  std::iota(along.begin(), along.end(), 0.0F);
  for (int step = 0;; ++step) {
    Channels direction{};
    const float rescale = 0;
    single_.gather(along.data(), rows_.data, rows_.pitch, count, dim_, &rescale, direction.data());
    float largest = std::numeric_limits<float>::min();
    for (int64_t i = 0; i < dim_; ++i) largest = std::max(largest, std::abs(direction[i] *= weights_[i]));
    for (int64_t i = 0; i < dim_; ++i) direction[i] /= largest;
    if (step == kSteps) return direction;
    single_.score(direction.data(), dim_, rows_.data, rows_.pitch, count, along.data());
  }
}

}  // namespace nb::cpu
