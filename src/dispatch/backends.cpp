#include "dispatch/backends.hpp"

#include <array>

#include "core/error.hpp"
#include "core/names.hpp"

namespace nb {

std::span<const Backend* const> all_backends() {
  static const std::array backends{&cuda_backend(), &cudnn_backend(), &cublaslt_backend(), &vulkan_backend(),
                                   &cpu_backend()};
  return backends;
}

const Backend& find_backend(std::string_view name) {
  for (const Backend* backend : all_backends()) {
    if (backend->name == name) return *backend;
  }
  std::string choices;
  for (const Backend* backend : all_backends()) append_item(choices, backend->name);
  fail(NB_INVALID_VALUE, "backend is {}; expected one of {}", in_quotes(name), choices);
}

const Backend& own_backend(DeviceKind kind) {
  if (kind == DeviceKind::cpu) return cpu_backend();
  return kind == DeviceKind::cuda ? cuda_backend() : vulkan_backend();
}

const Device& find_device(const Backend& backend, int index) {
  const auto devices = backend.runtime ? backend.runtime->devices() : std::span<const Device>();
  for (const Device& device : devices) {
    if (device.index == index) return device;
  }
  const Availability state = backend.availability();
  if (!state.usable) fail(NB_UNSUPPORTED, "the {} back end is unavailable: {}", backend.name, state.detail);
  fail(NB_INVALID_VALUE, "the {} back end has no device {}; it found {} ({})", backend.name, index,
       devices.size(), state.detail);
}

const Packer* find_packer(Layout layout) {
  if (layout == Layout::plain) return nullptr;
  for (const Backend* backend : all_backends()) {
    if (backend->packer && backend->packer->layout == layout) return backend->packer;
  }
  fail(NB_UNSUPPORTED, "no back end of this build reads the {} layout", name(layout));
}

}  // namespace nb
