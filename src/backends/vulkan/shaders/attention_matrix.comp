#version 460
// Attention on cooperative matrices, in f16 or bf16 with f32 sums. Each subgroup keeps a matrix's height of
// queries, scores and sums of values in registers. Keys and values have a tile each in shared memory: one
// is replaced while the other is multiplied, so a round has two barriers.
//
// Which lane holds which element is unspecified, so the usual round works element by element. Whatever
// needs to know rows goes through the subgroup's scratch matrix, where LANES lanes share each row: masks and
// a new maximum, in a round that the whole workgroup takes with care, and the end.
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require
#include "attention.glsl"
#include "matrices.glsl"

const uint LANES = SUBGROUP / MATRIX_M, SCRATCH_PITCH = MATRIX_N / 4, LANE_QUADS = SCRATCH_PITCH / LANES;
const uint DEPTH = PADDED_DIM / MATRIX_K;
const uint SCORES_ACROSS = TILE_KEYS / MATRIX_N, SUMS_ACROSS = PADDED_VALUE_DIM / MATRIX_N;

// The running maximum lags by up to this much, so that the sums are seldom rescaled.
const float SLACK = 5;
// The base-2 logarithm of the weight at a row's maximum. f16 would else lose the many keys behind a sink.
const float TOP_BINADE = STAGED == F16 ? 8 : 0;

const uint KEY_QUADS = PADDED_DIM / 8, VALUE_QUADS = PADDED_VALUE_DIM / 8;
const uint KEY_PITCH = KEY_QUADS + 1, VALUE_PITCH = VALUE_QUADS + 1;  // odd, against bank conflicts
const uint VALUE_TILE = TILE_KEYS * KEY_PITCH, SCRATCH = VALUE_TILE + TILE_KEYS * VALUE_PITCH;
const uint KEY_FETCHES = CEIL_DIV(TILE_KEYS * KEY_QUADS, THREADS);
const uint VALUE_FETCHES = CEIL_DIV(TILE_KEYS * VALUE_QUADS, THREADS);

shared uvec4 tile[SCRATCH + TILE_ROWS * SCRATCH_PITCH];
shared float row_values[2 * TILE_ROWS];  // what scores are relative to, then the last decay
shared uint careful_key;                 // the first of the last round that needed care

Left queries[DEPTH];
Floats scores[SCORES_ACROSS], sums[SUMS_ACROSS];
Floats totals;  // of the weights, by row and key modulo MATRIX_N
float largest;  // of the lane's row, in the scores' unit
uvec4 next_keys[KEY_FETCHES], next_values[VALUE_FETCHES];

uint first_row() { return gl_SubgroupID * MATRIX_M; }
uint my_row() { return first_row() + gl_SubgroupInvocationID / LANES; }
uint my_part() { return gl_SubgroupInvocationID % LANES; }
uint scratch_row(uint row) { return SCRATCH + row * SCRATCH_PITCH; }
uint my_quad(uint i) { return my_part() + i * LANES; }
vec4 my_floats(uint i) { return uintBitsToFloat(tile[scratch_row(my_row()) + my_quad(i)]); }

void spill(Floats matrix) {
  subgroupBarrier();
  coopMatStore(matrix, tile, scratch_row(first_row()), SCRATCH_PITCH, BY_ROWS);
  subgroupBarrier();
}

// What turns a score into a logit. The scale is left for the exponential where nothing needs it before.
float score_unit() { return call.has_mask == 0 && call.softcap == 0 && call.scale > 0 ? call.scale : 1; }

bool needs_scaling(Work work, uint first_key) { return needs_masking(work, first_key) || !(call.scale > 0); }

// Where a thread's i-th fetch lies in a tile whose rows have `quads` quads: its column in quads, and its row.
uvec2 place_of(uint i, uint quads) {
  const uint slot = gl_LocalInvocationIndex + (THREADS % quads == 0 ? 0 : i * THREADS);
  return uvec2(slot % quads, slot / quads + (THREADS % quads == 0 ? i * (THREADS / quads) : 0));
}

uvec4 fetch(Work work, bool value, uint first_key, uint i) {
  const uvec2 place = place_of(i, value ? VALUE_QUADS : KEY_QUADS);
  return load_token(work, value, first_key + place.y, 8 * place.x, 8).quads[0];
}

void stage(uint start, uint quads, uint i, uvec4 fetched) {
  const uvec2 place = place_of(i, quads);
  if ((i + 1) * THREADS <= TILE_KEYS * quads || place.y < TILE_KEYS)
    tile[start + place.y * (quads + 1) + place.x] = fetched;
}

void fetch_keys(Work work, uint first_key) {
  [[unroll]] for (uint i = 0; i < KEY_FETCHES; ++i) next_keys[i] = fetch(work, false, first_key, i);
}

void fetch_values(Work work, uint first_key) {
  [[unroll]] for (uint i = 0; i < VALUE_FETCHES; ++i) next_values[i] = fetch(work, true, first_key, i);
}

void load_queries(Work work) {
  [[unroll]] for (uint d = 0; d < DEPTH; ++d) {
    subgroupBarrier();
    for (uint quad = my_part(); quad < QUADS_PER_MATRIX_K; quad += LANES)
      tile[scratch_row(my_row()) + quad] = load_query(work, my_row(), d * MATRIX_K + 8 * quad, 8).quads[0];
    subgroupBarrier();
    coopMatLoad(queries[d], tile, scratch_row(first_row()), SCRATCH_PITCH, BY_ROWS);
  }
}

void find_scores() {
  [[unroll]] for (uint j = 0; j < SCORES_ACROSS; ++j) scores[j] = Floats(0);
  [[unroll]] for (uint d = 0; d < DEPTH; ++d) {
    [[unroll]] for (uint j = 0; j < SCORES_ACROSS; ++j) {
      Right keys;
      coopMatLoad(keys, tile, j * MATRIX_N * KEY_PITCH + d * QUADS_PER_MATRIX_K, KEY_PITCH, BY_COLUMNS);
      scores[j] = coopMatMulAdd(queries[d], keys, scores[j]);
    }
  }
}

// One copy of the masks serves all matrices, which take turns at the front.
void mask_scores(Work work, uint first_key) {
  const Row row = find_row(work, my_row());
  const float unit = exp2(-TOP_BINADE);
  const float factor = score_unit() == 1 ? call.scale : 1;
  [[dont_unroll]] for (uint key = first_key; key < first_key + TILE_KEYS; key += MATRIX_N) {
    spill(scores[0]);
    [[dont_unroll]] for (uint i = 0; i < LANE_QUADS; ++i) {
      tile[scratch_row(my_row()) + my_quad(i)] =
          floatBitsToUint(masked(work, row, key + 4 * my_quad(i), 1, my_floats(i) * factor));
    }
    subgroupBarrier();
    [[unroll]] for (uint j = 1; j < SCORES_ACROSS; ++j) scores[j - 1] = scores[j];
    coopMatLoad(scores[SCORES_ACROSS - 1], tile, scratch_row(first_row()), SCRATCH_PITCH, BY_ROWS);
  }
}

Floats row_factors(bool decays) {
  Floats factors;
  LOAD_ROW_FACTORS(factors, row_values, first_row() + (decays ? TILE_ROWS : 0));
  return factors;
}

Floats peaks() {
  Floats peaks = scores[0];
  [[unroll]] for (int e = 0; e < peaks.length(); ++e) {
    [[unroll]] for (uint j = 1; j < SCORES_ACROSS; ++j) peaks[e] = max(peaks[e], scores[j][e]);
  }
  return peaks;
}

bool outgrows_maximum() {
  const Floats excesses = peaks() - row_factors(false);
  float excess = 0;
  [[unroll]] for (int e = 0; e < excesses.length(); ++e) excess = max(excess, excesses[e]);
  return excess * score_unit() > SLACK || is_minus_infinity(largest);
}

void follow_maximum() {
  spill(peaks());
  const float before = largest;
  [[unroll]] for (uint i = 0; i < LANE_QUADS; ++i) largest = max(largest, largest_of(my_floats(i)));
  [[unroll]] for (uint i = 1; i < LANES; i *= 2) largest = max(largest, subgroupShuffleXor(largest, i));
  if (my_part() == 0) {
    row_values[my_row()] = reference(largest);
    row_values[TILE_ROWS + my_row()] = exp((before - reference(largest)) * score_unit());
  }
  subgroupBarrier();
  const Floats decays = row_factors(true);
  totals *= decays;
  [[unroll]] for (uint j = 0; j < SUMS_ACROSS; ++j) sums[j] *= decays;
}

Left through_scratch(Floats weights) {
  spill(weights);
  uvec4 eights[CEIL_DIV(QUADS_PER_MATRIX_K, LANES)];
  [[unroll]] for (uint i = 0; i < eights.length(); ++i) {
    const uint at = scratch_row(my_row()) + 2 * (my_quad(i) % QUADS_PER_MATRIX_K);
    const vec4 low = uintBitsToFloat(tile[at]), high = uintBitsToFloat(tile[at + 1]);
    eights[i] = uvec4(pack_rounded(STAGED, low.xy), pack_rounded(STAGED, low.zw),
                      pack_rounded(STAGED, high.xy), pack_rounded(STAGED, high.zw));
  }
  subgroupBarrier();
  [[unroll]] for (uint i = 0; i < eights.length(); ++i) {
    if (my_quad(i) < QUADS_PER_MATRIX_K) tile[scratch_row(my_row()) + my_quad(i)] = eights[i];
  }
  subgroupBarrier();
  Left operand;
  coopMatLoad(operand, tile, scratch_row(first_row()), SCRATCH_PITCH, BY_ROWS);
  return operand;
}

Left in_registers(Floats weights) {
  Left operand;
  [[unroll]] for (int e = 0; e < weights.length(); ++e) {
    if (e < operand.length()) operand[e] = rounded_operand(weights[e]);
  }
  return operand;
}

// Whether the device deals out sums as it does left operands, tried on a matrix of distinct elements.
bool layouts_agree() {
  subgroupBarrier();
  [[unroll]] for (uint i = 0; i < LANE_QUADS; ++i) {
    const uint first = (my_row() - first_row()) * MATRIX_N + 4 * my_quad(i);
    tile[scratch_row(my_row()) + my_quad(i)] = floatBitsToUint(vec4(first + uvec4(0, 1, 2, 3)));
  }
  subgroupBarrier();
  Floats numbers;
  coopMatLoad(numbers, tile, scratch_row(first_row()), SCRATCH_PITCH, BY_ROWS);
  const Left operand = through_scratch(numbers);
  bool differ = operand.length() != numbers.length();
  [[unroll]] for (int e = 0; e < numbers.length(); ++e) {
    if (e < operand.length() && float(operand[e]) != numbers[e]) differ = true;
  }
  return !subgroupAny(differ);
}

void add_values(bool direct) {
  const Floats references = row_factors(false);
  const float to_log2 = score_unit() * 1.44269504;
  [[unroll]] for (uint d = 0; d < SCORES_ACROSS; ++d) {
    Floats weights = scores[d] - references;
    [[unroll]] for (int e = 0; e < weights.length(); ++e) weights[e] = exp2(fma(weights[e], to_log2, TOP_BINADE));
    totals += weights;
    const Left operand = direct ? in_registers(weights) : through_scratch(weights);
    [[unroll]] for (uint j = 0; j < SUMS_ACROSS; ++j) {
      Right values;
      coopMatLoad(values, tile, VALUE_TILE + d * MATRIX_K * VALUE_PITCH + j * MATRIX_N / 8, VALUE_PITCH,
                  BY_ROWS);
      sums[j] = coopMatMulAdd(operand, values, sums[j]);
    }
  }
}

void store_sums(Work work) {
  spill(totals);
  float total = 0;
  [[unroll]] for (uint i = 0; i < LANE_QUADS; ++i) total += sum_of(my_floats(i));
  [[unroll]] for (uint i = 1; i < LANES; i *= 2) total += subgroupShuffleXor(total, i);
  const Row row = find_row(work, my_row());
  const float unit = exp2(-TOP_BINADE);
  const float factor = finish_row(work, row, largest * score_unit(), total * unit, my_part() == 0) * unit;
  const Address result = result_row(work, row);
  [[dont_unroll]] for (uint j = 0; j < SUMS_ACROSS; ++j) {
    spill(sums[0]);
    [[unroll]] for (uint i = 1; i < SUMS_ACROSS; ++i) sums[i - 1] = sums[i];  // as in `mask_scores`
    [[dont_unroll]] for (uint i = 0; i < LANE_QUADS && row.exists; ++i)
      store_results(result, j * MATRIX_N + 4 * my_quad(i), my_floats(i) * factor);
  }
}

// A round up to its weights. Returns whether any subgroup needs masks, a new maximum or the scratch matrix.
bool begin_round(Work work, uint first_key, bool direct) {
  [[unroll]] for (uint i = 0; i < KEY_FETCHES; ++i) stage(0, KEY_QUADS, i, next_keys[i]);
  fetch_keys(work, first_key + TILE_KEYS);
  barrier();
  find_scores();
  if (outgrows_maximum() || !direct) atomicExchange(careful_key, first_key);
  [[unroll]] for (uint i = 0; i < VALUE_FETCHES; ++i) stage(VALUE_TILE, VALUE_QUADS, i, next_values[i]);
  fetch_values(work, first_key + TILE_KEYS);
  barrier();
  return careful_key == first_key || needs_scaling(work, first_key);
}

void main() {
  const Work work = find_work();
  if (PACKED && work.queries == 0) return;
  if (work.first_key < work.end_key) {
    fetch_keys(work, work.first_key);
    fetch_values(work, work.first_key);
  }
  load_queries(work);
  const bool direct = layouts_agree();
  [[unroll]] for (uint j = 0; j < SUMS_ACROSS; ++j) sums[j] = Floats(0);
  totals = Floats(0);
  largest = MINUS_INFINITY;
  if (my_part() == 0) row_values[my_row()] = 0;
  if (gl_LocalInvocationIndex == 0) careful_key = ~0u;

  // The usual rounds have a loop of their own: a branch within it would cost copies of the sums.
  [[dont_unroll]] for (uint key = work.first_key; key < work.end_key; key += TILE_KEYS) {
    [[dont_unroll]] while (!begin_round(work, key, direct) && key + TILE_KEYS < work.end_key) {
      add_values(true);
      key += TILE_KEYS;
    }
    if (needs_scaling(work, key)) mask_scores(work, key);
    follow_maximum();
    add_values(false);
  }
  store_sums(work);
}
