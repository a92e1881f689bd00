#version 460
// The passes around the two products of a layer of experts, an element per thread. A slot is one of a token's
// choices. All rows between the passes are dense f32.
#include "elements.glsl"

#include "activation.glsl"

const uint ROUTE = 0, ACTIVATE = 1, ADD = 2;
layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint PASS = ROUTE;

layout(push_constant) uniform Parameters {
  uint first_group, columns, top, unused;
  Address from, to, routes, weights;
  Pitch from_pitch, to_pitch, weights_pitch;
  uint experts, index_words, weight_element, out_element;
  uint curve, gated, squared;
  float slope, offset, limit;
}
call;

// Writes the slot's expert, or NO_EXPERT.
void route(uint token, uint slot) {
  Words indices = Words(advance(call.from, token, call.from_pitch));
  const uint index = indices.at[slot * call.index_words];
  const bool known = index < call.experts && (call.index_words == 1 || indices.at[2 * slot + 1] == 0);
  Words(call.routes).at[token * call.top + slot] = known ? index : NO_EXPERT;
}

// On the bits, so that a NaN stays.
float capped(float value) {
  const int bits = floatBitsToInt(value);
  return bits > floatBitsToInt(call.limit) && bits <= int(INFINITY_BITS) ? call.limit : value;
}

void activate_element(uint slot, uint column) {
  const Address row = advance(call.from, slot, call.from_pitch);
  const float gate = capped(load_float(F32, row, column));
  float value = activate(call.curve, vec4(call.slope * gate)).x / call.slope;
  if (call.gated != 0) value *= call.offset - capped(-capped(load_float(F32, row, call.columns + column)));
  if (call.squared != 0) value *= gate;
  store_float(F32, advance(call.to, slot, call.to_pitch), column, value);
}

void add(uint token, uint column) {
  float sum = 0;
  for (uint choice = 0; choice < call.top; ++choice) {
    const uint slot = token * call.top + choice;
    if (Words(call.routes).at[slot] == NO_EXPERT) continue;
    sum += load_float(call.weight_element, advance(call.weights, token, call.weights_pitch), choice) *
           load_float(F32, advance(call.from, slot, call.from_pitch), column);
  }
  store_float(call.out_element, advance(call.to, token, call.to_pitch), column, sum);
}

void main() {
  const uint group = call.first_group + gl_WorkGroupID.x, across = CEIL_DIV(call.columns, gl_WorkGroupSize.x);
  const uint row = group / across, column = group % across * gl_WorkGroupSize.x + gl_LocalInvocationIndex;
  if (column >= call.columns) return;
  if (PASS == ROUTE) route(row, column);
  if (PASS == ACTIVATE) activate_element(row, column);
  if (PASS == ADD) add(row, column);
}
