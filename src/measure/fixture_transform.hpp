// The tensors of a rotation, for rotate's fixture and for attention's.
#pragma once

#include "measure/fixture.hpp"

namespace nb::measure {

// Leaves normal data about as it is, so that attention's error budgets hold.
class RotationArrays {
 public:
  RotationArrays(Tensors& tensors, const RotationKind& kind, Array& input, Strides strides);

  Rotation view(int copy) const;

  // Makes the host's part of the input complete for what the reference reads beyond a row itself.
  void fetch() const;

 private:
  RotationKind kind_;
  Array* input_;
  Array* weight_ = nullptr;
  Array* cos_ = nullptr;
  Array* sin_ = nullptr;
};

}  // namespace nb::measure
