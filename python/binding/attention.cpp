// Attention, the rotation and caching of its operands, and the merging of its parts.
#include <charconv>
#include <deque>
#include <vector>

#include "call.hpp"
#include "functions.hpp"
#include "tensor.hpp"

namespace nb::python {
namespace {

using Form = Tensor::Form;

// A list of tensors as an array.
class TensorList {
 public:
  TensorList(const char* name, PyObject* list, Form form) : items_(own(PySequence_Tuple(list))) {
    for (Py_ssize_t index = 0; index < PyTuple_Size(items_.get()); ++index) {
      views_.push_back(tensors_.emplace_back(name, PyTuple_GetItem(items_.get(), index), form).required());
    }
  }
  const std::vector<DLTensor>& views() const { return views_; }

 private:
  Object items_;
  std::deque<Tensor> tensors_;
  std::vector<DLTensor> views_;
};

// Takes a norm's weight and epsilon, cos, sin and a pairing.
class Rotation {
 public:
  explicit Rotation(Arguments& arguments)
      : weight_("norm_weight", arguments.object(), Form::contiguous),
        epsilon_(arguments.number("epsilon")),
        cos_("cos", arguments.object(), Form::heads),
        sin_("sin", arguments.object(), Form::heads),
        rotation_{sizeof(nb_rotation), weight_.get(), epsilon_ ? &*epsilon_ : nullptr,
                  cos_.get(),          sin_.get(),    arguments.text("pairing")} {}

  const nb_rotation* get() const { return &rotation_; }

 private:
  Tensor weight_;
  std::optional<float> epsilon_;
  Tensor cos_;
  Tensor sin_;
  nb_rotation rotation_;
};

// Takes the new keys and values of a paged call, then the rotations of its queries and of those keys.
class NewTokens {
 public:
  NewTokens(Arguments& arguments, nb_attention_args& args)
      : key_("new_key", arguments.object(), Form::heads),
        value_("new_value", arguments.object(), Form::heads),
        query_rotation_(arguments),
        key_rotation_(arguments) {
    for (Tensor* tensor : {&key_, &value_}) tensor->put_heads_first(4);
    args.new_key = &key_.required();
    args.new_value = &value_.required();
    args.query_rotation = query_rotation_.get();
    args.key_rotation = key_rotation_.get();
  }

 private:
  Tensor key_;
  Tensor value_;
  Rotation query_rotation_;
  Rotation key_rotation_;
};

// Takes the sizes of a block of queries and of keys, then two lists' counts and indices.
class BlockMask {
 public:
  explicit BlockMask(Arguments& arguments)
      : mask_{sizeof(nb_block_mask), arguments.integer("query_block"), arguments.integer("key_block")} {
    for (int list = 0; list < 2; ++list) {
      mask_.counts[list] = tensors_.emplace_back("block_mask counts", arguments.object(), Form::any).get();
      mask_.indices[list] = tensors_.emplace_back("block_mask indices", arguments.object(), Form::any).get();
    }
  }

  const nb_block_mask* get() const { return &mask_; }

 private:
  nb_block_mask mask_;
  std::deque<Tensor> tensors_;
};

// Takes a recipe's name, which may be followed by a `sparse_error`: "auto+sparse:0.1".
class Recipe {
 public:
  Recipe(Arguments& arguments, nb_attention_args& args) {
    constexpr std::string_view kMark = "+sparse:";
    args.recipe = arguments.text("recipe");
    const std::string_view given = args.recipe != nullptr ? args.recipe : "";
    const size_t mark = given.find(kMark);
    if (mark == std::string_view::npos) return;
    const char* end = given.data() + given.size();
    const auto [stop, failure] = std::from_chars(given.data() + mark + kMark.size(), end, sparse_error_);
    if (stop != end || failure != std::errc()) return;  // and the library refuses the name
    name_ = given.substr(0, mark);
    args.recipe = name_.c_str();
    args.sparse_error = &sparse_error_;
  }

 private:
  std::string name_;
  float sparse_error_ = 0;
};

}  // namespace

Object attention(Arguments& arguments) {
  const Tensor out("out", arguments.object(), Form::any);
  const Tensor lse("lse", arguments.object(), Form::any);
  const Tensor query("query", arguments.object(), Form::heads);
  const Tensor key("key", arguments.object(), Form::heads);
  const Tensor value("value", arguments.object(), Form::heads);
  const Tensor mask("attn_mask", arguments.object(), Form::any);
  const Tensor kv_lengths("kv_lengths", arguments.object(), Form::contiguous);
  const Tensor sinks("sinks", arguments.object(), Form::contiguous);
  auto args = sized<nb_attention_args>();
  args.is_causal = arguments.flag("is_causal") ? 1 : 0;
  const std::optional<float> scale = arguments.number("scale");
  args.enable_gqa = arguments.flag("enable_gqa") ? 1 : 0;
  const Recipe recipe(arguments, args);
  args.causal_align = arguments.text("causal_align");
  const std::array<int64_t, 2> window{arguments.integer("window"), arguments.integer("window")};
  const std::optional<float> softcap = arguments.number("softcap");
  const char* backend = arguments.text("backend");
  std::optional<BlockMask> block_mask;
  if (!arguments.empty() && arguments.flag("block_mask"))
    args.block_mask = block_mask.emplace(arguments).get();
  std::optional<Rotation> query_rotation;
  std::optional<Rotation> key_rotation;
  if (!arguments.empty()) {
    args.query_rotation = query_rotation.emplace(arguments).get();
    args.key_rotation = key_rotation.emplace(arguments).get();
  }

  args.query = &query.required();
  args.key = &key.required();
  args.value = &value.required();
  args.out = &out.required();
  args.lse = lse.get();
  args.mask = mask.get();
  args.kv_lengths = kv_lengths.get();
  args.sinks = sinks.get();
  args.scale = scale ? &*scale : nullptr;
  args.softcap = softcap ? &*softcap : nullptr;
  args.window = window.data();
  Call("attention", backend, args.query->device).run(nb_attention_workspace, nb_attention, args);
  return none();
}

Object attention_of_texts(Arguments& arguments) {
  Tensor out("out", arguments.object(), Form::any);
  const Tensor lse("lse", arguments.object(), Form::any);
  Tensor query("query", arguments.object(), Form::heads);
  PyObject* const keys = arguments.object();
  PyObject* const values = arguments.object();
  const Tensor table("block_table", arguments.object(), Form::any);
  const bool paged = table.get() != nullptr;
  // A cache is too large to copy.
  Tensor key(paged ? "key_cache" : "key", keys, paged ? Form::any : Form::heads);
  Tensor value(paged ? "value_cache" : "value", values, paged ? Form::any : Form::heads);
  const Tensor kv_lengths("kv_lengths", arguments.object(), Form::contiguous);
  Tensor key_scales("key_scales", arguments.object(), Form::any);
  Tensor value_scales("value_scales", arguments.object(), Form::any);
  const Tensor query_bounds("cu_seqlens_q", arguments.object(), Form::contiguous);
  const Tensor key_bounds("cu_seqlens_k", arguments.object(), Form::contiguous);
  auto args = sized<nb_attention_args>();
  args.max_seqlen_q = arguments.integer("max_seqlen_q");
  args.max_seqlen_k = arguments.integer("max_seqlen_k");
  const Tensor sinks("sinks", arguments.object(), Form::contiguous);
  args.is_causal = arguments.flag("is_causal") ? 1 : 0;
  const std::optional<float> scale = arguments.number("scale");
  const Recipe recipe(arguments, args);
  const std::array<int64_t, 2> window{arguments.integer("window"), arguments.integer("window")};
  const std::optional<float> softcap = arguments.number("softcap");
  const char* backend = arguments.text("backend");
  std::optional<NewTokens> new_tokens;
  if (!arguments.empty()) new_tokens.emplace(arguments, args);
  for (Tensor* tensor : {&query, &out}) tensor->put_heads_first(4, query_bounds.get() != nullptr);
  for (Tensor* tensor : {&key, &value}) tensor->put_heads_first(4, !paged);
  for (Tensor* tensor : {&key_scales, &value_scales}) tensor->put_heads_first(3);

  args.query = &query.required();
  args.key = &key.required();
  args.value = &value.required();
  args.out = &out.required();
  args.lse = lse.get();
  args.kv_lengths = kv_lengths.get();
  args.sinks = sinks.get();
  args.scale = scale ? &*scale : nullptr;
  args.softcap = softcap ? &*softcap : nullptr;
  args.window = window.data();
  args.causal_align = "bottom_right";
  args.enable_gqa = 1;
  args.cu_seqlens_q = query_bounds.get();
  args.cu_seqlens_k = key_bounds.get();
  args.block_table = table.get();
  args.key_scales = key_scales.get();
  args.value_scales = value_scales.get();
  Call("attention", backend, args.query->device).run(nb_attention_workspace, nb_attention, args);
  return none();
}

Object append(Arguments& arguments) {
  Tensor key("key", arguments.object(), Form::heads);
  Tensor value("value", arguments.object(), Form::heads);
  Tensor key_cache("key_cache", arguments.object(), Form::any);
  Tensor value_cache("value_cache", arguments.object(), Form::any);
  const Tensor slots("slots", arguments.object(), Form::any);
  Tensor key_scales("key_scales", arguments.object(), Form::any);
  Tensor value_scales("value_scales", arguments.object(), Form::any);
  for (Tensor* tensor : {&key, &value, &key_cache, &value_cache}) tensor->put_heads_first(4);
  for (Tensor* tensor : {&key_scales, &value_scales}) tensor->put_heads_first(3);
  const nb_append_args args{sizeof args,           &key.required(),         &value.required(),
                            &key_cache.required(), &value_cache.required(), &slots.required(),
                            key_scales.get(),      value_scales.get()};
  Call("append", arguments.text("backend"), args.key->device).run(nb_append_workspace, nb_append, args);
  return none();
}

Object rotate(Arguments& arguments) {
  const Tensor input("input", arguments.object(), Form::heads);
  const Tensor out("out", arguments.object(), Form::any);
  const Rotation rotation(arguments);
  const nb_rotate_args args{sizeof args, &input.required(), &out.required(), rotation.get()};
  Call("rotate", nullptr, args.input->device).run(nb_rotate_workspace, nb_rotate, args);
  return none();
}

Object merge(Arguments& arguments) {
  const Tensor out("out", arguments.object(), Form::any);
  const Tensor lse("lse", arguments.object(), Form::any);
  const TensorList outputs("outputs", arguments.object(), Form::heads);
  const TensorList lses("lses", arguments.object(), Form::contiguous);
  if (outputs.views().size() != lses.views().size()) {
    raise(PyExc_ValueError, "lses has " + std::to_string(lses.views().size()) + " parts; expected " +
                                std::to_string(outputs.views().size()) + ", as outputs has");
  }
  auto args = sized<nb_merge_args>();
  args.outputs = outputs.views().data();
  args.lses = lses.views().data();
  args.parts = static_cast<int32_t>(outputs.views().size());
  args.out = &out.required();
  args.lse = &lse.required();
  Call("merge", arguments.text("backend"), args.out->device).run(nb_merge_workspace, nb_merge, args);
  return none();
}

}  // namespace nb::python
