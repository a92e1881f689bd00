// A norm and modulation, or an activation, in one pass with the quantization that follows it.
//
// `sm80_transform` holds a row in its team's registers, four chunks of 8 to a thread, and writes floats or
// codes with a scale per row, which it turns on the tensor cores. `sm80_transform_any` takes every size, type
// and alignment, and writes floats.
#include "backends/cuda/runtime/launch.hpp"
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

constexpr int kNormThreads = 512;
constexpr int kNormRegisters = 80;  // more would leave too few rows in flight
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
  __device__ float at(int64_t row, int64_t column) const {
    return tile::load_float(data, dtype, start(row) + column);
  }
};

struct TransformParams {
  QuantizeParams matrix;  // `codes` receives floats where there are no `scales`
  Epilogue activation;
  Norm norm;
  float epsilon;
  Term multiplier, weight, bias, scale, shift;
};

// A thread's chunks of a row. Those past its end hold zeros.
template <bool Turned>
struct Share {
  const TransformParams& p;
  Walk walk;
  unsigned inside[kChunksPerThread];  // each chunk's column, or the row's last chunk's

  __device__ explicit Share(const TransformParams& p) : p(p), walk(row_walk<Turned>()) {
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i)
      inside[i] = max(min(column(i), static_cast<int>(p.matrix.columns) - kChunk), 0);
  }

  __device__ int column(int i) const { return static_cast<int>(walk.column) + i * walk.column_step; }
  __device__ bool holds(int i) const { return column(i) < static_cast<int>(p.matrix.columns); }

  __device__ void load(const void* row, uint4 (&bits)[kChunksPerThread]) const {
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i)
      bits[i] = holds(i) ? static_cast<const uint4*>(row)[column(i) / kChunk] : uint4{};
  }

  // The type is settled outside the loop, so that its loads are in flight together.
  template <class Change>
  __device__ void apply(const Term& term, FloatChunk (&chunks)[kChunksPerThread], Change change) const {
    if (term.data == nullptr) return;
    const int64_t start = term.start(walk.row);
    const auto apply_as = [&](DType dtype) {
      const std::byte* row = static_cast<const std::byte*>(term.data) + start * size_of(dtype);
#pragma unroll
      for (int i = 0; i < kChunksPerThread; ++i)
        chunks[i].apply(FloatChunk::load(row, dtype, inside[i]), change);
    };
    if (term.dtype == DType::bf16) return apply_as(DType::bf16);
    if (term.dtype == DType::f16) return apply_as(DType::f16);
    apply_as(DType::f32);
  }

  template <DType Type>
  __device__ void finish(const uint4 (&bits)[kChunksPerThread]) const {
    const QuantizeParams& matrix = p.matrix;
    if constexpr (Turned)
      return finish_turned<std::conditional_t<Type == DType::bf16, tile::bf16, tile::f16>>(bits);
    if (matrix.scales == nullptr) {
      auto* row = reinterpret_cast<uint4*>(matrix.codes + walk.row * matrix.codes_pitch);
#pragma unroll
      for (int i = 0; i < kChunksPerThread; ++i) {
        if (holds(i)) row[column(i) / kChunk] = bits[i];
      }
      return;
    }
    const Chunks<Type, true> chunks(bits);
    chunks.store(matrix, walk, settle_scale(matrix, walk.row, team_max(chunks.amax()), threadIdx.x == 0));
  }

  // The turn's sums are not the definition's to the last bit, so a product serves for the division.
  template <class T>
  __device__ void finish_turned(const uint4 (&bits)[kChunksPerThread]) const {
    const QuantizeParams& matrix = p.matrix;
    tile::QuadRun run;
    tile::turn_by_products<T>(bits, matrix.hadamard, run);
    float most[kChunksPerThread] = {};
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
#pragma unroll
      for (const float value : run[i].values) most[i] = ptx::max_or_nan(most[i], fabsf(value));
    }
    const float own = ptx::max_or_nan(ptx::max_or_nan(most[0], most[1]), ptx::max_or_nan(most[2], most[3]));
    const float factor = turn_factor(matrix.hadamard);
    const float amax = __uint_as_float(team_max(__float_as_uint(own))) * factor;
    visit_code(matrix.code, [&]<CodeType Code>() {
      constexpr int kBits = code_bits(Code);
      const float scale = f32_scale(Code, amax, INFINITY);
      if (threadIdx.x == 0) static_cast<float*>(matrix.scales)[walk.row] = scale;
      const float to_codes = factor * __frcp_rn(scale);
      auto* row = reinterpret_cast<uint32_t*>(matrix.codes + walk.row * matrix.codes_pitch) +
                  column(0) / 32 * kBits + threadIdx.x % 4 * kBits / 4;
      const auto store = [&](auto quotient) {
#pragma unroll
        for (int i = 0; i < kChunksPerThread; ++i) {
          run[i].apply(quotient);
          const auto word = [&](int first) { return tile::encode_word<Code, true>(run[i].values + first); };
          if (kBits == 4 && holds(i)) row[i * kBits] = word(0);
          if constexpr (kBits == 8) {
            if (holds(i)) *reinterpret_cast<uint2*>(row + i * kBits) = {word(0), word(4)};
          }
        }
      };
      if (is_nan(scale)) return store([](float /*value*/) { return 0.0F; });
      store([=](float value) { return value * to_codes; });
    });
  }
};

template <DType Type, bool Turned>
__global__ void __maxnreg__(kNormRegisters) normalize_rows(const __grid_constant__ TransformParams p) {
  const Share<Turned> share(p);
  enter();
  if (share.walk.row >= p.matrix.rows) return;
  uint4 bits[kChunksPerThread];
  share.load(p.matrix.input + share.walk.row * p.matrix.input_pitch, bits);
  FloatChunk chunks[kChunksPerThread];
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) chunks[i] = FloatChunk::unpack(Type, bits[i]);

  if (p.norm != Norm::none) {
    const auto columns = static_cast<float>(p.matrix.columns);
    const float per_column = __frcp_rn(columns);
    float mean = 0;
    if (p.norm == Norm::layer) {
#pragma unroll
      for (const FloatChunk& chunk : chunks) {
#pragma unroll
        for (const float value : chunk.values) mean += value;
      }
      // A true quotient, so that a constant row becomes zeros.
      const float sum = team_sum<0>(mean);
      mean = fmaf(fmaf(-sum * per_column, columns, sum), per_column, sum * per_column);
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kChunksPerThread; ++i) {
      chunks[i].apply([=](float value) { return value - mean; });
      if (share.holds(i)) squares += chunks[i].squares();
    }
    const float factor = rsqrtf(team_sum<1>(squares) * per_column + p.epsilon);
#pragma unroll
    for (FloatChunk& chunk : chunks) chunk.apply([=](float value) { return value * factor; });
  }
  const auto add = [](float value, float term) { return value + term; };
  share.apply(p.weight, chunks, [](float value, float weight) { return value * weight; });
  share.apply(p.bias, chunks, add);
  share.apply(p.scale, chunks, [](float value, float scale) { return fmaf(value, scale, value); });
  share.apply(p.shift, chunks, add);
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) bits[i] = share.holds(i) ? chunks[i].pack(Type) : uint4{};
  share.template finish<Type>(bits);
}

template <DType Type, bool Turned>
__global__ void __launch_bounds__(kMaxThreads) activate_rows(const __grid_constant__ TransformParams p) {
  const Share<Turned> share(p);
  enter();
  if (share.walk.row >= p.matrix.rows) return;
  uint4 bits[kChunksPerThread];
  uint4 factors[kChunksPerThread];
  share.load(p.matrix.input + share.walk.row * p.matrix.input_pitch, bits);
  const Term& multiplier = p.multiplier;
  if (multiplier.data != nullptr)
    share.load(static_cast<const uint16_t*>(multiplier.data) + share.walk.row * multiplier.stride, factors);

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
      activate(Epilogue::none);
  }
  share.template finish<Type>(bits);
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
  enter();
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
  return {quantize_params({args.input, args.out}),
          prologue.activation,
          prologue.norm,
          prologue.epsilon,
          term(prologue.multiplier),
          term(prologue.weight),
          term(prologue.bias),
          term(prologue.scale),
          term(prologue.shift)};
}

int most_threads(const PrologueKind& prologue) { return prologue.activates() ? kMaxThreads : kNormThreads; }

using RowsKernel = void (*)(TransformParams);

template <DType Type>
RowsKernel rows_kernel(bool activates, bool turned) {
  if (activates) return turned ? activate_rows<Type, true> : activate_rows<Type, false>;
  return turned ? normalize_rows<Type, true> : normalize_rows<Type, false>;
}

class RowsPlan final : public DevicePlan<Transform> {
 public:
  RowsPlan(const TransformProblem& problem, const Device& device) : DevicePlan(device) {
    const bool turned = hadamard_of(problem.format) != 0;
    block_ = row_block(problem.rows, problem.columns, turned, device, most_threads(problem.prologue));
    kernel_ = (problem.dtype == DType::bf16 ? rows_kernel<DType::bf16>
                                            : rows_kernel<DType::f16>)(problem.prologue.activates(), turned);
  }

  int64_t workspace_bytes(const TransformArgs& /*args*/) const override { return 0; }

 private:
  void run(const TransformArgs& args, const Queue& queue, Memory /*workspace*/) const override {
    const auto blocks = static_cast<unsigned>(ceil_div(args.out.rows, block_.y));
    queue.launch(kernel_, {.grid = blocks, .block = block_, .overlap = true}, params_of(args));
  }

  dim3 block_;
  RowsKernel kernel_ = nullptr;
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
  const int widest = most_threads(problem.prologue) * kChunk * kChunksPerThread;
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
