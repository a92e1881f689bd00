#include "direct.hpp"

#include <algorithm>

#include "call.hpp"
#include "functions.hpp"

namespace nb::python {
namespace {

bool is_true(PyObject* new_reference) {
  const int truth = PyObject_IsTrue(own(new_reference).get());
  if (truth < 0) throw Raised{};
  return truth != 0;
}

bool holds(PyObject* predicate) { return is_true(PyObject_CallNoArgs(predicate)); }

}  // namespace

bool is_eager() { return std::ranges::none_of(framework().interceptors, holds); }

bool is_ordinary(PyObject* tensor) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  static PyObject* const is_meta = PyUnicode_InternFromString("is_meta");
  static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
  if (tensor == Py_None) return true;
  const Framework& torch = framework();
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  return (type == torch.tensor_type || type == torch.parameter_type) &&
         !is_true(PyObject_CallMethodObjArgs(tensor, is_neg, nullptr)) &&
         !is_true(PyObject_GetAttr(tensor, is_meta)) &&
         !(is_true(PyObject_GetAttr(tensor, requires_grad)) && holds(torch.is_grad_enabled));
}

Object is_direct(Arguments& arguments) {
  bool direct = is_eager();
  while (direct && !arguments.empty()) direct = is_ordinary(arguments.object());
  return boolean(direct);
}

}  // namespace nb::python
