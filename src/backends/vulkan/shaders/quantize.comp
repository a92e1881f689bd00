#version 460
// Quantization, bit for bit as core/codec.hpp defines it. A team of threads finds a block's largest
// magnitude, then encodes the block, a piece per thread at a time. A scale for the whole tensor takes
// two passes over bands of rows: the first stores each band's maximum, and the second joins them.
// Magnitudes are compared and divided as integers, since devices flush subnormals and divide roughly.
#include "turn.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint INPUT = F32;
layout(constant_id = 2) const uint ACCESS = 0;  // of the input and of the codes
layout(constant_id = 3) const uint CODE = INT8;
layout(constant_id = 4) const uint HADAMARD = 0;
const uint THREADS = gl_WorkGroupSize.x;

const uint BLOCKS = 0, MEASURE_BANDS = 1, ENCODE_BANDS = 2;
const uint FLOOR = 0, EVEN = 1, CEIL = 2, F32_SCALE = 3;

layout(push_constant) uniform Parameters {
  uint first_group, pass, rows, columns;
  Address input_data, codes, scales, given_scales, band_maxima;
  Pitch input_pitch, codes_pitch;
  uint block_rows, block_columns, blocks_down, blocks_across;
  uint team;  // a power of two
  uint rule, amax_limit;
  float turn_factor;
}
call;

const float LARGEST = CODE == E4M3 ? 448.0 : CODE == E2M1 ? 6.0 : CODE == INT8 ? 127.0 : 7.0;

shared uint maxima[THREADS];

// A nonzero magnitude's 24-bit mantissa, and its exponent.
ivec2 normalize_bits(uint magnitude) {
  if (magnitude >= 0x800000u) return ivec2((magnitude & 0x7fffffu) | 0x800000u, magnitude >> 23);
  const int shift = 23 - findMSB(magnitude);
  return ivec2(magnitude << shift, 1 - shift);
}

// The correctly rounded quotient of two magnitudes, the first finite; a subnormal one becomes 0.
uint divide(uint dividend, uint divisor) {
  if (dividend == 0 || divisor >= INFINITY_BITS) return 0;
  if (divisor == 0) return INFINITY_BITS;
  ivec2 a = normalize_bits(dividend);
  const ivec2 b = normalize_bits(divisor);
  if (a.x < b.x) a = ivec2(a.x << 1, a.y - 1);
  // 25 bits, from an estimate whose remainder is small enough to survive wrapping around.
  const float reciprocal = 1 / float(b.x);
  int quotient = int(float(a.x) * reciprocal * 16777216.0);
  int remainder = int((uint(a.x) << 24) - uint(quotient) * uint(b.x));
  const int correction = int(floor(float(remainder) * reciprocal));
  remainder -= correction * b.x;
  quotient += correction + (remainder < 0 ? -1 : remainder >= b.x ? 1 : 0);
  const int exponent = a.y - b.y + 127;
  if (exponent <= 0) return 0;
  return exponent >= 255 ? INFINITY_BITS : uint(((exponent - 1) << 23) + ((quotient + 1) >> 1));
}

uint measured_scale(uint amax) {
  const uint limited = min(amax, call.amax_limit), largest = floatBitsToUint(LARGEST);
  if (call.rule == F32_SCALE) return max(divide(limited, largest), 0x800000u);
  const uint half_step = CODE == E2M1 ? 1u << 21 : 1u << 19;
  const uint carry = call.rule == EVEN   ? half_step
                     : call.rule == CEIL ? 0x7fffffu - (largest & 0x7fffffu)
                                         : 0;
  return uint(max(int((limited + carry) >> 23) - int(largest >> 23) + 127, 0));
}

// Both are f32 bits.
uint encode(uint value, uint scale) {
  const bool nan = (scale & MAGNITUDE) > INFINITY_BITS || ((value | scale) & MAGNITUDE) == 0;
  const uint magnitude = nan ? 0 : divide(value & MAGNITUDE, scale & MAGNITUDE);
  const uint negative = nan ? 0 : (value ^ scale) >> 31;
  if (CODE == E4M3) return negative << 7 | encode_small_float(magnitude, 3, 7, 0x7e);
  if (CODE == E2M1) return negative << 3 | encode_small_float(magnitude, 1, 1, 7);
  // The integers below 128 are this float's subnormals. roundEven misrounds ties on some drivers.
  const int whole = int(encode_small_float(magnitude, 7, -6, uint(LARGEST)));
  const int code = negative != 0 ? -whole : whole;
  return uint(CODE == INT4 ? code + 8 : code & 0xff);
}

Piece load_input(uint row, uint column) {
  const Address start = advance(call.input_data, row, call.input_pitch);
  if (HADAMARD == 0) return load_piece(INPUT, ACCESS, start, column, call.columns, PIECE);
  return load_turned(INPUT, ACCESS, start, column, call.columns, HADAMARD, call.turn_factor);
}

// Element `index` as f32 bits, which do not pass through a float unless they must.
uint bits_at(Piece piece, uint index) {
  if (INPUT == F32 || HADAMARD != 0) return word_of(piece, index);
  const uint bits = word_of(piece, index / 2) >> (index % 2 * 16);
  return INPUT == BF16 ? bits << 16 : floatBitsToUint(unpack_halves(bits).x);
}

void encode_piece(uint row, uint column, uint scale) {
  const uint bits = BITS(CODE), count = call.columns - column;
  const Piece piece = load_input(row, column);
  uvec4 words = uvec4(0);
  [[unroll]] for (uint i = 0; i < PIECE; ++i) {
    const uint code = encode(bits_at(piece, i), ACCESS == WHOLE || i < count ? scale : NAN_BITS);
    words[i * bits / 32] |= code << (i * bits % 32);
  }
  const Address start = advance(advance(call.codes, row, call.codes_pitch), column / PIECE, 2 * bits);
  if (ACCESS == UNALIGNED || (ACCESS == ALIGNED && count < PIECE)) {
    for (uint i = 0; i < CEIL_DIV(min(count, PIECE) * bits, 8); ++i)
      store_bits(8, start, i, words[i / 4] >> (i % 4 * 8) & 0xffu);
  } else if (bits == 8) {
    Quads(start).at[0] = words;
  } else {
    Pairs(start).at[0] = words.xy;
  }
}

uint team_maximum(uint mine) {
  const uint thread = gl_LocalInvocationIndex;
  for (uint distance = 1; distance < call.team; distance *= 2) {
    maxima[thread] = mine;
    barrier();
    mine = max(mine, maxima[thread ^ distance]);
    barrier();
  }
  return mine;
}

void main() {
  const uint block =
      (call.first_group + gl_WorkGroupID.x) * (THREADS / call.team) + gl_LocalInvocationIndex / call.team;
  const uint member = gl_LocalInvocationIndex % call.team;
  const bool exists = block < call.blocks_down * call.blocks_across;
  const uint top = block / call.blocks_across * call.block_rows,
             left = block % call.blocks_across * call.block_columns;
  const uint across = CEIL_DIV(min(call.block_columns, call.columns - left), PIECE);
  const uint pieces = exists ? min(call.block_rows, call.rows - top) * across : 0;

  uint amax = 0;
  if (call.pass == ENCODE_BANDS) {
    for (uint band = member; band < call.blocks_down; band += call.team)
      amax = max(amax, Words(call.band_maxima).at[band]);
  } else {
    for (uint at = member; at < pieces; at += call.team) {
      const Piece piece = load_input(top + at / across, left + at % across * PIECE);
      [[unroll]] for (uint i = 0; i < PIECE; ++i) amax = max(amax, bits_at(piece, i) & MAGNITUDE);
    }
  }
  amax = team_maximum(amax);

  const bool f32_scale = call.rule == F32_SCALE;
  const uint scale_bits = f32_scale ? 32 : 8, scale_index = call.pass == BLOCKS ? block : 0;
  uint stored = f32_scale ? NAN_BITS : 255;
  if (exists && amax < INFINITY_BITS) {
    stored = is_null(call.given_scales)
                 ? measured_scale(amax)
                 : load_bits(scale_bits, advance(call.given_scales, scale_index, scale_bits / 8), 0);
  }
  if (!exists) return;
  if (call.pass == MEASURE_BANDS) {
    if (member == 0) Words(call.band_maxima).at[block] = amax;
    return;
  }
  if (member == 0 && block == scale_index)
    store_bits(scale_bits, advance(call.scales, block, scale_bits / 8), 0, stored);
  const uint scale = f32_scale ? stored : stored == 255 ? NAN_BITS : max(stored << 23, 1u << 22);
  for (uint at = member; at < pieces; at += call.team)
    encode_piece(top + at / across, left + at % across * PIECE, scale);
}
