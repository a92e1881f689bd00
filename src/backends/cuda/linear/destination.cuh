// The end of a linear layer, for chunks of eight columns: activation, residual and store.
#pragma once

#include "backends/cuda/linear/destination.hpp"
#include "backends/cuda/tile/activation.cuh"
#include "backends/cuda/tile/float_chunk.cuh"

namespace nb::gpu {

struct ChunkPlace {
  int token;
  int column;  // the first
  bool exists;
};

// One branch serves all the values.
template <int Count>
__device__ inline void activate_chunks(Epilogue epilogue, tile::FloatChunk* chunks) {
  const auto all = [&](Epilogue known) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      chunks[i].apply([=](float value) { return tile::activate(known, value); });
  };
  switch (epilogue) {
    case Epilogue::none:
      return;
    case Epilogue::gelu:
      return all(Epilogue::gelu);
    case Epilogue::gelu_tanh:
      return all(Epilogue::gelu_tanh);
    case Epilogue::silu:
      return all(Epilogue::silu);
    case Epilogue::relu:
      return all(Epilogue::relu);
  }
}

// The rows are aligned to 16 bytes. The residual may be the output, so all of it is read before any store.
template <int Count>
__device__ inline void store_chunks(const Destination& to, tile::FloatChunk (&chunks)[Count],
                                    const ChunkPlace (&places)[Count]) {
  const auto store_as = [&](DType type) {
    if (to.residual) {
      tile::FloatChunk terms[Count] = {};
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const int64_t index = places[i].token * to.residual_stride + places[i].column;
        if (places[i].exists) terms[i] = tile::FloatChunk::load(to.residual, type, index);
      }
#pragma unroll
      for (int i = 0; i < Count; ++i) chunks[i].apply(terms[i], [](float a, float b) { return a + b; });
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (!places[i].exists) continue;
      const float* values = chunks[i].values;
      auto* at = reinterpret_cast<uint4*>(to.data +
                                          (places[i].token * to.stride + places[i].column) * size_of(type));
      if (type == DType::f32) {
        reinterpret_cast<float4*>(at)[0] = {values[0], values[1], values[2], values[3]};
        reinterpret_cast<float4*>(at)[1] = {values[4], values[5], values[6], values[7]};
      } else {
        *at = chunks[i].pack(type);
      }
    }
  };
  if (to.type == DType::bf16) return store_as(DType::bf16);
  if (to.type == DType::f16) return store_as(DType::f16);
  store_as(DType::f32);
}

}  // namespace nb::gpu
