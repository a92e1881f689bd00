#include "dispatch/sequence.hpp"

#include <utility>

namespace nb {
namespace {

constexpr int kRowAlignment = 16;

class Sequence final : public Plan<Linear> {
 public:
  Sequence(std::unique_ptr<Plan<Quantize>> quantize, std::unique_ptr<Plan<Linear>> product)
      : quantize_(std::move(quantize)), product_(std::move(product)) {}

  int64_t workspace_bytes(const LinearArgs& args) const override {
    Workspace workspace;
    const Stages stages = lay_out(args, workspace);
    return workspace.used() + product_->workspace_bytes(stages.product);
  }

  void launch(const LinearArgs& args, const Context& context) const override {
    Workspace workspace(context.workspace);
    const Stages stages = lay_out(args, workspace);
    if (has_output(stages.quantize)) {
      quantize_->launch(stages.quantize, {context.stream, stages.quantize_workspace, context.threads});
    }
    product_->launch(stages.product, {context.stream, workspace.take(0), context.threads});
  }

 private:
  struct Stages {
    QuantizeArgs quantize;
    Memory quantize_workspace;
    LinearArgs product;
  };

  // The stages share no scratch memory, since a GPU may start the second before the first has ended.
  Stages lay_out(const LinearArgs& args, Workspace& workspace) const {
    const Format& format = *args.input_format;
    MatrixView codes = MatrixView::dense(format, args.input.rows, args.input.columns);
    codes.data.strides[0] = round_up(codes.data.sizes[1], kRowAlignment);
    codes.data.memory = workspace.take(codes.rows * codes.data.pitch(0));
    codes.scales.memory = workspace.take(codes.scales.extent_bytes());

    Stages stages{
        .quantize = {.input = args.input.data, .out = codes, .scale_rule = default_scale_rule(format)},
        .product = args};
    stages.product.input = codes;
    stages.product.input_format.reset();
    if (has_output(stages.quantize))
      stages.quantize_workspace = workspace.take(quantize_->workspace_bytes(stages.quantize));
    return stages;
  }

  std::unique_ptr<Plan<Quantize>> quantize_;
  std::unique_ptr<Plan<Linear>> product_;
};

}  // namespace

QuantizeProblem quantize_stage(const LinearProblem& problem) {
  return {.rows = problem.m,
          .columns = problem.k,
          .dtype = problem.input.dtype,
          .format = *problem.input_format,
          .scale_rule = default_scale_rule(*problem.input_format),
          .alignment = problem.input.alignment};
}

LinearProblem product_stage(LinearProblem problem) {
  problem.input = {problem.input_format->data_dtype(), problem.input_format, Layout::plain, kRowAlignment};
  problem.input_format.reset();
  return problem;
}

std::unique_ptr<Plan<Linear>> make_sequence(std::unique_ptr<Plan<Quantize>> quantize,
                                            std::unique_ptr<Plan<Linear>> product) {
  return std::make_unique<Sequence>(std::move(quantize), std::move(product));
}

}  // namespace nb
