#version 460
// Linear in register tiles, for any device. Each thread sums ROWS x COLUMNS outputs, interleaved with
// its neighbours', from operands staged as f32 or, with INTEGER_DOT, as packed 8-bit integers.
#include "linear.glsl"

#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#define STAGES_INTEGERS
#define Partial int
const uint STAGED = INT8, ONES = 0x01010101u;
#else
#define Partial float
const uint STAGED = F32, ONES = 0x3f800000u;
#endif
const uint TERMS = 1, EXTRA_QUADS = 0;

#include "linear_staging.glsl"

layout(constant_id = 12) const uint ROWS = 4;
layout(constant_id = 13) const uint COLUMNS = 4;
const uint ACROSS = TILE_N / COLUMNS, DOWN = TILE_M / ROWS;
const uint QUADS_PER_STEP = STEP / PIECE * QUADS_PER_PIECE;
const bool IN_STEPS = GROUPED || STAGED == INT8;  // else products go straight into the sums

float sums[ROWS * COLUMNS];

uint row_of(uint i) { return gl_LocalInvocationIndex / ACROSS + i * DOWN; }
uint column_of(uint j) { return gl_LocalInvocationIndex % ACROSS + j * ACROSS; }

#ifndef INTEGER_DOT
void stage_floats(uint element, Fetched fetched, bool halves, uint at) {
  const float unit = code_unit(element, halves);
  [[unroll]] for (uint i = 0; i < 4; ++i)
    tile[at + i] = floatBitsToUint(decode(element, fetched.piece, i) * unit);
}

void stage_input(Fetched fetched, uint row, uint piece) {
  stage_floats(INPUT, fetched, halves_codes(INPUT_SCALE, fetched), row + 4 * piece);
}

float stage_weight(Fetched fetched, bool halves, uint row, uint piece) {
  stage_floats(WEIGHT, fetched, halves, row + 4 * piece);
  return weight_scale(fetched);
}
#endif

Partial multiply_add(uvec4 inputs, uvec4 weights, Partial sum) {
  [[unroll]] for (uint i = 0; i < 4; ++i) {
#ifdef INTEGER_DOT
    sum += dotPacked4x8EXT(int(inputs[i]), int(weights[i]));
#else
    sum += uintBitsToFloat(inputs[i]) * uintBitsToFloat(weights[i]);
#endif
  }
  return sum;
}

void multiply_tile() {
  [[dont_unroll]] for (uint step = 0; step < STEPS; ++step) {
    Partial partials[ROWS * COLUMNS], input_sums[ROWS];
    [[unroll]] for (uint i = 0; i < ROWS; ++i) input_sums[i] = Partial(0);
    [[unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) partials[i] = Partial(IN_STEPS ? 0 : sums[i]);

    [[dont_unroll]] for (uint quad = step * QUADS_PER_STEP; quad < (step + 1) * QUADS_PER_STEP; ++quad) {
      uvec4 weights[COLUMNS];
      [[unroll]] for (uint j = 0; j < COLUMNS; ++j)
        weights[j] = tile[weight_row(column_of(j)) + quad];
      [[unroll]] for (uint i = 0; i < ROWS; ++i) {
        const uvec4 inputs = tile[input_row(row_of(i)) + quad];
        if (OFFSETS) input_sums[i] = multiply_add(inputs, uvec4(ONES), input_sums[i]);
        [[unroll]] for (uint j = 0; j < COLUMNS; ++j) {
          partials[i * COLUMNS + j] = multiply_add(inputs, weights[j], partials[i * COLUMNS + j]);
        }
      }
    }

    [[unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) {
      float partial = float(partials[i]);
      if (WEIGHT_GROUPED) partial *= tile_scales[weight_scale_at(step, column_of(i % COLUMNS))];
      if (OFFSETS)
        partial += float(input_sums[i / COLUMNS]) * tile_scales[weight_offset_at(step, column_of(i % COLUMNS))];
      if (INPUT_GROUPED) partial *= tile_scales[input_scale_at(step, row_of(i / COLUMNS))];
      sums[i] = IN_STEPS ? sums[i] + partial : partial;
    }
  }
}

void main() {
  const Work work = find_work();
  [[unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) sums[i] = 0;
  multiply_split(work);

  // One copy of the epilogue serves all sums, and a chain of selects keeps them in registers.
  [[dont_unroll]] for (uint i = 0; i < ROWS * COLUMNS; i += 4) {
    vec4 four = vec4(0);
    [[unroll]] for (uint j = 0; j < ROWS * COLUMNS; ++j) four[j % 4] = i / 4 == j / 4 ? sums[j] : four[j % 4];
    deliver(work.split, work.row + row_of(i / COLUMNS), work.column + column_of(i % COLUMNS), ACROSS,
            STAGED == INT8 ? four * INTEGER_UNIT : four);
  }
}
