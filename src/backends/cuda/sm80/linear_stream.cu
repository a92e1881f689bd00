// Linear layers of up to 16 tokens, whose time is that of reading the weights.
//
// Tile: 16, 32 or 64 weight rows by 8 or 16 tokens. Weights go from global memory straight to the registers
// of the lane that decodes them, so the main loop has no shared memory and no barrier. In a step, a quad
// reads 64 bytes of each of its rows, and the inputs beside them through L1. The steps are dealt in turn to
// all warps of all splits, which add their sums in a fixed order at the end.
//
// A lane's 16 bytes are one MX block, whose scale joins the factor that decoding needs anyway. Other block
// scales hold for a whole step and are applied to its sum, except in the formats that are for weights.
//
// Limits: rows aligned to 16 bytes; K a multiple of 32; MX weights only as FP4 and with bf16.
#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/sm80/linear_output.cuh"
#include "backends/cuda/sm80/linear_stream.hpp"
#include "backends/cuda/sm80/linear_stream_groups.cuh"
#include "backends/cuda/tile/decode.cuh"

namespace nb::gpu::sm80 {
namespace {

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 90;
#endif

// T is the type of the product: the input's own, or f16 for `CodedInput` in the weights' codes. `Grouped`
// weights are in a format that is for weights.
template <class T, CodeType Code, bool CodedInput, int Tokens, int Rows, bool Grouped>
class Stream {
  static constexpr int kTiles = Rows / 16;
  static constexpr int kGroups = Tokens / 8;
  static constexpr int kAhead = 4 / kTiles;  // steps in flight
  static constexpr bool kNibbles = code_bits(Code) == 4;
  static constexpr bool kMx = Code == CodeType::e2m1 && !Grouped;
  static constexpr int kOctets = kNibbles ? 4 : 2;  // of elements, in 16 bytes of weights
  static constexpr int kInputPerByte = (kNibbles ? 2 : 1) * (CodedInput ? 1 : 2);

 public:
  float sums[kTiles][kGroups][4];

  __device__ Stream(const LinearParams& p, int64_t first_row, int split)
      : p_(p),
        stride_(kStreamStepBytes * p.splits * static_cast<int>(blockDim.x / 32)),
        first_(16 * static_cast<int>((split * blockDim.x + threadIdx.x) / 32 * 4 + threadIdx.x % 4)),
        rows_left_(static_cast<int>(min(p.weight.rows - first_row, int64_t{Rows})) - quad()),
        row_(static_cast<int>(first_row) + quad()),
        weights_(p.weight.data + (first_row + quad()) * p.weight.pitch),
        inputs_(p.input.data + quad() * p.input.pitch),
        scales_(p.weight.block_scales.data +
                ((first_row + quad()) >> p.weight.block_scales.row_shift) * p.weight.block_scales.pitch) {}

  __device__ void prefetch() const {
#pragma unroll
    for (int i = 0; i < 2 * kTiles * kAhead; ++i) {
      const int at = first_ + i / (2 * kTiles) * stride_;
      const int row = 8 * (i % (2 * kTiles));
      if (!exists(row, at)) continue;
      ptx::prefetch_to_l2(weights_ + row * p_.weight.pitch + at);
      if (has_scales()) ptx::prefetch_to_l2(scale_address(row, at));
    }
  }

  // Calls `meanwhile` once the first loads are under way.
  template <class Meanwhile>
  __device__ void run(Meanwhile meanwhile) {
    if (sweep<false>(meanwhile)) return;
    if constexpr (kMx) sweep<true>([] {});
  }

 private:
  // A lane's two rows of a 16-row tile, for one step. What is not loaded keeps an earlier value, which is
  // harmless: it meets an input of zero, or belongs to a row that does not exist.
  struct Unit {
    uint32_t words[2][4];
    std::conditional_t<kMx, uint32_t, float> scales[2];
    uint2 groups[2];
  };

  struct Inputs {
    uint4 vectors[kGroups][kInputPerByte];
  };

  __device__ static int quad() { return static_cast<int>(threadIdx.x % 32 / 4); }
  __device__ bool in_row(int at) const { return at < static_cast<int>(p_.weight.row_bytes); }
  __device__ bool exists(int row, int at) const { return row < rows_left_ && in_row(at); }
  __device__ bool has_scales() const {
    return kMx || (!CodedInput && !Grouped && p_.weight.block_scales.stage_pitch != 0);
  }

  __device__ const std::byte* scale_address(int row, int at) const {
    const BlockScales& scales = p_.weight.block_scales;
    if constexpr (kMx) return scales_ + row * scales.pitch + at / 16;
    return scales_ + (row >> scales.row_shift) * scales.pitch +
           4 * (at * (kNibbles ? 2 : 1) >> scales.column_shift);
  }

  __device__ void load(Unit& unit, int tile, int at) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * tile + 8 * half;
      ptx::load_streaming(unit.words[half], weights_ + row * p_.weight.pitch + at, exists(row, at));
      // A step's sum takes in the whole quad, so a lane past the row's end still needs its scale.
      if constexpr (Grouped) {
        if (exists(row, at))
          GroupDecoder<T, Code>::load(p_.weight_groups, row_ + row, 2 * at, unit.groups[half]);
      } else if constexpr (kMx) {
        if (exists(row, at)) unit.scales[half] = static_cast<uint32_t>(*scale_address(row, at));
      } else if (const int start = at & -kStreamStepBytes; has_scales() && exists(row, start)) {
        unit.scales[half] = *reinterpret_cast<const float*>(scale_address(row, start));
      }
    }
  }

  __device__ void load(Inputs& inputs, int at) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const bool present = 8 * group + quad() < static_cast<int>(p_.input.rows) && in_row(at);
      const auto* from =
          reinterpret_cast<const uint4*>(inputs_ + 8 * group * p_.input.pitch + at * kInputPerByte);
#pragma unroll
      for (int i = 0; i < kInputPerByte; ++i) inputs.vectors[group][i] = present ? from[i] : uint4{};
    }
  }

  // As 16-bit floats, in the order that the weights are decoded in.
  __device__ static uint4 octet_of(const Inputs& inputs, int group, int octet) {
    const uint4 vector = inputs.vectors[group][CodedInput ? 0 : octet];
    if constexpr (CodedInput)
      return tile::decode8<T, Code>(octet == 0 ? uint2{vector.x, vector.y} : uint2{vector.z, vector.w});
    return kNibbles ? tile::interleave_halves(vector) : vector;
  }

  template <bool AnyScale>
  __device__ static uint4 decode(const Unit& unit, int half, int octet) {
    const uint32_t* words = unit.words[half];
    if constexpr (kMx && AnyScale) {
      return tile::decode_mxfp4_interleaved(words[octet], decode_e8m0(unit.scales[half]));
    } else if constexpr (kMx) {
      return tile::decode_e2m1_interleaved(words[octet], unit.scales[half]);
    } else if constexpr (kNibbles) {
      return tile::decode_int4_interleaved<T>(words[octet]);
    } else {
      return tile::decode8<T, Code>({words[2 * octet], words[2 * octet + 1]});
    }
  }

  template <bool AnyScale>
  __device__ void multiply(float (&sum)[kGroups][4], const Unit& unit,
                           const uint4 (&inputs)[kGroups][kOctets]) const {
    if constexpr (Grouped) {
      const GroupDecoder<T, Code> rows[] = {{p_.weight_groups, unit.groups[0]},
                                            {p_.weight_groups, unit.groups[1]}};
      multiply(sum, inputs, {rows[0].factor, rows[1].factor},
               [&](int half, int octet) { return rows[half].decode(unit.words[half][octet], octet); });
    } else {
      multiply(sum, inputs, {static_cast<float>(unit.scales[0]), static_cast<float>(unit.scales[1])},
               [&](int half, int octet) { return decode<AnyScale>(unit, half, octet); });
    }
  }

  template <class Decode>
  __device__ static void multiply(float (&sum)[kGroups][4], const uint4 (&inputs)[kGroups][kOctets],
                                  const float (&factors)[2], Decode values_of) {
    constexpr bool kScalesSum = !kMx && !CodedInput;
    float part[kGroups][4] = {};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const uint4 upper = values_of(0, octet);
      const uint4 lower = values_of(1, octet);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4 input = inputs[group][octet];
        ptx::mma<T>(kScalesSum ? part[group] : sum[group], {upper.x, lower.x, upper.y, lower.y},
                    {input.x, input.y});
        ptx::mma<T>(kScalesSum ? part[group] : sum[group], {upper.z, lower.z, upper.w, lower.w},
                    {input.z, input.w});
      }
    }
    if constexpr (kScalesSum) {
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i)
        sum[i / 4][i % 4] = fmaf(part[i / 4][i % 4], factors[i % 4 / 2], sum[i / 4][i % 4]);
    }
  }

  // False if it met an MX scale too large to join the decoder's factor, and so has to be done again.
  template <bool AnyScale, class Meanwhile>
  __device__ bool sweep(Meanwhile meanwhile) {
    constexpr int kSteps = AnyScale ? 1 : kAhead;
    Unit units[kSteps][kTiles];
#pragma unroll
    for (int i = 0; i < kSteps * kTiles; ++i) {
      // Not by member initialisers, which nvcc 13.0 applied to only part of this array.
      Unit& unit = units[i / kTiles][i % kTiles] = Unit{{}, {1, 1}, {}};
      load(unit, i % kTiles, first_ + i / kTiles * stride_);
    }
    meanwhile();
#pragma unroll
    for (int i = 0; i < 4 * kTiles * kGroups; ++i) sums[i / 4 / kGroups][i / 4 % kGroups][i % 4] = 0;
    uint32_t largest = 0;
    for (int at = first_; in_row(at & -kStreamStepBytes);) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step, at += stride_) {
        Inputs loaded;
        load(loaded, at);
        uint4 inputs[kGroups][kOctets];
#pragma unroll
        for (int i = 0; i < kGroups * kOctets; ++i)
          inputs[i / kOctets][i % kOctets] = octet_of(loaded, i / kOctets, i % kOctets);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          Unit& unit = units[step][tile];
          if constexpr (kMx) largest = max(largest, max(unit.scales[0], unit.scales[1]));
          multiply<AnyScale>(sums[tile], unit, inputs);
          load(unit, tile, at + kSteps * stride_);
        }
      }
    }
    return !kMx || __all_sync(0xffffffffU, largest <= tile::kLargestJoinedScale);
  }

  const LinearParams& p_;
  int stride_;  // from one of a warp's steps to the next, in bytes of a weight row
  int first_;
  int rows_left_;
  int row_;
  const std::byte* weights_;  // the lane's first row of each
  const std::byte* inputs_;
  const std::byte* scales_;
};

template <class T, CodeType Code, bool CodedInput, int Tokens, int Rows, bool Grouped = false>
__global__ void __launch_bounds__(32 * (Grouped ? kGroupedStreamWarps
                                                : max_stream_warps(Tokens, kArchitecture)),
                                  1) stream_kernel(const __grid_constant__ LinearParams p) {
  constexpr int kPitch = StageShape::sum_pitch(Rows);
  extern __shared__ float warp_sums[];  // [warps, Tokens, kPitch]
  __shared__ Finishing<Tokens, Rows> finishing;
  const int64_t first_row = int64_t{blockIdx.x} * Rows;
  const BlockTile tile{static_cast<int>(blockIdx.y),
                       {first_row, static_cast<int>(min(p.weight.rows - first_row, int64_t{Rows}))},
                       {0, static_cast<int>(p.input.rows)}};
  Stream<T, Code, CodedInput, Tokens, Rows, Grouped> stream(p, first_row, tile.split);
  stream.prefetch();
  ptx::follow_previous_grid();
  stream.run([&] { finishing.load(p, tile); });

  stage_sums(warp_sums + threadIdx.x / 32 * Tokens * kPitch, kPitch, stream.sums);
  __syncthreads();
  const auto row = static_cast<int>(threadIdx.x % Rows);
#pragma unroll 1
  for (auto token = static_cast<int>(threadIdx.x / Rows); token < tile.tokens.count && row < tile.rows.count;
       token += blockDim.x / Rows) {
    float sum = 0;
#pragma unroll 4
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp)
      sum += warp_sums[(warp * Tokens + token) * kPitch + row];
    finishing.store(p, tile, token, row, sum);
  }
}

template <class T, CodeType Code, bool CodedInput, int Tokens>
LinearFunction select(int rows) {
  constexpr DType kInput =
      CodedInput ? DType::e4m3 : (std::is_same_v<T, tile::f16> ? DType::f16 : DType::bf16);
  if constexpr (max_stream_rows(kInput, Code, Tokens) == 64) {
    if (rows == 64) return stream_kernel<T, Code, CodedInput, Tokens, 64>;
  }
  return rows == 16 ? stream_kernel<T, Code, CodedInput, Tokens, 16>
                    : stream_kernel<T, Code, CodedInput, Tokens, 32>;
}

template <class T, CodeType Code, bool CodedInput = false>
LinearFunction select(int tokens, int rows) {
  return tokens == 8 ? select<T, Code, CodedInput, 8>(rows) : select<T, Code, CodedInput, 16>(rows);
}

template <class T>
LinearFunction select(CodeType code, int tokens, int rows) {
  return visit_code(code, [&]<CodeType Code>() {
    return select<std::conditional_t<Code == CodeType::e2m1, tile::bf16, T>, Code>(tokens, rows);
  });
}

template <class T, CodeType Code>
LinearFunction select_grouped(int tokens) {
  return tokens == 8 ? stream_kernel<T, Code, false, 8, kGroupedStreamRows, true>
                     : stream_kernel<T, Code, false, 16, kGroupedStreamRows, true>;
}

template <class T>
LinearFunction select_grouped(CodeType code, int tokens) {
  return code == CodeType::int4 ? select_grouped<T, CodeType::int4>(tokens)
                                : select_grouped<T, CodeType::e2m1>(tokens);
}

}  // namespace

LinearFunction grouped_streaming_linear(DType input, CodeType weight, int tokens) {
  return input == DType::bf16 ? select_grouped<tile::bf16>(weight, tokens)
                              : select_grouped<tile::f16>(weight, tokens);
}

LinearFunction streaming_linear(DType input, CodeType weight, int tokens, int rows) {
  if (input == DType::e4m3) return select<tile::f16, CodeType::e4m3, true>(tokens, rows);
  return input == DType::bf16 ? select<tile::bf16>(weight, tokens, rows)
                              : select<tile::f16>(weight, tokens, rows);
}

}  // namespace nb::gpu::sm80
