#version 460
// Linear for a few input rows, where the time goes into reading the weight. A workgroup makes
// ROWS x COLUMNS outputs and splits K among its threads, piece by piece, so that neighbours read
// neighbouring bytes. Their sums meet in a fixed order, within and then across subgroups of any size.
#extension GL_KHR_shader_subgroup_arithmetic : require
#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#include "linear.glsl"

layout(constant_id = 8) const uint ROWS = 1;
layout(constant_id = 9) const uint COLUMNS = 4;
// With one row: the weight is a stack, `partials` names each row's matrix, and `splits` rows share an input.
layout(constant_id = 10) const bool ROUTED = false;
const uint QUADS = ROWS * COLUMNS / 4;

shared vec4 subgroup_sums[THREADS * QUADS];  // enough for subgroups of one

// Masking alone makes two nibbles into subnormal f16 values, so their bias of 8 is taken off the sum.
const bool MASKS_NIBBLES = WEIGHT == INT4 && HALF_SUBNORMALS;

float int4_sum(Piece inputs, Piece weights) {
  vec2 sums = vec2(0), input_sums = vec2(0);  // of the even and the odd elements
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    const uint word = word_of(weights, i / 2), side = i % 2;
    const vec4 left = decode(INPUT, inputs, i);
    sums +=
        left.xy * vec2(unpackHalf2x16(word & 0x000f000fu)[side], unpackHalf2x16(word & 0x00f000f0u)[side]);
    sums += left.zw * vec2(unpackHalf2x16(word >> 8 & 0x000f000fu)[side],
                           unpackHalf2x16(word >> 8 & 0x00f000f0u)[side]);
    input_sums = input_sums + left.xy + left.zw;
  }
  const vec2 unbiased = sums * vec2(1 << 24, 1 << 20) - 8 * input_sums;
  return unbiased.x + unbiased.y;
}

// Of a piece's codes or floats, without their scale.
float input_sum(Fetched inputs) {
#ifdef INTEGER_DOT
  int sum = 0;
  [[unroll]] for (uint i = 0; i < 4; ++i) sum += dotPacked4x8EXT(int(inputs.piece.quads[0][i]), 0x01010101);
  return float(sum);
#else
  vec4 sums = vec4(0);
  [[unroll]] for (uint i = 0; i < 4; ++i) sums += decode(INPUT, inputs.piece, i);
  return (sums.x + sums.y + sums.z + sums.w) * code_unit(INPUT, halves_codes(INPUT_SCALE, inputs));
#endif
}

float product(Fetched inputs, Fetched weights) {
  const bool halves = halves_codes(WEIGHT_SCALE, weights);
#ifdef INTEGER_DOT
  const ivec4 left = ivec4(input_integers(inputs)), right = ivec4(weight_integers(weights, halves));
  int sum = 0;
  [[unroll]] for (uint i = 0; i < 4; ++i) sum += dotPacked4x8EXT(left[i], right[i]);
  const float unit = INTEGER_UNIT;
#else
  float sum = MASKS_NIBBLES ? int4_sum(inputs.piece, weights.piece) : 0;
  [[unroll]] for (uint i = 0; i < (MASKS_NIBBLES ? 0 : 4); ++i) {
    const vec4 left = decode(INPUT, inputs.piece, i), right = decode(WEIGHT, weights.piece, i);
    [[unroll]] for (uint j = 0; j < 4; ++j) sum += left[j] * right[j];
  }
  const float unit = code_unit(INPUT, halves_codes(INPUT_SCALE, inputs)) * code_unit(WEIGHT, halves);
#endif
  // Kept in this order: the unit times a large scale would overflow.
  precise float codes = float(sum) * unit;
  float scaled = codes * weight_scale(weights);
  if (OFFSETS) scaled += input_sum(inputs) * weight_offset(weights);
  return scaled * input_scale(inputs);
}

void main() {
  const uint group = call.first_group + gl_WorkGroupID.x, down = CEIL_DIV(call.m, ROWS);
  const uint row = group % down * ROWS, column = group / down * COLUMNS;
  if (ROUTED) {
    const uint matrix = Words(call.partials).at[row];
    if (matrix == NO_EXPERT) return;
    first_weight = matrix * call.n;
    input_uses = call.splits;
  }

  float sums[ROWS * COLUMNS];
  [[unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) sums[i] = 0;
  const uint mine = gl_LocalInvocationIndex;
  [[dont_unroll]] for (uint first = mine * PIECE; first < call.k; first += THREADS * PIECE) {
    Fetched inputs[ROWS], weights[COLUMNS];
    [[unroll]] for (uint j = 0; j < COLUMNS; ++j) weights[j] = fetch_weight(column + j, first);
    [[unroll]] for (uint i = 0; i < ROWS; ++i) inputs[i] = fetch_input(row + i, first);
    subgroupMemoryBarrierBuffer();  // or compilers move each load down to its use
    [[unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i)
      sums[i] += product(inputs[i / COLUMNS], weights[i % COLUMNS]);
  }

  [[unroll]] for (uint i = 0; i < QUADS; ++i) {
    const vec4 four = subgroupAdd(vec4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]));
    if (subgroupElect()) subgroup_sums[gl_SubgroupID * QUADS + i] = four;
  }
  barrier();
  if (mine >= QUADS) return;
  vec4 four = vec4(0);
  for (uint subgroup = 0; subgroup < gl_NumSubgroups; ++subgroup)
    four += subgroup_sums[subgroup * QUADS + mine];
  if (ROUTED) {
    finish(row, column + 4 * mine, 1, four);
    return;
  }
  deliver(0, row + 4 * mine / COLUMNS, column + 4 * mine % COLUMNS, 1, four);
}
