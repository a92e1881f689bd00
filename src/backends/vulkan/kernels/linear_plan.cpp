#include "backends/vulkan/kernels/linear_plan.hpp"

#include <bit>
#include <limits>

#include "backends/vulkan/kernels/spirv.hpp"

namespace nb::vulkan {
namespace {

constexpr int kReduceThreads = 64;
constexpr int kMaxSplits = 32;
constexpr int kMaxResident = 8;  // workgroups on a processor
constexpr int kEpilogueRounds = 2;
constexpr int kLeastRounds = 4;         // of a split's loop
constexpr double kRoundLatency = 1200;  // clocks

// These two are as in shaders/linear.glsl.
enum class Scaling : uint32_t { none, per_row, per_group };
struct Parameters {
  uint32_t first_group, m, n, k;
  Address input, input_scales, weight, weight_scales, out, bias, residual, weight_extra, partials;
  uint32_t input_pitch, weight_pitch, out_pitch, residual_pitch;
  uint32_t input_block, weight_block;
  uint32_t choices;
  uint32_t splits, split_columns;
  uint32_t first_texel;
};

Scaling scaling_of(const Operand& operand) {
  if (!operand.format) return Scaling::none;
  return operand.format->block_columns == Format::kWhole ? Scaling::per_row : Scaling::per_group;
}

// A byte each: the Scaling, the type of the scales, and a bit for each further part.
uint32_t kind_of(const Operand& operand) {
  if (!operand.format) return 0;
  const Format& format = *operand.format;
  return static_cast<uint32_t>(scaling_of(operand)) | static_cast<uint32_t>(format.scale) << 8 |
         uint32_t{format.has_offsets()} << 16 | uint32_t{format.has_tensor_scale()} << 17;
}

Element element_of(const Operand& operand) {
  return operand.format ? vulkan::element_of(operand.format->code) : vulkan::element_of(operand.dtype);
}

int bits_of(const Operand& operand) {
  return operand.format ? operand.format->code_bits() : 8 * size_of(operand.dtype);
}

Access access_of(const Operand& operand, int64_t k, int tile_k = 0) {
  return vulkan::access_of(operand.alignment, bits_of(operand), k, tile_k);
}

uint32_t block_of(const std::optional<Format>& format) {
  const auto shift = [](unsigned size) { return size == Format::kWhole ? 31 : std::countr_zero(size); };
  return format ? shift(format->block_rows) | shift(format->block_columns) << 8 : 0;
}

uint32_t pitch_of(std::string_view argument, const TensorView& matrix) {
  if (matrix.sizes[0] <= 1) return 0;
  if (matrix.pitch(0) > std::numeric_limits<uint32_t>::max()) {
    fail(NB_UNSUPPORTED, "linear: {}'s rows are {} bytes apart; vulkan takes under 2^32", argument,
         matrix.pitch(0));
  }
  return matrix.pitch(0);
}

int64_t tiles_of(const std::array<int, 3>& tile, int64_t m, int64_t n) {
  return ceil_div(m, tile[0]) * ceil_div(n, tile[1]);
}

int64_t splits_of(const LinearVariant& variant, const LinearProblem& problem, const Device& device) {
  const int64_t tiles = std::max<int64_t>(tiles_of(variant.config.tile, problem.m, problem.n), 1);
  const int64_t rounds = ceil_div(problem.k, variant.config.tile[2]);
  const int64_t wanted = std::min(variant.fill * device.processors / tiles, rounds / kLeastRounds);
  return wanted <= 1 ? 1 : ceil_div(rounds, ceil_div(rounds, std::min<int64_t>(wanted, kMaxSplits)));
}

Program product_program(const LinearProblem& problem, const LinearVariant& variant, bool texture) {
  Program program{
      variant.code,
      words(variant.threads, element_of(problem.input), kind_of(problem.input),
            access_of(problem.input, problem.k, variant.config.tile[2]), element_of(problem.weight),
            kind_of(problem.weight), access_of(problem.weight, problem.k), texture),
      variant.full_subgroups};
  program.constants.insert(program.constants.end(), variant.constants.begin(), variant.constants.end());
  return program;
}

}  // namespace

int Staging::step(const LinearProblem& problem, int limit) const {
  int columns = std::min(k, limit);
  for (const Operand* operand : {&problem.input, &problem.weight}) {
    if (scaling_of(*operand) >= Scaling::per_group)
      columns = std::min(columns, operand->format->block_columns);
  }
  return columns;
}

int64_t Staging::shared_bytes(const LinearProblem& problem, int step, int64_t extra_bytes) const {
  const int weight_bytes = element_bytes == 4 ? 4 : 1;
  const int64_t operands = terms * m * (k * element_bytes + kQuadBytes) + n * (k * weight_bytes + kQuadBytes);
  const int scales = (scaling_of(problem.input) >= Scaling::per_group ? m : 0) +
                     (problem.weight.format->has_offsets() ? 2 : 1) * n + 4;
  return std::max(operands, extra_bytes) + (has_groups(problem) ? k / step * scales * 4 : kQuadBytes);
}

Refusal refuses_linear(const LinearProblem& problem) {
  if (!problem.weight.format) return "needs a quantized weight";
  if (element_of(problem.input) == Element::int4) return "takes no INT4 input";
  if (std::max({problem.m, problem.n, problem.k}) > kMaxSize) return "takes sizes up to 2^28";
  return {};
}

bool has_groups(const LinearProblem& problem) {
  return std::max(scaling_of(problem.input), scaling_of(problem.weight)) >= Scaling::per_group;
}

bool has_integer_codes(const LinearProblem& problem) {
  return element_of(problem.input) == Element::int8 && element_of(problem.weight) != Element::e4m3;
}

double weight_bytes(const LinearProblem& problem) {
  return static_cast<double>(problem.n) * problem.weight.format->row_bytes(problem.k);
}

void add_splits(std::vector<LinearVariant>& list, LinearVariant variant, const LinearProblem& problem,
                const Device& device, int64_t shared_bytes, double clocks) {
  const double tiles = tiles_of(variant.config.tile, problem.m, problem.n);
  const int resident = std::min<int64_t>(device.shared_memory / shared_bytes, kMaxResident);
  const double latency = std::max(kRoundLatency, std::min(resident, 2) * clocks);
  for (const int fill : {0, resident}) {
    variant.fill = fill;
    const int64_t splits = splits_of(variant, problem, device);
    if (fill != 0 && splits == 1) break;
    if (fill != 0) variant.config.name += "-split";
    const double rounds = ceil_div(ceil_div(problem.k, variant.config.tile[2]), splits);
    const double groups = std::ceil(tiles * splits / device.processors);
    const double round = std::max(groups * clocks, std::ceil(groups / resident) * latency);
    const double partials = splits > 1 ? 4.0 * splits * problem.m * problem.n : 0;
    variant.config.seconds = (rounds + kEpilogueRounds) * round / Cost::kClock +
                             Cost::of_reading(device, weight_bytes(problem) / 2 + partials) +
                             (splits > 1 ? 2 : 1) * Cost::kDispatch;
    list.push_back(variant);
  }
}

void add_textures(std::vector<LinearVariant>& list, const LinearProblem& problem, const Traits& traits) {
  if (access_of(problem.weight, problem.k) != Access::whole) return;
  if (problem.n * (problem.k / kPiece) > traits.max_texels) return;
  for (LinearVariant twin : std::vector(list)) {
    twin.texture = true;
    twin.config.name += "-texture";
    twin.config.seconds *= 1.01;  // a buffer is the default
    list.push_back(twin);
  }
}

LinearPlan::LinearPlan(const LinearProblem& problem, const Device& device, const LinearVariant& variant)
    : device_(device.index),
      tile_(variant.config.tile),
      splits_(splits_of(variant, problem, device)),
      max_texels_(traits_of(device).max_texels),
      product_(compile(device, product_program(problem, variant, false))) {
  if (variant.texture) textured_ = &compile(device, product_program(problem, variant, true));
  if (splits_ == 1) return;
  // It applies only the scales that hold for all of K, so most formats share one program.
  const auto kind = [](const Operand& operand) {
    return scaling_of(operand) == Scaling::per_row || operand.is(FormatId::nvfp4) ? kind_of(operand) : 0;
  };
  reduce_ = &compile(device, {spirv::kLinearReduce,
                              words(kReduceThreads, 0, kind(problem.input), 0, 0, kind(problem.weight))});
}

int64_t LinearPlan::workspace_bytes(const LinearArgs& args) const {
  return splits_ == 1 ? 0 : 4 * splits_ * args.input.rows * round_up(args.weight.rows, 4);
}

void LinearPlan::launch_routed(const LinearArgs& args, const std::optional<TensorView>& routes,
                               const Context& context) const {
  const int64_t m = args.out.sizes[0];
  const int64_t n = args.out.sizes[1];
  const int64_t k = args.input.columns;
  const auto byte = [](auto value, int index) { return static_cast<uint32_t>(value) << 8 * index; };
  Parameters call{};
  call.m = m;
  call.n = n;
  call.k = k;
  call.input_pitch = pitch_of("input", args.input.data);
  call.weight_pitch = pitch_of("weight", args.weight.data);
  call.out_pitch = pitch_of("out", args.out);
  call.residual_pitch = args.residual ? pitch_of("residual", *args.residual) : 0;
  call.input_block = block_of(args.input.format);
  call.weight_block = block_of(args.weight.format) | byte(args.weight.tensor_scale.sizes[0] == 1 ? 31 : 0, 2);
  call.choices = byte(vulkan::element_of(args.out.dtype), 0) |
                 byte(vulkan::element_of(args.bias ? args.bias->dtype : DType::f32), 1) |
                 byte(args.epilogue, 2);
  call.splits = routes ? m / args.input.rows : splits_;
  call.split_columns = round_up(ceil_div(k, splits_), tile_[2]);

  enqueue(device_, context, [&](Commands& commands) {
    call.input = commands.address(args.input.data);
    if (args.input.format) call.input_scales = commands.address(args.input.scales);
    call.weight = commands.address(args.weight.data);
    call.weight_scales = commands.address(args.weight.scales);
    if (args.weight.format->has_offsets()) call.weight_extra = commands.address(args.weight.offsets);
    if (args.weight.format->has_tensor_scale())
      call.weight_extra = commands.address(args.weight.tensor_scale);
    call.out = commands.address(args.out);
    call.bias = commands.address(args.bias);
    call.residual = commands.address(args.residual);
    call.partials =
        routes ? commands.address(routes) : commands.address(context.workspace, workspace_bytes(args));

    // Padded rows can take a weight past the texture's limit, and then it is read as a buffer.
    const int texel_bytes = args.weight.format->row_bytes(kPiece);
    const int64_t extent = args.weight.data.extent_bytes();
    const bool textured = textured_ != nullptr && extent + kTexelViewAlignment <= max_texels_ * texel_bytes;
    if (textured) call.first_texel = commands.bind_texels(args.weight.data.memory, extent, texel_bytes);
    const int64_t tiles = tiles_of(tile_, m, n);
    commands.dispatch(textured ? *textured_ : product_, call, tiles * splits_,
                      2.0 * tiles * std::max(tile_[0], 8) * tile_[1] * k);
    if (reduce_ != nullptr)
      commands.dispatch(*reduce_, call, m * ceil_div(n, 4 * kReduceThreads), 8.0 * splits_ * m * n);
  });
}

}  // namespace nb::vulkan
