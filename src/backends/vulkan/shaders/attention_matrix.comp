#version 460
// Attention on cooperative matrices, in f16 or bf16 with f32 sums. Each subgroup keeps its queries
// and its sums of values in registers. Its scores pass through a private part of shared memory, where
// LANES lanes per row turn them into weights. Keys and values have a tile each: one is fetched into
// registers while the other is multiplied, so a round has two barriers.
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require
#include "attention.glsl"
#include "matrices.glsl"

const uint ROWS = TILE_ROWS / (THREADS / SUBGROUP);  // per subgroup
const uint LANES = SUBGROUP / ROWS;
const uint SCORE_QUADS = TILE_KEYS / 4 / LANES;  // per lane
const uint DOWN = ROWS / MATRIX_M, DEPTH = PADDED_DIM / MATRIX_K;
const uint SCORES_ACROSS = TILE_KEYS / MATRIX_N, SUMS_ACROSS = PADDED_VALUE_DIM / MATRIX_N;

// The running maximum lags by up to this much, so that the sums are seldom rescaled.
const float SLACK = 4;

const uint KEY_PIECES = PADDED_DIM / PIECE, VALUE_PIECES = PADDED_VALUE_DIM / PIECE;
const uint KEY_PITCH = 2 * KEY_PIECES + 1, VALUE_PITCH = 2 * VALUE_PIECES + 1,
           SCORE_PITCH = TILE_KEYS / 4 + 1;
const uint VALUE_TILE = TILE_KEYS * KEY_PITCH, SCORE_TILE = VALUE_TILE + TILE_KEYS * VALUE_PITCH;
const uint FETCHES = CEIL_DIV(TILE_KEYS * LARGER(KEY_PIECES, VALUE_PIECES), THREADS);

shared uvec4 tile[SCORE_TILE + TILE_ROWS * SCORE_PITCH];
shared float row_factors[TILE_ROWS];

Left queries[DOWN * DEPTH];
Floats sums[DOWN * SUMS_ACROSS];
Piece fetched[FETCHES];

uint first_row() { return gl_SubgroupID * ROWS; }
uint my_row() { return first_row() + gl_SubgroupInvocationID % ROWS; }
uint my_part() { return gl_SubgroupInvocationID / ROWS; }
uint score_row(uint row) { return SCORE_TILE + row * SCORE_PITCH; }

void stage_piece(uint at, Piece piece) {
  tile[at] = piece.quads[0];
  tile[at + 1] = piece.quads[1];
}

bool fetches(uint i, uint pieces) {
  return (i + 1) * THREADS <= TILE_KEYS * pieces ||
         gl_LocalInvocationIndex + i * THREADS < TILE_KEYS * pieces;
}

void fetch_tile(Work work, uint first_key, bool values) {
  const uint pieces = values ? VALUE_PIECES : KEY_PIECES;
  [[unroll]] for (uint i = 0; i < FETCHES; ++i) {
    const uint at = gl_LocalInvocationIndex + i * THREADS, key = first_key + at / pieces,
               column = at % pieces * PIECE;
    if (fetches(i, pieces)) fetched[i] = values ? load_value(work, key, column) : load_key(work, key, column);
  }
}

void stage_tile(uint start, uint pieces) {
  [[unroll]] for (uint i = 0; i < FETCHES; ++i) {
    const uint at = gl_LocalInvocationIndex + i * THREADS;
    if (fetches(i, pieces)) stage_piece(start + at / pieces * (2 * pieces + 1) + at % pieces * 2, fetched[i]);
  }
  barrier();
}

// They pass through the scores' place, as many columns at a time as fit.
void load_queries(Work work) {
  const uint COLUMNS = 2 * TILE_KEYS;
  [[unroll]] for (uint d = 0; d < DEPTH; ++d) {
    const uint first = d * MATRIX_K;
    if (first % COLUMNS == 0) {
      subgroupBarrier();
      for (uint column = my_part() * PIECE; column < min(COLUMNS, PADDED_DIM - first);
           column += LANES * PIECE) {
        stage_piece(score_row(my_row()) + column / 8, load_query(work, my_row(), first + column));
      }
      subgroupBarrier();
    }
    [[unroll]] for (uint i = 0; i < DOWN; ++i) {
      coopMatLoad(queries[i * DEPTH + d], tile, score_row(first_row() + i * MATRIX_M) + first % COLUMNS / 8,
                  SCORE_PITCH, BY_ROWS);
    }
  }
}

void store_scores() {
  [[unroll]] for (uint j = 0; j < SCORES_ACROSS; ++j) {
    Floats scores[DOWN];
    [[unroll]] for (uint i = 0; i < DOWN; ++i) scores[i] = Floats(0);
    [[unroll]] for (uint d = 0; d < DEPTH; ++d) {
      Right keys;
      coopMatLoad(keys, tile, j * MATRIX_N * KEY_PITCH + d * QUADS_PER_MATRIX_K, KEY_PITCH, BY_COLUMNS);
      [[unroll]] for (uint i = 0; i < DOWN; ++i)
        scores[i] = coopMatMulAdd(queries[i * DEPTH + d], keys, scores[i]);
    }
    [[unroll]] for (uint i = 0; i < DOWN; ++i) {
      coopMatStore(scores[i], tile, score_row(first_row() + i * MATRIX_M) + j * MATRIX_N / 4, SCORE_PITCH,
                   BY_ROWS);
    }
  }
  subgroupBarrier();
}

void scale_sums() {
  [[unroll]] for (uint i = 0; i < DOWN; ++i) {
    Floats factors;
    LOAD_ROW_FACTORS(factors, row_factors, first_row() + i * MATRIX_M);
    [[unroll]] for (uint j = 0; j < SUMS_ACROSS; ++j) sums[i * SUMS_ACROSS + j] *= factors;
  }
}

// Replaces the scores by their weights, in the operand type. `total` covers the lane's own keys.
void weigh(Work work, uint first_key, inout float largest, inout float total) {
  const uint my_scores = score_row(my_row()) + my_part() * SCORE_QUADS;
  const bool masking = needs_masking(work, first_key);
  if (masking) {
    const Row row = find_row(work, my_row());
    [[dont_unroll]] for (uint i = 0; i < SCORE_QUADS; ++i) {
      const vec4 scaled = uintBitsToFloat(tile[my_scores + i]) * call.scale;
      tile[my_scores + i] =
          floatBitsToUint(masked(work, row, first_key + 4 * (my_part() * SCORE_QUADS + i), 1, scaled));
    }
  }
  vec4 scores[SCORE_QUADS];
  float tile_largest = MINUS_INFINITY;
  [[unroll]] for (uint i = 0; i < SCORE_QUADS; ++i) {
    scores[i] = uintBitsToFloat(tile[my_scores + i]) * (masking ? 1 : call.scale);
    tile_largest = max(tile_largest, largest_of(scores[i]));
  }
  const bool rescales = subgroupAny(tile_largest > largest + SLACK);
  if (rescales) {
    [[unroll]] for (uint distance = ROWS; distance < SUBGROUP; distance *= 2) {
      tile_largest = max(tile_largest, subgroupShuffleXor(tile_largest, distance));
    }
    const float before = largest;
    largest = max(largest, tile_largest);
    const float decay = exp(before - reference(largest));
    total *= decay;
    if (my_part() == 0) row_factors[my_row()] = decay;
  }
  subgroupBarrier();  // outside the branch: lavapipe needs all subgroups to reach it
  if (rescales) scale_sums();
  [[unroll]] for (uint i = 0; i < SCORE_QUADS; i += 2) {
    const vec4 low = exp(scores[i] - reference(largest)), high = exp(scores[i + 1] - reference(largest));
    const uvec4 weights = uvec4(pack_rounded(STAGED, low.xy), pack_rounded(STAGED, low.zw),
                                pack_rounded(STAGED, high.xy), pack_rounded(STAGED, high.zw));
    total += sum_of(low + high);
    tile[score_row(my_row()) + (my_part() * SCORE_QUADS + i) / 2] = weights;
  }
}

void add_values() {
  [[unroll]] for (uint d = 0; d < TILE_KEYS / MATRIX_K; ++d) {
    Left weights[DOWN];
    [[unroll]] for (uint i = 0; i < DOWN; ++i) {
      coopMatLoad(weights[i], tile, score_row(first_row() + i * MATRIX_M) + d * QUADS_PER_MATRIX_K,
                  SCORE_PITCH, BY_ROWS);
    }
    [[unroll]] for (uint j = 0; j < SUMS_ACROSS; ++j) {
      Right values;
      coopMatLoad(values, tile, VALUE_TILE + d * MATRIX_K * VALUE_PITCH + j * MATRIX_N / 8, VALUE_PITCH,
                  BY_ROWS);
      [[unroll]] for (uint i = 0; i < DOWN; ++i) {
        sums[i * SUMS_ACROSS + j] = coopMatMulAdd(weights[i], values, sums[i * SUMS_ACROSS + j]);
      }
    }
  }
}

void store_sums(Work work, Row row, float factor) {
  const Address result = result_row(work, row);
  [[unroll]] for (uint j = 0; j < SUMS_ACROSS; ++j) {
    subgroupBarrier();
    [[unroll]] for (uint i = 0; i < DOWN; ++i) {
      coopMatStore(sums[i * SUMS_ACROSS + j], tile, score_row(first_row() + i * MATRIX_M), SCORE_PITCH,
                   BY_ROWS);
    }
    subgroupBarrier();
    [[dont_unroll]] for (uint quad = my_part(); quad < MATRIX_N / 4 && row.exists; quad += LANES) {
      store_results(result, j * MATRIX_N + 4 * quad,
                    uintBitsToFloat(tile[score_row(my_row()) + quad]) * factor);
    }
  }
}

void main() {
  const Work work = find_work();
  fetch_tile(work, work.first_key, false);
  load_queries(work);
  [[unroll]] for (uint i = 0; i < DOWN * SUMS_ACROSS; ++i) sums[i] = Floats(0);
  float largest = MINUS_INFINITY, total = 0;

  [[dont_unroll]] for (uint first_key = work.first_key; first_key < work.end_key; first_key += TILE_KEYS) {
    stage_tile(0, KEY_PIECES);
    fetch_tile(work, first_key, true);
    store_scores();
    weigh(work, first_key, largest, total);
    stage_tile(VALUE_TILE, VALUE_PIECES);
    fetch_tile(work, first_key + TILE_KEYS, false);
    add_values();
  }

  [[unroll]] for (uint distance = ROWS; distance < SUBGROUP; distance *= 2)
    total += subgroupShuffleXor(total, distance);
  const Row row = find_row(work, my_row());
  store_sums(work, row, finish_row(work, row, largest, total, my_part() == 0));
}
