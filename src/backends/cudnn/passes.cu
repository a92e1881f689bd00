#include <cuda_fp8.h>

#include <cfloat>
#include <cmath>

#include "backends/cudnn/passes.hpp"
#include "backends/vendor/elementwise.cuh"
#include "backends/vendor/scale_tiles.hpp"

namespace nb::cudnn {
namespace {

using vendor::ScaleTiles;

constexpr int kPiece = 8;  // elements per thread: 16 bytes of a 16-bit tensor
constexpr float kLargestCode = 448;
constexpr float kWeightInverse = 256;  // takes the softmax's weights, at most 1, to the top of e4m3

struct Piece {
  float values[kPiece];
};

struct Place {
  int64_t batch, head, token, channel;
};

// A 16-bit [batch, heads, tokens, dim] tensor.
struct Tensor {
  uint16_t* data;
  DType dtype;
  int64_t heads, tokens, dim, pieces;
  int64_t batch_stride, head_stride, token_stride;

  explicit Tensor(const TensorView& view)
      : data(view.data<uint16_t>()),
        dtype(view.dtype),
        heads(view.sizes[1]),
        tokens(view.sizes[2]),
        dim(view.sizes[3]),
        pieces(view.elements() / kPiece),
        batch_stride(view.strides[0]),
        head_stride(view.strides[1]),
        token_stride(view.strides[2]) {}

  __device__ Place place(int64_t piece) const {
    const int64_t row = piece * kPiece / dim;
    return {row / tokens / heads, row / tokens % heads, row % tokens, piece * kPiece % dim};
  }
  __device__ uint16_t* at(const Place& place) const {
    return data + place.batch * batch_stride + place.head * head_stride + place.token * token_stride +
           place.channel;
  }
};

__device__ void store(void* to, DType dtype, const Piece& piece) {
  uint4 bits;
  for (int i = 0; i < kPiece; ++i) {
    gpu::tile::store_float(&bits, dtype == DType::f16 ? DType::f16 : DType::bf16, i, piece.values[i]);
  }
  *static_cast<uint4*>(to) = bits;
}

struct Reader {
  Tensor tensor;
  const int32_t* lengths;
  float factor;

  explicit Reader(const Source& source)
      : tensor(source.view), lengths(source.lengths), factor(source.factor) {}

  __device__ bool holds(const Place& place) const {
    return place.token < tensor.tokens && place.channel < tensor.dim &&
           (lengths == nullptr || place.token < lengths[place.batch]);
  }
  __device__ float element(const Place& place) const {
    return holds(place) ? factor * gpu::tile::load_float(tensor.at(place), tensor.dtype, 0) : 0;
  }
  __device__ Piece piece(int64_t index) const {
    const Place place = tensor.place(index);
    const uint4 bits = holds(place) ? *reinterpret_cast<const uint4*>(tensor.at(place)) : uint4{};
    const DType dtype = tensor.dtype == DType::f16 ? DType::f16 : DType::bf16;
    Piece piece;
    for (int i = 0; i < kPiece; ++i) piece.values[i] = factor * gpu::tile::load_float(&bits, dtype, i);
    return piece;
  }
};

// An infinity becomes NaN, where saturation would hide it.
__device__ uint8_t encode(float value, float inverse) {
  return isfinite(value) ? __nv_cvt_float_to_fp8(value * inverse, __NV_SATFINITE, __NV_E4M3) : 0x7F;
}

__device__ float finite_magnitude(float value) { return isfinite(value) ? fabsf(value) : 0; }

struct Copy {
  Reader from;
  uint4* to;

  __device__ void operator()(int64_t index) const { store(to + index, from.tensor.dtype, from.piece(index)); }
};

struct FindAmax {
  Reader from;
  float* amax;

  __device__ void operator()(int64_t index) const {
    float largest = 0;
    for (const float value : from.piece(index).values) largest = fmaxf(largest, finite_magnitude(value));
    // Non-negative floats order as their bits do. A stale read only costs a needless atomic.
    if (largest > __ldcg(amax)) atomicMax(reinterpret_cast<int*>(amax), __float_as_int(largest));
  }
};

struct DeriveScales {
  TensorScales* scales;
  bool e4m3_out;

  __device__ void operator()(int64_t /*index*/) const {
    for (int i = 0; i < 3; ++i) {
      const float amax = scales->amax[i].value;
      scales->scale[i].value = amax == 0 ? 1 : fmaxf(amax / kLargestCode, FLT_MIN);
    }
    scales->weight_scale.value = 1 / kWeightInverse;
    scales->weight_inverse.value = kWeightInverse;
    // The output is a mean of V's rows, so V's scale holds it.
    scales->out_inverse.value = e4m3_out ? 1 / scales->scale[2].value : 1;
  }
};

struct QuantizePerTensor {
  Reader from;
  const float* scale;
  uint64_t* codes;

  __device__ void operator()(int64_t index) const {
    const Piece piece = from.piece(index);
    const float inverse = 1 / *scale;
    uint64_t packed = 0;
    for (int i = 0; i < kPiece; ++i) packed |= uint64_t{encode(piece.values[i], inverse)} << (8 * i);
    codes[index] = packed;
  }
};

// One thread per scale, padding included.
struct QuantizePerBlock {
  Reader from;
  bool along_tokens;
  ScaleTiles tiles;
  uint8_t* codes;
  uint8_t* scales;

  __device__ void operator()(int64_t index) const {
    const Tensor& tensor = from.tensor;
    const int64_t matrix = index / tiles.bytes();
    const int64_t row = index % tiles.rows;
    const int64_t column = index % tiles.bytes() / tiles.rows;
    const auto place_of = [&](int i) {
      const int64_t along = column * ScaleTiles::kBlock + i;
      return Place{matrix / tensor.heads, matrix % tensor.heads, along_tokens ? along : row,
                   along_tokens ? row : along};
    };
    float amax = 0;
    for (int i = 0; i < ScaleTiles::kBlock; ++i)
      amax = fmaxf(amax, finite_magnitude(from.element(place_of(i))));
    const uint8_t biased = __nv_cvt_float_to_e8m0(amax / kLargestCode, __NV_SATFINITE, cudaRoundPosInf);
    scales[matrix * tiles.bytes() + tiles.offset(row, column)] = biased;
    for (int i = 0; i < ScaleTiles::kBlock; ++i) {
      const Place place = place_of(i);
      if (place.token >= tensor.tokens || place.channel >= tensor.dim) continue;
      codes[(matrix * tensor.tokens + place.token) * tensor.dim + place.channel] =
          encode(from.element(place), ldexpf(1, 127 - biased));
    }
  }
};

struct Lengths {
  const int32_t* given;
  int32_t queries, keys;

  explicit Lengths(const AttentionArgs& args)
      : given(args.kv_lengths ? args.kv_lengths->data<int32_t>() : nullptr),
        queries(static_cast<int32_t>(args.query.sizes[2])),
        keys(static_cast<int32_t>(args.key.sizes[2])) {}

  __device__ int32_t of(int64_t batch) const { return given ? min(max(given[batch], 0), keys) : keys; }
};

struct WriteLengths {
  Lengths lengths;
  int32_t* query_lengths;
  int32_t* key_lengths;

  __device__ void operator()(int64_t batch) const {
    query_lengths[batch] = lengths.queries;
    key_lengths[batch] = max(lengths.of(batch), 1);
  }
};

struct Finish {
  Tensor out;
  float* lse;
  Lengths lengths;
  bool bottom_right;
  const uint64_t* codes;
  const TensorScales* scales;

  __device__ void operator()(int64_t index) const {
    const Place place = out.place(index);
    const int32_t length = lengths.of(place.batch);
    Piece piece{};
    if (length == 0 || (bottom_right && place.token + length < out.tokens)) {
      if (lse && place.channel == 0) lse[index * kPiece / out.dim] = -INFINITY;
    } else if (codes) {
      const uint64_t packed = codes[index];
      for (int i = 0; i < kPiece; ++i) {
        const __half code = __nv_cvt_fp8_to_halfraw(static_cast<uint8_t>(packed >> (8 * i)), __NV_E4M3);
        piece.values[i] = __half2float(code) * scales->scale[2].value;
      }
    } else {
      return;
    }
    store(out.at(place), out.dtype, piece);
  }
};

}  // namespace

void copy(const Source& source, void* to, void* stream) {
  const Reader from(source);
  vendor::for_each(from.tensor.pieces, Copy{from, static_cast<uint4*>(to)}, stream);
}

void quantize_per_tensor(const std::array<Source, 3>& sources, const std::array<void*, 3>& codes,
                         TensorScales* scales, bool e4m3_out, void* stream) {
  gpu::check(cudaMemsetAsync(scales, 0, sizeof(TensorScales), static_cast<cudaStream_t>(stream)),
             "clearing attention's scales");
  for (int i = 0; i < 3; ++i) {
    const Reader from(sources[i]);
    vendor::for_each(from.tensor.pieces, FindAmax{from, &scales->amax[i].value}, stream);
  }
  vendor::for_each(1, DeriveScales{scales, e4m3_out}, stream);
  for (int i = 0; i < 3; ++i) {
    const Reader from(sources[i]);
    const QuantizePerTensor pass{from, &scales->scale[i].value, static_cast<uint64_t*>(codes[i])};
    vendor::for_each(from.tensor.pieces, pass, stream);
  }
}

void quantize_per_block(const Source& source, bool along_tokens, void* codes, void* scale_tiles,
                        void* stream) {
  const auto [batch, heads, tokens, dim] = source.view.sizes;
  const ScaleTiles tiles = ScaleTiles::of_head(tokens, dim, along_tokens);
  const QuantizePerBlock pass{Reader(source), along_tokens, tiles, static_cast<uint8_t*>(codes),
                              static_cast<uint8_t*>(scale_tiles)};
  vendor::for_each(batch * heads * tiles.bytes(), pass, stream);
}

void write_lengths(const AttentionArgs& args, int32_t* query_lengths, int32_t* key_lengths, void* stream) {
  vendor::for_each(args.query.sizes[0], WriteLengths{Lengths(args), query_lengths, key_lengths}, stream);
}

void finish(const AttentionArgs& args, const void* codes, const TensorScales* scales, void* stream) {
  const Finish pass{Tensor(args.out),
                    args.lse ? args.lse->data<float>() : nullptr,
                    Lengths(args),
                    args.visibility.causal && args.visibility.align == CausalAlign::bottom_right,
                    static_cast<const uint64_t*>(codes),
                    scales};
  vendor::for_each(pass.out.pieces, pass, stream);
}

}  // namespace nb::cudnn
