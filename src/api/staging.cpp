#include "api/staging.hpp"

#include <cstring>

namespace nb::api {
namespace {

void copy_from_axis(int axis, const TensorView& to, std::byte* target, const TensorView& from,
                    const std::byte* source) {
  if (axis == to.rank) {
    std::memcpy(target, source, size_of(to.dtype));
  } else if (axis == to.rank - 1 && to.strides[axis] == 1 && from.strides[axis] == 1) {
    std::memcpy(target, source, to.sizes[axis] * size_of(to.dtype));
  } else {
    for (int64_t index = 0; index < to.sizes[axis]; ++index) {
      copy_from_axis(axis + 1, to, target + index * to.pitch(axis), from, source + index * from.pitch(axis));
    }
  }
}

TensorView dense_like(TensorView view, void* data) {
  view.memory = {data};
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (view.sizes[axis] > 1) view.strides[axis] = stride;
    stride *= view.sizes[axis];
  }
  return view;
}

size_t dense_bytes(const TensorView& view) { return view.elements() * size_of(view.dtype); }

}  // namespace

void copy_elements(const TensorView& to, const TensorView& from) {
  if (to.elements() > 0) copy_from_axis(0, to, to.data(), from, from.data());
}

void Staging::add(TensorView& view, Access access) {
  TensorView host = view;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.strides[axis] == 0) host.sizes[axis] = 1;
  }
  view.memory = {};
  view.strides = dense_like(host, nullptr).strides;
  copies_.push_back({host, &view, access});
}

void Staging::upload(Runtime& runtime, const Device& device) {
  for (auto& [host, staged, access, buffer] : copies_) {
    const size_t bytes = dense_bytes(host);
    buffer = runtime.allocate(device, static_cast<int64_t>(bytes));
    staged->memory = {buffer.get()};
    if (access == Access::write) continue;
    std::vector<std::byte> gathered(host.contiguous() ? 0 : bytes);
    if (!gathered.empty()) copy_elements(dense_like(host, gathered.data()), host);
    runtime.upload(device, staged->memory, {gathered.empty() ? host.data() : gathered.data(), bytes});
  }
}

void Staging::download(Runtime& runtime, const Device& device) const {
  for (const auto& [host, staged, access, buffer] : copies_) {
    if (access != Access::write) continue;
    const size_t bytes = dense_bytes(host);
    std::vector<std::byte> gathered(host.contiguous() ? 0 : bytes);
    runtime.download(device, {gathered.empty() ? host.data() : gathered.data(), bytes}, staged->memory);
    if (!gathered.empty()) copy_elements(host, dense_like(host, gathered.data()));
  }
}

}  // namespace nb::api
