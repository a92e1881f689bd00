#version 460
// Joins attention over disjoint keys, weighting each part by exp(its LSE - the joint LSE). A team of
// threads takes a row. A part with an LSE of -inf adds nothing, whatever it holds.
#include "heads.glsl"

layout(local_size_x_id = 0) in;
const uint TEAM = 64;  // at least one thread for each part

struct Part {
  Heads out_rows;
  Address lse;
};
layout(buffer_reference, buffer_reference_align = 8) readonly buffer Parts { Part at[]; };

layout(push_constant) uniform Parameters {
  uint first_group, part_count, rows, heads, queries, dim, part_element, out_element;
  Address parts;
  Part joint;  // its LSE may be null
} call;

shared float lses[gl_WorkGroupSize.x];

void main() {
  const uint row =
      (call.first_group + gl_WorkGroupID.x) * (gl_WorkGroupSize.x / TEAM) + gl_LocalInvocationIndex / TEAM;
  const uint member = gl_LocalInvocationIndex % TEAM;
  const uint query = row % call.queries, head = row / call.queries % call.heads,
             batch = row / call.queries / call.heads;
  const uint first = gl_LocalInvocationIndex - member;
  if (row < call.rows && member < call.part_count) {
    lses[first + member] = load_float(F32, advance(Parts(call.parts).at[member].lse, row, 4u), 0);
  }
  barrier();
  if (row >= call.rows) return;

  float largest = MINUS_INFINITY, total = 0;
  for (uint part = 0; part < call.part_count; ++part) largest = max(largest, lses[first + part]);
  if (is_minus_infinity(largest)) largest = 0;
  for (uint part = 0; part < call.part_count; ++part) total += exp(lses[first + part] - largest);
  for (uint column = member; column < call.dim; column += TEAM) {
    float sum = 0;
    for (uint part = 0; part < call.part_count; ++part) {
      const float lse = lses[first + part];
      const float value = load_float(call.part_element,
                                     row_of(Parts(call.parts).at[part].out_rows, batch, head, query), column);
      sum += is_minus_infinity(lse) ? 0 : exp(lse - largest) / total * value;
    }
    store_float(call.out_element, row_of(call.joint.out_rows, batch, head, query), column, sum);
  }
  if (member == 0 && !is_null(call.joint.lse)) {
    store_float(F32, advance(call.joint.lse, row, 4u), 0, total == 0 ? MINUS_INFINITY : largest + log(total));
  }
}
