#include "core/tensor.hpp"

#include <algorithm>

namespace nb {

TensorView TensorView::dense(Memory memory, DType dtype, std::initializer_list<int64_t> sizes) {
  TensorView view{.memory = memory, .dtype = dtype, .rank = static_cast<int>(sizes.size())};
  std::copy(sizes.begin(), sizes.end(), view.sizes.begin());
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.sizes[axis];
  }
  return view;
}

int64_t TensorView::elements() const {
  int64_t count = 1;
  for (const int64_t size : shape()) count *= size;
  return count;
}

bool TensorView::contiguous() const {
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (sizes[axis] > 1 && strides[axis] != stride) return elements() == 0;
    stride *= sizes[axis];
  }
  return true;
}

int64_t TensorView::extent_bytes() const {
  int64_t last = 0;
  for (int axis = 0; axis < rank; ++axis) {
    if (sizes[axis] == 0) return 0;
    last += (sizes[axis] - 1) * strides[axis];
  }
  return (last + 1) * size_of(dtype);
}

int TensorView::alignment() const {
  uint64_t bits = 16 | (reinterpret_cast<uintptr_t>(memory.handle) + memory.offset);
  for (int axis = 0; axis + 1 < rank; ++axis) {
    if (sizes[axis] > 1) bits |= pitch(axis);
  }
  return static_cast<int>(bits & -bits);
}

}  // namespace nb
