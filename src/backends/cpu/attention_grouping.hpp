// Orders tokens so that each block of them holds similar ones.
#pragma once

#include <functional>
#include <span>

#include "backends/cpu/attention_recipe.hpp"

namespace nb::cpu {

// The same index for the same arguments, below `count`, with no pattern that data could share.
inline int64_t scattered(uint64_t seed, int64_t count) {
  seed = (seed + 1) * 0x9E3779B97F4A7C15;
  seed = (seed ^ seed >> 31) * 0xBF58476D1CE4E5B9;
  return static_cast<int64_t>((seed >> 32) * count >> 32);
}

// Halves the tokens along the direction in which they spread most, and then each half, down to blocks.
class Grouping {
 public:
  static constexpr int kRows = 64;  // of `rows`, which is also how many tokens a direction is found from

  // Writes the tokens' rows, padded with zeros.
  using Read = std::function<void(std::span<const Ranked>, FloatRows)>;

  // A distance counts the square of each channel by its weight.
  Grouping(const AttentionSteps& single, int64_t dim, const Channels& weights, Read read, FloatRows rows)
      : single_(single), dim_(dim), weights_(weights), read_(std::move(read)), rows_(rows) {}

  // Fills `order` with the tokens below its size.
  void arrange(std::span<Ranked> order, int64_t block) const;

 private:
  void split(std::span<Ranked> part, int64_t block) const;
  Channels widest_direction(std::span<const Ranked> part) const;

  const AttentionSteps& single_;
  int64_t dim_;
  const Channels& weights_;
  Read read_;
  FloatRows rows_;
};

// Subtracts the rows' mean from each, and returns it.
Channels centre(FloatRows rows, int count, int64_t dim);

}  // namespace nb::cpu
