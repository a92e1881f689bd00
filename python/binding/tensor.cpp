#include "tensor.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "call.hpp"

namespace nb::python {
namespace {

constexpr int64_t kVectorBytes = 16;

int64_t element_bytes(const DLTensor& tensor) { return tensor.dtype.bits / 8; }

bool is_aligned(const DLTensor& tensor, int64_t bytes) {
  return bytes == 0 || reinterpret_cast<uintptr_t>(tensor.data) % bytes == 0;
}

bool is_contiguous(const DLTensor& tensor) {
  int64_t expected = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.shape[axis];
  }
  return true;
}

// The fast CUDA kernels read aligned vectors and cannot broadcast: a copy costs less than the others.
bool gains_from_copy(const DLTensor& tensor) {
  if (tensor.device.device_type != kDLCUDA) return false;
  const int last = tensor.ndim - 1;
  if (tensor.shape[last] * element_bytes(tensor) % kVectorBytes != 0) return false;
  if (!is_aligned(tensor, kVectorBytes)) return true;
  for (int axis = 0; axis < last; ++axis) {
    const int64_t pitch = tensor.strides[axis] * element_bytes(tensor);
    if (tensor.shape[axis] > 1 && (pitch == 0 || pitch % kVectorBytes != 0)) return true;
  }
  return false;
}

bool is_current(DLDevice device) {
  PyObject* const current = framework().current_device;
  return current != nullptr && device.device_type == kDLCUDA &&
         to_integer("device", own(PyObject_CallNoArgs(current)).get()) == device.device_id;
}

}  // namespace

int64_t element_count(const DLTensor& tensor) {
  return std::accumulate(tensor.shape, tensor.shape + tensor.ndim, int64_t{1}, std::multiplies());
}

Tensor::Tensor(const char* name, PyObject* object, Form form) : name_(name), object_(object) {
  if (!present()) return;
  const DLTensor given = borrow(object);
  given_shape_ = {given.shape, static_cast<size_t>(given.ndim)};
  fits_ = adopt(given, form);
  if (fits_ || form == Form::output_rows) return;
  copy_ = own(PyObject_CallFunctionObjArgs(framework().dense_copy, object, nullptr));
  fits_ = adopt(borrow(copy_.get()), form);
}

const DLTensor& Tensor::required() const {
  if (!present()) raise_type(name_, "a tensor", Py_None);
  return view_;
}

Object Tensor::new_rows(int64_t width) const {
  static PyObject* const new_empty = PyUnicode_InternFromString("new_empty");
  static PyObject* const dtype = PyUnicode_InternFromString("dtype");
  const Py_ssize_t rank = std::ssize(given_shape_);
  const auto size = [&](Py_ssize_t axis) { return axis + 1 == rank ? width : given_shape_[axis]; };
  const Object shape = own(PyTuple_New(rank));
  for (Py_ssize_t axis = 0; axis < rank; ++axis) {
    PyTuple_SetItem(shape.get(), axis, own(PyLong_FromLongLong(size(axis))).release());
  }
  const Framework& torch = framework();
  const bool on_cpu = view_.device.device_type == kDLCPU;
  if (!on_cpu && !is_current(view_.device)) {
    // PyTorch parses sizes faster as separate arguments than as one tuple.
    return own(PyObject_CallObject(own(PyObject_GetAttr(object_, new_empty)).get(), shape.get()));
  }
  const Object strides = own(PyTuple_New(rank));
  uint64_t stride = 1;  // may wrap, for a size that PyTorch then refuses
  for (Py_ssize_t axis = rank - 1; axis >= 0; --axis) {
    PyTuple_SetItem(strides.get(), axis, own(PyLong_FromUnsignedLongLong(stride)).release());
    stride *= static_cast<uint64_t>(std::max<int64_t>(size(axis), 1));
  }
  return own(PyObject_CallFunctionObjArgs(on_cpu ? torch.empty_strided_cpu : torch.empty_strided_cuda,
                                          shape.get(), strides.get(),
                                          own(PyObject_GetAttr(object_, dtype)).get(), nullptr));
}

DLTensor Tensor::borrow(PyObject* object) const {
  if (PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(framework().tensor_type)) == 0) {
    raise_type(name_, "a tensor", object);
  }
  DLTensor tensor{.device = {kDLCPU, 0}};
  // A subclass without storage of its own gives a null pointer, and no error.
  if (framework().exchange->dltensor_from_py_object_no_sync(object, &tensor) != 0 ||
      (tensor.data == nullptr && element_count(tensor) != 0)) {
    raise(PyExc_TypeError,
          std::string(name_) + " must be a dense tensor with data on the CPU or a CUDA device");
  }
  return tensor;
}

void Tensor::replace(const DLTensor& other) {
  if (other.ndim > kMaxRank) {
    raise(PyExc_ValueError, std::string(name_) + " has too many dimensions: " + std::to_string(other.ndim));
  }
  view_ = other;
  std::copy_n(other.shape, other.ndim, view_.shape = shape_.data());
  std::copy_n(other.strides, other.ndim, view_.strides = strides_.data());
}

bool Tensor::adopt(const DLTensor& tensor, Form form) {
  const bool as_rows = form == Form::rows || form == Form::output_rows;
  if (as_rows) {
    if (!adopt_rows(tensor)) return false;
  } else {
    replace(tensor);
  }
  // Weights that are mapped from a safetensors file may start at any byte.
  if (!is_aligned(view_, element_bytes(view_))) return false;
  if (form == Form::any || view_.ndim == 0) return true;
  // NVFP4's scales are read in pairs.
  if (form == Form::contiguous && !is_aligned(view_, 2)) return false;

  const int last = view_.ndim - 1;
  if (element_count(view_) == 0) {
    std::exclusive_scan(shape_.rend() - view_.ndim, shape_.rend(), strides_.rend() - view_.ndim, int64_t{1},
                        [](int64_t stride, int64_t size) { return stride * std::max<int64_t>(size, 1); });
    return true;
  }
  if (shape_[last] == 1) strides_[last] = 1;
  if (form == Form::contiguous) return is_contiguous(view_);
  if (strides_[last] != 1 || (as_rows && strides_[0] < shape_[1])) return false;
  return form == Form::output_rows || !gains_from_copy(view_);
}

bool Tensor::adopt_rows(const DLTensor& tensor) {
  if (tensor.ndim == 0) raise(PyExc_ValueError, std::string(name_) + " must have at least one dimension");
  const int last = tensor.ndim - 1;
  int64_t rows = 1;
  int64_t row_stride = tensor.shape[last];
  bool even = true;
  for (int axis = last - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (rows == 1) row_stride = tensor.strides[axis];
    even = even && tensor.strides[axis] == rows * row_stride;
    rows *= tensor.shape[axis];
  }
  shape_ = {rows, tensor.shape[last]};
  strides_ = {row_stride, tensor.strides[last]};
  view_ = tensor;
  view_.ndim = 2;
  view_.shape = shape_.data();
  view_.strides = strides_.data();
  return even || element_count(view_) == 0;
}

void Tensor::put_heads_first(int rank, bool packed) {
  if (!present()) return;
  if (const int expected = packed ? rank - 1 : rank; view_.ndim != expected) {
    raise(PyExc_ValueError, std::string(name_) + " has " + std::to_string(view_.ndim) +
                                " dimensions; expected " + std::to_string(expected));
  }
  for (auto* values : {&shape_, &strides_}) {
    if (packed) *values = {1, (*values)[0], (*values)[1], (*values)[2]};
    std::swap((*values)[1], (*values)[2]);
  }
  view_.ndim = rank;
}

void Tensor::reinterpret(DLDataType dtype) {
  const bool integer = view_.dtype.code == kDLInt || view_.dtype.code == kDLUInt;
  if (integer && view_.dtype.bits == dtype.bits) view_.dtype = dtype;
}

std::span<const char> Tensor::extent() const {
  if (!present() || element_count(view_) == 0) return {};
  int64_t elements = 1;
  for (int axis = 0; axis < view_.ndim; ++axis) elements += (shape_[axis] - 1) * strides_[axis];
  return {static_cast<const char*>(view_.data) + view_.byte_offset,
          static_cast<size_t>(elements * element_bytes(view_))};
}

bool Tensor::overlaps(const Tensor& other) const {
  if (view_.device.device_type != other.view_.device.device_type) return false;
  const auto mine = extent();
  const auto theirs = other.extent();
  return std::less()(mine.data(), theirs.data() + theirs.size()) &&
         std::less()(theirs.data(), mine.data() + mine.size());
}

bool Tensor::same_view(const Tensor& other) const {
  return extent().data() == other.extent().data() && shape_ == other.shape_ && strides_ == other.strides_;
}

}  // namespace nb::python
