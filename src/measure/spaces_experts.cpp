// The variants, shapes and options of `experts`, for the conformance check.
#include <algorithm>

#include "measure/cases.hpp"

namespace nb::measure {
namespace {

using P = ExpertsProblem;

struct Shape {
  double tiles;  // of tokens, that the mean expert gets; a whole call has at least one token
  int64_t experts;
  int64_t top;
  int64_t outer;
  int64_t inner;
  Data data = Data::normal;
};

Edit<Experts> sized(Shape shape) {
  return [=](Draft<Experts>& draft) {
    if (draft.device.has("software") && shape.outer > 400) return;
    draft.resize(&P::outer, shape.outer);
    draft.resize(&P::inner, shape.inner);
    const double tokens = shape.tiles * draft.tile[0] * shape.experts / std::max<int64_t>(shape.top, 1);
    draft.change([=](P& p) {
      std::tie(p.tokens, p.experts, p.top) =
          std::tuple(static_cast<int64_t>(tokens) + 1, shape.experts, shape.top);
    });
    draft.test.data = shape.data;
  };
}

std::vector<P> variants(const Backend& backend) {
  std::vector<Layout> layouts{Layout::plain};
  if (backend.packer != nullptr) layouts.push_back(backend.packer->layout);
  std::vector<P> all;
  for (const Format& format : checked_formats()) {
    // Floats, and the inputs that layers give such a weight.
    std::vector<std::optional<Format>> inputs{std::nullopt};
    if (format.code == CodeType::e4m3) {
      inputs.emplace_back(format_of(format.block_columns == 128 ? FormatId::fp8_group : FormatId::fp8_row));
    } else {
      inputs.emplace_back(format_of(FormatId::int8_row));
      inputs.emplace_back(format_of(FormatId::int8_group));
    }
    for (const Layout layout : layouts) {
      const Operand weight{format.data_dtype(), format, layout};
      for (const auto& input : inputs) {
        all.push_back({.gate_up = weight, .down = weight, .input_format = input});
        if (all.size() % 4 != 0) continue;
        all.push_back(all.back());
        all.back().dtype = all.size() % 8 == 1 ? DType::f16 : DType::f32;
      }
    }
  }
  return all;
}

}  // namespace

Space<Experts> space_of(Experts /*op*/, const Backend& backend) {
  Space<Experts> space{.variants = variants(backend)};
  for (const int tokens : {2, 24, 96, 600}) {
    space.probes.emplace_back([=](P& p) {
      std::tie(p.tokens, p.experts, p.top, p.outer, p.inner) = std::tuple(tokens, 4, 2, 256, 256);
    });
  }
  space.shapes = {sized({1.1, 4, 2, 384, 128}),
                  sized({0.7, 5, 3, 200, 72, Data::peaked}),
                  sized({0, 9, 4, 256, 320}),
                  sized({0.6, 3, 2, 128, 96, Data::nan}),
                  sized({0.8, 3, 1, 65, 131, Data::flat}),
                  sized({0.1, 2, 0, 64, 64}),
                  sized({0.05, 70, 6, 96, 32, Data::peaked})};
  space.large_shapes = {sized({1, 20, 4, 640, 192, Data::peaked}), sized({0, 3, 2, 2880, 576})};
  const std::vector<std::optional<DType>> biases{std::nullopt, std::nullopt, DType::bf16, DType::f32};
  std::vector<Activation> activations(3, Activation::silu);
  for (int index = 1; index <= static_cast<int>(Activation::ungated_relu2); ++index)
    activations.push_back(static_cast<Activation>(index));
  space.options = {each<Experts>(&P::activation, activations),
                   each<Experts>(&P::limited, {false, false, true}),
                   each<Experts>(&P::gate_up_bias, biases),
                   each<Experts>(&P::down_bias, biases),
                   each<Experts>(&P::indices, {DType::i64, DType::i32}),
                   each<Experts>(&P::weights, {DType::f32, DType::bf16, DType::f16}),
                   each<Experts>(&P::alignment, {16, 16, 4}),
                   each<Experts>({Strides::dense, Strides::padded})};
  return space;
}

}  // namespace nb::measure
