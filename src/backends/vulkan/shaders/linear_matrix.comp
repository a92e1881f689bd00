#version 460
// Linear on cooperative matrices. Each subgroup sums ROWS x COLUMNS matrices of the workgroup's tile,
// then passes them, one at a time, through shared memory to the epilogue. It holds a step's inputs in
// registers while the weights pass by.
#include "linear.glsl"
#include "matrices.glsl"

layout(constant_id = 16) const uint ROWS = 1;
layout(constant_id = 17) const uint COLUMNS = 1;
const uint WIDTH = COLUMNS * MATRIX_N;
const uint SUMS_PITCH = MATRIX_N / 4 + 1, SUMS_QUADS = MATRIX_M * SUMS_PITCH;
const uint TERMS = INPUT == F32 ? 2 : 1, EXTRA_QUADS = THREADS / SUBGROUP * SUMS_QUADS;

#ifdef OPERAND_I8
#define STAGES_INTEGERS
#endif
#include "linear_staging.glsl"

const uint DEPTH = STEP / MATRIX_K;

#ifdef OPERAND_I8
#define OPERAND_ONE int8_t(1)
const bool SIGNED_SCALES = false;

uint input_quad(uint index) { return index * QUADS_PER_MATRIX_K; }

void load_weights(out Right weights[DEPTH], uint at) {
  [[unroll]] for (uint d = 0; d < DEPTH; ++d)
    coopMatLoad(weights[d], tile, at + d * QUADS_PER_MATRIX_K, WEIGHT_PITCH, BY_COLUMNS);
}
#else
#define OPERAND_ONE rounded_operand(1.0)
#include "linear_widening.glsl"
#endif

Products products[ROWS * COLUMNS];  // the sums without group scales
Floats sums[ROWS * COLUMNS];        // with them

uint first_row() { return gl_SubgroupID / (TILE_N / WIDTH) * ROWS * MATRIX_M; }
uint first_column() { return gl_SubgroupID % (TILE_N / WIDTH) * WIDTH; }

void multiply_step(uint step) {
  Left inputs[ROWS * TERMS * DEPTH];
  Floats input_scales[ROWS], input_sums[ROWS];
  [[unroll]] for (uint i = 0; i < ROWS; ++i) {
    const uint row = first_row() + i * MATRIX_M;
    [[unroll]] for (uint d = 0; d < TERMS * DEPTH; ++d) {
      coopMatLoad(inputs[i * TERMS * DEPTH + d], tile,
                  input_row(d / DEPTH * TILE_M + row) + input_quad(step * DEPTH + d % DEPTH), INPUT_PITCH,
                  BY_ROWS);
    }
    if (INPUT_GROUPED) LOAD_ROW_FACTORS(input_scales[i], tile_scales, input_scale_at(step, row));
    if (!OFFSETS) continue;
    Products by_ones = Products(0);
    [[unroll]] for (uint d = 0; d < TERMS * DEPTH; ++d)
      by_ones = coopMatMulAdd(inputs[i * TERMS * DEPTH + d], Right(OPERAND_ONE), by_ones);
    input_sums[i] = Floats(by_ones);
  }

  [[unroll]] for (uint j = 0; j < COLUMNS; ++j) {
    const uint column = first_column() + j * MATRIX_N;
    Right weights[DEPTH];
    load_weights(weights, weight_row(column) + step * (STEP / PIECE));
    Floats weight_scales, offsets;
    if (WEIGHT_GROUPED) LOAD_COLUMN_FACTORS(weight_scales, tile_scales, weight_scale_at(step, column));
    if (OFFSETS) LOAD_COLUMN_FACTORS(offsets, tile_scales, weight_offset_at(step, column));

    [[unroll]] for (uint i = 0; i < ROWS; ++i) {
      const uint at = i * COLUMNS + j;
      if (GROUPED) products[at] = Products(0);
      [[unroll]] for (uint d = 0; d < TERMS * DEPTH; ++d) {
        products[at] = coopMatMulAdd(inputs[i * TERMS * DEPTH + d], weights[d % DEPTH], products[at]);
      }
      if (!GROUPED) continue;
      const Floats partial = Floats(products[at]);
      [[unroll]] for (int e = 0; e < partial.length(); ++e) {
        float product = partial[e], scale = WEIGHT_GROUPED ? weight_scales[e] : 1;
        if (SIGNED_SCALES && scale < 0) {
          product *= 0.5;
          scale = -scale;
        }
        product *= scale;
        if (OFFSETS) product += input_sums[i][e] * offsets[e];
        sums[at][e] += product * (INPUT_GROUPED ? input_scales[i][e] : 1);
      }
    }
  }
}

void multiply_tile() {
  [[unroll]] for (uint step = 0; step < STEPS; ++step) {
    multiply_step(step);
    if (GROUPED) subgroupBarrier();  // or compilers put off all the scaling to the end, and registers run out
  }
}

// Stores one split's sums straight from the matrices, if all of the workgroup's lie inside the output.
bool store_whole(Work work) {
  if (is_null(call.partials) || work.row + TILE_M > call.m || work.column + TILE_N > call.n) return false;
  const uint top = work.row + first_row(), left = work.column + first_column();
  [[unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) {
    Quads row = Quads(partial_row(work.split, top + i / COLUMNS * MATRIX_M));
    coopMatStore(sums[i], row.at, (left + i % COLUMNS * MATRIX_N) / 4, CEIL_DIV(call.n, 4), BY_ROWS);
  }
  return true;
}

void main() {
  const Work work = find_work();
  [[unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) {
    products[i] = Products(0);
    sums[i] = Floats(0);
  }
  multiply_split(work);
  [[unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) {
    if (!GROUPED) sums[i] = Floats(products[i]);
    if (STAGED == INT8) sums[i] *= INTEGER_UNIT;
  }
  if (store_whole(work)) return;

  // One copy of the epilogue serves all matrices, and a chain of branches keeps them in registers.
  const uint mine = gl_SubgroupID * SUMS_QUADS;
  [[dont_unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) {
    [[unroll]] for (uint j = 0; j < ROWS * COLUMNS; ++j) {
      if (i == j) coopMatStore(sums[j], tile, mine, SUMS_PITCH, BY_ROWS);
    }
    subgroupBarrier();
    const uint top = work.row + first_row() + i / COLUMNS * MATRIX_M;
    const uint left = work.column + first_column() + i % COLUMNS * MATRIX_N;
    [[dont_unroll]] for (uint at = gl_SubgroupInvocationID; at < MATRIX_M * MATRIX_N / 4; at += SUBGROUP) {
      const uint row = at / (MATRIX_N / 4), quad = at % (MATRIX_N / 4);
      const vec4 four = uintBitsToFloat(tile[mine + row * SUMS_PITCH + quad]);
      deliver(work.split, top + row, left + 4 * quad, 1, four);
    }
    subgroupBarrier();
  }
}
