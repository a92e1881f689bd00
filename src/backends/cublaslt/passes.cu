#include "backends/cublaslt/passes.hpp"
#include "backends/cuda/linear/destination.cuh"
#include "backends/vendor/elementwise.cuh"
#include "backends/vendor/scale_tiles.hpp"

namespace nb::cublaslt {
namespace {

using gpu::tile::FloatChunk;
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
  enum class Order : uint8_t { repeated, by_row, by_column, tiles, e4m3_tiles };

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
    if (order == Order::tiles || order == Order::e4m3_tiles) {
      constexpr uint8_t kMinusZero = 0x80;
      constexpr uint8_t kNan = 0x7f;
      const uint8_t scale = inside ? static_cast<const uint8_t*>(from)[source] : 0;
      static_cast<uint8_t*>(to)[ScaleTiles{padded_rows, padded_columns}.offset(row, column)] =
          order == Order::e4m3_tiles && scale > kMinusZero ? kNan : scale;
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
    case FormatId::mxfp8:
    case FormatId::nvfp4:
      return arranged(format.id == FormatId::nvfp4 ? e4m3_tiles : tiles, round_up(rows, ScaleTiles::kRows),
                      round_up(columns, ScaleTiles::kColumns));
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

struct WriteFactors {
  const float* input_scale;
  const float* weight_scale;
  bool residual;
  float* to;

  __device__ void operator()(int64_t /*index*/) const {
    to[0] = *input_scale * *weight_scale;
    to[1] = residual ? 1 : 0;
  }
};

struct Finish {
  Sums sums;
  int m, n;
  const void* bias;  // null for none
  DType bias_type;
  gpu::Destination out;

  __device__ float bias_at(int column) const {
    return bias ? gpu::tile::load_float(bias, bias_type, column) : 0.0F;
  }
  __device__ float value_of(float bits) const {
    return sums.dtype == DType::i32 ? static_cast<float>(__float_as_int(bits)) : bits;
  }
};

struct FinishElements : Finish {
  __device__ void operator()(int64_t index) const {
    const int64_t token = index / n;
    const auto column = static_cast<int>(index % n);
    const float sum = value_of(static_cast<const float*>(sums.data)[index]);
    float value = gpu::tile::activate(out.epilogue, fmaf(sum * sums.column_factors.at(column),
                                                         sums.token_factors.at(token), bias_at(column)));
    if (out.residual)
      value += gpu::tile::load_float(out.residual, out.type, token * out.residual_stride + column);
    gpu::tile::store_float(out.data, out.type, token * out.stride + column, value);
  }
};

// A thread takes eight columns of a few tokens, which share the columns' factors and biases.
struct FinishChunks : Finish {
  static constexpr int kTokens = 4;

  __device__ void operator()(int64_t index) const {
    const unsigned row_chunks = n / FloatChunk::kSize;
    const auto first = static_cast<int>(static_cast<unsigned>(index) / row_chunks * kTokens);
    const auto column = static_cast<int>(static_cast<unsigned>(index) % row_chunks * FloatChunk::kSize);
    FloatChunk chunks[kTokens];
    gpu::ChunkPlace places[kTokens];
    float token_factors[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      places[i] = {min(first + i, m - 1), column, first + i < m};
      chunks[i] = FloatChunk::load(sums.data, DType::f32, int64_t{places[i].token} * n + column);
      token_factors[i] = sums.token_factors.at(places[i].token);
    }
#pragma unroll
    for (int j = 0; j < FloatChunk::kSize; ++j) {
      const float factor = sums.column_factors.at(column + j);
      const float term = bias_at(column + j);
#pragma unroll
      for (int i = 0; i < kTokens; ++i)
        chunks[i].values[j] = fmaf(value_of(chunks[i].values[j]) * factor, token_factors[i], term);
    }
    gpu::activate_chunks<kTokens>(out.epilogue, chunks);
    gpu::store_chunks(out, chunks, places);
  }
};

}  // namespace

void copy_rows(const MatrixView& from, void* to, int64_t rows, void* stream) {
  const int64_t row_bytes =
      from.format ? from.format->row_bytes(from.columns) : from.columns * size_of(from.data.dtype);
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

void write_factors(const LinearArgs& args, float* factors, void* stream) {
  const WriteFactors pass{args.input.tensor_scale.data<float>(), args.weight.tensor_scale.data<float>(),
                          args.residual.has_value(), factors};
  vendor::for_each(1, pass, stream);
}

void finish(const LinearArgs& args, const Sums& sums, void* stream) {
  const int64_t m = args.input.rows;
  const int64_t n = args.weight.rows;
  const Finish pass{sums,
                    static_cast<int>(m),
                    static_cast<int>(n),
                    args.bias ? args.bias->data() : nullptr,
                    args.bias ? args.bias->dtype : DType::f32,
                    gpu::Destination::of(args)};
  const bool aligned = args.out.alignment() == 16 && (!args.residual || args.residual->alignment() == 16);
  if (aligned && n % FloatChunk::kSize == 0) {
    vendor::for_each(ceil_div(m, FinishChunks::kTokens) * (n / FloatChunk::kSize), FinishChunks{pass},
                     stream);
  } else {
    vendor::for_each(m * n, FinishElements{pass}, stream);
  }
}

}  // namespace nb::cublaslt
