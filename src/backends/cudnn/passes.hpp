// The passes that fit an attention call to what cuDNN reads and writes.
#pragma once

#include "core/attention.hpp"

namespace nb::cudnn {

// Q, K or V as a pass reads it: times `factor`, and zero from each batch entry's length on.
struct Source {
  TensorView view;
  const int32_t* lengths = nullptr;
  float factor = 1;
};

// The fp8 recipe's scales, in device memory. cuDNN reads each at a multiple of 16 bytes.
struct TensorScales {
  struct alignas(16) Scalar {
    float value;
  };

  Scalar amax[3];   // of Q, K and V, over their finite elements
  Scalar scale[3];  // likewise
  Scalar weight_scale, weight_inverse, out_inverse;
  Scalar reported[2];  // maxima that cuDNN writes
};

// Each writes contiguous tensors.
void copy(const Source& source, void* to, void* stream);
void quantize_per_tensor(const std::array<Source, 3>& sources, const std::array<void*, 3>& codes,
                         TensorScales* scales, bool e4m3_out, void* stream);
void quantize_per_block(const Source& source, bool along_tokens, void* codes, void* scale_tiles,
                        void* stream);

// Writes cuDNN's lengths. It is given at least one key, and `finish` clears the rows that have none.
void write_lengths(const AttentionArgs& args, int32_t* query_lengths, int32_t* key_lengths, void* stream);

// Gives rows that see no key 0 and an LSE of -inf. If `codes` is not null, first fills the output from
// them: contiguous e4m3 with V's scale.
void finish(const AttentionArgs& args, const void* codes, const TensorScales* scales, void* stream);

}  // namespace nb::cudnn
