#include <algorithm>

#include "core/grid.hpp"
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

float element(const TensorView& input, int64_t row, int64_t column) {
  return load(input, row * input.strides[0] + column);
}

Bounds block_bounds(const TensorView& input, Range rows, Range columns) {
  Bounds bounds;
  for (int64_t row = rows.first; row < rows.end; ++row) {
    for (int64_t column = columns.first; column < columns.end; ++column)
      bounds.add(element(input, row, column));
  }
  return bounds;
}

// Stores the tensor's scale, if the format has one, and returns it.
float write_tensor_scale(const QuantizeArgs& args) {
  if (!args.out.format->has_tensor_scale()) return 1;
  uint32_t bits = 0;
  for (int64_t row = 0; row < args.out.rows; ++row) {
    for (int64_t column = 0; column < args.out.columns; ++column)
      bits = std::max(bits, finite_magnitude(element(args.input, row, column)));
  }
  return *args.out.tensor_scale.data<float>() = tensor_scale_for(float_from_bits(bits), args.amax_limit);
}

Grid write_grid(const QuantizeArgs& args, int64_t index, Bounds bounds, float tensor_scale) {
  const Format& format = *args.out.format;
  const std::byte* given =
      args.given_scales ? args.given_scales->data() + index * scale_bytes(format.scale) : nullptr;
  Grid grid;
  if (format.scale == ScaleType::e8m0) {
    grid.stored_scale = given != nullptr && is_finite(bounds.amax())
                            ? static_cast<uint8_t>(*given)
                            : e8m0_scale(format.code, args.scale_rule, bounds.amax(), args.amax_limit);
    grid.step = decode_e8m0(grid.stored_scale);
  } else {
    grid = grid_for(format, bounds, args.amax_limit, tensor_scale, given);
  }
  store_stored(format.scale, args.out.scales.data(), index, grid.stored_scale);
  if (format.has_offsets()) store_stored(format.scale, args.out.offsets.data(), index, grid.stored_offset);
  return grid;
}

// `grids` are those of the row's blocks.
void write_codes(const QuantizeArgs& args, int64_t row, const Grid* grids) {
  const MatrixView& out = args.out;
  const Format& format = *out.format;
  const auto code = [&](int64_t column) {
    if (column == out.columns) return encode_code(format, 0);
    return encode_code(
        format, grids[format.scale_columns(column + 1) - 1].quotient(element(args.input, row, column)));
  };
  uint8_t* bytes = out.data.data<uint8_t>() + row * out.data.strides[0];
  for (int64_t byte = 0; byte < out.data.sizes[1]; ++byte) {
    bytes[byte] = format.code_bits() == 8 ? code(byte) : code(2 * byte) | code(2 * byte + 1) << 4;
  }
}

void round_blocks(const QuantizeArgs& args) {
  const MatrixView& out = args.out;
  const int64_t blocks_across = out.scales.sizes[1];
  const int threads = team_size(0, out.rows * out.columns * kElementCost);
  const float tensor_scale = write_tensor_scale(args);
  std::vector<Grid> grids(out.scales.elements());
  parallel_for(threads, std::ssize(grids), [&](int64_t block, int /*thread*/) {
    const Range rows = block_range(block / blocks_across, out.format->block_rows, out.rows);
    const Range columns = block_range(block % blocks_across, out.format->block_columns, out.columns);
    grids[block] = write_grid(args, block, block_bounds(args.input, rows, columns), tensor_scale);
  });
  parallel_for(threads, out.rows, [&](int64_t row, int /*thread*/) {
    write_codes(args, row, grids.data() + (out.format->scale_rows(row + 1) - 1) * blocks_across);
  });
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
