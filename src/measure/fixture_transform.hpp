// The tensors of a prologue and of a rotation, for their own operations' fixtures and for linear's and
// attention's.
#pragma once

#include "measure/fixture.hpp"

namespace nb::measure {

// Some rows as the reference leaves them: row `indices[i]` of `matrix` is the i-th that was asked for.
struct TransformedRows {
  MatrixView matrix;
  std::vector<int64_t> indices;
};

class PrologueArrays {
 public:
  // Adds what `problem`'s prologue needs beside `input`.
  PrologueArrays(Tensors& tensors, const TransformProblem& problem, Array& input);

  Prologue view(int copy) const;

  // Before rounding.
  std::vector<double> exact_row(int64_t row) const;
  // Rounded, and quantized if the problem has a format.
  TransformedRows stored_rows(Tensors& tensors, std::span<const int64_t> rows) const;

 private:
  TransformProblem problem_;
  Array* input_;
  Array* multiplier_ = nullptr;
  Array* weight_ = nullptr;
  Array* bias_ = nullptr;
  Array* scale_ = nullptr;
  Array* shift_ = nullptr;
};

// Leaves normal data about as it is, so that attention's error budgets hold.
class RotationArrays {
 public:
  RotationArrays(Tensors& tensors, const RotationKind& kind, Array& input, Strides strides);

  Rotation view(int copy) const;

  // Makes the host's part of the input complete for what the reference reads beyond a row itself.
  void fetch() const;

 private:
  RotationKind kind_;
  Array* input_;
  Array* weight_ = nullptr;
  Array* cos_ = nullptr;
  Array* sin_ = nullptr;
};

// The keys, values or queries of an append, and where they go.
struct AppendedArrays {
  Array* input;
  RotationArrays rotation;
  Array* out;
  Array* scales;  // null unless `out` is an e4m3 cache

  AppendArgs::Part view(int copy) const;

  // Adds what is expected of `out` and its scales. `slots` has one for each token of each entry, and is empty
  // if `out` is no cache.
  void expect(std::span<const int32_t> slots, double effort, std::vector<Expectation>& all) const;
};

}  // namespace nb::measure
