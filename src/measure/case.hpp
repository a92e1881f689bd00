// One run's full description: a problem, the data that fills it and how its tensors lie in memory.
#pragma once

#include <array>
#include <string_view>
#include <variant>

#include "core/operations.hpp"

namespace nb::measure {

// An operation fills with `normal` when given another operation's data.
enum class Data : uint8_t {
  normal,
  nan,             // NaN in a few blocks or rows; merge: in the parts that count for nothing
  integers,        // linear: products that every accumulator holds exactly
  positive,        // linear: sums that only grow; transform: rows with a mean
  any_code,        // linear: the extreme and the subnormal codes too
  wide_scales,     // linear: MX scales 2^40 apart, the large blocks multiplied by zeros
  ties,            // quantize: values halfway between codes
  edges,           // quantize: blocks of zeros, of every magnitude and at the scale rules' thresholds
  tiny,            // quantize: only subnormals
  limited,         // quantize: with an amax limit
  outliers,        // attention: rare large values, and an offset per channel of K
  wide_channels,   // attention: four channels of K 30 times as wide
  flat,            // attention: every logit -100 and V = 1; experts: all tokens on one
  peaked,          // attention, merge: far wider logits; experts: uneven routing, some of it out of range
  negative_scale,  // attention
  clustered,       // attention: tokens near a few points, which `sparse_error` can use
};
inline constexpr std::array<std::string_view, 16> kDataNames{
    "normal", "nan",    "integers",       "positive", "any_code", "wide_scales",
    "ties",   "edges",  "tiny",           "limited",  "outliers", "wide_channels",
    "flat",   "peaked", "negative_scale", "clustered"};

enum class Strides : uint8_t {
  dense,
  padded,      // a gap after every row
  transposed,  // attention and merge: tokens outside heads
  in_place,    // linear: padded, and the residual is the output
};
inline constexpr std::array<std::string_view, 4> kStridesNames{"dense", "padded", "transposed", "in_place"};

template <class Op>
struct Case {
  typename Op::Problem problem;
  Data data = Data::normal;
  Strides strides = Strides::dense;

  bool operator==(const Case&) const = default;
};

}  // namespace nb::measure
