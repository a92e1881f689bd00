#include "core/problem.hpp"

#include <algorithm>
#include <charconv>
#include <map>
#include <type_traits>

#include "core/error.hpp"
#include "core/names.hpp"

namespace nb {
namespace {

constexpr size_t kMaxLineBytes = 1024;
constexpr double kMaxElements = 0x1p40;

// Each operation's fields, for both directions. `field(key, value, default)` is optional and
// `field(key, value)` required; a default may depend on the fields before it.
template <class Field>
void fields(QuantizeProblem& p, Field& field) {
  field("rows", p.rows);
  field("columns", p.columns);
  field("format", p.format);
  field("dtype", p.dtype, DType::bf16);
  if (p.format.scale == ScaleType::e8m0) field("scale_rule", p.scale_rule, default_scale_rule(p.format));
  field("given_scales", p.given_scales, false);
  field("alignment", p.alignment, 16);
}

template <class Field>
void fields(PrologueKind& p, Field& field) {
  const std::optional<DType> absent;
  field("activation", p.activation, Epilogue::none);
  field("multiplier", p.multiplier, false);
  field("norm", p.norm, Norm::none);
  field("norm_weight", p.weight, absent);
  field("norm_bias", p.bias, absent);
  field("scale", p.scale, absent);
  field("shift", p.shift, absent);
  field("hadamard", p.hadamard, 0);
}

template <class Field>
void fields(const std::string& prefix, RotationKind& p, Field& field) {
  field(prefix + "norm", p.norm, std::optional<DType>());
  field(prefix + "across_heads", p.across_heads, false);
  field(prefix + "rope", p.rope, std::optional<DType>());
  field(prefix + "pairing", p.pairing, Pairing::interleaved);
}

template <class Field>
void fields(TransformProblem& p, Field& field) {
  field("rows", p.rows);
  field("columns", p.columns);
  field("format", p.format, std::optional<Format>());
  field("dtype", p.dtype, DType::bf16);
  fields(p.prologue, field);
  field("alignment", p.alignment, 16);
}

template <class Field>
void fields(RotateProblem& p, Field& field) {
  field("batch", p.batch, int64_t{1});
  field("heads", p.heads, int64_t{1});
  field("tokens", p.tokens);
  field("dim", p.dim);
  field("dtype", p.dtype, DType::bf16);
  fields("", p.rotation, field);
  field("alignment", p.alignment, 16);
}

// What an Operand holds, apart from where.
struct Elements {
  DType dtype = DType::bf16;
  std::optional<Format> format;

  bool operator==(const Elements&) const = default;
};

template <class Field>
void operand_field(std::string_view key, Operand& operand, DType fallback, Field& field) {
  Elements elements{operand.dtype, operand.format};
  if (operand.format) elements.dtype = operand.format->data_dtype();
  field(key, elements, Elements{fallback});
  operand.dtype = elements.dtype;
  operand.format = elements.format;
}

template <class Field>
void fields(BranchKind& p, DType floats, Field& field) {
  field("rank", p.rank, int64_t{0});
  if (p.rank == 0) return;
  field("low", p.low, std::optional<DType>());
  if (!p.low) operand_field("branch_down", p.down, floats, field);
  field("down_alignment", p.down.alignment, 16);
  operand_field("branch_up", p.up, floats, field);
  field("up_alignment", p.up.alignment, 16);
}

template <class Field>
void fields(LinearProblem& p, Field& field) {
  field("m", p.m);
  field("n", p.n);
  field("k", p.k);
  operand_field("input", p.input, DType::bf16, field);
  const DType floats = p.input.format ? DType::bf16 : p.input.dtype;
  operand_field("weight", p.weight, floats, field);
  field("layout", p.weight.layout, Layout::plain);
  field("input_format", p.input_format, std::optional<Format>());
  field("out", p.out, floats);
  field("bias", p.bias, std::optional<DType>());
  field("residual", p.residual, false);
  field("epilogue", p.epilogue, Epilogue::none);
  field("gated", p.gated, false);
  field("accumulate", p.accumulate, Accumulate::precise);
  fields(p.prologue, field);
  fields(p.branch, floats, field);
  field("input_alignment", p.input.alignment, 16);
  field("weight_alignment", p.weight.alignment, 16);
  field("out_alignment", p.out_alignment, 16);
}

template <class Field>
void fields(AttentionProblem& p, Field& field) {
  field("batch", p.batch, int64_t{1});
  field("heads", p.heads, int64_t{1});
  field("kv_heads", p.kv_heads, p.heads);
  field("queries", p.queries);
  field("keys", p.keys);
  field("dim", p.dim);
  field("value_dim", p.value_dim, p.dim);
  field("dtype", p.dtype, DType::bf16);
  field("recipe", p.recipe, Recipe::exact);
  field("audited", p.audited, false);
  field("causal", p.visibility.causal, false);
  field("align", p.visibility.align, CausalAlign::top_left);
  field("left", p.visibility.left, Visibility::kOpen);
  field("right", p.visibility.right, Visibility::kOpen);
  field("mask", p.mask, std::optional<DType>());
  field("mask_per_query", p.mask_per_query, false);
  field("kv_lengths", p.kv_lengths, false);
  field("sinks", p.sinks, false);
  field("softcap", p.softcap, false);
  field("lse", p.lse, false);
  field("packed", p.packed, false);
  field("sparse", p.sparse, false);
  field("page", p.page, int64_t{0});
  field("e4m3_cache", p.e4m3_cache, false);
  field("appends", p.appends, false);
  field("unaligned_tokens", p.unaligned_tokens, false);
  field("query_block", p.query_block, int64_t{0});
  field("key_block", p.key_block, p.query_block);
  fields("query_", p.query_rotation, field);
  fields("key_", p.key_rotation, field);
  field("alignment", p.alignment, 16);
}

template <class Field>
void fields(AppendProblem& p, Field& field) {
  field("batch", p.batch, int64_t{1});
  field("heads", p.heads, int64_t{0});
  field("kv_heads", p.kv_heads, int64_t{1});
  field("tokens", p.tokens);
  field("dim", p.dim);
  field("value_dim", p.value_dim, p.dim);
  field("dtype", p.dtype, DType::bf16);
  field("e4m3_cache", p.e4m3_cache, false);
  fields("query_", p.query_rotation, field);
  fields("key_", p.key_rotation, field);
}

template <class Field>
void fields(MergeProblem& p, Field& field) {
  field("parts", p.parts);
  field("batch", p.batch, int64_t{1});
  field("heads", p.heads, int64_t{1});
  field("queries", p.queries);
  field("dim", p.dim);
  field("dtype", p.dtype, DType::bf16);
  field("alignment", p.alignment, 16);
}

// A weight that is always quantized.
void set_format(Operand& weight, const Format& format) {
  weight.format = format;
  weight.dtype = format.data_dtype();
}

template <class Field>
void fields(ExpertsProblem& p, Field& field) {
  field("tokens", p.tokens);
  field("experts", p.experts);
  field("top", p.top);
  field("outer", p.outer);
  field("inner", p.inner);
  field("dtype", p.dtype, DType::bf16);
  Format gate_up = p.gate_up.format.value_or(Format());
  Format down = p.down.format.value_or(Format());
  field("gate_up", gate_up);
  field("down", down, gate_up);
  set_format(p.gate_up, gate_up);
  set_format(p.down, down);
  field("layout", p.gate_up.layout, Layout::plain);
  field("down_layout", p.down.layout, p.gate_up.layout);
  field("input_format", p.input_format, std::optional<Format>());
  field("activation", p.activation, Activation::silu);
  field("limited", p.limited, false);
  field("gate_up_bias", p.gate_up_bias, std::optional<DType>());
  field("down_bias", p.down_bias, std::optional<DType>());
  field("indices", p.indices, DType::i64);
  field("weights", p.weights, DType::f32);
  field("alignment", p.alignment, 16);
  field("gate_up_alignment", p.gate_up.alignment, 16);
  field("down_alignment", p.down.alignment, 16);
}

template <class... Sizes>
double product(Sizes... sizes) {
  return (static_cast<double>(sizes) * ...);
}

double largest_tensor(const QuantizeProblem& p) { return product(p.rows, p.columns); }
double largest_tensor(const TransformProblem& p) { return product(p.rows, p.columns); }
double largest_tensor(const AppendProblem& p) { return p.elements(); }
double largest_tensor(const RotateProblem& p) { return product(p.batch, p.heads, p.tokens, p.dim); }
double largest_tensor(const LinearProblem& p) {
  return std::max({product(p.m, p.k), product(p.n, p.k), product(p.m, p.n),
                   product(p.branch.rank, std::max({p.m, p.n, p.k}))});
}
double largest_tensor(const MergeProblem& p) {
  return product(p.parts, p.batch, p.heads, p.queries, p.dim + 1);
}
double largest_tensor(const ExpertsProblem& p) {
  return std::max(product(p.experts, p.gate_up_rows(), p.outer),
                  product(p.tokens, p.top + 1, std::max(p.gate_up_rows(), p.outer)));
}
double largest_tensor(const AttentionProblem& p) {
  return product(p.batch, std::max(p.heads, p.kv_heads), std::max(p.queries, p.keys),
                 std::max({p.dim, p.value_dim, p.mask_per_query ? p.keys : 1}));
}

template <class T>
std::string write(const T& value) {
  if constexpr (std::is_integral_v<T>) {
    return std::to_string(value);
  } else if constexpr (std::is_enum_v<T>) {
    return std::string(name(value));
  } else if constexpr (std::is_same_v<T, Format>) {
    return format_label(value);
  } else if constexpr (std::is_same_v<T, Elements>) {
    return value.format ? write(*value.format) : write(value.dtype);
  } else {
    return write(*value);
  }
}

template <class T>
T read(std::string_view argument, std::string_view word) {
  if constexpr (std::is_same_v<T, bool>) {
    if (word != "0" && word != "1")
      fail(NB_INVALID_VALUE, "{} is {}; expected 0 or 1", argument, in_quotes(word));
    return word == "1";
  } else if constexpr (std::is_integral_v<T>) {
    T value = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    if (error != std::errc() || end != word.data() + word.size()) {
      fail(NB_INVALID_VALUE, "{} is {}; expected a whole number up to {}", argument, in_quotes(word),
           TensorView::kMaxSize);
    }
    return value;
  } else if constexpr (std::is_enum_v<T>) {
    return parse_name<T>(argument, word);
  } else if constexpr (std::is_same_v<T, Format>) {
    return parse_format(argument, word);
  } else if constexpr (std::is_same_v<T, Elements>) {
    for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
      if (word == name(dtype)) return {dtype};
    }
    const Format format = parse_format(text("{}, if not bf16, f16 or f32,", argument), word);
    return {format.data_dtype(), format};
  } else {
    return read<typename T::value_type>(argument, word);
  }
}

struct Writer {
  std::string line;

  template <class T>
  void operator()(std::string_view key, const T& value) {
    line += text(" {}={}", key, write(value));
  }
  template <class T>
  void operator()(std::string_view key, const T& value, const T& fallback) {
    if (value != fallback) (*this)(key, value);
  }
};

std::string_view next_word(std::string_view& rest) {
  constexpr std::string_view kSpace = " \t\r\n";
  rest.remove_prefix(std::min(rest.find_first_not_of(kSpace), rest.size()));
  const std::string_view word = rest.substr(0, rest.find_first_of(kSpace));
  rest.remove_prefix(word.size());
  return word;
}

class Reader {
 public:
  Reader(std::string_view op, std::string_view rest) : op_(op) {
    for (std::string_view word = next_word(rest); !word.empty(); word = next_word(rest)) {
      const size_t equals = word.find('=');
      if (equals == std::string_view::npos)
        fail(NB_INVALID_VALUE, "{}: found {}; expected key=value", op, in_quotes(word));
      if (!unread_.emplace(word.substr(0, equals), word.substr(equals + 1)).second) {
        fail(NB_INVALID_VALUE, "{}: {} is given twice", op, in_quotes(word.substr(0, equals)));
      }
    }
  }

  template <class T>
  void operator()(std::string_view key, T& value) {
    if (!unread_.contains(key)) append_item(missing_, key);
    (*this)(key, value, value);
  }
  template <class T>
  void operator()(std::string_view key, T& value, const T& fallback) {
    append_item(known_, key);
    const auto given = unread_.extract(key);
    value = given ? read<T>(text("{}: {}", op_, key), given.mapped()) : T(fallback);
  }

  void finish() const {
    if (!unread_.empty()) {
      fail(NB_INVALID_VALUE, "{}: unknown field {}; expected {}", op_, in_quotes(unread_.begin()->first),
           known_);
    }
    if (!missing_.empty()) fail(NB_INVALID_VALUE, "{}: missing {}", op_, missing_);
  }

 private:
  std::string_view op_;
  std::map<std::string_view, std::string_view> unread_;
  std::string known_;
  std::string missing_;
};

template <class Op>
AnyProblem parse(std::string_view rest) {
  typename Op::Problem problem;
  Reader reader(Op::kName, rest);
  fields(problem, reader);
  reader.finish();
  validate(problem);
  if (largest_tensor(problem) > kMaxElements) {
    fail(NB_INVALID_VALUE, "{}: a tensor would have {:.3g} elements; expected at most 2^40", Op::kName,
         largest_tensor(problem));
  }
  return problem;
}

// Covers the fields that differ most; equality settles the rest.
template <class... Values>
size_t mix(Values... values) {
  uint64_t hash = 0;
  ((hash = (hash ^ (hash >> 29) ^ static_cast<uint64_t>(values)) * 0x9e3779b97f4a7c15), ...);
  return hash;
}

int id_of(const std::optional<Format>& format) { return format ? static_cast<int>(format->id) : -1; }

size_t hash_of(const QuantizeProblem& p) { return mix(p.rows, p.columns, p.dtype, p.format.id); }

size_t hash_of(const LinearProblem& p) {
  return mix(p.m, p.n, p.k, id_of(p.input.format), id_of(p.weight.format), id_of(p.input_format), p.epilogue);
}

size_t hash_of(const AttentionProblem& p) {
  return mix(p.batch, p.heads, p.queries, p.keys, p.dim, p.recipe, p.visibility.left, p.visibility.right);
}

size_t hash_of(const MergeProblem& p) { return mix(p.parts, p.batch, p.heads, p.queries, p.dim); }

size_t hash_of(const TransformProblem& p) {
  return mix(p.rows, p.columns, id_of(p.format), p.prologue.activation, p.prologue.norm);
}

size_t hash_of(const AppendProblem& p) { return mix(p.batch, p.heads, p.kv_heads, p.tokens, p.dim); }

size_t hash_of(const RotateProblem& p) { return mix(p.batch, p.heads, p.tokens, p.dim); }

size_t hash_of(const ExpertsProblem& p) {
  return mix(p.tokens, p.experts, p.outer, p.inner, id_of(p.gate_up.format), id_of(p.input_format));
}

}  // namespace

AnyProblem key_of(const AnyProblem& problem) {
  return std::visit([](const auto& exact) { return AnyProblem(key_of(exact)); }, problem);
}

std::string to_text(const AnyProblem& problem) {
  return std::visit(
      []<class Problem>(Problem copy) {
        Writer writer{std::string(OpOf<Problem>::kName)};
        fields(copy, writer);
        return writer.line;
      },
      problem);
}

AnyProblem parse_problem(std::string_view line) {
  if (line.size() > kMaxLineBytes) {
    fail(NB_INVALID_VALUE, "a problem is {} bytes long; expected at most {}", line.size(), kMaxLineBytes);
  }
  const std::string_view op = next_word(line);
  std::optional<AnyProblem> problem;
  std::string names;
  Operations::for_each([&]<class Op>(Op) {
    append_item(names, Op::kName);
    if (op == Op::kName) problem = parse<Op>(line);
  });
  if (!problem) fail(NB_INVALID_VALUE, "a problem starts with {}; expected one of {}", in_quotes(op), names);
  return *problem;
}

template <OneProblem Problem>
size_t ProblemHash::operator()(const Problem& problem) const {
  return hash_of(problem);
}

#define NB_INSTANTIATE(Op) template size_t ProblemHash::operator()(const Op::Problem&) const;
NB_FOR_EACH_OP(NB_INSTANTIATE)

size_t ProblemHash::operator()(const AnyProblem& problem) const { return std::visit(*this, problem); }

}  // namespace nb
