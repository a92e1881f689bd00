#include "backends/cpu/linear_input.hpp"

#include <algorithm>
#include <numeric>

#include "backends/cpu/addresses.hpp"
#include "backends/cpu/quantize.hpp"
#include "core/fork.hpp"
#include "core/host.hpp"

namespace nb::cpu {
namespace {

int64_t row_scale_bytes(const Format& format, int64_t columns) {
  return format.scale_columns(columns) * size_of(format.scale_dtype());
}

// The value of each stored byte or nibble.
const std::array<float, 256>& code_values(CodeType type) {
  const ForkDelay delay;
  static const auto tables = [] {
    std::array<std::array<float, 256>, 4> values{};
    for (size_t code = 0; code < values.size(); ++code) {
      for (int stored = 0; stored < 256; ++stored) {
        values[code][stored] = decode_code(static_cast<CodeType>(code), stored);
      }
    }
    return values;
  }();
  return tables[static_cast<size_t>(type)];
}

}  // namespace

PreparedInput::PreparedInput(const LinearArgs& args, const RowRoutines& routines, const Product& product,
                             int span, int64_t capacity, Workspace& workspace)
    : args_(args), routines_(routines), product_(product), span_(span), capacity_(capacity) {
  const int64_t columns = args.input.columns;
  const int64_t blocks = ceil_div(columns, kBlockDepth) * capacity;
  operands_ = workspace.take(blocks * kBlockDepth * product.operand_bytes);
  terms_ = workspace.take(blocks * kMaxSpans * int64_t{sizeof(SpanTerms)});
  if (args.weight.format->has_offsets())
    group_sums_ = workspace.take(blocks * kMaxSpans * int64_t{sizeof(float)});
  if (args.input_format) {
    codes_ = workspace.take(capacity * args.input_format->row_bytes(columns));
    scales_ = workspace.take(capacity * row_scale_bytes(*args.input_format, columns));
  }
}

void PreparedInput::prepare(int64_t row, int64_t slot) const {
  if (args_.input_format) {
    arrange(quantize(row, slot), 0, slot);
  } else {
    arrange(args_.input, row, slot);
  }
}

MatrixView PreparedInput::quantize(int64_t row, int64_t slot) const {
  const Format format = quantized_input(args_);
  const TensorView& input = args_.input.data;
  const int64_t columns = args_.input.columns;
  const int64_t bytes = format.row_bytes(columns);
  const QuantizeArgs one_row{
      .input = TensorView::dense(input.memory + row * input.pitch(0), input.dtype, {1, columns}),
      .out = {.rows = 1,
              .columns = columns,
              .format = format,
              .data = TensorView::dense(codes_ + slot * bytes, format.data_dtype(), {1, bytes}),
              .scales = TensorView::dense(scales_ + slot * row_scale_bytes(format, columns),
                                          format.scale_dtype(), {1, format.scale_columns(columns)})},
      .scale_rule = default_scale_rule(format)};
  quantize_block_row(routines_, one_row, 0);
  return one_row.out;
}

void PreparedInput::arrange(const MatrixView& matrix, int64_t row, int64_t slot) const {
  for (int64_t block = 0; block * kBlockDepth < matrix.columns; ++block) {
    const int64_t first = block * kBlockDepth;
    const int count = std::min<int64_t>(kBlockDepth, matrix.columns - first);
    const int depth = round_up(count, step());
    if (product_.prepare == nullptr) {
      auto* to = reinterpret_cast<float*>(operands(block, slot));
      arrange_floats(matrix, row, first, count, to);
      std::fill(to + count, to + depth, 0.0F);
      sum_groups(block, slot, depth);
      continue;
    }
    const int8_t* codes = reinterpret_cast<const int8_t*>(row_of(matrix.data, row)) + first;
    std::array<int8_t, kBlockDepth> padded;
    if (count < depth) {
      std::fill(std::copy_n(codes, count, padded.begin()), padded.end(), 0);
      codes = padded.data();
    }
    SpanTerms* span_terms = terms(block, slot);
    product_.prepare(codes, depth, span_, operands(block, slot), span_terms);
    for (int column = 0; column < count; column += span_, ++span_terms) {
      span_terms->scale = *reinterpret_cast<const float*>(scale_address(matrix, row, first + column));
    }
    sum_groups(block, slot, depth);
  }
}

// Integer operands of 4-bit weights are bytes, which are reordered only within eights.
void PreparedInput::sum_groups(int64_t block, int64_t slot, int depth) const {
  const Format& weight = *args_.weight.format;
  if (!weight.has_offsets()) return;
  float* sums = group_sums(block, slot);
  std::fill_n(sums, kMaxSpans, 0.0F);
  for (int first = 0; first < depth; first += kPanelStep) {
    float& sum = sums[first / weight.block_columns];
    if (product_.prepare == nullptr) {
      const float* values = reinterpret_cast<const float*>(operands(block, slot)) + first;
      sum += std::reduce(values, values + kPanelStep, 0.0F);
    } else {
      const int8_t* codes = reinterpret_cast<const int8_t*>(operands(block, slot)) + first;
      sum += static_cast<float>(std::accumulate(codes, codes + kPanelStep, 0)) *
             terms(block, slot)[first / span_].scale;
    }
  }
}

void PreparedInput::arrange_floats(const MatrixView& matrix, int64_t row, int64_t first, int count,
                                   float* to) const {
  const std::byte* from = row_of(matrix.data, row);
  if (!matrix.format) {
    routines_.read(matrix.data.dtype, from + first * size_of(matrix.data.dtype), count, to);
    return routines_.turn(input_turn(args_), to, count);
  }
  const auto& values = code_values(matrix.format->code);
  const auto* bytes = reinterpret_cast<const uint8_t*>(from + matrix.format->row_bytes(first));
  const bool nibbles = matrix.format->code_bits() == 4;
  for (int start = 0; start < count; start += kPanelStep) {
    const float scale = scale_at(matrix, row, first + start);
    for (int i = start; i < std::min(start + kPanelStep, count); ++i) {
      to[i] = values[nibbles ? (bytes[i / 2] >> (i % 2 * 4)) & 0xF : bytes[i]] * scale;
    }
  }
}

}  // namespace nb::cpu
