// Element types and single values. Encoders use integers: Vulkan leaves the rounding of its own open.
#include "memory.glsl"

// As `Element` in kernels/shader.hpp.
const uint F32 = 0, F16 = 1, BF16 = 2, E4M3 = 3, E2M1 = 4, INT8 = 5, INT4 = 6, BOOLEAN = 7;

#define BITS(element) \
  ((element) == F32 ? 32u : (element) <= BF16 ? 16u : (element) == E2M1 || (element) == INT4 ? 4u : 8u)

const uint MAGNITUDE = 0x7fffffffu, INFINITY_BITS = 0x7f800000u, NAN_BITS = 0x7fc00000u;
const uint MINUS_INFINITY_BITS = 0xff800000u;
const uint NO_EXPERT = 0xffffffffu;  // in place of an expert's number
#define MINUS_INFINITY uintBitsToFloat(MINUS_INFINITY_BITS)

bool is_minus_infinity(float value) { return floatBitsToUint(value) == MINUS_INFINITY_BITS; }

// Whether the device keeps f16 subnormals. The runtime sets it for every shader.
layout(constant_id = 31) const bool HALF_SUBNORMALS = true;

// Two f16 values, exactly.
vec2 unpack_halves(uint word) {
  if (HALF_SUBNORMALS) return unpackHalf2x16(word);
  const uvec2 halves = uvec2(word & 0xffffu, word >> 16);
  const uvec2 small = floatBitsToUint(vec2(halves & 0x3ffu) * (1.0 / (1 << 24))) | (halves >> 15) << 31;
  return mix(unpackHalf2x16(word), uintBitsToFloat(small), equal(halves & 0x7c00u, uvec2(0)));
}

// Rounds the bits of an f32 magnitude to a small float's, to nearest even and at most `largest`.
uint encode_small_float(uint magnitude, uint mantissa_bits, int bias, uint largest) {
  const uint exponent = magnitude >> 23, least_normal = 128 - bias;
  const bool normal = exponent >= least_normal;
  const uint bits = normal ? magnitude - ((least_normal - 1) << 23) : (magnitude & 0x7fffffu) | 0x800000u;
  const uint shift = min(23 - mantissa_bits + (normal ? 0 : least_normal - exponent), 31);
  return min((bits + (1u << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift, largest);
}

uint encode_float(uint element, float value) {
  const uint bits = floatBitsToUint(value);
  if (element == F32) return bits;
  if ((bits & MAGNITUDE) > INFINITY_BITS) return 0x7fffu;
  if (element == BF16) return (bits + 0x7fffu + ((bits >> 16) & 1)) >> 16;
  return (bits >> 31) << 15 | encode_small_float(bits & MAGNITUDE, 10, 15, 0x7c00u);
}

float load_float(uint element, Address address, uint index) {
  if (element == F32) return uintBitsToFloat(load_bits(32, address, index));
  const uint bits = load_bits(16, address, index);
  return element == F16 ? unpack_halves(bits).x : uintBitsToFloat(bits << 16);
}

// As `ScaleType` in core/codec.hpp.
const uint F32_SCALE = 0, E8M0_SCALE = 1, E4M3_SCALE = 2, BF16_SCALE = 3, F16_SCALE = 4;

#define SCALE_BYTES(type) ((type) == F32_SCALE ? 4u : (type) >= BF16_SCALE ? 2u : 1u)

// The f32 bits of a stored scale or offset.
uint scale_bits(uint type, uint stored) {
  if (type == F32_SCALE) return stored;
  if (type == BF16_SCALE) return stored << 16;
  if (type == F16_SCALE) return floatBitsToUint(unpack_halves(stored).x);
  if (type == E8M0_SCALE) return stored == 255 ? NAN_BITS : max(stored << 23, 1u << 22);
  const uint magnitude = stored & 0x7fu;
  if (magnitude == 0x7fu) return NAN_BITS;
  return floatBitsToUint(unpack_halves((stored & 0x80u) << 8 | magnitude << 7).x * 256);
}

void store_float(uint element, Address address, uint index, float value) {
  store_bits(element == F32 ? 32 : 16, address, index, encode_float(element, value));
}

// Stores the first `count` values, `step` elements apart: as one vector, where that is possible.
void store_floats(uint element, Address row, uint first, uint step, uint count, vec4 values) {
  const uint bytes = element == F32 ? 4 : 2;
  const Address start = advance(row, first, bytes);
  uvec4 bits;
  [[unroll]] for (uint i = 0; i < 4; ++i) bits[i] = encode_float(element, values[i]);
  if (step != 1 || count < 4 || !is_aligned(start, 4 * bytes)) {
    [[dont_unroll]] for (uint i = 0; i < min(count, 4); ++i, bits = bits.yzwx)
      store_bits(8 * bytes, start, i * step, bits.x);
  } else if (element == F32) {
    Quads(start).at[0] = bits;
  } else {
    Pairs(start).at[0] = bits.xz | bits.yw << 16;
  }
}
