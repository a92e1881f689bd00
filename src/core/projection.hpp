// A layer of experts as two linear products, for the back ends whose products do not quantize or turn their
// own input.
#pragma once

#include <memory>
#include <optional>

#include "core/experts.hpp"
#include "core/kernel.hpp"
#include "core/quantize.hpp"
#include "core/transform.hpp"

namespace nb {

// One of the products, and the pass, if any, that its input needs first.
struct Projection {
  LinearProblem product;  // of one expert's weights, with a row for each of every token's choices
  std::optional<QuantizeProblem> quantize;
  std::optional<TransformProblem> turn;

  // Neither has an activation. Both give floats of type `between`. With `turns_inside`, a float input is left
  // for the product to turn.
  static Projection first(const ExpertsProblem& problem, DType between, bool turns_inside);
  static Projection second(const ExpertsProblem& problem, DType between, bool turns_inside);
};

// Rows in a workspace, aligned to 16 bytes and padded to 8 elements.
TensorView take_rows(Workspace& workspace, DType dtype, int64_t rows, int64_t columns);

// That pass, planned.
class ProjectionInput {
 public:
  ProjectionInput(const Projection& projection, std::unique_ptr<Plan<Quantize>> quantize,
                  std::unique_ptr<Plan<Transform>> turn);

  // Room for rows as the product takes them.
  MatrixView take(int64_t rows, int64_t columns, Workspace& workspace) const;

  // Where `prepare` leaves these floats: where they are, if there is no pass.
  MatrixView place(const TensorView& floats, Workspace& workspace) const;
  void prepare(const TensorView& floats, MatrixView to, const Context& context) const;

 private:
  Projection projection_;
  std::unique_ptr<Plan<Quantize>> quantize_;
  std::unique_ptr<Plan<Transform>> turn_;
};

}  // namespace nb
