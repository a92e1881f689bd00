// Float products from weights that are staged as bytes.
//
// Pairs of bytes are loaded as if they were a matrix of 16-bit floats. Each element then gives two: its
// low byte goes to one matrix and its high byte to another, in the same place, whichever that is. So a
// staged input row holds first the elements that meet low bytes, then those that meet high ones.

// E4M3 codes cannot be halved within a byte, so a negative scale stands for half its magnitude.
const bool SIGNED_SCALES = WEIGHT == E4M3 && WEIGHT_SCALE == E8M0_SCALE;

// An integer is staged with this added, and INT4's high nibble holds anything. E2M1 becomes the top byte of an
// f16, with its bias unchanged.
const uint BYTE_BIAS = WEIGHT == INT8 ? 128 : 8;

float stage_weight(Fetched fetched, bool halves, uint row, uint piece) {
  const uvec4 words = fetched.piece.quads[0], nibbles = nibbles_of(words);
  uvec4 bytes = WEIGHT == INT8 ? words ^ 0x80808080u : WEIGHT == INT4 ? nibbles : words;
  if (WEIGHT == E2M1) {
    const uvec4 raised = uvec4(words.x << 4, words.x, words.y << 4, words.y);
    const uvec4 doubled = uvec4(words.x << 1, words.x >> 3, words.y << 1, words.y >> 3);
    const uvec4 magnitudes = halves ? (nibbles & 0x07070707u) + above_four(nibbles) : doubled & 0x0e0e0e0eu;
    bytes = (raised & 0x80808080u) | magnitudes;
  }
  tile[row + piece] = bytes;
  const float scale = weight_scale(fetched);
  return SIGNED_SCALES && halves ? -scale : scale;
}

// The low halves of two words, and their high halves.
uvec2 zip(uint first, uint second) {
  const u16vec2 left = unpack16(first), right = unpack16(second);
  return uvec2(pack32(u16vec2(left.x, right.x)), pack32(u16vec2(left.y, right.y)));
}

// Of eight elements, those that meet low bytes and then those that meet high ones.
uvec4 part(uvec4 eight) {
  if (BITS(WEIGHT) == 4) return uvec4(zip(eight.x, eight.z), zip(eight.y, eight.w));
  return uvec4(zip(eight.x, eight.y), zip(eight.z, eight.w)).xzyw;
}

void stage_parted(uint at, uvec4 first, uvec4 second) {
  tile[at] = uvec4(part(first).xy, part(second).xy);
  tile[at + PIECES_PER_ROW] = uvec4(part(first).zw, part(second).zw);
}

// Where the input that meets a tile's `index`-th matrix of weights lies in its row.
uint input_quad(uint index) { return index % 2 * PIECES_PER_ROW + index / 2 * QUADS_PER_MATRIX_K; }

uvec4 eight_inputs(Fetched fetched, uint index) {
  if (INPUT == STAGED) return fetched.piece.quads[index];
  const float unit = code_unit(INPUT, halves_codes(INPUT_SCALE, fetched));
  const vec4 low = decode(INPUT, fetched.piece, 2 * index) * unit;
  const vec4 high = decode(INPUT, fetched.piece, 2 * index + 1) * unit;
  return uvec4(pack_exact(STAGED, low.xy), pack_exact(STAGED, low.zw), pack_exact(STAGED, high.xy),
               pack_exact(STAGED, high.zw));
}

// What cutting four f32 values down to bf16 loses, itself as bf16.
uvec2 second_term(uvec4 bits) {
  const bvec4 finite = lessThan(bits & MAGNITUDE, uvec4(INFINITY_BITS));
  precise vec4 rest = mix(vec4(0), uintBitsToFloat(bits) - uintBitsToFloat(bits & 0xffff0000u), finite);
  return uvec2(pack_rounded(BF16, rest.xy), pack_rounded(BF16, rest.zw));
}

void stage_input(Fetched fetched, uint row, uint piece) {
  stage_parted(row + piece, eight_inputs(fetched, 0), eight_inputs(fetched, 1));
  if (TERMS == 1) return;
  const uvec4 quads[4] = fetched.piece.quads;
  stage_parted(row + piece + TILE_M * INPUT_PITCH, uvec4(second_term(quads[0]), second_term(quads[1])),
               uvec4(second_term(quads[2]), second_term(quads[3])));
}

#ifdef OPERAND_F16
#define Operands f16vec2
uint bits_of(Operands pair) { return packFloat2x16(pair); }

// The codes in the low bytes (`side` 0) or the high bytes of a word's halves.
Operands widen(uint word, uint side) {
  if (WEIGHT == E4M3 || WEIGHT == E2M1) {
    const uint top = side == 0 ? word << 8 : word;
    return unpackFloat2x16(WEIGHT == E4M3 ? e4m3_halves(top) : top & 0xff00ff00u) * Operand(unit_of(WEIGHT));
  }
  // As in `field`.
  const uint mask = WEIGHT == INT4 ? 0x000f000fu : 0x00ff00ffu;
  const uint placed = ((word >> 8 * side) & mask) | (0x64006400u + gl_WorkGroupID.y);
  precise Operands codes = unpackFloat2x16(placed) - Operand(1024 + BYTE_BIAS);
  return codes;
}
#else
#define Operands bf16vec2
uint bits_of(Operands pair) { return packUint2x16(bfloat16BitsToUintEXT(pair)); }

Operands widen(uint word, uint side) {
  const uint top = side == 0 ? word << 8 : word;
  vec2 codes = vec2(field(word, 8 * side, BITS(WEIGHT), BYTE_BIAS),
                    field(word >> 16, 8 * side, BITS(WEIGHT), BYTE_BIAS));
  if (WEIGHT == E4M3) codes = e4m3_pair(top) * unit_of(E4M3);
  if (WEIGHT == E2M1) codes = unpack_halves(top & 0xff00ff00u) * unit_of(E2M1);
  return uintBitsToBFloat16EXT(unpackUint2x16(pack_exact(BF16, codes)));
}
#endif

void load_weights(out Right weights[DEPTH], uint at) {
  [[unroll]] for (uint d = 0; d < DEPTH; d += 2) {
    Right bytes;
    coopMatLoad(bytes, tile, at + d / 2 * QUADS_PER_MATRIX_K, WEIGHT_PITCH, BY_COLUMNS);
    [[unroll]] for (uint side = 0; side < 2; ++side) {
      Right codes;
      [[unroll]] for (int e = 0; e < bytes.length(); e += 2) {
        const Operands pair = widen(bits_of(Operands(bytes[e], bytes[e + 1])), side);
        codes[e] = pair.x;
        codes[e + 1] = pair.y;
      }
      weights[d + side] = codes;
    }
  }
}
