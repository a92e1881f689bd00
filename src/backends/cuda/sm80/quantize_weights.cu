// The quantizer of the formats that are for weights (core/grid.hpp), at any size and alignment.
//
// A thread has 8 elements, and the neighbouring lanes that hold a group share its bounds. NVFP4 reads the
// input twice: first for the tensor's largest magnitude.
#include <algorithm>

#include "backends/cuda/runtime/launch.hpp"
#include "backends/cuda/sm80/rates.hpp"
#include "backends/cuda/sm80/row_team.cuh"
#include "backends/cuda/tile/turn.cuh"
#include "core/grid.hpp"
#include "core/quantize.hpp"

namespace nb::gpu {
namespace sm80 {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = tile::FloatChunk::kSize;
constexpr unsigned kAllLanes = 0xffffffffU;

struct Rounding {
  const std::byte* input;
  int64_t input_pitch;
  DType dtype;
  bool input_aligned;  // to 16 bytes
  std::byte* codes;
  int64_t codes_pitch;
  bool codes_aligned;  // to a chunk's codes
  int64_t rows;
  int64_t columns;
  int64_t row_chunks;  // rounded up to whole groups; never 0
  Format format;
  float amax_limit;
  void* scales;
  void* offsets;
  float* tensor_scale;
  const std::byte* given_scales;  // or null
  uint32_t* maxima;               // of the parts of a tensor that has a scale of its own
  int maxima_count;
};

// A thread's elements, turned if the format is. Every lane of a warp must make one.
struct Chunk {
  int64_t row;
  int64_t column;
  int count;  // of the elements that exist; the others are zeros
  tile::FloatChunk floats[1] = {};

  __device__ Chunk(const Rounding& p, int64_t index)
      : row(index / p.row_chunks),
        column((index - row * p.row_chunks) * kChunk),
        count(row < p.rows ? static_cast<int>(min(max(p.columns - column, int64_t{0}), int64_t{kChunk}))
                           : 0) {
    const std::byte* from = p.input + row * p.input_pitch;
    if (count == kChunk && p.input_aligned) {
      floats[0] = tile::FloatChunk::load(from, p.dtype, column);
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i < count) floats[0].values[i] = tile::load_float(from, p.dtype, column + i);
      }
    }
    if (p.format.hadamard != 0) tile::turn_across_lanes(floats, p.format.hadamard);
  }
  __device__ float operator[](int i) const { return floats[0].values[i]; }
};

__global__ void __launch_bounds__(kThreads) measure_finite(const __grid_constant__ Rounding p) {
  ptx::follow_previous_grid();
  uint32_t most = 0;
  for (int64_t first = int64_t{blockIdx.x} * kThreads; first < p.rows * p.row_chunks;
       first += int64_t{gridDim.x} * kThreads) {
    const Chunk chunk(p, first + threadIdx.x);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) most = max(most, finite_magnitude(chunk[i]));
  }
  most = team_max(most);
  if (threadIdx.x == 0) p.maxima[blockIdx.x] = most;
}

// By the whole block.
__device__ float settle_tensor_scale(const Rounding& p) {
  uint32_t most = 0;
  for (auto i = static_cast<int>(threadIdx.x); i < p.maxima_count; i += kThreads)
    most = max(most, p.maxima[i]);
  const float scale = tensor_scale_for(__uint_as_float(team_max(most)), p.amax_limit);
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.tensor_scale = scale;
  return scale;
}

__device__ void store_codes(const Rounding& p, const Chunk& chunk, const Grid& grid) {
  const int bits = code_bits(p.format.code);
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i)
    codes |= uint64_t{encode_code(p.format, i < chunk.count ? grid.quotient(chunk[i]) : 0.0F)} << bits * i;
  std::byte* to = p.codes + chunk.row * p.codes_pitch + chunk.column / kChunk * bits;
  if (chunk.count < kChunk || !p.codes_aligned) {
    for (int byte = 0; 8 * byte < chunk.count * bits; ++byte)
      to[byte] = static_cast<std::byte>(codes >> 8 * byte);
  } else if (bits == 8) {
    *reinterpret_cast<uint64_t*>(to) = codes;
  } else {
    *reinterpret_cast<uint32_t*>(to) = static_cast<uint32_t>(codes);
  }
}

__global__ void __launch_bounds__(kThreads) round_groups(const __grid_constant__ Rounding p) {
  const Format& format = p.format;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int lanes = format.block_columns / kChunk;
  ptx::follow_previous_grid();
  const Chunk chunk(p, index);
  const float tensor_scale = format.has_tensor_scale() ? settle_tensor_scale(p) : 1.0F;
  Bounds bounds;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (i < chunk.count) bounds.add(chunk[i]);
  }
  for (int reach = 1; reach < lanes; reach *= 2) {
    bounds.low = min(bounds.low, __shfl_xor_sync(kAllLanes, bounds.low, reach));
    bounds.high = max(bounds.high, __shfl_xor_sync(kAllLanes, bounds.high, reach));
  }
  if (chunk.count == 0) return;

  const int64_t group = index >> (__ffs(lanes) - 1);
  const Grid grid = grid_for(format, bounds, p.amax_limit, tensor_scale,
                             p.given_scales ? p.given_scales + group * scale_bytes(format.scale) : nullptr);
  if ((threadIdx.x & (lanes - 1)) == 0) {
    store_stored(format.scale, p.scales, group, grid.stored_scale);
    if (format.has_offsets()) store_stored(format.scale, p.offsets, group, grid.stored_offset);
  }
  store_codes(p, chunk, grid);
}

class RoundingPlan final : public DevicePlan<Quantize> {
 public:
  using DevicePlan::DevicePlan;

  int64_t workspace_bytes(const QuantizeArgs& args) const override {
    return args.out.format->has_tensor_scale() ? max_maxima() * int64_t{sizeof(uint32_t)} : 0;
  }

 private:
  int max_maxima() const { return 6 * device().processors; }

  void run(const QuantizeArgs& args, const Queue& queue, Memory workspace) const override {
    const MatrixView& out = args.out;
    const Format& format = *out.format;
    const int64_t row_chunks = round_up(std::max<int64_t>(out.columns, 1), format.block_columns) / kChunk;
    const auto blocks =
        static_cast<unsigned>(std::max<int64_t>(ceil_div(out.rows * row_chunks, kThreads), 1));
    const Rounding p{.input = args.input.data(),
                     .input_pitch = args.input.pitch(0),
                     .dtype = args.input.dtype,
                     .input_aligned = args.input.alignment() == 16,
                     .codes = out.data.data(),
                     .codes_pitch = out.data.pitch(0),
                     .codes_aligned = out.data.alignment() >= format.row_bytes(kChunk),
                     .rows = out.rows,
                     .columns = out.columns,
                     .row_chunks = row_chunks,
                     .format = format,
                     .amax_limit = args.amax_limit,
                     .scales = out.scales.data(),
                     .offsets = out.offsets.data(),
                     .tensor_scale = out.tensor_scale.data<float>(),
                     .given_scales = args.given_scales ? args.given_scales->data() : nullptr,
                     .maxima = workspace.as<uint32_t>(),
                     .maxima_count = static_cast<int>(std::min<unsigned>(blocks, max_maxima()))};
    if (format.has_tensor_scale()) {
      queue.launch(measure_finite,
                   {.grid = static_cast<unsigned>(p.maxima_count), .block = kThreads, .overlap = true}, p);
    }
    queue.launch(round_groups, {.grid = blocks, .block = kThreads, .overlap = true}, p);
  }
};

Refusal refuses(const QuantizeProblem& problem, const Device& device) {
  if (!runs_on(device)) return kTooOld;
  return problem.format.is_for_weights() ? Refusal() : "takes uint4_group, nvfp4, or 16-bit scales";
}

std::vector<Config> configs(const QuantizeProblem& problem, const Device& device) {
  const Rates rates = rates_of(device);
  const int reads = problem.format.has_tensor_scale() ? 2 : 1;
  const double bytes = static_cast<double>(problem.rows * problem.columns * size_of(problem.dtype));
  return {{.name = "default",
           .seconds = reads * rates.launch + (reads + 1) * bytes / rates.memory,
           .tile = {4, kThreads, 1}}};
}

std::unique_ptr<Plan<Quantize>> plan(const QuantizeProblem& /*problem*/, const Device& device,
                                     std::string_view /*config*/) {
  return std::make_unique<RoundingPlan>(device);
}

}  // namespace
}  // namespace sm80

extern const Kernel<Quantize> sm80_quantize_weights{
    "sm80_quantize_weights",
    sm80::refuses,
    sm80::configs,
    sm80::plan,
    {{Option::given_scales, Option::turned_format, Option::short_scales},
     {FormatId::int8_group, FormatId::int4_group, FormatId::uint4_group, FormatId::nvfp4}}};

}  // namespace nb::gpu
