// One call of the C interface, on PyTorch's stream, threads and allocator.
#pragma once

#include <narrowbit/narrowbit.h>

#include <vector>

#include "python.hpp"

namespace nb::python {

// What the package lends at import. The references are never released.
struct Framework {
  const DLPackExchangeAPI* exchange = nullptr;
  PyObject* tensor_type = nullptr;
  PyObject* parameter_type = nullptr;
  PyObject* is_grad_enabled = nullptr;
  PyObject* dense_copy = nullptr;
  PyObject* empty_strided_cpu = nullptr;
  PyObject* thread_count = nullptr;
  PyObject* unsupported_error = nullptr;
  PyObject* out_of_memory_error = nullptr;
  std::vector<PyObject*> interceptors;  // each says whether something wants to see every operator
};
const Framework& framework();

// Passes on the library's warnings, and raises the exception for a failure.
void check(nb_status status);

// A struct of the C interface with its defaults.
template <class Struct>
Struct sized() {
  return {.size = sizeof(Struct)};
}

nb_context make_context(const char* backend, DLDevice device);

class Call {
 public:
  Call(const char* operation, const char* backend, DLDevice device);

  template <class Args>
  void run(nb_status (*measure)(const Args*, const nb_context*, size_t*),
           nb_status (*launch)(const Args*, const nb_context*), const Args& args) {
    const auto attempt = [&] { return without_gil([&] { return launch(&args, &context_); }); };
    // On the CPU, asking for the workspace takes as long as a small call. A refused call writes nothing.
    nb_status status = lend_small_workspace() ? attempt() : NB_INVALID_VALUE;
    if (status == NB_INVALID_VALUE) {
      size_t bytes = 0;
      check(measure(&args, &context_, &bytes));
      allocate(bytes);
      status = attempt();
    }
    check(status);
    report();
  }

 private:
  struct Free {
    void operator()(DLManagedTensorVersioned* tensor) const { tensor->deleter(tensor); }
  };

  bool lend_small_workspace();
  void allocate(size_t workspace_bytes);
  void report() const;

  const char* operation_;
  DLDevice device_;
  nb_context context_;
  nb_call_info info_{};
  std::unique_ptr<DLManagedTensorVersioned, Free> workspace_;
};

}  // namespace nb::python
