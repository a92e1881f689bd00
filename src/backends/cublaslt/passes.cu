#include "backends/cublaslt/passes.hpp"
#include "backends/vendor/elementwise.cuh"
#include "backends/vendor/scale_tiles.hpp"

namespace nb::cublaslt {
namespace {

using vendor::ScaleTiles;

struct CopyRows {
  const uint8_t* from;
  uint8_t* to;
  int64_t rows, row_bytes, pitch;

  __device__ void operator()(int64_t index) const {
    const int64_t row = index / row_bytes;
    to[index] = row < rows ? from[row * pitch + index % row_bytes] : 0;
  }
};

// One operand's scales: `rows` by `columns` before, `padded_rows` by `padded_columns` after.
struct ArrangeSide {
  enum class Order : uint8_t { repeated, by_row, by_column, tiles };

  Order order;
  const void* from;
  void* to;
  int64_t rows, columns, padded_rows, padded_columns;

  NB_HOST_DEVICE int64_t count() const { return padded_rows * padded_columns; }

  __device__ void operator()(int64_t index) const {
    const bool by_column = order == Order::by_column;
    const int64_t row = by_column ? index % padded_rows : index / padded_columns;
    const int64_t column = by_column ? index / padded_rows : index % padded_columns;
    const int64_t source = order == Order::repeated ? 0 : row * columns + column;
    const bool inside = order == Order::repeated || (row < rows && column < columns);
    if (order == Order::tiles) {
      static_cast<uint8_t*>(to)[ScaleTiles{padded_rows, padded_columns}.offset(row, column)] =
          inside ? static_cast<const uint8_t*>(from)[source] : 0;
    } else {
      static_cast<float*>(to)[index] = inside ? static_cast<const float*>(from)[source] : 0;
    }
  }
};

ArrangeSide arrangement(const MatrixView& matrix, Scaling scaling, int64_t rows, void* to) {
  using enum ArrangeSide::Order;
  const Format& format = *matrix.format;
  const int64_t scale_rows = format.scale_rows(matrix.rows);
  const int64_t columns = format.scale_columns(matrix.columns);
  const auto arranged = [&](ArrangeSide::Order order, int64_t padded_rows, int64_t padded_columns) {
    return ArrangeSide{order, matrix.scales.data(), to, scale_rows, columns, padded_rows, padded_columns};
  };
  switch (format.id) {
    case FormatId::fp8_tensor:
      return arranged(repeated, scaling == Scaling::row ? rows : 1, 1);
    case FormatId::fp8_block:
      return arranged(by_row, scale_rows, round_up(columns, 4));
    case FormatId::mxfp8: {
      const ScaleTiles padded = ScaleTiles::of(rows, matrix.columns);
      return arranged(tiles, padded.rows, padded.columns);
    }
    default:
      return arranged(by_column, rows, columns);
  }
}

struct ArrangeBoth {
  ArrangeSide input, weight;

  __device__ void operator()(int64_t index) const {
    if (index < input.count()) {
      input(index);
    } else {
      weight(index - input.count());
    }
  }
};

__device__ float activate(Epilogue epilogue, float x) {
  switch (epilogue) {
    case Epilogue::gelu:
      return x * normcdff(x);
    case Epilogue::gelu_tanh:
      return 0.5f * x * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x)));
    case Epilogue::silu:
      return x / (1 + expf(-x));
    case Epilogue::relu:
      return x < 0 ? 0 : x;
    default:
      return x;
  }
}

struct Finish {
  const void* sums;
  bool integer;
  int64_t n;
  const float* input_scales = nullptr;
  const float* weight_scales = nullptr;
  int input_step = 0, weight_step = 0;  // 0 for one scale per tensor
  const void* bias = nullptr;
  DType bias_dtype = DType::f32;
  Epilogue epilogue;
  const void* residual = nullptr;
  int64_t residual_stride = 0;
  void* out;
  int64_t out_stride;
  DType out_dtype;

  __device__ void operator()(int64_t index) const {
    const int64_t row = index / n;
    const int64_t column = index % n;
    float value = integer ? static_cast<float>(static_cast<const int32_t*>(sums)[index])
                          : static_cast<const float*>(sums)[index];
    if (input_scales) value = value * weight_scales[column * weight_step] * input_scales[row * input_step];
    if (bias) value += vendor::load_float(bias, bias_dtype, column);
    value = activate(epilogue, value);
    if (residual) value += vendor::load_float(residual, out_dtype, row * residual_stride + column);
    vendor::store_float(out, out_dtype, row * out_stride + column, value);
  }
};

}  // namespace

void copy_rows(const MatrixView& from, void* to, int64_t rows, void* stream) {
  const int64_t row_bytes = from.columns * size_of(from.data.dtype);
  const CopyRows copy{from.data.data<uint8_t>(), static_cast<uint8_t*>(to), from.rows, row_bytes,
                      from.data.pitch(0)};
  vendor::for_each(rows * row_bytes, copy, stream);
}

int64_t arranged_bytes(const MatrixView& matrix, Scaling scaling, int64_t rows) {
  return arrangement(matrix, scaling, rows, nullptr).count() * size_of(matrix.format->scale_dtype());
}

void arrange_scales(const LinearArgs& args, Scaling scaling, int64_t m, void* input_scales,
                    void* weight_scales, void* stream) {
  const ArrangeBoth both{arrangement(args.input, scaling, m, input_scales),
                         arrangement(args.weight, scaling, args.weight.rows, weight_scales)};
  vendor::for_each(both.input.count() + both.weight.count(), both, stream);
}

void finish(const LinearArgs& args, const void* sums, DType sums_dtype, bool apply_scales, void* stream) {
  Finish pass{.sums = sums,
              .integer = sums_dtype == DType::i32,
              .n = args.weight.rows,
              .epilogue = args.epilogue,
              .out = args.out.data(),
              .out_stride = args.out.strides[0],
              .out_dtype = args.out.dtype};
  if (apply_scales) {
    pass.input_scales = args.input.scales.data<float>();
    pass.weight_scales = args.weight.scales.data<float>();
    pass.input_step = args.input.format->block_rows;
    pass.weight_step = args.weight.format->block_rows;
  }
  if (args.bias) {
    pass.bias = args.bias->data();
    pass.bias_dtype = args.bias->dtype;
  }
  if (args.residual) {
    pass.residual = args.residual->data();
    pass.residual_stride = args.residual->strides[0];
  }
  vendor::for_each(args.input.rows * args.weight.rows, pass, stream);
}

}  // namespace nb::cublaslt
