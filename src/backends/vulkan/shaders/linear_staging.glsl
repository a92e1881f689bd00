// The main loop of the tiled linear shaders. A workgroup brings TILE_K columns of its input rows and
// weight rows into shared memory, decoded to STAGED, and fetches the next ones into registers while
// `multiply_tile` runs: two barriers per round. There is one buffer, since shared memory is what limits
// how many workgroups a processor holds. The includer defines STAGED, TERMS (an input row is staged as
// that many rows, whose sum it is) and EXTRA_QUADS (shared memory that it needs afterwards).

layout(constant_id = 8) const uint TILE_M = 16;
layout(constant_id = 9) const uint TILE_N = 16;
layout(constant_id = 10) const uint TILE_K = 32;
layout(constant_id = 11) const uint STEP = 32;  // columns that share their scales

const uint STEPS = TILE_K / STEP;
const uint PIECES_PER_ROW = TILE_K / PIECE;
const uint QUADS_PER_PIECE = BITS(STAGED) / 8;
const uint PITCH = PIECES_PER_ROW * QUADS_PER_PIECE + 1;  // odd, against bank conflicts
const uint FIRST_WEIGHT_ROW = TERMS * TILE_M;
const uint INPUT_FETCHES = CEIL_DIV(TILE_M * PIECES_PER_ROW, THREADS);
const uint WEIGHT_FETCHES = CEIL_DIV(TILE_N * PIECES_PER_ROW, THREADS);
const uint TILE_QUADS = (FIRST_WEIGHT_ROW + TILE_N) * PITCH;

shared uvec4 tile[LARGER(TILE_QUADS, EXTRA_QUADS)];
shared float tile_scales[GROUPED ? STEPS * (TILE_M + TILE_N) : 1];

uint input_scale_at(uint step, uint row) { return step * (TILE_M + TILE_N) + row; }
uint weight_scale_at(uint step, uint row) { return input_scale_at(step, TILE_M + row); }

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

void stage_floats(uint element, uint scaling, Fetched fetched, uint at) {
  const float unit = code_unit(element, scaling, fetched);
  [[unroll]] for (uint i = 0; i < QUADS_PER_PIECE; ++i) {
    if (element == STAGED) {
      tile[at + i] = fetched.piece.quads[i];
    } else if (STAGED == F32) {
      tile[at + i] = floatBitsToUint(decode(element, fetched.piece, i) * unit);
    } else {
      const vec4 low = decode(element, fetched.piece, 2 * i) * unit;
      const vec4 high = decode(element, fetched.piece, 2 * i + 1) * unit;
      tile[at + i] = uvec4(pack_exact(STAGED, low.xy), pack_exact(STAGED, low.zw),
                           pack_exact(STAGED, high.xy), pack_exact(STAGED, high.zw));
    }
  }
}

// What cutting four f32 values down to bf16 loses, itself as bf16.
uvec2 second_term(uvec4 bits) {
  const bvec4 finite = lessThan(bits & MAGNITUDE, uvec4(INFINITY_BITS));
  precise vec4 rest = mix(vec4(0), uintBitsToFloat(bits) - uintBitsToFloat(bits & 0xffff0000u), finite);
  return uvec2(pack_rounded(BF16, rest.xy), pack_rounded(BF16, rest.zw));
}

Fetched next_input[INPUT_FETCHES], next_weight[WEIGHT_FETCHES];

// The tile row and the piece of a thread's i-th fetch, and whether it has one among `rows` rows.
uint fetch_row(uint i) { return (gl_LocalInvocationIndex + i * THREADS) / PIECES_PER_ROW; }
uint fetch_piece() { return gl_LocalInvocationIndex % PIECES_PER_ROW; }
bool fetches(uint i, uint rows) { return (i + 1) * THREADS <= rows * PIECES_PER_ROW || fetch_row(i) < rows; }

void fetch_tile(Work work, uint first) {
  const uint column = first + fetch_piece() * PIECE;
  [[unroll]] for (uint i = 0; i < WEIGHT_FETCHES; ++i) {
    if (fetches(i, TILE_N)) next_weight[i] = fetch_weight(work.column + fetch_row(i), column);
  }
  [[unroll]] for (uint i = 0; i < INPUT_FETCHES; ++i) {
    if (fetches(i, TILE_M)) next_input[i] = fetch_input(work.row + fetch_row(i), column);
  }
}

void stage_tile() {
  const uint step = fetch_piece() * PIECE / STEP;
  const bool starts_step = fetch_piece() * PIECE % STEP == 0;
  [[unroll]] for (uint i = 0; i < WEIGHT_FETCHES; ++i) {
    if (!fetches(i, TILE_N)) continue;
    const Fetched fetched = next_weight[i];
    const uint at = (FIRST_WEIGHT_ROW + fetch_row(i)) * PITCH + fetch_piece() * QUADS_PER_PIECE;
    if (STAGED == INT8) {
      tile[at] = weight_integers(fetched);
    } else {
      stage_floats(WEIGHT, WEIGHT_SCALING, fetched, at);
    }
    if (WEIGHT_GROUPED && starts_step) {
      tile_scales[weight_scale_at(step, fetch_row(i))] = group_scale(WEIGHT_SCALING, fetched);
    }
  }
  [[unroll]] for (uint i = 0; i < INPUT_FETCHES; ++i) {
    if (!fetches(i, TILE_M)) continue;
    const Fetched fetched = next_input[i];
    const uint at = fetch_row(i) * PITCH + fetch_piece() * QUADS_PER_PIECE;
    if (STAGED == INT8) {
      tile[at] = input_integers(fetched);
    } else {
      stage_floats(INPUT, INPUT_SCALING, fetched, at);
    }
    if (TERMS == 2) {
      const Piece piece = fetched.piece;
      tile[at + TILE_M * PITCH] = uvec4(second_term(piece.quads[0]), second_term(piece.quads[1]));
      tile[at + TILE_M * PITCH + 1] = uvec4(second_term(piece.quads[2]), second_term(piece.quads[3]));
    }
    if (INPUT_GROUPED && starts_step) {
      tile_scales[input_scale_at(step, fetch_row(i))] = group_scale(INPUT_SCALING, fetched);
    }
  }
}

void multiply_tile();

// Ends with a barrier, after which shared memory is free.
void multiply_split(Work work) {
  const uint begin = work.split * call.split_columns, end = min(begin + call.split_columns, call.k);
  if (begin < end) fetch_tile(work, begin);
  [[dont_unroll]] for (uint first = begin; first < end; first += TILE_K) {
    stage_tile();
    if (first + TILE_K < end) fetch_tile(work, first + TILE_K);
    barrier();
    multiply_tile();
    barrier();
  }
}
