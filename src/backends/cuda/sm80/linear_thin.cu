// An INT8 product with many tokens and few rows of weights, such as the first of a low-rank branch. Its time
// is that of reading the input once, so both operands go straight from memory to mma.sync, with many loads in
// flight.
//
// A block takes up to 40 tokens and 32 rows of weights, and its warps share out K. The order within a stretch
// of K does not matter, so a lane takes 16 neighbouring bytes of each of its rows.
#include <algorithm>

#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/ptx/global.cuh"
#include "backends/cuda/ptx/mma.cuh"
#include "backends/cuda/runtime/launch.hpp"
#include "backends/cuda/sm80/rates.hpp"
#include "backends/cuda/tile/element.cuh"
#include "core/linear.hpp"

namespace nb::gpu {
namespace sm80 {
namespace {

constexpr int kWarps = 8;
constexpr int kRows = 32;
constexpr int kGroups = 5;  // of eight tokens, at most
constexpr int kStretch = 64;
constexpr int kStep = 2 * kStretch;  // of a warp
constexpr int kMostRows = 256;

struct Int8Rows {
  const std::byte* data;
  int64_t pitch;
  const float* scales;
  int rows;

  // Past the last row, any will do.
  __device__ const std::byte* at(int row) const { return data + min(row, rows - 1) * pitch; }
};

struct ThinParams {
  Int8Rows input;
  Int8Rows weight;
  int k;
  int groups;  // in a block
  void* out;
  int64_t out_stride;
  DType out_type;
};

__global__ void __launch_bounds__(32 * kWarps, 1) thin_product(const __grid_constant__ ThinParams p) {
  __shared__ int32_t parts[kWarps][8 * kGroups][kRows + 4];
  const int warp = threadIdx.x / 32;
  const int quad = threadIdx.x % 32 / 4;
  const int member = threadIdx.x % 4;
  const int first_token = blockIdx.x * 8 * p.groups;
  const int first_row = blockIdx.y * kRows;
  const std::byte* from[kRows / 8 + kGroups];
#pragma unroll
  for (int i = 0; i < kRows / 8; ++i) from[i] = p.weight.at(first_row + 8 * i + quad);
#pragma unroll
  for (int i = 0; i < kGroups; ++i)
    from[kRows / 8 + i] = p.input.at(first_token + 8 * min(i, p.groups - 1) + quad);
#pragma unroll
  for (const std::byte*& row : from)
    asm volatile("" : "+l"(row));  // or each load would work out its address anew
  ptx::follow_previous_grid();

  int32_t sums[kGroups][kRows / 16][4] = {};
#pragma unroll 1
  for (int step = warp * kStep; step < p.k; step += kWarps * kStep) {
    uint4 bytes[2][kRows / 8 + kGroups];
    const auto start = [&](int half) { return step + half * kStretch + 16 * member; };
#pragma unroll
    for (int i = 0; i < 2 * (kRows / 8 + kGroups); ++i)
      bytes[i % 2][i / 2] =
          ptx::load_cached(reinterpret_cast<const uint4*>(from[i / 2] + min(start(i % 2), p.k - 16)));
    // Past the end of K, zeros on one side are enough.
#pragma unroll
    for (int i = 0; i < 2 * kRows / 8; ++i)
      bytes[i % 2][i / 2] = start(i % 2) < p.k ? bytes[i % 2][i / 2] : uint4{};
#pragma unroll
    for (const auto& stretch : bytes) {
#pragma unroll
      for (int i = 0; i < kGroups * kRows / 16; ++i) {
        const uint4 upper = stretch[i % 2 * 2], lower = stretch[i % 2 * 2 + 1],
                    tokens = stretch[kRows / 8 + i / 2];
        ptx::mma_int8(sums[i / 2][i % 2], {upper.x, lower.x, upper.y, lower.y}, {tokens.x, tokens.y});
        ptx::mma_int8(sums[i / 2][i % 2], {upper.z, lower.z, upper.w, lower.w}, {tokens.z, tokens.w});
      }
    }
  }

  const int row = first_row + threadIdx.x % 32;
  const float row_scale = p.weight.scales[min(row, p.weight.rows - 1)];
  float token_scales[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    token_scales[group] = p.input.scales[min(first_token + 8 * group + warp, p.input.rows - 1)];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      parts[warp][8 * group + 2 * member + i % 2][8 * (i / 2) + quad] = sums[group][i / 4][i % 4];
  }
  __syncthreads();
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    int32_t sum = 0;
#pragma unroll
    for (const auto& part : parts) sum += part[8 * group + warp][threadIdx.x % 32];
    const int token = first_token + 8 * group + warp;
    if (group < p.groups && token < p.input.rows && row < p.weight.rows)
      tile::store_float(p.out, p.out_type, token * p.out_stride + row, sum * row_scale * token_scales[group]);
  }
}

// So that one wave of blocks covers the tokens, if it can.
int groups_for(int64_t m, int64_t n, const Device& device) {
  const int64_t across = std::max<int64_t>(device.processors / std::max<int64_t>(ceil_div(n, kRows), 1), 1);
  return static_cast<int>(std::clamp<int64_t>(ceil_div(m, 8 * across), 1, kGroups));
}

class ThinPlan final : public DevicePlan<Linear> {
 public:
  using DevicePlan::DevicePlan;

 private:
  void run(const LinearArgs& args, const Queue& queue, Memory /*workspace*/) const override {
    const auto rows_of = [](const MatrixView& matrix) {
      return Int8Rows{matrix.data.data(), matrix.data.pitch(0), matrix.scales.data<float>(),
                      static_cast<int>(matrix.rows)};
    };
    const int groups = groups_for(args.input.rows, args.weight.rows, device());
    queue.launch(thin_product,
                 {.grid = dim3(ceil_div(args.input.rows, 8 * groups), ceil_div(args.weight.rows, kRows)),
                  .block = 32 * kWarps,
                  .overlap = true},
                 {rows_of(args.input), rows_of(args.weight), static_cast<int>(args.input.columns), groups,
                  args.out.data(), args.out.strides[0], args.out.dtype});
  }
};

Refusal refuses(const LinearProblem& problem, const Device& device) {
  if (!runs_on(device)) return kTooOld;
  if (!problem.input.format || !problem.weight.format) return "takes int8_row on both sides";
  if (problem.n > kMostRows) return "takes N up to 256";
  if (problem.input.alignment < 16 || problem.weight.alignment < 16 || problem.k % 16 != 0 ||
      problem.k >= 1 << 17)
    return "takes rows of whole, aligned vectors of 16 bytes, and K under 2^17";
  return {};
}

std::vector<Config> configs(const LinearProblem& problem, const Device& device) {
  constexpr double kRoundTrip = 0.5e-6;
  const Rates rates = rates_of(device);
  const int tokens = 8 * groups_for(problem.m, problem.n, device);
  const int64_t waves = ceil_div(ceil_div(problem.m, tokens) * ceil_div(problem.n, kRows), device.processors);
  const double block = std::max(1.0 * (tokens + kRows) * problem.k / rates.cache,
                                ceil_div(problem.k, kWarps * kStep) * kRoundTrip);
  return {{"default",
           rates.launch + std::max(waves * block, 1.0 * problem.m * problem.k / rates.memory / 2),
           {8 * kGroups, kRows, kStep}}};
}

std::unique_ptr<Plan<Linear>> plan(const LinearProblem& /*problem*/, const Device& device,
                                   std::string_view /*config*/) {
  return std::make_unique<ThinPlan>(device);
}

}  // namespace
}  // namespace sm80

extern const Kernel<Linear> sm80_linear_thin{
    "sm80_linear_thin", sm80::refuses, sm80::configs, sm80::plan, {{}, {FormatId::int8_row}}};

}  // namespace nb::gpu
