// Quantization to every format: shaders/quantize.comp.
#include <bit>

#include "backends/vulkan/kernels/kernels.hpp"
#include "backends/vulkan/kernels/shader.hpp"
#include "backends/vulkan/kernels/spirv.hpp"

namespace nb::vulkan {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxBands = 512;
constexpr double kOperationsPerElement = 80;

enum class Pass : uint32_t { blocks, measure_bands, encode_bands };

struct Parameters {
  uint32_t first_group;
  Pass pass;
  uint32_t rows, columns;
  Address input, codes, scales, given_scales, band_maxima, extra;
  int64_t input_pitch, codes_pitch;
  uint32_t block_rows, block_columns, blocks_down, blocks_across;
  uint32_t team, bands;
  uint32_t rule;
  float amax_limit;
  float turn_factor;
};

struct Variant {
  Config config;
};

// Cuts the matrix into blocks, each with a team. Returns the workgroups.
int64_t cut(Parameters& call, Pass pass, int64_t block_rows, int64_t block_columns, int64_t blocks_across) {
  call.pass = pass;
  call.block_rows = block_rows;
  call.block_columns = block_columns;
  call.blocks_down = ceil_div(std::max(call.rows, 1U), block_rows);
  call.blocks_across = blocks_across;
  call.team =
      std::min<uint64_t>(std::bit_ceil<uint64_t>(block_rows * ceil_div(block_columns, kPiece)), kThreads);
  return std::max<int64_t>(ceil_div(call.blocks_down * blocks_across, kThreads / call.team), 1);
}

class QuantizePlan final : public Plan<Quantize> {
 public:
  QuantizePlan(const QuantizeProblem& problem, const Device& device, const Variant& /*variant*/)
      : device_(device.index),
        format_(problem.format),
        pipeline_(compile(device, {spirv::kQuantize, words(kThreads, element_of(problem.dtype),
                                                           access_of(problem.alignment, 8, problem.columns),
                                                           element_of(format_.code), format_.hadamard,
                                                           format_.scale, format_.has_offsets())})) {}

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
    call.rule = static_cast<uint32_t>(args.scale_rule);
    call.amax_limit = args.amax_limit;
    call.turn_factor = turn_factor(format_.hadamard);
    const double operations = (kOperationsPerElement + format_.hadamard / 2.0) * rows * columns;

    enqueue(device_, context, [&](Commands& commands) {
      call.input = commands.address(args.input);
      call.codes = commands.address(args.out.data);
      call.scales = commands.address(args.out.scales);
      call.given_scales = commands.address(args.given_scales);
      call.band_maxima = commands.address(context.workspace, workspace_bytes(args));
      if (format_.has_offsets()) call.extra = commands.address(args.out.offsets);
      if (format_.has_tensor_scale()) call.extra = commands.address(args.out.tensor_scale);
      const auto run = [&](int64_t groups) { commands.dispatch(pipeline_, call, groups, operations); };
      const int64_t band_rows = ceil_div(rows, kMaxBands);
      call.bands = ceil_div(rows, band_rows);
      if (banded()) run(cut(call, Pass::measure_bands, band_rows, columns, 1));
      if (format_.block_rows == Format::kWhole)
        return run(cut(call, Pass::encode_bands, band_rows, columns, 1));
      const int64_t width = format_.block_columns == Format::kWhole ? columns : format_.block_columns;
      run(cut(call, Pass::blocks, format_.block_rows, width, format_.scale_columns(columns)));
    });
  }

 private:
  bool banded() const { return format_.block_rows == Format::kWhole || format_.has_tensor_scale(); }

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
    "quantize_teams", refuses, Quantize{},
    {{Option::given_scales, Option::turned_format, Option::short_scales}, kWeightFormats});

}  // namespace nb::vulkan
