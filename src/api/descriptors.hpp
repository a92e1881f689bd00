// Turns one call's DLPack descriptors into views, and finds the device that they share.
#pragma once

#include <narrowbit/narrowbit.h>

#include <optional>
#include <string_view>
#include <vector>

#include "core/backend.hpp"
#include "core/expect.hpp"

namespace nb::api {

DLDataType dlpack_type(DType dtype);

// A matrix's format, rows and columns alone, as dense views with no memory.
MatrixView read_format(const Label& label, const nb_matrix& matrix);

// The same matrix as `packer` stores it.
MatrixView packed_views(MatrixView matrix, const Packer& packer);

class Descriptors {
 public:
  explicit Descriptors(std::string_view op) : op_(op) {}

  std::string_view op() const { return op_; }

  // Strides that cannot matter, as of an axis of length 1, become ones that every kernel accepts.
  TensorView tensor(std::string_view argument, const DLTensor* tensor);
  std::optional<TensorView> optional_tensor(std::string_view argument, const DLTensor* tensor);

  // With all leading axes joined into one.
  TensorView rows(std::string_view argument, const DLTensor* tensor);

  // A weight has two dimensions; any other matrix may have more.
  MatrixView matrix(std::string_view argument, const nb_matrix* matrix, bool is_weight = false);

  // CPU tensors may join those of a Vulkan device.
  DeviceKind device_kind() const { return kind_; }
  int device_index() const { return index_; }

  void expect_host() const;
  void note_vulkan_buffer(const void* handle) { vulkan_buffers_.push_back(handle); }
  bool in_vulkan_buffer(const TensorView& view) const;

 private:
  TensorView read(const Label& label, const DLTensor* tensor, bool join_rows);
  void note_device(const Label& label, const DLTensor& tensor);

  std::string_view op_;
  std::optional<Label> placed_by_;  // the tensor that decided the device
  DeviceKind kind_ = DeviceKind::cpu;
  int index_ = 0;
  std::vector<const void*> vulkan_buffers_;
};

}  // namespace nb::api
