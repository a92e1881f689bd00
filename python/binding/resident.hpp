// Tensors that stay on the Vulkan device. PyTorch has no such device, so each is named by a ticket:
// a one-element int64 tensor, which graphs and modules can carry. A capsule owns the buffer.
#pragma once

#include <dlpack/dlpack.h>

namespace nb::python {

// Raises if the ticket's capsule is gone.
DLTensor resident_tensor(const DLTensor& ticket);

}  // namespace nb::python
