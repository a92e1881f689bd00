#version 460
// Quantization, bit for bit as core/codec.hpp and core/grid.hpp define it. A team of threads finds a block's largest
// magnitude, then encodes the block, a piece per thread at a time. A scale for the whole tensor takes
// two passes over bands of rows: the first stores each band's maximum, and the second joins them.
// NVFP4 measures its bands so too, and then takes its blocks.
// Magnitudes are compared and divided as integers, since devices flush subnormals and divide roughly.
#include "turn.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint INPUT = F32;
layout(constant_id = 2) const uint ACCESS = 0;  // of the input and of the codes
layout(constant_id = 3) const uint CODE = INT8;
layout(constant_id = 4) const uint HADAMARD = 0;
layout(constant_id = 5) const uint SCALE = F32_SCALE;
layout(constant_id = 6) const bool OFFSETS = false;
const bool TENSOR_SCALE = SCALE == E4M3_SCALE;
const uint THREADS = gl_WorkGroupSize.x;

const uint BLOCKS = 0, MEASURE_BANDS = 1, ENCODE_BANDS = 2;
const uint FLOOR = 0, EVEN = 1, CEIL = 2;
const uint LEAST_SCALE = 0x800000u, LEAST_TENSOR_SCALE = 10 << 23, SIGN = 0x80000000u;

layout(push_constant) uniform Parameters {
  uint first_group, pass, rows, columns;
  Address input_data, codes, scales, given_scales, band_maxima;
  Address extra;  // the offsets or the tensor scale
  Pitch input_pitch, codes_pitch;
  uint block_rows, block_columns, blocks_down, blocks_across;
  uint team;  // a power of two
  uint bands;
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

// The bits of an f32, rounded `up` or else down to a scale of 32 or 16 bits.
uint round_directed(uint bits, bool up) {
  if (SCALE == F32_SCALE) return bits;
  const uint nearest = encode_float(SCALE == BF16_SCALE ? BF16 : F16, uintBitsToFloat(bits));
  const uint found = scale_bits(SCALE, nearest) & MAGNITUDE, wanted = bits & MAGNITUDE;
  if (up == (bits < SIGN)) return found < wanted ? nearest + 1 : nearest;
  return found > wanted ? nearest - 1 : nearest;
}

// As it is stored.
uint measured_scale(uint amax, uint tensor_scale) {
  const uint limited = min(amax, call.amax_limit), largest = floatBitsToUint(LARGEST);
  const uint exact = max(divide(limited, largest), LEAST_SCALE);
  if (TENSOR_SCALE) return max(encode_small_float(divide(exact, tensor_scale), 3, 7, 0x7e), 1);
  if (SCALE != E8M0_SCALE) return round_directed(exact, true);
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
  if (OFFSETS) return negative != 0 ? 0 : encode_small_float(magnitude, 7, -6, 15);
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

uint less_offset(uint value, uint offset) {
  precise float difference = uintBitsToFloat(value) - uintBitsToFloat(offset);
  return floatBitsToUint(difference);
}

void encode_piece(uint row, uint column, uint scale, uint offset) {
  const uint bits = BITS(CODE), count = call.columns - column;
  const Piece piece = load_input(row, column);
  uvec4 words = uvec4(0);
  [[unroll]] for (uint i = 0; i < PIECE; ++i) {
    const uint value = OFFSETS ? less_offset(bits_at(piece, i), offset) : bits_at(piece, i);
    const uint code = encode(value, ACCESS == WHOLE || i < count ? scale : NAN_BITS);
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

uint team_maximum(uint mine, uint team) {
  const uint thread = gl_LocalInvocationIndex;
  for (uint distance = 1; distance < team; distance *= 2) {
    maxima[thread] = mine;
    barrier();
    mine = max(mine, maxima[thread ^ distance]);
    barrier();
  }
  return mine;
}

// Orders values as `Bounds` does, but unsigned, with zero at SIGN.
uint rank_of(uint bits) { return bits >= SIGN ? SIGN - (bits & MAGNITUDE) : SIGN + bits; }
uint limited_value(uint rank) {
  return rank < SIGN ? SIGN | min(SIGN - rank, call.amax_limit) : min(rank - SIGN, call.amax_limit);
}

// By the whole workgroup.
uint joined_bands() {
  uint amax = 0;
  for (uint band = gl_LocalInvocationIndex; band < call.bands; band += THREADS)
    amax = max(amax, Words(call.band_maxima).at[band]);
  return team_maximum(amax, THREADS);
}

void store_scale(Address array, uint index, uint stored) {
  store_bits(8 * SCALE_BYTES(SCALE), advance(array, index, SCALE_BYTES(SCALE)), 0, stored);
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

  uint amax = 0, lowest = ~0u, highest = 0, tensor_scale = 0;
  if (call.pass == ENCODE_BANDS) {
    amax = joined_bands();
  } else {
    const bool finite_only = TENSOR_SCALE && call.pass == MEASURE_BANDS;
    for (uint at = member; at < pieces; at += call.team) {
      const uint column = left + at % across * PIECE;
      const Piece piece = load_input(top + at / across, column);
      [[unroll]] for (uint i = 0; i < PIECE; ++i) {
        const uint bits = bits_at(piece, i), magnitude = bits & MAGNITUDE;
        amax = max(amax, finite_only && magnitude >= INFINITY_BITS ? 0 : magnitude);
        if (!OFFSETS || column + i >= call.columns) continue;
        lowest = min(lowest, rank_of(bits));
        highest = max(highest, rank_of(bits));
      }
    }
    amax = team_maximum(amax, call.team);
  }
  if (call.pass == MEASURE_BANDS) {
    if (exists && member == 0) Words(call.band_maxima).at[block] = amax;
    return;
  }
  if (OFFSETS) {
    lowest = ~team_maximum(~lowest, call.team);
    highest = team_maximum(highest, call.team);
  }
  if (TENSOR_SCALE) {
    const uint limited = min(joined_bands(), call.amax_limit);
    tensor_scale = max(divide(limited, floatBitsToUint(6.0 * 448.0)), LEAST_TENSOR_SCALE);
    if (block == 0 && member == 0) Words(call.extra).at[0] = tensor_scale;
  }
  if (!exists || (call.pass == BLOCKS && call.rows == 0)) return;

  const uint scale_index = call.pass == BLOCKS ? block : 0;
  uint stored = SCALE == F32_SCALE    ? NAN_BITS
                : SCALE == BF16_SCALE ? 0x7fc0u
                : SCALE == F16_SCALE  ? 0x7e00u
                : TENSOR_SCALE        ? 0x7fu
                                      : 255;
  uint stored_offset = 0;
  if (amax < INFINITY_BITS) {
    if (OFFSETS) {
      stored_offset = round_directed(limited_value(lowest), false);
      const uint reach = less_offset(limited_value(highest), scale_bits(SCALE, stored_offset)) & MAGNITUDE;
      const uint exact = reach >= INFINITY_BITS ? reach : divide(reach, floatBitsToUint(15.0));
      stored = round_directed(max(exact, LEAST_SCALE), true);
    } else if (is_null(call.given_scales)) {
      stored = measured_scale(amax, tensor_scale);
    } else {
      stored = load_bits(8 * SCALE_BYTES(SCALE), advance(call.given_scales, scale_index, SCALE_BYTES(SCALE)), 0);
    }
  }
  if (member == 0 && block == scale_index) store_scale(call.scales, block, stored);
  if (OFFSETS && member == 0) store_scale(call.extra, block, stored_offset);
  uint scale = scale_bits(SCALE, stored);
  if (TENSOR_SCALE) {
    precise float joined = uintBitsToFloat(scale) * uintBitsToFloat(tensor_scale);
    scale = floatBitsToUint(joined);
  }
  for (uint at = member; at < pieces; at += call.team)
    encode_piece(top + at / across, left + at % across * PIECE, scale, scale_bits(SCALE, stored_offset));
}
