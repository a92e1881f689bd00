// A tensor [batch, heads, tokens, ...], as `Heads` in kernels/heads.hpp.
#include "pieces.glsl"

struct Heads {
  Address data;
  Pitch batch_pitch, head_pitch, token_pitch;
};

Address row_of(Heads tensor, uint batch, uint head, uint token) {
  return advance(advance(advance(tensor.data, batch, tensor.batch_pitch), head, tensor.head_pitch), token,
                 tensor.token_pitch);
}
