#version 460
// Adds the splits of K in a fixed order and runs the epilogue: four outputs per thread.
#include "linear.glsl"

void main() {
  const uint group = call.first_group + gl_WorkGroupID.x, across = CEIL_DIV(call.n, 4 * THREADS);
  const uint row = group / across, quad = group % across * THREADS + gl_LocalInvocationIndex;
  if (4 * quad >= call.n) return;
  vec4 sums = vec4(0);
  for (uint first = 0; first < call.splits; first += 4) {
    uvec4 parts[4];  // in flight together
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      parts[i] = first + i < call.splits ? Quads(partial_row(first + i, row)).at[quad] : uvec4(0);
    }
    [[unroll]] for (uint i = 0; i < 4; ++i) sums += uintBitsToFloat(parts[i]);
  }
  finish(row, 4 * quad, 1, sums);
}
