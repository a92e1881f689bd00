// Each operation's variants, shapes and options, for the conformance check.
#include <algorithm>

#include "measure/cases.hpp"

namespace nb::measure {
namespace {

constexpr std::array kFloats{DType::bf16, DType::f16, DType::f32};

// A size in tiles, plus some elements.
struct Length {
  double tiles = 0;
  int64_t plus = 0;

  int64_t of(int64_t tile, int64_t least = 1) const {
    return std::max(static_cast<int64_t>(tiles * tile) + plus, least);
  }
};

// Emulated devices get no case that is only there to be long.
bool slow(const Device& device) { return device.has("software"); }

Edit<Linear> linear_shape(Length m, Length n, Length k, Data data = Data::normal) {
  return [=](Draft<Linear>& draft) {
    if (slow(draft.device) && k.plus > 4096) return;
    draft.resize(&LinearProblem::k, k.of(std::max(draft.tile[2], 32), 0));
    draft.resize(&LinearProblem::n, n.of(std::max(draft.tile[1], 8)));
    draft.resize(&LinearProblem::m, m.of(draft.tile[0]));
    if (data != Data::positive || draft.set(&LinearProblem::accumulate, Accumulate::precise))
      draft.test.data = data;
  };
}

void wrap_linear(Draft<Linear>& draft) {
  linear_shape({12, 5}, {}, {2, 64})(draft);
  const int64_t columns = tiles_to_wrap(draft.device, draft.tile) / ceil_div(draft->m, draft.tile[0]) + 1;
  draft.resize(&LinearProblem::n, columns * std::max(draft.tile[1], 8) + 8);
}

// A narrow layer of a vision model: many tiles down, each of which starts and ends in one step of K.
void narrow_linear(Draft<Linear>& draft) {
  linear_shape({}, {0, 96}, {0, 96})(draft);
  if (std::max(draft->n, draft->k) > 256) return;  // the configuration is only for wide layers
  draft.resize(&LinearProblem::m, tiles_to_wrap(draft.device, draft.tile) * draft.tile[0] + 5);
}

std::vector<LinearProblem> linear_variants(const Backend& backend) {
  std::vector<Operand> operands;
  operands.reserve(kFloats.size());
  for (const DType dtype : kFloats) operands.push_back({dtype});
  for (const Format& format : sized_formats()) operands.push_back({format.data_dtype(), format});
  std::vector<Operand> weights = operands;
  for (const Operand& plain : operands) {
    if (plain.format && backend.packer != nullptr)
      weights.push_back({plain.dtype, plain.format, backend.packer->layout});
  }
  std::vector<LinearProblem> variants;
  std::erase_if(operands, [](const Operand& input) {
    return input.format && input.format->is_for_weights() && !input.is(FormatId::nvfp4);
  });
  for (const Operand& input : operands) {
    for (const Operand& weight : weights) {
      LinearProblem problem{
          .input = input, .weight = weight, .out = input.format ? DType::bf16 : input.dtype};
      variants.push_back(problem);
      if (input.format) continue;
      for (const Format& format : sized_formats()) {
        problem.input_format = format;
        if (!format.is_for_weights()) variants.push_back(problem);
      }
    }
  }
  for (const DType dtype : kFloats) {
    for (const Format& format : turned_formats()) {
      LinearProblem problem{.input = {dtype}, .weight = {format.data_dtype(), format}, .out = dtype};
      variants.push_back(problem);
      problem.input_format = format_of(format.id == FormatId::int8_row ? format.id : FormatId::int8_group);
      variants.push_back(problem);
    }
  }
  return variants;
}

Edit<Linear> linear_alignments(int input, int weight, int out) {
  return [=](Draft<Linear>& draft) {
    draft.change([=](LinearProblem& p) { p.input.alignment = std::max(input, size_of(p.input.dtype)); });
    draft.change([=](LinearProblem& p) {
      if (p.weight.layout == Layout::plain) p.weight.alignment = std::max(weight, size_of(p.weight.dtype));
    });
    draft.set(&LinearProblem::out_alignment, std::max(out, size_of(draft->out)));
  };
}

// Other data would overflow an f16 product, or has bounds that are for sums alone.
void gate(Draft<Linear>& draft) {
  if (draft.test.data == Data::normal || draft.test.data == Data::nan) draft.set(&LinearProblem::gated, true);
}

Edit<Linear> linear_norm(Norm norm, bool weight, bool bias, bool scale) {
  return [=](Draft<Linear>& draft) {
    if (draft.test.data != Data::normal && draft.test.data != Data::nan) return;
    const auto term = [&](bool present) {
      return present ? std::optional(draft->input.dtype) : std::nullopt;
    };
    draft.set(&LinearProblem::prologue,
              PrologueKind{.norm = norm, .weight = term(weight), .bias = term(bias), .scale = term(scale)});
  };
}

// As a kernel gets it, with its first product done.
Edit<Linear> linear_branch(int64_t rank, DType dtype) {
  return [=](Draft<Linear>& draft) {
    if (draft.test.data == Data::normal)
      draft.set(&LinearProblem::branch, BranchKind{.rank = rank, .low = dtype, .up = {dtype}});
  };
}

// Every kind of rotation, and as often none.
std::vector<Edit<Attention>> rotations(RotationKind AttentionProblem::* field) {
  const size_t kinds = rotation_kinds(DType::bf16).size();
  std::vector<Edit<Attention>> edits;
  edits.reserve(2 * kinds);
  for (size_t index = 0; index < 2 * kinds; ++index) {
    edits.emplace_back([=](Draft<Attention>& draft) {
      if (index < kinds && draft.test.data == Data::normal)
        draft.set(field, rotation_kinds(draft->dtype)[index]);
    });
  }
  return edits;
}

void set_heads(Draft<Attention>& draft, int64_t heads, int64_t kv_heads) {
  draft.change([=](AttentionProblem& p) {
    p.heads = heads;
    p.kv_heads = kv_heads;
  });
}

Edit<Attention> attention_shape(Length queries, Length keys, Data data = Data::normal) {
  return [=](Draft<Attention>& draft) {
    if (slow(draft.device) && keys.plus > 1000) return;
    // Each recipe is held only to the data that it has a budget for.
    const bool budgeted =
        (data != Data::peaked || draft->recipe == Recipe::exact || draft->audited) &&
        (data != Data::wide_channels || draft->recipe == Recipe::exact || draft->recipe == Recipe::int8);
    if (budgeted && !draft->e4m3_cache && draft->query_block == 0) draft.test.data = data;
    if (keys.plus > 1000) {
      draft.set(&AttentionProblem::batch, 1);
      set_heads(draft, 1, 1);
    }
    draft.resize(&AttentionProblem::keys, keys.of(std::max(draft.tile[1], 16), 0));
    draft.resize(&AttentionProblem::queries, queries.of(draft.tile[0]));
  };
}

// The budgets for uneven data are for thousands of queries and keys, at dim 128.
Edit<Attention> uneven_attention(Data data) {
  return [=](Draft<Attention>& draft) {
    const bool resized = draft.change([](AttentionProblem& p) { p.dim = p.value_dim = 128; });
    attention_shape({0, 1024}, {0, 2048}, data)(draft);
    if (draft->recipe != Recipe::exact && (!resized || draft->queries < 1024)) draft.test.data = Data::normal;
  };
}

// Past the rows that an audit under causality or a window leaves exact.
Edit<Attention> ordered_attention(Visibility seen, Data data) {
  return [=](Draft<Attention>& draft) {
    const bool taken = draft.change([=](AttentionProblem& p) {
      p.audited = true;
      p.visibility = seen;
    });
    (taken ? attention_shape({0, 777}, {0, 999}, data) : attention_shape({1}, {1}))(draft);
  };
}

// The shortest call that `sparse_error` approximates, for the kernels that take it.
void sparse_attention(Draft<Attention>& draft) {
  const int64_t least = least_sparse_tokens(draft.device.kind);
  const bool taken = draft.change([=](AttentionProblem& p) {
    p = {.heads = 1,
         .kv_heads = 1,
         .queries = least + 4,
         .keys = least + 35,
         .dim = p.dim > 64 ? 72 : 32,
         .value_dim = 32,
         .dtype = p.dtype,
         .recipe = p.recipe,
         .audited = p.audited,
         .sparse = true};
  });
  if (taken) {
    draft.test.data = Data::clustered;
  } else {
    attention_shape({1}, {1})(draft);
  }
}

void wrap_attention(Draft<Attention>& draft) {
  attention_shape({2, 9}, {2, 5})(draft);
  const int64_t heads = tiles_to_wrap(draft.device, draft.tile) / ceil_div(draft->queries, draft.tile[0]);
  draft.set(&AttentionProblem::batch, 3);
  set_heads(draft, 2 * ceil_div(heads, 6), ceil_div(heads, 6));
}

// Long rows, in a few more tiles than fill the card twice over.
void last_wave_attention(Draft<Attention>& draft) {
  if (draft.device.kind != DeviceKind::cuda) return attention_shape({1}, {1})(draft);
  attention_shape({2, -3}, {0, 997})(draft);
  draft.set(&AttentionProblem::batch, 2);
  set_heads(draft, draft.device.processors / 2 + 2, draft.device.processors / 2 + 2);
}

// Attention within windows: many heads that lie inside the tokens, each with one block of keys.
void window_attention(Draft<Attention>& draft) {
  constexpr int64_t kWindows = 49;
  attention_shape({0, 16}, {0.5, 1})(draft);
  draft.set(&AttentionProblem::batch, ceil_div(tiles_to_wrap(draft.device, draft.tile), kWindows));
  set_heads(draft, kWindows, kWindows);
  draft.test.strides = Strides::transposed;
}

Edit<Attention> visibility(Visibility seen) {
  return [=](Draft<Attention>& draft) { draft.set(&AttentionProblem::visibility, seen); };
}

Edit<Attention> mask(std::optional<DType> dtype, bool per_query) {
  return [=](Draft<Attention>& draft) {
    draft.change([=](AttentionProblem& p) {
      p.mask = dtype.value_or(p.dtype);
      p.mask_per_query = per_query && p.queries > 1;
    });
  };
}

// These have the same keys as a dense case, but rows of other lengths, for which uneven data has no budget.
Edit<Attention> view(bool packed, int64_t page, bool e4m3_cache = false, int64_t block = 0) {
  return [=](Draft<Attention>& draft) {
    const bool changed = draft.change([=](AttentionProblem& p) {
      p.packed = packed;
      p.page = page;
      p.e4m3_cache = e4m3_cache;
      p.query_block = p.key_block = block;
      p.kv_lengths = page > 0;
      if (page > 0) p.keys = round_up(p.keys, page);
      if (packed) p.batch = std::max<int64_t>(p.batch, 4);
    });
    if (changed && (draft.test.data != Data::peaked || e4m3_cache)) draft.test.data = Data::normal;
  };
}

Edit<Attention> heads(int64_t batch, int64_t count, int64_t kv_count) {
  return [=](Draft<Attention>& draft) {
    if (draft->batch * draft->heads > 8) return;  // the shape needs them
    draft.set(&AttentionProblem::batch, batch);
    set_heads(draft, count, kv_count);
  };
}

Edit<Quantize> quantize_shape(Length rows, Length columns, Data data = Data::normal) {
  return [=](Draft<Quantize>& draft) {
    const bool scales_without_codes = draft->format.block_columns == Format::kWhole;
    draft.resize(&QuantizeProblem::columns,
                 columns.of(std::max(draft.tile[1], 128), scales_without_codes ? 0 : 1));
    draft.resize(&QuantizeProblem::rows, rows.of(std::max(draft.tile[0], draft->format.block_rows)));
    // Sums would overflow the one, and make subnormals of the other, which Vulkan may flush.
    const bool extreme = data == Data::edges || data == Data::tiny;
    draft.test.data =
        extreme && (draft->format.hadamard != 0 || draft->format.has_offsets()) ? Data::normal : data;
  };
}

Edit<Merge> merge_shape(int64_t parts, Length queries, int64_t dim, Data data = Data::normal) {
  return [=](Draft<Merge>& draft) {
    draft.set(&MergeProblem::parts, parts);
    draft.resize(&MergeProblem::queries, queries.of(draft.tile[0]));
    draft.resize(&MergeProblem::dim, dim);
    draft.test.data = data;
  };
}

template <class Op>
void unchanged(Draft<Op>& /*draft*/) {}

}  // namespace

Space<Linear> space_of(Linear /*op*/, const Backend& backend) {
  using P = LinearProblem;
  Space<Linear> space{.variants = linear_variants(backend)};
  for (const auto& [n, k] : {std::pair{256, 256}, {256, 8192}, {4096, 4096}, {256, 65536}}) {
    for (const int m : {1, 16, 32, 64, 128, 256, 2048}) {
      for (const Accumulate accumulate : {Accumulate::precise, Accumulate::fast}) {
        if (m * k > 2048 * 8192) continue;
        space.probes.emplace_back([m, accumulate, n = n, k = k](P& p) {
          std::tie(p.m, p.n, p.k, p.accumulate) = std::tuple(m, n, k, accumulate);
        });
      }
    }
  }
  space.shapes = {linear_shape({2, 3}, {2, 8}, {11, 48}),
                  linear_shape({1, 1}, {1, 1}, {1, 1}),
                  linear_shape({1}, {1}, {2}, Data::integers),
                  linear_shape({1, -1}, {1, -1}, {1, -1}),
                  linear_shape({1}, {1}, {1}),
                  linear_shape({0, 1}, {0, 1}, {0, 3}),
                  linear_shape({0, 3}, {0, 4}, {0, 8}, Data::integers),
                  linear_shape({0.5, 1}, {1, 24}, {0, 0}),
                  linear_shape({0, 1}, {3, 16}, {0, 2880}),
                  linear_shape({1, 5}, {2, 3}, {5, 21}, Data::integers),
                  linear_shape({0, 45}, {0, 264}, {0, 576}, Data::any_code),
                  linear_shape({1, 2}, {1, 16}, {0, 4096}, Data::positive),
                  linear_shape({1, 2}, {1, 16}, {0, 640}, Data::wide_scales),
                  linear_shape({1, 4}, {0, 272}, {0, 384}, Data::nan)};
  space.large_shapes = {wrap_linear, linear_shape({0, 150}, {0, 2736}, {0, 1056}),
                        linear_shape({0.5}, {0.5}, {0, 66048}), narrow_linear};
  space.options = {each<Linear>(&P::out, {DType::bf16, DType::f16, DType::f32}),
                   each<Linear>(&P::bias, {std::nullopt, DType::bf16, DType::f16, DType::f32}),
                   {unchanged<Linear>, unchanged<Linear>, gate},
                   each<Linear>(&P::residual, {false, true}),
                   each<Linear>(&P::epilogue, {Epilogue::none, Epilogue::none, Epilogue::gelu,
                                               Epilogue::gelu_tanh, Epilogue::silu, Epilogue::relu}),
                   {unchanged<Linear>,
                    [](Draft<Linear>& draft) {
                      if (draft.test.data != Data::positive) draft.set(&P::accumulate, Accumulate::fast);
                    }},
                   {unchanged<Linear>, unchanged<Linear>, linear_alignments(1, 1, 1),
                    linear_alignments(16, 16, 4), linear_alignments(8, 16, 16), linear_alignments(16, 4, 8)},
                   each<Linear>({Strides::dense, Strides::padded, Strides::in_place}),
                   {unchanged<Linear>, unchanged<Linear>, linear_norm(Norm::rms, true, false, false),
                    linear_norm(Norm::rms, false, false, true), linear_norm(Norm::layer, true, true, false)},
                   {unchanged<Linear>, linear_branch(32, DType::bf16), linear_branch(8, DType::f16),
                    linear_branch(200, DType::bf16)}};
  return space;
}

Space<Attention> space_of(Attention /*op*/, const Backend& /*backend*/) {
  using P = AttentionProblem;
  Space<Attention> space;
  for (const auto& [dim, value_dim] : {std::pair{128, 128},
                                       {64, 64},
                                       {256, 256},
                                       {192, 128},
                                       {80, 80},
                                       {32, 32},
                                       {40, 40},
                                       {96, 96},
                                       {19, 35}}) {
    for (const Recipe recipe : {Recipe::exact, Recipe::int8, Recipe::fp8, Recipe::mxfp8}) {
      for (const DType dtype : kFloats) {
        space.variants.push_back({.heads = 2,
                                  .kv_heads = 2,
                                  .dim = dim,
                                  .value_dim = value_dim,
                                  .dtype = dtype,
                                  .recipe = recipe});
        if (dim == 64 && (recipe == Recipe::exact || recipe == Recipe::int8)) {
          AttentionProblem masked = space.variants.back();
          masked.query_block = masked.key_block = 128;
          space.variants.insert(space.variants.end() - 1, masked);
        }
        if (recipe == Recipe::exact) {
          AttentionProblem cached = space.variants.back();
          cached.page = Paging::kLeastPage;
          cached.kv_lengths = true;
          if (dim == 64 || dim == 128 || dim == 256) space.variants.push_back(cached);
          cached.e4m3_cache = true;
          space.variants.push_back(cached);
        }
        if (recipe != Recipe::int8) continue;
        space.variants.push_back(space.variants.back());
        space.variants.back().audited = true;
      }
    }
  }
  for (const int keys : {256, 4096, 32768}) {
    for (const int queries : {1, 16, 64, 256, 4096}) {
      for (const bool causal : {false, true}) {
        space.probes.emplace_back([=](P& p) {
          std::tie(p.queries, p.keys, p.visibility.causal) = std::tuple(queries, keys, causal);
        });
      }
    }
  }
  space.shapes = {attention_shape({2, 3}, {7, 13}),
                  attention_shape({1, 1}, {1, 1}),
                  attention_shape({1}, {1}),
                  attention_shape({1, -1}, {1, -1}),
                  attention_shape({0, 1}, {0, 1}),
                  attention_shape({0, 2}, {0, 5}),
                  attention_shape({0, 3}, {0, 0}),
                  attention_shape({0, 1}, {0, 777}),
                  attention_shape({1, 5}, {14, 9}),
                  attention_shape({3, 7}, {0.5, 1}),
                  attention_shape({0, 397}, {0, 397}),
                  attention_shape({0, 4}, {0, 333}, Data::flat),
                  attention_shape({1, 9}, {4, 3}, Data::peaked),
                  attention_shape({0.5, 1}, {2, 7}, Data::negative_scale)};
  space.large_shapes = {wrap_attention,
                        attention_shape({0, 3}, {0, 9001}),
                        attention_shape({0, 1}, {0, 131072}, Data::flat),
                        uneven_attention(Data::outliers),
                        uneven_attention(Data::wide_channels),
                        ordered_attention({.causal = true}, Data::normal),
                        ordered_attention({true, CausalAlign::bottom_right}, Data::peaked),
                        ordered_attention({.left = 500, .right = 70}, Data::normal),
                        last_wave_attention,
                        sparse_attention,
                        window_attention};
  constexpr CausalAlign kEnd = CausalAlign::bottom_right;
  const auto same = unchanged<Attention>;
  space.options = {{heads(2, 3, 3), heads(1, 4, 1), heads(3, 6, 2), heads(1, 16, 2)},
                   {same, same, same, same, view(true, 0), view(true, 0), view(false, 16), view(true, 48),
                    view(true, 32, true), view(false, 0, false, 128), view(false, 0, false, 64)},
                   {same, visibility({.causal = true}), visibility({true, kEnd}),
                    visibility({.causal = true}), visibility({true, kEnd}), visibility({true, kEnd, 150}),
                    visibility({.left = 37, .right = 11}), visibility({false, kEnd, 0, 200})},
                   {same, same, same, same, same, mask(DType::boolean, true), mask(DType::boolean, false),
                    mask(std::nullopt, true), mask(DType::f32, false)},
                   each<Attention>(&P::kv_lengths, {false, true}),
                   each<Attention>(&P::lse, {false, true, true}),
                   each<Attention>(&P::sinks, {false, false, true}),
                   each<Attention>(&P::softcap, {false, false, true}),
                   each<Attention>(&P::alignment, {16, 16, 16, 8, 4, 2}),
                   each<Attention>({Strides::dense, Strides::padded, Strides::transposed}),
                   each<Attention>(&P::appends, {false, true, true}),
                   rotations(&P::query_rotation),
                   rotations(&P::key_rotation)};
  return space;
}

Space<Quantize> space_of(Quantize /*op*/, const Backend& /*backend*/) {
  using P = QuantizeProblem;
  Space<Quantize> space;
  for (const Format& format : checked_formats()) {
    for (const DType dtype : kFloats) {
      space.variants.push_back({.dtype = dtype, .format = format, .scale_rule = default_scale_rule(format)});
    }
  }
  for (const bool given : {false, true}) {
    for (const int columns : {256, 1024, 4096, 16384, 262144}) {
      for (const int rows : {1, 16, 256, 4096}) {
        if (int64_t{rows} * columns > 1 << 24) continue;
        space.probes.emplace_back(
            [=](P& p) { std::tie(p.rows, p.columns, p.given_scales) = std::tuple(rows, columns, given); });
      }
    }
  }
  space.shapes = {quantize_shape({2, 13}, {2, 40}, Data::edges),
                  quantize_shape({1, 1}, {1, 1}),
                  quantize_shape({1, 6}, {1}, Data::ties),
                  quantize_shape({2, 3}, {1, -1}, Data::nan),
                  quantize_shape({1}, {1}),
                  quantize_shape({1, -1}, {0, 3}),
                  quantize_shape({0, 3}, {0, 0}),
                  quantize_shape({0, 1}, {0, 2880}, Data::limited),
                  quantize_shape({0, 130}, {0, 576}, Data::edges),
                  quantize_shape({1, 2}, {1, -8}, Data::nan),
                  quantize_shape({0, 5}, {0.5, 8}, Data::tiny)};
  space.large_shapes = {quantize_shape({0, 5003}, {0, 200}), quantize_shape({0, 3}, {0, 171717}),
                        quantize_shape({0, 300}, {0, 5120})};
  space.options = {{unchanged<Quantize>},
                   each<Quantize>(&P::given_scales, {false, false, false, true}),
                   each<Quantize>(&P::alignment, {16, 16, 16, 8, 2, 1}),
                   each<Quantize>({Strides::dense, Strides::padded})};
  for (const ScaleRule rule : {ScaleRule::floor, ScaleRule::even, ScaleRule::ceil}) {
    space.options[0].emplace_back([=](Draft<Quantize>& draft) {
      if (draft->format.scale == ScaleType::e8m0) draft.set(&P::scale_rule, rule);
    });
  }
  return space;
}

Space<Merge> space_of(Merge /*op*/, const Backend& /*backend*/) {
  Space<Merge> space;
  for (const DType dtype : kFloats)
    space.variants.push_back({.batch = 2, .heads = 3, .queries = 16, .dim = 64, .dtype = dtype});
  space.probes = {[](MergeProblem&) {}};
  space.shapes = {merge_shape(2, {2, 3}, 128), merge_shape(3, {1, 1}, 35, Data::nan), merge_shape(1, {1}, 64),
                  merge_shape(5, {1, -1}, 256, Data::peaked), merge_shape(MergeArgs::kMaxParts, {0, 5}, 72)};
  space.large_shapes = {merge_shape(2, {0, 3001}, 64)};
  space.options = {each<Merge>(&MergeProblem::alignment, {16, 16, 4, 2}),
                   each<Merge>({Strides::dense, Strides::padded, Strides::transposed})};
  return space;
}

}  // namespace nb::measure
