// The functions on float and quantized matrices.
#include <limits>
#include <string_view>
#include <tuple>

#include "call.hpp"
#include "direct.hpp"
#include "functions.hpp"
#include "resident.hpp"
#include "tensor.hpp"

namespace nb::python {
namespace {

using Form = Tensor::Form;

// Python's default for every format, also for those that have no such choice.
constexpr int64_t kDefaultGroupSize = 128;
constexpr std::string_view kResidentLayout = "vulkan";

// Takes a format, a group size, rows and columns.
nb_matrix take_description(Arguments& arguments) {
  auto matrix = sized<nb_matrix>();
  matrix.format = arguments.text("format");
  const int64_t group_size = arguments.integer("group_size");
  if (group_size <= 0 || group_size > std::numeric_limits<int32_t>::max()) {
    raise(PyExc_ValueError, "group_size is " + std::to_string(group_size) + "; expected 32, 64 or 128");
  }
  matrix.group_size = group_size == kDefaultGroupSize ? 0 : group_size;
  matrix.rows = arguments.integer("rows");
  matrix.columns = arguments.integer("columns");
  return matrix;
}

nb_storage storage_of(const nb_matrix& matrix, const char* backend) {
  nb_storage result{};
  check(backend == nullptr ? nb_plain_storage(&matrix, &result)
                           : nb_packed_storage(&matrix, backend, &result));
  return result;
}

nb_parts parts_of(const nb_matrix& matrix) {
  nb_parts parts{};
  check(nb_format_parts(matrix.format, &parts));
  return parts;
}

// Takes data, scales, a layout and a description.
class Matrix {
 public:
  Matrix(const char* name, Arguments& arguments)
      : data_(name, arguments.object(), Form::rows),
        scales_("scales", arguments.object(), Form::contiguous),
        layout_(arguments.text("layout")),
        matrix_(take_description(arguments)) {
    bind();
  }

  // Takes data and scales alone, and is absent if they are None.
  Matrix(const char* name, Arguments& arguments, const Matrix& like)
      : data_(name, arguments.object(), Form::rows),
        scales_("scales", arguments.object(), Form::contiguous),
        layout_(like.layout_),
        matrix_(like.matrix_) {
    if (data_.get() != nullptr) bind();
  }

  // Takes offsets and a tensor scale, which follow a function's other arguments. Either may be None.
  void take_extra_parts(Arguments& arguments) {
    if (arguments.empty()) return;
    for (const auto& [name, part, field] :
         {std::tuple("offsets", &offsets_, &matrix_.offsets),
          std::tuple("tensor_scale", &tensor_scale_, &matrix_.tensor_scale)}) {
      *field = part->emplace(name, arguments.object(), Form::contiguous).get();
      if (*field != nullptr && is_resident()) (*part)->replace(resident_tensor(**field));
    }
  }

  // Accepts codes and scales that are kept as integers.
  void take_bits() {
    if (get() == nullptr || matrix_.format == nullptr) return;
    constexpr DLDataType kBytes{kDLUInt, 8, 1};
    const bool plain = matrix_.layout == nullptr || matrix_.layout == std::string_view("plain");
    const nb_storage types =
        plain ? storage_of(matrix_, nullptr) : nb_storage{.data_type = kBytes, .scales_type = kBytes};
    data_.reinterpret(types.data_type);
    scales_.reinterpret(types.scales_type);
    if (offsets_) offsets_->reinterpret(types.scales_type);
    if (tensor_scale_) tensor_scale_->reinterpret({kDLFloat, 32, 1});
  }

  const nb_matrix* get() const { return data_.get() == nullptr ? nullptr : &matrix_; }
  bool overlaps(const Tensor& other) const {
    return data_.overlaps(other) || scales_.overlaps(other) || (offsets_ && offsets_->overlaps(other)) ||
           (tensor_scale_ && tensor_scale_->overlaps(other));
  }

 private:
  bool is_resident() const { return layout_ != nullptr && layout_ == kResidentLayout; }

  void bind() {
    matrix_.data = &data_.required();
    matrix_.scales = scales_.get();
    if (is_resident()) {
      data_.replace(resident_tensor(data_.required()));
      scales_.replace(resident_tensor(scales_.required()));
    } else {
      matrix_.layout = layout_;
    }
  }

  Tensor data_;
  Tensor scales_;
  std::optional<Tensor> offsets_;
  std::optional<Tensor> tensor_scale_;
  const char* layout_;
  nb_matrix matrix_;
};

// Takes a linear call's branch and its norm.
class LinearExtras {
 public:
  explicit LinearExtras(Arguments& arguments)
      : down_("branch_down", arguments.object(), Form::heads),
        low_("branch_low", arguments.object(), Form::rows),
        up_("branch_up", arguments.object(), Form::heads),
        norm_(arguments.text("norm")),
        epsilon_(arguments.number("epsilon")),
        weight_("norm_weight", arguments.object(), Form::contiguous),
        bias_("norm_bias", arguments.object(), Form::contiguous),
        scale_("norm_scale", arguments.object(), Form::rows) {}

  bool overlap(const Tensor& out) const {
    return out.overlaps(down_) || out.overlaps(low_) || out.overlaps(up_) || out.overlaps(weight_) ||
           out.overlaps(bias_) || out.overlaps(scale_);
  }

  void fill(nb_linear_args& args) const {
    args.branch_down = down_.get();
    args.branch_low = low_.get();
    args.branch_up = up_.get();
    args.norm = norm_;
    args.epsilon = epsilon_ ? &*epsilon_ : nullptr;
    args.norm_weight = weight_.get();
    args.norm_bias = bias_.get();
    args.norm_scale = scale_.get();
  }

 private:
  Tensor down_, low_, up_;
  const char* norm_;
  std::optional<float> epsilon_;
  Tensor weight_, bias_, scale_;
};

Object describe_tensor(DLDataType type, const int64_t* shape) {
  return own(Py_BuildValue("(ii)(LL)", type.code, type.bits, static_cast<long long>(shape[0]),
                           static_cast<long long>(shape[1])));
}

// Takes a CUDA device's index, or -1 for the CPU.
DLDevice take_device(Arguments& arguments) {
  const auto index = static_cast<int32_t>(arguments.integer("device"));
  return index < 0 ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, index};
}

// Takes DLPack's type code and bits.
DLDataType take_type(Arguments& arguments) {
  return {static_cast<uint8_t>(arguments.integer("code")), static_cast<uint8_t>(arguments.integer("bits")),
          1};
}

// A contiguous tensor that is described and never read.
DLTensor phantom(DLDevice device, DLDataType dtype, std::span<int64_t> shape) {
  return {
      .device = device, .ndim = static_cast<int32_t>(shape.size()), .dtype = dtype, .shape = shape.data()};
}

}  // namespace

Object storage(Arguments& arguments) {
  const nb_matrix matrix = take_description(arguments);
  const nb_storage result = storage_of(matrix, arguments.text("backend"));
  const Object data = describe_tensor(result.data_type, result.data_shape);
  const Object scales = describe_tensor(result.scales_type, result.scales_shape);
  const nb_parts parts = parts_of(matrix);
  if (parts.offsets != 0)
    return own(Py_BuildValue("sOOO", result.layout, data.get(), scales.get(), scales.get()));
  if (parts.tensor_scale == 0) return own(Py_BuildValue("sOO", result.layout, data.get(), scales.get()));
  const Object one = describe_tensor({kDLFloat, 32, 1}, std::array<int64_t, 2>{1, 1}.data());
  return own(Py_BuildValue("sOOO", result.layout, data.get(), scales.get(), one.get()));
}

Object extra_part(Arguments& arguments) {
  const nb_parts parts = parts_of({.format = arguments.text("format")});
  return own(Py_BuildValue(
      "z", parts.offsets != 0 ? "offsets" : (parts.tensor_scale != 0 ? "tensor_scale" : nullptr)));
}

Object validate(Arguments& arguments) {
  Matrix matrix("data", arguments);
  matrix.take_extra_parts(arguments);
  check(nb_validate_matrix(matrix.get()));
  return none();
}

Object repack(Arguments& arguments) {
  Matrix from("weight", arguments);
  Matrix to("out", arguments);
  from.take_extra_parts(arguments);
  to.take_extra_parts(arguments);
  from.take_bits();
  const nb_context context = make_context(nullptr, {kDLCPU, 0});
  check(without_gil([&] { return nb_repack(from.get(), to.get(), &context); }));
  return none();
}

Object dequantize(Arguments& arguments) {
  Matrix from("data", arguments);
  const Tensor out("dtype", arguments.object(), Form::output_rows);
  from.take_extra_parts(arguments);
  from.take_bits();
  const nb_context context = make_context(nullptr, {kDLCPU, 0});
  check(without_gil([&] { return nb_dequantize(from.get(), out.get(), &context); }));
  return none();
}

Object quantize(Arguments& arguments) {
  const Tensor input("input", arguments.object(), Form::rows);
  Matrix out("out", arguments);
  const std::optional<float> amax_limit = arguments.number("amax_limit");
  auto args = sized<nb_quantize_args>();
  args.scale_rule = arguments.text("scale_rule");
  const Tensor scales("scales", arguments.object(), Form::contiguous);
  args.input = &input.required();
  args.out = out.get();
  args.amax_limit = amax_limit ? &*amax_limit : nullptr;
  args.scales = scales.get();
  const char* backend = arguments.text("backend");
  out.take_extra_parts(arguments);
  Call("quantize", backend, args.input->device).run(nb_quantize_workspace, nb_quantize, args);
  return none();
}

Object transform(Arguments& arguments) {
  const Tensor input("input", arguments.object(), Form::rows);
  Matrix out("out", arguments);
  auto args = sized<nb_transform_args>();
  args.activation = arguments.text("activation");
  const Tensor multiplier("multiplier", arguments.object(), Form::rows);
  args.norm = arguments.text("norm");
  const std::optional<float> epsilon = arguments.number("epsilon");
  const Tensor weight("weight", arguments.object(), Form::contiguous);
  const Tensor bias("bias", arguments.object(), Form::contiguous);
  const Tensor scale("scale", arguments.object(), Form::rows);
  const Tensor shift("shift", arguments.object(), Form::rows);
  args.input = &input.required();
  args.out = out.get();
  args.multiplier = multiplier.get();
  args.epsilon = epsilon ? &*epsilon : nullptr;
  args.weight = weight.get();
  args.bias = bias.get();
  args.scale = scale.get();
  args.shift = shift.get();
  const char* backend = arguments.text("backend");
  out.take_extra_parts(arguments);
  // One that writes codes is a quantization to a trace, whose problem names the rest.
  Call(args.out->format == nullptr ? "transform" : "quantize", backend, args.input->device)
      .run(nb_transform_workspace, nb_transform, args);
  return none();
}

Object linear(Arguments& arguments) {
  const Tensor input("input", arguments.object(), Form::rows);
  const Tensor input_scales("input's scales", arguments.object(), Form::contiguous);
  const char* input_format = arguments.text("input_format");
  const int64_t input_group_size = arguments.integer("group_size");
  Matrix weight("weight", arguments);
  const Tensor bias("bias", arguments.object(), Form::contiguous);
  const Tensor residual("residual", arguments.object(), Form::rows);
  Matrix up("up", arguments, weight);
  const Tensor up_bias("up_bias", arguments.object(), Form::contiguous);
  auto args = sized<nb_linear_args>();
  args.epilogue = arguments.text("epilogue");
  args.accumulate = arguments.text("accumulate");
  const char* backend = arguments.text("backend");
  const Tensor out("out", arguments.object(), Form::output_rows);
  weight.take_extra_parts(arguments);
  up.take_extra_parts(arguments);
  const LinearExtras extras(arguments);
  if (!out.fits() || extras.overlap(out) || out.overlaps(input) || out.overlaps(input_scales) ||
      weight.overlaps(out) || out.overlaps(bias) || up.overlaps(out) || out.overlaps(up_bias) ||
      (out.overlaps(residual) && !out.same_view(residual))) {
    return boolean(false);
  }

  weight.take_bits();
  up.take_bits();
  auto left = sized<nb_matrix>();
  left.data = &input.required();
  left.scales = input_scales.get();
  if (left.scales == nullptr) {
    args.input_format = input_format;
  } else {
    left.format = input_format;
    left.group_size = input_group_size == kDefaultGroupSize ? 0 : input_group_size;
    left.rows = left.data->shape[0];
    left.columns = weight.get()->columns;
  }
  args.input = &left;
  args.weight = weight.get();
  args.bias = bias.get();
  args.residual = residual.get();
  args.up = up.get();
  args.up_bias = up_bias.get();
  extras.fill(args);
  args.out = &out.required();
  Call("linear", backend, left.data->device).run(nb_linear_workspace, nb_linear, args);
  return boolean(true);
}

Object plain_linear(Arguments& arguments) {
  PyObject* const input_object = arguments.object();
  PyObject* const bias_object = arguments.object();
  if (!is_eager() || !is_ordinary(input_object) || !is_ordinary(bias_object)) return none();
  Matrix weight("weight", arguments);
  const Tensor bias("bias", bias_object, Form::any);
  const DLTensor* const row = bias.get();
  const int64_t width = weight.get()->rows;
  if (row != nullptr && (row->ndim != 1 || row->shape[0] != width || row->strides[0] != 1)) return none();

  const Tensor input("input", input_object, Form::rows);
  auto left = sized<nb_matrix>();
  left.data = &input.required();
  Object result = input.new_rows(width);
  const Tensor out("out", result.get(), Form::output_rows);

  auto args = sized<nb_linear_args>();
  args.input = &left;
  args.weight = weight.get();
  args.out = out.get();
  args.bias = row;
  args.input_format = arguments.text("input_format");
  args.epilogue = arguments.text("epilogue");
  args.accumulate = arguments.text("accumulate");
  const char* backend = arguments.text("backend");
  weight.take_extra_parts(arguments);
  weight.take_bits();
  Call("linear", backend, left.data->device).run(nb_linear_workspace, nb_linear, args);
  return result;
}

Object experts(Arguments& arguments) {
  const Tensor out("out", arguments.object(), Form::output_rows);
  const Tensor input("input", arguments.object(), Form::rows);
  const Tensor indices("indices", arguments.object(), Form::rows);
  const Tensor weights("weights", arguments.object(), Form::rows);
  Matrix gate_up("gate_up", arguments);
  Matrix down("down", arguments);
  const Tensor gate_up_bias("gate_up_bias", arguments.object(), Form::contiguous);
  const Tensor down_bias("down_bias", arguments.object(), Form::contiguous);
  auto args = sized<nb_experts_args>();
  args.activation = arguments.text("activation");
  const std::optional<float> limit = arguments.number("limit");
  args.input_format = arguments.text("input_format");
  const char* backend = arguments.text("backend");
  for (Matrix* weight : {&gate_up, &down}) {
    weight->take_extra_parts(arguments);
    weight->take_bits();
  }
  args.input = &input.required();
  args.gate_up = gate_up.get();
  args.down = down.get();
  args.indices = indices.get();
  args.weights = weights.get();
  args.out = out.get();
  args.gate_up_bias = gate_up_bias.get();
  args.down_bias = down_bias.get();
  args.limit = limit ? &*limit : nullptr;
  Call("experts", backend, args.input->device).run(nb_experts_workspace, nb_experts, args);
  return none();
}

Object default_layer(Arguments& arguments) {
  const DLDevice device = take_device(arguments);
  int64_t size = 0;
  const DLTensor example = phantom(device, take_type(arguments), {&size, 1});
  const char* weight_format = arguments.text("weight_format");
  const nb_context context = make_context(arguments.text("backend"), device);
  nb_layer_defaults defaults{};
  check(nb_default_layer(&example, weight_format, &context, &defaults));
  return own(Py_BuildValue("szsL", defaults.weight_format, defaults.input_format, defaults.accumulate,
                           static_cast<long long>(defaults.weight_only_rows)));
}

Object default_hadamard(Arguments& arguments) {
  return own(PyLong_FromLong(nb_default_hadamard(arguments.integer("columns"))));
}

Object check_linear(Arguments& arguments) {
  const DLDevice device = take_device(arguments);
  const DLDataType dtype = take_type(arguments);
  const int64_t rows = arguments.integer("rows");
  nb_matrix weight = take_description(arguments);
  const bool has_bias = arguments.flag("bias");
  auto args = sized<nb_linear_args>();
  args.input_format = arguments.text("input_format");
  args.accumulate = arguments.text("accumulate");
  const nb_context context = make_context(arguments.text("backend"), device);

  nb_storage stored = storage_of(weight, nullptr);
  std::array input_shape{rows, weight.columns};
  std::array out_shape{rows, weight.rows};
  const DLTensor input = phantom(device, dtype, input_shape);
  const DLTensor codes = phantom(device, stored.data_type, stored.data_shape);
  const DLTensor scales = phantom(device, stored.scales_type, stored.scales_shape);
  const DLTensor out = phantom(device, dtype, out_shape);
  const DLTensor bias = phantom(device, dtype, {&weight.rows, 1});
  std::array<int64_t, 2> one{1, 1};
  const DLTensor tensor_scale = phantom(device, {kDLFloat, 32, 1}, one);

  auto left = sized<nb_matrix>();
  left.data = &input;
  weight.data = &codes;
  weight.scales = &scales;
  const nb_parts parts = parts_of(weight);
  if (parts.offsets != 0) weight.offsets = &scales;
  if (parts.tensor_scale != 0) weight.tensor_scale = &tensor_scale;
  args.input = &left;
  args.weight = &weight;
  args.out = &out;
  args.bias = has_bias ? &bias : nullptr;
  size_t bytes = 0;
  check(nb_linear_workspace(&args, &context, &bytes));
  return none();
}

}  // namespace nb::python
