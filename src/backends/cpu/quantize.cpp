// Quantization to every format: per block, one pass for its largest magnitude and one for its codes.
// Threads share rows of blocks.
#include "backends/cpu/quantize.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "backends/cpu/addresses.hpp"
#include "backends/cpu/kernels.hpp"
#include "core/grid.hpp"
#include "core/threads.hpp"

namespace nb::cpu {
namespace {

constexpr int kPiece = 1024;  // floats converted at a time
constexpr int kStep = 32;     // what RowRoutines::encode takes

// A run of one row.
struct Run {
  int64_t row;
  int64_t first;
  int64_t count;
};

// The input as floats, turned if the format is. It keeps the last piece that it converted, which then serves
// a block's second pass and the other blocks of its turn.
class Reader {
 public:
  Reader(const RowRoutines& routines, const QuantizeArgs& args)
      : routines(routines), args(args), hadamard_(args.out.format->hadamard) {}

  // Calls use(values, first, count) for each piece of a run, padded with zeros to kStep.
  template <class Use>
  void for_pieces(const Run& run, const Use& use) {
    for (int64_t first = run.first; first < run.first + run.count; first += kPiece) {
      const int64_t count = std::min<int64_t>(kPiece, run.first + run.count - first);
      use(read({run.row, first, count}), first, count);
    }
  }

  const RowRoutines& routines;
  const QuantizeArgs& args;

 private:
  const float* read(const Run& piece) {
    const TensorView& input = args.input;
    if (input.dtype == DType::f32 && piece.count % kStep == 0 && hadamard_ == 0)
      return reinterpret_cast<const float*>(row_of(input, piece.row)) + piece.first;
    const int64_t end = piece.first + piece.count;
    if (piece.row != held_.row || piece.first < held_.first || end > held_.first + held_.count) {
      const int64_t whole = std::max(hadamard_, 1);
      const int64_t first = piece.first / whole * whole;
      held_ = {piece.row, first, round_up(end, whole) - first};
      routines.read(input.dtype, row_of(input, piece.row) + first * size_of(input.dtype), held_.count,
                    buffer_.data());
      std::fill(buffer_.begin() + held_.count, buffer_.begin() + round_up(held_.count, kStep), 0.0F);
      routines.turn(hadamard_, buffer_.data(), held_.count);
    }
    return buffer_.data() + (piece.first - held_.first);
  }

  int hadamard_;
  Run held_{-1, 0, 0};
  alignas(64) std::array<float, kPiece> buffer_;
};

int32_t measure(Reader& reader, const Run& run) {
  int32_t largest = 0;
  reader.for_pieces(run, [&](const float* values, int64_t /*first*/, int64_t count) {
    largest = std::max(largest, reader.routines.magnitude(values, count));
  });
  return largest;
}

void encode(Reader& reader, const Run& run, float scale) {
  const RowRoutines& routines = reader.routines;
  const QuantizeArgs& args = reader.args;
  const Format& format = *args.out.format;
  reader.for_pieces(run, [&](const float* values, int64_t first, int64_t count) {
    std::byte* to = row_of(args.out.data, run.row) + format.row_bytes(first);
    const int64_t whole = count / kStep * kStep;
    routines.encode(format.code, values, whole, scale, to);
    if (whole == count) return;
    std::array<std::byte, kStep> last;
    routines.encode(format.code, values + whole, kStep, scale, last.data());
    std::byte* end = std::copy_n(last.begin(), format.row_bytes(count - whole), to + format.row_bytes(whole));
    // Set apart from the padding, which a negative given scale would turn into -0.
    if (format.code == CodeType::e2m1 && count % 2 == 1) end[-1] &= std::byte{0xF};
  });
}

// Stores the scale of the block that starts at (row, column), and returns it.
float set_scale(const QuantizeArgs& args, int64_t row, int64_t column, int32_t magnitude) {
  const Format& format = *args.out.format;
  const float amax = float_from_bits(magnitude);
  std::byte* to = scale_address(args.out, row, column);
  const bool given = args.given_scales && is_finite(amax);
  const std::byte* from = given ? args.given_scales->data() + (to - args.out.scales.data()) : nullptr;
  if (format.scale == ScaleType::e8m0) {
    *to = given ? *from : std::byte{e8m0_scale(format.code, args.scale_rule, amax, args.amax_limit)};
    return decode_e8m0(static_cast<uint8_t>(*to));
  }
  return *reinterpret_cast<float*>(to) =
             given ? *reinterpret_cast<const float*>(from) : f32_scale(format.code, amax, args.amax_limit);
}

// The largest result of of_row(reader, row's run), none of which is negative.
template <class OfRow>
int32_t largest_of_rows(const RowRoutines& routines, const QuantizeArgs& args, int threads,
                        const OfRow& of_row) {
  std::atomic<int32_t> largest = 0;
  parallel_for(threads, args.out.rows, [&](int64_t row, int /*thread*/) {
    Reader reader(routines, args);
    const int32_t magnitude = of_row(reader, Run{row, 0, args.out.columns});
    int32_t seen = largest.load();
    while (seen < magnitude && !largest.compare_exchange_weak(seen, magnitude)) {
    }
  });
  return largest;
}

void quantize_tensor(const RowRoutines& routines, const QuantizeArgs& args, int threads) {
  const float scale = set_scale(args, 0, 0, largest_of_rows(routines, args, threads, measure));
  parallel_for(threads, args.out.rows, [&](int64_t row, int /*thread*/) {
    Reader reader(routines, args);
    encode(reader, {row, 0, args.out.columns}, scale);
  });
}

int32_t measure_finite(Reader& reader, const Run& run) {
  int32_t largest = 0;
  reader.for_pieces(run, [&](const float* values, int64_t /*first*/, int64_t count) {
    largest = std::transform_reduce(values, values + count, largest, std::ranges::max, [](float value) {
      return static_cast<int32_t>(finite_magnitude(value));
    });
  });
  return largest;
}

// A run of whole groups, in a format for weights: each group becomes its quotients, and then all become
// codes.
void round_groups(const Reader& reader, const Run& run, const float* values, float tensor_scale) {
  const QuantizeArgs& args = reader.args;
  const Format& format = *args.out.format;
  alignas(64) std::array<float, kPiece> quotients;
  int64_t index = run.row * args.out.scales.sizes[1] + run.first / format.block_columns;
  for (int64_t first = 0; first < run.count; first += format.block_columns, ++index) {
    const std::span group(values + first, std::min<int64_t>(format.block_columns, run.count - first));
    Bounds bounds;
    for (const float value : group) bounds.add(value);
    const std::byte* given =
        args.given_scales ? args.given_scales->data() + index * scale_bytes(format.scale) : nullptr;
    const Grid grid = grid_for(format, bounds, args.amax_limit, tensor_scale, given);
    store_stored(format.scale, args.out.scales.data(), index, grid.stored_scale);
    if (format.has_offsets()) store_stored(format.scale, args.out.offsets.data(), index, grid.stored_offset);
    std::ranges::transform(group, quotients.begin() + first,
                           [&](float value) { return grid.quotient(value); });
  }
  const int64_t padded = round_up(run.count, kStep);
  std::fill(quotients.begin() + run.count, quotients.begin() + padded, 0.0F);
  std::array<std::byte, kPiece> codes;
  if (format.has_offsets()) {
    reader.routines.encode_unsigned(quotients.data(), padded, 1, codes.data());
  } else {
    reader.routines.encode(format.code, quotients.data(), padded, 1, codes.data());
  }
  std::copy_n(codes.begin(), format.row_bytes(run.count),
              row_of(args.out.data, run.row) + format.row_bytes(run.first));
}

void quantize_weight(const RowRoutines& routines, const QuantizeArgs& args, int threads) {
  float tensor_scale = 1;
  if (args.out.format->has_tensor_scale()) {
    const float amax = float_from_bits(largest_of_rows(routines, args, threads, measure_finite));
    tensor_scale = *args.out.tensor_scale.data<float>() = tensor_scale_for(amax, args.amax_limit);
  }
  parallel_for(threads, args.out.rows, [&](int64_t row, int /*thread*/) {
    Reader reader(routines, args);
    reader.for_pieces({row, 0, args.out.columns}, [&](const float* values, int64_t first, int64_t count) {
      round_groups(reader, {row, first, count}, values, tensor_scale);
    });
  });
}

class QuantizePlan final : public Plan<Quantize> {
 public:
  explicit QuantizePlan(const RowRoutines& routines) : routines_(routines) {}

  void launch(const QuantizeArgs& args, const Context& context) const override {
    const int threads = team_size(context.threads, kElementCost * args.out.rows * args.out.columns);
    const int block_rows = args.out.format->block_rows;
    if (args.out.format->is_for_weights()) return quantize_weight(routines_, args, threads);
    if (block_rows == Format::kWhole) return quantize_tensor(routines_, args, threads);
    parallel_for(threads, ceil_div(args.out.rows, block_rows), [&](int64_t index, int /*thread*/) {
      quantize_block_row(routines_, args, index * block_rows);
    });
  }

 private:
  const RowRoutines& routines_;
};

std::vector<Config> configs(const QuantizeProblem& problem, const InstructionSet& set) {
  const double elements = static_cast<double>(problem.rows) * problem.columns;
  return {{.name = "rows", .seconds = 2 * kElementCost * elements / set.flops, .tile = {1, kPiece, 1}}};
}

std::unique_ptr<Plan<Quantize>> plan(const QuantizeProblem& /*problem*/, const InstructionSet& set,
                                     std::string_view /*config*/) {
  return std::make_unique<QuantizePlan>(set.rows);
}

}  // namespace

void quantize_block_row(const RowRoutines& routines, const QuantizeArgs& args, int64_t first_row) {
  const Format& format = *args.out.format;
  const int64_t columns = args.out.columns;
  const int64_t end_row = std::min(first_row + format.block_rows, args.out.rows);
  const int64_t width = format.block_columns == Format::kWhole ? columns : format.block_columns;
  Reader reader(routines, args);
  for (int64_t block = 0, blocks = format.scale_columns(columns); block < blocks; ++block) {
    const int64_t first = block * width;
    const int64_t count = std::min(width, columns - first);
    int32_t largest = 0;
    for (int64_t row = first_row; row < end_row; ++row) {
      largest = std::max(largest, measure(reader, {row, first, count}));
    }
    const float scale = set_scale(args, first_row, first, largest);
    for (int64_t row = first_row; row < end_row; ++row) encode(reader, {row, first, count}, scale);
  }
}

const Operation<Quantize> kQuantize{
    nullptr,
    configs,
    plan,
    {{Option::given_scales, Option::turned_format, Option::short_scales}, kWeightFormats}};

}  // namespace nb::cpu
