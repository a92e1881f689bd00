// A norm and modulation, or an activation, in one pass with the quantization that follows it.
//
// `sm80_transform` holds a row in registers, four chunks of 8 to a thread, and writes floats or codes with a
// scale per row, which it turns on the tensor cores. It has about 20 instructions an element to spend before
// it falls behind the memory. `sm80_transform_any` takes every size, type and alignment, and writes floats.
#include "backends/cuda/ptx/async_copy.cuh"
#include "backends/cuda/ptx/global.cuh"
#include "backends/cuda/runtime/in_flight.hpp"
#include "backends/cuda/sm80/quantize_chunks.cuh"
#include "backends/cuda/sm80/rates.hpp"
#include "backends/cuda/tile/activation.cuh"
#include "backends/cuda/tile/float_chunk.cuh"
#include "core/text.hpp"
#include "core/transform.hpp"

namespace nb::gpu {
namespace sm80 {
namespace {

using tile::FloatChunk;

constexpr int kThreadColumns = kChunksPerThread * kChunk;
// So many blocks may start while the previous kernel runs, and draw their rows into L2 meanwhile.
constexpr unsigned kEarlyBlocks = 1024;
constexpr int kNormRegisters = 72;  // more would leave too few rows in flight
constexpr int kNormThreads = 896;
constexpr int kAnyThreads = 256;

// One of a prologue's tensors.
struct Term {
  const void* data = nullptr;
  DType dtype = DType::f32;
  int64_t stride = 0;  // 0 where one row serves all
  unsigned run = 1;    // the input's rows that share one of these

  __device__ int64_t start(int64_t row) const {
    return stride == 0 ? 0 : static_cast<unsigned>(row) / run * stride;
  }
  __device__ const std::byte* row(int64_t of) const {
    return static_cast<const std::byte*>(data) + start(of) * size_of(dtype);
  }
  __device__ float at(int64_t row, int64_t column) const {
    return tile::load_float(data, dtype, start(row) + column);
  }
};

// The usual norms, whose terms are one gain and at most one offset, both f32 or both of the input's type.
struct Affine {
  Term gain;  // null for any other terms
  Term offset;
  float one;  // is added to the gain: 1 for a scale, 0 for a weight
};

struct TransformParams {
  QuantizeParams matrix;  // `codes` receives floats where there are no `scales`
  Epilogue activation;
  Norm norm;
  float epsilon;
  Term multiplier, weight, bias, scale, shift;
  Affine affine;
  float per_column;
  float turn_factor;
  int lane_shift;       // see Team
  unsigned rows_ahead;  // a team draws the row this far on into L2, unless it is 0
  bool releases_early;  // the next kernel may start before the previous one has ended
};

using Bits = uint4[kChunksPerThread];
using Floats = FloatChunk[kChunksPerThread];

// The threads of a row: 32, 16 or 8 lanes in each warp of one threadIdx.y. Fewer lanes fit more lengths of
// rows. Each quad has 128 columns, as tile/turn.cuh lays them out. Teams past the last row repeat it.
class Team {
 public:
  __device__ explicit Team(const TransformParams& p) : matrix(p.matrix), shift_(p.lane_shift) {
    const unsigned member = threadIdx.x / 32 << shift_ | lane();
    row = min((blockIdx.x * blockDim.y + threadIdx.y) << (5 - shift_) | threadIdx.x % 32 >> shift_,
              static_cast<unsigned>(matrix.rows) - 1);
    column = member / 4 * 4 * kThreadColumns + member % 4 * kChunk;
  }

  __device__ bool leads() const { return column == 0; }
  __device__ bool holds(int i) const {
    return static_cast<int>(column) < static_cast<int>(matrix.columns) - i * tile::kStretch;
  }

  // Waits for the previous grid, and loads the thread's chunks.
  template <bool Streams>
  __device__ void enter(const TransformParams& p, Bits& bits) const {
    const std::byte* input = matrix.input + row * matrix.input_pitch;
    if (p.releases_early) ptx::release_next_grid();
    const bool draws = holds(threadIdx.x % 4);
    const std::byte* own = input + 2 * (column + threadIdx.x % 4 * tile::kStretch);
    if (blockIdx.x < kEarlyBlocks && draws) ptx::prefetch_to_l2(own);
    ptx::follow_previous_grid();
    load<Streams>(input, bits);
    if (p.rows_ahead != 0 && row + p.rows_ahead < static_cast<unsigned>(matrix.rows) && draws)
      ptx::prefetch_to_l2(own + p.rows_ahead * matrix.input_pitch);
  }

  // Of 16-bit floats. Chunks past the row's end are zeros. A row that `Streams` is the first to leave L2,
  // which keeps the output there for the product.
  template <bool Streams = false>
  __device__ void load(const void* from, Bits& bits) const {
    const auto* first = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(from) + column);
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i)
      bits[i] = !holds(i) ? uint4{} : (Streams ? __ldcs(first + 4 * i) : first[4 * i]);
  }

  // `join` treats zero as nothing. A kernel makes each `Use` once, since nothing guards its shared memory
  // afterwards.
  template <int Use, class T, class Join>
  __device__ T reduce(T value, Join join) const {
    __shared__ T of_warps[32];
    const auto over_lanes = [&](T each) {
#pragma unroll
      for (int step = 0; step < 5; ++step) {
        if (step < 3 || step < shift_) each = join(each, __shfl_xor_sync(~0U, each, 1 << step));
      }
      return each;
    };
    value = over_lanes(value);
    if (blockDim.x == 32) return value;
    T* own = of_warps + (threadIdx.x % 32 - lane());
    if (lane() == 0) own[threadIdx.x / 32] = value;
    __syncthreads();
    return over_lanes(lane() < blockDim.x / 32 ? own[lane()] : T{});
  }
  template <int Use>
  __device__ float sum(float value) const {
    return reduce<Use>(value, [](float a, float b) { return a + b; });
  }
  __device__ uint32_t greatest(uint32_t value) const {
    if (shift_ == 5) return team_max(value);
    return reduce<0>(value, [](uint32_t a, uint32_t b) { return max(a, b); });
  }

  const QuantizeParams& matrix;
  unsigned row;
  unsigned column;  // of the first chunk; the others follow a stretch apart

 private:
  __device__ unsigned lane() const { return threadIdx.x & ((1U << shift_) - 1); }

  int shift_;  // log2 of the lanes, which are at least as many as the warps
};

// With no branch, which the compiler would put around the value's computation too.
__device__ inline void store_if(bool wanted, uint2* to, uint2 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}" ::"r"(
                   static_cast<int>(wanted)),
               "l"(to), "r"(value.x), "r"(value.y)
               : "memory");
}

template <DType Type>
__device__ void store_plain(const Team& team, const Bits& bits) {
  const QuantizeParams& matrix = team.matrix;
  if (matrix.scales == nullptr) {
    auto* first = reinterpret_cast<uint4*>(matrix.codes + team.row * matrix.codes_pitch + 2 * team.column);
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      if (team.holds(i)) first[4 * i] = bits[i];
    }
    return;
  }
  const Chunks<Type, true> chunks(bits);
  chunks.store(matrix, {team.row, team.column, 0, tile::kStretch},
               settle_scale(matrix, team.row, team.greatest(chunks.amax()), team.leads()));
}

// The turn's sums are not the definition's to the last bit, so products serve for the divisions.
template <CodeType Code>
__device__ void store_codes(const Team& team, tile::QuadRun& run, float amax, float factor) {
  constexpr int kWords = code_bits(Code) / 4;  // in a chunk
  const QuantizeParams& matrix = team.matrix;
  const bool finite = is_finite(amax * factor);
  const float scale =
      finite ? fmaxf(amax * factor * (1 / largest_code(Code)), kLeastScale) : __uint_as_float(kNanBits);
  if (team.leads()) static_cast<float*>(matrix.scales)[team.row] = scale;
  const float to_codes = factor * ptx::reciprocal(scale);
  uint32_t words[kChunksPerThread][2];
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    run[i].apply([=](float value) { return value * to_codes; });
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      words[i][word] = tile::encode_word<Code, true>(run[i].values + 4 * word);
  }
  auto* to = reinterpret_cast<uint32_t*>(matrix.codes + team.row * matrix.codes_pitch) +
             team.column / kChunk * kWords;
  const uint32_t zeros = tile::encode_word<Code, true>(FloatChunk{}.values);
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    const auto word = [&](int index) { return finite ? words[i][index] : zeros; };
    if constexpr (kWords == 1) {
      ptx::store_if(team.holds(i), to + 4 * i, word(0));
    } else {
      store_if(team.holds(i), reinterpret_cast<uint2*>(to) + 4 * i, {word(0), word(1)});
    }
  }
}

template <DType Type, bool Turned>
__device__ void store(const TransformParams& p, const Team& team, const Bits& bits) {
  if constexpr (!Turned) return store_plain<Type>(team, bits);
  tile::QuadRun run;
  tile::turn_by_products<tile::Half<Type>>(bits, p.matrix.hadamard, run);
  float most[2] = {};
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i)
    most[i % 2] = ptx::max_or_nan(most[i % 2], fabsf(run[i / kChunk].values[i % kChunk]));
  const float amax = __uint_as_float(team.greatest(__float_as_uint(ptx::max_or_nan(most[0], most[1]))));
  if (p.matrix.code == CodeType::int8) return store_codes<CodeType::int8>(team, run, amax, p.turn_factor);
  if (p.matrix.code == CodeType::e4m3) return store_codes<CodeType::e4m3>(team, run, amax, p.turn_factor);
  store_codes<CodeType::int4>(team, run, amax, p.turn_factor);
}

// Gives the row less its mean, if the norm subtracts that, and returns the factor for it.
template <DType Type>
__device__ float measure(const TransformParams& p, const Team& team, const Bits& bits, Floats& chunks) {
  using T = tile::Half<Type>;
  if (p.norm == Norm::layer) {
    // The tensor cores give each lane its quad's sum.
    float sums[4] = {};
#pragma unroll
    for (const uint4& chunk : bits) ptx::mma<T>(sums, chunk, {tile::pack2<T>(1, 1), tile::pack2<T>(1, 1)});
    const float sum = team.sum<1>(sums[0] + sums[2]) / 4;
    // A true quotient, so that a constant row becomes zeros.
    const float rough = sum * p.per_column;
    const float mean = fmaf(fmaf(-rough, static_cast<int>(p.matrix.columns), sum), p.per_column, rough);
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      chunks[i] = FloatChunk::unpack(Type, bits[i]);
      chunks[i].apply([less = team.holds(i) ? mean : 0.0F](float value) { return value - less; });
    }
  } else {
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) chunks[i] = FloatChunk::unpack(Type, bits[i]);
    if (p.norm == Norm::none) return 1;
  }
  const float squares =
      (chunks[0].squares() + chunks[1].squares()) + (chunks[2].squares() + chunks[3].squares());
  return rsqrtf(fmaf(team.sum<2>(squares), p.per_column, p.epsilon));
}

// For a thread that holds all its chunks.
template <DType Type, DType Terms, bool Offset>
__device__ void apply_affine(const Affine& affine, const Team& team, const Floats& chunks, float factor,
                             Bits& bits) {
  const auto first = [&](const Term& term) {
    return static_cast<const std::byte*>(term.data) + (term.start(team.row) + team.column) * size_of(Terms);
  };
  const std::byte* gains = first(affine.gain);
  const std::byte* offsets = Offset ? first(affine.offset) : nullptr;
  const float least = affine.one * factor;
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    FloatChunk gain = FloatChunk::load(gains, Terms, i * tile::kStretch);
    const FloatChunk offset = Offset ? FloatChunk::load(offsets, Terms, i * tile::kStretch) : FloatChunk{};
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      const float whole = fmaf(gain.values[j], factor, least);
      gain.values[j] =
          Offset ? fmaf(chunks[i].values[j], whole, offset.values[j]) : chunks[i].values[j] * whole;
    }
    bits[i] = gain.pack(Type);
  }
}

// For any terms and any thread.
template <DType Type>
__device__ void apply_terms(const TransformParams& p, const Team& team, const Floats& chunks, float factor,
                            Bits& bits) {
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    bits[i] = {};
    if (!team.holds(i)) continue;
    FloatChunk chunk = chunks[i];
    const auto apply = [&](const Term& term, auto change) {
      if (term.data != nullptr)
        chunk.apply(FloatChunk::load(term.row(team.row), term.dtype, team.column + i * tile::kStretch),
                    change);
    };
    const auto add = [](float value, float term) { return value + term; };
    chunk.apply([=](float value) { return value * factor; });
    apply(p.weight, [](float value, float weight) { return value * weight; });
    apply(p.bias, add);
    apply(p.scale, [](float value, float scale) { return fmaf(value, scale, value); });
    apply(p.shift, add);
    bits[i] = chunk.pack(Type);
  }
}

template <DType Type, bool Turned>
__global__ void __maxnreg__(kNormRegisters) normalize_rows(const __grid_constant__ TransformParams p) {
  const Team team(p);
  const Affine& affine = p.affine;
  if (blockIdx.x == 0 && affine.gain.data != nullptr && team.holds(threadIdx.x % 4))
    ptx::prefetch_to_l2(affine.gain.row(0) +
                        (team.column + threadIdx.x % 4 * tile::kStretch) * size_of(affine.gain.dtype));
  Bits bits;
  team.enter<false>(p, bits);  // a residual connection will read it again
  Floats chunks;
  const float factor = measure<Type>(p, team, bits, chunks);
  if (affine.gain.data == nullptr || !team.holds(kChunksPerThread - 1)) {
    apply_terms<Type>(p, team, chunks, factor, bits);
  } else if (affine.offset.data == nullptr) {
    affine.gain.dtype == Type ? apply_affine<Type, Type, false>(affine, team, chunks, factor, bits)
                              : apply_affine<Type, DType::f32, false>(affine, team, chunks, factor, bits);
  } else {
    affine.gain.dtype == Type ? apply_affine<Type, Type, true>(affine, team, chunks, factor, bits)
                              : apply_affine<Type, DType::f32, true>(affine, team, chunks, factor, bits);
  }
  __syncwarp();
  store<Type, Turned>(p, team, bits);
}

template <DType Type, bool Turned>
__global__ void __launch_bounds__(kMaxThreads) activate_rows(const __grid_constant__ TransformParams p) {
  const Team team(p);
  Bits bits;
  Bits factors;
  team.enter<true>(p, bits);
  const Term& multiplier = p.multiplier;
  if (multiplier.data != nullptr)
    team.load(static_cast<const uint16_t*>(multiplier.data) + team.row * multiplier.stride, factors);

  const auto activate = [&](Epilogue activation) {
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      FloatChunk chunk = FloatChunk::unpack(Type, bits[i]);
      chunk.apply([=](float value) { return tile::activate(activation, value); });
      if (multiplier.data != nullptr)
        chunk.apply(FloatChunk::unpack(Type, factors[i]), [](float value, float by) { return value * by; });
      bits[i] = chunk.pack(Type);
    }
  };
  switch (p.activation) {
    case Epilogue::gelu:
      activate(Epilogue::gelu);
      break;
    case Epilogue::gelu_tanh:
      activate(Epilogue::gelu_tanh);
      break;
    case Epilogue::silu:
      activate(Epilogue::silu);
      break;
    case Epilogue::relu:
      activate(Epilogue::relu);
      break;
    case Epilogue::none:
      if (multiplier.data != nullptr) activate(Epilogue::none);
  }
  store<Type, Turned>(p, team, bits);
}

__global__ void __launch_bounds__(kAnyThreads) transform_any(const __grid_constant__ TransformParams p) {
  const int64_t row = blockIdx.x;
  const int64_t columns = p.matrix.columns;
  const auto count = static_cast<float>(columns);
  const auto input = [&](int64_t column) {
    return tile::load_float(p.matrix.input + row * p.matrix.input_pitch, p.matrix.dtype, column);
  };
  const auto partial_sum = [&](auto term) {
    float sum = 0;
    for (int64_t column = threadIdx.x; column < columns; column += kAnyThreads) sum += term(input(column));
    return sum;
  };
  ptx::follow_previous_grid();
  float mean = 0;
  float factor = 1;
  if (p.norm == Norm::layer) mean = team_sum<0>(partial_sum([](float value) { return value; })) / count;
  if (p.norm != Norm::none) {
    const auto square = [=](float value) { return (value - mean) * (value - mean); };
    factor = rsqrtf(team_sum<1>(partial_sum(square)) / count + p.epsilon);
  }
  for (int64_t column = threadIdx.x; column < columns; column += kAnyThreads) {
    float value = (tile::activate(p.activation, input(column)) - mean) * factor;
    if (p.multiplier.data != nullptr) value *= p.multiplier.at(row, column);
    if (p.weight.data != nullptr) value *= p.weight.at(row, column);
    if (p.bias.data != nullptr) value += p.bias.at(row, column);
    if (p.scale.data != nullptr) value *= 1 + p.scale.at(row, column);
    if (p.shift.data != nullptr) value += p.shift.at(row, column);
    tile::store_float(p.matrix.codes + row * p.matrix.codes_pitch, p.matrix.dtype, column, value);
  }
}

TransformParams params_of(const TransformArgs& args) {
  const auto term = [&](const std::optional<TensorView>& tensor) -> Term {
    if (!tensor) return {};
    if (tensor->rank == 1 || tensor->sizes[0] == 1) return {tensor->data(), tensor->dtype};
    return {tensor->data(), tensor->dtype, tensor->strides[0],
            static_cast<unsigned>(args.out.rows / tensor->sizes[0])};
  };
  const Prologue& prologue = args.prologue;
  TransformParams p{quantize_params({args.input, args.out}),
                    prologue.activation,
                    prologue.norm,
                    prologue.epsilon,
                    term(prologue.multiplier),
                    term(prologue.weight),
                    term(prologue.bias),
                    term(prologue.scale),
                    term(prologue.shift)};
  const Affine affine{prologue.scale ? p.scale : p.weight, prologue.shift ? p.shift : p.bias,
                      prologue.scale ? 1.0F : 0.0F};
  const DType terms = affine.gain.dtype;
  if (!(prologue.scale && prologue.weight) && !(prologue.bias && (prologue.scale || prologue.shift)) &&
      (terms == DType::f32 || terms == args.input.dtype) &&
      (!affine.offset.data || affine.offset.dtype == terms))
    p.affine = affine;
  p.per_column = 1.0F / static_cast<float>(args.out.columns);
  p.turn_factor = turn_factor(p.matrix.hadamard);
  return p;
}

using RowsKernel = void (*)(TransformParams);

bool normalizes(const PrologueKind& prologue) { return !prologue.activates() && !prologue.empty(); }

template <DType Type>
RowsKernel rows_kernel(const PrologueKind& prologue, bool turned) {
  if (!normalizes(prologue)) return turned ? activate_rows<Type, true> : activate_rows<Type, false>;
  return turned ? normalize_rows<Type, true> : normalize_rows<Type, false>;
}

class RowsPlan final : public DevicePlan<Transform> {
 public:
  RowsPlan(const TransformProblem& problem, const Device& device)
      : DevicePlan(device),
        kernel_((problem.dtype == DType::bf16
                     ? rows_kernel<DType::bf16>
                     : rows_kernel<DType::f16>)(problem.prologue, hadamard_of(problem.format) != 0)),
        normalizes_(normalizes(problem.prologue)) {
    // Fewer lanes cost a few shuffles, and must leave markedly fewer idle.
    const int64_t threads = std::max<int64_t>(ceil_div(problem.columns, 4 * kThreadColumns) * 4, 1);
    for (int shift = 4; shift >= 3 && problem.rows >= device.processors; --shift) {
      if (threads <= 1 << 2 * shift &&
          round_up(threads, 1 << shift) < 0.92 * round_up(threads, 1 << lane_shift_))
        lane_shift_ = shift;
    }
    block_ = team_block(32 * ceil_div(threads, 1 << lane_shift_));
  }

 private:
  void run(const TransformArgs& args, const Queue& queue, Memory /*workspace*/) const override {
    const auto blocks = static_cast<unsigned>(ceil_div(args.out.rows, block_.y << (5 - lane_shift_)));
    const int share = ceil_div(blocks, device().processors);
    TransformParams params = params_of(args);
    params.lane_shift = lane_shift_;
    // A product that follows a tiny grid can draw its weights into L2 meanwhile.
    params.releases_early = share == 1;
    // A norm's block spends most of its life on reductions, with no load in flight. So it starts those of the
    // block that will take its place.
    const auto resident = static_cast<unsigned>(kNormThreads / (block_.x * block_.y) * device().processors);
    if (normalizes_) params.rows_ahead = resident * (block_.y << (5 - lane_shift_));
    // A small grid would crowd onto the SMs that the previous kernel leaves idle. Unused shared memory holds
    // each SM to its share.
    constexpr int kCrowd = 6;
    constexpr int kBlockReserve = 2048;
    const bool spreads = device().architecture >= 90 && share > 1 && share <= kCrowd;
    const size_t unused = spreads ? device().shared_memory / share - kBlockReserve : 0;
    const InFlight earlier(queue);
    queue.launch(kernel_, {.grid = blocks, .block = block_, .shared_bytes = unused, .overlap = true}, params);
    earlier.note(params.releases_early ? Release::at_once : Release::after_waiting,
                 {Bytes::of(args.out.data), args.out.format ? Bytes::of(args.out.scales) : Bytes{}});
  }

  RowsKernel kernel_;
  bool normalizes_;
  int lane_shift_ = 5;
  dim3 block_;
};

class AnyPlan final : public DevicePlan<Transform> {
 public:
  using DevicePlan::DevicePlan;

  int64_t workspace_bytes(const TransformArgs& /*args*/) const override { return 0; }

 private:
  void run(const TransformArgs& args, const Queue& queue, Memory /*workspace*/) const override {
    queue.launch(transform_any,
                 {.grid = static_cast<unsigned>(args.out.rows), .block = kAnyThreads, .overlap = true},
                 params_of(args));
  }
};

Refusal rows_refuse(const TransformProblem& problem, const Device& device) {
  const int widest = (normalizes(problem.prologue) ? kNormThreads : kMaxThreads) * kThreadColumns;
  if (!runs_on(device)) return kTooOld;
  if (problem.dtype == DType::f32) return "takes only bf16 and f16";
  if (problem.alignment < 16 || problem.columns % kChunk != 0)
    return "takes only rows of whole, aligned vectors of 16 bytes";
  return problem.columns > widest ? text("takes at most {} columns", widest) : Refusal();
}

Refusal any_refuses(const TransformProblem& /*problem*/, const Device& device) {
  return runs_on(device) ? Refusal() : kTooOld;
}

// At this percentage of the memory's rate.
template <int Percent>
std::vector<Config> configs(const TransformProblem& problem, const Device& device) {
  const Rates rates = rates_of(device);
  const int64_t floats = problem.columns * size_of(problem.dtype);
  const int64_t row_bytes = floats * (problem.prologue.multiplier ? 2 : 1) +
                            (problem.format ? problem.format->row_bytes(problem.columns) : floats);
  const double bytes = static_cast<double>(problem.rows) * static_cast<double>(row_bytes);
  return {{.name = "default", .seconds = rates.launch + bytes / (Percent / 100.0 * rates.memory)}};
}

std::unique_ptr<Plan<Transform>> rows_plan(const TransformProblem& problem, const Device& device,
                                           std::string_view /*config*/) {
  return std::make_unique<RowsPlan>(problem, device);
}

std::unique_ptr<Plan<Transform>> any_plan(const TransformProblem& /*problem*/, const Device& device,
                                          std::string_view /*config*/) {
  return std::make_unique<AnyPlan>(device);
}

}  // namespace
}  // namespace sm80

extern const Kernel<Transform> sm80_transform{"sm80_transform",
                                              sm80::rows_refuse,
                                              sm80::configs<85>,
                                              sm80::rows_plan,
                                              {kPrologues | Options{Option::turned_format}, kRowFormats}};
extern const Kernel<Transform> sm80_transform_any{
    "sm80_transform_any", sm80::any_refuses, sm80::configs<25>, sm80::any_plan, {kPrologues}};

}  // namespace nb::gpu
