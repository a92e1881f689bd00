#include <algorithm>
#include <cstring>

#include "core/host.hpp"
#include "core/threads.hpp"
#include "core/turn.hpp"
#include "reference/reference.hpp"

namespace nb::reference {
namespace {

struct Range {
  int64_t first;
  int64_t end;
};

Range block_range(int64_t index, int block, int64_t size) {
  if (block == Format::kWhole) return {0, size};
  return {index * block, std::min((index + 1) * block, size)};
}

float block_amax(const TensorView& input, Range rows, Range columns) {
  uint32_t bits = 0;
  for (int64_t row = rows.first; row < rows.end; ++row) {
    for (int64_t column = columns.first; column < columns.end; ++column) {
      bits = std::max(bits, bits_of(load(input, row * input.strides[0] + column)) & kMagnitudeMask);
    }
  }
  return float_from_bits(bits);
}

void write_scale(const QuantizeArgs& args, int64_t index, float amax) {
  const Format& format = *args.out.format;
  const TensorView& scales = args.out.scales;
  if (args.given_scales && is_finite(amax)) {
    const int bytes = size_of(scales.dtype);
    std::memcpy(scales.data() + index * bytes, args.given_scales->data() + index * bytes, bytes);
    return;
  }
  switch (format.scale) {
    case ScaleType::f32:
      scales.data<float>()[index] = f32_scale(format.code, amax, args.amax_limit);
      break;
    case ScaleType::e8m0:
      scales.data<uint8_t>()[index] = e8m0_scale(format.code, args.scale_rule, amax, args.amax_limit);
      break;
  }
}

void write_codes(const QuantizeArgs& args, int64_t row) {
  const MatrixView& out = args.out;
  const auto code = [&](int64_t column) {
    if (column == out.columns) return encode_code(out.format->code, 0);
    return encode_code(out.format->code,
                       load(args.input, row * args.input.strides[0] + column) / scale_at(out, row, column));
  };
  uint8_t* bytes = out.data.data<uint8_t>() + row * out.data.strides[0];
  for (int64_t byte = 0; byte < out.data.sizes[1]; ++byte) {
    bytes[byte] = out.format->code_bits() == 8 ? code(byte) : code(2 * byte) | code(2 * byte + 1) << 4;
  }
}

void round_blocks(const QuantizeArgs& args) {
  const MatrixView& out = args.out;
  const int64_t blocks_across = out.scales.sizes[1];
  const int64_t blocks = out.scales.elements();
  const int threads = team_size(0, out.rows * out.columns * kElementCost);
  parallel_for(threads, blocks, [&](int64_t block, int /*thread*/) {
    const Range rows = block_range(block / blocks_across, out.format->block_rows, out.rows);
    const Range columns = block_range(block % blocks_across, out.format->block_columns, out.columns);
    write_scale(args, block, block_amax(args.input, rows, columns));
  });
  parallel_for(threads, out.rows, [&](int64_t row, int /*thread*/) { write_codes(args, row); });
}

}  // namespace

void quantize(const QuantizeArgs& args) {
  const MatrixView& out = args.out;
  if (out.format->hadamard == 0) return round_blocks(args);
  std::vector<float> turned(out.rows * out.columns);
  for (int64_t index = 0; index < std::ssize(turned); ++index)
    turned[index] = load(args.input, index / out.columns * args.input.strides[0] + index % out.columns);
  turn(std::span(turned), out.format->hadamard);
  QuantizeArgs rest = args;
  rest.input = TensorView::dense({turned.data()}, DType::f32, {out.rows, out.columns});
  round_blocks(rest);
}

}  // namespace nb::reference
