// The passes around the two products of a layer of experts.
#pragma once

#include <array>

#include "backends/cuda/linear/groups.hpp"
#include "core/experts.hpp"

namespace nb::gpu::experts {

constexpr int kMostExperts = 4096;  // the sort keeps two counts for each in shared memory

Choices choices_of(const ExpertsArgs& args);

// Where the slots lie once they are sorted by expert.
struct Order {
  Band* bands;
  int* tiles;
  int* places;  // each slot's row, or -1 if its index is out of range
  int most_tiles;
  int tile_rows;
  int row_multiple;
};

// Fills `order`, and copies each slot's row of `from` to its place in `to`: floats, or codes and their
// scales.
void sort_and_gather(const Queue& queue, const ExpertsArgs& args, const Order& order, const MatrixView& from,
                     const MatrixView& to);

// From the first product's [rows, G] to [rows, I]. Rows are aligned to 16 bytes, and padded to 8 elements.
void activate(const Queue& queue, const ActivationTerms& terms, const TensorView& from, const TensorView& to);

// Adds each token's weighted rows of `results`, in the order of its slots. Rows are as for `activate`.
// With null `places` they were not sorted.
void add_weighted(const Queue& queue, const ExpertsArgs& args, const int* places, const TensorView& results);

}  // namespace nb::gpu::experts
