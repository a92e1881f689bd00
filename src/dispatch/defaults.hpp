// The formats that a model's layers take unless their user chooses.
#pragma once

#include <optional>

#include "core/device.hpp"
#include "core/linear.hpp"

namespace nb {

// Unturned: the size of its turn depends on the layer.
Format default_weight(const Device& device);

// The longest turn that divides `columns` and that the kernels for few tokens do themselves; else 0.
int default_hadamard(int64_t columns);

// Sums are always precise: the tensor cores' own lose products of one sign.
struct LayerDefaults {
  std::optional<Format> input;
  int64_t weight_only_rows = 0;  // an input of at most this many rows stays floats
};

// For inputs of type `dtype`.
LayerDefaults layer_defaults(const Device& device, DType dtype, const Format& weight);

}  // namespace nb
