// Transform's, rotate's and append's variants, shapes and options, for the conformance check.
#include <algorithm>

#include "measure/cases.hpp"

namespace nb::measure {
namespace {

using enum DType;

Edit<Transform> transform_shape(int64_t rows, int64_t columns, Data data = Data::normal) {
  return [=](Draft<Transform>& draft) {
    draft.resize(&TransformProblem::columns, columns);
    draft.resize(&TransformProblem::rows, rows);
    draft.test.data = data;
  };
}

Edit<Rotate> rotate_shape(int64_t batch, int64_t heads, int64_t tokens, int64_t dim,
                          Data data = Data::normal) {
  return [=](Draft<Rotate>& draft) {
    draft.set(&RotateProblem::batch, batch);
    draft.set(&RotateProblem::heads, heads);
    draft.resize(&RotateProblem::tokens, tokens);
    draft.resize(&RotateProblem::dim, dim);
    draft.test.data = data;
  };
}

}  // namespace

std::vector<RotationKind> rotation_kinds(DType dtype) {
  return {{dtype, false, f32},
          {{}, false, dtype, Pairing::halves},
          {dtype, true, f32},
          {f32, false, dtype, Pairing::halves},
          {{}, false, f16},
          {bf16},
          {f32, true, f32, Pairing::halves}};
}

Space<Transform> space_of(Transform /*op*/, const Backend& /*backend*/) {
  Space<Transform> space;
  std::vector<std::optional<Format>> formats{std::nullopt};
  for (const Format& format : checked_formats()) formats.emplace_back(format);
  for (const DType dtype : {bf16, f16, f32}) {
    const PrologueKind kinds[] = {
        {.norm = Norm::layer, .weight = dtype, .bias = dtype},
        {.norm = Norm::layer, .scale = dtype, .shift = dtype},
        {.norm = Norm::layer, .weight = f32, .bias = f16, .scale = f32, .shift = bf16},
        {.norm = Norm::rms, .weight = dtype},
        {.norm = Norm::rms, .scale = f32},
        {.bias = f32, .shift = dtype},
        {Epilogue::silu, true},
        {Epilogue::gelu, true},
        {Epilogue::none, true},
        {Epilogue::gelu_tanh},
        {Epilogue::relu}};
    for (const auto& format : formats) {
      for (const PrologueKind& kind : kinds) space.variants.push_back({16, 256, dtype, format, kind});
    }
    for (const int size : kHadamardSizes) space.variants.push_back({16, 256, dtype, {}, {.hadamard = size}});
  }
  for (const int columns : {256, 4096, 65536})
    space.probes.emplace_back([=](TransformProblem& p) { p.columns = columns; });
  space.shapes = {transform_shape(6, 1064),
                  transform_shape(133, 3072),
                  transform_shape(9, 35, Data::nan),
                  transform_shape(150, 768, Data::positive),
                  transform_shape(1, 4096),
                  transform_shape(2, 3),
                  transform_shape(3, 0),
                  transform_shape(270, 1025),
                  transform_shape(4, 14336, Data::nan),
                  transform_shape(141, 96)};
  space.large_shapes = {transform_shape(5004, 200), transform_shape(3, 71720), transform_shape(300, 15360)};
  space.options = {each<Transform>(&TransformProblem::alignment, {16, 16, 16, 8, 4, 2}),
                   each<Transform>({Strides::dense, Strides::padded})};
  return space;
}

Space<Rotate> space_of(Rotate /*op*/, const Backend& /*backend*/) {
  Space<Rotate> space;
  for (const DType dtype : {bf16, f16, f32}) {
    for (const RotationKind& kind : rotation_kinds(dtype))
      space.variants.push_back({2, 3, 16, 64, dtype, kind});
  }
  for (const int dim : {64, 128, 80}) space.probes.emplace_back([=](RotateProblem& p) { p.dim = dim; });
  space.shapes = {rotate_shape(2, 3, 37, 128), rotate_shape(1, 24, 9, 64, Data::nan),
                  rotate_shape(3, 2, 5, 80),   rotate_shape(1, 1, 1, 2),
                  rotate_shape(2, 40, 3, 128), rotate_shape(1, 7, 33, 256),
                  rotate_shape(2, 5, 11, 38),  rotate_shape(1, 131, 2, 32)};
  space.large_shapes = {rotate_shape(2, 2, 3001, 64), rotate_shape(1, 2, 3, 1040)};
  space.options = {each<Rotate>(&RotateProblem::alignment, {16, 16, 16, 4, 2}),
                   each<Rotate>({Strides::dense, Strides::padded, Strides::transposed})};
  return space;
}

Space<Append> space_of(Append /*op*/, const Backend& /*backend*/) {
  using P = AppendProblem;
  Space<Append> space;
  for (const DType dtype : {bf16, f16, f32}) {
    for (const bool e4m3_cache : {false, true}) {
      space.variants.push_back({2, 0, 2, 16, 64, 64, dtype, e4m3_cache});
      for (const RotationKind& kind : rotation_kinds(dtype))
        space.variants.push_back({2, 4, 2, 16, 64, 64, dtype, e4m3_cache, kind, kind});
    }
  }
  space.probes = {[](P&) {}};
  const auto shape = [](int64_t batch, int64_t kv_heads, int64_t tokens, int64_t dim, int64_t value_dim) {
    return [=](Draft<Append>& draft) {
      draft.change([=](P& p) {
        p = {batch,   p.heads * kv_heads, kv_heads,         tokens,        dim, value_dim,
             p.dtype, p.e4m3_cache,       p.query_rotation, p.key_rotation};
      });
    };
  };
  space.shapes = {shape(5, 8, 1, 128, 128), shape(2, 3, 37, 64, 64), shape(1, 2, 9, 192, 128),
                  shape(3, 2, 5, 38, 21), shape(1, 33, 2, 256, 256)};
  space.large_shapes = {shape(2, 2, 1501, 64, 64)};
  space.options = {each<Append>({Strides::dense, Strides::padded, Strides::transposed})};
  return space;
}

}  // namespace nb::measure
