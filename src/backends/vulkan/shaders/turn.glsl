// One piece of a turned row, in the order of core/turn.hpp. A thread reads the whole run that its piece lies
// in, from the cache, and so needs no other thread.
#include "pieces.glsl"

// Pairs that lie `distance` apart in the piece, which is 4 or 8.
void turn_quads(inout vec4 quads[4], uint distance) {
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    if ((i & distance / 4) != 0) continue;
    precise vec4 sum = quads[i] + quads[i | distance / 4], difference = quads[i] - quads[i | distance / 4];
    quads[i] = sum;
    quads[i | distance / 4] = difference;
  }
}

// As f32. `factor` is `turn_factor`.
Piece load_turned(uint element, uint access, Address row, uint column, uint columns, uint hadamard,
                  float factor) {
  const uint pieces = hadamard / PIECE, own = column % hadamard / PIECE;
  // Pieces come in bit-reversed order, so that the farthest pairs meet first. Each level keeps a sum that
  // waits for its partner.
  vec4 waiting[4][4], quads[4];
  [[dont_unroll]] for (uint count = 0; count < pieces; ++count) {
    const uint next = bitfieldReverse(count) >> (32 - findMSB(pieces));
    const Piece piece = load_piece(element, access, row, column + (next - own) * PIECE, columns, PIECE);
    [[unroll]] for (uint i = 0; i < 4; ++i) quads[i] = decode(element, piece, i);
    bool rising = true;
    [[unroll]] for (uint level = 0; level < 4; ++level) {
      const bool partnered = (count >> level & 1) != 0, subtracts = (own & pieces >> level + 1) != 0;
      [[unroll]] for (uint i = 0; i < 4; ++i) {
        if (rising && partnered) {
          precise vec4 joined = waiting[level][i] + (subtracts ? -quads[i] : quads[i]);
          quads[i] = joined;
        } else if (rising) {
          waiting[level][i] = quads[i];
        }
      }
      rising = rising && partnered;
    }
  }
  turn_quads(quads, 8);
  turn_quads(quads, 4);
  Piece turned;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    precise vec4 far = vec4(quads[i].xy + quads[i].zw, quads[i].xy - quads[i].zw);
    precise vec4 near = vec4(far.xz + far.yw, far.xz - far.yw).xzyw * factor;
    turned.quads[i] = floatBitsToUint(near);
  }
  return turned;
}
