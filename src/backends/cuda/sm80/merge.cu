// Joins attention over disjoint sets of keys: a caller's parts, or the splits of one call.
//
// A warp takes a row. Its lanes weigh 32 parts at a time, and then each adds up four channels of every
// part, in order. A part without weight adds nothing, whatever it holds.
#include "backends/cuda/ptx/control.cuh"
#include "backends/cuda/sm80/attention_rows.cuh"
#include "backends/cuda/sm80/rates.hpp"
#include "core/merge.hpp"
#include "core/text.hpp"

namespace nb::gpu {
namespace sm80 {
namespace {

constexpr int kWarps = 4;

struct Row {
  int64_t index;
  unsigned batch;
  unsigned head;
  unsigned query;
};

struct Result {
  HeadTensor out;
  float* lse;  // or null
  DType dtype;
  unsigned rows;
  unsigned heads;
  unsigned queries;
  int dim;
  unsigned first_row = 0;
};

struct SplitParts {
  static constexpr int kAtOnce = 16;

  SplitResults split;

  __device__ int count() const { return split.splits; }
  __device__ static int64_t index(const Result& result, int64_t part, const Row& row) {
    return part * (result.rows - result.first_row) + row.index - result.first_row;
  }
  __device__ Mass mass(const Result& result, int64_t part, const Row& row) const {
    return split.masses[index(result, part, row)];
  }
  __device__ float4 channels(const Result& result, int64_t part, const Row& row, int channel) const {
    return *reinterpret_cast<const float4*>(split.rows + index(result, part, row) * split.pitch + channel);
  }
};

struct GivenParts {
  static constexpr int kAtOnce = 2;

  HeadTensor outputs[MergeArgs::kMaxParts];
  const float* lses[MergeArgs::kMaxParts];
  int parts;

  __device__ int count() const { return parts; }
  __device__ Mass mass(const Result& /*result*/, int part, const Row& row) const {
    return mass_of_lse(lses[part][row.index]);
  }
  __device__ float4 channels(const Result& result, int part, const Row& row, int channel) const {
    const auto* from = outputs[part].at<const uint16_t>(row.batch, row.head, row.query) + channel;
    const auto element = [&](int i) -> uint32_t { return channel + i < result.dim ? from[i] : 0; };
    const uint2 bits = outputs[part].aligned && channel + 4 <= result.dim
                           ? *reinterpret_cast<const uint2*>(from)
                           : uint2{element(0) | element(1) << 16, element(2) | element(3) << 16};
    const float2 front = tile::unpack2(result.dtype, bits.x);
    const float2 back = tile::unpack2(result.dtype, bits.y);
    return {front.x, front.y, back.x, back.y};
  }
};

template <class Parts>
__global__ void __launch_bounds__(32 * kWarps)
    merge_kernel(const __grid_constant__ Parts parts, const __grid_constant__ Result result) {
  const unsigned index = result.first_row + blockIdx.x * kWarps + threadIdx.x / 32;
  const unsigned head = index / result.queries;
  const Row row{index, head / result.heads, head % result.heads, index % result.queries};
  const auto lane = static_cast<int>(threadIdx.x % 32);
  ptx::follow_previous_grid();
  if (index >= result.rows) return;

  const auto mass = [&](int part) {
    return part < parts.count() ? parts.mass(result, part, row) : Mass{0, 0};
  };
  const Mass own = mass(lane);
  Mass whole = own;
  for (int part = lane + 32; part < parts.count(); part += 32) whole = join(whole, mass(part));
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    whole = join(
        whole, {__shfl_xor_sync(kAllLanes, whole.max, lanes), __shfl_xor_sync(kAllLanes, whole.sum, lanes)});
  }

  for (int start = 0; start < result.dim; start += 128) {
    const int channel = start + 4 * lane;
    float4 sum{};
    for (int first = 0; first < parts.count(); first += Parts::kAtOnce) {
      float4 values[Parts::kAtOnce];
#pragma unroll
      for (int i = 0; i < Parts::kAtOnce; ++i) {
        values[i] = first + i < parts.count() && channel < result.dim
                        ? parts.channels(result, first + i, row, channel)
                        : float4{};
      }
      const float shares = share(first < 32 ? own : mass(first / 32 * 32 + lane), whole);
#pragma unroll
      for (int i = 0; i < Parts::kAtOnce; ++i) {
        const float factor = __shfl_sync(kAllLanes, shares, (first + i) % 32);
        if (factor != 0) add_scaled(sum, values[i], factor);
      }
    }
    store_channels(result.out.at(row.batch, row.head, row.query), result.dtype, result.out.aligned, channel,
                   result.dim, sum);
  }
  if (result.lse && lane == 0) result.lse[index] = lse_of(whole);
}

template <class Parts>
void launch_merge(const Parts& parts, const Result& result, const Queue& queue) {
  queue.launch(
      merge_kernel<Parts>,
      {.grid = ceil_div(result.rows - result.first_row, kWarps), .block = 32 * kWarps, .overlap = true},
      parts, result);
}

class MergePlan final : public DevicePlan<Merge> {
 public:
  using DevicePlan::DevicePlan;

 private:
  void run(const MergeArgs& args, const Queue& queue, Memory /*workspace*/) const override {
    GivenParts parts{.parts = static_cast<int>(args.outputs.size())};
    for (int part = 0; part < parts.parts; ++part) {
      parts.outputs[part] = HeadTensor::of(args.outputs[part]);
      parts.lses[part] = args.lses[part].data<float>();
    }
    const auto& sizes = args.out.sizes;
    launch_merge(parts,
                 {HeadTensor::of(args.out), args.lse.data<float>(), args.out.dtype,
                  static_cast<unsigned>(args.lse.elements()), static_cast<unsigned>(sizes[1]),
                  static_cast<unsigned>(sizes[2]), static_cast<int>(sizes[3])},
                 queue);
  }
};

double rows_of(const MergeProblem& problem) {
  return static_cast<double>(problem.batch) * static_cast<double>(problem.heads) *
         static_cast<double>(problem.queries);
}

Refusal refuses(const MergeProblem& problem, const Device& device) {
  if (!runs_on(device)) return kTooOld;
  if (problem.dtype == DType::f32) return "takes bf16 and f16";
  if (rows_of(problem) > kMaxTokens || problem.dim > kMaxTokens)
    return text("takes up to {} rows and channels", kMaxTokens);
  return {};
}

std::vector<Config> configs(const MergeProblem& problem, const Device& device) {
  const Rates rates = rates_of(device);
  const double bytes = rows_of(problem) * static_cast<double>((problem.parts + 1) * (2 * problem.dim + 4));
  return {
      {.name = "default", .seconds = rates.launch + bytes / (0.6 * rates.memory), .tile = {kWarps, 128, 1}}};
}

std::unique_ptr<Plan<Merge>> plan(const MergeProblem& /*problem*/, const Device& device,
                                  std::string_view /*config*/) {
  return std::make_unique<MergePlan>(device);
}

}  // namespace

void merge_splits(const AttentionParams& p, const Queue& queue) {
  launch_merge(SplitParts{p.split},
               {p.out, p.lse, p.dtype, static_cast<unsigned>(p.all_rows()), static_cast<unsigned>(p.heads()),
                static_cast<unsigned>(p.queries), p.value_dim, static_cast<unsigned>(p.split.whole_rows)},
               queue);
}

}  // namespace sm80

extern const Kernel<Merge> sm80_merge{"sm80_merge", sm80::refuses, sm80::configs, sm80::plan};

}  // namespace nb::gpu
