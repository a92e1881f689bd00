// RMSNorm and RoPE of queries or keys, in one pass. A team takes one token with all its heads.
// Appending is the same pass over keys, values and queries at once (blockIdx.y), which writes to caches'
// slots.
//
// Where every tensor is made of aligned vectors, a thread holds the same 8 channels of four heads, so that
// it reads their angles once; or of one, if there are so few tokens that only latency counts. Any other call
// goes element by element, with a warp to a head.
#include <bit>

#include "backends/cuda/runtime/in_flight.hpp"
#include "backends/cuda/sm80/head_chunk.cuh"
#include "backends/cuda/sm80/rates.hpp"
#include "backends/cuda/sm80/row_team.cuh"
#include "backends/cuda/tile/float_chunk.cuh"
#include "core/append.hpp"
#include "core/codec.hpp"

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
  Strided scales;  // null unless `out` is an e4m3 cache
  bool cached;
  Slots slots;
};

struct RotateParts {
  RotateParams parts[3];
};

struct Token {
  int64_t batch;
  int64_t token;

  __device__ Token(const RotateParams& p, unsigned row) : batch(row / p.tokens), token(row % p.tokens) {}
  __device__ int64_t start(const Strided& tensor, int head = 0) const {
    return batch * tensor.batch + token * tensor.token + head * tensor.head;
  }

  // Moves it to its place in the output. False if it has none.
  __device__ bool move_to_slot(const RotateParams& p) {
    if (!p.cached) return true;
    const TokenPlace place = p.slots.of(batch, token);
    batch = place.outer;
    token = place.token;
    return place.outer >= 0;
  }
};

__device__ inline float norm_factor(const RotateParams& p, float squares) {
  return rms_factor(squares, static_cast<float>(p.dim) * static_cast<float>(p.across_heads ? p.heads : 1),
                    p.epsilon);
}

template <DType Type, int Heads>
__global__ void __launch_bounds__(kVectorThreads) rotate_vectors(const __grid_constant__ RotateParts all) {
  const RotateParams& p = all.parts[blockIdx.y];
  const unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
  const Token token(p, row);
  const int shift = __ffs(p.head_lanes) - 1;
  const int lane = static_cast<int>(threadIdx.x) & (p.head_lanes - 1);
  const bool inside = lane * kChunk < p.dim;
  const int channel = inside ? lane * kChunk : 0;
  const auto head = [&](int i) { return static_cast<int>((threadIdx.x + i * blockDim.x) >> shift); };
  const auto holds = [&](int i) { return inside && head(i) < p.heads; };
  const auto vector = [&](const Strided& tensor, const Token& at, int i) {
    return reinterpret_cast<uint4*>(static_cast<uint16_t*>(tensor.data) + at.start(tensor, head(i)) +
                                    channel);
  };
  ptx::follow_previous_grid();
  if (row >= p.rows) return;

  uint4 bits[Heads];
#pragma unroll
  for (int i = 0; i < Heads; ++i) bits[i] = holds(i) ? *vector(p.input, token, i) : uint4{};
  FloatChunk cos{};
  FloatChunk sin{};
  if (p.cos.data != nullptr) {
    cos = FloatChunk::load(p.cos.data, p.cos.dtype, token.start(p.cos) + channel);
    sin = FloatChunk::load(p.sin.data, p.sin.dtype, token.start(p.sin) + channel);
  }
  Token target = token;
  if (!target.move_to_slot(p)) return;
  float squares = 0;
  if (p.across_heads) {
#pragma unroll
    for (const uint4 each : bits) squares += FloatChunk::unpack(Type, each).squares();
    squares = team_sum(squares);
  }

#pragma unroll
  for (int i = 0; i < Heads; ++i) {
    FloatChunk chunk = FloatChunk::unpack(Type, bits[i]);
    if (p.weight.data != nullptr) {
      const float factor =
          norm_factor(p, p.across_heads ? squares : tile::lanes_sum(chunk.squares(), p.head_lanes));
      chunk.apply(
          FloatChunk::load(p.weight.data, p.weight.dtype, (holds(i) ? head(i) : 0) * p.weight.head + channel),
          [=](float value, float weight) { return value * factor * weight; });
    }
    if (p.cos.data != nullptr)
      chunk.turn(
          cos, sin,
          p.halves ? chunk.turned_halves(p.dim / (2 * kChunk), p.head_lanes) : chunk.turned_neighbours());
    if (p.scales.data == nullptr) {
      if (holds(i)) *vector(p.out, target, i) = chunk.pack(Type);
      continue;
    }
    const float scale = head_scale(inside ? largest_magnitude(chunk) : 0, p.head_lanes);
    if (!holds(i)) continue;
    *reinterpret_cast<uint2*>(static_cast<uint8_t*>(p.out.data) + target.start(p.out, head(i)) + channel) =
        e4m3_codes(chunk, scale);
    if (lane == 0) static_cast<float*>(p.scales.data)[target.start(p.scales, head(i))] = scale;
  }
}

__global__ void __launch_bounds__(kAnyThreads, 1) rotate_any(const __grid_constant__ RotateParts all) {
  const RotateParams& p = all.parts[blockIdx.y];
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
  ptx::follow_previous_grid();
  Token target = token;
  if (!target.move_to_slot(p)) return;
  float squares = 0;
  if (p.across_heads) {
    for (int head = warp; head < p.heads; head += kWarps) squares += partial_squares(head);
    squares = team_sum(squares);
  }
  const int reach = p.halves ? p.dim / 2 : 1;
  for (int head = warp; head < p.heads; head += kWarps) {
    const bool normalizes = p.weight.data != nullptr;
    if (normalizes && !p.across_heads) squares = tile::lanes_sum(partial_squares(head));
    const auto normed = [&](int channel) {
      const float value = at(p.input, head, channel);
      return normalizes ? value * norm_factor(p, squares) * at(p.weight, head, channel) : value;
    };
    const auto rotated = [&](int channel) {
      if (p.cos.data == nullptr) return normed(channel);
      const float turned = channel / reach % 2 == 0 ? -normed(channel + reach) : normed(channel - reach);
      return normed(channel) * at(p.cos, 0, channel) + turned * at(p.sin, 0, channel);
    };
    const int64_t first = target.start(p.out, head);
    if (p.scales.data == nullptr) {
      for (int channel = lane; channel < p.dim; channel += 32)
        tile::store_float(p.out.data, p.out.dtype, first + channel, rotated(channel));
      continue;
    }
    uint32_t largest = 0;
    for (int channel = lane; channel < p.dim; channel += 32)
      largest = max(largest, magnitude(rotated(channel)));
    const float scale = head_scale(largest, 32);
    if (lane == 0) static_cast<float*>(p.scales.data)[target.start(p.scales, head)] = scale;
    for (int channel = lane; channel < p.dim; channel += 32)
      static_cast<uint8_t*>(p.out.data)[first + channel] = encode_e4m3(__fdividef(rotated(channel), scale));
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

using Part = AppendArgs::Part;

RotateParams params_of(const Part& args) {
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
          .epsilon = rotation.epsilon,
          .scales = args.scales ? of_heads(*args.scales) : Strided{}};
}

bool all_aligned(const Part& args) {
  return std::min({args.input.alignment(), args.out.alignment(), args.rotation.alignment()}) == 16;
}

// The launch of up to three parts with the same tokens.
class Pass {
 public:
  RotateParams& add(const Part& part) {
    const RotateParams p = params_of(part);
    most_heads_ = std::max(most_heads_, p.heads);
    head_lanes_ = std::max(head_lanes_, p.head_lanes);
    vectors_ = vectors_ && p.input.dtype != DType::f32 && p.dim % (p.halves ? 2 * kChunk : kChunk) == 0 &&
               p.head_lanes <= 32 && threads(kHeadsPerThread) <= kVectorThreads && all_aligned(part);
    return all_.parts[count_++] = p;
  }

  void launch(const Queue& queue) const {
    const RotateParams& p = all_.parts[0];
    const bool spreads = p.rows * count_ <= queue.device().processors && threads(1) <= kVectorThreads;
    const dim3 block = vectors_ ? team_block(threads(spreads ? 1 : kHeadsPerThread)) : dim3(kAnyThreads);
    const auto of_vectors = spreads ? vector_kernel<1>(p) : vector_kernel<kHeadsPerThread>(p);
    queue.launch(
        vectors_ ? of_vectors : rotate_any,
        {.grid = {static_cast<unsigned>(ceil_div(p.rows, block.y)), count_}, .block = block, .overlap = true},
        all_);
  }

 private:
  template <int Heads>
  static auto vector_kernel(const RotateParams& p) -> void (*)(RotateParts) {
    return p.input.dtype == DType::bf16 ? rotate_vectors<DType::bf16, Heads>
                                        : rotate_vectors<DType::f16, Heads>;
  }
  int64_t threads(int heads_each) const { return int64_t{ceil_div(most_heads_, heads_each)} * head_lanes_; }

  RotateParts all_{};
  unsigned count_ = 0;
  int most_heads_ = 0;
  int head_lanes_ = 0;
  bool vectors_ = true;
};

class RotatePlan final : public DevicePlan<Rotate> {
 public:
  using DevicePlan::DevicePlan;

 private:
  void run(const RotateArgs& args, const Queue& queue, Memory /*workspace*/) const override {
    Pass pass;
    pass.add({args.input, args.out, args.rotation});
    pass.launch(queue);
  }
};

class AppendPlan final : public DevicePlan<Append> {
 public:
  using DevicePlan::DevicePlan;

 private:
  void run(const AppendArgs& args, const Queue& queue, Memory /*workspace*/) const override {
    Pass pass;
    for (const Part* part : {&args.key, &args.value}) {
      RotateParams& p = pass.add(*part);
      p.cached = true;
      p.slots = Slots(args);
    }
    if (args.query) pass.add(*args.query);
    const InFlight earlier(queue);
    pass.launch(queue);
    earlier.note(Release::after_waiting,
                 {Bytes::of(args.key.out), Bytes::of(args.key.scales), Bytes::of(args.value.out),
                  Bytes::of(args.value.scales), args.query ? Bytes::of(args.query->out) : Bytes{}});
  }
};

template <class Problem>
Refusal refuses(const Problem& problem, const Device& device) {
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

std::vector<Config> configs(const AppendProblem& problem, const Device& device) {
  const Rates rates = rates_of(device);
  return {
      {.name = "default",
       .seconds = rates.launch + 2 * problem.elements() * size_of(problem.dtype) / (0.85 * rates.memory)}};
}

std::unique_ptr<Plan<Append>> plan(const AppendProblem& /*problem*/, const Device& device,
                                   std::string_view /*config*/) {
  return std::make_unique<AppendPlan>(device);
}

std::unique_ptr<Plan<Rotate>> plan(const RotateProblem& /*problem*/, const Device& device,
                                   std::string_view /*config*/) {
  return std::make_unique<RotatePlan>(device);
}

}  // namespace
}  // namespace sm80

extern const Kernel<Rotate> sm80_rotate{
    "sm80_rotate", sm80::refuses, sm80::configs, sm80::plan, {{Option::norm, Option::rope}}};
extern const Kernel<Append> sm80_append{"sm80_append",
                                        sm80::refuses,
                                        sm80::configs,
                                        sm80::plan,
                                        {{Option::query_rotation, Option::key_rotation, Option::e4m3_cache}}};

}  // namespace nb::gpu
