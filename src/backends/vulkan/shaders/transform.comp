#version 460
// A prologue (core/prologue.hpp) on rows of floats, a workgroup per row.
#include "elements.glsl"
// After the elements.
#include "activation.glsl"

const uint NO_NORM = 0, LAYER = 1;

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint ELEMENT = F32;
layout(constant_id = 2) const uint ACTIVATION = 0;
layout(constant_id = 3) const uint NORM = NO_NORM;
layout(constant_id = 4) const uint WEIGHT = F32;
layout(constant_id = 5) const uint BIAS = F32;
layout(constant_id = 6) const uint SCALE = F32;
layout(constant_id = 7) const uint SHIFT = F32;

layout(push_constant) uniform Parameters {
  uint first_group, rows, columns;
  float epsilon;
  Address input_data, out_data, multiplier, weight, bias, scale, shift;
  Pitch input_pitch, out_pitch, multiplier_pitch, scale_pitch, shift_pitch;
  uint scale_run, shift_run;  // the input's rows that share one of theirs
}
call;

shared float parts[gl_WorkGroupSize.x];

// The mean of a row's differences from `origin`, or of their squares.
float mean_of(Address row, float origin, bool squares) {
  float sum = 0;
  for (uint column = gl_LocalInvocationIndex; column < call.columns; column += gl_WorkGroupSize.x) {
    const float difference = load_float(ELEMENT, row, column) - origin;
    sum += squares ? difference * difference : difference;
  }
  barrier();
  parts[gl_LocalInvocationIndex] = sum;
  barrier();
  sum = 0;
  for (uint part = 0; part < gl_WorkGroupSize.x; ++part) sum += parts[part];
  return sum / call.columns;
}

void main() {
  const uint row = call.first_group + gl_WorkGroupID.x;
  if (row >= call.rows) return;
  const Address from = advance(call.input_data, row, call.input_pitch);
  float mean = 0, factor = 1;
  if (NORM == LAYER) {
    // Division is not exact here, so a second pass takes what the first left. A constant row becomes zeros.
    mean = mean_of(from, 0, false);
    mean += mean_of(from, mean, false);
  }
  if (NORM != NO_NORM) factor = inversesqrt(mean_of(from, mean, true) + call.epsilon);
  for (uint column = gl_LocalInvocationIndex; column < call.columns; column += gl_WorkGroupSize.x) {
    float value = (activate(ACTIVATION, vec4(load_float(ELEMENT, from, column))).x - mean) * factor;
    if (!is_null(call.multiplier))
      value *= load_float(ELEMENT, advance(call.multiplier, row, call.multiplier_pitch), column);
    if (!is_null(call.weight)) value *= load_float(WEIGHT, call.weight, column);
    if (!is_null(call.bias)) value += load_float(BIAS, call.bias, column);
    if (!is_null(call.scale))
      value *= 1 + load_float(SCALE, advance(call.scale, row / call.scale_run, call.scale_pitch), column);
    if (!is_null(call.shift))
      value += load_float(SHIFT, advance(call.shift, row / call.shift_run, call.shift_pitch), column);
    store_float(ELEMENT, advance(call.out_data, row, call.out_pitch), column, value);
  }
}
