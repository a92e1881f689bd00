// RMSNorm over a head, and RoPE, of keys that the passes of attention_pack.cuh hold in registers.
#pragma once

#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/tile/float_chunk.cuh"
#include "core/rotate.hpp"

namespace nb::gpu::sm90 {

class KeyRotation {
 public:
  KeyRotation(const Rotation& rotation, int64_t dim)
      : weight_(rotation.norm_weight),
        cos_(rotation.cos),
        sin_(rotation.sin),
        epsilon_(rotation.epsilon),
        dim_(static_cast<int>(dim)),
        halves_(rotation.cos && rotation.pairing == Pairing::halves) {}

  // `width` is what the passes pad a head to.
  static bool takes(const RotationKind& kind, int64_t dim, int width) {
    return !kind.across_heads && (!kind.rope || kind.pairing == Pairing::interleaved || dim == width);
  }

  NB_HOST_DEVICE bool empty() const { return weight_.data == nullptr && cos_.data == nullptr; }

  // By a whole warp, in which `Lanes` neighbours hold a key, taking 8 channels, or zeros, in turn.
  // `key_of(row)` must exist. `Together` rows are in flight at once.
  template <class T, int Lanes, int Together, int Rows, int Chunks, class KeyOf>
  __device__ void apply(uint4 (&bits)[Rows][Chunks], int batch, KeyOf key_of) const {
    constexpr DType kType = tile::kTypeOf<T>;
    const int lane = static_cast<int>(threadIdx.x % Lanes);
    const auto start = [&](int chunk) { return (chunk * Lanes + lane) * kChunk; };
    const auto channel = [&](int chunk) { return min(start(chunk), dim_ - kChunk); };
    if (cos_.data != nullptr) {
#pragma unroll
      for (int row = Together; row < Rows; ++row) {
        const int at = min(lane * Chunks * kChunk, dim_ - 1);
        cos_.prefetch(batch, key_of(row), at);
        sin_.prefetch(batch, key_of(row), at);
      }
    }
    FloatChunk weights[Chunks];
#pragma unroll
    for (int chunk = 0; chunk < Chunks; ++chunk) weights[chunk] = weight_.load_or(1, 0, 0, channel(chunk));

    // The usual tables get a copy of this loop with no branch among its loads.
    const auto rotate = [&](auto load_angles) {
#pragma unroll Together
      for (int row = 0; row < Rows; ++row) {
        FloatChunk cos[Chunks];
        FloatChunk sin[Chunks];
        FloatChunk values[Chunks];
        float squares = 0;
#pragma unroll
        for (int chunk = 0; chunk < Chunks; ++chunk) {
          cos[chunk] = load_angles(cos_, 1, key_of(row), channel(chunk));
          sin[chunk] = load_angles(sin_, 0, key_of(row), channel(chunk));
          values[chunk] = FloatChunk::unpack(kType, bits[0][chunk]);
          squares += values[chunk].squares();
        }
        const float factor = norm_factor<Lanes>(squares);
#pragma unroll
        for (int chunk = 0; chunk < Chunks; ++chunk)
          values[chunk].apply(weights[chunk],
                              [=](float value, float weight) { return value * factor * weight; });
#pragma unroll
        for (int chunk = 0; chunk < Chunks; ++chunk) {
          FloatChunk own = values[chunk];
          if (halves_) {
            own.turn(cos[chunk], sin[chunk], other_half<Lanes>(values, chunk));
          } else {
            own.turn(cos[chunk], sin[chunk], own.turned_neighbours());
          }
          shift_in(reinterpret_cast<uint4(&)[Rows * Chunks]>(bits),
                   start(chunk) < dim_ ? own.pack(kType) : uint4{});
        }
      }
    };
    if (cos_.aligned && sin_.aligned && cos_.dtype == DType::f32) {
      return rotate([&](const Table& table, float /*absent*/, int key, int at) {
        return FloatChunk::load(table.data, DType::f32, table.index(batch, key, at));
      });
    }
    rotate([&](const Table& table, float absent, int key, int at) {
      return table.load_or(absent, batch, key, at);
    });
  }

 private:
  using FloatChunk = tile::FloatChunk;
  static constexpr int kChunk = FloatChunk::kSize;

  template <int Lanes>
  __device__ float norm_factor(float squares) const {
    squares = tile::lanes_sum(squares, Lanes);
    return weight_.data == nullptr ? 1 : rsqrtf(__fdividef(squares, static_cast<float>(dim_)) + epsilon_);
  }

  template <int Lanes, int Chunks>
  __device__ static FloatChunk other_half(const FloatChunk (&values)[Chunks], int chunk) {
    if constexpr (Chunks == 1) return values[0].turned_halves(Lanes / 2, Lanes);
    FloatChunk other = values[Chunks - 1 - chunk];
    if (chunk == 0) other.apply([](float value) { return -value; });
    return other;
  }

  // Registers have no index, so a rolled loop moves them up instead.
  template <class Item, int Count>
  __device__ static void shift_in(Item (&items)[Count], Item last) {
#pragma unroll
    for (int i = 0; i < Count; ++i) items[i] = i + 1 < Count ? items[i + 1] : last;
  }

  // [batch, keys, dim] or [dim], if present.
  struct Table {
    const void* data = nullptr;
    DType dtype = DType::f32;
    bool aligned = false;
    int64_t batch_stride = 0;
    int64_t key_stride = 0;

    explicit Table(const std::optional<TensorView>& view) {
      if (!view) return;
      data = view->data();
      dtype = view->dtype;
      aligned = view->alignment() == 16;
      if (view->rank == 1) return;
      batch_stride = view->strides[0];
      key_stride = view->strides[1];
    }

    __device__ int64_t index(int batch, int key, int channel) const {
      return batch * batch_stride + key * key_stride + channel;
    }

    __device__ void prefetch(int batch, int key, int channel) const {
      ptx::prefetch_to_l2(static_cast<const uint16_t*>(data) +
                          index(batch, key, channel) * (dtype == DType::f32 ? 2 : 1));
    }

    __device__ FloatChunk load_or(float absent, int batch, int key, int channel) const {
      if (aligned) return FloatChunk::load(data, dtype, index(batch, key, channel));
      FloatChunk chunk{};
      chunk.apply([=](float) { return absent; });
      if (data == nullptr) return chunk;
#pragma unroll 1
      for (int i = 0; i < kChunk; ++i)
        shift_in(chunk.values, tile::load_float(data, dtype, index(batch, key, channel + i)));
      return chunk;
    }
  };

  Table weight_;
  Table cos_;
  Table sin_;
  float epsilon_;
  int dim_;
  bool halves_;
};

}  // namespace nb::gpu::sm90
