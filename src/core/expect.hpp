// Checks on one argument of a call. They build no text until one fails.
#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "core/format.hpp"

namespace nb {

// "[2, 3]"
std::string list_text(std::span<const int64_t> values);

// An argument's name in messages, such as "linear: weight" or "linear: weight scales".
struct Label {
  std::string_view op;
  std::string_view argument;
  std::string_view part;

  std::string str() const;
  Label with(std::string_view new_part) const { return {op, argument, new_part}; }
};

class Expect {
 public:
  Expect(const Label& label, const TensorView& tensor) : label_(label), tensor_(tensor) {}

  // `axes` is what the shape means, such as "[batch, heads, queries]".
  const Expect& rank(int rank, std::string_view axes) const;
  const Expect& shape(std::initializer_list<int64_t> sizes, std::string_view axes) const;
  const Expect& dtype(DType dtype, std::string_view reason = {}) const;
  const Expect& floats() const;
  const Expect& unit_last_stride() const;
  const Expect& contiguous() const;

 private:
  Label label_;
  const TensorView& tensor_;
};

void expect_size(const Label& label, int64_t size, int64_t least = 0);
void expect_float(const Label& label, DType dtype);
void expect_epsilon(const Label& label, float epsilon);

// A power of two from `dtype`'s size to 16.
void expect_alignment(const Label& label, int alignment, DType dtype);

// Of a packed matrix it checks the types alone, since its Packer knows the shapes.
void expect_matrix(const Label& label, const MatrixView& matrix);
// The same for a plain one that a quantizer writes.
void expect_output_matrix(const Label& label, const MatrixView& matrix);
void expect_scales(const Label& label, const TensorView& scales, const MatrixView& matrix);

}  // namespace nb
