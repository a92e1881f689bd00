// Turns a named model or a config file into the problems that an optimized model runs.
#include <algorithm>
#include <filesystem>

#include "core/error.hpp"
#include "core/names.hpp"
#include "dispatch/defaults.hpp"
#include "dispatch/recipe.hpp"
#include "measure/model.hpp"
#include "measure/targets.hpp"

namespace nb::measure {
namespace {

constexpr int64_t kDecodeContext = 4096;

struct Named {
  std::string name;
  std::string config;
};

std::vector<Named> named_models() {
  const auto decoder = [](int width, int inner, int heads, int layers) {
    return text(
        R"({{"hidden_size": {}, "intermediate_size": {}, "num_attention_heads": {}, "num_hidden_layers": {},
                    "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}})",
        width, inner, heads, layers);
  };
  const auto vit = [](int width, int layers) {
    return text(
        R"({{"hidden_size": {}, "intermediate_size": {}, "num_attention_heads": {}, "num_hidden_layers": {},
                    "image_size": 224, "patch_size": 16}})",
        width, 4 * width, width / 64, layers);
  };
  const auto diffusion = [](std::string_view kind, int heads, int dim, int layers, std::string_view more) {
    return text(
        R"({{"_class_name": "{}Model", "num_attention_heads": {}, "attention_head_dim": {}, "num_layers": {}{}}})",
        kind, heads, dim, layers, more);
  };
  return {{"flux.1", diffusion("FluxTransformer2D", 24, 128, 19, R"(, "num_single_layers": 38)")},
          {"sd3.5-large", diffusion("SD3Transformer2D", 38, 64, 38, "")},
          {"wan2.1-1.3b", diffusion("WanTransformer3D", 12, 128, 30, R"(, "ffn_dim": 8960)")},
          {"wan2.1-14b", diffusion("WanTransformer3D", 40, 128, 40, R"(, "ffn_dim": 13824)")},
          {"vit-b", vit(768, 12)},
          {"vit-l", vit(1024, 24)},
          {"llama3-8b", decoder(4096, 14336, 32, 32)},
          {"llama3-70b", decoder(8192, 28672, 64, 80)},
          {"llama3-405b", decoder(16384, 53248, 128, 126)},
          {"qwen3-0.6b", decoder(1024, 3072, 16, 28)},
          {"qwen3-8b", decoder(4096, 12288, 32, 36)},
          {"qwen3-32b", decoder(5120, 25600, 64, 64)}};
}

// Names match whatever their case and punctuation.
std::string letters_of(std::string_view name) {
  std::string letters;
  for (const unsigned char c : name) {
    if (std::isalnum(c) != 0) letters += static_cast<char>(std::tolower(c));
  }
  return letters;
}

ModelConfig config_of(const std::string& model) {
  std::error_code error;
  if (std::filesystem::exists(model, error) || model.ends_with(".json")) return ModelConfig::read(model);
  std::string list;
  for (const auto& [name, config] : named_models()) {
    if (letters_of(name) == letters_of(model)) return {config, name};
    list += text(", {}", name);
  }
  fail(NB_INVALID_VALUE, "model is {}; expected a config.json, its folder, or one of{}", in_quotes(model),
       list.substr(1));
}

std::string_view settled(const std::string& value, std::string_view automatic) {
  return value == "auto" ? automatic : std::string_view(value);
}

LinearProblem linear_problem(const Request& request, const Device& device, DType dtype,
                             const LinearLayer& layer, int64_t rows) {
  LinearProblem p{.m = rows, .n = layer.n, .k = layer.k, .input = {dtype}, .weight = {dtype}, .out = dtype};
  if (layer.bias) p.bias = dtype;
  if (request.weight_format != "none") {
    const Format weight = request.weight_format == "auto"
                              ? default_weight(device).turned_by(default_hadamard(layer.k))
                              : parse_format("weight_format", request.weight_format);
    const LayerDefaults defaults = layer_defaults(device, dtype, weight);
    p.weight = {weight.data_dtype(), weight};
    if (request.input_format == "auto" && rows > defaults.weight_only_rows) p.input_format = defaults.input;
  }
  if (settled(request.input_format, "none") != "none")
    p.input_format = parse_format("input_format", request.input_format);
  p.accumulate = parse_name<Accumulate>("accumulate", settled(request.accumulate, name(p.accumulate)));
  p.gated = layer.gate && p.weight.format && device.kind == DeviceKind::cuda;
  if (p.gated) p.epilogue = *layer.gate;
  validate(p);
  return p;
}

// Layers of one shape are measured once.
void add(std::vector<Target>& targets, Target target) {
  const auto known = std::ranges::find_if(targets, [&](const Target& other) {
    return other.group == target.group && other.problem == target.problem;
  });
  if (known == targets.end()) return targets.push_back(std::move(target));
  known->label += ", " + target.label;
  known->calls += target.calls;
}

}  // namespace

std::vector<std::string> model_names() {
  std::vector<std::string> names;
  for (Named& model : named_models()) names.push_back(std::move(model.name));
  return names;
}

std::vector<Target> model_targets(const Request& request, const Device& device) {
  const Model model = describe_model(config_of(request.model), request.tp, request.fused);
  const auto dtype =
      parse_name<DType>("dtype", settled(request.dtype, device.kind == DeviceKind::cpu ? "f32" : "bf16"));
  std::vector<Target> targets;
  for (const int64_t tokens : request.tokens.empty() ? model.usual_tokens : request.tokens) {
    const std::string group = text("{} token{}", tokens, tokens == 1 ? "" : "s");
    if (std::ranges::count(targets, group, &Target::group) > 0) continue;
    const auto count = [&](Tokens whose) {
      return (whose == Tokens::text ? 0 : tokens) + (whose == Tokens::main ? 0 : model.text_tokens);
    };
    for (const LinearLayer& layer : model.linears) {
      const LinearProblem p =
          linear_problem(request, device, dtype, layer, request.batch * count(layer.tokens));
      add(targets, {p, layer.name, group, p.gated ? layer.count / 2 : layer.count});
    }
    for (const AttentionLayer& layer : model.attentions) {
      AttentionProblem p{request.batch,     model.heads,    model.kv_heads, count(layer.queries),
                         count(layer.keys), model.head_dim, model.head_dim, dtype};
      if (model.causal)
        p.keys = std::max(tokens, request.context == 0 && tokens == 1 ? kDecodeContext : request.context);
      p.visibility.causal = model.causal && tokens > 1;
      if (layer.window > 0 && layer.window < p.keys) p.visibility.left = layer.window - 1;
      if (p.keys > tokens && p.visibility.by_position()) p.visibility.align = CausalAlign::bottom_right;
      p.softcap = layer.softcap;
      if (request.recipe == "auto") {
        p = with_auto_recipe(p, device, backend_of(request));
      } else {
        p.recipe = parse_name<Recipe>("recipe", request.recipe);
      }
      validate(p);
      add(targets, {p, layer.name, group, layer.count});
    }
  }
  return targets;
}

}  // namespace nb::measure
