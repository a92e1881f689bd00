"""A plain `generate` on all of Llama 3 8B, with random weights, on a GPU.

Tokens a second are over a whole call, less the time of a call that makes one token. "Read limit" is the rate
at which a device copy would read the weights that a step uses, and the cache.

    python benchmarks/generation.py --formats none auto 4bit --batches 1 16 --contexts 128 8192
"""

import argparse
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
HEADERS = [
    "Weights",
    "Batch",
    "Context",
    "Tokens/s",
    "Read limit",
    "First token, ms",
    "First call, s",
    "Notes",
]


def build(weight_format: str) -> tuple[Any, dict[str, str]]:
    """The model, and what its report says of capturing. The format "none" leaves it in bf16."""
    config = transformers.LlamaConfig(num_hidden_layers=32, vocab_size=128256, **LLAMA)
    config.max_position_embeddings = 1 << 17
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model, {} if weight_format == "none" else nb.optimize(
        model, weight_format=weight_format
    ).uncaptured


def seconds(model: Any, prompt: torch.Tensor, tokens: int) -> float:
    """The time of one call."""
    start = time.perf_counter()
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens).cpu()
    return time.perf_counter() - start


def read_limit(model: Any, batch: int, length: int) -> float:
    """In tokens a second."""
    source = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    rate = 2 * source.nbytes / min(microseconds(source.clone) for _ in range(5)) * 1e6
    config = model.config
    weights = sum(part.nbytes for part in model.parameters()) - model.get_input_embeddings().weight.nbytes
    cache = 4 * batch * length * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return float(batch * rate / (weights + cache))


def measure(model: Any, batch: int, context: int, tokens: int) -> list[float]:
    """A row's figures."""
    prompt = torch.randint(1000, (batch, context), device="cuda")
    first_call = seconds(model, prompt, 4)
    first, whole = (statistics.median(seconds(model, prompt, n) for _ in range(ROUNDS)) for n in (1, tokens))
    limit = read_limit(model, batch, context + tokens // 2)
    return [batch * (tokens - 1) / (whole - first), limit, first * 1000, first_call]


def main() -> None:
    """Prints a row for each format, batch and context."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--formats", nargs="+", default=["none", "auto", "4bit"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--contexts", nargs="+", type=int, default=[128])
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    rows = []
    for weight_format in arguments.formats:
        model, reasons = build(weight_format)
        for batch, context in itertools.product(arguments.batches, arguments.contexts):
            figures = measure(model, batch, context, arguments.tokens)
            rows.append([weight_format, batch, context, *figures, "; ".join(set(reasons.values()))])
    print(tabulate(rows, HEADERS, floatfmt=".1f"))


if __name__ == "__main__":
    main()
