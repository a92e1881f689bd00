#version 460
// Lists a call's packed texts, by the rules of core/attention_views.hpp, in one thread.
#include "memory.glsl"
#include "texts.glsl"

layout(local_size_x = 1) in;

layout(push_constant) uniform Parameters {
  uint first_group, batch, queries, keys, query_rows, tile_rows;
  Address query_bounds, key_bounds, lengths, texts;
} call;

uint clamped(Address values, uint index, uint least, uint most) {
  return clamp(int(Words(values).at[index]), int(least), int(most));
}

void main() {
  uint begin = 0, tiles = 0;
  for (uint index = 0; index < call.batch + 2; ++index) {
    const uint end = index > call.batch ? call.queries : clamped(call.query_bounds, index, begin, call.queries);
    Text text = Text(0, begin, end - begin, 0, 0, tiles);
    if (index > 0 && index <= call.batch) {
      text.entry = index - 1;
      if (is_null(call.key_bounds)) {
        text.keys = clamped(call.lengths, text.entry, 0, call.keys);
      } else {
        text.first_key = clamped(call.key_bounds, text.entry, 0, call.keys);
        text.keys = clamped(call.key_bounds, index, text.first_key, call.keys) - text.first_key;
      }
    }
    Texts(call.texts).at[index] = text;
    tiles += CEIL_DIV(text.queries * call.query_rows, call.tile_rows);
    begin = end;
  }
  Texts(call.texts).at[call.batch + 2].first_tile = tiles;
}
