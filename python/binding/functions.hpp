// The module's functions. narrowbit/_C.pyi gives their arguments.
#pragma once

#include "python.hpp"

namespace nb::python {

Object attach(Arguments& arguments);
Object attach_cuda(Arguments& arguments);
Object set_observer(Arguments& arguments);
Object is_direct(Arguments& arguments);

Object storage(Arguments& arguments);
Object extra_part(Arguments& arguments);
Object validate(Arguments& arguments);
Object repack(Arguments& arguments);
Object dequantize(Arguments& arguments);
Object quantize(Arguments& arguments);
Object transform(Arguments& arguments);
Object linear(Arguments& arguments);
Object plain_linear(Arguments& arguments);
Object experts(Arguments& arguments);
Object default_layer(Arguments& arguments);
Object default_hadamard(Arguments& arguments);
Object check_linear(Arguments& arguments);

Object attention(Arguments& arguments);
Object attention_of_texts(Arguments& arguments);
Object append(Arguments& arguments);
Object rotate(Arguments& arguments);
Object merge(Arguments& arguments);

Object upload(Arguments& arguments);
Object download(Arguments& arguments);

Object run_tool(Arguments& arguments);

}  // namespace nb::python
