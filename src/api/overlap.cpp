#include "api/overlap.hpp"

#include "core/error.hpp"

namespace nb::api {
namespace {

uint64_t address(const TensorView& view) {
  return reinterpret_cast<uintptr_t>(view.memory.handle) + view.memory.offset;
}

// Each axis must step past everything that the axes of smaller stride cover.
bool overlaps_itself(const TensorView& view) {
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.sizes[axis] == 1) continue;
    int64_t covered = 0;
    for (int inner = 0; inner < view.rank; ++inner) {
      if (inner != axis && view.strides[inner] <= view.strides[axis])
        covered += (view.sizes[inner] - 1) * view.strides[inner];
    }
    if (view.strides[axis] <= covered) return true;
  }
  return false;
}

// The bytes that a view covers when addresses are taken modulo `period`.
int64_t width_modulo(const TensorView& view, int64_t period) {
  int64_t width = size_of(view.dtype);
  for (int axis = 0; axis < view.rank; ++axis) width += (view.sizes[axis] - 1) * (view.pitch(axis) % period);
  return width;
}

// Whether two views with meeting ranges take turns, as column slices of one matrix do.
bool interleaved(const TensorView& a, const TensorView& b) {
  const auto distance = static_cast<int64_t>(address(b) - address(a));
  for (const TensorView* view : {&a, &b}) {
    for (int axis = 0; axis < view->rank; ++axis) {
      const int64_t period = view->pitch(axis);
      if (period == 0) continue;
      const int64_t start = (distance % period + period) % period;
      if (width_modulo(a, period) <= start && start + width_modulo(b, period) <= period) return true;
    }
  }
  return false;
}

}  // namespace

void MemoryCheck::add_output(std::string_view name, const TensorView& view) {
  const int64_t bytes = view.extent_bytes();
  if (bytes == 0) return;
  if (overlaps_itself(view)) {
    fail(NB_INVALID_VALUE, "{}: {} has shape {} and strides {}; expected elements that do not overlap", op_,
         name, list_text(view.shape()), list_text(std::span(view.strides).first(view.rank)));
  }
  outputs_.at(count_++) = {name, &view, bytes};
}

void MemoryCheck::check(std::string_view name, const TensorView& view, Access access) const {
  const int64_t bytes = view.extent_bytes();
  if (bytes == 0) return;
  if (!view.memory.handle) fail(NB_INVALID_VALUE, "{}: {} has a NULL data pointer", op_, name);
  for (const Output& output : std::span(outputs_).first(count_)) {
    const TensorView& written = *output.view;
    if (&written == &view) continue;
    if (address(view) + bytes <= address(written) || address(written) + output.bytes <= address(view))
      continue;
    const bool in_buffers = descriptors_.in_vulkan_buffer(view) || descriptors_.in_vulkan_buffer(written);
    if (in_buffers && view.memory.handle != written.memory.handle) continue;
    const bool same =
        address(view) == address(written) && view.sizes == written.sizes && view.strides == written.strides;
    if ((same && access == Access::read_or_output) || interleaved(view, written)) continue;
    fail(NB_INVALID_VALUE, "{}: {} overlaps {}; expected separate memory", op_, output.name, name);
  }
}

}  // namespace nb::api
