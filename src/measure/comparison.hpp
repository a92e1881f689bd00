// Judging an output against the reference's values for a sample of its elements.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "measure/array.hpp"

namespace nb::measure {

struct Tolerance {
  double error = 0;     // relative L2; 0 asks for equal bits
  double element = 10;  // one element may be off by this many times `error`
  int64_t draws = 0;    // independent errors, where those of one row go together; 0 counts elements
};

struct Expected {
  int64_t offset = 0;    // bytes from the first element
  double value = 0;      // of an e4m3 element that must be exact, its byte, which tells the zeros apart
  double magnitude = 0;  // what the value is typically, were it not for cancellation
};

struct Expectation {
  const Array* output = nullptr;
  Tolerance tolerance;
  std::vector<Expected> elements;
  bool nan_free = true;  // of the elements that are not listed too
};

struct Verdict {
  double error = 0;
  double bound = 0;
  std::string failure;  // empty if the output is right

  bool passed() const { return failure.empty(); }
  double share() const { return bound > 0 ? error / bound : 0; }
  // Keeps the error that is nearest its bound, and every failure.
  void join(const Verdict& other);
};

// `first` addresses a copy of the output's first element.
Verdict compare(const Expectation& expectation, const std::byte* first);

// Looks over a whole downloaded output for NaNs, unwritten elements and writes outside it.
Verdict inspect(const Expectation& expectation, std::span<const std::byte> image);

// The relative L2 error of rounding normal values to a float type.
double rounding_error(DType dtype);

// A bound that was set for bf16 outputs, with their rounding replaced by that of `dtype`.
double bound_for(DType dtype, double bf16_bound);

// Rows and columns whose crossings are checked: all of them if `cost` allows, else the first, the
// last and random ones.
struct Grid {
  std::vector<int64_t> rows;
  std::vector<int64_t> columns;
};
Grid sample_grid(int64_t rows, int64_t columns, const std::function<bool(double, double)>& affordable);

}  // namespace nb::measure
