"""Times one layer's experts, from routed tokens to the weighted sum, beside transformers' and PyTorch's.

    python benchmarks/experts.py

The bf16 column is the faster of transformers' `grouped_mm` and, for few tokens, `batched_mm`. PyTorch's FP8
column is its two grouped products alone, on rows that are already sorted and quantized.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import timing
import torch
from tabulate import tabulate
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import narrowbit as nb

ROUTINGS = 8  # that few tokens rotate through, so that L2 is cold
FEW_TOKENS = 16
HEADERS = [
    "Model",
    "Tokens",
    "Routing",
    "bf16, us",
    "PyTorch's FP8, us",
    "8 bits, us",
    "x",
    "4 bits, us",
    "x",
]


class Shape(NamedTuple):
    """A model's experts, and the (tokens, whether their routing is uneven) to time."""

    name: str
    experts: int
    top: int
    outer: int
    inner: int
    loads: tuple[tuple[int, bool], ...]


SHAPES = (
    Shape(
        "Qwen3-30B", 128, 8, 2048, 768, ((1, False), (16, False), (256, False), (4096, False), (4096, True))
    ),
    Shape("Mixtral", 8, 2, 4096, 14336, ((1, False), (4096, False))),
)


def layers(shape: Shape) -> list[Any]:
    """transformers' module in bf16, and copies with the default weights and with four bits."""
    config = Qwen3MoeConfig(
        num_experts=shape.experts, hidden_size=shape.outer, moe_intermediate_size=shape.inner
    )
    with torch.device("meta"):
        floats: Any = Qwen3MoeExperts(config)
    floats = floats.bfloat16().to_empty(device="cuda").requires_grad_(False)
    for weight in floats.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    made = [floats]
    for weight_format in ("auto", "4bit"):
        made.append(copy.deepcopy(floats))
        nb.optimize(made[-1], weight_format=weight_format, rounding="nearest", strict=True)
    return made


def route(shape: Shape, tokens: int, uneven: bool) -> tuple[Tensor, Tensor]:
    """Uneven routing chooses an expert about as often as one over its rank."""
    odds = torch.arange(1, shape.experts + 1, device="cuda").pow(-1.0 if uneven else 0.0)
    indices = torch.multinomial(odds.expand(tokens, -1), shape.top)
    return indices, timing.normal(tokens, shape.top).softmax(-1)


def grouped_products(stacks: list[Tensor], indices: Tensor) -> timing.Call:
    """PyTorch's two FP8 products for this routing."""
    ends = torch.bincount(indices.flatten(), minlength=len(stacks[0])).cumsum(0).int()
    rows = indices.numel()
    operands = [
        (
            timing.normal(rows, stack.shape[2]).to(stack.dtype), stack.mT, torch.ones(rows, device="cuda"),
            torch.ones(stack.shape[:2], device="cuda"), ends,
        )
        for stack in stacks
    ]  # fmt: skip
    return lambda: [torch._scaled_grouped_mm(*each, out_dtype=torch.bfloat16) for each in operands]


def contests(shape: Shape) -> Iterator[tuple[int, bool, Any]]:
    """For each load, a function that makes the calls on fresh tokens."""
    floats, *ours = layers(shape)
    stacks = [(weight * weight.shape[-1] ** 0.5).to(torch.float8_e4m3fn) for weight in floats.parameters()]

    def make(tokens: int, uneven: bool) -> timing.Contest:
        inputs = timing.normal(tokens, shape.outer), *route(shape, tokens, uneven)
        ways = ["grouped_mm", "batched_mm"][: 2 if tokens == 1 else 1]
        calls = [
            *(functools.partial(layer, *inputs) for layer in ours),
            grouped_products(stacks, inputs[1]),
            *(functools.partial(ALL_EXPERTS_FUNCTIONS[way], floats, *inputs) for way in ways),
        ]
        return calls, int(timing.COLD_BYTES / ROUTINGS if tokens <= FEW_TOKENS else 2 * timing.COLD_BYTES)

    for tokens, uneven in shape.loads:
        yield tokens, uneven, functools.partial(make, tokens, uneven)


def row(shape: Shape, tokens: int, uneven: bool, make: Any) -> list[object]:
    """One line of the table."""
    eight, four, pytorch, *floats = timing.compare(make)
    best = min(floats)
    return [
        shape.name,
        tokens,
        "uneven" if uneven else "even",
        best,
        pytorch,
        eight,
        best / eight,
        four,
        best / four,
    ]


def main() -> None:
    """Prints the table."""
    with torch.no_grad():
        rows = [row(shape, *contest) for shape in SHAPES for contest in contests(shape)]
    print(torch.cuda.get_device_name(), tabulate(rows, HEADERS, "github", floatfmt=".2f"), sep="\n")


if __name__ == "__main__":
    main()
