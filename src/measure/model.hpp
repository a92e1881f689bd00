// A transformer as the list of its blocks' linear layers and attention calls.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/linear.hpp"
#include "measure/model_config.hpp"

namespace nb::measure {

// Whose tokens go through a layer: the request's, a diffusion model's prompt's, or both.
enum class Tokens : uint8_t { main, text, both };

struct LinearLayer {
  std::string name;
  int64_t count = 1;
  Tokens tokens = Tokens::main;
  bool bias = false;
  // These are already one rank's share.
  int64_t n = 0;
  int64_t k = 0;
  std::optional<Epilogue> gate;  // where the layers are pairs of a gate and an up projection
};

struct AttentionLayer {
  std::string name;
  int64_t count = 1;
  Tokens queries = Tokens::main;
  Tokens keys = Tokens::main;
  int64_t window = 0;  // keys that a query sees; 0 for all
  bool softcap = false;
};

struct Model {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  bool causal = false;
  int64_t text_tokens = 0;
  std::vector<int64_t> usual_tokens;
  std::vector<LinearLayer> linears;
  std::vector<AttentionLayer> attentions;
};

// One of `ranks` tensor-parallel shares. `fused` joins Q, K and V, and the gate with the up projection.
Model describe_model(const ModelConfig& config, int64_t ranks, bool fused);

}  // namespace nb::measure
