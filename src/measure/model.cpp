// Reads the configs of transformers' decoders and encoders, and of diffusers' FLUX, SD3 and Wan.
#include "measure/model.hpp"

#include <algorithm>

#include "core/names.hpp"
#include "core/text.hpp"

namespace nb::measure {
namespace {

constexpr int64_t kMostWidth = 1 << 20;
constexpr int64_t kMostHeads = 4096;
constexpr int64_t kMostHeadDim = 1024;
constexpr int64_t kMostLayers = 4096;
constexpr int64_t kMostTokens = 1 << 24;

class Builder {
 public:
  Builder(const ModelConfig& config, int64_t ranks, bool fused)
      : config_(config), ranks_(ranks), fused_(fused) {}

  Model build() {
    const std::string kind = config_.word("_class_name");
    if (kind.empty()) {
      transformer();
    } else if (kind == "FluxTransformer2DModel") {
      flux();
    } else if (kind == "SD3Transformer2DModel") {
      sd3();
    } else if (kind == "WanTransformer3DModel") {
      wan();
    } else {
      config_.reject("_class_name", text("is {}; expected FluxTransformer2DModel, SD3Transformer2DModel or "
                                         "WanTransformer3DModel",
                                         in_quotes(kind)));
    }
    std::erase_if(model_.linears, [](const LinearLayer& layer) { return layer.count == 0; });
    std::erase_if(model_.attentions, [](const AttentionLayer& layer) { return layer.count == 0; });
    return model_;
  }

 private:
  int64_t share(std::string_view key, int64_t size) const {
    if (size % ranks_ != 0)
      config_.reject(key, text("is {}, which {} ranks cannot share; choose another tp", size, ranks_));
    return size / ranks_;
  }

  // With more ranks than KV heads, each rank holds a copy of one.
  void set_heads(int64_t heads, int64_t kv_heads, int64_t dim) {
    if (heads % kv_heads != 0)
      config_.reject("num_key_value_heads",
                     text("is {}; expected a divisor of the {} heads", kv_heads, heads));
    model_.heads = share("num_attention_heads", heads);
    model_.kv_heads = ranks_ % kv_heads == 0 ? 1 : share("num_key_value_heads", kv_heads);
    model_.head_dim = dim;
  }

  void linear(std::string name, int64_t count, Tokens tokens, bool bias, int64_t n, int64_t k) {
    model_.linears.push_back({std::move(name), count, tokens, bias, n, k});
  }

  void qkv(const std::string& prefix, int64_t count, Tokens tokens, bool bias) {
    const int64_t queries = model_.heads * model_.head_dim;
    const int64_t keys = model_.kv_heads * model_.head_dim;
    if (fused_) return linear(prefix + "qkv", count, tokens, bias, queries + 2 * keys, width_);
    linear(prefix + "q", count, tokens, bias, queries, width_);
    linear(prefix + "k, v", 2 * count, tokens, bias, keys, width_);
  }

  void out(const std::string& prefix, int64_t count, Tokens tokens, bool bias) {
    linear(prefix + "out", count, tokens, bias, width_, model_.heads * model_.head_dim);
  }

  void feed_forward(const std::string& prefix, int64_t count, Tokens tokens, bool bias, int64_t inner,
                    bool gated) {
    const int64_t joined = gated && fused_ ? 2 : 1;
    linear(prefix + (gated ? "gate, up" : "up"), gated ? 2 * count / joined : count, tokens, bias,
           inner * joined, width_);
    if (gated && !fused_) {
      const bool gelu = (config_.word("hidden_activation") + config_.word("hidden_act")).starts_with("gelu");
      model_.linears.back().gate = gelu ? Epilogue::gelu_tanh : Epilogue::silu;
    }
    linear(prefix + "down", count, tokens, bias, width_, inner);
  }

  void refuse_other_designs() const {
    constexpr std::string_view kAdvice =
        "which a config does not describe well enough; trace the model and use nb.tune";
    for (const std::string_view key : {"num_local_experts", "num_experts", "n_routed_experts"}) {
      if (config_.optional_size({key}, kMostWidth, 0).value_or(0) > 1)
        config_.reject(key, text("means a mixture of experts, {}", kAdvice));
    }
    if (config_.has("kv_lora_rank"))
      config_.reject("kv_lora_rank", text("means latent attention, {}", kAdvice));
    if (config_.flag({"is_encoder_decoder"}, false))
      config_.reject("is_encoder_decoder", text("means two stacks, {}", kAdvice));
    for (const std::string& type : config_.words("layer_types")) {
      if (type != "full_attention" && type != "sliding_attention")
        config_.reject("layer_types", text("holds {}, {}", in_quotes(type), kAdvice));
    }
  }

  bool is_causal() const {
    const auto generates = [](const std::string& name) {
      return name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel");
    };
    return config_.has("num_key_value_heads") || config_.has("n_embd") ||
           std::ranges::any_of(config_.words("architectures"), generates);
  }

  void transformer() {
    refuse_other_designs();
    const std::string family = config_.word("model_type");
    width_ = config_.size({"hidden_size", "n_embd", "d_model", "dim"}, kMostWidth);
    const int64_t layers = config_.size({"num_hidden_layers", "n_layer", "n_layers"}, kMostLayers);
    const int64_t heads = config_.size({"num_attention_heads", "n_head", "n_heads"}, kMostHeads);
    const auto head_dim = config_.optional_size({"head_dim"}, kMostHeadDim);
    if (!head_dim && (width_ % heads != 0 || width_ / heads > kMostHeadDim)) {
      config_.reject("num_attention_heads",
                     text("is {}, which does not divide the width, {}, into heads of at most {}", heads,
                          width_, kMostHeadDim));
    }
    const int64_t kv_heads = config_.optional_size({"num_key_value_heads"}, kMostHeads)
                                 .value_or(config_.flag({"multi_query"}, false) ? 1 : heads);
    set_heads(heads, kv_heads, head_dim.value_or(width_ / heads));
    // GPT-2's family may leave the inner width out, and has one layer for Q, K and V.
    const bool gpt2 = config_.has("n_embd");
    const int64_t inner = gpt2 ? config_.optional_size({"n_inner"}, kMostWidth).value_or(4 * width_)
                               : config_.size({"intermediate_size", "ffn_dim", "hidden_dim"}, kMostWidth);
    fused_ = fused_ || gpt2 || family == "phi3" || family == "gpt_neox";
    const bool gated = config_.has("rms_norm_eps");  // Llama's family, which has no biases either
    const bool bias = config_.flag({"attention_bias"}, !gated);
    qkv("", layers, Tokens::main, config_.flag({"qkv_bias"}, bias || family.starts_with("qwen2")));
    out("", layers, Tokens::main, bias);
    feed_forward("", layers, Tokens::main, config_.flag({"mlp_bias"}, !gated),
                 share("intermediate_size", inner), gated);

    model_.causal = is_causal();
    const bool slides = config_.flag({"use_sliding_window"}, true);
    const int64_t window = slides ? config_.optional_size({"sliding_window"}, kMostTokens, 0).value_or(0) : 0;
    const std::vector<std::string> types = config_.words("layer_types");
    const int64_t listed = std::min<int64_t>(std::ranges::count(types, "sliding_attention"), layers);
    const int64_t sliding = window == 0 ? 0 : (types.empty() ? layers : listed);
    const bool softcap = config_.has("attn_logit_softcapping");
    model_.attentions = {
        {.name = "attention", .count = layers - sliding, .softcap = softcap},
        {.name = "sliding attention", .count = sliding, .window = window, .softcap = softcap}};
    model_.usual_tokens =
        model_.causal ? std::vector<int64_t>{1, 16, 128, 1024, 4096} : std::vector{encoder_tokens()};
  }

  int64_t encoder_tokens() const {
    constexpr int64_t kSentence = 512;
    const auto patch = config_.optional_size({"patch_size"}, 1024);
    if (!patch) return kSentence;
    const int64_t side = config_.size({"image_size"}, 2048 * *patch, *patch) / *patch;
    return side * side + 1;
  }

  // Returns the number of blocks.
  int64_t diffusion(int64_t image_tokens, int64_t text_tokens) {
    const int64_t heads = config_.size({"num_attention_heads"}, kMostHeads);
    set_heads(heads, heads, config_.size({"attention_head_dim"}, kMostHeadDim));
    width_ = heads * model_.head_dim;
    model_.usual_tokens = {image_tokens};
    model_.text_tokens = text_tokens;
    return config_.size({"num_layers"}, kMostLayers);
  }

  // One stream's part of blocks whose attention joins image and text.
  void stream(const std::string& prefix, Tokens tokens, int64_t blocks, int64_t with_outputs) {
    qkv(prefix, blocks, tokens, true);
    out(prefix, with_outputs, tokens, true);
    feed_forward(prefix, with_outputs, tokens, true, 4 * width_ / ranks_, false);
  }

  void flux() {
    const int64_t doubles = diffusion(4096, 512);
    const int64_t singles = config_.size({"num_single_layers"}, kMostLayers, 0);
    stream("image ", Tokens::main, doubles, doubles);
    stream("text ", Tokens::text, doubles, doubles);
    qkv("single ", singles, Tokens::both, true);
    linear("single up", singles, Tokens::both, true, 4 * width_ / ranks_, width_);
    linear("single out", singles, Tokens::both, true, width_, 5 * width_ / ranks_);
    model_.attentions = {{"attention", doubles + singles, Tokens::both, Tokens::both}};
  }

  void sd3() {
    const int64_t blocks = diffusion(4096, 333);
    const int64_t duals = config_.length("dual_attention_layers");
    stream("image ", Tokens::main, blocks, blocks);
    stream("text ", Tokens::text, blocks, blocks - 1);  // the last block's text goes nowhere
    qkv("second ", duals, Tokens::main, true);
    out("second ", duals, Tokens::main, true);
    model_.attentions = {{"attention", blocks, Tokens::both, Tokens::both}, {"second attention", duals}};
  }

  void wan() {
    const int64_t blocks = diffusion(32760, 512);
    qkv("", blocks, Tokens::main, true);
    out("", blocks, Tokens::main, true);
    linear("cross q", blocks, Tokens::main, true, width_ / ranks_, width_);
    linear("cross k, v", 2 * blocks, Tokens::text, true, width_ / ranks_, width_);
    out("cross ", blocks, Tokens::main, true);
    feed_forward("", blocks, Tokens::main, true, share("ffn_dim", config_.size({"ffn_dim"}, kMostWidth)),
                 false);
    model_.attentions = {{"attention", blocks}, {"cross attention", blocks, Tokens::main, Tokens::text}};
  }

  const ModelConfig& config_;
  int64_t ranks_;
  bool fused_;
  int64_t width_ = 0;
  Model model_;
};

}  // namespace

Model describe_model(const ModelConfig& config, int64_t ranks, bool fused) {
  return Builder(config, ranks, fused).build();
}

}  // namespace nb::measure
