"""A plain `generate` on whole language models, with random weights, on a GPU.

Tokens a second are over a whole call, less the time of a call that makes one token. "Read limit" is the rate
at which a device copy would read the weights that a step uses, and the cache.

    python benchmarks/generation.py --formats none auto 4bit --batches 1 16 64 --contexts 128 8192
"""

import argparse
import copy
import itertools
import statistics
import time
from typing import Any

import torch
import transformers
from tabulate import tabulate
from timing import microseconds
from workloads import LLAMA

import narrowbit as nb

ROUNDS = 3
HEADERS = ["Model", "Weights", "Batch", "Context", "Tokens/s", "Read limit", "First token, ms", "Notes"]
# Each one's type, its blocks, after how many of them the kinds repeat, and its sizes.
MODELS: dict[str, tuple[str, int, int, dict[str, Any]]] = {
    "llama-3-8b": ("llama", 32, 2, {**LLAMA, "vocab_size": 128256}),
    "qwen3-8b": ("qwen3", 36, 2, {**LLAMA, "intermediate_size": 12288, "vocab_size": 151936}),
    "gemma-3-12b": (
        "gemma3_text", 48, 6,
        {"hidden_size": 3840, "intermediate_size": 15360, "num_attention_heads": 16, "num_key_value_heads": 8,
         "head_dim": 256, "sliding_window": 1024, "vocab_size": 262208},
    ),
    "mixtral-8x7b": ("mixtral", 32, 2, {**LLAMA, "vocab_size": 32000, "num_local_experts": 8}),
    "qwen3-30b-a3b": (
        "qwen3_moe", 48, 2,
        {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
         "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "vocab_size": 151936},
    ),
}  # fmt: skip


def build(name: str, weight_format: str, blocks: int = 0, **options: Any) -> tuple[Any, dict[str, str]]:
    """The model, and what its report says of capturing. The format "none" leaves it in bf16.

    Most blocks are copies of converted ones, so that a model need not fit in bf16.
    """
    kind, whole, period, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=period, max_position_embeddings=1 << 17, **sizes
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    if weight_format != "none":
        nb.optimize(model, weight_format=weight_format, capture=False)
    layers, config = model.model.layers, model.config
    for number in range(period, blocks or whole):
        layers.append(copy.deepcopy(layers[number % period], {id(config): config}))
        for module in layers[number].modules():
            if hasattr(module, "layer_idx"):
                module.layer_idx = number
    if kinds := getattr(config, "layer_types", None):
        config.layer_types = [kinds[number % period] for number in range(len(layers))]
    config.num_hidden_layers = len(layers)
    if weight_format == "none":
        return model, {}
    return model, nb.optimize(model, weight_format=weight_format, **options).uncaptured


def seconds(model: Any, prompt: torch.Tensor, tokens: int) -> float:
    """The time of one call."""
    start = time.perf_counter()
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens).cpu()
    return time.perf_counter() - start


def copy_rate() -> float:
    """The bytes that a device copy reads and writes in a second."""
    source = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    return 2 * source.nbytes / min(microseconds(source.clone) for _ in range(5)) * 1e6


def step_bytes(model: Any, batch: int, length: int, cache_itemsize: int = 2) -> float:
    """What a step must read, if each token picks its experts at random."""
    config, head = model.config, model.get_output_embeddings()
    picked = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_local_experts", 1)
    weights = sum(part.nbytes for part in head.parameters()) + sum(
        part.nbytes * (1 - (1 - picked) ** batch if ".experts." in name else 1)
        for name, part in model.model.layers.named_parameters()
    )
    kinds = getattr(config, "layer_types", None) or ["full"] * config.num_hidden_layers
    tokens = sum(min(length, config.sliding_window) if "sliding" in kind else length for kind in kinds)
    dim = model.model.layers[0].self_attn.head_dim
    return float(weights + 2 * cache_itemsize * batch * tokens * config.num_key_value_heads * dim)


def measure(model: Any, prompt: torch.Tensor, tokens: int, rounds: int = ROUNDS) -> tuple[float, float]:
    """Tokens a second, and the milliseconds to the first token, of a model that has had such a call."""
    first, whole = (statistics.median(seconds(model, prompt, n) for _ in range(rounds)) for n in (1, tokens))
    return len(prompt) * (tokens - 1) / (whole - first), first * 1000


def main() -> None:
    """Prints a row for each model, format, batch and context."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama-3-8b"])
    parser.add_argument("--formats", nargs="+", default=["none", "auto", "4bit"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--contexts", nargs="+", type=int, default=[128])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--blocks", type=int, default=0, help="fewer than the model has")
    parser.add_argument("--kv-cache", choices=["fp8"])
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    rows, rate, tokens = [], copy_rate(), arguments.tokens
    for name, weight_format in itertools.product(arguments.models, arguments.formats):
        model, reasons = build(name, weight_format, arguments.blocks, kv_cache=arguments.kv_cache)
        for batch, context in itertools.product(arguments.batches, arguments.contexts):
            prompt = torch.randint(1000, (batch, context), device="cuda")
            seconds(model, prompt, tokens)
            speed, first = measure(model, prompt, tokens)
            limit = (
                batch * rate / step_bytes(model, batch, context + tokens // 2, 1 if arguments.kv_cache else 2)
            )
            notes = "; ".join(set(reasons.values()))
            rows.append([name, weight_format, batch, context, speed, limit, first, notes])
    print(tabulate(rows, HEADERS, floatfmt=".0f"))


if __name__ == "__main__":
    main()
