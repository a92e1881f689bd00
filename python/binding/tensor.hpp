// A PyTorch tensor as the C interface wants it, copied only if its strides or address require that.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <span>

#include "python.hpp"

namespace nb::python {

class Tensor {
 public:
  enum class Form : uint8_t {
    any,         // with any strides
    contiguous,  // scales, biases and the like
    rows,        // all leading axes as one, and a last stride of 1
    heads,       // a last stride of 1
    output_rows  // as `rows`, but never copied: see fits()
  };

  // None gives an absent tensor. `name` is for errors.
  Tensor(const char* name, PyObject* object, Form form);
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  // Null if absent.
  const DLTensor* get() const { return present() ? &view_ : nullptr; }
  const DLTensor& required() const;
  bool fits() const { return fits_; }

  // An uninitialised, contiguous tensor like the given one, with `width` as its last size.
  Object new_rows(int64_t width) const;

  // From [batch, tokens, heads, ...] to [batch, heads, tokens, ...]. With `packed` it has no batch, and
  // gets 1.
  void put_heads_first(int rank, bool packed = false);

  // Takes integers of the same width as `dtype`'s bits: modules keep their weights that way.
  void reinterpret(DLDataType dtype);

  // Stands for another tensor, whose shape and strides are copied.
  void replace(const DLTensor& other);

  bool overlaps(const Tensor& other) const;
  bool same_view(const Tensor& other) const;

 private:
  static constexpr int kMaxRank = 4;

  bool present() const { return object_ != Py_None; }
  DLTensor borrow(PyObject* object) const;
  bool adopt(const DLTensor& tensor, Form form);
  bool adopt_rows(const DLTensor& tensor);
  std::span<const char> extent() const;

  const char* name_;
  PyObject* object_;
  bool fits_ = true;
  std::span<const int64_t> given_shape_;  // valid until Python code changes the tensor
  Object copy_;
  DLTensor view_{.device = {kDLCPU, 0}};
  std::array<int64_t, kMaxRank> shape_{};
  std::array<int64_t, kMaxRank> strides_{};
};

int64_t element_count(const DLTensor& tensor);

}  // namespace nb::python
