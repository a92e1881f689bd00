#version 460
// Adds the splits of K in a fixed order and runs the epilogue: one thread per output.
#include "linear.glsl"

void main() {
  const uint group = call.first_group + gl_WorkGroupID.x, across = CEIL_DIV(call.n, THREADS);
  const uint row = group / across, column = group % across * THREADS + gl_LocalInvocationIndex;
  if (column >= call.n) return;
  float sum = 0;
  for (uint split = 0; split < call.splits; ++split) sum += load_float(F32, partial_row(split, row), column);
  finish(row, column, sum);
}
