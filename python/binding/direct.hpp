// Which calls may skip PyTorch's dispatcher.
#pragma once

#include "python.hpp"

namespace nb::python {

// No tracer, dispatch mode or transform is active. The package itself asks about Dynamo, which cannot
// trace this module.
bool is_eager();

// None, or a tensor whose memory holds its values and that needs no gradient.
bool is_ordinary(PyObject* tensor);

}  // namespace nb::python
