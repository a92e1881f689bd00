// Decoders: from a format's codes and block scales to what tensor cores take.
#pragma once

#include "backends/cuda/ptx/global.cuh"
#include "backends/cuda/sm90/linear/codes.hpp"
#include "backends/cuda/tile/decode.cuh"

namespace nb::gpu::linear {

// Scales of whole rows are left to the epilogue. The others need bf16's range.
enum class Scaling : uint8_t { none, e8m0, f32 };

template <class T, CodeType Code, Scaling Scale>
struct Decoder {
  static constexpr int kBits = code_bits(Code);

  // The stored scale of the element at (row, column), which may lie past the matrix's edges.
  __device__ static uint32_t load_scale(const Codes& codes, int row, int column) {
    const uint32_t index =
        static_cast<uint32_t>(min(row, codes.rows - 1) >> codes.row_shift) * codes.row_scales +
        min(column >> codes.column_shift, codes.row_scales - 1);
    if constexpr (Scale == Scaling::e8m0)
      return ptx::load_cached(static_cast<const uint8_t*>(codes.scales) + index);
    if constexpr (Scale == Scaling::f32)
      return ptx::load_cached(static_cast<const uint32_t*>(codes.scales) + index);
    return 0;
  }

  // An MX scale twice over, or an f32 one split in two.
  __device__ static uint32_t pack_scale(uint32_t stored) {
    if constexpr (Scale == Scaling::e8m0) {
      const float scale = decode_e8m0(stored);
      return tile::pack2<T>(scale, scale);
    }
    return tile::split_scale(stored);
  }

  // Eight codes: all of `words` if they have 8 bits, else its first word.
  __device__ static void eight(uint32_t (&pairs)[4], uint2 words, uint32_t scale) {
    const uint4 codes = tile::decode8<T, Code>(words);
    pairs[0] = scaled(codes.x, scale);
    pairs[1] = scaled(codes.y, scale);
    pairs[2] = scaled(codes.z, scale);
    pairs[3] = scaled(codes.w, scale);
  }

 private:
  __device__ static uint32_t scaled(uint32_t codes, uint32_t scale) {
    if constexpr (Scale == Scaling::e8m0) return tile::multiply2<T>(codes, scale);
    if constexpr (Scale == Scaling::f32) {
      return tile::detail::fma2<T>(codes, __byte_perm(scale, 0, 0x3232),
                                   tile::multiply2<T>(codes, __byte_perm(scale, 0, 0x1010)));
    }
    return codes;
  }
};

// MXFP4 codes as e4m3, under the scale of their block over the factor of their row.
struct Fp4AsFp8 {
  // The eight magnitudes, where the code for 1 stands for `one`.
  __device__ static uint2 table(float one) {
    return {tile::pack4_e4m3(0, 0.5F * one, one, 1.5F * one),
            tile::pack4_e4m3(2 * one, 3 * one, 4 * one, 6 * one)};
  }

  // The low four nibbles. A nibble's top bit makes prmt spread the chosen byte's sign, which gives 0xff for
  // 0x80.
  __device__ static uint32_t four(uint32_t nibbles, uint2 table) {
    const uint32_t signs = tile::detail::permute(0x80808080U, 0x80808080U, nibbles) << 1;
    return tile::detail::mask_or(signs, 0x80808080U,
                                 tile::detail::permute(table.x, table.y, nibbles & 0x7777));
  }
};

// Calls `use` with the format's Decoder.
template <class T, class Use>
__device__ inline void with_decoder(const Format& format, Use use) {
  constexpr bool kTakesBlocks = std::is_same_v<T, tile::bf16>;
  visit_format(format.id, [&]<CodeType Code, ScaleType Scale>() {
    if constexpr (Scale == ScaleType::e8m0) {
      if constexpr (kTakesBlocks) use(Decoder<T, Code, Scaling::e8m0>());
    } else if constexpr (Scale != ScaleType::e4m3) {
      static_assert(Scale == ScaleType::f32);
      if constexpr (kTakesBlocks) {
        if (format.block_columns != Format::kWhole) return use(Decoder<T, Code, Scaling::f32>());
      }
      use(Decoder<T, Code, Scaling::none>());
    }
  });
}

}  // namespace nb::gpu::linear
