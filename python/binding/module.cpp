// The table of the extension module's functions.
#include <narrowbit/narrowbit.h>

#include <exception>

#include "functions.hpp"

namespace nb::python {
namespace {

template <Object (*Function)(Arguments&)>
PyObject* guarded(PyObject* /*module*/, PyObject* const* values, Py_ssize_t count) noexcept {
  try {
    Arguments arguments(values, count);
    return Function(arguments).release();
  } catch (const Raised&) {
    return nullptr;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

template <Object (*Function)(Arguments&)>
PyMethodDef entry(const char* name) noexcept {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(guarded<Function>)),
          METH_FASTCALL};
}

Object version(Arguments& /*arguments*/) { return own(PyUnicode_FromString(nb_version())); }

PyMethodDef functions[] = {
    entry<version>("version"),
    entry<attach>("attach"),
    entry<attach_cuda>("attach_cuda"),
    entry<set_observer>("set_observer"),
    entry<is_direct>("is_direct"),
    entry<storage>("storage"),
    entry<extra_part>("extra_part"),
    entry<validate>("validate"),
    entry<repack>("repack"),
    entry<dequantize>("dequantize"),
    entry<quantize>("quantize"),
    entry<transform>("transform"),
    entry<linear>("linear"),
    entry<plain_linear>("plain_linear"),
    entry<experts>("experts"),
    entry<run_tool>("run_tool"),
    entry<default_layer>("default_layer"),
    entry<default_hadamard>("default_hadamard"),
    entry<check_linear>("check_linear"),
    entry<attention>("attention"),
    entry<attention_of_texts>("attention_of_texts"),
    entry<append>("append"),
    entry<rotate>("rotate"),
    entry<merge>("merge"),
    entry<upload>("upload"),
    entry<download>("download"),
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "narrowbit._C", "narrowbit's C interface.", -1, functions};

}  // namespace
}  // namespace nb::python

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python derives this name from the module's.
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&nb::python::definition); }
