// A piece is 16 neighbouring elements of a row, as stored: the unit in which every kernel reads.
#include "elements.glsl"

const uint PIECE = 16;

// As `Access` in kernels/shader.hpp: rows start anywhere, on a vector, also end on a piece, or on a tile.
const uint UNALIGNED = 0, ALIGNED = 1, WHOLE = 2, WHOLE_TILES = 3;

struct Piece {
  uvec4 quads[4];  // those that the element type does not fill cost nothing
};

const Piece NO_PIECE = Piece(uvec4[4](uvec4(0), uvec4(0), uvec4(0), uvec4(0)));

// Selected and not indexed: a compiler that unrolls the caller's loop late would keep the piece in memory.
uvec4 quad_of(Piece piece, uint index) {
  if (index < 2) return index == 0 ? piece.quads[0] : piece.quads[1];
  return index == 2 ? piece.quads[2] : piece.quads[3];
}

uint word_of(Piece piece, uint index) { return quad_of(piece, index / 4)[index % 4]; }

// `count` aligned elements: 8 or PIECE.
Piece read_piece(uint element, Address start, uint count) {
  const uint bits = count * BITS(element);
  Piece piece = NO_PIECE;
  if (bits == 64) piece.quads[0].xy = Pairs(start).at[0];
  if (bits >= 128) piece.quads[0] = Quads(start).at[0];
  if (bits >= 256) piece.quads[1] = Quads(start).at[1];
  if (bits == 512) piece.quads[2] = Quads(start).at[2];
  if (bits == 512) piece.quads[3] = Quads(start).at[3];
  return piece;
}

// `first` is a multiple of `count`. Elements from `columns` on come back as zero bits.
Piece load_piece(uint element, uint access, Address row, uint first, uint columns, uint count) {
  const uint bits = BITS(element);
  Piece piece = NO_PIECE;
  if (access >= WHOLE ? first < columns : access == ALIGNED && first + count <= columns) {
    piece = read_piece(element, advance(row, first / count, count * bits / 8), count);
  } else if (access < WHOLE && first < columns) {
    const uint unit = max(bits, 8), per_unit = unit / bits;
    [[unroll]] for (uint i = 0; i < count / per_unit; ++i) {
      const uint column = first + i * per_unit;
      // Reading the last element again costs less than a branch around each load.
      uint value = load_bits(unit, row, min(column, columns - 1) / per_unit);
      if (bits == 4 && column + 1 == columns) value &= 0xfu;
      piece.quads[i * unit / 128][i * unit / 32 % 4] |= (column < columns ? value : 0) << (i * unit % 32);
    }
  }
  return piece;
}

// An unsigned field in the low half of `word`, less `bias`. It is placed in the mantissa of a power
// of two, which is then subtracted: no conversion is needed.
float field(uint word, uint shift, uint bits, float bias) {
  const uint power = (150 - shift) << 23;
  // A zero that compilers cannot see keeps the power in a register, so masking takes one instruction.
  const uint placed = (word & (((1u << bits) - 1) << shift)) | (power + gl_WorkGroupID.y);
  precise float value = uintBitsToFloat(placed) - (uintBitsToFloat(power) + bias);
  return value;
}

// The top byte or nibble of each half of `word`, moved into an f16 without changing the bias.
uint e4m3_halves(uint word) {
  const uint magnitude = (word >> 1) & 0x3f803f80u;
  const uint nan = (magnitude + 0x00800080u) & 0x40004000u;
  return (word & 0x80008000u) | magnitude | nan;
}

vec2 e4m3_pair(uint word) { return unpack_halves(e4m3_halves(word)); }
vec2 e2m1_pair(uint word) { return unpack_halves((word & 0x80008000u) | ((word >> 3) & 0x0e000e00u)); }

// What `decode`'s results must be multiplied by.
float unit_of(uint element) { return element == E4M3 ? 256.0 : element == E2M1 ? 16384.0 : 1.0; }

// Elements 4 * index to 4 * index + 3.
vec4 decode(uint element, Piece piece, uint index) {
  if (element == F32) return uintBitsToFloat(quad_of(piece, index));
  if (BITS(element) == 16) {
    const uint low = word_of(piece, 2 * index), high = word_of(piece, 2 * index + 1);
    if (element == F16) return vec4(unpack_halves(low), unpack_halves(high));
    return uintBitsToFloat(uvec4(low << 16, low & 0xffff0000u, high << 16, high & 0xffff0000u));
  }
  if (element == E4M3) {
    const uint word = word_of(piece, index);
    return vec4(e4m3_pair(word << 8), e4m3_pair(word)).xzyw;
  }
  if (element == INT8) {
    const uint low = word_of(piece, index) ^ 0x80808080u, high = low >> 16;
    return vec4(field(low, 0, 8, 128), field(low, 8, 8, 128), field(high, 0, 8, 128), field(high, 8, 8, 128));
  }
  const uint word = word_of(piece, index / 2), side = index % 2;
  if (element == E2M1) {
    return vec4(e2m1_pair(word << 12)[side], e2m1_pair(word << 8)[side], e2m1_pair(word << 4)[side],
                e2m1_pair(word)[side]);
  }
  const uint four = word >> (16 * side);
  return vec4(field(four, 0, 4, 8), field(four, 4, 4, 8), field(four, 8, 4, 8), field(four, 12, 4, 8));
}

// Two values that f16 or bf16 holds exactly.
uint pack_exact(uint element, vec2 pair) {
  if (element == F16) return packHalf2x16(pair);
  return floatBitsToUint(pair.x) >> 16 | (floatBitsToUint(pair.y) & 0xffff0000u);
}

// Two finite values, rounded as the device likes.
uint pack_rounded(uint element, vec2 pair) {
  return pack_exact(element, element == F16 ? pair : uintBitsToFloat(floatBitsToUint(pair) + 0x8000u));
}
