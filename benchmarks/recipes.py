"""Each attention recipe's error per layer, on Q, K and V captured from trained ViT-B and GPT-2.

The inputs are quality.py's: one photograph, and the start of its text. Errors are relative L2 errors
against float64 on the same bf16 tensors.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

import narrowbit as nb

RECIPES = ("exact", "int8", "fp8", "mxfp8")
TOKENS = 256
Layer = tuple[list[Tensor], bool]
"""Q, K and V, and whether the attention is causal."""


class Capture(TorchFunctionMode):
    """Keeps the first sequence of every attention call, up to a number of tokens."""

    def __init__(self, tokens: int | None = TOKENS) -> None:
        self.tokens = tokens
        self.layers: list[Layer] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            tensors = [tensor[:1, :, : self.tokens].bfloat16() for tensor in args[:3]]
            self.layers.append((tensors, kwargs["is_causal"]))
        return func(*args, **kwargs)


def capture() -> dict[str, list[Layer]]:
    """Runs both models on the CPU."""
    import quality

    with Capture() as vit:
        quality.vit().outputs()
    with Capture() as gpt2:
        quality.language("openai-community/gpt2", windows=1).outputs()
    return {"ViT-B": vit.layers, "GPT-2": gpt2.layers}


def errors(layer: Layer, device: str) -> list[float]:
    """One for each recipe."""
    tensors, causal = [tensor.to(device) for tensor in layer[0]], layer[1]
    expected = scaled_dot_product_attention(*(tensor.double() for tensor in tensors), is_causal=causal)
    outputs = [nb.attention(*tensors, is_causal=causal, recipe=recipe) for recipe in RECIPES]
    return [float((output - expected).norm() / expected.norm()) for output in outputs]


def main() -> None:
    """Prints a table for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tensors", type=Path, help="keeps the capture, and is read if it exists")
    arguments = parser.parse_args()
    if arguments.tensors and arguments.tensors.exists():
        models = torch.load(arguments.tensors)
    else:
        models = capture()
        if arguments.tensors:
            torch.save(models, arguments.tensors)
    for name, layers in models.items():
        rows = [[index, *errors(layer, arguments.device)] for index, layer in enumerate(layers)]
        print(tabulate(rows, [f"{name} layer", *RECIPES], floatfmt=".1%"), end="\n\n")


if __name__ == "__main__":
    main()
