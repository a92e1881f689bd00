#include "resident.hpp"

#include <narrowbit/vulkan.h>

#include <algorithm>
#include <random>
#include <unordered_map>

#include "call.hpp"
#include "functions.hpp"
#include "tensor.hpp"

namespace nb::python {
namespace {

constexpr const char* kCapsuleName = "narrowbit.resident";
constexpr int kBestDevice = 0;

struct Resident {
  Resident() = default;
  Resident(const Resident&) = delete;
  Resident& operator=(const Resident&) = delete;
  ~Resident() { nb_vulkan_buffer_destroy(buffer); }

  int64_t ticket = 0;
  nb_vulkan_buffer buffer = nullptr;
  DLDataType dtype{};
  std::array<int64_t, 2> shape{};
  std::array<int64_t, 2> strides{};
};

// Guarded by the GIL.
std::unordered_map<int64_t, Resident*>& residents() {
  static std::unordered_map<int64_t, Resident*> by_ticket;
  return by_ticket;
}

// Starts at random, so that a ticket saved by another process names nothing here.
int64_t next_ticket() {
  static int64_t ticket = int64_t{std::random_device()()} << 30;
  return ++ticket;
}

size_t byte_count(const DLTensor& tensor) { return element_count(tensor) * (tensor.dtype.bits / 8); }

const DLTensor& host_matrix(const Tensor& tensor) {
  const DLTensor& matrix = tensor.required();
  if (matrix.device.device_type != kDLCPU || matrix.ndim != 2) {
    raise(PyExc_ValueError, "Vulkan transfers take matrices on the CPU");
  }
  return matrix;
}

void release(PyObject* capsule) {
  const std::unique_ptr<Resident> resident(
      static_cast<Resident*>(PyCapsule_GetPointer(capsule, kCapsuleName)));
  residents().erase(resident->ticket);
}

}  // namespace

DLTensor resident_tensor(const DLTensor& ticket) {
  const bool readable =
      ticket.device.device_type == kDLCPU && ticket.dtype.bits == 64 && element_count(ticket) > 0;
  const auto found =
      readable ? residents().find(*static_cast<const int64_t*>(ticket.data)) : residents().end();
  if (found == residents().end()) {
    raise(PyExc_ValueError,
          "weight was packed for vulkan, but has been moved, freed or made in another process");
  }
  Resident& resident = *found->second;
  return {.data = resident.buffer,
          .device = {kDLVulkan, kBestDevice},
          .ndim = 2,
          .dtype = resident.dtype,
          .shape = resident.shape.data(),
          .strides = resident.strides.data()};
}

Object upload(Arguments& arguments) {
  const Tensor tensor("weight", arguments.object(), Tensor::Form::contiguous);
  const DLTensor& source = host_matrix(tensor);
  const size_t bytes = byte_count(source);

  auto resident = std::make_unique<Resident>();
  resident->ticket = next_ticket();
  resident->dtype = source.dtype;
  resident->shape = {source.shape[0], source.shape[1]};
  resident->strides = {source.shape[1], 1};
  check(nb_vulkan_buffer_create(kBestDevice, std::max<size_t>(bytes, 1), &resident->buffer));
  if (bytes != 0)
    check(without_gil([&] { return nb_vulkan_upload(resident->buffer, 0, source.data, bytes); }));

  const Object capsule = own(PyCapsule_New(resident.get(), kCapsuleName, release));
  Resident* kept = resident.release();
  residents()[kept->ticket] = kept;
  return own(Py_BuildValue("OL", capsule.get(), static_cast<long long>(kept->ticket)));
}

Object download(Arguments& arguments) {
  const Tensor ticket("weight", arguments.object(), Tensor::Form::any);
  const Tensor out("out", arguments.object(), Tensor::Form::any);
  const DLTensor source = resident_tensor(ticket.required());
  const DLTensor& target = host_matrix(out);
  const size_t bytes = byte_count(source);
  if (bytes != byte_count(target)) raise(PyExc_ValueError, "weight's buffer does not have its format's size");
  if (bytes != 0)
    check(nb_vulkan_download(target.data, static_cast<nb_vulkan_buffer>(source.data), 0, bytes));
  return none();
}

}  // namespace nb::python
