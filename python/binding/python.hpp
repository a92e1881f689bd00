// Python's stable ABI with C++ ownership and errors.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace nb::python {

// Unwinds to the interpreter, with a Python exception already set.
struct Raised {};

[[noreturn]] inline void raise(PyObject* type, const std::string& message) {
  PyErr_SetString(type, message.c_str());
  throw Raised{};
}

[[noreturn]] inline void raise_type(const char* argument, const char* expected, PyObject* value) {
  PyErr_Format(PyExc_TypeError, "%s must be %s, not %R", argument, expected, Py_TYPE(value));
  throw Raised{};
}

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

// Takes the result of a call that returns a new reference.
inline Object own(PyObject* result) {
  if (result == nullptr) throw Raised{};
  return Object(result);
}

inline Object none() { return Object(Py_NewRef(Py_None)); }
inline Object boolean(bool value) { return Object(PyBool_FromLong(value ? 1 : 0)); }

// Null for None. The text lives as long as `value`.
inline const char* to_text(const char* argument, PyObject* value) {
  if (value == Py_None) return nullptr;
  if (!PyUnicode_Check(value)) raise_type(argument, "a string", value);
  Py_ssize_t length = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value, &length);
  if (text == nullptr) throw Raised{};
  if (std::char_traits<char>::length(text) != static_cast<size_t>(length)) {
    raise(PyExc_ValueError, std::string(argument) + " holds a null character");
  }
  return text;
}

inline int64_t to_integer(const char* argument, PyObject* value) {
  if (PyIndex_Check(value) == 0) raise_type(argument, "an integer", value);
  const int64_t integer = PyLong_AsLongLong(value);
  if (integer == -1 && PyErr_Occurred() != nullptr) {
    raise(PyExc_ValueError, std::string(argument) + " does not fit in 64 bits");
  }
  return integer;
}

inline std::optional<float> to_float(const char* argument, PyObject* value) {
  if (value == Py_None) return std::nullopt;
  const double number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    raise_type(argument, "a number", value);
  }
  return static_cast<float>(number);
}

inline bool to_flag(const char* argument, PyObject* value) {
  if (!PyBool_Check(value)) raise_type(argument, "a bool", value);
  return value == Py_True;
}

// A function's positional arguments, taken in order.
class Arguments {
 public:
  Arguments(PyObject* const* values, Py_ssize_t count) : next_(values), end_(values + count) {}

  bool empty() const { return next_ == end_; }
  PyObject* object() {
    if (next_ == end_) raise(PyExc_TypeError, "too few arguments");
    return *next_++;
  }
  const char* text(const char* name) { return to_text(name, object()); }
  int64_t integer(const char* name) { return to_integer(name, object()); }
  std::optional<float> number(const char* name) { return to_float(name, object()); }
  bool flag(const char* name) { return to_flag(name, object()); }

 private:
  PyObject* const* next_;
  PyObject* const* end_;
};

// Runs `function` while other Python threads run. It must not throw.
template <class Function>
auto without_gil(Function function) {
  PyThreadState* state = PyEval_SaveThread();
  auto result = function();
  PyEval_RestoreThread(state);
  return result;
}

}  // namespace nb::python
