// The main loop of the tiled linear shaders. A workgroup brings TILE_K columns of its input rows and
// weight rows into shared memory, and fetches the next ones into registers while `multiply_tile` runs:
// two barriers per round. The includer defines STAGED (the input's type there), TERMS (an input row is
// staged as that many rows, whose sum it is) and EXTRA_QUADS (shared memory that it needs afterwards).
// Weights are staged as f32 if the input is, and else as one byte each.

layout(constant_id = 8) const uint TILE_M = 16;
layout(constant_id = 9) const uint TILE_N = 16;
layout(constant_id = 10) const uint TILE_K = 32;
layout(constant_id = 11) const uint STEP = 32;  // columns that share their scales

const uint STEPS = TILE_K / STEP;
const uint PIECES_PER_ROW = TILE_K / PIECE;
const uint QUADS_PER_PIECE = BITS(STAGED) / 8, WEIGHT_QUADS_PER_PIECE = STAGED == F32 ? 4 : 1;
// Odd, against bank conflicts.
const uint INPUT_PITCH = PIECES_PER_ROW * QUADS_PER_PIECE + 1;
const uint WEIGHT_PITCH = PIECES_PER_ROW * WEIGHT_QUADS_PER_PIECE + 1;
const uint WEIGHT_TILE = TERMS * TILE_M * INPUT_PITCH, TILE_QUADS = WEIGHT_TILE + TILE_N * WEIGHT_PITCH;
const uint ROWS_PER_FETCH = THREADS / PIECES_PER_ROW;  // a multiple of 8, or rows have 8 pieces or more
const uint INPUT_FETCHES = CEIL_DIV(TILE_M, ROWS_PER_FETCH);
const uint WEIGHT_FETCHES = CEIL_DIV(TILE_N, ROWS_PER_FETCH);

// A step's scales: the input's if it has any, then the weight's, then its offsets. The pitch spreads
// steps over the banks.
const uint INPUT_SCALES = INPUT_GROUPED ? TILE_M : 0, SCALE_PITCH = INPUT_SCALES + (OFFSETS ? 2 : 1) * TILE_N + 4;

shared uvec4 tile[LARGER(TILE_QUADS, EXTRA_QUADS)];
shared float tile_scales[GROUPED ? STEPS * SCALE_PITCH : 1];

uint input_row(uint row) { return row * INPUT_PITCH; }
uint weight_row(uint row) { return WEIGHT_TILE + row * WEIGHT_PITCH; }
uint input_scale_at(uint step, uint row) { return step * SCALE_PITCH + row; }
uint weight_scale_at(uint step, uint row) { return input_scale_at(step, INPUT_SCALES + row); }
uint weight_offset_at(uint step, uint row) { return weight_scale_at(step, TILE_N + row); }

struct Work {
  uint row, column, split;
};

// Workgroups go down bands of eight tile rows, so that neighbours share operands in the cache.
Work find_work() {
  const uint BAND = 8;
  const uint down = CEIL_DIV(call.m, TILE_M), across = CEIL_DIV(call.n, TILE_N);
  const uint group = call.first_group + gl_WorkGroupID.x, index = group / call.splits;
  const uint top = index / (BAND * across) * BAND, height = min(BAND, down - top),
             within = index - top * across;
  return Work((top + within % height) * TILE_M, within / height * TILE_N, group % call.splits);
}

// The includer's: each stores piece `piece` of the tile row that starts at quad `row`. The weight's
// returns the scale that goes with what it stored.
void stage_input(Fetched fetched, uint row, uint piece);
float stage_weight(Fetched fetched, bool halves, uint row, uint piece);

Fetched next_inputs[INPUT_FETCHES], next_weights[WEIGHT_FETCHES];

// The tile row and the piece of a thread's i-th fetch, and whether that lies among `rows` rows. Short
// rows are dealt out so that eight neighbours store to eight different banks.
uint my_row(uint i) {
  const uint slot = gl_LocalInvocationIndex / PIECES_PER_ROW, together = LARGER(8 / PIECES_PER_ROW, 1);
  return slot / 8 * 8 + slot % together * (8 / together) + slot % 8 / together + i * ROWS_PER_FETCH;
}
uint my_piece() { return gl_LocalInvocationIndex % PIECES_PER_ROW; }
bool lies_among(uint i, uint rows) { return (i + 1) * ROWS_PER_FETCH <= rows || my_row(i) < rows; }
uint fetched_row(uint i, uint rows) { return lies_among(i, rows) ? my_row(i) : 0; }

// Columns from `end` on repeat the last piece.
void fetch_round(Work work, uint first, uint end) {
  const uint column = min(first + my_piece() * PIECE, (end - 1) / PIECE * PIECE);
  [[unroll]] for (uint i = 0; i < WEIGHT_FETCHES; ++i)
    next_weights[i] = fetch_weight(work.column + fetched_row(i, TILE_N), column);
  [[unroll]] for (uint i = 0; i < INPUT_FETCHES; ++i)
    next_inputs[i] = fetch_input(work.row + fetched_row(i, TILE_M), column);
}

// An input as it is multiplied: zeros past the end.
Fetched padded(Fetched fetched, uint column) {
  if (INPUT_ACCESS == WHOLE_TILES) return fetched;
  [[unroll]] for (uint i = 0; i < 4; ++i) fetched.piece.quads[i] &= column < call.k ? ~0u : 0;
  return fetched;
}

uint my_step() { return my_piece() * PIECE / STEP; }
bool starts_step() { return my_piece() * PIECE % STEP == 0; }

void stage_weights(bool may_halve) {
  [[unroll]] for (uint i = 0; i < WEIGHT_FETCHES; ++i) {
    if (!lies_among(i, TILE_N)) continue;
    const bool halves = may_halve && halves_codes(WEIGHT_SCALE, next_weights[i]);
    const float scale = stage_weight(next_weights[i], halves, weight_row(my_row(i)), my_piece());
    if (WEIGHT_GROUPED && starts_step()) tile_scales[weight_scale_at(my_step(), my_row(i))] = scale;
    if (OFFSETS && starts_step())
      tile_scales[weight_offset_at(my_step(), my_row(i))] = weight_offset(next_weights[i]);
  }
}

void stage_round(uint first) {
  stage_weights(false);
  if (WEIGHT_SCALE == E8M0_SCALE) {
    uint least = next_weights[0].scale;
    [[unroll]] for (uint i = 1; i < WEIGHT_FETCHES; ++i) least = min(least, next_weights[i].scale);
    [[dont_flatten]] if (least == 0) stage_weights(true);
  }
  [[unroll]] for (uint i = 0; i < INPUT_FETCHES; ++i) {
    if (!lies_among(i, TILE_M)) continue;
    stage_input(padded(next_inputs[i], first + my_piece() * PIECE), input_row(my_row(i)), my_piece());
    if (INPUT_GROUPED && starts_step())
      tile_scales[input_scale_at(my_step(), my_row(i))] = input_scale(next_inputs[i]);
  }
}

#ifdef STAGES_INTEGERS
void stage_input(Fetched fetched, uint row, uint piece) { tile[row + piece] = input_integers(fetched); }

float stage_weight(Fetched fetched, bool halves, uint row, uint piece) {
  tile[row + piece] = weight_integers(fetched, halves);
  return weight_scale(fetched);
}
#endif

void multiply_tile();

// Ends with a barrier, after which shared memory is free.
void multiply_split(Work work) {
  const uint begin = work.split * call.split_columns, end = min(begin + call.split_columns, call.k);
  if (begin >= end) return;
  fetch_round(work, begin, end);
  [[dont_unroll]] for (uint first = begin; first < end; first += TILE_K) {
    stage_round(first);
    fetch_round(work, first + TILE_K, end);
    barrier();
    multiply_tile();
    barrier();
  }
}
