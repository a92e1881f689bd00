// A linear layer's input, in the form that its tiles read.
#pragma once

#include <algorithm>

#include "backends/cpu/routines.hpp"
#include "core/kernel.hpp"
#include "core/quantize.hpp"

namespace nb::cpu {

// Some rows of the input, as [block of K][row][kBlockDepth] operands padded with zeros: floats with
// their scales applied, or integer codes beside their SpanTerms.
class PreparedInput {
 public:
  // Takes room for `capacity` rows from the workspace.
  PreparedInput(const LinearArgs& args, const RowRoutines& routines, const Product& product, int span,
                int64_t capacity, Workspace& workspace);

  // Fills `slot` from a row of the input, which it turns and quantizes first if the call asks for that.
  void prepare(int64_t row, int64_t slot) const;

  std::byte* operands(int64_t block, int64_t slot) const {
    return operands_.as() + (block * capacity_ + slot) * kBlockDepth * product_.operand_bytes;
  }
  SpanTerms* terms(int64_t block, int64_t slot) const {
    return terms_.as<SpanTerms>() + (block * capacity_ + slot) * kMaxSpans;
  }
  // Where the weight has offsets: the sum of the row's values over each of its groups in the block.
  float* group_sums(int64_t block, int64_t slot) const {
    return group_sums_.as<float>() + (block * capacity_ + slot) * kMaxSpans;
  }
  // K is padded to a multiple of this.
  int step() const { return std::min(span_, kPanelStep); }

 private:
  MatrixView quantize(int64_t row, int64_t slot) const;
  void arrange(const MatrixView& matrix, int64_t row, int64_t slot) const;
  void sum_groups(int64_t block, int64_t slot, int depth) const;
  void arrange_floats(const MatrixView& matrix, int64_t row, int64_t first, int count, float* to) const;

  const LinearArgs& args_;
  const RowRoutines& routines_;
  const Product& product_;
  int span_;
  int64_t capacity_;
  Memory operands_;
  Memory terms_;
  Memory group_sums_;
  Memory codes_;  // with scales_: the plain result of quantizing
  Memory scales_;
};

}  // namespace nb::cpu
