// The path that every operation takes: validate, select, plan, launch.
#pragma once

#include "api/descriptors.hpp"
#include "core/backend.hpp"

namespace nb::api {

// Where a call runs.
struct Target {
  const Backend* named;    // null if the caller left the choice to us
  const Backend* backend;  // the named one, or our own for the device
  const Device* device;
};

Target find_target(std::string_view op, const Descriptors& descriptors, const nb_context& context);

// Runs the call or, if `query` is not null, only writes the size of its workspace there.
template <class Op>
void call(typename Op::Args& args, Descriptors& descriptors, const nb_context& context, size_t* query);

}  // namespace nb::api
