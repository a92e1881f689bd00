#include "call.hpp"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "functions.hpp"
#include "tensor.hpp"

namespace nb::python {
namespace {

constexpr size_t kWorkspaceAlignment = 256;

struct alignas(kWorkspaceAlignment) SmallWorkspace {
  std::array<std::byte, size_t{1} << 20> bytes;
};

Framework lent;
PyObject* observer = nullptr;

// The library warns while the GIL is released, so warnings wait here for the call's end.
thread_local std::vector<std::string> pending_warnings;

// The slot for calls with these sizes and names. Another kind of call may take it over.
std::optional<size_t>* remembered(std::initializer_list<int64_t> sizes,
                                  std::initializer_list<const char*> names) {
  constexpr size_t kSlots = 256;
  struct Slot {
    size_t key = 0;
    std::optional<size_t> bytes;
  };
  thread_local std::array<Slot, kSlots> slots;

  size_t key = 0;
  const auto mix = [&](size_t value) { key = (key ^ (key >> 29) ^ value) * 0x9e3779b97f4a7c15; };
  for (const int64_t size : sizes) mix(size);
  for (const char* name : names) mix(name == nullptr ? 0 : std::hash<std::string_view>()(name));
  Slot& slot = slots.at((key >> 32) % kSlots);
  if (slot.key != key) slot = {key, {}};
  return &slot.bytes;
}

PyObject* exception_for(nb_status status) {
  switch (status) {
    case NB_INVALID_VALUE:
      return PyExc_ValueError;
    case NB_INVALID_TYPE:
      return PyExc_TypeError;
    case NB_UNSUPPORTED:
      return lent.unsupported_error;
    case NB_OUT_OF_MEMORY:
      return lent.out_of_memory_error;
    default:
      return PyExc_RuntimeError;
  }
}

}  // namespace

const Framework& framework() { return lent; }

Object attach(Arguments& arguments) {
  for (PyObject** slot :
       {&lent.tensor_type, &lent.parameter_type, &lent.is_grad_enabled, &lent.dense_copy,
        &lent.empty_strided_cpu, &lent.thread_count, &lent.unsupported_error, &lent.out_of_memory_error}) {
    *slot = Py_NewRef(arguments.object());
  }
  while (!arguments.empty()) lent.interceptors.push_back(Py_NewRef(arguments.object()));
  const Object capsule = own(PyObject_GetAttrString(lent.tensor_type, "__dlpack_c_exchange_api__"));
  lent.exchange = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
  if (lent.exchange == nullptr) throw Raised{};
  if (lent.exchange->header.version.major != DLPACK_MAJOR_VERSION) {
    raise(PyExc_ImportError, "this PyTorch uses another major version of DLPack than narrowbit");
  }
  nb_set_warning_handler([](const char* message, void*) { pending_warnings.emplace_back(message); }, nullptr);
  return none();
}

Object attach_cuda(Arguments& arguments) {
  lent.current_device = Py_NewRef(arguments.object());
  lent.empty_strided_cuda = Py_NewRef(arguments.object());
  return none();
}

Object set_observer(Arguments& arguments) {
  PyObject* function = arguments.object();
  const Object previous(std::exchange(observer, function == Py_None ? nullptr : Py_NewRef(function)));
  return none();
}

void check(nb_status status) {
  if (status == NB_OK && pending_warnings.empty()) return;
  const std::string error = status == NB_OK ? "" : nb_error_message();
  for (const std::string& warning : std::exchange(pending_warnings, {})) {
    if (PyErr_WarnEx(PyExc_UserWarning, warning.c_str(), 1) != 0) throw Raised{};
  }
  if (status != NB_OK) raise(exception_for(status), error);
}

nb_context make_context(const char* backend, DLDevice device) {
  auto context = sized<nb_context>();
  context.backend = backend;
  if (device.device_type == kDLCPU) {
    context.threads = to_integer("threads", own(PyObject_CallNoArgs(lent.thread_count)).get());
  } else if (lent.exchange->current_work_stream(device.device_type, device.device_id, &context.stream) != 0) {
    throw Raised{};
  }
  return context;
}

std::optional<size_t>* remembered_workspace(const nb_linear_args& args) {
  return remembered(
      {args.input->data->shape[0], args.weight->rows, args.weight->columns, args.up == nullptr ? 0 : 1},
      {args.input->format, args.input_format, args.weight->format});
}

std::optional<size_t>* remembered_workspace(const nb_attention_args& args) {
  if (args.query == nullptr || args.key == nullptr) return nullptr;
  return remembered({element_count(*args.query), element_count(*args.key), args.mask == nullptr ? 0 : 1},
                    {args.recipe});
}

Call::Call(const char* operation, const char* backend, DLDevice device)
    : operation_(operation), device_(device), context_(make_context(backend, device)) {
  if (observer != nullptr) context_.info = &info_;
}

bool Call::lend_small_workspace() {
  if (device_.device_type != kDLCPU) return false;
  thread_local const auto small = std::make_unique_for_overwrite<SmallWorkspace>();
  context_.workspace = small.get();
  context_.workspace_bytes = sizeof(SmallWorkspace);
  return true;
}

void Call::allocate(size_t workspace_bytes) {
  if (workspace_bytes == 0) return;

  size_t space = workspace_bytes + kWorkspaceAlignment;
  auto length = static_cast<int64_t>(space);
  DLTensor prototype{.device = device_, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &length};
  DLManagedTensorVersioned* allocated = nullptr;
  const auto fail = [](void*, const char*, const char* message) {
    PyErr_SetString(lent.out_of_memory_error, message);
  };
  if (lent.exchange->managed_tensor_allocator(&prototype, &allocated, nullptr, fail) != 0) throw Raised{};
  workspace_.reset(allocated);

  void* start = static_cast<char*>(allocated->dl_tensor.data) + allocated->dl_tensor.byte_offset;
  context_.workspace = std::align(kWorkspaceAlignment, workspace_bytes, start, space);
  context_.workspace_bytes = workspace_bytes;
}

void Call::report() const {
  // A call with nothing to write runs no kernel.
  if (observer == nullptr || info_.kernel == nullptr || info_.kernel == std::string_view("none")) return;
  const Object function(Py_NewRef(observer));
  own(PyObject_CallFunction(function.get(), "ssssssi", operation_, info_.backend, info_.kernel, info_.config,
                            info_.source, info_.problem, std::max(device_.device_id, 0)));
}

}  // namespace nb::python
