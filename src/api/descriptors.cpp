#include "api/descriptors.hpp"

#include <algorithm>

#include "api/guard.hpp"
#include "core/error.hpp"
#include "core/names.hpp"
#include "core/turn.hpp"
#include "dispatch/backends.hpp"

namespace nb::api {
namespace {

constexpr int kMaxDimensions = 64;
constexpr int64_t kMaxSpan = int64_t{1} << 48;  // of elements and offsets, so that no product overflows

// In the order of DType.
constexpr DLDataType kTypes[] = {{kDLFloat, 32, 1},        {kDLFloat, 16, 1}, {kDLBfloat, 16, 1},
                                 {kDLFloat8_e4m3fn, 8, 1}, {kDLUInt, 8, 1},   {kDLInt, 8, 1},
                                 {kDLInt, 32, 1},          {kDLBool, 8, 1},   {kDLInt, 64, 1}};

std::string type_text(DLDataType type) {
  constexpr std::string_view kClasses[] = {"i", "u", "f", "handle", "bf", "complex", "bool"};
  if (type.code < std::size(kClasses) && type.lanes == 1) return text("{}{}", kClasses[type.code], type.bits);
  return text("(DLPack code {}, {} bits, {} lanes)", type.code, type.bits, type.lanes);
}

DType read_dtype(const Label& label, DLDataType type) {
  for (size_t index = 0; index < std::size(kTypes); ++index) {
    const DLDataType known = kTypes[index];
    if (type.code == known.code && type.bits == known.bits && type.lanes == 1)
      return static_cast<DType>(index);
  }
  fail(NB_INVALID_TYPE,
       "{} has type {}; the types in use are bf16, f16, f32, e4m3, u8, i8, i32, i64 and bool", label.str(),
       type_text(type));
}

DeviceKind read_kind(const Label& label, const DLDevice& device) {
  int32_t type = 0;  // copied, since a caller may pass a value that the enumeration lacks
  std::memcpy(&type, &device.device_type, sizeof type);
  if (type == kDLCPU || type == kDLCUDAHost) return DeviceKind::cpu;
  if (type == kDLCUDA || type == kDLCUDAManaged) return DeviceKind::cuda;
  if (type == kDLVulkan) return DeviceKind::vulkan;
  fail(NB_UNSUPPORTED, "{} is on DLPack device type {}; expected the CPU, CUDA or Vulkan", label.str(), type);
}

std::string device_text(DeviceKind kind, int index) {
  return kind == DeviceKind::cpu ? "cpu" : text("{}:{}", name(kind), index);
}

std::string geometry_text(const DLTensor& tensor) {
  const auto list = [&](const int64_t* values) {
    return list_text({values, static_cast<size_t>(tensor.ndim)});
  };
  return text("shape {}{}", list(tensor.shape), tensor.strides ? " and strides " + list(tensor.strides) : "");
}

// Returns whether the tensor has elements.
bool expect_sound_geometry(const Label& label, const DLTensor& tensor) {
  if (tensor.ndim < 0 || tensor.ndim > kMaxDimensions) {
    fail(NB_INVALID_VALUE, "{} has {} dimensions; expected at most {}", label.str(), tensor.ndim,
         kMaxDimensions);
  }
  if (tensor.ndim > 0) required(label.with("shape"), tensor.shape);
  const auto refuse = [&](std::string_view expected) {
    fail(NB_INVALID_VALUE, "{} has {}; expected {}", label.str(), geometry_text(tensor), expected);
  };
  const bool filled = std::find(tensor.shape, tensor.shape + tensor.ndim, 0) == tensor.shape + tensor.ndim;
  double elements = 1;
  double span = 0;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const int64_t size = tensor.shape[axis];
    if (size < 0) refuse("no negative size");
    if (size <= 1) continue;
    elements *= static_cast<double>(size);
    if (!tensor.strides || !filled) continue;
    if (tensor.strides[axis] < 0) refuse("no negative stride");
    span += static_cast<double>(size - 1) * static_cast<double>(tensor.strides[axis]);
  }
  if (std::max(elements, span) > kMaxSpan) refuse("at most 2^48 elements");
  if (tensor.byte_offset > kMaxSpan) {
    fail(NB_INVALID_VALUE, "{} is {}; expected at most 2^48", label.with("byte_offset").str(),
         tensor.byte_offset);
  }
  return filled;
}

// `strides` is null for a dense tensor.
void copy_axes(const DLTensor& tensor, const int64_t* strides, TensorView& view) {
  view.rank = tensor.ndim;
  int64_t dense = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.sizes[axis] = tensor.shape[axis];
    view.strides[axis] = strides ? strides[axis] : dense;
    dense *= view.sizes[axis];
  }
}

// Returns false if no one stride steps through the leading axes.
bool join_leading_axes(const DLTensor& tensor, const int64_t* strides, TensorView& view) {
  const int last = tensor.ndim - 1;
  view.rank = 2;
  view.sizes = {1, tensor.shape[last]};
  view.strides = {tensor.shape[last], strides ? strides[last] : 1};
  for (int axis = last - 1; axis >= 0; --axis) {
    if (strides && tensor.shape[axis] > 1) {
      if (view.sizes[0] == 1) view.strides[0] = strides[axis];
      if (strides[axis] != view.strides[0] * view.sizes[0]) return false;
    }
    view.sizes[0] *= tensor.shape[axis];
  }
  return true;
}

void settle_free_strides(TensorView& view, bool filled) {
  int64_t span = 1;  // of the axes inside this one
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (view.sizes[axis] == 1 || !filled) view.strides[axis] = axis == view.rank - 1 ? 1 : round_up(span, 16);
    span = std::max(span, view.sizes[axis] * view.strides[axis]);
  }
}

}  // namespace

DLDataType dlpack_type(DType dtype) { return kTypes[static_cast<size_t>(dtype)]; }

MatrixView read_format(const Label& label, const nb_matrix& matrix) {
  required(label.with("format"), matrix.format);
  expect_size(label.with("rows"), matrix.rows);
  expect_size(label.with("columns"), matrix.columns);
  const Format format = parse_format("format", matrix.format, matrix.group_size, matrix.hadamard);
  expect_hadamard(format.hadamard, matrix.columns);
  return MatrixView::dense(format, matrix.rows, matrix.columns);
}

MatrixView packed_views(MatrixView matrix, const Packer& packer) {
  const auto [data, scales] = packer.shapes(*matrix.format, matrix.rows, matrix.columns);
  matrix.layout = packer.layout;
  matrix.data = TensorView::dense({}, DType::u8, {data[0], data[1]});
  matrix.scales = TensorView::dense({}, DType::u8, {scales[0], scales[1]});
  if (matrix.format->has_offsets()) matrix.offsets = matrix.scales;
  return matrix;
}

void Descriptors::note_device(const Label& label, const DLTensor& tensor) {
  const DeviceKind kind = read_kind(label, tensor.device);
  const int index = kind == DeviceKind::cpu ? 0 : tensor.device.device_id;
  if (kind == DeviceKind::vulkan) note_vulkan_buffer(tensor.data);
  if (!placed_by_ || (kind == DeviceKind::vulkan && kind_ == DeviceKind::cpu)) {
    placed_by_ = label;
    kind_ = kind;
    index_ = index;
  } else if ((kind != kind_ || index != index_) && (kind != DeviceKind::cpu || kind_ != DeviceKind::vulkan)) {
    fail(NB_INVALID_VALUE, "{} is on {}, but {} is on {}; expected one device", label.str(),
         device_text(kind, index), placed_by_->argument, device_text(kind_, index_));
  }
}

TensorView Descriptors::read(const Label& label, const DLTensor* given, bool join_rows) {
  const DLTensor& tensor = required(label, given);
  TensorView view{.memory = {tensor.data, static_cast<int64_t>(tensor.byte_offset)},
                  .dtype = read_dtype(label, tensor.dtype)};
  const bool filled = expect_sound_geometry(label, tensor);
  note_device(label, tensor);
  const int64_t* strides = filled ? tensor.strides : nullptr;
  if (join_rows ? tensor.ndim == 0 : tensor.ndim > TensorView::kMaxRank) {
    fail(NB_INVALID_VALUE, "{} has {}; expected {} dimensions", label.str(), geometry_text(tensor),
         join_rows ? "1 or more" : "fewer");
  }
  if (!join_rows) {
    copy_axes(tensor, strides, view);
  } else if (!join_leading_axes(tensor, strides, view)) {
    fail(NB_INVALID_VALUE, "{} has {}; expected leading axes that one stride steps through", label.str(),
         geometry_text(tensor));
  }
  settle_free_strides(view, filled);
  if (!filled) view.memory = {};
  if (view.alignment() < size_of(view.dtype)) {
    fail(NB_INVALID_VALUE, "{} starts at an address that is not a multiple of its element size, {}",
         label.str(), size_of(view.dtype));
  }
  return view;
}

TensorView Descriptors::tensor(std::string_view argument, const DLTensor* tensor) {
  return read({op_, argument}, tensor, false);
}

std::optional<TensorView> Descriptors::optional_tensor(std::string_view argument, const DLTensor* tensor) {
  if (!tensor) return {};
  return read({op_, argument}, tensor, false);
}

TensorView Descriptors::rows(std::string_view argument, const DLTensor* tensor) {
  return read({op_, argument}, tensor, true);
}

MatrixView Descriptors::matrix(std::string_view argument, const nb_matrix* given, bool is_weight) {
  const Label label{op_, argument};
  const nb_matrix matrix = read_struct(label, given);
  const TensorView data = read(label.with(matrix.format ? "data" : ""), matrix.data, true);
  if (is_weight && matrix.data->ndim != 2) {
    fail(NB_INVALID_VALUE, "{} has {}; expected 2 dimensions", label.str(), geometry_text(*matrix.data));
  }
  const Layout layout = matrix.layout ? parse_name<Layout>("layout", matrix.layout) : Layout::plain;
  if (!matrix.format) {
    if (matrix.scales || matrix.offsets || matrix.tensor_scale || matrix.group_size != 0 ||
        matrix.hadamard != 0 || layout != Layout::plain) {
      fail(NB_INVALID_VALUE,
           "{} has scales, offsets, a tensor_scale, a group_size, a hadamard or a layout, but no format",
           label.str());
    }
    return {.rows = data.sizes[0], .columns = data.sizes[1], .data = data};
  }
  MatrixView view = read_format(label, matrix);
  const Format format = *view.format;
  const auto part = [&](std::string_view part_name, const DLTensor* tensor, bool wanted) {
    if (wanted) return read(label.with(part_name), tensor, false);
    if (tensor)
      fail(NB_INVALID_VALUE, "{} is given, but {} has none", label.with(part_name).str(), name(format));
    return TensorView();
  };
  const TensorView scales = part("scales", matrix.scales, true);
  const TensorView offsets = part("offsets", matrix.offsets, format.has_offsets());
  if (layout != Layout::plain) {
    view = packed_views(view, *find_packer(layout));
    const auto expect_like = [&](std::string_view part_name, const TensorView& tensor,
                                 const TensorView& like) {
      Expect(label.with(part_name), tensor).shape({like.sizes[0], like.sizes[1]}, name(layout));
    };
    expect_like("data", data, view.data);
    expect_like("scales", scales, view.scales);
    if (format.has_offsets()) expect_like("offsets", offsets, view.offsets);
  }
  view.data = data;
  view.scales = scales;
  view.offsets = offsets;
  view.tensor_scale = part("tensor_scale", matrix.tensor_scale, format.has_tensor_scale());
  return view;
}

void Descriptors::expect_host() const {
  if (kind_ != DeviceKind::cpu) {
    fail(NB_INVALID_VALUE, "{} is on {}; expected host memory", placed_by_->str(),
         device_text(kind_, index_));
  }
}

bool Descriptors::in_vulkan_buffer(const TensorView& view) const {
  return std::ranges::find(vulkan_buffers_, view.memory.handle) != vulkan_buffers_.end();
}

}  // namespace nb::api
