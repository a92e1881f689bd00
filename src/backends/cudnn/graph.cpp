#include "backends/cudnn/graph.hpp"

#include <cudnn_frontend.h>

#include <map>
#include <mutex>

#include "backends/cudnn/requirements.hpp"
#include "backends/vendor/capture.hpp"
#include "backends/vendor/scale_tiles.hpp"
#include "core/error.hpp"

// The frontend finds cuDNN's functions through this.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace nb::cudnn {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;
using Shape = std::vector<int64_t>;

void check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  fail(NB_DEVICE_ERROR, "attention: cuDNN failed: {}",
       library().function<decltype(cudnnGetErrorString)>("cudnnGetErrorString")(status));
}

// A handle serves one thread at a time, so each use borrows one of its device's idle ones: building a
// graph takes long, and must not hold up other threads. None is destroyed, since the driver may be gone
// at exit.
class Handle {
 public:
  Handle(int device, void* stream) : device_(device), handle_(take_idle(device)) {
    static auto* const set_stream = library().function<decltype(cudnnSetStream)>("cudnnSetStream");
    if (handle_ == nullptr) {
      const vendor::RelaxedCapture relaxed;
      check(library().function<decltype(cudnnCreate)>("cudnnCreate")(&handle_));
    }
    check(set_stream(handle_, static_cast<cudaStream_t>(stream)));
  }
  ~Handle() {
    const std::scoped_lock lock(mutex_);
    idle_.emplace(device_, handle_);
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  cudnnHandle_t get() const { return handle_; }

 private:
  static cudnnHandle_t take_idle(int device) {
    const std::scoped_lock lock(mutex_);
    const auto idle = idle_.extract(device);
    return idle ? idle.mapped() : nullptr;
  }

  static inline std::mutex mutex_;
  static inline std::multimap<int, cudnnHandle_t> idle_;
  int device_;
  cudnnHandle_t handle_;
};

fe::DataType_t data_type(DType dtype) {
  if (dtype == DType::e4m3) return fe::DataType_t::FP8_E4M3;
  return dtype == DType::f16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16;
}

int64_t uid(Slot slot) { return static_cast<int64_t>(slot) + 1; }

// The frontend's graph for a spec, and the slots that it uses.
class Description {
 public:
  explicit Description(const GraphSpec& spec) {
    graph.set_sm_version(spec.architecture);
    graph.set_io_data_type(data_type(spec.query.dtype))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    const auto [out, lse] = attend(spec);
    output(out, Slot::out, data_type(spec.out.dtype), shape(spec.out.sizes), shape(spec.out.strides));
    if (spec.lse) {
      const auto [batch, heads, queries, dim] = spec.query.sizes;
      output(lse, Slot::lse, fe::DataType_t::FLOAT, {batch, heads, queries, 1},
             {heads * queries, queries, 1, 1});
    }
  }

  fe::graph::Graph graph;
  std::vector<Slot> slots;

 private:
  static Shape shape(const std::array<int64_t, 4>& values) { return {values.begin(), values.end()}; }

  void place(fe::graph::Tensor_attributes& tensor, Slot slot, fe::DataType_t type, const Shape& sizes,
             const Shape& strides) {
    tensor.set_uid(uid(slot)).set_data_type(type).set_dim(sizes).set_stride(strides);
    slots.push_back(slot);
  }

  Node input(Slot slot, fe::DataType_t type, const Shape& sizes = {1, 1, 1, 1},
             const Shape& strides = {1, 1, 1, 1}) {
    fe::graph::Tensor_attributes tensor;
    place(tensor, slot, type, sizes, strides);
    return graph.tensor(tensor);
  }

  Node input(Slot slot, const GraphSpec::Tensor& tensor) {
    return input(slot, data_type(tensor.dtype), shape(tensor.sizes), shape(tensor.strides));
  }

  Node scalar(Slot slot) { return input(slot, fe::DataType_t::FLOAT); }

  void output(const Node& node, Slot slot, fe::DataType_t type = fe::DataType_t::FLOAT,
              const Shape& sizes = {1, 1, 1, 1}, const Shape& strides = {1, 1, 1, 1}) {
    place(node->set_output(true), slot, type, sizes, strides);
  }

  Node block_scales(Slot slot, const GraphSpec::Tensor& tensor) {
    const auto [batch, heads, tokens, dim] = tensor.sizes;
    const bool along_tokens = slot == Slot::value_scales;
    const auto tiles = vendor::ScaleTiles::of_head(tokens, dim, along_tokens);
    Shape sizes{batch, heads, tiles.rows, tiles.columns};
    Shape strides{heads * tiles.bytes(), tiles.bytes(), tiles.columns, 1};
    if (along_tokens) {
      std::swap(sizes[2], sizes[3]);
      std::swap(strides[2], strides[3]);
    }
    Node node = input(slot, fe::DataType_t::FP8_E8M0, sizes, strides);
    node->set_reordering_type(fe::TensorReordering_t::F8_128x4);
    return node;
  }

  fe::graph::SDPA_attributes options(const GraphSpec& spec) {
    fe::graph::SDPA_attributes attributes;
    const Node scale = scalar(Slot::scale);
    scale->set_is_pass_by_value(true);
    attributes.set_attn_scale(scale).set_generate_stats(spec.lse);
    if (spec.causal) {
      attributes.set_diagonal_band_right_bound(0).set_diagonal_alignment(
          spec.align == CausalAlign::top_left ? fe::DiagonalAlignment_t::TOP_LEFT
                                              : fe::DiagonalAlignment_t::BOTTOM_RIGHT);
    }
    if (spec.lengths) {
      const Shape sizes{spec.query.sizes[0], 1, 1, 1};
      attributes.set_padding_mask(true)
          .set_seq_len_q(input(Slot::query_lengths, fe::DataType_t::INT32, sizes))
          .set_seq_len_kv(input(Slot::key_lengths, fe::DataType_t::INT32, sizes));
    }
    return attributes;
  }

  // The output and the LSE.
  std::array<Node, 2> attend(const GraphSpec& spec) {
    const Node query = input(Slot::query, spec.query);
    const Node key = input(Slot::key, spec.key);
    const Node value = input(Slot::value, spec.value);
    if (spec.recipe == Recipe::exact) return graph.sdpa(query, key, value, options(spec));
    if (spec.recipe == Recipe::mxfp8) {
      const auto [out, lse, out_amax] =
          graph.sdpa_fp8(query, key, value, block_scales(Slot::query_scales, spec.query),
                         block_scales(Slot::key_scales, spec.key),
                         block_scales(Slot::value_scales, spec.value), options(spec));
      output(out_amax, Slot::out_amax);
      return {out, lse};
    }
    const auto [out, lse, amax, out_amax] = graph.sdpa_fp8(
        query, key, value, scalar(Slot::query_scales), scalar(Slot::key_scales), scalar(Slot::value_scales),
        scalar(Slot::weight_scale), scalar(Slot::weight_inverse), scalar(Slot::out_inverse), options(spec));
    output(amax, Slot::amax);
    output(out_amax, Slot::out_amax);
    return {out, lse};
  }
};

}  // namespace

const vendor::Library& library() {
  static const vendor::Library loaded = [] {
    vendor::Library found({"cuDNN", "libcudnn.so.9", "NARROWBIT_CUDNN_LIBRARY", "cudnnGetVersion", kOldest});
    fe::cudnn_dlhandle = found.handle();
    return found;
  }();
  return loaded;
}

Availability availability() {
  static const Availability found = []() -> Availability {
    try {
      if (library().availability().usable) fe::detail::get_cuda_runtime_version();
      return library().availability();
    } catch (const std::runtime_error& error) {
      return {false, text("cuDNN needs the shared CUDA runtime: {}", error.what())};
    }
  }();
  return found;
}

Refusal validate(const GraphSpec& spec) {
  if (!library().availability().usable) return library().availability().detail;
  fe::error_t status = Description(spec).graph.validate();
  return status.is_good() ? Refusal{} : status.get_message();
}

struct Graph::Built {
  explicit Built(const GraphSpec& spec) : description(spec), device(spec.device) {}

  Description description;
  int device;
  int64_t workspace_bytes = 0;
};

Graph::Graph(const GraphSpec& spec) : built_(std::make_shared<Built>(spec)) {
  const vendor::RelaxedCapture relaxed;
  const Handle handle(spec.device, nullptr);
  fe::error_t status = built_->description.graph.build(handle.get(), {fe::HeurMode_t::A});
  if (status.is_bad()) {
    // The message goes on with every engine's reasons, which run to pages.
    fail(NB_UNSUPPORTED, "attention: cuDNN has no plan for this call: {:.400}", status.get_message());
  }
  built_->workspace_bytes = built_->description.graph.get_workspace_size();
}

int64_t Graph::workspace_bytes() const { return built_->workspace_bytes; }

void Graph::run(const Operands& operands, void* workspace, void* stream) const {
  std::unordered_map<int64_t, void*> pointers;
  for (const Slot slot : built_->description.slots)
    pointers[uid(slot)] = operands.pointers[static_cast<size_t>(slot)];
  const Handle handle(built_->device, stream);
  fe::error_t status = built_->description.graph.execute(handle.get(), pointers, workspace);
  if (status.is_bad()) fail(NB_DEVICE_ERROR, "attention: cuDNN failed: {}", status.get_message());
}

}  // namespace nb::cudnn
