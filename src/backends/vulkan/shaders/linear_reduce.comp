#version 460
// Adds the splits of K in a fixed order and runs the epilogue: four outputs per thread.
#include "linear.glsl"

const uint TOGETHER = 8;  // loads in flight

void main() {
  const uint group = call.first_group + gl_WorkGroupID.x, across = CEIL_DIV(call.n, 4 * THREADS);
  const uint row = group / across, quad = group % across * THREADS + gl_LocalInvocationIndex;
  if (4 * quad >= call.n) return;
  vec4 sums = vec4(0);
  for (uint first = 0; first < call.splits; first += TOGETHER) {
    uvec4 parts[TOGETHER];
    [[unroll]] for (uint i = 0; i < TOGETHER; ++i)
      parts[i] = Quads(partial_row(min(first + i, call.splits - 1), row)).at[quad];
    [[unroll]] for (uint i = 0; i < TOGETHER; ++i)
      sums += uintBitsToFloat(first + i < call.splits ? parts[i] : uvec4(0));
  }
  finish(row, 4 * quad, 1, sums);
}
