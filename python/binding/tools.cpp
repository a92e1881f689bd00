// The tools behind the `narrowbit` program.
#include <narrowbit/tools.h>

#include "call.hpp"
#include "functions.hpp"

namespace nb::python {
namespace {

// Lets Ctrl-C stop a tool. The exception that it raises stays set on the calling thread.
int stop_on_signal(const char* /*event*/, void* /*user*/) {
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool stop = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return stop ? 1 : 0;
}

}  // namespace

Object run_tool(Arguments& arguments) {
  const char* tool = arguments.text("tool");
  const char* request = arguments.text("request");
  const char* result = nullptr;
  const nb_status status =
      without_gil([&] { return nb_run_tool(tool, request, stop_on_signal, nullptr, &result); });
  if (PyErr_Occurred() != nullptr) throw Raised{};
  check(status);
  return own(PyUnicode_FromString(result));
}

}  // namespace nb::python
