#version 460
// Linear on cooperative matrices. Each subgroup sums ROWS x COLUMNS matrices of the workgroup's tile,
// then passes them, one at a time, through shared memory to the epilogue.
#include "linear.glsl"
#include "matrices.glsl"

layout(constant_id = 16) const uint ROWS = 1;
layout(constant_id = 17) const uint COLUMNS = 1;
layout(constant_id = 18) const uint UNROLL = 1;  // steps
const uint WIDTH = COLUMNS * MATRIX_N;
const uint SUMS_PITCH = MATRIX_N / 4 + 1, SUMS_QUADS = MATRIX_M * SUMS_PITCH;
const uint TERMS = INPUT == F32 ? 2 : 1, EXTRA_QUADS = THREADS / SUBGROUP * SUMS_QUADS;

#include "linear_staging.glsl"

const uint DEPTH = STEP / MATRIX_K;

Products products[ROWS * COLUMNS];  // the sums without group scales
Floats sums[ROWS * COLUMNS];        // with them

uint first_row() { return gl_SubgroupID / (TILE_N / WIDTH) * ROWS * MATRIX_M; }
uint first_column() { return gl_SubgroupID % (TILE_N / WIDTH) * WIDTH; }

void multiply_step(uint step) {
  const uint quad = step * DEPTH * QUADS_PER_MATRIX_K;
  Right weights[COLUMNS * DEPTH];
  Floats weight_scales[COLUMNS];
  [[unroll]] for (uint j = 0; j < COLUMNS; ++j) {
    const uint column = first_column() + j * MATRIX_N;
    [[unroll]] for (uint d = 0; d < DEPTH; ++d) {
      coopMatLoad(weights[j * DEPTH + d], tile,
                  (FIRST_WEIGHT_ROW + column) * PITCH + quad + d * QUADS_PER_MATRIX_K, PITCH, BY_COLUMNS);
    }
    if (WEIGHT_GROUPED) LOAD_COLUMN_FACTORS(weight_scales[j], tile_scales, weight_scale_at(step, column));
  }

  [[unroll]] for (uint i = 0; i < ROWS; ++i) {
    const uint row = first_row() + i * MATRIX_M;
    Left inputs[TERMS * DEPTH];
    [[unroll]] for (uint d = 0; d < TERMS * DEPTH; ++d) {
      coopMatLoad(inputs[d], tile, (d / DEPTH * TILE_M + row) * PITCH + quad + d % DEPTH * QUADS_PER_MATRIX_K,
                  PITCH, BY_ROWS);
    }
    Floats input_scales;
    if (INPUT_GROUPED) LOAD_ROW_FACTORS(input_scales, tile_scales, input_scale_at(step, row));

    [[unroll]] for (uint j = 0; j < COLUMNS; ++j) {
      const uint at = i * COLUMNS + j;
      if (GROUPED) products[at] = Products(0);
      [[unroll]] for (uint d = 0; d < TERMS * DEPTH; ++d) {
        products[at] = coopMatMulAdd(inputs[d], weights[j * DEPTH + d % DEPTH], products[at]);
      }
      if (!GROUPED) continue;
      const Floats partial = Floats(products[at]);
      [[unroll]] for (int e = 0; e < partial.length(); ++e) {
        sums[at][e] +=
            partial[e] * (WEIGHT_GROUPED ? weight_scales[j][e] : 1) * (INPUT_GROUPED ? input_scales[e] : 1);
      }
    }
  }
}

void multiply_tile() {
  [[dont_unroll]] for (uint first = 0; first < STEPS; first += UNROLL) {
    [[unroll]] for (uint step = 0; step < UNROLL; ++step) multiply_step(first + step);
  }
}

void main() {
  const Work work = find_work();
  [[unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) {
    products[i] = Products(0);
    sums[i] = Floats(0);
  }
  multiply_split(work);

  // One copy of the epilogue serves all matrices, and a chain of branches keeps them in registers.
  const uint mine = gl_SubgroupID * SUMS_QUADS;
  [[dont_unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) {
    [[unroll]] for (uint j = 0; j < ROWS * COLUMNS; ++j) {
      if (i != j) continue;
      if (!GROUPED) sums[j] = Floats(products[j]);
      coopMatStore(sums[j], tile, mine, SUMS_PITCH, BY_ROWS);
    }
    subgroupBarrier();
    const uint top = work.row + first_row() + i / COLUMNS * MATRIX_M;
    const uint left = work.column + first_column() + i % COLUMNS * MATRIX_N;
    [[dont_unroll]] for (uint at = gl_SubgroupInvocationID; at < MATRIX_M * MATRIX_N / 4; at += SUBGROUP) {
      const uint row = at / (MATRIX_N / 4), quad = at % (MATRIX_N / 4);
      const vec4 four = uintBitsToFloat(tile[mine + row * SUMS_PITCH + quad]);
      deliver(work.split, top + row, left + 4 * quad, 1, STAGED == INT8 ? four * INTEGER_UNIT : four);
    }
    subgroupBarrier();
  }
}
