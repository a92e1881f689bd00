// A tensor [batch, heads, tokens, ...], as shaders/heads.glsl reads it.
#pragma once

#include "backends/vulkan/runtime/commands.hpp"

namespace nb::vulkan {

struct Heads {
  Address data = 0;
  int64_t batch_pitch = 0;
  int64_t head_pitch = 0;
  int64_t token_pitch = 0;
};

inline Heads heads_of(Commands& commands, const TensorView& tensor) {
  return {commands.address(tensor), tensor.pitch(0), tensor.pitch(1), tensor.pitch(2)};
}

}  // namespace nb::vulkan
