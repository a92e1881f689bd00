// Quantization: the call, and its description.
//
// Per block, in f32: amax = min(max |x|, amax_limit); an f32 scale is max(amax / largest code,
// 2^-126); a code is x / scale (a correctly rounded division), rounded to nearest even and
// saturated at +-448, +-6, +-127 or +-7. A block that holds a NaN or an infinity gets a NaN scale
// and codes of zero, with given scales too. The spare nibble of an odd row holds the code for zero.
// In a turned format, x is the input after its turn. core/grid.hpp has the rules of the formats for weights.
#pragma once

#include <limits>
#include <optional>
#include <string_view>

#include "core/format.hpp"

namespace nb {

struct QuantizeArgs {
  TensorView input;  // [rows, columns]
  MatrixView out;    // plain
  std::optional<TensorView> given_scales;
  ScaleRule scale_rule = ScaleRule::even;  // MX formats only
  float amax_limit = std::numeric_limits<float>::infinity();
};

struct QuantizeProblem {
  int64_t rows = 0;
  int64_t columns = 0;
  DType dtype = DType::bf16;
  Format format;
  ScaleRule scale_rule = ScaleRule::even;
  bool given_scales = false;
  int alignment = 16;  // the lesser of the input's and the codes'

  bool operator==(const QuantizeProblem&) const = default;
};

struct Quantize {
  using Args = QuantizeArgs;
  using Problem = QuantizeProblem;
  static constexpr std::string_view kName = "quantize";
};

// Throws if the problem contradicts itself.
void validate(const QuantizeProblem& problem);

// Validates a call and describes it.
QuantizeProblem describe(const QuantizeArgs& args);

// False where a valid call has nothing to write.
inline bool has_output(const QuantizeArgs& args) { return has_elements(args.out); }

// The problem with its rows bucketed.
QuantizeProblem key_of(QuantizeProblem problem);

}  // namespace nb
