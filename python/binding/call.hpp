// One call of the C interface, on PyTorch's stream, threads and allocator.
#pragma once

#include <narrowbit/narrowbit.h>

#include <optional>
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
  PyObject* empty_strided_cuda = nullptr;  // on the current device; null where PyTorch has no CUDA
  PyObject* current_device = nullptr;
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

// The workspace that the last call like this one needed on this thread, which is only a guess. Null if
// such calls are not remembered.
std::optional<size_t>* remembered_workspace(const nb_linear_args& args);
std::optional<size_t>* remembered_workspace(const nb_attention_args& args);
std::optional<size_t>* remembered_workspace(const auto& /*args*/) { return nullptr; }

class Call {
 public:
  Call(const char* operation, const char* backend, DLDevice device);

  template <class Args>
  void run(nb_status (*measure)(const Args*, const nb_context*, size_t*),
           nb_status (*launch)(const Args*, const nb_context*), const Args& args) {
    const auto attempt = [&] { return without_gil([&] { return launch(&args, &context_); }); };
    // Asking for the workspace costs the host nearly as much as a launch. A refused call writes nothing.
    std::optional<size_t>* const known = device_.device_type == kDLCPU ? nullptr : remembered_workspace(args);
    const bool has_guess = known != nullptr && known->has_value();
    if (has_guess) allocate(**known);
    nb_status status = has_guess || lend_small_workspace() ? attempt() : NB_INVALID_VALUE;
    if (status == NB_INVALID_VALUE) {
      size_t bytes = 0;
      check(measure(&args, &context_, &bytes));
      if (known != nullptr) *known = bytes;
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
