// The list of back ends.
#pragma once

#include <span>
#include <string_view>

#include "core/backend.hpp"

namespace nb {

// Those left out of the build too. Listing them loads no library.
std::span<const Backend* const> all_backends();

// Throws on an unknown name.
const Backend& find_backend(std::string_view name);

// The back end with our own kernels for a kind of device.
const Backend& own_backend(DeviceKind kind);

// Throws, with the reason, if `backend` cannot be used or has no such device.
const Device& find_device(const Backend& backend, int index);

// Null for `plain`. Throws if the back end that owns the layout was left out of the build.
const Packer* find_packer(Layout layout);

}  // namespace nb
