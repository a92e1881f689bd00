#version 460
// Turns rows of floats, a piece per thread.
#include "turn.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint INPUT = F32;
layout(constant_id = 2) const uint ACCESS = 0;
layout(constant_id = 3) const uint OUTPUT = F32;
layout(constant_id = 4) const uint HADAMARD = 32;

layout(push_constant) uniform Parameters {
  uint first_group, rows, columns;
  float factor;
  Address input_data, out_data;
  Pitch input_pitch, out_pitch;
}
call;

void main() {
  const uint index = (call.first_group + gl_WorkGroupID.x) * gl_WorkGroupSize.x + gl_LocalInvocationIndex;
  const uint row = index / (call.columns / PIECE), column = index % (call.columns / PIECE) * PIECE;
  if (row >= call.rows) return;
  const Piece turned = load_turned(INPUT, ACCESS, advance(call.input_data, row, call.input_pitch), column,
                                   call.columns, HADAMARD, call.factor);
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    store_floats(OUTPUT, advance(call.out_data, row, call.out_pitch), column + 4 * i, 1, 4,
                 uintBitsToFloat(turned.quads[i]));
  }
}
