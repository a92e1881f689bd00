// The formats that a model's layers take unless their user chooses.
#pragma once

#include <optional>

#include "core/device.hpp"
#include "core/linear.hpp"

namespace nb {

struct LayerDefaults {
  Format weight;
  std::optional<Format> input;
  Accumulate accumulate = Accumulate::precise;
  int64_t weight_only_rows = 0;  // an input of at most this many rows stays floats
};

// For inputs of type `dtype`. An empty `weight` is chosen too.
LayerDefaults layer_defaults(const Device& device, DType dtype, std::optional<Format> weight);

}  // namespace nb
