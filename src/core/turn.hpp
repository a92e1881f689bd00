// Turning: each run of `hadamard` elements of a row is multiplied by the orthonormal Sylvester-Hadamard
// matrix, which spreads an outlier over its run. The matrix is its own inverse, and a product of two rows
// that are turned alike is that of the rows themselves.
//
// Quantizers turn in f32 and in one order, so that every back end gives the same bits: for each distance from
// half a run down to 1, each pair (a, b) that far apart becomes (a + b, a - b). Then all are multiplied by
// `turn_factor`.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "core/tensor.hpp"

namespace nb {

inline constexpr std::array kHadamardSizes{32, 64, 128, 256};

// 1 / sqrt(hadamard).
template <class T = float>
NB_HOST_DEVICE constexpr T turn_factor(int hadamard) {
  const T power = hadamard <= 64 ? T(0.125) : T(0.0625);
  return hadamard == 32 || hadamard == 128 ? power * T(1.4142135623730951) : power;
}

// What turned floats are stored as. A turn can make a value 16 times as large, for which f16 has no room.
constexpr DType turned_type(DType dtype) { return dtype == DType::f16 ? DType::bf16 : dtype; }

// Throws unless `hadamard` is 0, or one of the sizes and a divisor of `columns`.
void expect_hadamard(int64_t hadamard, int64_t columns);

// The definition, in float or double. A `hadamard` of 0 changes nothing.
template <class T>
void turn(std::span<T> values, int hadamard);

}  // namespace nb
