// What all linear shaders share: parameters, reading the operands and their scales, the epilogue.
//
// Codes are multiplied as they are, which is exact, and scales meet the sums in f32: a group's scale
// after each run of its elements, a row's or the tensor's in the epilogue. A group's offset meets the sum of
// the run's inputs.
#extension GL_EXT_samplerless_texture_functions : require
#include "pieces.glsl"

#include "activation.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint INPUT = F32;
layout(constant_id = 2) const uint INPUT_KIND = 0;
layout(constant_id = 3) const uint INPUT_ACCESS = 0;
layout(constant_id = 4) const uint WEIGHT = INT8;
layout(constant_id = 5) const uint WEIGHT_KIND = 0;
layout(constant_id = 6) const uint WEIGHT_ACCESS = 0;
layout(constant_id = 7) const bool TEXTURE = false;
const uint THREADS = gl_WorkGroupSize.x;

// As `kind_of` in kernels/linear_plan.cpp packs them. Only a weight has offsets, or scales of e4m3 or 16 bits.
const uint UNSCALED = 0, PER_ROW = 1, PER_GROUP = 2;
const uint INPUT_SCALING = INPUT_KIND & 0xffu, WEIGHT_SCALING = WEIGHT_KIND & 0xffu;
const uint INPUT_SCALE = INPUT_KIND >> 8 & 0xffu, WEIGHT_SCALE = WEIGHT_KIND >> 8 & 0xffu;
const bool OFFSETS = (WEIGHT_KIND >> 16 & 1) != 0, TENSOR_SCALE = (WEIGHT_KIND >> 17) != 0;
const bool INPUT_GROUPED = INPUT_SCALING == PER_GROUP, WEIGHT_GROUPED = WEIGHT_SCALING == PER_GROUP;
const bool GROUPED = INPUT_GROUPED || WEIGHT_GROUPED;

layout(push_constant) uniform Parameters {
  uint first_group, m, n, k;
  Address input_data, input_scales, weight_data, weight_scales, out_data, bias, residual;
  Address weight_extra;  // its offsets or its tensor scale
  Address partials;  // f32 [splits, m, n rounded up to 4], or null if K is not split
  uint input_pitch, weight_pitch, out_pitch, residual_pitch;
  uint input_block, weight_block;  // bytes: log2 of a scale's rows, its columns, a tensor scale's rows
  uint choices;                    // three bytes: out's element, the bias's, the epilogue
  uint splits, split_columns;
  uint first_texel;
} call;

layout(set = 0, binding = 0) uniform utextureBuffer weight_texels;  // one piece each

// A routed workgroup sets these: its matrix's first row in the weight, and the outputs that share an input row.
uint first_weight = 0, input_uses = 1;

uint byte_of(uint word, uint index) { return (word >> (8 * index)) & 0xffu; }

// A piece with its group's scale and offset, still as stored.
struct Fetched {
  Piece piece;
  uint scale, offset;
};

uint load_group_scale(bool grouped, uint type, Address scales, uint block, uint row, uint column) {
  if (!grouped) return 0;
  const uint bytes = SCALE_BYTES(type), groups = ((call.k - 1) >> byte_of(block, 1)) + 1;
  const Address first = advance(scales, column >> byte_of(block, 1), bytes);
  return load_bits(8 * bytes, advance(first, row >> byte_of(block, 0), groups * bytes), 0);
}

// `column` is below K, and rows past the end repeat the last one. So whole pieces need no branch, after
// which compilers copy what was loaded, and wait for it.
Piece fetch_piece(uint element, uint access, Address data, uint pitch, uint row, uint column) {
  if (access < WHOLE) return load_piece(element, access, advance(data, row, pitch), column, call.k, PIECE);
  return read_piece(element, advance(advance(data, column / PIECE, 2 * BITS(element)), row, pitch), PIECE);
}

Fetched fetch_input(uint row, uint column) {
  row = min(row, call.m - 1) / input_uses;
  return Fetched(fetch_piece(INPUT, INPUT_ACCESS, call.input_data, call.input_pitch, row, column),
                 load_group_scale(INPUT_GROUPED, INPUT_SCALE, call.input_scales, call.input_block, row, column),
                 0);
}

Fetched fetch_weight(uint row, uint column) {
  row = first_weight + min(row, call.n - 1);
  Piece piece = NO_PIECE;
  if (TEXTURE) {
    const uint texel = call.first_texel + row * (call.weight_pitch / (2 * BITS(WEIGHT))) + column / PIECE;
    piece.quads[0] = texelFetch(weight_texels, int(texel));
  } else {
    piece = fetch_piece(WEIGHT, WEIGHT_ACCESS, call.weight_data, call.weight_pitch, row, column);
  }
  return Fetched(
      piece, load_group_scale(WEIGHT_GROUPED, WEIGHT_SCALE, call.weight_scales, call.weight_block, row, column),
      load_group_scale(OFFSETS, WEIGHT_SCALE, call.weight_extra, call.weight_block, row, column));
}

// Devices may flush 2^-127 to zero, so byte 0 of e8m0 counts as 2^-126 and halves the codes instead.
bool halves_codes(uint type, Fetched fetched) { return type == E8M0_SCALE && fetched.scale == 0; }

float group_scale(uint type, Fetched fetched) {
  return uintBitsToFloat(scale_bits(type, halves_codes(type, fetched) ? 1 : fetched.scale));
}
float input_scale(Fetched fetched) { return INPUT_GROUPED ? group_scale(INPUT_SCALE, fetched) : 1; }
float weight_scale(Fetched fetched) { return WEIGHT_GROUPED ? group_scale(WEIGHT_SCALE, fetched) : 1; }

// For codes that are decoded as INT4's.
float weight_offset(Fetched fetched) {
  return uintBitsToFloat(scale_bits(WEIGHT_SCALE, fetched.offset)) + 8 * weight_scale(fetched);
}

// What `decode`'s results must be multiplied by to go with their scale.
float code_unit(uint element, bool halves) { return unit_of(element) * (halves ? 0.5 : 1.0); }

// Integer products. 4-bit weights unpack as the even elements of eight and then the odd ones, so the
// input is put in that order too. MXFP4's codes become whole numbers by a factor of 4.
const float INTEGER_UNIT = WEIGHT == E2M1 ? 0.25 : 1.0;

uvec4 input_integers(Fetched fetched) {
  const uvec4 words = fetched.piece.quads[0];
  if (WEIGHT == INT8) return words;
  const uvec4 paired = (words & 0xff0000ffu) | ((words >> 8) & 0xff00u) | ((words << 8) & 0xff0000u);
  const uvec2 low = paired.xz, high = paired.yw;
  return uvec4((low & 0xffffu) | (high << 16), (low >> 16) | (high & 0xffff0000u)).xzyw;
}

// A piece of 4-bit codes, one in the low half of each byte.
uvec4 nibbles_of(uvec4 words) { return uvec4(words.x, words.x >> 4, words.y, words.y >> 4); }

// By how much each E2M1 code's magnitude bits exceed 4, if they do.
uvec4 above_four(uvec4 nibbles) { return nibbles & (((nibbles >> 2) & 0x01010101u) * 3); }

uvec4 weight_integers(Fetched fetched, bool halves) {
  const uvec4 words = fetched.piece.quads[0], nibbles = nibbles_of(words);
  if (WEIGHT == INT8) return words;
  if (WEIGHT == INT4) return ((nibbles & 0x0f0f0f0fu) + 0x78787878u) ^ 0x80808080u;
  // Twice the magnitudes are 0, 1, 2, 3, 4, 6, 8, 12: the code, plus 0, 1, 2, 5 from code 4 on.
  const uvec4 excess = above_four(nibbles);
  const uvec4 twice = (nibbles & 0x07070707u) + excess + (excess & (excess << 1) & 0x02020202u);
  const uvec4 magnitudes = twice * (halves ? 1u : 2u);
  const uvec4 negative = (nibbles >> 3) & 0x01010101u;
  return ((magnitudes ^ (negative * 0x7fu)) + negative) ^ (negative << 7);
}

vec4 load_floats(uint element, Address address, uvec4 indices) {
  vec4 values;
  [[unroll]] for (uint i = 0; i < 4; ++i) values[i] = load_float(element, address, indices[i]);
  return values;
}

uint outputs_from(uint column, uint step) { return CEIL_DIV(call.n - column, step); }

// The epilogue for up to four outputs of a row, `step` columns apart.
void finish(uint row, uint column, uint step, vec4 sums) {
  const uvec4 columns = column + step * min(uvec4(0, 1, 2, 3), outputs_from(column, step) - 1);
  const uvec4 weight_rows = first_weight + columns;
  if (WEIGHT_SCALING == PER_ROW && call.k != 0)
    sums *= load_floats(F32, call.weight_scales, weight_rows >> byte_of(call.weight_block, 0));
  if (TENSOR_SCALE && call.k != 0)
    sums *= load_floats(F32, call.weight_extra, weight_rows >> byte_of(call.weight_block, 2));
  if (INPUT_SCALING == PER_ROW && call.k != 0)
    sums *= load_float(F32, call.input_scales, row / input_uses >> byte_of(call.input_block, 0));
  if (!is_null(call.bias)) sums += load_floats(byte_of(call.choices, 1), call.bias, weight_rows);
  vec4 results = activate(byte_of(call.choices, 2), sums);
  const uint element = byte_of(call.choices, 0);
  if (!is_null(call.residual))
    results += load_floats(element, advance(call.residual, row, call.residual_pitch), columns);
  store_floats(element, advance(call.out_data, row, call.out_pitch), column, step, outputs_from(column, step),
               results);
}

Address partial_row(uint split, uint row) {
  return advance(call.partials, split * call.m + row, 16 * CEIL_DIV(call.n, 4));
}

// Takes one split's sums for four elements that may lie outside the output.
void deliver(uint split, uint row, uint column, uint step, vec4 sums) {
  if (row >= call.m || column >= call.n) return;
  if (is_null(call.partials)) {
    finish(row, column, step, sums);
  } else {
    store_floats(F32, partial_row(split, row), column, step, outputs_from(column, step), sums);
  }
}
