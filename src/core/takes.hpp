// What a kernel declares that it takes. It is refused whatever it does not name, so a new format, recipe or
// option reaches no kernel that was written without it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>

#include "core/format.hpp"

namespace nb {

// Why a kernel does not take a problem; empty if it does.
using Refusal = std::optional<std::string>;

// What a problem can ask for beyond the plainest form of its operation.
enum class Option : uint8_t {
  // Any operand.
  short_scales,
  // Quantize.
  given_scales,
  // Quantize and transform.
  turned_format,
  // Linear.
  input_format,
  any_input_format,  // also one that is for weights
  packed_weight,
  bias,
  residual,
  gate,
  branch,
  branch_down,
  // Linear and transform.
  activation,
  turn,
  multiplier,
  modulation,
  // Linear, transform and rotate.
  norm,
  // Rotate.
  rope,
  // Attention.
  exact_recipe,
  int8_recipe,
  fp8_recipe,
  mxfp8_recipe,
  audit,
  causal,
  window,
  mask,
  kv_lengths,
  sinks,
  softcap,
  lse,
  packed,
  paged,
  new_tokens,
  block_mask,
  sparse,
  // Attention and append.
  query_rotation,
  key_rotation,
  e4m3_cache,
};

template <class Enum>
class EnumSet {
 public:
  constexpr EnumSet(std::initializer_list<Enum> members = {}) noexcept {
    for (const Enum member : members) bits_ |= bit(member);
  }
  constexpr bool has(Enum member) const { return (bits_ & bit(member)) != 0; }
  constexpr EnumSet operator|(EnumSet other) const noexcept {
    other.bits_ |= bits_;
    return other;
  }

 private:
  static constexpr uint64_t bit(Enum member) noexcept { return uint64_t{1} << static_cast<int>(member); }

  uint64_t bits_ = 0;
};

using Formats = EnumSet<FormatId>;
using Options = EnumSet<Option>;

struct Takes {
  Options options;
  Formats formats;  // of any operand; `refuses` judges their pairs
};

// Groups that many kernels share. They never grow: a kernel names what it gains.
inline constexpr Formats kRowFormats{FormatId::fp8_row, FormatId::int8_row, FormatId::int4_row};
// A code times an f32 or e8m0 scale.
inline constexpr Formats kScaledFormats =
    kRowFormats | Formats{FormatId::fp8_tensor, FormatId::fp8_group,  FormatId::fp8_block, FormatId::mxfp8,
                          FormatId::mxfp4,      FormatId::int8_group, FormatId::int4_group};
// Those, and the two that have a third part.
inline constexpr Formats kWeightFormats = kScaledFormats | Formats{FormatId::uint4_group, FormatId::nvfp4};
inline constexpr Options kEpilogues{Option::bias, Option::activation, Option::residual};
inline constexpr Options kPrologues{Option::activation, Option::multiplier, Option::norm, Option::modulation};
// Attention's options that leave each visible score as it is.
inline constexpr Options kPlainScores{Option::causal, Option::window, Option::kv_lengths, Option::lse};
inline constexpr Options kShapedScores = kPlainScores | Options{Option::mask, Option::sinks, Option::softcap};

// The first thing that a problem asks for and `takes` lacks.
template <class Problem>
Refusal lacking(const Takes& takes, const Problem& problem);

}  // namespace nb
