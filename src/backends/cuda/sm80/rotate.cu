// RMSNorm and RoPE of queries or keys, in one pass. A team takes one token with all its heads.
//
// Where every tensor is made of aligned vectors, a thread holds the same 8 channels of four heads, so that
// it reads their angles once. Any other call goes element by element, with a warp to a head.
#include <bit>

#include "backends/cuda/runtime/launch.hpp"
#include "backends/cuda/sm80/rates.hpp"
#include "backends/cuda/sm80/row_team.cuh"
#include "backends/cuda/tile/float_chunk.cuh"
#include "core/rotate.hpp"

namespace nb::gpu {
namespace sm80 {
namespace {

using tile::FloatChunk;

constexpr int kChunk = FloatChunk::kSize;
constexpr int kHeadsPerThread = 4;
constexpr int kVectorThreads = 512;
constexpr int kAnyThreads = 256;

// Strides count elements. A table has one head, and a weight one token.
struct Strided {
  void* data = nullptr;
  DType dtype = DType::f32;
  int64_t batch = 0;
  int64_t head = 0;
  int64_t token = 0;
};

struct RotateParams {
  Strided input, out, weight, cos, sin;
  int64_t rows;  // tokens of every batch entry
  int tokens;
  int heads;
  int dim;
  int head_lanes;  // a power of two
  bool across_heads;
  bool halves;
  float epsilon;
};

struct Token {
  int64_t batch;
  int64_t token;

  __device__ Token(const RotateParams& p, unsigned row) : batch(row / p.tokens), token(row % p.tokens) {}
  __device__ int64_t start(const Strided& tensor, int head = 0) const {
    return batch * tensor.batch + token * tensor.token + head * tensor.head;
  }
};

__device__ inline float rms_factor(const RotateParams& p, float squares) {
  const float count = static_cast<float>(p.dim) * static_cast<float>(p.across_heads ? p.heads : 1);
  return rsqrtf(__fdividef(squares, count) + p.epsilon);
}

template <DType Type>
__global__ void __launch_bounds__(kVectorThreads) rotate_vectors(const __grid_constant__ RotateParams p) {
  const unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
  const Token token(p, row);
  const int shift = __ffs(p.head_lanes) - 1;
  const int lane = static_cast<int>(threadIdx.x) & (p.head_lanes - 1);
  const bool inside = lane * kChunk < p.dim;
  const int channel = inside ? lane * kChunk : 0;
  const auto head = [&](int i) { return static_cast<int>((threadIdx.x + i * blockDim.x) >> shift); };
  const auto holds = [&](int i) { return inside && head(i) < p.heads; };
  const auto vector = [&](const Strided& tensor, int i) {
    return reinterpret_cast<uint4*>(static_cast<uint16_t*>(tensor.data) + token.start(tensor, head(i)) +
                                    channel);
  };
  enter();
  if (row >= p.rows) return;

  uint4 bits[kHeadsPerThread];
#pragma unroll
  for (int i = 0; i < kHeadsPerThread; ++i) bits[i] = holds(i) ? *vector(p.input, i) : uint4{};
  FloatChunk cos{};
  FloatChunk sin{};
  if (p.cos.data != nullptr) {
    cos = FloatChunk::load(p.cos.data, p.cos.dtype, token.start(p.cos) + channel);
    sin = FloatChunk::load(p.sin.data, p.sin.dtype, token.start(p.sin) + channel);
  }
  float squares = 0;
  if (p.across_heads) {
#pragma unroll
    for (const uint4 each : bits) squares += FloatChunk::unpack(Type, each).squares();
    squares = team_sum(squares);
  }

#pragma unroll
  for (int i = 0; i < kHeadsPerThread; ++i) {
    FloatChunk chunk = FloatChunk::unpack(Type, bits[i]);
    if (p.weight.data != nullptr) {
      const float factor = rms_factor(p, p.across_heads ? squares : lanes_sum(chunk.squares(), p.head_lanes));
      chunk.apply(
          FloatChunk::load(p.weight.data, p.weight.dtype, (holds(i) ? head(i) : 0) * p.weight.head + channel),
          [=](float value, float weight) { return value * factor * weight; });
    }
    if (p.cos.data != nullptr)
      chunk.turn(
          cos, sin,
          p.halves ? chunk.turned_halves(p.dim / (2 * kChunk), p.head_lanes) : chunk.turned_neighbours());
    if (holds(i)) *vector(p.out, i) = chunk.pack(Type);
  }
}

__global__ void __launch_bounds__(kAnyThreads, 1) rotate_any(const __grid_constant__ RotateParams p) {
  constexpr int kWarps = kAnyThreads / 32;
  const Token token(p, blockIdx.x);
  const int lane = static_cast<int>(threadIdx.x) % 32;
  const int warp = static_cast<int>(threadIdx.x) / 32;
  const auto at = [&](const Strided& tensor, int head, int channel) {
    return tile::load_float(tensor.data, tensor.dtype, token.start(tensor, head) + channel);
  };
  const auto partial_squares = [&](int head) {
    float sum = 0;
    for (int channel = lane; channel < p.dim; channel += 32) {
      const float value = at(p.input, head, channel);
      sum += value * value;
    }
    return sum;
  };
  enter();
  float squares = 0;
  if (p.across_heads) {
    for (int head = warp; head < p.heads; head += kWarps) squares += partial_squares(head);
    squares = team_sum(squares);
  }
  const int reach = p.halves ? p.dim / 2 : 1;
  for (int head = warp; head < p.heads; head += kWarps) {
    const bool normalizes = p.weight.data != nullptr;
    if (normalizes && !p.across_heads) squares = lanes_sum(partial_squares(head));
    const auto normed = [&](int channel) {
      const float value = at(p.input, head, channel);
      return normalizes ? value * rms_factor(p, squares) * at(p.weight, head, channel) : value;
    };
    for (int channel = lane; channel < p.dim; channel += 32) {
      float value = normed(channel);
      if (p.cos.data != nullptr) {
        const float turned = channel / reach % 2 == 0 ? -normed(channel + reach) : normed(channel - reach);
        value = value * at(p.cos, 0, channel) + turned * at(p.sin, 0, channel);
      }
      tile::store_float(p.out.data, p.out.dtype, token.start(p.out, head) + channel, value);
    }
  }
}

Strided of_heads(const TensorView& tensor) {
  return {tensor.data(), tensor.dtype, tensor.strides[0], tensor.strides[1], tensor.strides[2]};
}

Strided of_table(const std::optional<TensorView>& table) {
  if (!table) return {};
  return {table->data(), table->dtype, table->strides[0], 0, table->strides[1]};
}

Strided of_weight(const std::optional<TensorView>& weight, int64_t dim) {
  if (!weight) return {};
  return {weight->data(), weight->dtype, 0, weight->sizes[0] == dim ? 0 : dim, 0};
}

RotateParams params_of(const RotateArgs& args) {
  const auto& sizes = args.input.sizes;
  const int64_t dim = sizes[3];
  const Rotation& rotation = args.rotation;
  const auto& weight = rotation.norm_weight;
  const bool across_heads = weight && weight->sizes[0] != dim;
  return {.input = of_heads(args.input),
          .out = of_heads(args.out),
          .weight = of_weight(weight, dim),
          .cos = of_table(rotation.cos),
          .sin = of_table(rotation.sin),
          .rows = sizes[0] * sizes[2],
          .tokens = static_cast<int>(sizes[2]),
          .heads = static_cast<int>(sizes[1]),
          .dim = static_cast<int>(dim),
          .head_lanes = static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(dim, kChunk)))),
          .across_heads = across_heads,
          .halves = rotation.pairing == Pairing::halves,
          .epsilon = rotation.epsilon};
}

bool all_aligned(const RotateArgs& args) {
  const Rotation& rotation = args.rotation;
  int least = std::min(args.input.alignment(), args.out.alignment());
  if (rotation.norm_weight) least = std::min(least, rotation.norm_weight->alignment());
  if (rotation.cos) least = std::min({least, rotation.cos->alignment(), rotation.sin->alignment()});
  return least == 16;
}

class RotatePlan final : public DevicePlan<Rotate> {
 public:
  using DevicePlan::DevicePlan;

  int64_t workspace_bytes(const RotateArgs& /*args*/) const override { return 0; }

 private:
  void run(const RotateArgs& args, const Queue& queue, Memory /*workspace*/) const override {
    const RotateParams p = params_of(args);
    const int64_t threads = ceil_div(p.heads, kHeadsPerThread) * p.head_lanes;
    const bool vectors = p.input.dtype != DType::f32 && p.dim % (p.halves ? 2 * kChunk : kChunk) == 0 &&
                         p.head_lanes <= 32 && threads <= kVectorThreads && all_aligned(args);
    const dim3 block = vectors ? team_block(threads) : dim3(kAnyThreads);
    const auto of_vectors =
        p.input.dtype == DType::bf16 ? rotate_vectors<DType::bf16> : rotate_vectors<DType::f16>;
    queue.launch(vectors ? of_vectors : rotate_any,
                 {.grid = static_cast<unsigned>(ceil_div(p.rows, block.y)), .block = block, .overlap = true},
                 p);
  }
};

Refusal refuses(const RotateProblem& problem, const Device& device) {
  if (!runs_on(device)) return kTooOld;
  return problem.batch * problem.tokens >= int64_t{1} << 31 ? "takes fewer than 2^31 tokens in all"
                                                            : Refusal();
}

std::vector<Config> configs(const RotateProblem& problem, const Device& device) {
  const Rates rates = rates_of(device);
  const double bytes = 2.0 * static_cast<double>(problem.batch * problem.heads * problem.tokens) *
                       static_cast<double>(problem.dim * size_of(problem.dtype));
  return {{.name = "default", .seconds = rates.launch + bytes / (0.85 * rates.memory)}};
}

std::unique_ptr<Plan<Rotate>> plan(const RotateProblem& /*problem*/, const Device& device,
                                   std::string_view /*config*/) {
  return std::make_unique<RotatePlan>(device);
}

}  // namespace
}  // namespace sm80

extern const Kernel<Rotate> sm80_rotate{
    "sm80_rotate", sm80::refuses, sm80::configs, sm80::plan, {{Option::norm, Option::rope}}};

}  // namespace nb::gpu
