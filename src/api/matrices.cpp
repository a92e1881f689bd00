// The entry points that size, check and convert quantized matrices.
#include "api/guard.hpp"
#include "api/overlap.hpp"
#include "api/staging.hpp"
#include "core/error.hpp"
#include "core/host.hpp"
#include "dispatch/backends.hpp"

namespace nb::api {
namespace {

void describe_storage(std::string_view op, const nb_matrix* matrix, const Packer* packer,
                      nb_storage* storage) {
  const Label label{op, "matrix"};
  MatrixView view = read_format(label, read_struct(label, matrix));
  if (packer) view = packed_views(view, *packer);
  required({op, "storage"}, storage) = {
      name(view.layout).data(),  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal
      dlpack_type(view.data.dtype),
      {view.data.sizes[0], view.data.sizes[1]},
      dlpack_type(view.scales.dtype),
      {view.scales.sizes[0], view.scales.sizes[1]}};
}

MatrixView quantized_on_host(std::string_view op, std::string_view argument, const nb_matrix* matrix,
                             Descriptors& descriptors) {
  const MatrixView view = descriptors.matrix(argument, matrix);
  if (!view.format) fail_null({op, argument, "format"});
  expect_matrix({op, argument}, view);
  descriptors.expect_host();
  return view;
}

void repack(const nb_matrix* source, const nb_matrix* target, const nb_context* context) {
  constexpr std::string_view kOp = "repack";
  const int threads = read_context(kOp, context).threads;
  Descriptors descriptors(kOp);
  MatrixView from = quantized_on_host(kOp, "from", source, descriptors);
  MatrixView to = quantized_on_host(kOp, "to", target, descriptors);
  if (to.format != from.format || to.rows != from.rows || to.columns != from.columns) {
    fail(NB_INVALID_VALUE, "repack: to is {} [{}, {}]; expected {} [{}, {}], as from is",
         format_label(*to.format), to.rows, to.columns, format_label(*from.format), from.rows, from.columns);
  }
  expect_sound_memory(kOp, descriptors, [&](const auto& use) {
    for_each_tensor("from", from, Access::read, use);
    for_each_tensor("to", to, Access::write, use);
  });
  if (from.format->has_tensor_scale()) {
    Expect({kOp, "to", "tensor_scale"}, to.tensor_scale).shape({from.tensor_scale.sizes[0], 1}, "from's");
    copy_elements(to.tensor_scale, from.tensor_scale);
  }
  if (from.layout == to.layout) {
    copy_elements(to.data, from.data);
    copy_elements(to.scales, from.scales);
    if (from.format->has_offsets()) copy_elements(to.offsets, from.offsets);
  } else if (from.layout == Layout::plain) {
    find_packer(to.layout)->pack(from, to, threads);
  } else if (to.layout == Layout::plain) {
    find_packer(from.layout)->unpack(from, to, threads);
  } else {
    fail(NB_UNSUPPORTED, "repack: from is {} and to is {}; go through plain", name(from.layout),
         name(to.layout));
  }
}

void dequantize_matrix(const nb_matrix* source, const DLTensor* target, const nb_context* context) {
  constexpr std::string_view kOp = "dequantize";
  const int threads = read_context(kOp, context).threads;
  Descriptors descriptors(kOp);
  MatrixView from = quantized_on_host(kOp, "from", source, descriptors);
  if (from.layout != Layout::plain)
    fail(NB_INVALID_VALUE, "dequantize: from has layout {}; expected plain", name(from.layout));
  const TensorView out = descriptors.rows("out", target);
  descriptors.expect_host();
  Expect({kOp, "out"}, out).floats().shape({from.rows, from.columns}, "from's rows and columns");
  expect_sound_memory(kOp, descriptors, [&](const auto& use) {
    for_each_tensor("from", from, Access::read, use);
    use("out", out, Access::write);
  });
  dequantize(from, out, threads);
}

}  // namespace
}  // namespace nb::api

using nb::api::guard;

nb_status nb_format_parts(const char* format, nb_parts* parts) {
  using nb::api::required;
  return guard([&] {
    const nb::Format parsed = nb::parse_format("format", &required({"format_parts", "format"}, format));
    required({"format_parts", "parts"}, parts) = {parsed.has_offsets(), parsed.has_tensor_scale()};
  });
}

nb_status nb_plain_storage(const nb_matrix* matrix, nb_storage* storage) {
  return guard([&] { nb::api::describe_storage("plain_storage", matrix, nullptr, storage); });
}

nb_status nb_packed_storage(const nb_matrix* matrix, const char* backend, nb_storage* storage) {
  return guard([&] {
    const nb::Backend& reader = nb::find_backend(&nb::api::required({"packed_storage", "backend"}, backend));
    nb::api::describe_storage("packed_storage", matrix, reader.packer, storage);
  });
}

nb_status nb_validate_matrix(const nb_matrix* matrix) {
  return guard([&] {
    nb::expect_matrix({"validate", "matrix"}, nb::api::Descriptors("validate").matrix("matrix", matrix));
  });
}

nb_status nb_repack(const nb_matrix* from, const nb_matrix* to, const nb_context* context) {
  return guard([&] { nb::api::repack(from, to, context); });
}

nb_status nb_dequantize(const nb_matrix* from, const DLTensor* out, const nb_context* context) {
  return guard([&] { nb::api::dequantize_matrix(from, out, context); });
}
