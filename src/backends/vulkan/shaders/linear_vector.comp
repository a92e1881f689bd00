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
layout(constant_id = 10) const uint DEPTH = 1;  // pieces of each weight row that a thread has in flight

shared float subgroup_sums[THREADS * ROWS * COLUMNS];

float product(Fetched inputs, Fetched weights) {
#ifdef INTEGER_DOT
  const ivec4 left = ivec4(input_integers(inputs)), right = ivec4(weight_integers(weights));
  int sum = 0;
  [[unroll]] for (uint i = 0; i < 4; ++i) sum += dotPacked4x8EXT(left[i], right[i]);
  const float unit = INTEGER_UNIT;
#else
  float sum = 0;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    const vec4 left = decode(INPUT, inputs.piece, i), right = decode(WEIGHT, weights.piece, i);
    [[unroll]] for (uint j = 0; j < 4; ++j) sum += left[j] * right[j];
  }
  const float unit = code_unit(INPUT, INPUT_SCALING, inputs) * code_unit(WEIGHT, WEIGHT_SCALING, weights);
#endif
  // Kept in this order: the unit times a large scale would overflow.
  precise float codes = float(sum) * unit;
  return codes * group_scale(WEIGHT_SCALING, weights) * group_scale(INPUT_SCALING, inputs);
}

void main() {
  const uint group = call.first_group + gl_WorkGroupID.x, down = CEIL_DIV(call.m, ROWS);
  const uint row = group % down * ROWS, column = group / down * COLUMNS;

  float sums[ROWS * COLUMNS];
  [[unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) sums[i] = 0;
  [[dont_unroll]] for (uint first = gl_LocalInvocationIndex * PIECE; first < call.k; first += DEPTH * THREADS * PIECE) {
    Fetched weights[DEPTH * COLUMNS];
    [[unroll]] for (uint j = 0; j < DEPTH * COLUMNS; ++j) {
      weights[j] = fetch_weight(column + j % COLUMNS, first + j / COLUMNS * THREADS * PIECE);
    }
    [[unroll]] for (uint d = 0; d < DEPTH; ++d) {
      [[unroll]] for (uint i = 0; i < ROWS; ++i) {
        const Fetched inputs = fetch_input(row + i, first + d * THREADS * PIECE);
        [[unroll]] for (uint j = 0; j < COLUMNS; ++j) sums[i * COLUMNS + j] += product(inputs, weights[d * COLUMNS + j]);
      }
    }
  }

  [[unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) {
    const float sum = subgroupAdd(sums[i]);
    if (subgroupElect()) subgroup_sums[gl_SubgroupID * ROWS * COLUMNS + i] = sum;
  }
  barrier();
  const uint mine = gl_LocalInvocationIndex;
  if (mine >= ROWS * COLUMNS) return;
  float sum = 0;
  for (uint subgroup = 0; subgroup < gl_NumSubgroups; ++subgroup) sum += subgroup_sums[subgroup * ROWS * COLUMNS + mine];
  deliver(0, row + mine / COLUMNS, column + mine % COLUMNS, sum);
}
