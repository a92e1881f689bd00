// The epilogue for kernels that hold their sums in rows, and store them with ordinary instructions.
#pragma once

#include <optional>

#include "backends/cuda/sm90/linear/output.hpp"
#include "backends/cuda/tile/activation.cuh"
#include "backends/cuda/tile/element.cuh"

namespace nb::gpu::linear {

// A column's factor and bias, or those of its second sum.
__device__ inline float2 column_terms(const Output& output, int column, bool up) {
  const void* bias = up ? output.up_bias : output.bias;
  return {(up ? output.up_factors : output.column_factors)[column],
          bias ? tile::load_float(bias, output.bias_dtype, column) : 0.0F};
}

// Four adjacent columns of the output, from a multiple of four. Some may lie past its edge.
class QuadWriter {
 public:
  struct Row {
    int index;
    float factor;
    float residual[4];
  };

  // `first_weight` is the weight's row for column 0.
  __device__ QuadWriter(const Output& output, int column, int first_weight = 0)
      : output_(output), column_(column), whole_(output.aligned && column + 4 <= output.columns) {
    load_terms(terms_, output.column_factors, output.bias, first_weight);
    if (output.gated) load_terms(up_terms_, output.up_factors, output.up_bias, first_weight);
  }

  // Apart from `write`, so that a caller can have several rows' loads in flight.
  __device__ Row read(int index) const {
    Row row{index, output_.row_factors[index], {}};
    if (output_.residual)
      load(row.residual, output_.residual, output_.dtype, index * output_.residual_stride);
    return row;
  }

  // `up` is the second sums of a gated output.
  __device__ void write(const Row& row, float4 sums, std::optional<float4> up = {}) const {
    float values[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int index = 0; index < 4; ++index)
      values[index] = values[index] * terms_[index].x * row.factor + terms_[index].y;
    if (output_.activation != Epilogue::none) {
#pragma unroll
      for (float& value : values) value = tile::activate(output_.activation, value);
    }
    if (up) {
      const float seconds[4] = {up->x, up->y, up->z, up->w};
#pragma unroll
      for (int index = 0; index < 4; ++index)
        values[index] *= seconds[index] * up_terms_[index].x * row.factor + up_terms_[index].y;
    }
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const bool deferred = output_.defers && (isnan(row.factor) || isnan(terms_[index].x));
      values[index] = (deferred ? 0.0F : values[index]) + row.residual[index];
    }
    const int64_t first = row.index * output_.stride + column_;
    if (!whole_) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        if (column_ + index < output_.columns)
          tile::store_float(output_.data, output_.dtype, first + index, values[index]);
      }
    } else if (output_.dtype == DType::f32) {
      static_cast<float4*>(output_.data)[first / 4] = {values[0], values[1], values[2], values[3]};
    } else {
      static_cast<uint2*>(output_.data)[first / 4] = {tile::pack2(output_.dtype, values[0], values[1]),
                                                      tile::pack2(output_.dtype, values[2], values[3])};
    }
  }

  // Most outputs are 16-bit floats with only factors and a bias, which take far fewer instructions.
  __device__ static bool is_plain(const Output& output, int end_column) {
    return output.aligned && end_column <= output.columns && output.dtype != DType::f32 &&
           output.activation == Epilogue::none && !output.residual && !output.gated && !output.defers;
  }
  __device__ void write_plain(int row, float factor, float4 sums) const {
    const auto value = [&](float sum, int index) { return sum * terms_[index].x * factor + terms_[index].y; };
    *reinterpret_cast<uint2*>(static_cast<uint16_t*>(output_.data) + row * output_.stride + column_) = {
        tile::pack2(output_.dtype, value(sums.x, 0), value(sums.y, 1)),
        tile::pack2(output_.dtype, value(sums.z, 2), value(sums.w, 3))};
  }

 private:
  __device__ int within(int index) const { return min(column_ + index, output_.columns - 1); }

  __device__ void load_terms(float2 (&terms)[4], const Factors& factors, const void* bias, int first) const {
    float biases[4] = {};
    if (bias) load(biases, bias, output_.bias_dtype, first);
#pragma unroll
    for (int index = 0; index < 4; ++index) terms[index] = {factors[first + within(index)], biases[index]};
  }

  // From the row at `start`. The type is settled first, so that the four loads are in flight together.
  __device__ void load(float (&values)[4], const void* base, DType dtype, int64_t start) const {
    const auto load_as = [&](DType type) {
#pragma unroll
      for (int index = 0; index < 4; ++index)
        values[index] = tile::load_float(base, type, start + within(index));
    };
    if (dtype == DType::f32) return load_as(DType::f32);
    load_as(dtype == DType::bf16 ? DType::bf16 : DType::f16);
  }

  const Output& output_;
  int column_;
  bool whole_;
  float2 terms_[4];  // a factor and a bias
  float2 up_terms_[4] = {};
};

__device__ inline void add_to(float4& sum, float4 term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

// Adds `count` partial sums in order, with several loads in flight.
template <class Load>
__device__ inline float4 add_in_order(int count, Load load) {
  constexpr int kBatch = 8;
  float4 sum{};
  for (int first = 0; first < count; first += kBatch) {
    float4 parts[kBatch] = {};
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      if (first + index < count) parts[index] = load(first + index);
    }
#pragma unroll
    for (const float4& part : parts) add_to(sum, part);
  }
  return sum;
}

}  // namespace nb::gpu::linear
