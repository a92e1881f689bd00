// A thin C++20 layer over narrowbit.h: descriptors that own their shapes, a context that owns its
// workspace, and exceptions in place of statuses. Tensors' memory stays the caller's.
#pragma once

#include <narrowbit/narrowbit.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace narrowbit {

class Error : public std::runtime_error {
 public:
  Error(nb_status status, const char* message) : std::runtime_error(message), status_(status) {}
  nb_status status() const { return status_; }

 private:
  nb_status status_;
};

inline void check(nb_status status) {
  if (status != NB_OK) throw Error(status, nb_error_message());
}

inline constexpr DLDataType kF32{kDLFloat, 32, 1};
inline constexpr DLDataType kF16{kDLFloat, 16, 1};
inline constexpr DLDataType kBF16{kDLBfloat, 16, 1};
inline constexpr DLDataType kE4M3{kDLFloat8_e4m3fn, 8, 1};
inline constexpr DLDataType kU8{kDLUInt, 8, 1};
inline constexpr DLDataType kI8{kDLInt, 8, 1};
inline constexpr DLDataType kI32{kDLInt, 32, 1};
inline constexpr DLDataType kBool{kDLBool, 8, 1};
inline constexpr DLDevice kCpu{kDLCPU, 0};

// Converts to the `const DLTensor*` that the C structs take, which is valid while this lives.
class Tensor {
 public:
  // No strides means dense.
  Tensor(void* data, DLDataType type, std::vector<int64_t> shape, DLDevice device = kCpu,
         std::vector<int64_t> strides = {}, uint64_t byte_offset = 0)
      : shape_(std::move(shape)), strides_(std::move(strides)) {
    if (!strides_.empty() && strides_.size() != shape_.size()) {
      throw Error(NB_INVALID_VALUE, "Tensor: strides and shape differ in length");
    }
    bind({data, device, static_cast<int32_t>(shape_.size()), type, nullptr, nullptr, byte_offset});
  }
  Tensor(const Tensor& other) : shape_(other.shape_), strides_(other.strides_) { bind(other.raw_); }
  Tensor& operator=(Tensor other) {
    shape_ = std::move(other.shape_);
    strides_ = std::move(other.strides_);
    bind(other.raw_);
    return *this;
  }

  operator const DLTensor*() const { return &raw_; }

 private:
  void bind(const DLTensor& raw) {
    raw_ = raw;
    raw_.shape = shape_.data();
    raw_.strides = strides_.empty() ? nullptr : strides_.data();
  }

  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
  DLTensor raw_{nullptr, kCpu, 0, {}, nullptr, nullptr, 0};
};

// A quantized matrix's format and size.
struct Quantized {
  std::string format;
  int64_t rows = 0;
  int64_t columns = 0;
  int32_t group_size = 0;
  int32_t hadamard = 0;

  // The tensors to allocate: plain ones, or those that `backend` reads best.
  nb_storage storage(const char* backend = nullptr) const {
    const nb_matrix matrix = describe();
    nb_storage result{};
    check(backend ? nb_packed_storage(&matrix, backend, &result) : nb_plain_storage(&matrix, &result));
    return result;
  }

  nb_parts parts() const {
    nb_parts result{};
    check(nb_format_parts(format.c_str(), &result));
    return result;
  }

  nb_matrix describe() const {
    return {sizeof(nb_matrix), nullptr,  nullptr, format.c_str(), group_size, nullptr, rows,
            columns,           hadamard, nullptr, nullptr};
  }
};

// The parts that only some formats have.
struct ExtraParts {
  std::optional<Tensor> offsets = std::nullopt;
  std::optional<Tensor> tensor_scale = std::nullopt;
};

// Converts to the `const nb_matrix*` that the C structs take. Copies share one description.
class Matrix {
 public:
  explicit Matrix(const Tensor& floats) : parts_(std::make_shared<Parts>(floats)) {
    parts_->raw.size = sizeof(nb_matrix);
    parts_->raw.data = parts_->data;
  }

  // `storage` is what `kind.storage()` gave; `data` and `scales` point to that much memory.
  Matrix(const Quantized& kind, const nb_storage& storage, void* data, void* scales, DLDevice device = kCpu,
         const ExtraParts& extra = {})
      : Matrix(kind, {data, storage.data_type, {storage.data_shape[0], storage.data_shape[1]}, device},
               {scales, storage.scales_type, {storage.scales_shape[0], storage.scales_shape[1]}, device},
               storage.layout, extra) {}

  Matrix(const Quantized& kind, const Tensor& data, const Tensor& scales, std::string_view layout = "plain",
         const ExtraParts& extra = {})
      : Matrix(data) {
    parts_->kind = kind;
    parts_->layout = layout;
    parts_->raw = parts_->kind.describe();
    parts_->raw.data = parts_->data;
    parts_->raw.scales = parts_->scales.emplace(scales);
    parts_->extra = extra;
    if (extra.offsets) parts_->raw.offsets = *parts_->extra.offsets;
    if (extra.tensor_scale) parts_->raw.tensor_scale = *parts_->extra.tensor_scale;
    parts_->raw.layout = parts_->layout.c_str();
    check(nb_validate_matrix(*this));
  }

  operator const nb_matrix*() const { return &parts_->raw; }

 private:
  struct Parts {
    explicit Parts(const Tensor& tensor) : data(tensor) {}

    Tensor data;
    std::optional<Tensor> scales;
    ExtraParts extra;
    Quantized kind;
    std::string layout;
    nb_matrix raw{};
  };

  std::shared_ptr<Parts> parts_;
};

// Gives memory on the tensors' device, aligned to 256 bytes. Its deleter must wait for work that
// still uses the memory, as cudaFree does.
using Allocator = std::function<std::shared_ptr<void>(size_t bytes)>;

inline std::shared_ptr<void> host_memory(size_t bytes) {
  constexpr std::align_val_t kAlignment{256};
  return {::operator new(bytes, kAlignment), [](void* memory) { ::operator delete(memory, kAlignment); }};
}

// Runs calls on one stream, from one thread at a time, with a workspace that grows as they need. The
// `size` fields of `options` and of each call's arguments are filled in, but not a rotation's.
class Context {
 public:
  explicit Context(Allocator allocate, const nb_context& options = {})
      : allocate_(std::move(allocate)), raw_(options) {
    raw_.size = sizeof raw_;
  }
  Context(Context&&) = default;
  Context& operator=(Context&&) = default;

  void quantize(const nb_quantize_args& args) { run(args, nb_quantize_workspace, nb_quantize); }
  void linear(const nb_linear_args& args) { run(args, nb_linear_workspace, nb_linear); }
  void experts(const nb_experts_args& args) { run(args, nb_experts_workspace, nb_experts); }
  void attention(const nb_attention_args& args) { run(args, nb_attention_workspace, nb_attention); }
  void merge(const nb_merge_args& args) { run(args, nb_merge_workspace, nb_merge); }
  void transform(const nb_transform_args& args) { run(args, nb_transform_workspace, nb_transform); }
  void append(const nb_append_args& args) { run(args, nb_append_workspace, nb_append); }
  void rotate(const nb_rotate_args& args) { run(args, nb_rotate_workspace, nb_rotate); }
  void repack(const nb_matrix* from, const nb_matrix* to) const { check(nb_repack(from, to, &raw_)); }
  void dequantize(const nb_matrix* from, const DLTensor* out) const {
    check(nb_dequantize(from, out, &raw_));
  }

 private:
  template <class Args, class Query, class Launch>
  void run(Args args, Query query, Launch launch) {
    args.size = sizeof args;
    size_t bytes = 0;
    check(query(&args, &raw_, &bytes));
    if (bytes > raw_.workspace_bytes) {
      workspace_ = allocate_(bytes);
      raw_.workspace = workspace_.get();
      raw_.workspace_bytes = workspace_ ? bytes : 0;
    }
    check(launch(&args, &raw_));
  }

  Allocator allocate_;
  nb_context raw_;
  std::shared_ptr<void> workspace_;
};

inline void load_tuning_table(std::string_view json, const char* name = nullptr) {
  check(nb_load_tuning_table(json.data(), json.size(), name));
}

}  // namespace narrowbit
