#include "backends/cuda/sm90/linear/codes.hpp"

#include <bit>

#include "backends/cuda/runtime/tensor_map.hpp"

namespace nb::gpu::linear {
namespace {

Factors factors_of(const MatrixView& matrix) {
  if (matrix.format && matrix.format->has_tensor_scale())
    return {matrix.tensor_scale.data<const float>(), matrix.tensor_scale.sizes[0] == 1 ? 0 : 1};
  if (!matrix.format || matrix.format->block_columns != Format::kWhole) return {};
  return {matrix.scales.data<const float>(), matrix.format->block_rows == Format::kWhole ? 0 : 1};
}

int shift_of(int block) {
  return block == Format::kWhole ? 31 : std::countr_zero(static_cast<unsigned>(block));
}

}  // namespace

Codes codes_of(const MatrixView& matrix) {
  Codes codes{matrix.data.data<const uint8_t>(), matrix.data.pitch(0), static_cast<int>(matrix.rows),
              static_cast<int>(matrix.columns)};
  if (matrix.format) {
    codes.format = *matrix.format;
    codes.scales = matrix.scales.data();
    if (codes.format.has_offsets()) codes.offsets = matrix.offsets.data();
    codes.row_scales = static_cast<int>(codes.format.scale_columns(matrix.columns));
    codes.row_shift = shift_of(codes.format.block_rows);
    codes.column_shift = shift_of(codes.format.block_columns);
  }
  return codes;
}

Weights weights_of(const LinearArgs& args) {
  return {codes_of(args.weight), args.up ? codes_of(*args.up) : Codes()};
}

Output output_of(const LinearArgs& args) {
  Output output{.rows = static_cast<int>(args.out.sizes[0]),
                .columns = static_cast<int>(args.out.sizes[1]),
                .data = args.out.data(),
                .stride = args.out.strides[0],
                .dtype = args.out.dtype,
                .aligned = args.out.alignment() == 16,
                .activation = args.epilogue,
                .gated = args.up.has_value(),
                .row_factors = factors_of(args.input),
                .column_factors = factors_of(args.weight)};
  if (args.bias) {
    output.bias = args.bias->data();
    output.bias_dtype = args.bias->dtype;
  }
  if (args.up) output.up_factors = factors_of(*args.up);
  if (args.up_bias) output.up_bias = args.up_bias->data();
  if (args.residual) {
    output.residual = args.residual->data();
    output.residual_stride = args.residual->strides[0];
  }
  return output;
}

CUtensorMap map_rows(const Codes& codes, int64_t row_bytes, int box_bytes, int box_rows) {
  return make_tensor_map(codes.data, 1, box_bytes,
                         {{row_bytes, 0, box_bytes}, {codes.rows, codes.pitch, box_rows}});
}

}  // namespace nb::gpu::linear
