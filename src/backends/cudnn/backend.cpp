// Attention through cuDNN.
//
// cuDNN reads the caller's tensors in place unless they must be quantized or cleaned: it multiplies
// padded values by zero, which keeps a NaN, and it takes a row's maximum before scaling, which needs a
// positive scale. Such tensors go through the workspace.
#include <cmath>

#include "backends/cuda/runtime/rates.hpp"
#include "backends/cuda/runtime/runtime.hpp"
#include "backends/cuda/runtime/status.hpp"
#include "backends/cudnn/graph.hpp"
#include "backends/cudnn/passes.hpp"
#include "backends/cudnn/requirements.hpp"
#include "backends/vendor/scale_tiles.hpp"
#include "core/error.hpp"
#include "core/lru_cache.hpp"

namespace nb::cudnn {
namespace {

constexpr size_t kGraphs = 256;
constexpr std::array kTensorSlots{Slot::query, Slot::key, Slot::value};
constexpr std::array kScaleSlots{Slot::query_scales, Slot::key_scales, Slot::value_scales};

struct SpecHash {
  size_t operator()(const GraphSpec& spec) const { return spec.query.sizes[2] * 65599 + spec.key.sizes[2]; }
};

// Never destroyed, since the driver may be gone at exit.
std::shared_ptr<const Graph> graph_for(const GraphSpec& spec) {
  static auto& graphs = *new LruCache<GraphSpec, Graph, SpecHash>(kGraphs);
  return graphs.get(spec, [&] { return Graph(spec); });
}

GraphSpec::Tensor contiguous(const TensorView& view, DType dtype) {
  const auto [batch, heads, tokens, dim] = view.sizes;
  return {dtype, view.sizes, {heads * tokens * dim, tokens * dim, dim, 1}};
}

// An axis of length 1 may have any stride, but cuDNN checks it.
GraphSpec::Tensor in_place(const TensorView& view) {
  GraphSpec::Tensor tensor = contiguous(view, view.dtype);
  for (int axis = 0; axis < 3; ++axis) {
    if (view.sizes[axis] > 1) tensor.strides[axis] = view.strides[axis];
  }
  return tensor;
}

// One call: its graph, and where each operand lies.
class Call {
 public:
  Call(const AttentionArgs& args, int device, int architecture, Memory memory)
      : args_(args),
        scale_(args.scale == 0 ? 1 : std::abs(args.scale)),
        workspace_(memory),
        spec_{.device = device,
              .architecture = architecture,
              .recipe = args.recipe,
              .lse = args.lse.has_value()} {
    place_inputs();
    place_outputs();
    place_lengths();
    graph_ = graph_for(spec_);
    library_workspace_ = workspace_.take(graph_->workspace_bytes());
  }

  int64_t workspace_bytes() const { return workspace_.used(); }

  void run(void* stream) {
    fill_inputs(stream);
    if (spec_.lengths) {
      write_lengths(args_, static_cast<int32_t*>(operands_[Slot::query_lengths]),
                    static_cast<int32_t*>(operands_[Slot::key_lengths]), stream);
    }
    operands_[Slot::scale] = &scale_;
    graph_->run(operands_, library_workspace_.as(), stream);
    if (e4m3_out() || spec_.lengths)
      finish(args_, e4m3_out() ? operands_[Slot::out] : nullptr, scales_, stream);
  }

 private:
  bool e4m3_out() const { return spec_.out.dtype == DType::e4m3; }
  bool staged(Slot slot) const {
    return args_.recipe != Recipe::exact ||
           (slot == Slot::query ? args_.scale <= 0 : args_.kv_lengths.has_value());
  }
  void* take(int64_t bytes) { return workspace_.take(bytes).as(); }

  void place_inputs() {
    const int32_t* lengths = args_.kv_lengths ? args_.kv_lengths->data<int32_t>() : nullptr;
    sources_ = {{{args_.query, nullptr, args_.scale / scale_}, {args_.key, lengths}, {args_.value, lengths}}};
    const std::array tensors{&spec_.query, &spec_.key, &spec_.value};
    const DType dtype = args_.recipe == Recipe::exact ? args_.query.dtype : DType::e4m3;
    for (size_t i = 0; i < sources_.size(); ++i) {
      const TensorView& view = sources_[i].view;
      const bool copied = staged(kTensorSlots[i]);
      *tensors[i] = copied ? contiguous(view, dtype) : in_place(view);
      operands_[kTensorSlots[i]] = copied ? take(view.elements() * size_of(dtype)) : view.data();
      if (args_.recipe == Recipe::mxfp8) {
        const auto [batch, heads, tokens, dim] = view.sizes;
        const auto tiles = vendor::ScaleTiles::of_head(tokens, dim, kTensorSlots[i] == Slot::value);
        operands_[kScaleSlots[i]] = take(batch * heads * tiles.bytes());
      }
    }
    if (args_.recipe != Recipe::exact) scales_ = static_cast<TensorScales*>(take(sizeof(TensorScales)));
  }

  void place_outputs() {
    const bool direct =
        args_.recipe == Recipe::exact || writes_16_bits(spec_.architecture, library().version());
    spec_.out = direct ? in_place(args_.out) : contiguous(args_.out, DType::e4m3);
    operands_[Slot::out] = direct ? args_.out.data() : take(args_.out.elements());
    if (args_.lse) operands_[Slot::lse] = args_.lse->data();
  }

  // Only with lengths does cuDNN align more queries than keys to the bottom right.
  void place_lengths() {
    spec_.causal = args_.visibility.causal;
    if (spec_.causal) spec_.align = args_.visibility.align;
    spec_.lengths = args_.kv_lengths ||
                    (spec_.align == CausalAlign::bottom_right && args_.query.sizes[2] > args_.key.sizes[2]);
    if (!spec_.lengths) return;
    for (const Slot slot : {Slot::query_lengths, Slot::key_lengths}) {
      operands_[slot] = take(args_.query.sizes[0] * size_of(DType::i32));
    }
  }

  void fill_inputs(void* stream) {
    if (args_.recipe != Recipe::exact) {
      operands_[Slot::amax] = &scales_->reported[0];
      operands_[Slot::out_amax] = &scales_->reported[1];
    }
    if (args_.recipe == Recipe::fp8) {
      quantize_per_tensor(sources_, {operands_[Slot::query], operands_[Slot::key], operands_[Slot::value]},
                          scales_, e4m3_out(), stream);
      for (size_t i = 0; i < sources_.size(); ++i) operands_[kScaleSlots[i]] = &scales_->scale[i];
      operands_[Slot::weight_scale] = &scales_->weight_scale;
      operands_[Slot::weight_inverse] = &scales_->weight_inverse;
      operands_[Slot::out_inverse] = &scales_->out_inverse;
      return;
    }
    for (size_t i = 0; i < sources_.size(); ++i) {
      const Slot slot = kTensorSlots[i];
      if (args_.recipe == Recipe::mxfp8) {
        quantize_per_block(sources_[i], slot == Slot::value, operands_[slot], operands_[kScaleSlots[i]],
                           stream);
      } else if (staged(slot)) {
        copy(sources_[i], operands_[slot], stream);
      }
    }
  }

  const AttentionArgs& args_;
  float scale_;
  Workspace workspace_;
  GraphSpec spec_;
  std::array<Source, 3> sources_;
  Operands operands_;
  TensorScales* scales_ = nullptr;
  std::shared_ptr<const Graph> graph_;
  Memory library_workspace_;
};

class AttentionPlan final : public Plan<Attention> {
 public:
  explicit AttentionPlan(const Device& device)
      : device_(device.index), architecture_(gpu::hardware_architecture(device.index)) {}

  int64_t workspace_bytes(const AttentionArgs& args) const override {
    const gpu::DeviceScope scope(device_);
    return Call(args, device_, architecture_, {}).workspace_bytes();
  }

  void launch(const AttentionArgs& args, const Context& context) const override {
    const gpu::DeviceScope scope(device_);
    Call(args, device_, architecture_, context.workspace).run(context.stream);
  }

 private:
  int device_;
  int architecture_;
};

// Builds one small graph with the problem's heads, to hear whether the library has a plan for such.
Refusal try_heads(const AttentionProblem& problem, const Device& device) {
  constexpr int64_t kTokens = 256;
  const auto heads = [&](int64_t dim) { return TensorView::dense({}, problem.dtype, {1, 1, kTokens, dim}); };
  const AttentionArgs args{.query = heads(problem.dim),
                           .key = heads(problem.dim),
                           .value = heads(problem.value_dim),
                           .out = heads(problem.value_dim),
                           .visibility = problem.visibility};
  try {
    AttentionPlan(device).workspace_bytes(args);
  } catch (const Error& error) {
    if (error.status() != NB_UNSUPPORTED) throw;
    return error.what();
  }
  return {};
}

Refusal refuses(const AttentionProblem& problem, const Device& device) {
  if (Availability found = availability(); !found.usable) return std::move(found.detail);
  if (Refusal reason = refusal(problem, device, library().version())) return reason;
  // Wide and unequal heads depend on the card and the version. Where cuDNN may be the default, it is asked
  // now, while another kernel can still take the call.
  const bool doubtful = problem.dim > 128 || problem.dim != problem.value_dim;
  if (!doubtful || gpu::rates_of(device).measured || problem.queries <= kTileQueries) return {};
  return try_heads(problem, device);
}

std::vector<Config> configs(const AttentionProblem& problem, const Device& device) {
  return {{"first_choice", estimate(problem, device), {128, 128, 1}}};
}

std::unique_ptr<Plan<Attention>> plan(const AttentionProblem& /*problem*/, const Device& device,
                                      std::string_view /*config*/) {
  return std::make_unique<AttentionPlan>(device);
}

const Kernel<Attention> kSdpa{"sdpa", refuses, configs, plan, kTakes};

}  // namespace
}  // namespace nb::cudnn

const nb::Backend& nb::cudnn_backend() {
  static const Backend backend{.name = "cudnn",
                               .device_kind = DeviceKind::cuda,
                               .vendor = true,
                               .availability = [] { return vendor::on_a_gpu(cudnn::availability); },
                               .runtime = &gpu::runtime(),
                               .lists = list_kernels(cudnn::kSdpa)};
  return backend;
}
