// How the streaming linear kernel decodes the four-bit formats that are for weights. A lane's 32 codes have
// their own scale, so it is applied to them, and what that leaves out of T's range is applied to the step's
// sum.
#pragma once

#include "backends/cuda/sm80/linear_params.hpp"
#include "backends/cuda/tile/group_scales.cuh"

namespace nb::gpu::sm80 {

// A lane's 32 codes of one row. The lanes of a quad must make theirs together.
template <class T, CodeType Code>
class GroupDecoder {
  static constexpr bool kBf16 = std::is_same_v<T, tile::bf16>;

 public:
  // Loads what the constructor takes, for the codes from `column` on: a scale and an offset, or two scales.
  __device__ static void load(const WeightGroups& groups, int64_t row, int column, uint2& stored) {
    const int64_t index = row * groups.row_scales + (column >> groups.column_shift);
    if constexpr (Code == CodeType::e2m1) {
      stored.x = tile::load_e4m3_pair(groups.scales, index);
    } else {
      stored.x = tile::load_group(groups.type, groups.scales, index);
      if (groups.offsets) stored.y = tile::load_group(groups.type, groups.offsets, index);
    }
  }

  __device__ GroupDecoder(const WeightGroups& groups, uint2 stored) {
    if constexpr (Code == CodeType::e2m1) {
      scales_ =
          kBf16 ? tile::nvfp4_factors(stored.x) : tile::decode_pair<tile::f16, CodeType::e4m3>(stored.x, 0);
      factor = kBf16 ? tile::kNvfp4Rest : 1 / tile::kE2m1InF16;
      return;
    }
    float scale = tile::group_value(groups.type, stored.x);
    float offset =
        groups.offsets ? tile::centred_offset(scale, tile::group_value(groups.type, stored.y)) : 0.0F;
    if constexpr (!kBf16) {
      // The quad's largest scale or offset gets an exponent of 10.
      uint32_t most = __float_as_uint(fmaxf(fabsf(scale), fabsf(offset)));
      most = max(most, __shfl_xor_sync(0xffffffffU, most, 1));
      most = max(most, __shfl_xor_sync(0xffffffffU, most, 2));
      const uint32_t exponent = max(most >> 23, 11U) - 10;
      factor = __uint_as_float(exponent << 23);
      scale *= __uint_as_float((254 - exponent) << 23);
      offset *= __uint_as_float((254 - exponent) << 23);
    }
    scales_ = kBf16 ? tile::split_scale(__float_as_uint(scale)) : tile::pack2<T>(0, scale);
    offsets_ = tile::pack2<T>(offset, offset);
  }

  // The `octet`th eight values, interleaved.
  __device__ uint4 decode(uint32_t word, int octet) const {
    if constexpr (Code == CodeType::e2m1) {
      const uint4 codes = kBf16 ? tile::spread_e2m1_interleaved(word) : tile::spread_e2m1_to_f16(word);
      return tile::multiply8<T>(codes, tile::both_halves(scales_, octet / 2));
    } else {
      const auto value = [&](uint32_t codes) {
        using tile::detail::fma2;
        return fma2<T>(codes, tile::both_halves(scales_, 1),
                       kBf16 ? fma2<T>(codes, tile::both_halves(scales_, 0), offsets_) : offsets_);
      };
      const uint4 codes = tile::decode_int4_interleaved<T>(word);
      return {value(codes.x), value(codes.y), value(codes.z), value(codes.w)};
    }
  }

  float factor = 1;  // of the sum

 private:
  uint32_t scales_ = 0;
  uint32_t offsets_ = 0;
};

}  // namespace nb::gpu::sm80
