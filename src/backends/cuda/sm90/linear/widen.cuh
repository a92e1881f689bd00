// Quantized values as 16-bit floats: the scales of blocks, and one instantiation per format.
#pragma once

#include "backends/cuda/sm90/linear/codes.hpp"
#include "backends/cuda/tile/decode.cuh"

namespace nb::gpu::linear {

// Scales of whole rows are left to the epilogue. The others need bf16's range.
enum class Scaling : uint8_t { none, e8m0, f32 };

template <class T, CodeType Code, Scaling Scale>
struct Decoder {
  using Element = T;
  static constexpr int kBits = tile::code_bits(Code);
  static constexpr bool kScaled = Scale != Scaling::none;

  // The stored scale of the element at (row, column), which may lie past the matrix's edges.
  __device__ static uint32_t load_scale(const Codes& codes, int row, int column) {
    const uint32_t index =
        static_cast<uint32_t>(min(row, codes.rows - 1) >> codes.row_shift) * codes.row_scales +
        min(column >> codes.column_shift, codes.row_scales - 1);
    if constexpr (Scale == Scaling::e8m0) return __ldca(static_cast<const uint8_t*>(codes.scales) + index);
    if constexpr (Scale == Scaling::f32) return __ldca(static_cast<const uint32_t*>(codes.scales) + index);
    return 0;
  }

  // An MX scale twice over, or an f32 one as the sum of two bf16, so that a value is rounded only once.
  __device__ static uint32_t pack_scale(uint32_t stored) {
    if constexpr (Scale == Scaling::e8m0) {
      const float scale = decode_e8m0(stored);
      return tile::pack2<T>(scale, scale);
    }
    const float high = __uint_as_float(stored & 0xffff0000U);
    return tile::pack2<T>(__uint_as_float(stored) - high, high);
  }

  __device__ static uint32_t pair(uint32_t word, int index, uint32_t scale) {
    const uint32_t codes = tile::decode_pair<T, Code>(word, index);
    if constexpr (Scale == Scaling::e8m0) return tile::multiply2<T>(codes, scale);
    if constexpr (Scale == Scaling::f32) {
      return tile::detail::fma2<T>(codes, __byte_perm(scale, 0, 0x3232),
                                   tile::multiply2<T>(codes, __byte_perm(scale, 0, 0x1010)));
    }
    return codes;
  }
};

// Calls `use` with the format's Decoder.
template <class T, class Use>
__device__ inline void with_decoder(const Format& format, Use use) {
  if constexpr (std::is_same_v<T, tile::bf16>) {
    if (format.scale == ScaleType::e8m0) {
      if (format.code == CodeType::e2m1) return use(Decoder<T, CodeType::e2m1, Scaling::e8m0>());
      return use(Decoder<T, CodeType::e4m3, Scaling::e8m0>());
    }
    if (format.block_columns != Format::kWhole) {
      if (format.code == CodeType::int4) return use(Decoder<T, CodeType::int4, Scaling::f32>());
      if (format.code == CodeType::int8) return use(Decoder<T, CodeType::int8, Scaling::f32>());
      return use(Decoder<T, CodeType::e4m3, Scaling::f32>());
    }
  }
  if (format.code == CodeType::int4) return use(Decoder<T, CodeType::int4, Scaling::none>());
  if (format.code == CodeType::int8) return use(Decoder<T, CodeType::int8, Scaling::none>());
  use(Decoder<T, CodeType::e4m3, Scaling::none>());
}

}  // namespace nb::gpu::linear
