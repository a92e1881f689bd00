#include "core/expect.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/error.hpp"
#include "core/turn.hpp"

namespace nb {
namespace {

[[noreturn]] void fail_strides(const Label& label, const TensorView& tensor, std::string_view expected) {
  fail(NB_INVALID_VALUE, "{} has shape {} and strides {}; expected {}", label.str(),
       list_text(tensor.shape()), list_text(std::span(tensor.strides).first(tensor.rank)), expected);
}

}  // namespace

std::string list_text(std::span<const int64_t> values) {
  std::string items;
  for (const int64_t value : values) append_item(items, std::to_string(value));
  return text("[{}]", items);
}

std::string Label::str() const { return text("{}: {}{}{}", op, argument, part.empty() ? "" : " ", part); }

const Expect& Expect::rank(int rank, std::string_view axes) const {
  if (tensor_.rank != rank) {
    fail(NB_INVALID_VALUE, "{} has shape {}; expected {} dimensions, {}", label_.str(),
         list_text(tensor_.shape()), rank, axes);
  }
  for (const int64_t size : tensor_.shape()) expect_size(label_.with("size"), size);
  return *this;
}

const Expect& Expect::shape(std::initializer_list<int64_t> sizes, std::string_view axes) const {
  if (!std::ranges::equal(tensor_.shape(), sizes)) {
    fail(NB_INVALID_VALUE, "{} has shape {}; expected {} ({})", label_.str(), list_text(tensor_.shape()),
         list_text(sizes), axes);
  }
  return *this;
}

const Expect& Expect::dtype(DType dtype, std::string_view reason) const {
  if (tensor_.dtype != dtype) {
    fail(NB_INVALID_TYPE, "{} has type {}; expected {}{}", label_.str(), name(tensor_.dtype), name(dtype),
         reason.empty() ? "" : text(" ({})", reason));
  }
  return *this;
}

const Expect& Expect::floats() const {
  expect_float(label_, tensor_.dtype);
  return *this;
}

const Expect& Expect::unit_last_stride() const {
  const int last = tensor_.rank - 1;
  if (tensor_.strides[last] != 1 && tensor_.sizes[last] > 1 && tensor_.elements() > 0) {
    fail_strides(label_, tensor_, "a last stride of 1");
  }
  return *this;
}

const Expect& Expect::contiguous() const {
  if (!tensor_.contiguous()) fail_strides(label_, tensor_, "a contiguous tensor");
  return *this;
}

void expect_size(const Label& label, int64_t size, int64_t least) {
  if (size < least || size > TensorView::kMaxSize) {
    fail(NB_INVALID_VALUE, "{} is {}; expected {} to {}", label.str(), size, least, TensorView::kMaxSize);
  }
}

void expect_float(const Label& label, DType dtype) {
  if (!is_float(dtype))
    fail(NB_INVALID_TYPE, "{} has type {}; expected bf16, f16 or f32", label.str(), name(dtype));
}

void expect_epsilon(const Label& label, float epsilon) {
  if (!std::isfinite(epsilon) || epsilon < 0)
    fail(NB_INVALID_VALUE, "{} is {}; expected a finite number, 0 or more", label.str(), epsilon);
}

void expect_alignment(const Label& label, int alignment, DType dtype) {
  if (alignment < size_of(dtype) || alignment > 16 ||
      !std::has_single_bit(static_cast<unsigned>(alignment))) {
    fail(NB_INVALID_VALUE, "{} is {} bytes; expected a power of two from {} to 16", label.str(), alignment,
         size_of(dtype));
  }
}

void expect_matrix(const Label& label, const MatrixView& matrix) {
  expect_size(label.with("rows"), matrix.rows);
  expect_size(label.with("columns"), matrix.columns);
  expect_hadamard(hadamard_of(matrix.format), matrix.columns);
  if (!matrix.format) {
    Expect(label, matrix.data)
        .floats()
        .shape({matrix.rows, matrix.columns}, "[rows, columns]")
        .unit_last_stride();
  } else if (matrix.layout == Layout::plain) {
    const Format& format = *matrix.format;
    Expect(label.with("data"), matrix.data)
        .dtype(format.data_dtype(), name(format))
        .shape({matrix.rows, format.row_bytes(matrix.columns)}, name(format))
        .unit_last_stride();
    expect_scales(label.with("scales"), matrix.scales, matrix);
    if (format.has_offsets()) expect_scales(label.with("offsets"), matrix.offsets, matrix);
  } else {
    for_each_part(matrix, [&](std::string_view part, const TensorView& tensor) {
      if (&tensor != &matrix.tensor_scale)
        Expect(label.with(part), tensor).dtype(DType::u8, name(matrix.layout)).contiguous();
    });
  }
  if (matrix.format && matrix.format->has_tensor_scale()) {
    if (matrix.scales.sizes[1] % 2 == 0 && matrix.scales.alignment() < 2)
      fail(NB_INVALID_VALUE, "{} starts at an odd address; expected an even one", label.with("scales").str());
    const int64_t rows = matrix.tensor_scale.sizes[0] == matrix.rows ? matrix.rows : 1;
    Expect(label.with("tensor_scale"), matrix.tensor_scale)
        .dtype(DType::f32)
        .shape({rows, 1}, "one for the tensor, or one per row")
        .contiguous();
  }
}

void expect_output_matrix(const Label& label, const MatrixView& matrix) {
  expect_matrix(label, matrix);
  if (matrix.format && matrix.format->has_tensor_scale())
    Expect(label.with("tensor_scale"), matrix.tensor_scale).shape({1, 1}, "a quantizer writes one");
}

void expect_scales(const Label& label, const TensorView& scales, const MatrixView& matrix) {
  const Format& format = *matrix.format;
  Expect(label, scales)
      .dtype(format.scale_dtype(), name(format))
      .shape({format.scale_rows(matrix.rows), format.scale_columns(matrix.columns)}, name(format))
      .contiguous();
}

}  // namespace nb
