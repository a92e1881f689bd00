// Random data at the speed of memcpy: each kind is drawn once, and tensors copy runs of it.
#pragma once

#include <cstddef>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "core/format.hpp"

namespace nb::measure {

using Random = std::mt19937_64;

enum class Distribution : uint8_t {
  normal,
  constant,  // the deviation itself
  positive,  // the magnitude of `normal`
  integers,  // -2 to 2, or scales of 1 and 2
  any_code,  // every finite code equally often
  outliers,  // normal, with one value in a thousand ten times as large
  hidden,    // normal, with one value in four -inf; false, for booleans
};

struct Pool {
  std::vector<std::byte> bytes;

  // Copies runs that start at random places.
  void fill(std::span<std::byte> to, Random& random) const;
};

// Pools of different `stream`s are independent, so that no two operands share a run. They are
// cached, and may be asked for from any thread.
std::shared_ptr<const Pool> float_pool(DType dtype, Distribution distribution, double deviation, int stream);
std::shared_ptr<const Pool> code_pool(const Format& format, Distribution distribution, int stream);

// Scales, a factor of four apart at most, that give code_pool's normal codes about this deviation.
std::shared_ptr<const Pool> scale_pool(const Format& format, Distribution distribution, double deviation,
                                       int stream);

}  // namespace nb::measure
