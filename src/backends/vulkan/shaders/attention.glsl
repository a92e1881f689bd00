// What both attention shaders share: the call, a workgroup's share of it, the scores' masks, and the
// end of the online softmax.
//
// A workgroup takes TILE_ROWS rows of one KV head, and one split of the keys that they see. A row is
// a query of one of the heads that share that KV head, so that even one query can fill a tile.
#include "heads.glsl"
#include "texts.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint ELEMENT = F32;
layout(constant_id = 2) const uint ACCESS = 0;
layout(constant_id = 3) const uint PADDED_DIM = 32;
layout(constant_id = 4) const uint PADDED_VALUE_DIM = 32;
layout(constant_id = 5) const uint TILE_ROWS = 16;
layout(constant_id = 6) const uint TILE_KEYS = 32;
layout(constant_id = 7) const bool PACKED = false;
layout(constant_id = 8) const uint PAGE = 0;  // its size, if the keys are paged
const uint THREADS = gl_WorkGroupSize.x;

layout(buffer_reference, buffer_reference_align = 8) readonly buffer Tensors {
  Heads query, key, value, result, mask;
  Pitch mask_key_pitch;
  Address lse, lengths, sinks;
  Pitch result_split_pitch, lse_split_pitch;
  Address texts, table;
  Pitch table_pitch;
};

layout(push_constant) uniform Parameters {
  uint first_group, kv_heads, group_heads, queries, keys, dim, value_dim, splits;
  Tensors tensors;
  float scale, softcap;
  int left, right;  // of the window, with causality folded in
  uint bottom_right, has_mask, mask_element, result_element;
  uint tiles, texts, pages;  // tiles of one KV head, of which packed texts may leave some over
} call;

struct Work {
  uint batch, kv_head, split, first_row;
  uint first_query, queries;  // of its text; none if it has no work
  uint first_key, end_key;
  int kv_length, offset;    // query i sits at position i + offset
  int open_from, open_to;  // keys that every row's window holds
  Address keys, values, table;
  Pitch key_pitch, value_pitch;
};

uint row_count(Work work) { return work.queries * call.group_heads; }

Text find_text(uint batch, uint tile) {
  if (!PACKED) {
    const Address lengths = call.tensors.lengths;
    const uint keys = is_null(lengths) ? call.keys : clamp(int(Words(lengths).at[batch]), 0, int(call.keys));
    return Text(batch, 0, call.queries, 0, keys, 0);
  }
  Texts texts = Texts(call.tensors.texts);
  if (tile >= texts.at[call.texts].first_tile) return Text(0, 0, 0, 0, 0, 0);
  uint low = 0;
  for (uint high = call.texts; high - low > 1;) {
    const uint middle = (low + high) / 2;
    if (texts.at[middle].first_tile <= tile) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return texts.at[low];
}

Work find_work() {
  Work work;
  const uint group = call.first_group + gl_WorkGroupID.x;
  const uint head = group / call.tiles / call.splits;
  const uint tile = call.tiles - 1 - group % call.tiles;  // the longest causal tiles first
  work.split = group / call.tiles % call.splits;
  work.kv_head = head % call.kv_heads;
  work.batch = head / call.kv_heads;
  const Text text = find_text(work.batch, tile);
  work.first_row = (tile - text.first_tile) * TILE_ROWS;
  work.first_query = text.first_query;
  work.queries = text.queries;
  work.kv_length = int(text.keys);
  work.offset = call.bottom_right != 0 ? work.kv_length - int(work.queries) : 0;

  const int first = int(work.first_row / call.group_heads) + work.offset;
  const int last = int((min(work.first_row + TILE_ROWS, row_count(work)) - 1) / call.group_heads) + work.offset;
  work.open_from = last - call.left;
  work.open_to = min(first + call.right + 1, work.kv_length);
  const uint begin = clamp(first - call.left, 0, work.kv_length),
             end = clamp(last + call.right + 1, int(begin), work.kv_length);
  const uint share = CEIL_DIV(end - begin, TILE_KEYS * call.splits) * TILE_KEYS;
  work.first_key = begin + work.split * share;
  work.end_key = min(work.first_key + share, end);

  const uint outer = PAGE == 0 ? work.batch : 0;
  work.keys = row_of(call.tensors.key, outer, work.kv_head, text.first_key);
  work.values = row_of(call.tensors.value, outer, work.kv_head, text.first_key);
  work.table = advance(call.tensors.table, text.entry, call.tensors.table_pitch);
  work.key_pitch = call.tensors.key.token_pitch;
  work.value_pitch = call.tensors.value.token_pitch;
  return work;
}

// Rows past the end repeat the last one, and are not stored.
struct Row {
  uint head, query;
  bool exists;
};

Row find_row(Work work, uint tile_row) {
  const uint row = min(work.first_row + tile_row, row_count(work) - 1);
  return Row(work.kv_head * call.group_heads + row % call.group_heads, row / call.group_heads,
             row == work.first_row + tile_row);
}

Piece load_query(Work work, uint tile_row, uint column, uint count) {
  const Row row = find_row(work, tile_row);
  const Address start = row_of(call.tensors.query, work.batch, row.head, work.first_query + row.query);
  return load_piece(ELEMENT, ACCESS, start, column, call.dim, count);
}

// Keys past the end repeat the last one. A dim that needs no padding needs no branch, as in linear.glsl.
Piece load_token(Work work, bool value, uint key, uint column, uint count) {
  Address start = value ? work.values : work.keys;
  const Pitch pitch = value ? work.value_pitch : work.key_pitch;
  key = min(key, work.end_key - 1);
  if (PAGE != 0) {
    const uint page = Words(work.table).at[key / LARGER(PAGE, 1)];
    if (page >= call.pages) return NO_PIECE;
    start = advance(start, page, value ? call.tensors.value.batch_pitch : call.tensors.key.batch_pitch);
    key %= LARGER(PAGE, 1);
  }
  if (ACCESS == WHOLE_TILES)
    return read_piece(ELEMENT, advance(advance(start, column, BITS(ELEMENT) / 8), key, pitch), count);
  const uint dim = value ? call.value_dim : call.dim;
  return load_piece(ELEMENT, ACCESS, advance(start, key, pitch), column, dim, count);
}

// Whether a tile of keys needs more than the scale.
bool needs_masking(Work work, uint first_key) {
  return call.has_mask != 0 || call.softcap != 0 || int(first_key) < work.open_from ||
         int(first_key + TILE_KEYS) > work.open_to;
}

// The scaled scores of keys `first_key + i * key_step`, capped and masked.
vec4 masked(Work work, Row row, uint first_key, uint key_step, vec4 scores) {
  if (call.softcap != 0) {
    // tanh overflows on some devices. Near 0, where 1 - decay cancels, its series takes over.
    const vec4 x = abs(scores) / call.softcap, decay = exp(-2 * x);
    scores = mix(sign(scores) * call.softcap * (1 - decay) / (1 + decay), scores * (1 - x * x / 3),
                 lessThan(x, vec4(1.0 / 32)));
  }
  const int position = int(row.query) + work.offset;
  const Address mask = row_of(call.tensors.mask, work.batch, row.head, row.query);
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    const int key = int(first_key + i * key_step);
    bool visible = key < work.kv_length && key >= position - call.left && key <= position + call.right;
    if (visible && call.has_mask != 0) {
      const Address entry = advance(mask, key, call.tensors.mask_key_pitch);
      if (call.mask_element == BOOLEAN) {
        visible = load_bits(8, entry, 0) != 0;
      } else {
        scores[i] += load_float(call.mask_element, entry, 0);
      }
    }
    if (!visible) scores[i] = MINUS_INFINITY;
  }
  return scores;
}

float largest_of(vec4 values) { return max(max(values.x, values.y), max(values.z, values.w)); }
float sum_of(vec4 values) { return (values.x + values.y) + (values.z + values.w); }

// What scores are taken relative to: their running maximum, once a key has been seen.
float reference(float largest) { return is_minus_infinity(largest) ? 0 : largest; }

// Adds the sink, stores the LSE if `leader`, and returns the factor for the row's sums of values.
float finish_row(Work work, Row row, float largest, float total, bool leader) {
  float factor = 1;
  if (!is_null(call.tensors.sinks) && work.split == 0) {
    const float sink = load_float(F32, call.tensors.sinks, row.head), joint = max(largest, sink);
    factor = exp(largest - reference(joint));
    total = total * factor + exp(sink - reference(joint));
    largest = joint;
  }
  if (leader && row.exists && !is_null(call.tensors.lse)) {
    const Address rows = advance(advance(call.tensors.lse, work.split, call.tensors.lse_split_pitch),
                                 work.batch * call.kv_heads * call.group_heads + row.head, 4 * call.queries);
    store_float(F32, rows, work.first_query + row.query, total == 0 ? MINUS_INFINITY : largest + log(total));
  }
  return total == 0 ? 0 : factor / total;
}

Address result_row(Work work, Row row) {
  return advance(row_of(call.tensors.result, work.batch, row.head, work.first_query + row.query), work.split,
                 call.tensors.result_split_pitch);
}

void store_results(Address row, uint column, vec4 values) {
  if (column < call.value_dim)
    store_floats(call.result_element, row, column, 1, call.value_dim - column, values);
}
