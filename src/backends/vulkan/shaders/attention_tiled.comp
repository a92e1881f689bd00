#version 460
// Attention in f32 register tiles, for any device, in 16 KiB of shared memory. Threads form a grid 8
// wide; each has ROWS rows, 4 of a tile's 32 keys, and 4 of every 32 value columns. Queries and keys,
// then values, pass through shared memory 32 columns at a time, with a barrier on either side.
#include "attention.glsl"

const uint ACROSS = 8, DOWN = THREADS / ACROSS, ROWS = TILE_ROWS / DOWN;
const uint CHUNK = 32, VALUE_CHUNKS = PADDED_VALUE_DIM / CHUNK;
const uint PITCH = CHUNK / 4 + 1;

shared vec4 row_tile[TILE_ROWS * PITCH];  // queries, then weights
shared vec4 key_tile[TILE_KEYS * PITCH];  // keys, then values
shared float row_parts[TILE_ROWS * ACROSS];

uint lane() { return gl_LocalInvocationIndex % ACROSS; }
uint tile_row(uint i) { return gl_LocalInvocationIndex / ACROSS + i * DOWN; }

// A chunk has two pieces per row.
uint piece_column(uint at) { return at % 2 * PIECE; }
uint piece_quad(uint at) { return at / 2 * PITCH + piece_column(at) / 4; }

void stage_keys(Work work, uint first_key, uint column, bool values) {
  for (uint at = gl_LocalInvocationIndex; at < 2 * TILE_KEYS; at += THREADS) {
    const Piece piece = load_token(work, values, first_key + at / 2, column + piece_column(at), PIECE);
    [[unroll]] for (uint i = 0; i < 4; ++i) key_tile[piece_quad(at) + i] = decode(ELEMENT, piece, i);
  }
}

vec4 scores[ROWS];

void find_scores(Work work, uint first_key) {
  [[unroll]] for (uint i = 0; i < ROWS; ++i) scores[i] = vec4(0);
  [[dont_unroll]] for (uint column = 0; column < PADDED_DIM; column += CHUNK) {
    for (uint at = gl_LocalInvocationIndex; at < 2 * TILE_ROWS; at += THREADS) {
      const Piece piece = load_query(work, at / 2, column + piece_column(at), PIECE);
      [[unroll]] for (uint i = 0; i < 4; ++i) row_tile[piece_quad(at) + i] = decode(ELEMENT, piece, i);
    }
    stage_keys(work, first_key, column, false);
    barrier();
    [[dont_unroll]] for (uint quad = 0; quad < CHUNK / 4; ++quad) {
      mat4 keys;
      [[unroll]] for (uint j = 0; j < 4; ++j) keys[j] = key_tile[(lane() + j * ACROSS) * PITCH + quad];
      [[unroll]] for (uint i = 0; i < ROWS; ++i) scores[i] += row_tile[tile_row(i) * PITCH + quad] * keys;
    }
    barrier();
  }
  const bool masking = needs_masking(work, first_key);
  [[unroll]] for (uint i = 0; i < ROWS; ++i) {
    scores[i] *= call.scale;
    if (masking) scores[i] = masked(work, find_row(work, tile_row(i)), first_key + lane(), ACROSS, scores[i]);
  }
}

void main() {
  const Work work = find_work();
  if (PACKED && work.queries == 0) return;
  float largest[ROWS], totals[ROWS];  // a total covers the thread's own keys
  vec4 sums[ROWS * VALUE_CHUNKS];
  [[unroll]] for (uint i = 0; i < ROWS; ++i) {
    largest[i] = MINUS_INFINITY;
    totals[i] = 0;
  }
  [[unroll]] for (uint i = 0; i < ROWS * VALUE_CHUNKS; ++i) sums[i] = vec4(0);

  [[dont_unroll]] for (uint first_key = work.first_key; first_key < work.end_key; first_key += TILE_KEYS) {
    find_scores(work, first_key);
    [[unroll]] for (uint i = 0; i < ROWS; ++i)
      row_parts[tile_row(i) * ACROSS + lane()] = largest_of(scores[i]);
    barrier();
    [[unroll]] for (uint i = 0; i < ROWS; ++i) {
      const float before = largest[i];
      [[dont_unroll]] for (uint j = 0; j < ACROSS; ++j)
        largest[i] = max(largest[i], row_parts[tile_row(i) * ACROSS + j]);
      const float decay = exp(before - reference(largest[i]));
      const vec4 weights = exp(scores[i] - reference(largest[i]));
      row_tile[tile_row(i) * PITCH + lane()] = weights;
      totals[i] = totals[i] * decay + sum_of(weights);
      [[unroll]] for (uint chunk = 0; chunk < VALUE_CHUNKS; ++chunk) sums[i * VALUE_CHUNKS + chunk] *= decay;
    }

    [[unroll]] for (uint chunk = 0; chunk < VALUE_CHUNKS; ++chunk) {
      stage_keys(work, first_key, chunk * CHUNK, true);
      barrier();
      [[dont_unroll]] for (uint owner = 0; owner < ACROSS; ++owner) {
        mat4 values;
        [[unroll]] for (uint j = 0; j < 4; ++j) values[j] = key_tile[(owner + j * ACROSS) * PITCH + lane()];
        [[unroll]] for (uint i = 0; i < ROWS; ++i) {
          sums[i * VALUE_CHUNKS + chunk] += values * row_tile[tile_row(i) * PITCH + owner];
        }
      }
      barrier();
    }
  }

  [[unroll]] for (uint i = 0; i < ROWS; ++i) row_parts[tile_row(i) * ACROSS + lane()] = totals[i];
  barrier();
  [[unroll]] for (uint i = 0; i < ROWS; ++i) {
    float total = 0;
    [[dont_unroll]] for (uint j = 0; j < ACROSS; ++j) total += row_parts[tile_row(i) * ACROSS + j];
    const Row row = find_row(work, tile_row(i));
    const float factor = finish_row(work, row, largest[i], total, lane() == 0);
    if (!row.exists) continue;
    const Address result = result_row(work, row);
    [[unroll]] for (uint chunk = 0; chunk < VALUE_CHUNKS; ++chunk) {
      store_results(result, chunk * CHUNK + 4 * lane(), sums[i * VALUE_CHUNKS + chunk] * factor);
    }
  }
}
