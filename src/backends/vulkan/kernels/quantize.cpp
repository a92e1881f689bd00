// Quantization to every format: shaders/quantize.comp.
#include <bit>

#include "backends/vulkan/kernels/kernels.hpp"
#include "backends/vulkan/kernels/shader.hpp"
#include "backends/vulkan/kernels/spirv.hpp"

namespace nb::vulkan {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxBands = 512;
constexpr uint32_t kF32Scale = 3;  // follows the scale rules
constexpr double kOperationsPerElement = 80;

enum class Pass : uint32_t { blocks, measure_bands, encode_bands };

struct Parameters {
  uint32_t first_group;
  Pass pass;
  uint32_t rows, columns;
  Address input, codes, scales, given_scales, band_maxima;
  int64_t input_pitch, codes_pitch;
  uint32_t block_rows, block_columns, blocks_down, blocks_across;
  uint32_t team;
  uint32_t rule;
  float amax_limit;
  float turn_factor;
};

struct Variant {
  Config config;
};

uint32_t rule_of(ScaleType type, ScaleRule rule) {
  switch (type) {
    case ScaleType::f32:
      return kF32Scale;
    case ScaleType::e8m0:
      return static_cast<uint32_t>(rule);
  }
  __builtin_unreachable();
}

class QuantizePlan final : public Plan<Quantize> {
 public:
  QuantizePlan(const QuantizeProblem& problem, const Device& device, const Variant& /*variant*/)
      : device_(device.index),
        format_(problem.format),
        pipeline_(compile(device, {spirv::kQuantize, words(kThreads, element_of(problem.dtype),
                                                           access_of(problem.alignment, 8, problem.columns),
                                                           element_of(format_.code), format_.hadamard)})) {}

  int64_t workspace_bytes(const QuantizeArgs& /*args*/) const override {
    return banded() ? 4 * kMaxBands : 0;
  }

  void launch(const QuantizeArgs& args, const Context& context) const override {
    const int64_t rows = std::max<int64_t>(args.out.rows, 1);
    const int64_t columns = args.out.columns;
    Parameters call{};
    call.rows = args.out.rows;
    call.columns = columns;
    call.input_pitch = args.input.pitch(0);
    call.codes_pitch = args.out.data.pitch(0);
    call.block_rows = banded() ? ceil_div(rows, kMaxBands) : format_.block_rows;
    call.block_columns = format_.block_columns == Format::kWhole ? columns : format_.block_columns;
    call.blocks_down = ceil_div(rows, call.block_rows);
    call.blocks_across = format_.scale_columns(columns);
    const uint64_t pieces = uint64_t{call.block_rows} * ceil_div(call.block_columns, kPiece);
    call.team = std::min<uint64_t>(std::bit_ceil(pieces), kThreads);
    call.rule = rule_of(format_.scale, args.scale_rule);
    call.amax_limit = args.amax_limit;
    call.turn_factor = turn_factor(format_.hadamard);
    const int64_t groups = ceil_div(int64_t{call.blocks_down} * call.blocks_across, kThreads / call.team);
    const double operations = (kOperationsPerElement + format_.hadamard / 2.0) * rows * columns;

    enqueue(device_, context, [&](Commands& commands) {
      call.input = commands.address(args.input);
      call.codes = commands.address(args.out.data);
      call.scales = commands.address(args.out.scales);
      call.given_scales = commands.address(args.given_scales);
      call.band_maxima = commands.address(context.workspace, workspace_bytes(args));
      if (banded()) {
        call.pass = Pass::measure_bands;
        commands.dispatch(pipeline_, call, groups, operations);
        call.pass = Pass::encode_bands;
      }
      commands.dispatch(pipeline_, call, groups, operations);
    });
  }

 private:
  bool banded() const { return format_.block_rows == Format::kWhole; }

  int device_;
  Format format_;
  const Pipeline& pipeline_;
};

Refusal refuses(const QuantizeProblem& problem, const Device& /*device*/) {
  return exceeds_limits(problem.rows, problem.columns);
}

std::vector<Variant> variants(const QuantizeProblem& problem, const Device& device) {
  const double bytes = static_cast<double>(problem.rows) * problem.columns * (size_of(problem.dtype) + 1);
  return {{{"teams", Cost::kDispatch + 2 * Cost::of_reading(device, bytes), {kThreads / 8, kThreads, 1}}}};
}

}  // namespace

constinit const Kernel<Quantize> kQuantize = kernel_of<QuantizePlan, variants>(
    "quantize_teams", refuses, Quantize{}, {{Option::given_scales, Option::turned_format}, kScaledFormats});

}  // namespace nb::vulkan
